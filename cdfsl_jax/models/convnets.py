"""The convolutional backbones: their blocks, then their families."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Self

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike

from cdfsl_jax.errors import require
from cdfsl_jax.models.layers import BatchNorm, Conv, Maps, conv_bn, max_pool, relu, run_convolutional
from cdfsl_jax.models.network import BLOCKS, Activation, Features, Network


class Conv4Block(nn.Module):
    """Vinyals et al., 2016."""

    width: int

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        return relu(max_pool(conv_bn(x, "1", self.width), 2))


class ResNet12Block(nn.Module):
    """Oreshkin et al., 2018, as in Lee et al., 2019."""

    width: int

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        y = relu(conv_bn(x, "1", self.width), leak=0.1)
        y = relu(conv_bn(y, "2", self.width), leak=0.1)
        residual = conv_bn(y, "3", self.width) + conv_bn(x, "_shortcut", self.width, size=1)
        return relu(max_pool(residual, 2), leak=0.1)


class ResNetUnit(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        outputs = 4 * self.width if self.bottleneck else self.width
        if self.bottleneck:
            y = relu(conv_bn(x, "1", self.width, size=1))
            y = relu(conv_bn(y, "2", self.width, stride=self.stride))
            residual = conv_bn(y, "3", outputs, size=1)
        else:
            y = relu(conv_bn(x, "1", self.width, stride=self.stride))
            residual = conv_bn(y, "2", outputs)
        if self.stride == 1 and x.shape[-1] == outputs:
            return relu(residual + x)
        return relu(residual + conv_bn(x, "_shortcut", outputs, size=1, stride=self.stride))


class ResNetBlock(nn.Module):
    """One resolution of an ImageNet ResNet (He et al., 2016). The first holds the stem."""

    width: int
    units: int
    first: bool
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        if self.first:
            x = relu(max_pool(conv_bn(x, "_stem", self.width, size=7, stride=2), 3))
        for index in range(self.units):
            stride = 1 if self.first or index else 2
            x = ResNetUnit(self.width, stride, self.bottleneck, name=f"unit{index}")(x)
        return x


class WideBlock(nn.Module):
    """Four pre-activation units of WRN-28 (Zagoruyko and Komodakis, 2016)."""

    width: int
    stride: int
    last: bool

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        for index in range(4):
            stride = 1 if index else self.stride
            active = relu(BatchNorm(x.shape[-1])(x))
            y = Conv(self.width)(relu(BatchNorm(self.width)(Conv(self.width, stride=stride)(active))))
            x = y + (x if index else Conv(self.width, 1, stride)(active))
        return relu(BatchNorm(self.width)(x)) if self.last else x


@dataclasses.dataclass(frozen=True)
class ConvNet(Network):
    """Four blocks that pass maps alone."""

    widths: tuple[int, ...] = (64, 64, 64, 64)

    def __post_init__(self) -> None:
        require(len(self.widths) == len(BLOCKS) and min(self.widths) > 0, "widths must be four numbers above 0.")

    def widened(self, factor: float) -> Self:
        return dataclasses.replace(self, widths=tuple(max(1, round(factor * width)) for width in self.widths))

    def module(self, number: int) -> Callable[..., nn.Module]:
        """The class of a block, which takes its width."""
        raise NotImplementedError

    def block(self, number: int, x: Activation, dtype: DTypeLike) -> Activation:
        module = self.module(number)(self.widths[number - 1], name=f"block{number}")
        return Activation(run_convolutional(module, x.maps.astype(dtype)))


@dataclasses.dataclass(frozen=True)
class Conv4(ConvNet):
    """Vinyals et al., 2016. Its features are its whole last map."""

    family = "conv4"

    def module(self, number: int) -> Callable[..., nn.Module]:
        return Conv4Block

    def pool(self, last: Activation) -> Features:
        return last.maps.astype(jnp.float32).reshape(*last.maps.shape[:-3], -1)

    def details(self, outputs: Sequence[Activation], sides: Sequence[int]) -> list[Features]:
        return super().details(outputs, sides)[1:]  # the grid over the last map says it all


@dataclasses.dataclass(frozen=True)
class ResNet12(ConvNet):
    family = "resnet12"

    widths: tuple[int, ...] = (64, 160, 320, 640)

    def module(self, number: int) -> Callable[..., nn.Module]:
        return ResNet12Block


@dataclasses.dataclass(frozen=True)
class ResNet(ConvNet):
    family = "resnet"

    widths: tuple[int, ...] = (64, 128, 256, 512)
    units: tuple[int, ...] = (2, 2, 2, 2)
    bottleneck: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(len(self.units) == len(BLOCKS) and min(self.units) > 0, "units must be four numbers above 0.")

    def module(self, number: int) -> Callable[..., nn.Module]:
        return partial(ResNetBlock, units=self.units[number - 1], first=number == 1, bottleneck=self.bottleneck)


@dataclasses.dataclass(frozen=True)
class WideResNet(ConvNet):
    family = "wrn28"

    widths: tuple[int, ...] = (16, 160, 320, 640)

    def module(self, number: int) -> Callable[..., nn.Module]:
        return Conv if number == 1 else partial(WideBlock, stride=1 if number == 2 else 2, last=number == 4)
