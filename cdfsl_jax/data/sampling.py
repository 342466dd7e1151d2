"""Which images make each batch. A batch is a function of the seed and the step, so a run resumes from a number."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int

Labels = Int[np.ndarray, "n"]
Draw = Callable[[int], Int[np.ndarray, "size"]]


@dataclasses.dataclass(frozen=True)
class Shuffled:
    """Every image once an epoch."""

    split: str
    size: int

    @property
    def stream(self) -> str:
        """Its name in `training.streams`."""
        return f"Shuffled(split='{self.split}', size={self.size})"

    def bind(self, labels: Labels, seed: Sequence[int]) -> Draw:
        @functools.lru_cache(maxsize=4)
        def order(epoch: int) -> np.ndarray:
            return np.random.default_rng([*seed, epoch]).permutation(len(labels))

        def draw(step: int) -> np.ndarray:
            epochs, places = np.divmod(np.arange(step * self.size, (step + 1) * self.size), len(labels))
            return np.concatenate([order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()])

        return draw


@dataclasses.dataclass(frozen=True)
class Episodes:
    """`count` episodes, each `way` classes of `per_class` images, laid out class by class."""

    split: str
    count: int
    way: int
    per_class: int

    @property
    def size(self) -> int:
        return self.count * self.way * self.per_class

    @property
    def stream(self) -> str:
        return f"Episodes(split='{self.split}', count={self.count}, way={self.way}, per_class={self.per_class})"

    def bind(self, labels: Labels, seed: Sequence[int]) -> Draw:
        members = _members(labels)

        def draw(step: int) -> np.ndarray:
            rng = np.random.default_rng([*seed, step])
            classes = np.concatenate([rng.choice(len(members), self.way, replace=False) for _ in range(self.count)])
            return np.concatenate([rng.choice(members[label], self.per_class, replace=False) for label in classes])

        return draw


@dataclasses.dataclass(frozen=True)
class Groups:
    """Up to `per_group` images from each of some random classes or clusters. An outlier is a group of one."""

    split: str
    size: int
    per_group: int

    @property
    def stream(self) -> str:
        return f"Groups(split='{self.split}', size={self.size}, per_group={self.per_group})"

    def bind(self, labels: Labels, seed: Sequence[int]) -> Draw:
        order, sizes = np.argsort(labels, kind="stable"), np.unique(labels, return_counts=True)[1]
        starts = np.cumsum(sizes) - sizes

        def draw(step: int) -> np.ndarray:
            rng = np.random.default_rng([*seed, step])
            groups = rng.choice(len(sizes), min(self.size, len(sizes)), replace=False)
            groups = np.resize(groups, self.size)  # with too few groups, go round again
            ends = np.minimum(np.cumsum(np.minimum(sizes[groups], self.per_group)), self.size)
            counts = np.diff(ends, prepend=0)  # 0 once the batch is full
            return order[np.repeat(starts[groups], counts) + _subsets(rng, sizes[groups], counts)]

        return draw


Sampler = Shuffled | Episodes | Groups


def _members(labels: Labels) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def _subsets(
    rng: np.random.Generator, sizes: Int[np.ndarray, "groups"], counts: Int[np.ndarray, "groups"]
) -> Int[np.ndarray, "total"]:
    """For each group in turn, `count` distinct numbers below its `size`: Floyd's algorithm, on all groups at once."""
    picks, firsts = np.empty(counts.sum(), np.int64), np.cumsum(counts) - counts
    for turn in range(counts.max()):
        unfilled = counts > turn
        sizes, counts, firsts = sizes[unfilled], counts[unfilled], firsts[unfilled]
        highest = sizes - counts + turn
        drawn = rng.integers(highest + 1)
        repeated = (picks[firsts[:, None] + np.arange(turn)] == drawn[:, None]).any(axis=1)
        picks[firsts + turn] = np.where(repeated, highest, drawn)
    return picks
