"""A teacher's source-class predictions on the pool as targets.

With an averaged teacher this is Dynamic Distillation (Islam et al., 2021); with a fixed one, STARTUP's self-training
term (Phoo and Hariharan, 2021).
"""

import dataclasses

import jax
import jax.numpy as jnp
import optax

from cdfsl_jax.data.sampling import Shuffled
from cdfsl_jax.data.sources import POOL
from cdfsl_jax.errors import require_fraction, require_positive
from cdfsl_jax.models import backbones
from cdfsl_jax.objectives.base import Objective, Outcome, Setup, Step, Tree, View
from cdfsl_jax.objectives.supervised import Supervised


@dataclasses.dataclass(frozen=True)
class Distillation(Objective):
    """Cross-entropy from the teacher on a weak view to the student on a strong one: KL, up to a constant."""

    name = "distillation"
    needs = (Supervised.name,)

    batch: int = 64
    decay: float = 0.99  # of the teacher's average; 1 keeps it fixed
    temperature: float = 0.1  # of the teacher
    ramp: bool = True  # raise the weight from 0 on a cosine

    def __post_init__(self) -> None:
        require_positive(batch=self.batch, temperature=self.temperature)
        require_fraction(decay=self.decay)

    def views(self) -> tuple[View, ...]:
        sampler = Shuffled(POOL, self.batch)
        return View(sampler, "weak", encode=False), View(sampler, "strong")

    def init_buffer(self, setup: Setup) -> Tree:
        return {"encoder": setup.encoder, "head": setup.heads[Supervised.name]}

    def loss(self, step: Step) -> Outcome:
        weak, strong = self.views()
        teacher, student = step.buffers[self.name], {"encoder": step.encoder, "head": step.heads[Supervised.name]}
        features = backbones.features(step.model, teacher["encoder"], step.batches[weak].images)
        taught = Supervised.logits(teacher["head"], features)
        logits = Supervised.logits(student["head"], step.features[strong])
        loss = optax.softmax_cross_entropy(logits, jax.nn.softmax(taught / self.temperature)).mean()
        weight = (1 - jnp.cos(jnp.pi * step.progress)) / 2 if self.ramp else 1
        teacher = jax.tree.map(lambda old, new: self.decay * old + (1 - self.decay) * new, teacher, student)
        return Outcome(weight * loss, {"agreement": jnp.mean(logits.argmax(-1) == taught.argmax(-1))}, teacher)

    def without_source(self) -> None:
        return None
