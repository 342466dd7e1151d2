"""Ridge regression to the one-hot targets, with an intercept that is not penalised."""

import dataclasses

import jax.numpy as jnp
from jax.scipy import linalg

from cdfsl_jax.classifiers.base import Support, Targets
from cdfsl_jax.classifiers.linear import Linear, Shares, Solution
from cdfsl_jax.errors import require_positive


@dataclasses.dataclass(frozen=True)
class Ridge(Linear):
    name = "ridge"

    alpha: float = 1.0

    def __post_init__(self) -> None:
        require_positive(alpha=self.alpha)

    def solve(self, centred: Support, targets: Targets, shares: Shares) -> Solution:
        (count, dim), bias = centred.shape, jnp.full(targets.shape[1], 1 / targets.shape[1])
        wanted = targets - bias
        if count <= dim:
            dual = linalg.solve(centred @ centred.T + jnp.diag(self.alpha / shares), wanted, assume_a="pos")
            return dual.T @ centred, bias
        weighted = centred.T * shares
        weights = linalg.solve(weighted @ centred + self.alpha * jnp.eye(dim), weighted @ wanted, assume_a="pos")
        return weights.T, bias
