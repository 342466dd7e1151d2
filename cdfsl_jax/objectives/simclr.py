"""SimCLR (Chen et al., 2020): two views of an image find each other in the batch."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from cdfsl_jax.data.sampling import Shuffled
from cdfsl_jax.data.sources import POOL
from cdfsl_jax.errors import require_positive
from cdfsl_jax.models import backbones
from cdfsl_jax.models.layers import init_mlp, mlp
from cdfsl_jax.models.ops import unit
from cdfsl_jax.objectives.base import Objective, Outcome, Setup, Step, Tree, View, classification


def nt_xent(projections: Float[Array, "twice_batch dim"], temperature: float) -> Outcome:
    """Row i and row i + batch are the two views of image i."""
    rows = jnp.arange(len(projections))
    similarities = unit(projections) @ unit(projections).T / temperature
    return classification(jnp.where(rows[:, None] == rows, -jnp.inf, similarities), jnp.roll(rows, len(rows) // 2))


@dataclasses.dataclass(frozen=True)
class SimClr(Objective):
    name = "simclr"

    batch: int = 32  # pool images, each seen twice
    temperature: float = 0.2
    hidden: int = 512
    projection: int = 128

    def __post_init__(self) -> None:
        require_positive(batch=self.batch, temperature=self.temperature, hidden=self.hidden, projection=self.projection)

    def views(self) -> tuple[View, ...]:
        return tuple(View(Shuffled(POOL, self.batch), "strong", copy) for copy in range(2))

    def init_head(self, key: Array, setup: Setup) -> Tree:
        return init_mlp(key, (backbones.shapes(setup.model)[1], self.hidden, self.projection), standardise=True)

    def loss(self, step: Step) -> Outcome:
        features = jnp.concatenate([step.features[view] for view in self.views()])
        return nt_xent(mlp(step.heads[self.name], features, standardise=True), self.temperature)
