"""Features fitted to the neighbours in a pool, and the command that fits them."""

import shutil

import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import cdfsl_jax
from cdfsl_jax.features import neighbourhood
from cdfsl_jax.inference import familiarity
from tests import support


def images(rng, centres, count):
    """Two parts for each. Classes lie in 20 directions, and six others hold strong nuisance that all classes share."""
    labels = np.arange(count) % len(centres)
    rows = np.c_[centres[labels] + 0.5 * rng.normal(size=(count, 20)), 1.6 * rng.normal(size=(count, 6))]
    return [support.unit(part + 3).astype(np.float32) for part in (rng.normal(size=(count, 8)), rows)], labels


def one_shot(features, labels):
    return cdfsl_jax.evaluate_features(features, labels, classifier="ridge", shot=1, episodes=500)["results"][0][
        "accuracy"
    ]


@pytest.mark.parametrize(
    ("pool_size", "same_classes", "least_gain"),
    [(1000, True, 10), (1000, False, 2), (100, True, 0), (100, False, -0.5)],
)
def test_a_pool_helps_or_does_no_harm(pool_size, same_classes, least_gain):
    rng = np.random.default_rng(0)
    centres = 0.7 * rng.normal(size=(50, 20))
    pool, _ = images(rng, centres[:10] if same_classes else centres[10:], pool_size)
    parts, labels = images(rng, centres[:10], 400)
    adapted = np.asarray(jax.jit(neighbourhood.situate)(*neighbourhood.fit(pool), parts))
    np.testing.assert_allclose(np.linalg.norm(adapted, axis=1), 1, atol=1e-4)
    assert one_shot(adapted, labels) > one_shot(parts[-1], labels) + least_gain

    def telling_unseen_classes(features):
        examples = (np.arange(400) < 50) & (labels < 5)
        return roc_auc_score(
            labels[50:] < 5, familiarity.fit(features[examples], labels[examples]).share_further(features[50:])
        )

    assert telling_unseen_classes(adapted) > telling_unseen_classes(parts[-1]) - 0.01


def test_adapt_gives_a_run_that_predicts_each_image_alone_and_survives_export(command, trained, data, tmp_path):
    arguments = (
        "adapt",
        trained.workdir,
        data / "unlabelled",
        "--workdir",
        tmp_path / "run",
        f"--config.data.test={data}/test",
    )
    finished = command(*arguments, "--config.eval.episodes=50")
    assert finished.code == 0 and "adapted-cued" in finished.out
    assert "already finished" in command(*arguments, "--config.eval.episodes=50").err
    together = cdfsl_jax.predict(tmp_path / "run", data / "test", data / "test/k")
    assert {prediction.label for prediction in together} == {"k"}
    cdfsl_jax.export(tmp_path / "run", tmp_path / "m.safetensors")
    assert cdfsl_jax.predict(tmp_path / "m.safetensors", data / "test", data / "test/k/07.png") == [together[7]]
    assert cdfsl_jax.load(tmp_path / "m.safetensors").frozen.neighbourhood.anchors.shape == (40, 32)
    cdfsl_jax.export(cdfsl_jax.fit(tmp_path / "run", data / "test"), tmp_path / "m.onnx")  # which checks it against JAX


def test_too_few_different_images_are_refused(command, trained, data, tmp_path):
    command("adapt", trained.workdir, data / "test/j", "--workdir", tmp_path / "run").refused("at least 20", "not 10")
    assert not (tmp_path / "run").exists()
    for copy in "abc":
        shutil.copytree(data / "test/j", tmp_path / "pool" / copy)
    command("adapt", trained.workdir, tmp_path / "pool", "--workdir", tmp_path / "run").refused("at least 20", "not 10")
