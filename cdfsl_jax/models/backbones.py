"""Every backbone as four blocks, so that a method can act after any of them on any network."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from cdfsl_jax import parallel
from cdfsl_jax.errors import require, require_known, require_positive
from cdfsl_jax.models import convnets, convolution, dinov2
from cdfsl_jax.models.layers import Conv, drop_blocks
from cdfsl_jax.models.ops import Maps

Variables = dict[str, Any]  # `params` and, for networks with BatchNorm, `batch_stats`
Features = Float[Array, "batch dim"]
Hook = Callable[[int, Maps], Maps]  # given a block's number and its output, what goes on in its place

BLOCKS = (1, 2, 3, 4)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Activation(NamedTuple):
    maps: Maps
    token: Features | None = None  # a transformer's class token


@dataclasses.dataclass(frozen=True)
class Architecture:
    widths: tuple[int, int, int, int]
    block: Callable[[int], Callable[..., nn.Module]]  # from a block's number, its class, which takes the width
    smallest_image: int = 16
    flatten: bool = False  # the features are the whole last map, not its mean


def _resnet(units: Sequence[int], bottleneck: bool = False) -> Architecture:
    block = partial(convnets.ResNetBlock, bottleneck=bottleneck)
    return Architecture((64, 128, 256, 512), lambda number: partial(block, units=units[number - 1], first=number == 1))


def _wide_block(number: int) -> Callable[..., nn.Module]:
    return Conv if number == 1 else partial(convnets.WideBlock, stride=1 if number == 2 else 2, last=number == 4)


def _dinov2(width: int, layers: int) -> Architecture:
    block = partial(dinov2.TransformerBlock, layers=layers // 4)
    return Architecture((width,) * 4, lambda number: partial(block, last=number == 4), smallest_image=2 * dinov2.PATCH)


ARCHITECTURES = {
    "conv4": Architecture((64,) * 4, lambda _: convnets.Conv4Block, flatten=True),
    "resnet10": _resnet((1, 1, 1, 1)),
    "resnet12": Architecture((64, 160, 320, 640), lambda _: convnets.ResNet12Block),
    "resnet18": _resnet((2, 2, 2, 2)),
    "resnet50": _resnet((3, 4, 6, 3), bottleneck=True),
    "wrn28_10": Architecture((16, 160, 320, 640), _wide_block),
    "dinov2_small": _dinov2(384, 12),
    "dinov2_base": _dinov2(768, 12),
    "dinov2_large": _dinov2(1024, 24),
}


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    backbone: str = "resnet12"
    width: float = 1.0  # multiplies every block's channels
    image_size: int = 84
    margin: float = 1.0  # images are cached this much larger, which keeps random crops sharp
    zoom: float = 1.0  # and cut from the centre of a picture this much larger again
    dropout: float = 0.0  # plain after blocks 1 and 2; ramped DropBlock after 3 and 4
    precision: str = "auto"  # of activations: float32 on a CPU and bfloat16 elsewhere

    def __post_init__(self) -> None:
        require_known("backbone", self.backbone, ARCHITECTURES)
        require_known("precision", self.precision, ("auto", "float32", "bfloat16"))
        require_positive(width=self.width)
        smallest = self.architecture.smallest_image
        require(smallest <= self.image_size <= 1024, f"image_size must be {smallest} to 1024, not {self.image_size}.")
        require(1 <= self.margin <= 4 and 1 <= self.zoom <= 4, "margin and zoom must be between 1 and 4.")
        require(self.dropout < 1, f"dropout must be below 1, not {self.dropout}.")
        require(self.width == 1 or "dinov2" not in self.backbone, "DINOv2 has a fixed width.")

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.backbone]

    @property
    def stored_size(self) -> int:
        return round(self.image_size * self.margin)

    @property
    def dtype(self) -> jnp.dtype:
        automatic = "float32" if parallel.on_cpu() else "bfloat16"
        return jnp.dtype(automatic if self.precision == "auto" else self.precision)


class Backbone(nn.Module):
    spec: ModelSpec

    @nn.compact
    def __call__(
        self, x: Activation, blocks: Sequence[int] = BLOCKS, hook: Hook | None = None, progress: float | Array = 1.0
    ) -> list[Activation]:
        """The output of each of `blocks`, after `hook`. Block 1 takes images from 0 to 1."""
        outputs = []
        for number in blocks:
            if number == 1:
                x = Activation(((x.maps - jnp.array(IMAGENET_MEAN)) / jnp.array(IMAGENET_STD)).astype(self.spec.dtype))
            width = max(1, round(self.spec.architecture.widths[number - 1] * self.spec.width))
            block = self.spec.architecture.block(number)(width, name=f"block{number}")
            if isinstance(block, dinov2.TransformerBlock):
                maps, token = block(*x)
            else:
                maps, token = convolution.unstacked(block(convolution.stacked(x.maps))), None
            if self.spec.dropout and self.has_rng("dropout"):
                rate, size = (self.spec.dropout, 1) if number <= 2 else (self.spec.dropout * progress, 5)
                maps = drop_blocks(self.make_rng("dropout"), maps, rate, size)
            x = Activation(hook(number, maps) if hook else maps, token)
            outputs.append(x)
        return outputs


def require_blocks(blocks: Sequence[int]) -> None:
    require(set(blocks) <= set(BLOCKS), f"blocks must be some of 1,2,3,4, not {','.join(map(str, blocks))}.")


def init(spec: ModelSpec, key: Array) -> Variables:
    return dict(Backbone(spec).init(key, Activation(jnp.zeros((1, spec.image_size, spec.image_size, 3)))))


def run(
    spec: ModelSpec, variables: Variables, x: Activation, blocks: Sequence[int] = BLOCKS, hook: Hook | None = None
) -> list[Activation]:
    """With BatchNorm frozen, so that an image's result depends on that image alone."""
    return cast(list[Activation], Backbone(spec).apply(variables, x, blocks, hook))


def run_training(
    spec: ModelSpec,
    variables: Variables,
    images: Maps,
    key: Array,
    progress: float | Array,
    hook: Hook | None = None,
    frozen_statistics: bool = False,
) -> tuple[Activation, Variables]:
    """With dropout and the batch's statistics. Returns the last block's output, and the variables after the batch."""
    mutable = [] if frozen_statistics else ["batch_stats"]
    apply = partial(Backbone(spec).apply, rngs={"dropout": key}, mutable=mutable)
    outputs, updated = apply(variables, Activation(images), hook=hook, progress=progress)
    return outputs[-1], {**variables, **updated}


def pool(spec: ModelSpec, last: Activation) -> Features:
    """The float32 features of the last block's output."""
    if last.token is not None:
        return last.token.astype(jnp.float32)
    maps = last.maps.astype(jnp.float32)
    return maps.reshape(*maps.shape[:-3], -1) if spec.architecture.flatten else maps.mean((-3, -2))


def features(spec: ModelSpec, variables: Variables, images: Maps) -> Features:
    return pool(spec, run(spec, variables, Activation(images))[-1])


@cache
def shapes(spec: ModelSpec) -> tuple[list[tuple[int, ...]], int]:
    """Each block's (height, width, channels), and the length of the features."""

    def trace() -> tuple[list[Activation], Features]:
        blank = Activation(jnp.zeros((1, spec.image_size, spec.image_size, 3)))
        outputs = Backbone(spec).init_with_output(jax.random.key(0), blank)[0]
        return outputs, pool(spec, outputs[-1])

    outputs, pooled = jax.eval_shape(trace)
    return [output.maps.shape[1:] for output in outputs], pooled.shape[1]
