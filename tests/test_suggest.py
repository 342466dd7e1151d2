import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cdfsl_jax.data import table_listings
from cdfsl_jax.labelling import api, choosing
from tests import support
from tools import suggestions


def blobs(sizes, spread=0.1):
    rng, classes = np.random.default_rng(0), np.repeat(np.arange(len(sizes)), sizes)
    vectors = support.unit(rng.normal(size=(len(sizes), 24)))[classes] + rng.normal(0, spread, (len(classes), 24))
    return support.unit(vectors).astype(np.float32), classes


def rows(finished):
    assert finished.code == 0, finished.err
    header, *rest = csv.reader(io.StringIO(finished.out))
    assert header == ["path", "label"]
    assert {label for _, label in rest} <= {""}
    return [path for path, _ in rest]


@pytest.fixture
def scans(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(data / "test", "scans"))


def test_every_class_is_found_though_their_sizes_differ():
    vectors, classes = blobs([120, 80, 40, 20, 15, 10])
    assert set(classes[next(choosing.batches(vectors, 8, {}))]) == set(range(6))


def test_the_next_choice_is_of_the_class_without_a_label():
    vectors, classes = blobs([100, 100, 100, 12])
    labels = {place: str(classes[place]) for place in (0, 1, 100, 101, 200, 201)}
    assert classes[next(choosing.batches(vectors, 1, labels))].tolist() == [3]


def test_a_class_with_few_labels_gets_more():
    vectors, _ = blobs([100, 100])
    labels = dict.fromkeys(range(10), "a") | {100: "b"}
    needs = choosing._needs(vectors, vectors, labels)
    assert needs[100:].mean() > 4 * needs[:100].mean()


@pytest.mark.parametrize("spread", [0.1, 0])
def test_batches_give_every_free_image_once_from_bounded_samples(spread, monkeypatch):
    monkeypatch.setattr(choosing, "_SAMPLE", 20)
    monkeypatch.setattr(choosing, "_BATCH", 8)
    vectors, _ = blobs([70], spread)
    batches = list(choosing.batches(vectors, 11, {0: "a", 1: "b"}, [2]))
    assert [len(batch) for batch in batches[:2]] == [8, 3]
    assert sorted(np.concatenate(batches)) == list(range(3, 70))


def test_filled_in_output_reads_back_whatever_the_names(trained, command, scans):
    for number, name in enumerate(["=sum(1).png", "'=quoted.png", " spaced/a.png", 'a,"b";c.png', "two\nlines.png"]):
        Path("odd", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(scans / f"j/0{number}.png", Path("odd", name))
    os.chdir("odd")
    finished = command("suggest", trained.workdir, ".", "--count", 9)
    assert len(rows(finished)) == 5
    assert "5 images, not 9" in finished.err
    Path("labels.csv").write_text(finished.out.replace(",\n", ",cat\n"))
    found = table_listings.labelled("labels.csv").names
    assert {Path(name).resolve() for name in found} == {path.resolve() for path in Path().rglob("*.png")}


def test_no_labelled_image_or_copy_is_suggested(trained, command, scans):
    for path in sorted(scans.glob("j/*")):
        shutil.copy(path, path.with_stem(f"{path.stem}-same"))
        Image.open(path).save(path.with_suffix(".jpg"), quality=98, subsampling=0)
    outside = shutil.copy(scans / "k/00.png", "outside.png")
    Path("labels.csv").write_text(f"path,label\nscans/j/00.png,j\n{outside},k\nscans/l/00.png,N/A\nscans/m/00.png,\n")
    paths = rows(command("suggest", trained.workdir, scans, "--labels", "labels.csv", "--count", 100))
    pictures = sorted(path.removeprefix("scans/")[:4] for path in paths)
    assert pictures == sorted({f"{name}/0{n}" for name in "jklmn" for n in range(10)} - {"j/00", "k/00", "l/00"})


def test_a_second_round_joins_a_table_in_another_folder(trained, command, scans):
    table = scans / "labels.csv"
    table.write_text("path,label\nj/00.png,j\nk/00.png,k\n")
    finished = command("suggest", trained.workdir, scans, "--labels", table, "--count", 3)
    assert {Path(path).parent.name for path in rows(finished)} == set("lmn")
    table.write_text(table.read_text() + finished.out.replace(",\n", ",new\n"))
    assert len(table_listings.labelled(table).names) == 5


def test_python_and_the_command_agree(trained, command, scans):
    paths = api.suggest(trained, scans)
    assert len(set(paths)) == 25
    assert paths == rows(command("suggest", trained.workdir, scans))


def test_files_that_cannot_be_used_are_named_and_left_out(trained, command, scans):
    (scans / "broken.png").write_text("not a picture")
    shutil.move(scans / "j/00.png", os.fsdecode(b"scans/caf\xe9.png"))
    finished = command("suggest", trained.workdir, scans, "--count", 100)
    finished.refused("broken.png", "not UTF-8", "2 of the files")
    assert len(finished.out.splitlines()) == 1 + 49


def test_bad_input_is_refused_before_the_run_is_read(command, scans):
    Path("labels.csv").write_text("path,label\nscans/gone.png,j\n")
    command("suggest", "./no-run", scans, "--count", 0).refused("count")
    command("suggest", "./no-run", scans, "--labels", "missing.csv").refused("missing.csv")
    command("suggest", "./no-run", scans, "--labels", "labels.csv").refused("line 2", "gone.png")


def test_the_tool_counts_a_class_without_a_label_as_zero():
    vectors, classes = blobs([30, 10, 10, 10])
    assert suggestions.balanced_accuracy(vectors, classes, np.array([0, 30, 40])) == 75


def test_the_tool_records_every_trial(tmp_path, capsys):
    vectors, classes = blobs([60, 10, 10])
    np.savez(tmp_path / "blobs.npz", features=vectors, labels=classes)
    suggestions.main([f"{tmp_path}/blobs.npz", "--shots=1", "--seeds=3", f"--out={tmp_path}/result.json"])
    trials = json.loads((tmp_path / "result.json").read_text())["targets"]["blobs"]["trials"]
    assert trials["suggest"]["classes_found"] == [3, 3, 3]
    assert np.mean(trials["suggest"]["accuracy"]) > np.mean(trials["random"]["accuracy"])
    assert "| mean |" in capsys.readouterr().out
