"""A stage's optimiser and learning-rate schedule."""

import dataclasses
import math

import jax
import optax

from cdfsl_jax.errors import require, require_fraction, require_known, require_positive
from cdfsl_jax.objectives.base import Scalar, Tree


@dataclasses.dataclass(frozen=True)
class Optimizer:
    name: str = "sgd"
    learning_rate: float = 0.1
    head_rate: float = 1.0  # the heads' learning rate, as a multiple of the encoder's
    momentum: float = 0.9  # Nesterov's, or Adam's beta1
    weight_decay: float = 5e-4  # added to the gradient for sgd and adam; decoupled for adamw and muon
    schedule: str = "cosine"
    warmup: float = 0.05  # share of the stage
    drop_every: float = 0.2  # the step schedule multiplies the rate by `drop` after each such share of the stage
    drop: float = 0.5

    def __post_init__(self) -> None:
        require_known("optimizer", self.name, ("sgd", "adam", "adamw", "muon"))
        require_known("schedule", self.schedule, ("cosine", "step", "constant"))
        require_fraction(warmup=self.warmup, drop=self.drop)
        require_positive(drop_every=self.drop_every)
        require(self.momentum < 1, f"momentum must be below 1, not {self.momentum}.")

    def rate(self, progress: float) -> float:
        """The encoder's learning rate, `progress` of the way through the stage."""
        decay = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "step": self.drop ** math.floor(progress / self.drop_every),
            "constant": 1,
        }[self.schedule]
        return self.learning_rate * decay * min(progress / max(self.warmup, 1e-9), 1)

    def direction(self) -> optax.GradientTransformation:
        """The update at a rate of 1. The rate comes in as data, so that other rates and lengths compile nothing."""
        match self.name:
            case "sgd":
                return optax.chain(optax.add_decayed_weights(self.weight_decay), optax.sgd(1, self.momentum, True))
            case "adam":
                return optax.chain(optax.add_decayed_weights(self.weight_decay), optax.adam(1, self.momentum))
            case "adamw":
                return optax.adamw(1, self.momentum, weight_decay=self.weight_decay)
        return optax.contrib.muon(
            1,
            beta=self.momentum,
            weight_decay=self.weight_decay,
            consistent_rms=0.2,  # Adam's step size, so that one rate serves the weights that Muon leaves to Adam
            muon_weight_dimension_numbers=_muon_matrices,
        )

    def update(
        self, weights: Tree, gradients: Tree, state: optax.OptState, rate: Scalar
    ) -> tuple[Tree, optax.OptState]:
        updates, state = self.direction().update(gradients, state, weights)
        rates = {"encoder": rate, "heads": self.head_rate * rate}
        return {part: optax.tree.add_scale(weights[part], rates[part], updates[part]) for part in weights}, state


def _muon_matrices(weights: Tree) -> Tree:
    """Muon orthogonalises the encoder's kernels, each as an inputs x outputs matrix."""

    def axes(path: tuple, weight: jax.Array) -> optax.contrib.MuonDimensionNumbers | None:
        if (path[0].key, path[-1].key) != ("encoder", "kernel"):
            return None
        return optax.contrib.MuonDimensionNumbers(tuple(range(weight.ndim - 1)), weight.ndim - 1)

    return jax.tree.map_with_path(axes, weights)
