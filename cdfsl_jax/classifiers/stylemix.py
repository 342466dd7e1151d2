"""The centroid classifier after StyleMix among the task's images: the thesis's table 4."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from cdfsl_jax.classifiers.base import Classifier, Logits, Solver, State, Targets
from cdfsl_jax.classifiers.centroid import Centroid
from cdfsl_jax.classifiers.on_maps import OnMaps, storable
from cdfsl_jax.errors import require, require_fraction, require_positive
from cdfsl_jax.features.readouts import AfterBlock, FrozenEncoder, Readout
from cdfsl_jax.models import backbones, style
from cdfsl_jax.models.network import Activation
from cdfsl_jax.models.ops import Maps


@dataclasses.dataclass(frozen=True)
class MixedStyles(Classifier):
    name = "stylemix"
    transductive = True  # queries exchange styles
    adaptable = on_vectors = False
    evaluation_only = True

    blocks: tuple[int, ...] = (1,)
    alpha: float = 0.1
    p: float = 1.0

    def __post_init__(self) -> None:
        require(self.blocks, "blocks needs a value.")
        backbones.require_blocks(self.blocks)
        require_positive(alpha=self.alpha)
        require_fraction(p=self.p)

    def reads(self, encoder: FrozenEncoder) -> Readout:
        return AfterBlock(min(self.blocks))

    def bind(self, encoder: FrozenEncoder, shot: int) -> Solver:
        return _Bound(encoder, min(self.blocks), self)


class _Bound(OnMaps):
    mixing: MixedStyles = struct.field(pytree_node=False)

    def fit(self, key: Array, support: Activation, targets: Targets) -> State:
        return {"support": storable(support), "targets": targets, "key": jax.random.key_data(key)}

    def logits(self, state: State, queries: Activation) -> Logits:
        key, targets = jax.random.wrap_key_data(state["key"]), state["targets"]

        def mix(block: int, maps: Maps) -> Maps:
            if block not in self.mixing.blocks:
                return maps
            return style.stylemix(jax.random.fold_in(key, block), maps, self.mixing.alpha, self.mixing.p)

        features = backbones.pool(self.encoder.model, self.finish(state["support"], queries, mix))
        support, asked = jnp.split(features, [len(targets)])
        return Centroid().logits(Centroid().fit(key, support, targets), asked)
