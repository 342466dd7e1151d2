"""An output replaces nothing but its own kind, and carries no private name."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import cdfsl_jax
from tests import support


@pytest.fixture
def here(trained, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "run")
    cdfsl_jax.export("run", "m.safetensors")
    cdfsl_jax.fit("run", data / "test", "f.safetensors")
    safetensors.numpy.save_file({"weight": np.ones(2)}, "other.safetensors")
    np.savez("other.npz", precious=np.ones(2))
    for name in ("labels.csv", "README.md", "index.html", "paper.tex"):
        Path(name).write_text("path,label\n")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("embed m.safetensors . --out m.safetensors", "must end in .npz"),
        ("embed run . --out other.npz", "is not a features file"),
        ("export run --out m.onnx.bin", "must end in .safetensors"),
        ("export m.safetensors --out ./m.safetensors", "is an input"),
        ("export m.safetensors --out run/encoder.safetensors", "the encoder of a run"),
        ("export run --out other.safetensors", "is not an exported encoder"),
        ("export run --out f.safetensors", "is not an exported encoder"),
        ("fit run --support . --out m.safetensors", "is not a fitted classifier"),
        ("fit run --support . --out run/encoder.safetensors", "the encoder of a run"),
        ("score f.safetensors --test . --out index.html", "is not a page of scores"),
        *(
            (f"report run --out {name}", "is not a report")
            for name in ("labels.csv", "README.md", "index.html", "paper.tex")
        ),
        ("report run --out run/results.json", "must end in .html"),
    ],
)
def test_nothing_else_is_replaced(command, here, arguments, words):
    before = {path: path.read_bytes() for path in here.rglob("*") if path.is_file()}
    command(*arguments.split()).refused(words)
    assert before == {path: path.read_bytes() for path in here.rglob("*") if path.is_file()}


@pytest.mark.usefixtures("here")
def test_each_command_may_replace_its_own_output(command, data):
    reports = (f"report run --out out{ending}" for ending in (".html", ".md", ".csv", ".tex"))
    fitting = f"fit run --support {data}/test --out f.safetensors", "score f.safetensors --test new --out s.html"
    support.write_classes(Path("new"), "jk", 2, seed=9)
    for arguments in (f"embed run {data}/test --out out.npz", "export run --out out.safetensors", *reports, *fitting):
        assert [command(*arguments.split()).code for _ in range(2)] == [0, 0]


def test_exports_and_reports_hold_no_private_name(data, tmp_path):
    own = shutil.copytree(data, tmp_path / "clinic")
    pool = (own / "unlabelled").rename(own / "ward-nine")
    (pool / "f/jane-doe.png").write_text("broken")
    (own / "test/j").rename(own / "test/rare-disease")
    run = cdfsl_jax.train(
        "ssl:folders,small", support.tiny("ssl", own, budget=0, **{"data.unlabelled": pool}), tmp_path / "run"
    )
    assert "jane-doe" in run.results["data"]["unlabelled"]["broken"][0]
    cdfsl_jax.export(run, tmp_path / "m.safetensors")
    for word in (b"clinic", b"ward-nine", b"jane-doe", b"rare-disease"):
        assert word not in (tmp_path / "m.safetensors").read_bytes()
    cdfsl_jax.report([run], tmp_path / "r.html")
    for page in (tmp_path / "r.html", tmp_path / "run/report.html"):
        assert "clinic" not in page.read_text() and "jane-doe" not in page.read_text()
