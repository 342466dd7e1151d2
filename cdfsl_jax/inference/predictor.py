"""A classifier fitted to a user's few examples, with calibrated confidences and a sense of what is unfamiliar."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from cdfsl_jax.evaluation import classifiers
from cdfsl_jax.evaluation.classifiers import Classifier
from cdfsl_jax.models.backbones import Activation
from cdfsl_jax.models.ops import squared_distances, unit

MAX_SUPPORT, MAX_TRANSDUCTIVE_QUERIES = 10_000, 10_000
_LEAVE_ONE_OUT_UP_TO, _LEAVE_ONE_OUT_COSTLY_UP_TO, _FOLDS = 2_000, 250, 5
_PRIOR_MARGIN, _PRIOR_SPREAD = 6.0, 0.35  # before any held-out evidence: the support's own logit margin, and its log-sd
_FAMILIAR_SHARE = 0.95


class Validation(NamedTuple):
    """Cross-validation on the support, over the classes that have a second example."""

    correct: int
    tried: int
    folds: int | None  # None for leave-one-out

    @property
    def accuracy(self) -> float:
        return 100 * self.correct / self.tried


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    classifier: Classifier
    fitted: Any
    scale: float  # of the logits
    examples: Float[Array, "support dim"]
    radius: float  # the squared distance from an example within which images are familiar
    validation: Validation | None

    def __call__(self, items: Any) -> tuple[Float[np.ndarray, "n way"], Bool[np.ndarray, "n"]]:
        """Each image's class probabilities, and whether it is near any example."""
        logits, gaps = _judge(self.classifier, self.fitted, self.examples, items)
        return np.exp(_log_softmax(self.scale * np.asarray(logits, np.float64))), np.asarray(gaps) <= self.radius


def fit(classifier: Classifier, items: Any, labels: Int[np.ndarray, "support"]) -> Predictor:
    """`labels` are numbered from 0, with no class missing."""
    support, targets = classifiers.prepared(classifier, items), np.eye(labels.max() + 1, dtype=np.float32)[labels]
    fitted, examples, gaps = _fit(classifier, support, items, targets)
    radius = float(np.quantile(gaps, _FAMILIAR_SHARE, method="higher"))
    if classifier.transductive or targets.shape[1] == 1:
        return Predictor(classifier, fitted, 1.0, examples, radius, None)
    held, held_logits, folds = _cross_validate(classifier, support, targets, labels)
    scale = _calibrate(np.asarray(_judge(classifier, fitted, examples, items)[0]), labels, held_logits, labels[held])
    validation = Validation(int((held_logits.argmax(1) == labels[held]).sum()), len(held), folds) if len(held) else None
    return Predictor(classifier, fitted, scale, examples, radius, validation)


def _directions(items: Any) -> Float[Array, "n dim"]:
    return unit(items.maps.astype(jnp.float32).mean((1, 2)) if isinstance(items, Activation) else items)


@jax.jit
@jax.default_matmul_precision("highest")
def _fit(classifier: Classifier, support: Any, items: Any, targets: Array) -> tuple[Any, Array, Array]:
    examples = _directions(items)
    gaps = squared_distances(examples, examples)
    return classifier.fit(support, targets), examples, jnp.where(gaps < 1e-6, 4, gaps).min(1)  # not to itself or a copy


@jax.jit
@jax.default_matmul_precision("highest")
def _judge(classifier: Classifier, fitted: Any, examples: Array, items: Any) -> tuple[Array, Array]:
    logits = classifier.logits(fitted, classifier.prepare(items), jax.random.key(0))
    return logits, squared_distances(_directions(items), examples).min(1)


def _cross_validate(
    classifier: Classifier, support: Any, targets: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int | None]:
    """The rows that were held out, their logits, and the number of folds if they were not held out one by one."""
    by_class = np.argsort(labels, kind="stable")
    held = by_class[np.bincount(labels)[labels[by_class]] > 1]
    if not len(held):
        return held, np.zeros((0, targets.shape[1])), None
    folds = (
        None if len(labels) <= (_LEAVE_ONE_OUT_COSTLY_UP_TO if classifier.costly else _LEAVE_ONE_OUT_UP_TO) else _FOLDS
    )
    count = folds or len(held)
    # Neighbours in `held` go to different folds, so no fold takes a whole class. Padding repeats a fold's first row.
    places = np.arange(-(-len(held) // count) * count).reshape(-1, count)
    logits = np.asarray(
        _held_out_logits(
            classifier, support, targets, held[np.where(places < len(held), places, places[0] % len(held))].T
        )
    )
    return held, logits.swapaxes(0, 1).reshape(-1, targets.shape[1])[: len(held)], folds


@jax.jit
@jax.default_matmul_precision("highest")
def _held_out_logits(classifier: Classifier, support: Any, targets: Array, folds: Int[Array, "folds rows"]) -> Array:
    def without(rows: Array) -> Array:
        fitted = classifier.fit(support, targets.at[rows].set(0))
        return classifier.logits(fitted, jax.tree.map(lambda x: x[rows], support), jax.random.key(0))

    return jax.lax.map(without, folds)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def _calibrate(own_logits: np.ndarray, labels: np.ndarray, held_logits: np.ndarray, held_labels: np.ndarray) -> float:
    """The most probable scale of the logits, given the held-out examples and a prior that alone serves one shot."""
    way = own_logits.shape[1]
    margin = np.mean(own_logits[np.arange(len(labels)), labels] - own_logits.mean(1)) * way / (way - 1)
    steps = np.linspace(-4, 4, 81)
    scales = _PRIOR_MARGIN / max(margin, 1e-12) * np.exp(steps)
    evidence = [_log_softmax(scale * held_logits)[np.arange(len(held_labels)), held_labels].sum() for scale in scales]
    return float(scales[np.argmax(evidence - (steps / _PRIOR_SPREAD) ** 2 / 2)])
