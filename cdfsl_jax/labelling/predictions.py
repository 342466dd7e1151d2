"""What the labels say of every image: exactly, from the run's classifier, and at once, while that catches up."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

from cdfsl_jax.data import copies
from cdfsl_jax.errors import require
from cdfsl_jax.features import embedding
from cdfsl_jax.inference.fitted import MAX_SUPPORT, MAX_TRANSDUCTIVE_QUERIES, FittedClassifier
from cdfsl_jax.inference.validation import Validation
from cdfsl_jax.labelling import quick
from cdfsl_jax.labelling.collection import Collection

_JUDGED_AT_ONCE = 1_000


class Predictions(NamedTuple):
    classes: list[str]
    probabilities: Float[np.ndarray, "images way"]


class Settled(NamedTuple):
    predictions: Predictions
    validation: Validation | None
    correction: Float[np.ndarray, "images way"]  # from the quick logits to these


def settled(images: Collection, labels: Mapping[int, str]) -> Settled:
    """As `predict` gives it, if `labels` are in its order. It compiles for each new number of them."""
    transductive = images.classifier.transductive
    require(len(labels) <= MAX_SUPPORT, f"A classifier is limited to {MAX_SUPPORT:,} labels.")
    limit = MAX_TRANSDUCTIVE_QUERIES
    require(not transductive or images.size <= limit, f"A transductive classifier is limited to {limit:,} images.")
    names, codes = np.unique(list(labels.values()), return_inverse=True)
    distinct = copies.first_in_class(images.copy_groups(list(labels), codes), codes)
    examples = embedding.select(images.items, np.array(list(labels))[distinct])
    fitted = FittedClassifier.of_items(images.encoder, images.classifier, examples, codes[distinct], names.tolist())

    size = images.size if transductive else min(images.size, _JUDGED_AT_ONCE)
    blocks = [np.arange(start, start + size) % images.size for start in range(0, images.size, size)]
    probabilities = np.concatenate([fitted.judge(embedding.select(images.items, rows))[0] for rows in blocks])
    probabilities = probabilities[: images.size]
    correction = np.log(np.maximum(probabilities, 1e-30)) - _quick_logits(images, labels)[1]
    return Settled(Predictions(fitted.classes, probabilities), fitted.validation, correction.astype(np.float32))


def provisional(images: Collection, labels: Mapping[int, str], last: Settled | None) -> Predictions:
    """The last settled answers, moved as far as the new labels move the quick classifier's.

    Showing the quick classifier alone would change answers at every label, and change them back a moment later.
    """
    classes, logits = _quick_logits(images, labels)
    if last:
        _, now, then = np.intersect1d(classes, last.predictions.classes, return_indices=True)
        if len(now):
            correction = last.correction[:, then]
            logits[:, now] += correction - correction.mean(1, keepdims=True)
    return Predictions(classes, special.softmax(logits, 1))


def _quick_logits(images: Collection, labels: Mapping[int, str]) -> tuple[list[str], Float[np.ndarray, "images way"]]:
    names, codes = np.unique(list(labels.values()), return_inverse=True)
    return names.tolist(), quick.logits(images.vectors[list(labels)], codes, images.vectors[: images.size])
