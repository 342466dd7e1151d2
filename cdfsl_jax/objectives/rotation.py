"""Rotation prediction on the source and the pool (Gidaris et al., 2018): phase 1 of the paper's algorithm 2."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from cdfsl_jax.data.sampling import Shuffled
from cdfsl_jax.data.sources import POOL, SOURCE
from cdfsl_jax.errors import require, require_known, require_positive
from cdfsl_jax.models import backbones
from cdfsl_jax.models.layers import init_mlp, mlp
from cdfsl_jax.objectives.base import Objective, Outcome, Setup, Step, Tree, View, classification

TURNS: dict[str, tuple[int | None, ...]] = {"none": (0,), "one": (None,), "all": (0, 1, 2, 3)}


@dataclasses.dataclass(frozen=True)
class Rotation(Objective):
    """The mean over the domains of the cross-entropy of each image's turn."""

    name = "rotation"

    batch: int = 32  # from each domain
    domains: tuple[str, ...] = (SOURCE, POOL)
    rotations: str = "one"  # one random turn an image, or "all" four
    head_layers: int = 2

    def __post_init__(self) -> None:
        require_positive(batch=self.batch, head_layers=self.head_layers)
        require_known("rotations", self.rotations, ("one", "all"))
        require(self.domains, f"domains must name {SOURCE}, {POOL} or both.")
        for domain in self.domains:
            require_known("domain", domain, (SOURCE, POOL))

    def views(self) -> tuple[View, ...]:
        samplers = [Shuffled(domain, self.batch) for domain in self.domains]
        return tuple(View(sampler, turns=turns) for sampler in samplers for turns in TURNS[self.rotations])

    def init_head(self, key: Array, setup: Setup) -> Tree:
        return init_mlp(key, (*[backbones.shapes(setup.model)[1]] * self.head_layers, 4))

    def loss(self, step: Step) -> Outcome:
        features = jnp.concatenate([step.features[view] for view in self.views()])
        turns = jnp.concatenate([step.batches[view].turns for view in self.views()])
        return classification(mlp(step.heads[self.name], features), turns)

    def without_source(self) -> Objective | None:
        return dataclasses.replace(self, domains=(POOL,)) if POOL in self.domains else None
