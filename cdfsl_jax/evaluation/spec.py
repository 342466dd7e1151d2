"""What to evaluate: the config's `eval` section, and fitting its tasks to the images that there are."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple, Self

from cdfsl_jax.data.sizes import require_enough
from cdfsl_jax.errors import abridged, require, require_known
from cdfsl_jax.evaluation.episodes import Task

TASK_KEYS = ("way", "shots", "query")


class Classes(NamedTuple):
    origin: str
    sizes: Mapping[str, int]


@dataclasses.dataclass(frozen=True)
class EvalSpec:
    way: int = 5
    shots: tuple[int, ...] = (1, 5)
    query: int = 15
    episodes: int = 10_000
    classifiers: tuple[str, ...] = ("centroid",)  # the first is the run's own
    predicting: str = ""  # the classifier for a user's examples, if not the run's own
    flexible: tuple[str, ...] = TASK_KEYS  # those that nobody asked for, which shrink to fit the images

    def __post_init__(self) -> None:
        require(self.shots and self.classifiers, "shots and classifiers need a value.")
        for key in self.flexible:
            require_known("flexible key", key, TASK_KEYS)
        self.tasks(seed=0)

    def tasks(self, seed: int) -> list[Task]:
        return [Task(self.way, shot, self.query, self.episodes, seed) for shot in self.shots]

    def fitted(self, query_option: str, support: Classes, queries: Classes | None = None) -> Self:
        """With its flexible keys lowered to fit, or else refused. Queries are from `support` unless they have a set."""
        if queries:
            lone = sorted(set(support.sizes) ^ set(queries.sizes))
            both = f"{support.origin} and {queries.origin}"
            require(not lone, f"{both} must have the same classes. Only one of them has:{abridged(lone)}")
        way, shots, query = self.way, self.shots, self.query
        smallest = min(support.sizes.values(), default=0)
        if "way" in self.flexible:
            way = max(min(way, len(support.sizes)), 2)
        if "shots" in self.flexible:
            reserved = 0 if queries else 1 if "query" in self.flexible else query
            shots = tuple(dict.fromkeys(min(shot, max(smallest - reserved, 1)) for shot in shots))
        if "query" in self.flexible:
            room = min(queries.sizes.values()) if queries else smallest - max(shots)
            query = max(min(query, room), 1)
        require_enough(*support, way, max(shots), 0 if queries else query, query_option)
        if queries:
            require_enough(*queries, way, 0, query, query_option)
        return dataclasses.replace(self, way=way, shots=shots, query=query)

    def describe(self) -> str:
        shots = " and ".join(map(str, self.shots))
        return f"{self.way}-way {shots}-shot, with {self.query} {'query' if self.query == 1 else 'queries'} a class"
