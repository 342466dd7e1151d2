"""The centroid classifier through a run's spatial attention layers: the thesis's algorithm 2."""

import dataclasses
from functools import partial

import jax
from flax import struct
from jax import Array

from cdfsl_jax.classifiers.base import Classifier, Logits, Solver, State, Targets
from cdfsl_jax.classifiers.on_maps import OnMaps, storable
from cdfsl_jax.errors import require
from cdfsl_jax.features.readouts import AfterBlock, FrozenEncoder, Readout
from cdfsl_jax.models import attention, backbones
from cdfsl_jax.models.network import Activation

_OBJECTIVE = "attention"


@dataclasses.dataclass(frozen=True)
class AttentionHead(Classifier):
    name = "attention"
    needs = (_OBJECTIVE,)
    adaptable = on_vectors = False

    def reads(self, encoder: FrozenEncoder) -> Readout:
        return AfterBlock(min(_placement(encoder).blocks))

    def bind(self, encoder: FrozenEncoder, shot: int) -> Solver:
        return _Bound(encoder, min(_placement(encoder).blocks), shot)


def _placement(encoder: FrozenEncoder) -> attention.Placement:
    require(_OBJECTIVE in encoder.heads, "This encoder was trained without attention layers.")
    settings = encoder.head_settings[_OBJECTIVE]
    return attention.Placement(settings["blocks"], settings["variants"])


class _Bound(OnMaps):
    shot: int = struct.field(pytree_node=False)

    def fit(self, key: Array, support: Activation, targets: Targets) -> State:
        present, slots = jax.lax.top_k(targets.T, self.shot)
        return {"support": storable(jax.tree.map(lambda x: x[slots.ravel()], support)), "mask": present > 0}

    def logits(self, state: State, queries: Activation) -> Logits:
        layers, mask = _placement(self.encoder).arrange(self.encoder.heads[_OBJECTIVE]), state["mask"]
        last = self.finish(state["support"], queries, partial(attention.after_block, layers, mask))
        model = self.encoder.model
        return -attention.distances(layers, model, mask, last.maps, backbones.pool(model, last))
