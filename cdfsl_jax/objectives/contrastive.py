"""The unified contrastive loss with a hybrid memory (Ge et al., 2020): the paper's algorithm 1, the thesis's 4."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from cdfsl_jax import parallel
from cdfsl_jax.clustering import pseudo_labels
from cdfsl_jax.data.sampling import Groups
from cdfsl_jax.data.sources import POOL, SOURCE
from cdfsl_jax.errors import require, require_fraction, require_known, require_positive
from cdfsl_jax.models import backbones
from cdfsl_jax.models.ops import unit
from cdfsl_jax.objectives.base import Host, Objective, Outcome, Setup, Step, Tree, View, classification

Memory = Float[Array, "slots dim"]


def group_logits(
    features: Float[Array, "batch dim"], sums: Memory, sizes: Int[Array, "slots"], temperature: float
) -> Float[Array, "batch slots"]:
    """<f, group centroid> / temperature."""
    return jnp.where(sizes > 0, features @ sums.T / (temperature * jnp.maximum(sizes, 1)), -jnp.inf)


def remember(buffer: Tree, slots: Int[Array, "batch"], features: Float[Array, "batch dim"], momentum: float) -> Tree:
    """v <- unit(m v + (1 - m) f), and the sums follow. Features of one slot are averaged, so their order is free."""
    slots, features = parallel.share_rows((slots, features))  # or the devices would add up whole memories
    same = (slots[:, None] == slots).astype(features.dtype)
    old, repeats = buffer["memory"][slots], same.sum(1, keepdims=True)
    new = unit(momentum * old + (1 - momentum) * same @ features / repeats)
    sums = buffer["sums"].at[_groups(buffer)[slots]].add((new - old) / repeats)
    return {**buffer, "memory": buffer["memory"].at[slots].set(new), "sums": sums}


def _groups(buffer: Tree) -> Int[Array, "slots"]:
    classes = len(buffer["memory"]) - len(buffer["clusters"])
    return jnp.concatenate([jnp.arange(classes), classes + buffer["clusters"]])


def _with_sums(buffer: Tree) -> Tree:
    """Adds each group's sum and size. There is a row for every slot, so the number of clusters is not a shape."""
    groups, slots = _groups(buffer), len(buffer["memory"])
    sums, sizes = jax.ops.segment_sum(buffer["memory"], groups, slots), jnp.bincount(groups, length=slots)
    return {**buffer, "sums": sums, "sizes": sizes}


@dataclasses.dataclass(frozen=True)
class Contrastive(Objective):
    """One softmax over source classes, pool clusters and outliers. The memory holds the classes, then the pool."""

    name = "contrastive"

    batch: int = 64  # from each domain
    per_group: int = 4
    use_source: bool = True
    temperature: float = 0.05
    momentum: float = 0.2
    round_steps: int = 400
    method: str = "dbscan"
    eps: float = 0.6
    eps_margin: float = 0.02  # to the tight and loose runs that judge each cluster; 0 keeps all clusters
    min_samples: int = 4
    k1: int = 30
    k2: int = 6
    clusters: int = 256  # for k-means

    def __post_init__(self) -> None:
        require_positive(batch=self.batch, per_group=self.per_group, temperature=self.temperature)
        require_positive(round_steps=self.round_steps, min_samples=self.min_samples, k2=self.k2, clusters=self.clusters)
        require_fraction(momentum=self.momentum)
        require_known("clustering method", self.method, ("dbscan", "kmeans"))
        require(self.eps_margin < self.eps < 1 - self.eps_margin, "eps, give or take eps_margin, must lie within 0-1.")
        require(self.k2 <= self.k1, "k2 must not exceed k1.")

    def idle_fields(self) -> Mapping[str, str]:
        if self.method == "kmeans":
            return dict.fromkeys(pseudo_labels.Dbscan._fields, "it belongs to method=dbscan")
        return {"clusters": "it belongs to method=kmeans"}

    def views(self) -> tuple[View, ...]:
        splits = (SOURCE, POOL) if self.use_source else (POOL,)
        return tuple(View(Groups(split, self.batch, self.per_group)) for split in splits)

    def init_buffer(self, setup: Setup) -> Tree:
        slots = setup.classes * self.use_source + setup.pool_size
        buffer = {
            "memory": jnp.zeros((slots, backbones.shapes(setup.model)[1])),
            "clusters": jnp.arange(setup.pool_size),
            "threshold": jnp.float32(pseudo_labels.NO_THRESHOLD),
        }
        return _with_sums(buffer)

    def loss(self, step: Step) -> Outcome:
        buffer, views = step.buffers[self.name], self.views()
        if "sums" not in buffer:  # a checkpoint of version 0.1 holds none
            buffer = _with_sums(buffer)
        *source, pool = (step.batches[view] for view in views)
        classes = len(buffer["memory"]) - len(buffer["clusters"])
        slots = jnp.concatenate([*(batch.labels for batch in source), classes + pool.rows])
        features = parallel.split_rows(unit(jnp.concatenate([step.features[view] for view in views])))
        logits = group_logits(features, buffer["sums"], buffer["sizes"], self.temperature)
        outcome = classification(logits, _groups(buffer)[slots])
        return outcome._replace(buffer=remember(buffer, slots, features, self.momentum))

    def round_length(self) -> int:
        return self.round_steps

    def refresh(self, buffer: Tree, host: Host) -> tuple[Tree, dict[str, float]]:
        memory = buffer["memory"] if buffer["memory"].any() else self._first_memory(host)
        pool, threshold = memory[-len(buffer["clusters"]) :], float(buffer["threshold"])
        if self.method == "kmeans":
            clusters = pseudo_labels.kmeans(pool, self.clusters)
        else:
            settings = pseudo_labels.Dbscan(self.eps, self.eps_margin, self.min_samples, self.k1, self.k2)
            clusters, threshold = pseudo_labels.dbscan(pool, settings, threshold)
        refreshed = {"memory": memory, "clusters": clusters.astype(np.int32), "threshold": np.float32(threshold)}
        return parallel.to_host(_with_sums(refreshed)), {"images": len(clusters), **pseudo_labels.census(clusters)}

    def describe_round(self, figures: Mapping[str, float]) -> str:
        counts = super().describe_round(figures)
        if not figures["clusters"]:
            return f"{counts}. No cluster was found, so each image is its own class for this round."
        if figures["largest"] > figures["images"] / 2:
            return f"{counts}. One giant cluster holds most of the pool; a lower eps would split it."
        return counts

    def pseudo_labels(self, buffer: Tree) -> Mapping[str, Int[np.ndarray, "n"]]:
        return {POOL: np.array(buffer["clusters"])}

    def without_source(self) -> Objective:
        return dataclasses.replace(self, use_source=False)

    def _first_memory(self, host: Host) -> Float[np.ndarray, "slots dim"]:
        slots = [unit(jnp.asarray(host.embed(POOL)))]
        if self.use_source:
            labels = host.labels[SOURCE]
            slots.insert(0, jax.ops.segment_sum(unit(jnp.asarray(host.embed(SOURCE))), labels, labels.max() + 1))
        return np.array(unit(jnp.concatenate(slots)))
