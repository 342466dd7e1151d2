"""Features fitted to the neighbours in an unlabelled pool.

Near neighbours in the pool are mostly of one class, so the directions in which they differ are mostly nuisance, and are
damped. That also holds for classes that the pool lacks. Whitening by the pool's whole covariance would instead damp the
directions that part its classes. An image also gets coordinates on the pool's neighbour graph, where a class is
connected even if it is long. They count for less the further the image lies from the pool.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from cdfsl_jax.features.whitening import DIRECTIONS, Sample, Whitening, whiten
from cdfsl_jax.models.network import Features
from cdfsl_jax.models.ops import unit

SMALLEST_POOL = 20

# Chosen on validation images. A small pool shows less, so it moves the features less.
_ENOUGH_FOR_EARLY_PARTS, _ENOUGH_TO_DAMP, _ENOUGH_FOR_A_GRAPH = 400, 500, 1000
_EARLY_WEIGHT = 0.5  # of each part's variance, as a share of the last part's
_HALVING_SHARE = 0.01  # a direction that holds this share of the neighbours' differences is halved
_GRAPH_SHARE, _GRAPH_REACH, COORDINATES = 0.25, 0.9, 64
_SHARPNESS, _FADING = 3, 4  # powers of a neighbour's cosine, and of an image's nearness to the pool


class Neighbourhood(NamedTuple):
    scales: Float[np.ndarray, "dim"]  # of the parts, before the whitening
    anchors: Float[np.ndarray, "pool dim"]  # the pool's own features, in half precision
    coordinates: Float[np.ndarray, "pool coordinates"]
    nearness: Float[np.ndarray, ""]  # the median over the pool of the mean cosine to one's neighbours


def situate(neighbourhood: Neighbourhood, whitening: Whitening, parts: Sequence[Features]) -> Features:
    """The damped features and the graph's coordinates, together of unit length."""
    scales, anchors, coordinates, usual_nearness = neighbourhood
    features = whiten(whitening, jnp.concatenate(parts, -1) * scales)
    cosines, nearest = jax.lax.top_k(features @ anchors.astype(jnp.float32).T, _neighbour_count(len(anchors)))
    place = unit(jnp.einsum("bk,bkc->bc", jnp.maximum(cosines, 0) ** _SHARPNESS, jnp.asarray(coordinates)[nearest]))
    nearness = jnp.clip(cosines.mean(1, keepdims=True) / usual_nearness, 0, 1)
    share = _GRAPH_SHARE * min(len(anchors) / _ENOUGH_FOR_A_GRAPH, 1) * nearness**_FADING
    return jnp.concatenate([jnp.sqrt(1 - share) * features, jnp.sqrt(share) * place], -1)


def fit(parts: Sequence[Sample]) -> tuple[Neighbourhood, Whitening]:
    """From each pool image's parts, the network's own features last."""
    count = len(parts[0])
    weights = [_EARLY_WEIGHT * min(count / _ENOUGH_FOR_EARLY_PARTS, 1)] * (len(parts) - 1) + [1]
    each = [np.full(x.shape[1], weight / (x.var(0).sum() + 1e-12)) for x, weight in zip(parts, weights, strict=True)]
    scales = np.sqrt(np.concatenate(each)).astype(np.float32)
    pool = np.concatenate(parts, -1) * scales
    mean = pool.mean(0)
    centred = damped = np.asarray(unit(jnp.asarray(pool - mean)))
    axes = _main_axes(centred)
    for _ in range(2):  # the second time, with the better neighbours that the first gives
        whitening = Whitening(mean, *_nuisance(centred, axes, _neighbours(damped)[0]))
        damped = np.asarray(whiten(whitening, jnp.asarray(pool)))
    nearest, cosines = _neighbours(damped)
    nearness = np.asarray(max(np.median(cosines.mean(1)), 1e-6), np.float32)
    return Neighbourhood(scales, damped.astype(np.float16), _coordinates(nearest, cosines), nearness), whitening


def _neighbour_count(pool_size: int) -> int:
    return min(max(pool_size // 40, 3), 10)


def _neighbours(pool: Sample) -> tuple[Int[np.ndarray, "n k"], Float[np.ndarray, "n k"]]:
    cosines, count = pool @ pool.T, _neighbour_count(len(pool))
    np.fill_diagonal(cosines, -np.inf)
    nearest = np.argpartition(-cosines, count, 1)[:, :count]
    return nearest, np.take_along_axis(cosines, nearest, 1)


def _main_axes(centred: Sample) -> Float[np.ndarray, "dim rank"]:
    from sklearn.utils.extmath import randomized_svd

    rank = min(DIRECTIONS, len(centred) - 1, centred.shape[1])
    return randomized_svd(centred, rank, n_iter=4, random_state=0)[2].T


def _nuisance(centred: Sample, axes: np.ndarray, nearest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The main directions of the differences between neighbours, and the share of each to take away."""
    points = centred @ axes
    differences = (points[:, None] - points[nearest]).reshape(-1, axes.shape[1])
    variances, directions = np.linalg.eigh(differences.T @ differences)
    shares = np.maximum(variances, 0) / (variances.sum() + 1e-12)
    halving = _HALVING_SHARE * max(_ENOUGH_TO_DAMP / len(centred), 1) ** 0.5
    return axes @ directions, shares / (shares + halving)


def _coordinates(nearest: np.ndarray, cosines: np.ndarray) -> Float[np.ndarray, "pool coordinates"]:
    """The smoothest eigenvectors of the graph, each weighted as label propagation would (Zhou et al., 2004)."""
    from scipy import linalg

    count = len(nearest)
    links = np.zeros((count, count), np.float32)
    np.put_along_axis(links, nearest, np.maximum(cosines, 0) ** _SHARPNESS, 1)
    links += links.T
    root_degrees = np.sqrt(links.sum(1) + 1e-9)
    largest = count - min(COORDINATES, count // 4), count - 1
    smoothness, vectors = linalg.eigh(links / root_degrees / root_degrees[:, None], subset_by_index=largest)
    places = np.asarray(unit(jnp.asarray(vectors / (1 - _GRAPH_REACH * smoothness))))
    return places - places.mean(0)
