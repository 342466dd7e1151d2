"""Every classifier by name, behind one interface that episodes and predictions share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from cdfsl_jax.errors import require_known
from cdfsl_jax.evaluation import inductive, transductive
from cdfsl_jax.evaluation.inductive import Logits, Targets
from cdfsl_jax.models import attention, backbones, style
from cdfsl_jax.models.backbones import BLOCKS, Activation, ModelSpec, Variables
from cdfsl_jax.models.ops import Maps, unit

ADAPTED = "adapted-"  # before a name: that classifier on the features adapted to the pool
ATTENTION, STYLEMIX = "attention", "stylemix"


def _unchanged(features: Any) -> Any:
    return features


class OnFeatures(struct.PyTreeNode):
    fit: Callable[[Any, Targets], Any] = struct.field(pytree_node=False)
    score: Callable[[Any, Any], Logits] = struct.field(pytree_node=False)
    prepare: Callable[[Any], Any] = struct.field(
        pytree_node=False, default=unit
    )  # applied once to each image's features
    transductive: bool = struct.field(pytree_node=False, default=False)
    costly: bool = struct.field(
        pytree_node=False, default=False
    )  # too slow to refit for each image of a large support set

    def logits(self, fitted: Any, queries: Any, key: Array) -> Logits:
        return self.score(fitted, queries)


class OnMaps(struct.PyTreeNode):
    """Finishes the encoder's pass within the task, from the maps after `block`."""

    model: ModelSpec = struct.field(pytree_node=False)
    variables: Variables
    block: int = struct.field(pytree_node=False)

    prepare = staticmethod(_unchanged)
    costly = True

    def finish(self, support: Activation, queries: Activation, hook: backbones.Hook) -> Activation:
        both = jax.tree.map(lambda *parts: jnp.concatenate(parts), support, queries)
        both = both._replace(maps=hook(self.block, both.maps))
        return [both, *backbones.run(self.model, self.variables, both, BLOCKS[self.block :], hook)][-1]


class AttentionHead(OnMaps):
    layers: dict[str, attention.Layer]
    shot: int = struct.field(pytree_node=False)  # of the largest class

    transductive = False

    def fit(self, support: Activation, targets: Targets) -> tuple[Activation, attention.Mask]:
        present, slots = jax.lax.top_k(targets.T, self.shot)
        return jax.tree.map(lambda x: x[slots.ravel()], support), present > 0

    def logits(self, fitted: Any, queries: Activation, key: Array) -> Logits:
        support, mask = fitted
        last = self.finish(support, queries, partial(attention.after_block, self.layers, mask))
        return -attention.distances(self.layers, self.model, mask, last)


class MixedAtTestTime(OnMaps):
    """The centroid classifier after StyleMix among the task's images: the thesis's table 4."""

    blocks: tuple[int, ...] = struct.field(pytree_node=False)
    alpha: float = struct.field(pytree_node=False)
    p: float = struct.field(pytree_node=False)

    fit = staticmethod(inductive.memorise)
    transductive = True  # queries exchange styles

    def logits(self, fitted: Any, queries: Activation, key: Array) -> Logits:
        def mix(block: int, maps: Maps) -> Maps:
            return (
                style.stylemix(jax.random.fold_in(key, block), maps, self.alpha, self.p)
                if block in self.blocks
                else maps
            )

        support, targets = fitted
        features = backbones.pool(self.model, self.finish(support, queries, mix))
        return inductive.centroid_logits(
            inductive.prototypes(features[: len(targets)], targets), features[len(targets) :]
        )


Classifier = OnFeatures | AttentionHead | MixedAtTestTime

_transductive = partial(OnFeatures, inductive.memorise, transductive=True)
ON_FEATURES = {
    "centroid": OnFeatures(inductive.prototypes, inductive.centroid_logits, _unchanged),
    "cosine": OnFeatures(inductive.prototypes, inductive.cosine_logits, _unchanged),
    "matching": OnFeatures(inductive.memorise, inductive.matching_logits),
    "ridge": OnFeatures(inductive.fit_ridge, inductive.linear_logits, costly=True),
    "logistic": OnFeatures(inductive.fit_logistic, inductive.linear_logits, costly=True),
    "bdcspn": _transductive(transductive.bd_cspn),
    "laplacianshot": _transductive(transductive.laplacian_shot),
    "tim": _transductive(transductive.tim),
    "ptmap": _transductive(transductive.pt_map, transductive.power_transform),
}
NAMES = (*ON_FEATURES, *(ADAPTED + name for name in ON_FEATURES), ATTENTION, STYLEMIX)


def require_name(name: str) -> None:
    require_known("classifier", name, NAMES)


def on_features(name: str) -> OnFeatures:
    require_known("classifier for features", name.removeprefix(ADAPTED), ON_FEATURES)
    return ON_FEATURES[name.removeprefix(ADAPTED)]


@jax.jit
def prepared(classifier: Classifier, items: Any) -> Any:
    return classifier.prepare(items)
