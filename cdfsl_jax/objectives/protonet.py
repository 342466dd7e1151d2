"""Episodic training with the centroid classifier (Snell et al., 2017): phase 2 of the paper's algorithm 2."""

import dataclasses
from collections.abc import Mapping

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from cdfsl_jax.data.sampling import Episodes
from cdfsl_jax.data.sizes import require_enough
from cdfsl_jax.data.sources import SOURCE
from cdfsl_jax.errors import require, require_positive
from cdfsl_jax.objectives.base import Objective, Outcome, Step, View, classification


@dataclasses.dataclass(frozen=True)
class ProtoNet(Objective):
    """Each episode is a task of every shot count: a 1-shot task uses the first support image of each class."""

    name = "protonet"
    size_field = "query"

    way: int = 5
    shots: tuple[int, ...] = (1, 5)
    query: int = 15
    episodes: int = 1  # a step
    temperature: float = 0.1  # for each feature: 0.1 divides ResNet-12's squared distance by 64

    def __post_init__(self) -> None:
        require(self.way >= 2, f"way must be at least 2, not {self.way}.")
        require_positive(shots=min(self.shots, default=0), query=self.query)
        require_positive(episodes=self.episodes, temperature=self.temperature)

    def views(self) -> tuple[View, ...]:
        return (View(Episodes(SOURCE, self.episodes, self.way, max(self.shots) + self.query)),)

    def check_source(self, origin: str, sizes: Mapping[str, int], option: str) -> None:
        require_enough(origin, sizes, self.way, max(self.shots), self.query, f"{option}.query")

    def by_class(self, rows: Float[Array, "batch *rest"]) -> Float[Array, "episodes way per_class *rest"]:
        return rows.reshape(self.episodes, self.way, -1, *rows.shape[1:])

    def distances(self, step: Step, shot: int) -> Float[Array, "episodes queries way"]:
        """Each query's mean squared difference from each prototype."""
        features = self.by_class(step.features[self.views()[0]])
        prototypes = features[:, :, :shot].mean(2)
        queries = features[:, :, -self.query :].reshape(self.episodes, -1, features.shape[-1])
        return jnp.mean((queries[:, :, None] - prototypes[:, None]) ** 2, -1)

    def loss(self, step: Step) -> Outcome:
        distances = jnp.concatenate([self.distances(step, shot) for shot in self.shots])
        labels = jnp.tile(jnp.repeat(jnp.arange(self.way), self.query), len(distances))
        return classification(-distances.reshape(-1, self.way) / self.temperature, labels)
