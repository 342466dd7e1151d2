"""A stored classifier: fit, predict, score and sort."""

import csv
import dataclasses
import errno
import io
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn import metrics

import cdfsl_jax
from cdfsl_jax import tensor_file
from cdfsl_jax.classifiers import Centroid, Classifier
from cdfsl_jax.data import label_tables
from cdfsl_jax.inference import fitted_file, sorting
from cdfsl_jax.reporting import tables
from tests.test_classifiers import OWN


@pytest.fixture
def here(trained, data, tmp_path, monkeypatch):
    """Three examples of three classes in `few`, their other images in `rest`, and the classifier."""
    monkeypatch.chdir(tmp_path)
    for name in "jkl":
        shutil.copytree(data / "test" / name, f"rest/{name}")
        Path("few", name).mkdir(parents=True)
        for path in sorted(Path("rest", name).iterdir())[:3]:
            path.rename(f"few/{name}/{path.name}")
    return cdfsl_jax.fit(trained, "few", "f.safetensors")


def rows(finished):
    assert finished.code == 0, finished.err
    return list(csv.reader(io.StringIO(finished.out, newline="")))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("name", ["adapted-cued", "matching:scale=3", "tim"])
def test_the_file_predicts_as_the_examples_did_when_they_are_gone(command, trained, name):
    expected = command("predict", trained.workdir, "rest", "--support=few", "--classifier", name, "--reject")
    assert command("fit", trained.workdir, "--support=few", "--classifier", name, "--out=f.safetensors").code == 0
    shutil.rmtree("few")
    found = command("predict", "f.safetensors", "rest", "--reject")
    assert rows(found) == rows(expected) and found.err.splitlines()[-1] == expected.err.splitlines()[-1]


def test_python_predicts_from_the_classifier_or_its_file_which_serve_as_runs(here, trained):
    expected = cdfsl_jax.predict(trained, "few", "rest")
    assert expected == cdfsl_jax.predict(here, "rest") == cdfsl_jax.predict("f.safetensors", images="rest")
    assert expected == list(cdfsl_jax.load_fitted("f.safetensors").predict("rest"))
    for run in (here, "f.safetensors"):
        assert cdfsl_jax.evaluate(run, "rest")["results"] == cdfsl_jax.evaluate(trained, "rest")["results"]
        assert cdfsl_jax.predict(run, "few", "rest", "adapted-ridge") == cdfsl_jax.predict(
            trained, "few", "rest", "adapted-ridge"
        )


def test_the_file_names_no_file_or_folder(here, trained, data, tmp_path):
    settings = here.encoder.settings | {"model": {"pretrained": "private-models/dino"}}
    encoder = dataclasses.replace(here.encoder, settings=settings)
    cdfsl_jax.fit(encoder, Path("few").rename("ward-nine").absolute(), "f.safetensors")
    for word in ("ward-nine", "00.png", "private-models", data.name, tmp_path.name):
        assert word.encode() not in Path("f.safetensors").read_bytes()


@pytest.mark.usefixtures("here")
def test_wrong_files_and_options_are_refused(command, trained):
    command("predict", trained.workdir, "rest").refused("no fitted classifier", "--support")
    command("score", f"{trained.workdir}/encoder.safetensors", "--test=rest").refused("is not a fitted classifier")
    command("predict", "f.safetensors", "rest", "--classifier=ridge").refused("fit again")
    command("predict", "f.safetensors", "rest", "--copy").refused("--sort-into")
    command("fit", trained.workdir, "--support=few", "--classifier=ridge:alpha=3", "--out=f.safetensors")
    command("predict", "f.safetensors", "rest", "--classifier=ridge:alpha=4").refused("ridge:alpha=3.0", "fit again")
    tree, header, _ = tensor_file.load("f.safetensors")
    tensor_file.save("f.safetensors", tree, header | {"fitted": header["fitted"] | {"format": 9}})
    command("predict", "f.safetensors", "rest").refused("format 9", "Upgrade")


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("name", ["own", "ridge"])
def test_a_classifier_of_ones_own_must_be_named_again(command, trained, monkeypatch, name):
    kinds = dict(Classifier.kinds)
    monkeypatch.setattr(Classifier, "kinds", dict(kinds))
    Path("mine.py").write_text(OWN.replace('"own"', repr(name)))
    expected = command("predict", trained.workdir, "rest", "--support=few", "--classifier=mine.py:sign=-1")
    command("fit", trained.workdir, "--support=few", "--classifier=mine.py:sign=-1", "--out=f.safetensors")
    monkeypatch.setattr(Classifier, "kinds", dict(kinds))
    assert b"mine.py" not in Path("f.safetensors").read_bytes()
    command("predict", "f.safetensors", "rest").refused("--classifier FILE.py")
    assert rows(command("predict", "f.safetensors", "rest", "--classifier=mine.py")) == rows(expected)


def test_any_state_of_arrays_is_kept_and_another_is_refused(here):
    state = {"a": {"b": np.ones((2, 3), "bfloat16"), "c": np.array(True)}, "d": np.arange(3)}
    fitted_file.save(dataclasses.replace(here, classifier=Centroid(), state=state), "f.safetensors")
    assert repr(cdfsl_jax.load_fitted("f.safetensors").state) == repr(state)
    with pytest.raises(cdfsl_jax.UserError, match="cannot be stored"):
        fitted_file.save(dataclasses.replace(here, state={"pair": (np.ones(2), np.ones(2))}), "f.safetensors")


def test_a_stored_classifier_of_format_1_gives_the_same_answers():
    image = (np.arange(30 * 40 * 3) % 251).reshape(30, 40, 3).astype(np.uint8)
    (found,) = cdfsl_jax.predict(Path(__file__).parent / "stored/fitted-format-1.safetensors", [image], second=True)
    assert found[1:] == pytest.approx(("owl", 0.9164, "cat", 0.0836), abs=1e-3)


def test_fit_names_a_planted_error_and_no_other(command, trained, data, tmp_path):
    examples = shutil.copytree(data / "test", tmp_path / "examples")
    assert not cdfsl_jax.fit(trained, examples).suspects
    shutil.copy(examples / "j/01.png", examples / "j/02.png")  # a copy, which shifts the places
    wrong = (examples / "l/04.png").rename(examples / "m/wrong.png")
    said = command("fit", trained.workdir, "--support", examples, "--out", tmp_path / "f.safetensors").err
    assert f"1 example may be mislabelled:\n  {wrong} is labelled 'm', and looks like 'l'\n" in said


def test_the_second_choice(command, here):
    plain, (header, *both) = (rows(command("predict", "f.safetensors", "rest", *more)) for more in ([], ["--second"]))
    assert header == [*plain[0], "second", "second_confidence"] and [row[:3] for row in both] == plain[1:]
    shares = (
        cdfsl_jax.FewShotClassifier(here).fit(sorted(Path("few").glob("*/*")), list("jjjkkklll")).predict_proba("rest")
    )
    assert [row[3] for row in both] == ["jkl"[place] for place in shares.argsort(1)[:, -2]]
    as_json = json.loads(command("predict", "f.safetensors", "rest", "--second", "--json").out)
    np.testing.assert_allclose([row["second_confidence"] for row in as_json], np.sort(shares)[:, -2])


def test_scores_are_scikit_learns_and_unshared_classes_are_said(command, here, data):
    shutil.rmtree("rest/l")
    for path in sorted(Path("rest/k").iterdir())[:3]:
        path.rename(f"rest/j/was-k-{path.name}")
    truth, guesses = zip(*((Path(p.path).parent.name, p.label) for p in cdfsl_jax.predict(here, "rest")), strict=True)
    shutil.copytree(data / "test/m", "rest/m")
    found = json.loads(command("score", "f.safetensors", "--test=rest", "--json").out)
    assert found == cdfsl_jax.score(here, "rest") and found["accuracy"] != found["balanced_accuracy"]
    assert found["accuracy"] == pytest.approx(100 * metrics.accuracy_score(truth, guesses))
    assert found["balanced_accuracy"] == pytest.approx(100 * metrics.balanced_accuracy_score(truth, guesses))
    recalls = metrics.recall_score(truth, guesses, labels=["j", "k"], average=None)
    assert [row["recall"] for row in found["classes"]] == pytest.approx(100 * recalls)
    matrix = metrics.confusion_matrix(truth, guesses, labels=list("jkl"))
    expected = {("jkl"[i], "jkl"[j]): matrix[i, j] for i, j in zip(*matrix.nonzero(), strict=True) if i != j}
    assert {(c["label"], c["predicted"]): c["images"] for c in found["confusions"] if c["label"] != "m"} == expected
    interval = stats.binomtest(np.trace(matrix), 14).proportion_ci(method="wilson")
    assert found["accuracy_interval"] == pytest.approx(100 * np.array(interval), abs=0.01)
    assert (found["images"], found["untested_classes"], found["unknown_classes"]) == (14, ["l"], {"m": 10})
    printed = command("score", "f.safetensors", "--test=rest").out
    assert "10 images of classes that the classifier lacks: 'm'" in printed and "lack of images: 'l'" in printed
    command("score", "f.safetensors", "--test", data / "source").refused("none of the classifier's classes")


def test_copies_do_not_flatter_the_score(command, here, trained):
    for path in Path().glob("*/*/*.png"):
        Image.open(path).resize((96, 96)).save(path)
    cdfsl_jax.fit(trained, "few", "f.safetensors")
    Image.open("rest/l/09.png").save("rest/k/disputed.png")
    honest = cdfsl_jax.score("f.safetensors", "rest")
    for source, name in (("few/j/00.png", "a"), ("few/j/01.png", "b"), ("rest/j/05.png", "c")):
        shutil.copy(source, f"rest/j/{name}.png")
        Image.open(source).resize((80, 80)).save(f"rest/j/{name}.jpg", quality=90)
    Image.open("few/k/00.png").resize((80, 80)).save("rest/k/resaved.jpg", quality=90)
    command("score", "f.safetensors", "--test=few").refused("images other than the examples")
    shutil.rmtree("few")
    left_out = {"copies_of_examples": 5, "copies": 2, "disputed": 2, "unreadable": 0}
    assert honest["images"] == 20 and cdfsl_jax.score("f.safetensors", "rest") == honest | {"left_out": left_out}


def test_the_page_shows_mistakes_with_names_as_text_and_no_folder(here, trained, tmp_path):
    for folder, spelling in (("few", "<script>Jay"), ("rest", "<SCRIPT>jay ")):
        Path(folder, "j").rename(Path(folder, spelling))
    Path("rest/<SCRIPT>jay /05.png").rename('rest/k/"><b>.png')
    found = cdfsl_jax.score(cdfsl_jax.fit(trained, "few"), tmp_path / "rest", "scores.html")
    page = Path("scores.html").read_text()
    assert (
        not found["unknown_classes"] and {"label": "k", "predicted": "<script>Jay", "images": 1} in found["confusions"]
    )
    assert "&lt;script&gt;Jay" in page and 'title="&#34;&gt;&lt;b&gt;.png" src="data:image/png' in page
    assert "<script" not in page and tmp_path.name not in page


@pytest.mark.parametrize("how", ["link", "copy", "links fail"])
def test_sorting_keeps_every_image_once_and_a_second_run_changes_nothing(command, here, monkeypatch, how):
    if how == "links fail":
        monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EXDEV, "Invalid cross-device link")))
    Path("rest/j/05.png").rename("rest/j/moved.png")
    Path("rest/j/06.png").rename("rest/k/moved.png")
    Path("rest/sorted/j").mkdir(parents=True)
    Path("rest/sorted/j/07.png").write_text("precious")
    Path("rest/sorted/j/08.png").symlink_to(Path("outside.png").absolute())
    before = contents("rest")
    arguments = ("predict", "f.safetensors", "rest", "--sort-into=rest/sorted", *["--copy"] * (how == "copy"))
    first, after = rows(command(*arguments)), contents("rest")
    added = [(Path(name).parts[1], after[name]) for name in after.keys() - before.keys()]
    assert sorted(added) == sorted((label, Path(path).read_bytes()) for path, label, _ in first[1:])
    assert len(added) == 21 and before.items() <= after.items() and not Path("outside.png").exists()
    assert Path("rest/l/09.png").stat().st_nlink == 1 + (how == "link")
    assert rows(command(*arguments)) == first and contents("rest") == after
    Path("rest/sorted/j/moved.png").rename("rest/sorted/l/moved.png")  # a correction
    corrected = contents("rest")
    assert "1 left under another class" in command(*arguments).err and contents("rest") == corrected


def test_no_label_leads_outside(here, tmp_path):
    labels = [
        "..",
        ".",
        str(tmp_path / "out"),
        "../out",
        "a/b",
        "a_b",
        "a\\b",
        "",
        " ",
        "NUL",
        "con.txt",
        "C:",
        "x" * 999,
    ]
    labels += ["猫" * 99, "\0", "A", "a", "none of these", ".hidden", "plain"]
    Path("images").mkdir()
    answers = [cdfsl_jax.Prediction(f"images/{n}.png", label, 1.0) for n, label in enumerate([*labels, None])]
    for answer in answers:
        Path(answer.path).write_text(answer.path)
    before = contents(tmp_path)
    list(sorting.Sorter("deep/sorted", labels).placing(answers))
    added = [Path(name) for name in contents(tmp_path).keys() - before.keys()]
    assert {path.parents[1] for path in added} == {Path("deep/sorted")}
    folders = {path.parent.name.casefold() for path in added}
    assert len(folders) == len(answers) and {"plain", "none of these", "a_b"} < folders
    assert not any(name.startswith((".", "nul", "con.")) for name in folders)


def test_unsafe_places_are_refused_before_any_image_is_sorted(command, here, trained):
    Path("sorted").mkdir()
    Path("sorted/l").symlink_to("../few/j")
    before = contents(".")
    command("predict", "f.safetensors", "rest", "--sort-into=sorted").refused("is a link")
    command("predict", "f.safetensors", "rest", "--sort-into=rest").refused("All the images lie inside")
    command("predict", "f.safetensors", "rest", "--sort-into=f.safetensors").refused("not a writable folder")
    command("predict", trained.workdir, "rest", "--support=few", "--sort-into=few").refused("guesses to the examples")
    with pytest.raises(cdfsl_jax.UserError, match="Only files"):
        cdfsl_jax.sort_into(here, [Image.open("rest/j/05.png")], "new")
    assert contents(".") == before
    assert len(cdfsl_jax.sort_into(here, "rest", "new")) == len(contents("new")) == 21


@pytest.mark.parametrize("label", ["=a", "'=a", "''=a", "' -a", "'a", "'"])
def test_a_label_survives_its_table(tmp_path, label):
    (tmp_path / "t.csv").write_text(tables.csv_line(["path", "label"]) + tables.csv_line(["a.png", label]))
    assert label_tables.parse(tmp_path / "t.csv").entries()[0].label == label


def test_lookalikes_that_differ_in_a_detail_are_not_taken_for_copies_of_the_examples(trained, tmp_path):
    form = np.asarray(Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)).resize((24, 24)))
    for number in range(16):
        filled, folder = form.copy(), tmp_path / ("few" if number < 2 else "rest") / "ab"[number % 2]
        filled[2 + 5 * (number // 4), 2 + 5 * (number % 4)] ^= 128
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(filled).save(folder / f"{number}.png")
    shutil.copy(tmp_path / "few/a/0.png", tmp_path / "rest/a")
    found = cdfsl_jax.score(cdfsl_jax.fit(trained, tmp_path / "few"), tmp_path / "rest")
    assert found["images"] >= 12 and found["left_out"]["copies_of_examples"] >= 1
