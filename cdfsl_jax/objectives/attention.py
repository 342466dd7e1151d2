"""ProtoNet with spatial attention layers: the thesis's algorithm 2."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from cdfsl_jax.errors import require
from cdfsl_jax.models import attention, backbones
from cdfsl_jax.models.ops import Maps
from cdfsl_jax.objectives.base import Setup, Step, Tree
from cdfsl_jax.objectives.protonet import ProtoNet


@dataclasses.dataclass(frozen=True)
class Attention(ProtoNet):
    name = "attention"
    keeps_head = True

    shots: tuple[int, ...] = (5,)
    blocks: tuple[int, ...] = (4,)
    variants: tuple[str, ...] = ("support", "prototypes")  # and "query"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._placement()
        require(len(self.shots) == 1, "Attention mixes a class's support maps, so it trains on one shot count.")

    def init_head(self, key: Array, setup: Setup) -> Tree:
        return self._placement().init(key, setup.model)

    def hooked_blocks(self) -> tuple[int, ...]:
        return tuple(block for block in self.blocks if block != backbones.BLOCKS[-1])  # that one is in `distances`

    def after_block(self, step: Step, block: int, maps: Maps) -> Maps:
        attend = functools.partial(attention.after_block, self._layers(step), self._mask(), block)
        support, queries = jnp.split(jax.vmap(attend)(self._support_first(maps)), [self._mask().size], 1)
        parts = [self.by_class(part.reshape(-1, *maps.shape[1:])) for part in (support, queries)]
        return jnp.concatenate(parts, 2).reshape(maps.shape)

    def distances(self, step: Step, shot: int) -> Float[Array, "episodes queries way"]:
        measure = functools.partial(attention.distances, self._layers(step), step.model, self._mask())
        view = self.views()[0]
        maps = step.outputs[view].maps
        if "query" in self.variants:
            maps = self._support_first(maps)
        else:  # the queries' maps stay on their devices
            maps = maps[self._support_first(jnp.arange(len(maps)))[:, : self._mask().size]]
        return jax.vmap(measure)(maps, self._support_first(step.features[view]))

    def _placement(self) -> attention.Placement:
        return attention.Placement(self.blocks, self.variants)

    def _layers(self, step: Step) -> attention.Layers:
        return self._placement().arrange(step.heads[self.name])

    def _mask(self) -> attention.Mask:
        return jnp.ones((self.way, *self.shots), bool)

    def _support_first(self, rows: Float[Array, "batch *rest"]) -> Float[Array, "episodes images *rest"]:
        parts = jnp.split(self.by_class(rows), self.shots, 2)
        return jnp.concatenate([part.reshape(self.episodes, -1, *rows.shape[1:]) for part in parts], 1)
