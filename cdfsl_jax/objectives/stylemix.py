"""ProtoNet with StyleMix layers: the thesis's algorithm 1."""

import dataclasses

import jax

from cdfsl_jax.errors import require, require_fraction, require_positive
from cdfsl_jax.models import backbones, style
from cdfsl_jax.models.ops import Maps
from cdfsl_jax.objectives.base import Step
from cdfsl_jax.objectives.protonet import ProtoNet


@dataclasses.dataclass(frozen=True)
class StyleMix(ProtoNet):
    name = "stylemix"

    blocks: tuple[int, ...] = (1,)
    alpha: float = 0.1
    p: float = 0.5
    between: bool = False  # take styles from another episode of the step

    def __post_init__(self) -> None:
        super().__post_init__()
        backbones.require_blocks(self.blocks)
        require_positive(alpha=self.alpha)
        require_fraction(p=self.p)
        require(self.episodes >= 2 or not self.between, "Mixing between episodes needs episodes=2 or more.")

    def hooked_blocks(self) -> tuple[int, ...]:
        return self.blocks

    def after_block(self, step: Step, block: int, maps: Maps) -> Maps:
        key = jax.random.fold_in(step.key, block)
        return style.stylemix(key, maps, self.alpha, self.p, self.episodes, self.between)
