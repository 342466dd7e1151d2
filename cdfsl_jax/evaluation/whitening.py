"""Centring and shrunk whitening of features, fitted on the unlabelled pool."""

from typing import NamedTuple

import numpy as np
from jax import Array
from jaxtyping import Float

from cdfsl_jax.models.ops import unit

_DIRECTIONS = 256  # the weaker ones are left as they are, which keeps the stored encoder small


class Whitening(NamedTuple):
    mean: Float[np.ndarray, "dim"]
    directions: Float[np.ndarray, "dim rank"]
    damping: Float[np.ndarray, "rank"]  # the share of each direction that is taken away


def whiten(whitening: Whitening, features: Float[Array, "batch dim"]) -> Float[Array, "batch dim"]:
    centred = features - whitening.mean
    return unit(centred - (centred @ whitening.directions * whitening.damping) @ whitening.directions.T)


def fit(pool: Float[np.ndarray, "n dim"], source: Float[np.ndarray, "m dim"] | None) -> Whitening:
    mean = pool.mean(0)
    variances, directions = np.linalg.eigh(np.cov(pool.T))
    variances, directions = variances[::-1][:_DIRECTIONS].clip(0), directions[:, ::-1][:, :_DIRECTIONS]
    damping = 1 - (1 + variances / (0.01 * variances.sum() + 1e-12)) ** -0.5
    return Whitening(mean, directions.astype(np.float32), damping.astype(np.float32))
