"""From pool features to groups numbered from 0. An outlier is a group of its own."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from cdfsl_jax.clustering import neighbours

Features = Float[np.ndarray, "n dim"]
Labels = Int[np.ndarray, "n"]

NO_THRESHOLD = -1.0  # until a round has found a cluster
_PASSING_SHARE = 0.9


class Dbscan(NamedTuple):
    eps: float = 0.6
    eps_margin: float = 0.02
    min_samples: int = 4
    k1: int = 30
    k2: int = 6


def dbscan(features: Features, settings: Dbscan, threshold: float = NO_THRESHOLD) -> tuple[Labels, float]:
    """The reliable clusters under the Jaccard distance, and the independence threshold for later rounds."""
    from sklearn.cluster import DBSCAN

    from cdfsl_jax.clustering import jaccard

    # Copies of one point would all be within eps of each other: a dense graph, if the encoder has collapsed.
    distinct, copy_of = _distinct(features)
    near = neighbours.nearest(distinct, min(settings.k1, len(distinct)))
    graph = jaccard.graph(jaccard.encode(distinct, near, settings.k2), settings.eps + settings.eps_margin)
    tight, usual, loose = (
        _number(DBSCAN(eps, min_samples=settings.min_samples, metric="precomputed").fit_predict(graph))
        for eps in settings.eps + settings.eps_margin * np.array([-1, 0, 1])
    )
    labels, threshold = keep_reliable(tight, usual, loose, threshold)
    return labels[copy_of], threshold


def kmeans(features: Features, clusters: int) -> Labels:
    from sklearn.cluster import MiniBatchKMeans

    return _number(MiniBatchKMeans(min(clusters, len(features)), random_state=0).fit_predict(features))


def keep_reliable(tight: Labels, usual: Labels, loose: Labels, threshold: float) -> tuple[Labels, float]:
    """A point stays if its cluster is independent enough and no other member is more compact."""
    sizes = np.bincount(usual)
    compactness = _overlap(usual, tight)
    independence = _best_of_group(usual, _overlap(usual, loose)).astype(np.float32)  # as the threshold is stored
    if threshold == NO_THRESHOLD and sizes.max() > 1:
        threshold = float(np.quantile(independence[sizes > 1], 1 - _PASSING_SHARE, method="lower"))
    stays = (independence[usual] >= threshold) & (compactness == _best_of_group(usual, compactness)[usual])
    return _number(np.where(stays, usual, -1)), threshold


def census(labels: Labels) -> dict[str, float]:
    sizes = np.bincount(labels)
    return {"clusters": int((sizes > 1).sum()), "outliers": int((sizes == 1).sum()), "largest": int(sizes.max())}


def _distinct(features: Features) -> tuple[Features, Labels]:
    """The distinct rows in order of first appearance, and each row's place among them."""
    first: dict[bytes, int] = {}
    originals = np.array([first.setdefault(row.tobytes(), index) for index, row in enumerate(features)])
    kept, copy_of = np.unique(originals, return_inverse=True)
    return (features if len(kept) == len(features) else features[kept]), copy_of


def _number(labels: Labels) -> Labels:
    """Gives each point labelled -1 a group of its own, and closes the gaps in the numbers."""
    return np.unique(np.where(labels < 0, labels.max() + 1 + np.arange(len(labels)), labels), return_inverse=True)[1]


def _overlap(first: Labels, second: Labels) -> Float[np.ndarray, "n"]:
    """For each point, the intersection over union of its two groups."""
    _, pair, counts = np.unique(first.astype(np.int64) * len(first) + second, return_inverse=True, return_counts=True)
    return counts[pair] / (np.bincount(first)[first] + np.bincount(second)[second] - counts[pair])


def _best_of_group(labels: Labels, values: Float[np.ndarray, "n"]) -> Float[np.ndarray, "groups"]:
    best = np.zeros(labels.max() + 1)
    np.maximum.at(best, labels, values)
    return best
