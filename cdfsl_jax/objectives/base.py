"""What an objective is: a frozen dataclass of settings whose methods are pure functions.

It names the views of images that it needs. The training step draws and augments each distinct view once, passes them
through the encoder together, and hands the result to `loss`.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Int

from cdfsl_jax.data.augment import Images
from cdfsl_jax.data.sampling import Sampler
from cdfsl_jax.data.sources import SOURCE
from cdfsl_jax.models.backbones import Activation, Features, ModelSpec, Variables
from cdfsl_jax.models.ops import Maps

Tree = dict[str, Any]  # nested dictionaries of arrays
Scalar = Float[Array, ""]


@dataclasses.dataclass(frozen=True)
class View:
    """A batch of images as an objective wants to see it. Equal views are computed once."""

    sampler: Sampler
    augmentation: str = "weak"
    copy: int = 0  # another copy is the same images, augmented independently
    turns: int | None = 0  # right angles; None turns each image at random
    encode: bool = True  # whether it goes through the encoder that is being trained


class Batch(NamedTuple):
    images: Images
    rows: Int[Array, "batch"]  # positions in the split
    labels: Int[Array, "batch"]
    turns: Int[Array, "batch"]


class Setup(NamedTuple):
    """What is known when a stage starts."""

    model: ModelSpec
    encoder: Variables
    heads: Tree  # of earlier objectives, by name
    classes: int  # in the source
    pool_size: int


class Step(NamedTuple):
    """What is known within a training step."""

    model: ModelSpec
    encoder: Variables
    heads: Tree  # trained by gradient, by objective name
    buffers: Tree  # all other state, by objective name
    key: Array
    progress: Scalar  # through the stage, from 0 to 1
    batches: Mapping[View, Batch]
    outputs: Mapping[View, Activation]  # of the last block
    features: Mapping[View, Features]


class Outcome(NamedTuple):
    loss: Scalar
    metrics: dict[str, Scalar]
    buffer: Tree | None = None  # replaces the objective's buffer


class Host(NamedTuple):
    """What an objective may ask for between rounds."""

    embed: Callable[[str], Float[np.ndarray, "n dim"]]  # a split's features under the current encoder
    labels: Mapping[str, Int[np.ndarray, "n"]]


@dataclasses.dataclass(frozen=True)
class Objective:
    name: ClassVar[str]
    needs: ClassVar[tuple[str, ...]] = ()  # objectives of this or an earlier stage whose state it reads
    kinds: ClassVar[dict[str, type["Objective"]]] = {}  # every subclass, by name

    weight: float = 1.0

    def __init_subclass__(cls) -> None:
        Objective.kinds[cls.name] = cls

    def views(self) -> tuple[View, ...]:
        raise NotImplementedError

    def loss(self, step: Step) -> Outcome:
        raise NotImplementedError

    def init_head(self, key: Array, setup: Setup) -> Tree:
        """Trainable weights. A later stage with the same objective carries on with them."""
        return {}

    def init_buffer(self, setup: Setup) -> Tree:
        return {}

    def edit(self, step: Step) -> Mapping[View, Batch]:
        """Batches to replace before the encoder sees them."""
        return {}

    def hooked_blocks(self) -> tuple[int, ...]:
        return ()

    def after_block(self, step: Step, block: int, maps: Maps) -> Maps:
        """Changes the maps of this objective's first view after each of `hooked_blocks`."""
        raise NotImplementedError

    def round_length(self) -> int | None:
        """Steps between calls of `refresh`, if it has one."""
        return None

    def refresh(self, buffer: Tree, host: Host) -> tuple[Tree, dict[str, float]]:
        """Runs on the host before each round. Returns the new buffer, and figures to log."""
        raise NotImplementedError

    def describe_round(self, figures: Mapping[str, float]) -> str:
        return ", ".join(f"{name} {value:,}" for name, value in figures.items())

    def pseudo_labels(self, buffer: Tree) -> Mapping[str, Int[np.ndarray, "n"]]:
        """Labels that samplers use in place of a split's own."""
        return {}

    def without_source(self) -> "Objective | None":
        """What is left of the objective when a pretrained encoder adapts to the pool alone."""
        return None if any(view.sampler.split == SOURCE for view in self.views()) else self


def cross_entropy(logits: Float[Array, "batch classes"], labels: Int[Array, "batch"]) -> Scalar:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def classification(logits: Float[Array, "batch classes"], labels: Int[Array, "batch"]) -> Outcome:
    return Outcome(cross_entropy(logits, labels), {"accuracy": jnp.mean(logits.argmax(-1) == labels)})
