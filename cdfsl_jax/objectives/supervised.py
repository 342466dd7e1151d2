"""Cross-entropy over the source classes."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from cdfsl_jax.data.sampling import Shuffled
from cdfsl_jax.data.sources import SOURCE
from cdfsl_jax.errors import require_known, require_positive
from cdfsl_jax.models import backbones
from cdfsl_jax.models.layers import init_mlp, mlp
from cdfsl_jax.models.network import Features
from cdfsl_jax.objectives.base import Objective, Outcome, Setup, Step, Tree, View, classification
from cdfsl_jax.objectives.rotation import TURNS


@dataclasses.dataclass(frozen=True)
class Supervised(Objective):
    name = "supervised"

    batch: int = 128
    augmentation: str = "weak"
    hidden: int = 0  # the width of a hidden layer in the head, which leaves the features less tied to these classes
    rotations: str = "none"  # "one" or "all" has the class loss see rotated images, as in S4L

    def __post_init__(self) -> None:
        require_positive(batch=self.batch)
        require_known("rotations", self.rotations, TURNS)

    def views(self) -> tuple[View, ...]:
        sampler = Shuffled(SOURCE, self.batch)
        return tuple(View(sampler, self.augmentation, turns=turns) for turns in TURNS[self.rotations])

    def init_head(self, key: Array, setup: Setup) -> Tree:
        hidden = (self.hidden,) if self.hidden else ()
        return init_mlp(key, (backbones.shapes(setup.model)[1], *hidden, setup.classes), standardise=True)

    @staticmethod
    def logits(head: Tree, features: Features) -> Float[Array, "batch classes"]:
        return mlp(head, features, standardise=True)

    def loss(self, step: Step) -> Outcome:
        features = jnp.concatenate([step.features[view] for view in self.views()])
        labels = jnp.concatenate([step.batches[view].labels for view in self.views()])
        return classification(self.logits(step.heads[self.name], features), labels)
