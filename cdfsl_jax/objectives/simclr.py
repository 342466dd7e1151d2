"""SimCLR (Chen et al., 2020): two views of an image find each other in the batch."""

import dataclasses
import sys
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from cdfsl_jax.data import augment
from cdfsl_jax.data.sampling import Shuffled
from cdfsl_jax.data.sources import POOL
from cdfsl_jax.errors import require_positive
from cdfsl_jax.models import backbones
from cdfsl_jax.models.layers import init_mlp, mlp
from cdfsl_jax.models.ops import host_unit, unit
from cdfsl_jax.objectives.base import Batch, Host, Objective, Outcome, Setup, Step, Tree, View, classification

_IMAGES_TO_JUDGE, _UPRIGHT_SHIFT = 256, 0.08  # tiles and leaves shift by up to 0.05, photos by 0.1, digits by 1


def nt_xent(projections: Float[Array, "twice_batch dim"], temperature: float) -> Outcome:
    """Row i and row i + batch are the two views of image i."""
    rows = jnp.arange(len(projections))
    similarities = unit(projections) @ unit(projections).T / temperature
    return classification(jnp.where(rows[:, None] == rows, -jnp.inf, similarities), jnp.roll(rows, len(rows) // 2))


def shift_when_turned(upright: Float[np.ndarray, "n dim"], turned: Float[np.ndarray, "n dim"]) -> float:
    """How far turning moves the mean feature, squared, over the total variance. It is 0 where no way is up."""
    moves, count = turned - upright, len(upright)
    shared = (np.sum(moves.sum(0) ** 2) - np.sum(moves**2)) / max(count * (count - 1), 1)  # without sampling's bias
    return float(shared / (upright.var(0).sum() + 1e-12))


@dataclasses.dataclass(frozen=True)
class SimClr(Objective):
    name = "simclr"

    batch: int = 32  # pool images, each seen twice
    temperature: float = 0.2
    hidden: int = 512
    projection: int = 128
    symmetries: bool = False  # turn and mirror the views, if the pool's images have no way up

    def __post_init__(self) -> None:
        require_positive(batch=self.batch, temperature=self.temperature, hidden=self.hidden, projection=self.projection)

    def views(self) -> tuple[View, ...]:
        return tuple(View(Shuffled(POOL, self.batch), "strong", copy) for copy in range(2))

    def init_head(self, key: Array, setup: Setup) -> Tree:
        return init_mlp(key, (backbones.shapes(setup.model)[1], self.hidden, self.projection), standardise=True)

    def init_buffer(self, setup: Setup) -> Tree:
        return {"turning": jnp.zeros((), bool)} if self.symmetries else {}

    def round_length(self) -> int | None:
        return sys.maxsize if self.symmetries else None

    def refresh(self, buffer: Tree, host: Host) -> tuple[Tree, dict[str, float]]:
        both = (host_unit(host.embed(POOL, _IMAGES_TO_JUDGE, turns)) for turns in (0, 1))
        shift = shift_when_turned(*both)
        return {"turning": np.asarray(shift < _UPRIGHT_SHIFT)}, {"shift": round(shift, 4)}

    def describe_round(self, figures: Mapping[str, float]) -> str:
        if figures["shift"] < _UPRIGHT_SHIFT:
            return "The encoder finds no way up in the images, so training turns and mirrors them."
        return "The images have a way up, so training keeps it."

    def edit(self, step: Step) -> Mapping[View, Batch]:
        def moved(view: View) -> Batch:
            batch, key = step.batches[view], jax.random.fold_in(step.key, view.copy)
            moves = jax.random.randint(key, batch.rows.shape, 0, 8) * step.buffers[self.name]["turning"]
            images = jnp.where(moves[:, None, None, None] >= 4, batch.images[:, :, ::-1], batch.images)
            return batch._replace(images=augment.rotate(images, moves % 4), turns=moves % 4)

        return {view: moved(view) for view in self.views() if self.symmetries}

    def loss(self, step: Step) -> Outcome:
        features = jnp.concatenate([step.features[view] for view in self.views()])
        return nt_xent(mlp(step.heads[self.name], features, standardise=True), self.temperature)
