"""Testing a fitted classifier on labelled images that are not copies of its examples, or of each other."""

import collections
import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from cdfsl_jax import console
from cdfsl_jax.data import copies, labels
from cdfsl_jax.data.listing import Listing, counted
from cdfsl_jax.errors import abridged, require
from cdfsl_jax.evaluation import statistics
from cdfsl_jax.inference import streaming
from cdfsl_jax.inference.fitted import FittedClassifier
from cdfsl_jax.inference.streaming import OnBroken

LEFT_OUT = {
    "copies_of_examples": "copies of the examples",
    "copies": "copies of other test images",
    "disputed": "copies that have different labels",
    "unreadable": "unreadable",
}
_MOST_UNLIKE_COPIES = 2  # of one example. More images that resemble it, and differ in their details, are lookalikes


class Tested(NamedTuple):
    figures: dict[str, Any]
    fitted: FittedClassifier
    images: Listing  # all but the copies, with their true labels
    guesses: list[str]
    confidences: Float[np.ndarray, "n"]


def run(fitted: FittedClassifier, test: Listing, on_broken: OnBroken) -> Tested:
    classes = fitted.classes
    require(len(classes) > 1, "A classifier of one class always gives that class, so there is nothing to score.")
    test = dataclasses.replace(test, labels=labels.spelled_like(test.labels or [], classes))
    require(
        set(classes) & set(test.class_sizes),
        f"{test.origin} has none of the classifier's classes, which are:{abridged([repr(name) for name in classes])}",
    )
    console.say(f"Test: {test.counts()}.")
    answers = {
        path: (classes[shares.argmax()], shares.max(), signature)
        for path, shares, _, signature in fitted.judgements(test, on_broken)
    }
    require(answers, f"There is no readable image in {test.origin}.")
    readable = test.select([place for place, name in enumerate(test.names) if name in answers])
    kept, left_out = _without_copies(fitted, readable, np.stack([answers[name][2] for name in readable.names]))
    images = readable.select(np.flatnonzero(kept).tolist())
    require(
        set(classes) & set(images.class_sizes),
        f"No image of the classifier's classes is left in {test.origin}. A test needs images other than the examples.",
    )
    guesses, confidences, _ = zip(*(answers[name] for name in images.names), strict=True)
    figures = _figures(collections.Counter(zip(images.labels or [], guesses, strict=True)), classes)
    figures |= {"left_out": left_out | {"unreadable": len(test.names) - len(readable.names)}}
    figures |= {"classifier": fitted.classifier.label, "transductive": fitted.classifier.transductive}
    return Tested(figures, fitted, images, list(guesses), np.array(confidences))


def _without_copies(
    fitted: FittedClassifier, test: Listing, signatures: copies.Signatures
) -> tuple[Bool[np.ndarray, "n"], dict[str, int]]:
    """Which images count, and how many do not for each cause."""
    numbers = np.unique(test.labels or [], return_inverse=True)[1]
    groups = copies.groups(signatures, streaming.pixels_of(test, fitted.encoder.framing), numbers)
    seen = np.isin(groups, groups[_copies_of_examples(signatures, groups, fitted.signatures)])
    disputed = copies.disputed(groups, numbers) & ~seen
    repeated = (groups != np.arange(len(groups))) & ~seen & ~disputed
    causes = {"copies_of_examples": seen, "copies": repeated, "disputed": disputed}
    for cause, dropped in causes.items():
        if names := [test.names[place] for place in np.flatnonzero(dropped).tolist()]:
            console.say(f"Left out {counted(len(names), 'image')} as {LEFT_OUT[cause]}:{abridged(names)}")
    return ~(seen | disputed | repeated), {cause: int(dropped.sum()) for cause, dropped in causes.items()}


def _copies_of_examples(
    signatures: copies.Signatures, groups: copies.Index, examples: copies.Signatures
) -> Bool[np.ndarray, "n"]:
    """The examples' pixels are gone, so only the test images can show that a likeness is not a copy's."""
    nearest = copies.matches(signatures, examples) + 1  # 0: none
    unlike_images = np.bincount(np.unique(np.stack([nearest, groups]), axis=1)[0])
    near = (nearest > 0) & (unlike_images[nearest] <= _MOST_UNLIKE_COPIES)
    return near | (copies.exact_matches(signatures, examples) >= 0)


def _figures(pairs: collections.Counter[tuple[str, str]], classes: list[str]) -> dict[str, Any]:
    """From the counts of true class and guess. Images of classes that the classifier lacks are in no accuracy."""
    known, sizes = set(classes), collections.Counter[str]()
    for (truth, _), count in pairs.items():
        sizes[truth] += count
    tested = [name for name in classes if sizes[name]]
    right, counts = np.array([(pairs[name, name], sizes[name]) for name in tested]).T
    accuracy = right.sum() / counts.sum()
    mistakes = [(truth, guess) for truth, guess in pairs if truth != guess]
    mistakes.sort(key=lambda pair: (pair[0] not in known, -pairs[pair], pair))
    return {
        "images": int(counts.sum()),
        **_in_per_cent("accuracy", accuracy, *statistics.wilson(accuracy, counts.sum())),
        **_in_per_cent("balanced_accuracy", *statistics.balanced(right / counts, counts)),
        "classes": [
            {"label": name, "images": count, **_in_per_cent("recall", share, *statistics.wilson(share, count))}
            for name, count, share in zip(tested, counts.tolist(), right / counts, strict=True)
        ],
        "confusions": [
            {"label": truth, "predicted": guess, "images": pairs[truth, guess]} for truth, guess in mistakes
        ],
        "untested_classes": [name for name in classes if not sizes[name]],
        "unknown_classes": {name: sizes[name] for name in sorted(set(sizes) - known)},
    }


def _in_per_cent(name: str, share: float, low: float, high: float) -> dict[str, Any]:
    return {name: 100 * float(share), f"{name}_interval": [100 * low, 100 * high]}
