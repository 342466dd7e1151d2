"""BatchNorm and pooling, arranged for speed. Each equals its textbook form, up to rounding."""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float

Maps = Float[Array, "batch height width channels"]
MapsOrStacks = Float[Array, "batch height width *depth channels"]  # see `convolution.stacked`
Channels = Float[Array, "channels"]
RowWeights = Float[Array, "batch 1 1 1"] | float  # of each image in the statistics, with a mean of 1

BATCH_NORM_EPSILON = 1e-5


def normalise(x: MapsOrStacks, mean: Channels, variance: Channels, scale: Channels, bias: Channels) -> MapsOrStacks:
    gain = scale * lax.rsqrt(variance + BATCH_NORM_EPSILON)
    return (x * gain + (bias - mean * gain)).astype(x.dtype)


def _channel_mean(x: MapsOrStacks) -> Channels:
    return jnp.mean(x, tuple(range(x.ndim - 1)), dtype=jnp.float32)


def _channel_means(a: MapsOrStacks, b: MapsOrStacks) -> tuple[Channels, Channels]:
    sums = lax.reduce((a, b), (np.float32(0),) * 2, lambda x, y: (x[0] + y[0], x[1] + y[1]), range(a.ndim - 1))
    return tuple(total * (a.shape[-1] / a.size) for total in sums)


def _moments(parts: Sequence[MapsOrStacks], weights: RowWeights) -> tuple[Channels, Channels]:
    """Each channel's mean and variance in float32, in one pass."""
    parts = [part.astype(jnp.float32) for part in parts]
    mean = _channel_mean(weights * sum(parts)) / len(parts)
    mean_square = _channel_mean(weights * sum(map(jnp.square, parts))) / len(parts)
    return mean, jnp.maximum(mean_square - mean**2, 0)


@jax.custom_vjp
def moments(x: MapsOrStacks, weights: RowWeights) -> tuple[Channels, Channels]:
    """Of maps that are also pooled. Summing by 2x2 cells lets the compiler do both in one pass."""
    return _moments([x] if x.shape[1] % 2 or x.shape[2] % 2 else _taps(x, 2), weights)


def _moments_forward(x: MapsOrStacks, weights: RowWeights) -> tuple[tuple, tuple]:
    mean, variance = moments(x, weights)
    return (mean, variance), (x, weights, mean)


def _moments_backward(saved: tuple, cotangents: tuple) -> tuple[MapsOrStacks, None]:
    x, weights, mean = saved
    d_mean, d_variance = (cotangent * (x.shape[-1] / x.size) for cotangent in cotangents)
    return (weights * (x * (2 * d_variance) + (d_mean - 2 * mean * d_variance))).astype(x.dtype), None


moments.defvjp(_moments_forward, _moments_backward)


@jax.custom_vjp
def batch_norm(
    x: MapsOrStacks, scale: Channels, bias: Channels, weights: RowWeights = 1.0
) -> tuple[MapsOrStacks, Channels, Channels]:
    """The normalised maps, and the float32 batch mean and variance, which carry no gradient."""
    mean, variance = _moments([x], weights)
    return normalise(x, mean, variance, scale, bias), mean, variance


def _batch_norm_forward(x: MapsOrStacks, scale: Channels, bias: Channels, weights: RowWeights) -> tuple[tuple, tuple]:
    y, mean, variance = batch_norm(x, scale, bias, weights)
    return (y, mean, variance), (x, scale, weights, mean, lax.rsqrt(variance + BATCH_NORM_EPSILON))


def _batch_norm_backward(saved: tuple, cotangents: tuple) -> tuple[MapsOrStacks, Channels, Channels, None]:
    """One pass for both sums and one for dx, with only x saved."""
    x, scale, weights, mean, inverse_std = saved
    dy, count = cotangents[0].astype(jnp.float32), x.size // x.shape[-1]
    mean_dy, mean_dy_x = _channel_means(dy, dy * x)
    mean_dy_normal = (mean_dy_x - mean * mean_dy) * inverse_std
    gain = scale * inverse_std
    slope = gain * inverse_std * mean_dy_normal
    dx = dy * gain - weights * (x * slope) + weights * (mean * slope - gain * mean_dy)
    return dx.astype(x.dtype), count * mean_dy_normal, count * mean_dy, None


batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)


@jax.custom_jvp
def relu_of_sum(x: MapsOrStacks, y: MapsOrStacks) -> MapsOrStacks:
    """relu(x + y). Its gradient reads the result, where the plain one would read both terms."""
    return jnp.maximum(x + y, 0)


@relu_of_sum.defjvp
def _relu_of_sum_tangent(terms: tuple, tangents: tuple) -> tuple[MapsOrStacks, MapsOrStacks]:
    result = lax.optimization_barrier(relu_of_sum(*terms))
    return result, jnp.where(result > 0, tangents[0] + tangents[1], 0)


def halve(x: MapsOrStacks) -> MapsOrStacks:
    """2x2 max-pooling, rounding down."""
    return _largest(x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2], 2)


def stem_pool(x: MapsOrStacks) -> MapsOrStacks:
    """3x3 max-pooling with stride 2 and padding 1."""
    return _largest(_pad(x, -jnp.inf, (0, x.shape[1] % 2), (0, x.shape[2] % 2)), 3)


def _pad(x: Array, value: float, rows: tuple[int, int], columns: tuple[int, int]) -> Array:
    """A negative margin crops."""
    margins = [(0, 0), rows, columns] + [(0, 0)] * (x.ndim - 3)
    return lax.pad(x, jnp.array(value, x.dtype), [(*margin, 0) for margin in margins])


def _taps(x: MapsOrStacks, size: int) -> list[MapsOrStacks]:
    """For each place in a window, row by row, its values in all windows. A window ends with a 2x2 cell of x."""
    batch, height, width, *rest = x.shape
    cells = x.reshape(batch, height // 2, 2, width // 2, 2, *rest)
    return [
        _pad(cells[:, :, i % 2, :, j % 2], -jnp.inf, (-(i // 2), i // 2), (-(j // 2), j // 2))
        for i, j in itertools.product(range(2 - size, 2), repeat=2)
    ]


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def _largest(x: MapsOrStacks, size: int) -> MapsOrStacks:
    return functools.reduce(jnp.maximum, _taps(x, size))


def _largest_forward(x: MapsOrStacks, size: int) -> tuple[MapsOrStacks, Array]:
    """Saves a byte for the winner's place, so that the gradient needs neither x nor a scatter. The first wins a tie."""
    largest, taps = _largest(x, size), _taps(x, size)
    winner = jnp.full(largest.shape, len(taps) - 1, jnp.int8)
    for place in reversed(range(len(taps) - 1)):
        winner = jnp.where(taps[place] == largest, place, winner)
    return lax.optimization_barrier((largest, winner))


def _largest_backward(size: int, winner: Array, dy: MapsOrStacks) -> tuple[MapsOrStacks]:
    """Each cell collects from its own window, and from later ones that reach back into it."""
    batch, height, width, *rest = dy.shape
    parts = []
    for down, across in itertools.product(range(size - 1), repeat=2):
        rows, columns = np.ix_(np.arange(2) + size - 2 - 2 * down, np.arange(2) + size - 2 - 2 * across)
        places = np.where((rows >= 0) & (columns >= 0), rows * size + columns, -1).astype(np.int8)
        won, share = (_pad(x, 0, (-down, down), (-across, across))[:, :, None, :, None] for x in (winner, dy))
        parts.append(jnp.where(won == places.reshape(2, 1, 2, *[1] * len(rest)), share, 0))
    return (functools.reduce(jnp.add, parts).reshape(batch, 2 * height, 2 * width, *rest),)


_largest.defvjp(_largest_forward, _largest_backward)


def unit(x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
    """L2-normalised rows. Zero stays zero, with a finite gradient."""
    return x * lax.rsqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))


def squared_distances(a: Float[Array, "n dim"], b: Float[Array, "m dim"]) -> Float[Array, "n m"]:
    return jnp.sum(a * a, -1)[:, None] - 2 * a @ b.T + jnp.sum(b * b, -1)
