"""The layers that backbones and heads are made of. Weights are float32; activations keep their input's type.

Networks use this module alone. Each device's layout and the hand-written gradients are behind it, in `convolution` and
`ops`.
"""

import itertools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from cdfsl_jax.models import convolution, ops, rows
from cdfsl_jax.models.ops import Channels, Maps

Mlp = dict[str, dict[str, Array]]
MapsToMaps = Callable[[Maps], Maps]

max_pool_2x2, max_pool_3x3, relu_of_sum = ops.halve, ops.stem_pool, ops.relu_of_sum

_MOMENTUM = 0.9


def run_convolutional(block: MapsToMaps, maps: Maps) -> Maps:
    """`block(maps)`, in the layout that the device convolves fastest. The block keeps to these layers and to
    elementwise functions, for on a lone CPU its maps have a further axis before the channels."""
    return convolution.unstacked(block(convolution.stacked(maps)))


class Conv(nn.Module):
    width: int
    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: Maps, signs: Channels | float = 1.0) -> Maps:
        init = nn.initializers.variance_scaling(2, "fan_out", "uniform")
        kernel = self.param("kernel", init, (self.size, self.size, x.shape[-1], self.width))
        return convolution.conv(x, (signs * kernel).astype(x.dtype), self.stride)


class BatchNorm(nn.Module):
    """Uses the batch's statistics when `batch_stats` is mutable, and the stored ones otherwise."""

    width: int

    def setup(self) -> None:
        self.scale = self.param("scale", nn.initializers.ones, (self.width,))
        self.bias = self.param("bias", nn.initializers.zeros, (self.width,))
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, self.width)
        self.variance = self.variable("batch_stats", "variance", jnp.ones, self.width)

    def __call__(self, x: Maps) -> Maps:
        if not self._training():
            return ops.normalise(x, self.mean.value, self.variance.value, self.scale, self.bias)
        y, mean, variance = ops.batch_norm(x, self.scale, self.bias, rows.weights())
        self._track(mean, variance)
        return y

    def _between(self, conv: Conv, max_pool: MapsToMaps, x: Maps) -> Maps:
        """max_pool(self(conv(x))), normalising only the quarter of the values that it keeps.

        A maximum commutes with a positive scale. A negative scale hands its sign to the kernel.
        """
        signs = jnp.where(self.scale < 0, -1.0, 1.0)
        y, mean, variance = conv(x, signs), signs * self.mean.value, self.variance.value
        if self._training():
            mean, variance = ops.moments(y, rows.weights())
            self._track(signs * mean, variance)
        return ops.normalise(max_pool(y), mean, variance, signs * self.scale, self.bias)

    def _training(self) -> bool:
        return self.is_mutable_collection("batch_stats") and not self.is_initializing()

    def _track(self, *batch: Channels) -> None:
        for running, value in zip((self.mean, self.variance), batch, strict=True):
            running.value = _MOMENTUM * running.value + (1 - _MOMENTUM) * jax.lax.stop_gradient(value)


def conv_bn(x: Maps, name: str, width: int, size: int = 3, stride: int = 1, then: MapsToMaps | None = None) -> Maps:
    """A convolution `conv<name>` and a BatchNorm `bn<name>` of the calling module, and `then` a max-pooling."""
    conv, norm = Conv(width, size, stride, name=f"conv{name}"), BatchNorm(width, name=f"bn{name}")
    return norm._between(conv, then, x) if then else norm(conv(x))


def drop_blocks(key: Array, x: Maps, rate: float | Array, size: int) -> Maps:
    """DropBlock (Ghiasi et al., 2018): zeroes about `rate` of each channel in squares. Size 1 is dropout."""
    batch, height, width, channels = x.shape
    size = min(size, height, width)
    corners = (batch, height - size + 1, width - size + 1, channels)
    seeds = rows.uniform(key, corners) < rate * height * width / (size**2 * corners[1] * corners[2])
    margin = ((0, 0), (size - 1, size - 1), (size - 1, size - 1), (0, 0))
    kept = 1 - jax.lax.reduce_window(seeds.astype(x.dtype), -jnp.inf, jax.lax.max, (1, size, size, 1), (1,) * 4, margin)
    return x * kept / jnp.maximum(jnp.mean(rows.weights() * kept.astype(jnp.float32)), 1e-3).astype(x.dtype)


def init_mlp(key: Array, widths: Sequence[int], standardise: bool = False) -> Mlp:
    """With `standardise`, each hidden layer is standardised over the batch, and has a `shift` in place of a bias."""
    init, layers = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform"), {}
    for index, shape in enumerate(itertools.pairwise(widths)):
        offset = "shift" if standardise and index < len(widths) - 2 else "bias"
        layers[f"layer{index}"] = {"kernel": init(jax.random.fold_in(key, index), shape), offset: jnp.zeros(shape[1])}
    return layers


def mlp(layers: Mlp, x: Float[Array, "batch inputs"]) -> Float[Array, "batch outputs"]:
    """Linear layers with ReLU between them."""
    for index in range(len(layers)):
        layer = layers[f"layer{index}"]
        x = (nn.relu(x) if index else x) @ layer["kernel"]
        x = nn.standardize(x, axis=0) + layer["shift"] if "shift" in layer else x + layer["bias"]
    return x
