import jax
import numpy as np
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.model_selection import LeaveOneOut, cross_val_predict
from sklearn.neighbors import NearestCentroid

from cdfsl_jax.evaluation import classifiers, inductive
from cdfsl_jax.inference import predictor
from tests.support import unit


def task(shots, seed=0, queries=6, noise=1.0):
    rng = np.random.default_rng(seed)
    centres, way = rng.normal(size=(len(shots), 24)) + 1, np.arange(len(shots))
    labels, answers = np.repeat(way, shots), np.repeat(way, queries)
    support, query = (
        (centres[y] + noise * rng.normal(size=(len(y), 24))).astype(np.float32) for y in (labels, answers)
    )
    return support, labels, query, answers


@jax.jit
def _solve(classifier, support, targets, queries):
    return classifier.logits(classifier.fit(classifier.prepare(support), targets), classifier.prepare(queries), None)


def logits(name, support, labels, queries):
    return np.asarray(_solve(classifiers.ON_FEATURES[name], support, np.eye(labels.max() + 1)[labels], queries))


@pytest.fixture(params=[(1, 1, 1, 1), (5, 2, 1, 9), (60, 40, 3)], ids=str)
def uneven(request):
    return task(request.param)[:3]


def test_centroid_and_cosine(uneven):
    support, labels, queries = uneven
    centres = np.array([support[labels == label].mean(0) for label in np.unique(labels)])
    expected = softmax(-np.sum((queries[:, None] - centres) ** 2, -1), -1)
    np.testing.assert_allclose(softmax(logits("centroid", *uneven), -1), expected, atol=1e-4)
    np.testing.assert_allclose(logits("cosine", *uneven), 10 * cosine_similarity(queries, centres), atol=1e-4)


def test_matching(uneven):
    support, labels, queries = uneven
    votes = softmax(10 * cosine_similarity(queries, support), -1) @ np.eye(labels.max() + 1)[labels]
    np.testing.assert_allclose(softmax(logits("matching", *uneven), -1), votes, atol=1e-5)


def test_ridge_is_scikit_learns(uneven):
    support, labels, queries = uneven
    model = Ridge(inductive.RIDGE_ALPHA).fit(unit(support), np.eye(labels.max() + 1)[labels])
    np.testing.assert_allclose(logits("ridge", *uneven), model.predict(unit(queries)), atol=1e-4)


@pytest.mark.filterwarnings("ignore:The number of unique classes")
def test_logistic_is_scikit_learns(uneven):
    support, labels, queries = uneven
    model = LogisticRegression(C=inductive.LOGISTIC_C, tol=1e-9, max_iter=9999).fit(unit(support).astype(float), labels)
    np.testing.assert_allclose(softmax(logits("logistic", *uneven), -1), model.predict_proba(unit(queries)), atol=5e-3)


@pytest.mark.parametrize(
    ("name", "peer", "options"),
    [
        ("bdcspn", "BDCSPN", {}),
        ("laplacianshot", "LaplacianShot", {}),
        ("tim", "TIM", {"fine_tuning_lr": 1e-3}),
        ("ptmap", "PTMAP", {}),
    ],
)
@pytest.mark.xdist_group("torch")
def test_transductive_classifiers_are_easyfsls(name, peer, options):
    methods, torch = pytest.importorskip("easyfsl.methods"), pytest.importorskip("torch")
    for seed in range(3):
        support, labels, queries, _ = task((3, 3, 3, 3), seed)
        support, queries = np.abs(support), np.abs(queries)
        # easyfsl leaves scaling to its caller: unit length, or for PT-MAP unit length after the square root.
        scaled = [torch.tensor(x / x.sum(1, keepdims=True) if name == "ptmap" else unit(x)) for x in (support, queries)]
        model = getattr(methods, peer)(**options)
        model.process_support_set(scaled[0], torch.tensor(labels))
        expected, found = model(scaled[1]).numpy(), logits(name, support, labels, queries)
        found = found / 10 if name in ("bdcspn", "tim") else softmax(found, -1)
        np.testing.assert_allclose(found, expected, atol=2e-3)


@pytest.mark.parametrize(
    ("name", "model", "scale"),
    [("centroid", NearestCentroid(), np.array), ("logistic", LogisticRegression(C=10, tol=1e-8), unit)],
)
def test_leave_one_out_is_scikit_learns(name, model, scale):
    support, labels, *_ = task((6, 3, 9, 4), noise=2.5)
    expected = (cross_val_predict(model, scale(support), labels, cv=LeaveOneOut()) == labels).sum()
    assert 0 < expected < 22
    assert predictor.fit(classifiers.ON_FEATURES[name], support, labels).validation == (expected, 22, None)


def test_a_large_support_is_validated_in_folds_and_single_examples_are_not_held_out():
    support, labels, *_ = task((150, 1, 2, 151), noise=0.3)
    assert predictor.fit(classifiers.ON_FEATURES["centroid"], support, labels).validation == (303, 303, None)
    validation = predictor.fit(classifiers.ON_FEATURES["ridge"], support, labels).validation
    assert validation[1:] == (303, 5) and validation.correct >= 301


@pytest.mark.parametrize("name", ["centroid", "ridge"])
def test_confidence_is_calibrated_at_any_scale_of_features(name):
    confidences, right = [], []
    for seed in range(20):
        support, labels, queries, answers = task((5,) * 5, seed, queries=20, noise=2.0)
        probabilities, _ = predictor.fit(classifiers.ON_FEATURES[name], support * 10 ** (seed % 5 - 2), labels)(
            queries * 10 ** (seed % 5 - 2)
        )
        confidences += probabilities.max(1).tolist()
        right += (probabilities.argmax(1) == answers).tolist()
    doubtful, sure = np.split(np.array(right)[np.argsort(confidences)], 2)
    assert np.mean(confidences) == pytest.approx(np.mean(right), abs=0.07)
    assert sure.mean() > doubtful.mean() + 0.2


def test_images_far_from_every_class_are_unfamiliar():
    support, labels, queries, _ = task((5,) * 5, noise=0.4, queries=20)
    fitted = predictor.fit(classifiers.ON_FEATURES["centroid"], support, labels)
    assert fitted(queries)[1].mean() > 0.85
    assert not fitted(task((5,) * 5, seed=9, noise=0.4, queries=20)[2])[1].any()
