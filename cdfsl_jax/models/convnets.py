"""The four blocks of each convolutional backbone."""

import flax.linen as nn

from cdfsl_jax.models.layers import BatchNorm, Conv, Maps, conv_bn, max_pool_2x2, max_pool_3x3, relu_of_sum


class Conv4Block(nn.Module):
    """Vinyals et al., 2016."""

    width: int

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        return nn.relu(conv_bn(x, "1", self.width, then=max_pool_2x2))


class ResNet12Block(nn.Module):
    """Oreshkin et al., 2018, as in Lee et al., 2019."""

    width: int

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        y = nn.leaky_relu(conv_bn(x, "1", self.width), 0.1)
        y = nn.leaky_relu(conv_bn(y, "2", self.width), 0.1)
        y = conv_bn(y, "3", self.width) + conv_bn(x, "_shortcut", self.width, size=1)
        return nn.leaky_relu(max_pool_2x2(y), 0.1)  # the two commute, and this way the activation sees a quarter


class ResNetUnit(nn.Module):
    width: int
    stride: int
    bottleneck: bool

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        if self.bottleneck:
            y = nn.relu(conv_bn(x, "1", self.width, size=1))
            y = nn.relu(conv_bn(y, "2", self.width, stride=self.stride))
            y = conv_bn(y, "3", 4 * self.width, size=1)
        else:
            y = conv_bn(nn.relu(conv_bn(x, "1", self.width, stride=self.stride)), "2", self.width)
        if self.stride > 1 or y.shape != x.shape:
            x = conv_bn(x, "_shortcut", y.shape[-1], size=1, stride=self.stride)
        return relu_of_sum(x, y)


class ResNetBlock(nn.Module):
    """One resolution of an ImageNet ResNet (He et al., 2016). The first holds the stem."""

    width: int
    units: int
    first: bool
    bottleneck: bool = False

    @nn.compact
    def __call__(self, x: Maps) -> Maps:
        if self.first:
            x = nn.relu(conv_bn(x, "_stem", self.width, size=7, stride=2, then=max_pool_3x3))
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
            active = nn.relu(BatchNorm(x.shape[-1])(x))
            y = Conv(self.width)(nn.relu(BatchNorm(self.width)(Conv(self.width, stride=stride)(active))))
            x = y + (x if index else Conv(self.width, 1, stride)(active))
        return nn.relu(BatchNorm(self.width)(x)) if self.last else x
