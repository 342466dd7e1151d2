"""BatchNorm and pooling, arranged for speed. Each equals its textbook form, up to rounding."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

Maps = Float[Array, "batch height width channels"]
MapsOrStacks = Float[Array, "batch height width *depth channels"]  # see `convolution.stacked`
Windows = Float[Array, "batch height 2 width 2 *depth channels"]
Channels = Float[Array, "channels"]

BATCH_NORM_EPSILON = 1e-5


def normalise(x: MapsOrStacks, mean: Channels, variance: Channels, scale: Channels, bias: Channels) -> MapsOrStacks:
    gain = scale * lax.rsqrt(variance + BATCH_NORM_EPSILON)
    return (x * gain + (bias - mean * gain)).astype(x.dtype)


def _channel_mean(x: MapsOrStacks) -> Channels:
    return jnp.mean(x, tuple(range(x.ndim - 1)), dtype=jnp.float32)


def moments(x: MapsOrStacks) -> tuple[Channels, Channels]:
    """Each channel's mean and variance in float32, in one pass."""
    mean = _channel_mean(x)
    return mean, jnp.maximum(_channel_mean(jnp.square(x.astype(jnp.float32))) - mean**2, 0)


@jax.custom_vjp
def batch_norm(x: MapsOrStacks, scale: Channels, bias: Channels) -> tuple[MapsOrStacks, Channels, Channels]:
    """The normalised maps, and the float32 batch mean and variance, which carry no gradient."""
    mean, variance = moments(x)
    return normalise(x, mean, variance, scale, bias), mean, variance


def _batch_norm_forward(x: MapsOrStacks, scale: Channels, bias: Channels) -> tuple[tuple, tuple]:
    y, mean, variance = batch_norm(x, scale, bias)
    return (y, mean, variance), (x, scale, mean, lax.rsqrt(variance + BATCH_NORM_EPSILON))


def _batch_norm_backward(saved: tuple, cotangents: tuple) -> tuple[MapsOrStacks, Channels, Channels]:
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


def halve(x: MapsOrStacks) -> MapsOrStacks:
    """2x2 max-pooling, rounding down."""
    batch, height, width, *rest = x.shape
    x = x[:, : height - height % 2, : width - width % 2]
    return _largest(x.reshape(batch, height // 2, 2, width // 2, 2, *rest))


@jax.custom_vjp
def _largest(windows: Windows) -> MapsOrStacks:
    return functools.reduce(jnp.maximum, (windows[:, :, i, :, j] for i in (0, 1) for j in (0, 1)))


def _largest_forward(windows: Windows) -> tuple[MapsOrStacks, Array]:
    """Saves a byte for the winner's place, so that the gradient is one comparison. A tie goes to the first."""
    largest = _largest(windows)
    winner = jnp.full(largest.shape, 3, jnp.int8)
    for place in (2, 1, 0):
        winner = jnp.where(windows[:, :, place // 2, :, place % 2] == largest, place, winner)
    return largest, winner


def _largest_backward(winner: Array, dy: MapsOrStacks) -> tuple[Windows]:
    places = jnp.arange(4, dtype=jnp.int8).reshape(2, 1, 2, *(1,) * (dy.ndim - 3))
    return (jnp.where(winner[:, :, None, :, None] == places, dy[:, :, None, :, None], 0),)


_largest.defvjp(_largest_forward, _largest_backward)


def stem_pool(x: MapsOrStacks) -> MapsOrStacks:
    """3x3 max-pooling with stride 2 and padding 1, an axis at a time, so that its gradient needs no scatter."""
    for axis in (1, 2):
        odd_length = [(0, x.shape[axis] % 2 * (other == axis), 0) for other in range(x.ndim)]
        x = lax.pad(x, jnp.array(-jnp.inf, x.dtype), odd_length)
        centre, after = jnp.unstack(x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :]), axis=axis + 1)
        shift = [(1, -1, 0) if other == axis else (0, 0, 0) for other in range(x.ndim)]
        x = jnp.maximum(jnp.maximum(centre, after), lax.pad(after, jnp.array(-jnp.inf, x.dtype), shift))
    return x


def unit(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """L2-normalised rows. Zero stays zero, with a finite gradient."""
    return x * lax.rsqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))


def squared_distances(a: Float[Array, "n dim"], b: Float[Array, "m dim"]) -> Float[Array, "n m"]:
    return jnp.sum(a * a, -1)[:, None] - 2 * a @ b.T + jnp.sum(b * b, -1)
