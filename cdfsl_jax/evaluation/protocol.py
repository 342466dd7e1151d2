"""What to evaluate: the config's `eval` section."""

import dataclasses

from cdfsl_jax.errors import require, require_fraction, require_positive
from cdfsl_jax.evaluation import classifiers
from cdfsl_jax.evaluation.episodes import Task
from cdfsl_jax.models import backbones


@dataclasses.dataclass(frozen=True)
class Protocol:
    way: int = 5
    shots: tuple[int, ...] = (1, 5)
    query: int = 15
    episodes: int = 10_000
    classifiers: tuple[str, ...] = ("centroid",)  # the first is the run's own
    # For the `stylemix` classifier, which mixes styles at test time:
    mix_blocks: tuple[int, ...] = (1,)
    mix_alpha: float = 0.1
    mix_p: float = 1.0

    def __post_init__(self) -> None:
        require(self.shots and self.classifiers and self.mix_blocks, "shots, classifiers and mix_blocks need a value.")
        for name in self.classifiers:
            classifiers.require_name(name)
        backbones.require_blocks(self.mix_blocks)
        require_positive(mix_alpha=self.mix_alpha)
        require_fraction(mix_p=self.mix_p)
        self.tasks(seed=0)

    def tasks(self, seed: int) -> list[Task]:
        return [Task(self.way, shot, self.query, self.episodes, seed) for shot in self.shots]
