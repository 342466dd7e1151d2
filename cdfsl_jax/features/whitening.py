"""Centring and shrunk whitening of features, fitted on the unlabelled pool."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from cdfsl_jax.models.ops import unit

Sample = Float[np.ndarray, "n dim"]

DIRECTIONS = 256  # the weaker ones are left as they are, which keeps the stored encoder small
_LEAST_SHRINKAGE = 0.004  # of the total variance
_TELLING_SHIFT = 0.08  # at this shift the shrinkage doubles. Other photos are near 0.02, and drawings above 0.15
_UNKNOWN_SHIFT = 0.04


class Whitening(NamedTuple):
    mean: Float[np.ndarray, "dim"]
    directions: Float[np.ndarray, "dim rank"]
    damping: Float[np.ndarray, "rank"]  # the share of each direction that is taken away


def whiten(whitening: Whitening, features: Float[Array, "batch dim"]) -> Float[Array, "batch dim"]:
    centred = features - whitening.mean
    return unit(centred - (centred @ whitening.directions * whitening.damping) @ whitening.directions.T)


def shift(pool: Sample, source: Sample) -> float:
    """The squared distance between the domains' means, over the source's total variance."""
    return float(np.sum((pool.mean(0) - source.mean(0)) ** 2) / (source.var(0).sum() + 1e-12))


def shrinkage(pool: Sample, source: Sample | None) -> float:
    """Whitening helps under a domain shift and hurts without one, so it fades to plain centring as the shift does."""
    found = _UNKNOWN_SHIFT if source is None else shift(pool, source)
    return _LEAST_SHRINKAGE * (1 + (_TELLING_SHIFT / (found + 1e-6)) ** 2) + 1 / len(pool)


def fit(pool: Sample, source: Sample | None) -> Whitening:
    """Up to scale, (covariance + shrinkage x total variance x I) ** -1/2."""
    from sklearn.utils.extmath import randomized_svd

    mean = pool.mean(0)
    _, singular, directions = randomized_svd(pool - mean, min(DIRECTIONS, *pool.shape), n_iter=4, random_state=0)
    shares = singular**2 / (len(pool) * pool.var(0).sum() + 1e-12)
    return Whitening(mean, directions.T, 1 - (1 + shares / shrinkage(pool, source)) ** -0.5)
