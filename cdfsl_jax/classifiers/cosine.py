"""The class mean of highest cosine: SimpleShot (Wang et al., 2019)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from cdfsl_jax.classifiers import base
from cdfsl_jax.classifiers.base import Classifier, Logits, Queries, State, Support, Targets
from cdfsl_jax.errors import require_positive


@dataclasses.dataclass(frozen=True)
class Cosine(Classifier):
    name = "cosine"

    scale: float = 10.0

    def __post_init__(self) -> None:
        require_positive(scale=self.scale)

    def fit(self, key: Array, support: Support, targets: Targets) -> State:
        centres = base.prototypes(support, targets)
        squared_lengths = jnp.sum(centres**2, -1) + base.handicaps(support, targets)
        return {"directions": centres * jax.lax.rsqrt(jnp.maximum(squared_lengths, 1e-24))[:, None]}

    def logits(self, state: State, queries: Queries) -> Logits:
        return self.scale * base.cosines(queries, state["directions"])
