"""Drawing episodes and solving thousands at once. An episode depends on the seed, its number and the labels."""

import dataclasses
import functools
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from cdfsl_jax import console, parallel, runtime
from cdfsl_jax.errors import abridged, require, require_positive
from cdfsl_jax.evaluation import classifiers
from cdfsl_jax.evaluation.classifiers import Classifier, OnMaps

MAX_EPISODES, MAX_EPISODE_IMAGES = 1_000_000, 50_000
_BYTES_A_CPU_CHUNK, _BYTES_AN_ACCELERATOR_CHUNK = 2**27, 2**32
_BYTES_IN_CACHE = 1_200_000
_ACTIVATIONS_A_MAP = 16  # roughly, held while the rest of the encoder runs
_KEPT_PREDICTIONS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Task:
    way: int = 5
    shot: int = 5
    query: int = 15
    episodes: int = 10_000
    seed: int = 0

    def __post_init__(self) -> None:
        require(self.way >= 2, f"way must be at least 2, not {self.way}.")
        require_positive(shot=self.shot, query=self.query)
        require(2 <= self.episodes <= MAX_EPISODES, f"episodes must be 2 to {MAX_EPISODES:,}, not {self.episodes:,}.")
        require(0 <= self.seed < 2**31, f"seed must be 0 to {2**31 - 1}, not {self.seed}.")
        require(self.images <= MAX_EPISODE_IMAGES, f"An episode is limited to {MAX_EPISODE_IMAGES:,} images.")

    @property
    def images(self) -> int:
        return self.way * (self.shot + self.query)


class Members(NamedTuple):
    """The rows of each class."""

    rows: Int[Any, "n"]  # sorted by class
    starts: Int[Any, "classes"]
    sizes: Int[Any, "classes"]

    @classmethod
    def of(cls, labels: Int[np.ndarray, "n"], offset: int = 0) -> "Members":
        sizes = np.bincount(labels)
        return cls(
            *(x.astype(np.int32) for x in (np.argsort(labels, kind="stable") + offset, sizes.cumsum() - sizes, sizes))
        )


class Episode(NamedTuple):
    classes: Int[Array, "way"]
    support: Int[Array, "way shot"]
    queries: Int[Array, "way query"]


class Scores(NamedTuple):
    correct: Int[np.ndarray, "episodes"]
    # For the first episodes only:
    queries: Int[np.ndarray, "some queries"]
    predicted: Int[np.ndarray, "some queries"]


def require_enough(origin: str, sizes: Mapping[str, int], way: int, shot: int, query: int, query_option: str) -> None:
    """Refuses classes that cannot fill an episode, and says what would fit."""
    require(len(sizes) >= way, f"{origin} has {len(sizes)} classes, fewer than the {way} ways of an episode.")
    short = sorted((size, name) for name, size in sizes.items() if size < shot + query)
    if short:
        fits = short[0][0] - shot
        advice = f"{query_option}={fits} would fit." if query and fits > 0 else "Add images, or ask for fewer."
        lines = abridged([f"class {name!r} has {size}" for size, name in short])
        require(
            False,
            f"{shot} support + {query} query images need {shot + query} a class, but in {origin}:{lines}\n{advice}",
        )


def _choose(key: Array, sizes: Int[Array, "sets"], count: int) -> Int[Array, "sets count"]:
    """`count` distinct places in each set, uniformly and in random order, at a cost that ignores the set's size."""
    places = jnp.arange(count)[:, None]
    ranks = (jax.random.bits(key, (count, len(sizes))) % (sizes - places).astype(jnp.uint32)).astype(jnp.int32)

    def skip_taken(done: int, ranks: Array) -> Array:  # decodes a Lehmer code, from its end
        place = count - 2 - done
        return ranks + ((places > place) & (ranks >= ranks[place]))

    return jax.lax.fori_loop(0, count - 1, skip_taken, ranks).T


def draw(key: Array, task: Task, support: Members, queries: Members | None = None) -> Episode:
    """One episode. Queries come from the support's images, unless they have their own."""
    class_key, support_key, query_key = jax.random.split(key, 3)
    classes = _choose(class_key, jnp.array([len(support.sizes)]), task.way)[0]

    def rows(key: Array, members: Members, count: int) -> Array:
        return members.rows[members.starts[classes, None] + _choose(key, members.sizes[classes], count)]

    if queries is not None:
        return Episode(classes, rows(support_key, support, task.shot), rows(query_key, queries, task.query))
    return Episode(classes, *jnp.split(rows(support_key, support, task.shot + task.query), [task.shot], 1))


def episode_key(seed: int | Array, number: int | Array) -> Array:
    return jax.random.fold_in(jax.random.key(seed), number)


class _Chunking(NamedTuple):
    episodes: int  # in one call
    at_once: int  # of those, solved together
    threads: int  # making calls


@functools.partial(jax.jit, static_argnames=("task", "chunking"))
def _solve(
    classifier: Classifier, items: Any, members: tuple, seed: int, first: int, task: Task, chunking: _Chunking
) -> tuple:
    targets, truth = jnp.repeat(jnp.eye(task.way), task.shot, 0), jnp.repeat(jnp.arange(task.way), task.query)

    def gather(rows: Array) -> Any:
        return jax.tree.map(lambda x: x.at[rows.ravel()].get(mode="promise_in_bounds"), items)

    def guess(drawn: tuple[Array, Episode]) -> Array:
        key, episode = drawn
        fitted = classifier.fit(gather(episode.support), targets)
        return classifier.logits(fitted, gather(episode.queries), jax.random.fold_in(key, 3)).argmax(-1)

    keys = jax.vmap(episode_key, (None, 0))(seed, parallel.split_rows(first + jnp.arange(chunking.episodes)))
    drawn = jax.vmap(lambda key: draw(key, task, *members))(keys)
    with jax.default_matmul_precision("highest"):
        whole = chunking.at_once == chunking.episodes
        guesses = (
            jax.vmap(guess)((keys, drawn)) if whole else jax.lax.map(guess, (keys, drawn), batch_size=chunking.at_once)
        )
    scores = (
        jnp.sum(guesses == truth, 1),
        drawn.queries.reshape(guesses.shape),
        jnp.take_along_axis(drawn.classes, guesses, 1),
    )
    return jax.lax.with_sharding_constraint(scores, parallel.replicated())


def run(classifier: Classifier, items: Any, labels: np.ndarray, task: Task, first_query: int | None = None) -> Scores:
    """Solves the episodes in chunks of bounded memory. With `first_query`, rows from there on are the queries."""
    members = [Members.of(labels[:first_query])]
    if first_query is not None:
        members.append(Members.of(labels[first_query:], first_query))
    chunking, shape = _chunking(classifier, items, task), dataclasses.replace(task, episodes=2, seed=0)
    classifier, placed, items = parallel.replicate((classifier, tuple(members), items))
    items = classifiers.prepared(classifier, items)
    kept = min(task.episodes, -(-_KEPT_PREDICTIONS // (task.way * task.query)))

    def solve(first: int) -> list[np.ndarray]:
        correct, *details = map(np.asarray, _solve(classifier, items, placed, task.seed, first, shape, chunking))
        return [correct[: task.episodes - first], *(part[: max(kept - first, 0)].copy() for part in details)]

    starts = range(0, task.episodes, chunking.episodes)
    with ThreadPoolExecutor(chunking.threads) as pool:
        chunks = console.progress_bar(f"{task.shot}-shot episodes", len(starts), "chunk", over=pool.map(solve, starts))
        return Scores(*map(np.concatenate, zip(*chunks, strict=True)))


def _chunking(classifier: Classifier, items: Any, task: Task) -> _Chunking:
    """Devices take as many episodes as fit. A lone CPU does best with a few in each core's cache at a time."""
    row = sum(leaf.nbytes // len(leaf) for leaf in jax.tree.leaves(items))
    row *= _ACTIVATIONS_A_MAP if isinstance(classifier, OnMaps) else 1
    episode = task.images * (row + 4 * (task.images if classifier.transductive else task.way * task.shot))
    budget = (_BYTES_A_CPU_CHUNK if parallel.on_cpu() else _BYTES_AN_ACCELERATOR_CHUNK) * parallel.device_count()
    count = -(-task.episodes // -(-task.episodes // max(budget // episode, 1)))
    if not parallel.on_lone_cpu():
        return _Chunking(parallel.divisible(count), parallel.divisible(count), threads=1)
    at_once = min(max(_BYTES_IN_CACHE // episode, 1), count)
    return _Chunking(-(-count // at_once) * at_once, at_once, runtime.cores())
