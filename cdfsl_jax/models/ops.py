"""Convolution, BatchNorm and pooling, arranged for speed. Each equals its textbook form, up to rounding."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

Maps = Float[Array, "batch height width channels"]
Kernel = Float[Array, "k k inputs outputs"]
Channels = Float[Array, "channels"]

BATCH_NORM_EPSILON = 1e-5
_GRADIENT_SHARES = 4


def _convolve(x: Maps, kernel: Kernel, stride: int, padding: tuple[int, int]) -> Maps:
    return lax.conv_general_dilated(
        x, kernel, (stride,) * 2, (padding,) * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def conv(x: Maps, kernel: Kernel, stride: int = 1) -> Maps:
    """Convolution with k // 2 zeros on every side, as PyTorch pads."""
    size = len(kernel)
    if size == 1:
        return x[:, ::stride, ::stride] @ kernel[0, 0]
    if (size, stride) == (7, 2) and x.shape[1] % 2 == x.shape[2] % 2 == 0:
        x, kernel = _space_to_depth(x, kernel)
        stride, padding = 1, (2, 1)
    else:
        padding = (size // 2,) * 2
    plain = functools.partial(_convolve, stride=stride, padding=padding)
    if jax.default_backend() != "cpu":
        return plain(x, kernel)
    if stride > 1 or x.shape[1] < len(kernel):
        return _conv_as_matmul(x, kernel, stride, padding)
    return _conv_for_cpu(x, kernel, stride, padding)


def _space_to_depth(x: Maps, kernel: Kernel) -> tuple[Maps, Kernel]:
    """A 7x7 stride-2 convolution of 3 channels as a 4x4 stride-1 one of 12, which fills matrix units better."""
    batch, height, width, channels = x.shape
    x = x.reshape(batch, height // 2, 2, width // 2, 2, channels).swapaxes(2, 3)
    kernel = jnp.pad(kernel, ((1, 0), (1, 0), (0, 0), (0, 0))).reshape(4, 2, 4, 2, channels, -1).swapaxes(1, 2)
    return x.reshape(batch, height // 2, width // 2, -1), kernel.reshape(4, 4, 4 * channels, -1)


def _conv_as_matmul(x: Maps, kernel: Kernel, stride: int, padding: tuple[int, int]) -> Maps:
    """XLA's CPU convolution is several times slower on a map smaller than the kernel, and in a stride's gradient."""
    size, padded = len(kernel), jnp.pad(x, ((0, 0), padding, padding, (0, 0)))
    rows, columns = padded.shape[1] - size + 1, padded.shape[2] - size + 1
    taps = [padded[:, i : i + rows : stride, j : j + columns : stride] for i in range(size) for j in range(size)]
    return jnp.concatenate(taps, -1) @ kernel.reshape(-1, kernel.shape[-1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _conv_for_cpu(x: Maps, kernel: Kernel, stride: int, padding: tuple[int, int]) -> Maps:
    return _convolve(x, kernel, stride, padding)


def _conv_backward(stride: int, padding: tuple[int, int], saved: tuple[Maps, Kernel], dy: Maps) -> tuple[Maps, Kernel]:
    """Sums the kernel's gradient over shares of the batch, which run on separate cores and stay in cache."""
    x, kernel = saved
    plain = functools.partial(_convolve, stride=stride, padding=padding)
    (dx,) = jax.linear_transpose(lambda x: plain(x, kernel), x)(dy)
    shares = 1 if jax.device_count() > 1 else min(_GRADIENT_SHARES, len(x))
    pairs = zip(jnp.array_split(x, shares), jnp.array_split(dy, shares), strict=True)
    parts = (jax.linear_transpose(functools.partial(plain, part), kernel)(grad)[0] for part, grad in pairs)
    return dx, functools.reduce(jnp.add, parts)


_conv_for_cpu.defvjp(lambda x, kernel, *layout: (_convolve(x, kernel, *layout), (x, kernel)), _conv_backward)


def normalise(x: Maps, mean: Channels, variance: Channels, scale: Channels, bias: Channels) -> Maps:
    gain = scale * lax.rsqrt(variance + BATCH_NORM_EPSILON)
    return (x * gain + (bias - mean * gain)).astype(x.dtype)


def _channel_mean(x: Maps) -> Channels:
    return jnp.mean(x, (0, 1, 2), dtype=jnp.float32)


def moments(x: Maps) -> tuple[Channels, Channels]:
    """Each channel's mean and variance in float32, in one pass."""
    mean = _channel_mean(x)
    return mean, jnp.maximum(_channel_mean(jnp.square(x.astype(jnp.float32))) - mean**2, 0)


@jax.custom_vjp
def batch_norm(x: Maps, scale: Channels, bias: Channels) -> tuple[Maps, Channels, Channels]:
    """The normalised maps, and the float32 batch mean and variance, which carry no gradient."""
    mean, variance = moments(x)
    return normalise(x, mean, variance, scale, bias), mean, variance


def _batch_norm_forward(x: Maps, scale: Channels, bias: Channels) -> tuple[tuple, tuple]:
    y, mean, variance = batch_norm(x, scale, bias)
    return (y, mean, variance), (x, scale, mean, lax.rsqrt(variance + BATCH_NORM_EPSILON))


def _batch_norm_backward(saved: tuple, cotangents: tuple) -> tuple[Maps, Channels, Channels]:
    """One pass for both sums and one for dx, with only x saved."""
    x, scale, mean, inverse_std = saved
    dy, count = cotangents[0].astype(jnp.float32), x.size // x.shape[-1]
    mean_dy = _channel_mean(dy)
    mean_dy_normal = (_channel_mean(dy * x) - mean * mean_dy) * inverse_std
    gain = scale * inverse_std
    slope = gain * inverse_std * mean_dy_normal
    dx = dy * gain - x * slope + (mean * slope - gain * mean_dy)
    return dx.astype(x.dtype), count * mean_dy_normal, count * mean_dy


batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)


def halve(x: Maps) -> Maps:
    """2x2 max-pooling, rounding down. As a reshape, its gradient is a comparison and not a scatter."""
    batch, height, width, channels = x.shape
    x = x[:, : height - height % 2, : width - width % 2]
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))


def stem_pool(x: Maps) -> Maps:
    """3x3 max-pooling with stride 2 and padding 1, an axis at a time, again without a scatter."""
    for axis in (1, 2):
        odd_length = [(0, x.shape[axis] % 2 * (other == axis), 0) for other in range(4)]
        x = lax.pad(x, jnp.array(-jnp.inf, x.dtype), odd_length)
        centre, after = jnp.unstack(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1)
        shift = [(1, -1, 0) if other == axis else (0, 0, 0) for other in range(4)]
        x = jnp.maximum(jnp.maximum(centre, after), lax.pad(after, jnp.array(-jnp.inf, x.dtype), shift))
    return x


def unit(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """L2-normalised rows. Zero stays zero, with a finite gradient."""
    return x * lax.rsqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))


def squared_distances(a: Float[Array, "n dim"], b: Float[Array, "m dim"]) -> Float[Array, "n m"]:
    return jnp.sum(a * a, -1)[:, None] - 2 * a @ b.T + jnp.sum(b * b, -1)
