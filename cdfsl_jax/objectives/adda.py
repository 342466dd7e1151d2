"""Adversarial discriminative domain adaptation (Tzeng et al., 2017)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from cdfsl_jax.data.sampling import Shuffled
from cdfsl_jax.data.sources import POOL, SOURCE
from cdfsl_jax.errors import require_positive
from cdfsl_jax.models import backbones
from cdfsl_jax.models.layers import init_mlp, mlp
from cdfsl_jax.objectives.base import Objective, Outcome, Setup, Step, Tree, View, classification, cross_entropy


@dataclasses.dataclass(frozen=True)
class Adda(Objective):
    """A discriminator tells a frozen copy's source features from the encoder's pool features; the encoder fools it."""

    name = "adda"

    batch: int = 64  # from each domain
    hidden: int = 500

    def __post_init__(self) -> None:
        require_positive(batch=self.batch, hidden=self.hidden)

    def views(self) -> tuple[View, ...]:
        return View(Shuffled(SOURCE, self.batch), encode=False), View(Shuffled(POOL, self.batch))

    def init_head(self, key: Array, setup: Setup) -> Tree:
        return init_mlp(key, (backbones.shapes(setup.model)[1], self.hidden, self.hidden, 2))

    def init_buffer(self, setup: Setup) -> Tree:
        return setup.encoder

    def loss(self, step: Step) -> Outcome:
        source_view, pool_view = self.views()
        source = backbones.features(step.model, step.buffers[self.name], step.batches[source_view].images)
        pool, discriminator, frozen = step.features[pool_view], step.heads[self.name], jax.lax.stop_gradient
        domains = jnp.repeat(jnp.arange(2), self.batch)
        telling = classification(mlp(discriminator, frozen(jnp.concatenate([source, pool]))), domains)
        fooling = cross_entropy(mlp(frozen(discriminator), pool), domains[: self.batch])
        return Outcome(telling.loss + fooling, {**telling.metrics, "telling": telling.loss, "fooling": fooling})
