"""The one image reader, for training, evaluation and prediction."""

import dataclasses
import io
import os
import warnings

import numpy as np
import pillow_heif
from jaxtyping import Shaped, UInt8
from PIL import Image, ImageOps, UnidentifiedImageError

from cdfsl_jax.errors import UserError

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray

MAX_PIXELS = 250_000_000
# Raster formats only: Pillow would hand PostScript to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF", "ICO", "TGA")
SUFFIXES = frozenset(
    f".{suffix}"
    for group in (
        "jpg jpeg jpe jfif mpo png apng webp gif bmp tif tiff ppm pgm pbm pnm",
        "jp2 j2k jpx avif heic heif ico tga",
    )
    for suffix in group.split()
)

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below the 200 megapixels of some phones
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # such images are refused below


class BrokenImage(UserError):
    """An image that cannot be read. The message is the cause."""


@dataclasses.dataclass(frozen=True)
class Framing:
    """Scale the short side to `short_side`, then keep the central `size` x `size` square."""

    size: int
    short_side: int


def read_image(source: ImageLike, framing: Framing) -> UInt8[np.ndarray, "size size 3"]:
    """The picture as a viewer shows it: upright, on white, in 8-bit RGB."""
    try:
        if isinstance(source, np.ndarray):
            return _frame(_to_rgb(_from_array(source)), framing)
        if isinstance(source, Image.Image):
            return _frame(_to_rgb(ImageOps.exif_transpose(source)), framing)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (3 * framing.short_side,) * 2)  # a large JPEG decodes much faster at 1/2 to 1/8 scale
            ImageOps.exif_transpose(image, in_place=True)
            return _frame(_to_rgb(image), framing)
    except Image.DecompressionBombError as error:
        raise BrokenImage(f"larger than the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise BrokenImage("empty, or not in a known image format") from error
    except Exception as error:  # decoders report damage as anything from OSError to SyntaxError
        raise BrokenImage(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error


def _from_array(array: Shaped[np.ndarray, "height width *channels"]) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] <= 4)) or not array.size:
        raise ValueError(f"an image array has shape (height, width) or (height, width, channels), not {array.shape}")
    return Image.fromarray(array if array.dtype == np.uint8 else _to_8_bits(array))


def _to_8_bits(samples: Shaped[np.ndarray, "*shape"]) -> UInt8[np.ndarray, "*shape"]:
    """Scales by the smallest usual range that holds the samples: 12-bit sensors write 16-bit files."""
    values = np.nan_to_num(samples.astype(np.float32), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    overshoot = 0.1  # resampling leaves floats a little outside 0-1
    if samples.dtype.kind in "fb" and low >= -overshoot and high <= 1 + overshoot:
        low, high = 0, 1
    elif low >= 0 and high < 2**16:
        low, high = 0, next(2**bits - 1 for bits in (8, 10, 12, 16) if high < 2**bits)
    return np.rint((values - low) * (255 / (high - low or 1))).clip(0, 255).astype(np.uint8)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        samples = np.asarray(image)
        clear = samples == image.info.get("transparency", np.nan)
        image = Image.fromarray(np.where(clear, np.uint8(255), _to_8_bits(samples)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _frame(image: Image.Image, framing: Framing) -> UInt8[np.ndarray, "size size 3"]:
    """Resamples only the part that is kept, so that a long strip costs no more than a square."""
    spans = []
    for length in image.size:
        scaled = framing.short_side * length // min(image.size)
        start = (scaled - framing.size) // 2
        spans.append((start * length / scaled, (start + framing.size) * length / scaled))
    (left, right), (top, bottom) = spans
    return np.asarray(image.resize((framing.size,) * 2, Image.Resampling.BICUBIC, (left, top, right, bottom)))
