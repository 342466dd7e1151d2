"""Augmentation on the device. Crop, resize, flip and blur together are one matrix product along each axis."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int, UInt8

from cdfsl_jax.errors import require, require_fraction, require_positive

Pixels = UInt8[Array, "batch stored stored 3"]
Images = Float[Array, "batch size size 3"]  # from 0 to 1

_LUMA = (0.299, 0.587, 0.114)


@dataclasses.dataclass(frozen=True)
class Augmentation:
    min_area: float = 0.35  # a crop keeps between this share of the image and all of it
    aspect: float = 4 / 3  # the crop's sides differ by up to this ratio
    tilt: float = 0.0  # the largest turn and shear, in right angles
    jitter: float = 0.4  # brightness, contrast and saturation change by up to this share
    hue: float = 0.0  # the largest shift, in turns of the colour wheel
    # Probabilities:
    flip: float = 0.5
    grey: float = 0.0
    blur: float = 0.0
    invert: float = 0.0
    outline: float = 0.0  # keep only the edges, dark on white

    def __post_init__(self) -> None:
        require_positive(min_area=self.min_area)
        require(self.aspect >= 1, f"aspect must be at least 1, not {self.aspect}.")
        require_fraction(**{name: value for name, value in vars(self).items() if name != "aspect"})


def augment(key: Array, pixels: Pixels, size: int, settings: Augmentation, dtype: DTypeLike = jnp.float32) -> Images:
    geometry, colour = jax.random.uniform(key, (2, 6, len(pixels)))
    *angles, outline = jax.random.uniform(jax.random.fold_in(key, 1), (3, len(pixels)))
    images = _crop(pixels, size, settings, geometry, dtype)
    if settings.tilt:
        widest = math.pi / 2 * settings.tilt
        for axis, draw in enumerate(angles, 1):
            images = _shear(images, axis, jnp.tan(widest * (2 * draw - 1)), math.tan(widest))
    if settings.outline:
        images = jnp.where((outline < settings.outline)[:, None, None, None], _outline(images), images)
    return _recolour(images, settings, colour)


def plain(pixels: Pixels, size: int) -> Images:
    """The whole image at the encoder's size."""
    return resize(pixels.astype(jnp.float32) / 255, size)


def resize(maps: Float[Array, "batch height width channels"], size: int) -> Float[Array, "batch size size channels"]:
    """The linear `jax.image.resize`. The GPU compiler of jax 0.10.2 fails where it fuses a transpose into that."""
    for axis in (1, 2):
        if maps.shape[axis] != size:
            weights = resampling(jnp.zeros(1), jnp.ones(1), jnp.ones(1), maps.shape[axis], size)[0].astype(maps.dtype)
            lines = maps.swapaxes(axis, 3)
            flat = jax.lax.optimization_barrier(lines.reshape(len(maps), -1, lines.shape[-1]))
            resized = jax.lax.optimization_barrier(jnp.matmul(flat, weights.T, precision="highest"))
            maps = resized.reshape(*lines.shape[:-1], size).swapaxes(axis, 3)
    return maps


def rotate(images: Images, turns: int | Int[Array, "batch"]) -> Images:
    """Turns the images, or each image, anticlockwise by so many right angles."""
    if isinstance(turns, int):
        return jnp.rot90(images, turns, (1, 2))
    turns = turns[:, None, None, None]
    images = jnp.where(turns % 2 == 1, jnp.rot90(images, 1, (1, 2)), images)
    return jnp.where(turns >= 2, images[:, ::-1, ::-1], images)


def _crop(
    pixels: Pixels, size: int, settings: Augmentation, draws: Float[Array, "6 batch"], dtype: DTypeLike
) -> Images:
    area, aspect, top, left, flip, blur = draws
    side = jnp.sqrt(settings.min_area + area * (1 - settings.min_area))
    stretch = settings.aspect ** (aspect - 0.5)
    height, width = jnp.minimum(side / stretch, 1), jnp.minimum(side * stretch, 1)
    softness = 1 + jnp.maximum(1 - blur / max(settings.blur, 1e-9), 0) * size / 32
    rows = resampling(top * (1 - height), height, softness, pixels.shape[1], size)
    columns = resampling(left * (1 - width), width, softness, pixels.shape[2], size)
    columns = jnp.where((flip < settings.flip)[:, None, None], columns[:, ::-1], columns)
    # With the channels before the columns, nothing is transposed between the products.
    planes = jnp.einsum("byh,bhcw->bycw", rows.astype(dtype), pixels.swapaxes(2, 3).astype(dtype))
    planes = jnp.einsum("bycw,bxw->bycx", planes, columns.astype(dtype))
    return planes.swapaxes(2, 3).astype(jnp.float32) / 255


def resampling(
    start: Float[Array, "batch"], extent: Float[Array, "batch"], softness: Float[Array, "batch"], stored: int, size: int
) -> Float[Array, "batch size stored"]:
    """Antialiased linear weights that stretch a part of an axis, given in shares of it, over `size` pixels."""
    stride = extent * stored / size
    centres = (start * stored)[:, None] + (jnp.arange(size) + 0.5) * stride[:, None]
    radius = jnp.maximum(stride, 1) * softness
    weights = jnp.maximum(1 - jnp.abs(jnp.arange(stored) + 0.5 - centres[..., None]) / radius[:, None, None], 0)
    totals = jax.lax.optimization_barrier(weights.sum(-1, keepdims=True))  # or XLA stores the weights in float32 too
    return weights / totals


def _shear(images: Images, axis: int, slopes: Float[Array, "batch"], steepest: float) -> Images:
    """Slides each line along `axis` in proportion to its distance from the middle, repeating the edge.

    A line moves by each power of two in its shift, or stays. Gathering pixels instead is slow on a TPU.
    """
    images, size = images.swapaxes(1, axis), images.shape[axis]
    reach = min(math.ceil(steepest * (size - 1) / 2), size - 1)
    shifts = reach + jnp.clip(slopes[:, None] * (jnp.arange(size) - (size - 1) / 2), -reach, reach)[:, None, :, None]
    whole, bits = shifts.astype(int), (2 * reach).bit_length()
    lines = jnp.pad(images, ((0, 0), (reach, 2**bits - reach), (0, 0), (0, 0)), "edge")
    for stride in (2**bit for bit in reversed(range(bits))):
        lines = jnp.where(whole & stride, lines[:, stride:], lines[:, :-stride])
    below, above = lines[:, :-1], lines[:, 1:]
    return (below + (shifts - whole) * (above - below)).swapaxes(1, axis)


def _outline(images: Images) -> Images:
    down, across = jnp.gradient(images, axis=(1, 2))
    edges = jnp.sqrt(jnp.mean(down**2 + across**2, -1, keepdims=True))
    level = edges.mean((1, 2), keepdims=True) + 1e-4
    return jnp.broadcast_to(1 - jnp.clip((edges / level - 1) / 2, 0, 1), images.shape)


def _recolour(images: Images, settings: Augmentation, draws: Float[Array, "6 batch"]) -> Images:
    """Hue and saturation are linear, so they are worked out on the three primaries and not on every pixel."""
    *jitters, hue, grey, invert = draws[..., None, None, None]
    brightness, contrast, saturation = (1 + settings.jitter * (2 * draw - 1) for draw in jitters)
    luma = jnp.array(_LUMA)[:, None]
    chroma = jnp.eye(3) - luma
    if settings.hue:  # Rodrigues' rotation about the grey axis
        angle, axial = 2 * jnp.pi * settings.hue * (2 * hue - 1), chroma.mean(-1, keepdims=True)
        across = (jnp.roll(chroma, 1, -1) - jnp.roll(chroma, -1, -1)) / 3**0.5
        chroma = axial + (chroma - axial) * jnp.cos(angle) + across * jnp.sin(angle)
    primaries = luma + jnp.where(grey < settings.grey, 0, saturation) * chroma
    level = jnp.sum(images.mean((1, 2), keepdims=True) * luma.T, -1, keepdims=True)
    red, green, blue = (images[..., channel, None] * primaries[:, :, None, channel] for channel in range(3))
    images = jnp.clip(brightness * (level + contrast * (red + green + blue - level)), 0, 1)
    return jnp.where(invert < settings.invert, 1 - images, images)
