"""Spatial attention within an episode: the thesis's equation 10 and algorithm 2.

Support maps are laid out by class, with a mask for classes of fewer shots. Queries read the prototypes and never each
other, and they have no labels here.
"""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from cdfsl_jax.errors import require, require_known
from cdfsl_jax.models import backbones
from cdfsl_jax.models.backbones import ModelSpec
from cdfsl_jax.models.network import BLOCKS, Activation, Features
from cdfsl_jax.models.ops import Maps

Layer = dict[str, Array]
Layers = Mapping[tuple[str, int], Layer]  # by variant and block
Support = Float[Array, "way shot height width channels"]
Mask = Bool[Array, "way shot"]

VARIANTS = ("support", "prototypes", "query")
_SCORES_AT_ONCE = 2**26


@dataclasses.dataclass(frozen=True)
class Placement:
    """Each of `variants` has a layer after each of `blocks`."""

    blocks: tuple[int, ...]
    variants: tuple[str, ...]

    def __post_init__(self) -> None:
        backbones.require_blocks(self.blocks)
        require(self.blocks and self.variants, "Attention needs at least one block and one variant.")
        for variant in self.variants:
            require_known("attention variant", variant, VARIANTS)

    @property
    def names(self) -> dict[tuple[str, int], str]:
        return {(variant, block): f"{variant}{block}" for block in self.blocks for variant in self.variants}

    def init(self, key: Array, model: ModelSpec) -> dict[str, Layer]:
        """The output projections start at zero, so training starts from plain ProtoNet."""
        weights = {}
        for (_, block), name in self.names.items():
            key, own = jax.random.split(key)
            width = backbones.shapes(model)[0][block - 1][-1]
            inner = max(width // 2, 1)
            projections = jax.random.normal(own, (width, 3 * inner)) / math.sqrt(width)
            weights[name] = {"qkv": projections, "out": jnp.zeros((inner, width))}
        return weights

    def arrange(self, weights: Mapping[str, Layer]) -> Layers:
        return {place: weights[name] for place, name in self.names.items()}


def self_attention(
    layer: Layer,
    maps: Float[Array, "maps height width channels"],
    present: Bool[Array, "maps"],
    rows: int | None = None,
) -> Float[Array, "rows height width channels"]:
    """softmax(Q K' / sqrt(d)) V over all positions of all present maps: the residual update of the first `rows`."""
    positions = maps.shape[1] * maps.shape[2]
    q, k, v = jnp.split(maps.reshape(-1, maps.shape[-1]) @ layer["qkv"].astype(maps.dtype), 3, -1)
    q, visible = q[: (rows or len(maps)) * positions], jnp.repeat(present, positions)

    @jax.checkpoint
    def read(query: Array) -> Array:
        scores = (k @ query).astype(jnp.float32) / math.sqrt(len(query))
        return jax.nn.softmax(scores, where=visible).astype(v.dtype) @ v

    gathered = jax.lax.map(read, q, batch_size=max(1, _SCORES_AT_ONCE // (16 * len(k))))
    return (gathered @ layer["out"].astype(maps.dtype)).reshape(-1, *maps.shape[1:])


def prototypes(support: Float[Array, "way shot *rest"], mask: Mask) -> Float[Array, "way *rest"]:
    return jnp.einsum("ws,ws...->w...", (mask / mask.sum(1, keepdims=True)).astype(support.dtype), support)


def attend_to_support(layers: Layers, block: int, support: Support, mask: Mask) -> Support:
    """Attention over each class's maps, then over the prototypes. A prototype's update goes to all its maps."""
    if layer := layers.get(("support", block)):
        support = support + jax.vmap(self_attention, (None, 0, 0))(layer, support, mask)
    if layer := layers.get(("prototypes", block)):
        support = support + self_attention(layer, prototypes(support, mask), mask.any(1))[:, None]
    return support


def attend_to_queries(layer: Layer, queries: Maps, centres: Maps, rows: int | None) -> Float[Array, "query rows h w c"]:
    """Attention over each query with the prototypes: updates of the query (row 0) and of its own prototypes."""
    present = jnp.ones(1 + len(centres), bool)
    attend = jax.checkpoint(lambda query: self_attention(layer, jnp.concatenate([query[None], centres]), present, rows))
    return jax.lax.map(attend, queries, batch_size=16)


def after_block(layers: Layers, mask: Mask, block: int, maps: Maps) -> Maps:
    """The backbone's hook, for maps that hold the support and then the queries. Block 4 is left to `distances`."""
    if block == BLOCKS[-1]:
        return maps
    support, queries = _split(maps, mask)
    support = attend_to_support(layers, block, support, mask)
    if layer := layers.get(("query", block)):
        # Carrying each query's own prototypes through later blocks would cost `way` times the queries.
        queries = queries + attend_to_queries(layer, queries, prototypes(support, mask), rows=1)[:, 0]
    return jnp.concatenate([support.reshape(-1, *maps.shape[1:]), queries])


def distances(
    layers: Layers, model: ModelSpec, mask: Mask, maps: Maps, features: Features
) -> Float[Array, "query way"]:
    """Attention on the last block's maps, then each query's mean squared difference from each prototype.

    Only the `query` variant needs the queries' maps.
    """

    def pooled(update: Array) -> Array:  # pooling is linear, so updates of maps add to the features
        return backbones.pool(model, Activation(update))

    support_features, query_features = _split(features, mask)
    support, queries = _split(maps, mask)
    attended = attend_to_support(layers, BLOCKS[-1], support, mask)
    support_features += pooled(attended - support)
    gaps = query_features[:, None] - prototypes(support_features, mask)
    if layer := layers.get(("query", BLOCKS[-1])):
        updates = pooled(attend_to_queries(layer, queries, prototypes(attended, mask), rows=None))
        gaps = gaps + updates[:, :1] - updates[:, 1:]
    return jnp.mean(gaps**2, -1) - _extra_errors(support_features, mask)


def _extra_errors(features: Float[Array, "way shot dim"], mask: Mask) -> Float[Array, "way"]:
    """How much further a prototype of few examples lies from any query than one of the most. Even classes have none."""
    sizes, deviations = mask.sum(1), features - prototypes(features, mask)[:, None]
    variance = jnp.sum(jnp.mean(deviations**2, -1), where=mask) / jnp.maximum(jnp.sum(sizes - 1), 1)
    return variance * (1 / sizes - 1 / sizes.max())


def _split(rows: Array, mask: Mask) -> tuple[Array, Array]:
    return rows[: mask.size].reshape(*mask.shape, *rows.shape[1:]), rows[mask.size :]
