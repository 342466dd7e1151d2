"""Few-shot accuracy of an encoder on labelled images, or of features made elsewhere."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from cdfsl_jax import files
from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import abridged, require
from cdfsl_jax.evaluation import classifiers, embedding, episodes, statistics
from cdfsl_jax.evaluation.classifiers import ADAPTED, Classifier
from cdfsl_jax.evaluation.episodes import Scores, Task
from cdfsl_jax.evaluation.protocol import Protocol
from cdfsl_jax.inference.encoder import Encoder


class Scored(NamedTuple):
    result: dict[str, Any]
    scores: Scores


def require_fit(protocol: Protocol, support: Listing | ImageSet, queries: Listing | ImageSet | None = None) -> None:
    """Refuses images that cannot fill the episodes. Queries come from `support` too, unless they have their own."""

    def check(images: Listing | ImageSet, shot: int, query: int) -> None:
        episodes.require_enough(images.origin, images.class_sizes, protocol.way, shot, query, "--query")

    check(support, max(protocol.shots), 0 if queries else protocol.query)
    if not queries:
        return
    both = f"{support.origin} and {queries.origin}"
    lone = sorted(set(support.class_sizes) ^ set(queries.class_sizes))
    require(not lone, f"{both} must have the same classes. Only one of them has:{abridged(lone)}")
    check(queries, 0, protocol.query)
    if isinstance(support, ImageSet) and isinstance(queries, ImageSet):
        shared = queries.names[np.isin(queries.digests, support.digests)].tolist()
        require(not shared, f"{len(shared):,} images are in both {both}:{abridged(shared)}")


def score_images(encoder: Encoder, protocol: Protocol, seed: int, *sets: ImageSet) -> list[Scored]:
    """Embeds each image once for each kind of feature. A second set, if there is one, gives the queries."""
    labels, first_query = np.concatenate([images.labels for images in sets]), len(sets[0]) if sets[1:] else None
    embedded: dict[tuple, Any] = {}
    scored = []
    for name in protocol.classifiers:
        readout = encoder.readout(name)
        kind = type(readout), getattr(readout, "block", None)
        if kind not in embedded:
            embedded[kind] = embedding.join(embedding.embed(readout, images) for images in sets)
        for task in protocol.tasks(seed):
            scored.append(_score(name, encoder.classifier(name, task.shot), embedded[kind], labels, task, first_query))
    return scored


def score_features(
    features: ArrayLike, labels: ArrayLike, protocol: Protocol, seed: int, adapted: bool
) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The results, and a description of the data."""
    rows, names = np.asarray(features), np.squeeze(np.asarray(labels))
    require(rows.dtype.kind in "fiub", f"The features must be numbers, not {rows.dtype}.")
    require(rows.ndim >= 2 and rows.size, f"The features must have a row for each image, not shape {rows.shape}.")
    require(
        names.shape == (len(rows),),
        f"There are {len(rows):,} rows of features, but the labels have shape {names.shape}.",
    )
    rows = rows.reshape(len(rows), -1).astype(np.float32, copy=False)
    require(np.isfinite([rows.min(), rows.max()]).all(), "The features hold NaN or infinite values.")
    require(names.dtype.kind != "f" or np.isfinite(names).all(), "The labels hold NaN or infinite values.")
    classes, numbers, sizes = np.unique(names, return_inverse=True, return_counts=True)
    counts = dict(zip(map(str, classes.tolist()), sizes.tolist(), strict=True))
    episodes.require_enough("the features", counts, protocol.way, max(protocol.shots), protocol.query, "--query")
    results = []
    for name in protocol.classifiers:
        require(
            adapted or not name.startswith(ADAPTED), f"{name} needs features from `cdfsl embed --classifier {name}`."
        )
        classifier, full_name = classifiers.on_features(name), ADAPTED * adapted + name.removeprefix(ADAPTED)
        results += [_score(full_name, classifier, rows, numbers, task).result for task in protocol.tasks(seed)]
    fingerprint = files.checksum({"sums": rows.sum(1), "labels": numbers})
    return results, {"images": len(rows), "classes": len(classes), "fingerprint": fingerprint}


def _score(
    name: str, classifier: Classifier, items: Any, labels: np.ndarray, task: Task, first_query: int | None = None
) -> Scored:
    scores = episodes.run(classifier, items, labels, task, first_query)
    return Scored(statistics.result(scores.correct, task, name, classifier.transductive), scores)
