"""The training objectives, one file a method."""

from cdfsl_jax.objectives.adda import Adda
from cdfsl_jax.objectives.attention import Attention
from cdfsl_jax.objectives.base import Objective
from cdfsl_jax.objectives.contrastive import Contrastive
from cdfsl_jax.objectives.distillation import Distillation
from cdfsl_jax.objectives.protonet import ProtoNet
from cdfsl_jax.objectives.rotation import Rotation
from cdfsl_jax.objectives.simclr import SimClr
from cdfsl_jax.objectives.stylemix import StyleMix
from cdfsl_jax.objectives.stylize import Decoder, Stylize
from cdfsl_jax.objectives.supervised import Supervised

__all__ = [
    "Adda",
    "Attention",
    "Contrastive",
    "Decoder",
    "Distillation",
    "Objective",
    "ProtoNet",
    "Rotation",
    "SimClr",
    "StyleMix",
    "Stylize",
    "Supervised",
]
