"""AdaIN encoder-decoders (Huang and Belongie, 2017): one on the run's own encoder, and the published VGG one."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from cdfsl_jax.data.augment import resize
from cdfsl_jax.models import backbones, convolution, ops, style
from cdfsl_jax.models.backbones import Activation, ModelSpec, Variables
from cdfsl_jax.models.ops import Maps

Convs = dict[str, dict[str, Array]]  # conv0, conv1, ...: each a `kernel` and a `bias`
Encode = Callable[[Maps], list[Maps]]  # from images, the levels whose moments are the style; the last is the content
Decode = Callable[[Maps], Maps]
Partners = Int[Array, "batch"] | slice

VGG_ENCODER_WIDTHS = (3, 3, 64, 64, 128, 128, 256, 256, 256, 256, 512)
VGG_DECODER_WIDTHS = (512, 256, 256, 256, 256, 128, 128, 64, 64, 3)
_VGG_POOL_AFTER, _VGG_LEVELS, _VGG_UPSAMPLE_AFTER = (2, 4, 8), (1, 3, 5, 9), (0, 4, 6)


def stylize(
    encode: Encode, decode: Decode, content: Maps, styles: Maps, coefficient: float, partners: Partners = slice(None)
) -> Maps:
    """Each content image in the style of its row of `styles[partners]`: wholly at coefficient 1, not at all at 0."""
    original = encode(content)[-1]
    mixed = coefficient * style.adain(original, encode(styles)[-1], partners) + (1 - coefficient) * original
    return jnp.clip(resize(decode(mixed), content.shape[1]), 0, 1)


def encode_own(model: ModelSpec, variables: Variables, depth: int, images: Maps) -> list[Maps]:
    """The pixels and the first blocks. The last level also holds the image at its scale, so colour reaches AdaIN."""
    *early, last = (x.maps for x in backbones.run(model, variables, Activation(images), backbones.BLOCKS[:depth]))
    scale = jnp.sqrt(jnp.mean(jnp.square(last.astype(jnp.float32)), (1, 2, 3), keepdims=True) + 1e-6)
    colours = 4 * resize(images, last.shape[1]) - 2
    return [images, *early, jnp.concatenate([last / scale, colours], -1).astype(last.dtype)]


def init_decoder(key: Array, model: ModelSpec, depth: int, width: int) -> Convs:
    """One convolution at the content's scale, one after each doubling, and one to RGB."""
    side, _, channels = backbones.shapes(model)[0][depth - 1]
    doublings = (model.image_size // side - 1).bit_length()
    widths = [channels + 3, *(width * 2 ** min(level, 2) for level in range(doublings, -1, -1)), 3]
    init = jax.nn.initializers.variance_scaling(1, "fan_in", "uniform")
    return {
        f"conv{index}": {
            "kernel": init(jax.random.fold_in(key, index), (3, 3, *widths[index : index + 2])),
            "bias": jnp.zeros(widths[index + 1]),
        }
        for index in range(len(widths) - 1)
    }


def decode_own(convs: Convs, size: int, x: Maps) -> Maps:
    doublings = len(convs) - 2
    sides = {index: -(-size // 2 ** (doublings - 1 - index)) for index in range(doublings)}
    return resize(_decode(convs, x, sides), size) + 0.5


def encode_vgg(convs: Convs, images: Maps) -> list[Maps]:
    """relu1_1 to relu4_1 of the normalised VGG-19."""
    x, levels = _conv(convs["conv0"], images), []
    for index in range(1, len(convs)):
        x = jax.nn.relu(_conv(convs[f"conv{index}"], x))
        if index in _VGG_LEVELS:
            levels.append(x)
        if index in _VGG_POOL_AFTER:  # rounding up; zeros never win after a ReLU
            x = ops.halve(jnp.pad(x, ((0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0))))
    return levels


def decode_vgg(convs: Convs, x: Maps) -> Maps:
    return _decode(convs, x, {index: x.shape[1] * 2 ** (n + 1) for n, index in enumerate(_VGG_UPSAMPLE_AFTER)})


def style_loss(levels: Sequence[Maps], targets: Sequence[Maps]) -> Array:
    """Over the levels, the squared error of the means plus that of the deviations."""
    errors = [
        jnp.mean((found - wanted) ** 2)
        for level, target in zip(levels, targets, strict=True)
        for found, wanted in zip(style.moments(level, unbiased=True), style.moments(target, unbiased=True), strict=True)
    ]
    return jnp.sum(jnp.stack(errors))


def _decode(convs: Convs, x: Maps, side_after: dict[int, int]) -> Maps:
    for index in range(len(convs) - 1):
        x = jax.nn.relu(_conv(convs[f"conv{index}"], x))
        x = _enlarged(x, side_after.get(index, x.shape[1]))
    return _conv(convs[f"conv{len(convs) - 1}"], x).astype(jnp.float32)


def _conv(layer: dict[str, Array], x: Maps) -> Maps:
    margin = (len(layer["kernel"]) // 2,) * 2
    x, kernel = jnp.pad(x, ((0, 0), margin, margin, (0, 0)), "reflect"), layer["kernel"].astype(x.dtype)
    y = convolution.unstacked(convolution.conv(convolution.stacked(x), kernel, padded=False))
    return y + layer["bias"].astype(x.dtype)


def _enlarged(x: Maps, side: int) -> Maps:
    if side == 2 * x.shape[1]:  # a broadcast, whose gradient is a sum and not a scatter
        return jnp.repeat(jnp.repeat(x, 2, 1), 2, 2)
    return jax.image.resize(x, (len(x), side, side, x.shape[-1]), "nearest")
