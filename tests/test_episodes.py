import json

import jax
import numpy as np
import pytest
from scipy import stats

import cdfsl_jax
from cdfsl_jax.evaluation import classifiers, episodes
from cdfsl_jax.evaluation.episodes import Members, Task

rng = np.random.default_rng(0)
LABELS = rng.permutation(np.repeat(np.arange(7), [8, 30, 9, 12, 8, 50, 17]))
FEATURES = (rng.normal(size=(7, 12))[LABELS] + 1.5 * rng.normal(size=(len(LABELS), 12))).astype(np.float32)
TASK = Task(way=4, shot=3, query=5, episodes=3000, seed=7)
CENTROID = classifiers.ON_FEATURES["centroid"]


@pytest.fixture(scope="module")
def drawn():
    members = jax.device_put(Members.of(LABELS))
    draw = jax.vmap(lambda number: episodes.draw(episodes.episode_key(TASK.seed, number), TASK, members))
    return jax.tree.map(np.asarray, jax.jit(draw)(np.arange(TASK.episodes)))


def test_episodes_have_distinct_classes_and_images(drawn):
    rows = np.concatenate([drawn.support, drawn.queries], -1)
    assert (LABELS[rows] == drawn.classes[..., None]).all()
    assert (np.diff(np.sort(rows.reshape(len(rows), -1))) > 0).all()


def test_classes_and_images_are_drawn_uniformly(drawn):
    assert stats.chisquare(np.bincount(drawn.classes.ravel())).pvalue > 0.001
    for rows in (drawn.support[..., 0], drawn.queries[..., -1]):
        assert stats.chisquare(np.bincount(rows.ravel(), minlength=len(LABELS))[LABELS == 1]).pvalue > 0.001


def test_accuracy_and_interval_equal_a_plain_loop(drawn):
    accuracies = []
    for support, queries in zip(FEATURES[drawn.support], FEATURES[drawn.queries], strict=True):
        guesses = np.linalg.norm(queries[:, :, None] - support.mean(1), axis=-1).argmin(-1)
        accuracies.append(100 * np.mean(guesses == np.arange(4)[:, None]))
    (result,) = cdfsl_jax.evaluate_features(FEATURES, LABELS, **vars(TASK))["results"]
    assert result["accuracy"] == pytest.approx(np.mean(accuracies), abs=0.004)
    assert result["ci95"] == pytest.approx(1.96 * stats.sem(accuracies), abs=1e-3)


def test_episodes_do_not_depend_on_the_features_or_the_chunks(drawn, monkeypatch):
    monkeypatch.setattr(episodes, "_BYTES_A_CPU_CHUNK", 2**18)
    scores = episodes.run(CENTROID, FEATURES[:, :3], LABELS, TASK)
    np.testing.assert_array_equal(scores.queries, drawn.queries.reshape(TASK.episodes, -1))


def test_a_large_offset_does_not_change_the_centroid_classifier():
    near, far = (episodes.run(CENTROID, FEATURES + offset, LABELS, TASK).correct.mean() for offset in (0, 3000))
    assert far == pytest.approx(near, abs=0.01)


def test_support_and_queries_from_different_sets():
    features, labels = np.concatenate([FEATURES, -FEATURES]), np.concatenate([LABELS, LABELS])
    scores = episodes.run(CENTROID, features, labels, TASK, first_query=len(LABELS))
    assert scores.queries.min() >= len(LABELS)
    assert scores.correct.mean() / 20 < 0.15


@pytest.mark.parametrize("name", classifiers.ON_FEATURES)
def test_random_or_constant_features_score_chance(name):
    noise, labels = np.random.default_rng(1).normal(size=(3000, 8)), np.arange(3000) % 10
    for features in (noise, np.zeros_like(noise)):
        (result,) = cdfsl_jax.evaluate_features(features, labels, classifier=name, shot=2, query=4, episodes=400)[
            "results"
        ]
        assert result["accuracy"] == pytest.approx(20, abs=2)
        assert result["transductive"] == (name in ("bdcspn", "laplacianshot", "tim", "ptmap"))


def test_eval_of_a_features_file(command, tmp_path):
    np.savez(tmp_path / "f.npz", features=FEATURES.astype(np.float64), labels=np.array(list("abcdefg"))[LABELS])
    flags = [f"--{name}={value}" for name, value in vars(TASK).items()]
    printed = json.loads(command("eval", "--features", tmp_path / "f.npz", *flags, "--json").out)
    assert printed["results"] == cdfsl_jax.evaluate_features(FEATURES, LABELS, **vars(TASK))["results"]


@pytest.mark.parametrize(
    ("arrays", "flags", "words"),
    [
        ({}, [], "--query=3 would fit"),
        ({}, ["--way=8"], "7 classes, fewer than the 8 ways"),
        ({}, ["--classifier=rigde"], "Did you mean 'ridge'"),
        ({}, ["--episodes=0"], "episodes must be"),
        ({}, ["--epsiodes=9"], "Did you mean '--episodes'"),
        ({}, ["--query=1", "--classifier=adapted-ridge"], "cdfsl embed"),
        ({"features": FEATURES * np.nan}, [], "NaN"),
        ({"labels": LABELS[1:]}, [], "134 rows"),
        ({"labels": LABELS.astype(object)}, [], "numbers or strings"),
    ],
)
def test_bad_features_are_refused(command, tmp_path, arrays, flags, words):
    np.savez(tmp_path / "f.npz", **{"features": FEATURES, "labels": LABELS} | arrays)
    command("eval", "--features", tmp_path / "f.npz", *flags).refused(words)
