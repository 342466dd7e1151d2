"""A finished run in use: predict, embed, eval, export, and the estimator."""

import csv
import io
import json
import os
import pickle
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import cdfsl_jax
from cdfsl_jax import api, tensor_file
from cdfsl_jax.data import folders
from cdfsl_jax.evaluation import classifiers
from cdfsl_jax.inference.streaming import Labeller
from tests import support

NAMES = {"j": "=1+1", "k": 'a, "b"\r猫', "l": "plain"}


@pytest.fixture
def few(data, tmp_path):
    for shots, (name, label) in enumerate(NAMES.items(), 2):
        support.copy_images(data / "test" / name, tmp_path / "few" / label, shots)
    return tmp_path / "few"


def rows(finished):
    return list(csv.reader(io.StringIO(finished.out, newline="")))


def test_predict_keeps_the_order_and_labels_stay_text(command, trained, data, few):
    images = [data / "test/l/09.png", data / "test/j", data / "test/k/08.png"]
    printed = command("predict", trained.workdir, "--support", few, *images)
    header, first, *middle, last = rows(printed)
    assert (printed.code, header) == (0, ["path", "label", "confidence"])
    assert (first[:2], last[:2]) == ([str(images[0]), "plain"], [str(images[2]), NAMES["k"]])
    assert [row[0] for row in middle] == sorted(map(str, images[1].iterdir()))
    assert middle[0][1] == "'=1+1" and 1 / 3 < float(middle[0][2]) <= 1
    assert "Leave-one-out accuracy" in printed.err and "of 9)" in printed.err
    assert (
        json.loads(command("predict", trained.workdir, images[1], "--support", few, "--json").out)[0]["label"] == "=1+1"
    )


def test_predict_names_broken_files_and_finishes_the_others(command, trained, data, few, tmp_path):
    (tmp_path / "bad.jpg").write_text("404")
    printed = command(
        "predict", trained.workdir, "--support", few, tmp_path / "bad.jpg", "missing.png", data / "test/l"
    )
    printed.refused("bad.jpg: empty, or not in a known", "missing.png: No such file")
    assert [Path(row[0]).parent.name for row in rows(printed)[1:]] == ["l"] * 10


def test_none_of_these(command, trained, data, few, tmp_path):
    Image.fromarray((np.indices((24, 24)).sum(0) // 3 % 2 * 255).astype(np.uint8)).save(tmp_path / "odd.png")
    arguments = ("predict", trained.workdir, "--support", few, tmp_path / "odd.png", data / "test/l/00.png")
    assert [row[1] for row in rows(command(*arguments, "--reject"))[1:]] == ["none of these", "plain"]
    assert rows(command(*arguments))[1][1] != "none of these"


@pytest.mark.parametrize("name", [*classifiers.ON_FEATURES, "adapted-logistic"])
def test_every_classifier_predicts_and_transductive_ones_say_so(command, trained, data, few, name):
    printed = command(
        "predict", trained.workdir, "--support", few, *(data / "test" / n for n in NAMES), "--classifier", name
    )
    header, *found = rows(printed)
    assert np.mean([row[1].lstrip("'") == NAMES[Path(row[0]).parent.name] for row in found]) > 0.6
    assert ("transductive" in header) == ("transductive" in printed.err) == classifiers.on_features(name).transductive


@pytest.mark.parametrize("names", ["j", "jk"])
def test_one_example_of_one_or_two_classes(trained, data, tmp_path, names):
    for name in names:
        support.copy_images(data / "test" / name, tmp_path / name, 1)
    (prediction,) = cdfsl_jax.predict(trained, tmp_path, data / "test/j/00.png", reject=True)
    assert prediction.label == "j" and 0.9 < prediction.confidence <= 1


def test_memory_does_not_grow_with_the_images(trained, data):
    labeller = Labeller.fit(cdfsl_jax.load(trained), "centroid", folders.labelled(data / "test"))

    def peak(count):
        images = api.as_listing([data / "test/j/00.png"] * count)
        tracemalloc.start()
        assert sum(1 for _ in labeller.predict(images)) == count
        return tracemalloc.get_traced_memory()[1], tracemalloc.stop()

    peak(1)
    assert peak(3000)[0] < peak(500)[0] + 1_000_000  # 2,500 more decoded images would be 4.3 MB


@pytest.mark.parametrize("classifier", ["centroid", "adapted-ridge"])
def test_embed_then_eval_equals_eval(command, trained, data, tmp_path, classifier):
    command("embed", trained.workdir, data / "test", "--out", tmp_path / "f.npz", "--classifier", classifier)
    with np.load(tmp_path / "f.npz") as arrays:
        assert [Path(path).parent.name for path in arrays["paths"]] == arrays["labels"].tolist()
    task = ("--way=3", "--shot=2", "--query=2", "--episodes=50", "--json", "--classifier", classifier)
    results = [
        json.loads(command("eval", *what, *task).out)["results"]
        for what in (["--features", tmp_path / "f.npz"], [trained.workdir])
    ]
    assert results[0] == results[1]
    command("embed", trained.workdir, data / "test/j", "--out", tmp_path / "flat.npz")
    assert "labels" not in np.load(tmp_path / "flat.npz")


def test_eval_with_a_separate_support_folder(command, trained, data, tmp_path):
    queries = shutil.copytree(data / "test", tmp_path / "queries")
    for name in "jklmn":
        (tmp_path / "support" / name).mkdir(parents=True)
        for image in ("00.png", "01.png"):
            (queries / name / image).rename(tmp_path / "support" / name / image)
    assert cdfsl_jax.evaluate(trained, queries, tmp_path / "support")["results"][0]["accuracy"] > 60
    command("eval", trained.workdir, "--support", tmp_path / "support").refused("10 images are in both")
    command("eval", trained.workdir, "--support", data / "source").refused("same classes")


def test_eval_counts_images_that_training_saw(trained, data):
    assert [cdfsl_jax.evaluate(trained, data / split)["seen_in_training"] for split in ("unlabelled", "test")] == [
        40,
        0,
    ]


def test_a_moved_or_exported_run_needs_no_training_data(command, data, tmp_path, few):
    own = shutil.copytree(data, tmp_path / "data")
    run = cdfsl_jax.train("ssl:folders,small", support.tiny("ssl", own, budget=0), tmp_path / "run")
    expected = cdfsl_jax.predict(run, few, data / "test/l", "adapted-cosine")
    shutil.rmtree(own)
    moved, file = Path(run).rename(tmp_path / "moved"), tmp_path / "model.safetensors"
    assert command("export", moved, "--out", file).code == 0
    assert set(tensor_file.load(file)[0]["details"]) == {"correct"}  # no pictures
    for place in (moved, file):
        assert cdfsl_jax.predict(place, few, data / "test/l", "adapted-cosine") == expected
        assert cdfsl_jax.evaluate(place, data / "test")["results"] == run.results["results"]
        assert command("report", place, "--out", tmp_path / "report.html").code == 0
        command("eval", place).refused("does not exist")


@pytest.mark.parametrize(
    ("classifier", "as_released"),
    [("centroid", [3.3485, 18.1159, 19.3651, 1.4078]), ("adapted-ridge", [-0.2602, 0.3572, 0.6299, -0.2811])],
)
def test_a_stored_encoder_of_format_1_gives_the_same_features(classifier, as_released):
    image = (np.arange(30 * 40 * 3) % 251).reshape(30, 40, 3).astype(np.uint8)
    features = cdfsl_jax.embed(Path(__file__).parent / "stored/encoder-format-1.safetensors", [image], classifier)
    np.testing.assert_allclose(features[0, :4], as_released, rtol=1e-3, atol=1e-3)


def test_damaged_and_newer_files_are_refused(command, trained, tmp_path):
    content, file = Path(trained, "encoder.safetensors").read_bytes(), tmp_path / "model.safetensors"
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    command("eval", file).refused("checksum")
    file.write_bytes(content.replace(b'"cdfsl_format":"1"', b'"cdfsl_format":"9"'))
    command("eval", file).refused("format 9", "Upgrade")


def test_estimator_takes_paths_pictures_and_arrays(trained, data):
    paths = sorted((data / "test").glob("*/*.png"))
    labels = np.array([ord(path.parent.name) - 100 for path in paths])
    model = cdfsl_jax.FewShotClassifier(os.fspath(trained))
    with pytest.raises(NotFittedError):
        model.predict(paths)
    expected = model.fit(paths[::2], labels[::2]).predict_proba(paths)
    np.testing.assert_allclose(expected.sum(1), 1)
    assert model.classes_.tolist() == [6, 7, 8, 9, 10]
    assert model.score(paths[1::2], labels[1::2]) > 0.6 and model.leave_one_out_ > 0.6
    pictures = [Image.open(path) for path in paths]
    for images in (pictures, np.array(pictures), np.array(pictures) / 255):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(images), expected)
    pipeline = make_pipeline(clone(model), LogisticRegression(C=1e3, max_iter=999))
    assert cross_val_score(pipeline, paths, labels, cv=2).mean() > 0.6
