"""What a few examples say of their classifier: its accuracy, its confidence and what is unfamiliar."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import cdfsl_jax
from cdfsl_jax.classifiers import Centroid, Logistic, Ridge
from cdfsl_jax.inference.fitted import FittedClassifier
from tests import support


@pytest.fixture(scope="module")
def encoder(trained):
    return cdfsl_jax.load(trained)


def tasks(encoder, classifier, shots, count, noise, scale=1.0):
    """Fitted classifiers, each with 20 queries of every class, their answers, and queries of an unseen class."""
    rng, way = np.random.default_rng(0), np.arange(len(shots))
    labels, answers = np.repeat(way, shots), np.repeat(way, 20)
    widths = np.linspace(0.2, 1.6, 24)
    for _ in range(count):
        centres = widths * rng.normal(size=(len(shots) + 1, 24)) + 2
        support, queries, unseen = (
            scale * (centres[y] + noise * widths * rng.normal(size=(len(y), 24))).astype(np.float32)
            for y in (labels, answers, np.full(20, -1))
        )
        yield (
            FittedClassifier.of_items(encoder, classifier, support, labels, list(map(str, way))),
            queries,
            answers,
            unseen,
        )


@pytest.mark.parametrize("shots", [(2,) * 5, (2, 2), (3,) * 5, (12, 6, 4, 2, 2)], ids=str)
@pytest.mark.parametrize("classifier", [Centroid(), Logistic()], ids=lambda classifier: classifier.name)
def test_the_expected_accuracy_is_unbiased_and_its_interval_holds(encoder, classifier, shots):
    pairs = [
        (*fitted.validation[:3], 100 * np.mean(fitted.judge(queries)[0].argmax(1) == answers))
        for fitted, queries, answers, _ in tasks(encoder, classifier, shots, 200, noise=1.3)
    ]
    expected, low, high, true = np.transpose(pairs)
    assert 60 < true.mean() < 93
    assert expected.mean() == pytest.approx(true.mean(), abs=5)
    assert np.mean((low <= true) & (true <= high + 1e-9)) > 0.8


def test_a_large_support_is_tested_on_a_part_and_single_examples_are_not(encoder):
    ((fitted, *_),) = tasks(encoder, Logistic(), (2000, 1, 2, 2000), 1, noise=0.3)
    assert fitted.validation.untested == ("1",) and 2000 <= fitted.validation.tried < 2500
    assert fitted.validation.accuracy > 99


@pytest.mark.parametrize("scale", [0.01, 100])
@pytest.mark.parametrize("classifier", [Centroid(), Ridge()], ids=lambda classifier: classifier.name)
def test_confidence_is_calibrated_at_any_scale_of_features(encoder, classifier, scale):
    confidences, right = [], []
    for fitted, queries, answers, _ in tasks(encoder, classifier, (5,) * 5, 20, noise=1.7, scale=scale):
        probabilities = fitted.judge(queries)[0]
        confidences += probabilities.max(1).tolist()
        right += (probabilities.argmax(1) == answers).tolist()
    doubtful, sure = np.split(np.array(right)[np.argsort(confidences)], 2)
    assert np.mean(confidences) == pytest.approx(np.mean(right), abs=0.07)
    assert sure.mean() > doubtful.mean() + 0.2


@pytest.mark.parametrize("shots", [(2, 2), (2,) * 5, (5,) * 5, (30, 3, 2, 1, 1), (20,) * 3, (6,)], ids=str)
def test_about_one_valid_image_in_twenty_is_rejected_and_an_unseen_class_is(encoder, shots):
    rates = [
        (1 - fitted.judge(queries)[1].mean(), 1 - fitted.judge(unseen)[1].mean())
        for fitted, queries, _, unseen in tasks(encoder, Centroid(), shots, 60, noise=0.35)
    ]
    valid, unseen = np.mean(rates, 0)
    assert 0.01 < valid < 0.09 and unseen > 0.9


def arrow(rng, facing, ink):
    picture = Image.new("RGB", (64, 64), (int(rng.integers(220, 256)),) * 3)
    (x, y), reach, draw = rng.uniform(24, 40, 2), facing * rng.uniform(12, 20), ImageDraw.Draw(picture)
    draw.line([x - reach, y, x + reach / 2, y], ink, int(rng.integers(2, 5)))
    draw.polygon([x + reach, y, x + reach / 3, y - reach / 2, x + reach / 3, y + reach / 2], ink)
    return picture


@pytest.fixture(scope="module")
def best(data, tmp_path_factory):
    return cdfsl_jax.train("best:folders,small", support.tiny("best", data), tmp_path_factory.mktemp("best"))


@pytest.mark.parametrize("run", ["best", "trained"])
@pytest.mark.parametrize("difference", ["mirror", "colour"])
def test_the_default_tells_apart_classes_that_differ_only_in(run, difference, request):
    rng, labels = np.random.default_rng(0), np.arange(110) % 2
    if difference == "mirror":
        pictures = [arrow(rng, 2 * label - 1, tuple(rng.integers(0, 120, 3))) for label in labels]
    else:
        pictures = [arrow(rng, rng.choice([-1, 1]), ((200, 60, 60), (60, 130, 60))[label]) for label in labels]
    assert (
        cdfsl_jax.FewShotClassifier(request.getfixturevalue(run))
        .fit(pictures[:10], labels[:10])
        .score(pictures[10:], labels[10:])
        > 0.95
    )


def test_adapted_features_ignore_a_mirror_only_where_training_does(best, data, tmp_path):
    no_flips = support.tiny("best", data, budget=0, **{"augment.weak.flip": 0, "augment.strong.flip": 0})
    picture = arrow(np.random.default_rng(0), 1, "black").resize((24, 24))
    for run, alike in ((best, True), (cdfsl_jax.train("best:folders,small", no_flips, tmp_path), False)):
        assert np.allclose(*cdfsl_jax.embed(run, [picture, picture.transpose(0)]), atol=1e-4) == alike
