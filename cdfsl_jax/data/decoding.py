"""Opening an image with the library that is made for it. The content decides, not the suffix."""

import contextlib
import dataclasses
import io
import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pillow_heif
from PIL import Image, UnidentifiedImageError

from cdfsl_jax.data import samples
from cdfsl_jax.data.samples import Samples, UnclearBands
from cdfsl_jax.errors import UserError

ImageLike = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
Opened = tuple[Image.Image | Samples, int]  # the first picture, and the number of further pages

# Raster formats only: Pillow would hand PostScript to an interpreter.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "JPEG2000", "AVIF", "HEIF", "ICO", "TGA")
SHALLOW_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".webp", ".gif", ".bmp", ".ico", ".tga"})
SUFFIXES = SHALLOW_SUFFIXES.union(
    {".png", ".apng", ".tif", ".tiff", ".btf", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".j2k", ".jpx"},
    {".avif", ".heic", ".heif", ".dcm", ".dicom", ".ima"},
)
_HEAD = 132  # bytes that tell the formats apart

pillow_heif.register_heif_opener()
Image.MAX_IMAGE_PIXELS = samples.MAX_PIXELS  # Pillow's own limit is below the 200 megapixels of some phones
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # such images are refused below


class BrokenImage(UserError):
    """An image that cannot be read. The message is the cause."""


@contextlib.contextmanager
def opened(source: ImageLike, bands: Sequence[int]) -> Iterator[Opened]:
    """An ordinary file comes as a Pillow image that is not yet decoded, so damage in the block is a `BrokenImage`."""
    try:
        if isinstance(source, np.ndarray):
            yield samples.from_array(source, bands), 0
        elif isinstance(source, Image.Image):
            yield _from_pillow(source.copy(), in_memory=True), 0
        elif isinstance(source, bytes | str | os.PathLike):
            with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
                yield _from_file(file, bands)
        else:
            raise TypeError(f"an image is a path, bytes, a PIL image or a NumPy array, not {type(source).__name__}")
    except UnclearBands:
        raise
    except Image.DecompressionBombError as error:
        raise BrokenImage(samples.too_large()) from error
    except UnidentifiedImageError as error:
        raise BrokenImage("empty, or not in a known image format") from error
    except Exception as error:  # decoders report damage as anything from OSError to SyntaxError
        raise BrokenImage(getattr(error, "strerror", None) or str(error) or type(error).__name__) from error


def is_dicom(path: str) -> bool:
    try:
        with Path(path).open("rb") as file:
            return _marks_dicom(file.read(_HEAD))
    except OSError:
        return False


def _marks_dicom(head: bytes) -> bool:
    return head[128:] == b"DICM"


def _from_file(file: BinaryIO, bands: Sequence[int]) -> Opened:
    head = file.read(_HEAD)
    file.seek(0)
    extra_pages = 0
    if _marks_dicom(head):
        from cdfsl_jax.data import dicom  # pydicom and tifffile are slow to import

        return dicom.read(file)
    if head[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"):
        from cdfsl_jax.data import tiff

        picture, extra_pages = tiff.read(file, bands)
        if picture:
            return picture, extra_pages
    image = Image.open(file, formats=_FORMATS)
    samples.require_size(*image.size)
    if image.format in ("GIF", "PNG", "WEBP", "AVIF", "HEIF"):  # a JPEG's further pictures are previews and depth maps
        with contextlib.suppress(Exception):  # damage in a later frame does not matter
            extra_pages = getattr(image, "n_frames", 1) - 1
    if image.format == "PNG" and head[24] == 16 and image.mode in ("RGB", "RGBA"):
        return _from_deep_colour_png(file, image), extra_pages
    return _from_pillow(image), extra_pages


def _from_pillow(image: Image.Image, in_memory: bool = False) -> Image.Image | Samples:
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image)
    alpha = values != image.info["transparency"] if "transparency" in image.info else None
    return Samples(values[..., None], image.mode == "F", alpha=alpha, info=_info(image), in_memory=in_memory)


def _from_deep_colour_png(file: BinaryIO, image: Image.Image) -> Samples:
    """Pillow would keep only the high bytes, which are nearly 0 for a 12-bit sensor."""
    import imagecodecs

    info = _info(image)
    file.seek(0)
    values = imagecodecs.png_decode(file.read())
    picture = Samples(values, floating=False, info=info)
    if values.shape[-1] in (2, 4):
        return dataclasses.replace(picture, values=values[..., :-1], alpha=values[..., -1])
    return picture


def _info(image: Image.Image) -> dict:
    return {"exif": image.getexif().tobytes(), "icc_profile": image.info.get("icc_profile")}
