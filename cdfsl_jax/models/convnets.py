"""The four blocks of each convolutional backbone."""

import flax.linen as nn

from cdfsl_jax.models import ops
from cdfsl_jax.models.layers import BatchNorm, Conv
from cdfsl_jax.models.ops import MapsOrStacks


def _conv_bn(x: MapsOrStacks, name: str, width: int, size: int = 3, stride: int = 1) -> MapsOrStacks:
    return BatchNorm(width, name=f"bn{name}")(Conv(width, size, stride, name=f"conv{name}")(x))


class Conv4Block(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: MapsOrStacks) -> MapsOrStacks:
        return nn.relu(BatchNorm(self.width, name="bn1").between(Conv(self.width, name="conv1"), ops.halve, x))


class ResNet12Block(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: MapsOrStacks) -> MapsOrStacks:
        y = nn.leaky_relu(_conv_bn(x, "1", self.width), 0.1)
        y = nn.leaky_relu(_conv_bn(y, "2", self.width), 0.1)
        y = _conv_bn(y, "3", self.width) + _conv_bn(x, "_shortcut", self.width, size=1)
        return nn.leaky_relu(ops.halve(y), 0.1)  # the two commute, and this way the activation sees a quarter


class ResNetUnit(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: MapsOrStacks) -> MapsOrStacks:
        if self.bottleneck:
            y = nn.relu(_conv_bn(x, "1", self.width, size=1))
            y = nn.relu(_conv_bn(y, "2", self.width, stride=self.stride))
            y = _conv_bn(y, "3", 4 * self.width, size=1)
        else:
            y = _conv_bn(nn.relu(_conv_bn(x, "1", self.width, stride=self.stride)), "2", self.width)
        if self.stride > 1 or y.shape != x.shape:
            x = _conv_bn(x, "_shortcut", y.shape[-1], size=1, stride=self.stride)
        return nn.relu(x + y)


class ResNetBlock(nn.Module):
    """One resolution of an ImageNet ResNet (He et al., 2016). The first holds the stem."""

    width: int
    units: int
    first: bool
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: MapsOrStacks) -> MapsOrStacks:
        if self.first:
            stem = Conv(self.width, size=7, stride=2, name="conv_stem")
            x = nn.relu(BatchNorm(self.width, name="bn_stem").between(stem, ops.stem_pool, x))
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
    def __call__(self, x: MapsOrStacks) -> MapsOrStacks:
        for index in range(4):
            stride, active = (1 if index else self.stride), nn.relu(BatchNorm(x.shape[-1])(x))
            y = Conv(self.width)(nn.relu(BatchNorm(self.width)(Conv(self.width, stride=stride)(active))))
            x = y + (x if index else Conv(self.width, 1, stride)(active))
        return nn.relu(BatchNorm(self.width)(x)) if self.last else x
