"""The four blocks of each convolutional backbone."""

import flax.linen as nn

from cdfsl_jax.models.layers import BatchNorm, Conv, Maps, conv_bn, max_pool, relu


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
