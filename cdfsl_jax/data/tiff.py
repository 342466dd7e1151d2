"""TIFF files that are deep, signed or of many bands, through tifffile."""

import logging
import math
import re
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np
import tifffile
from jaxtyping import Shaped
from PIL import ExifTags, Image, TiffImagePlugin
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from cdfsl_jax.data.samples import Samples, opaque, require_size, shown_bands

_GREYS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MOST_BANDS = 16  # of an array that was saved with no word on its axes

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # it logs damage without the file's name, and then raises


def read(file: BinaryIO, bands: Sequence[int]) -> tuple[Samples | None, int]:
    """The first picture, or None for an ordinary one that Pillow reads, and the number of further pages."""
    with tifffile.TiffFile(file) as tiff:
        if not tiff.series:
            raise ValueError("a TIFF file with no picture, or a truncated one")
        series = tiff.series[0]
        page, axes = series.keyframe, _axes(series, bands)
        sizes = dict(zip(axes, series.shape, strict=True))
        require_size(sizes["Y"], sizes["X"])
        band_axis = "S" if "S" in axes else "C"
        count = sizes.get(band_axis, 1)
        pictures = series.size // (sizes["Y"] * sizes["X"] * count)
        extra_pages = pictures - 1 + sum(len(other) for other in tiff.series[1:] if not other.keyframe.subfiletype)
        if _is_ordinary(page, count, bands):
            return None, extra_pages
        shown = shown_bands(count, bands, _own_colours(page, count))
        return _samples(page, _first_picture(series, axes, band_axis), shown, bands), extra_pages


def _axes(series: Any, bands: Sequence[int]) -> str:
    """tifffile's letters for the axes. An array that was saved with no word on them comes as a stack of grey pages."""
    if series.axes == "QYX" and series.shape[2] <= _MOST_BANDS < min(series.shape[:2]):
        return "YXS"
    if series.axes in ("QYX", "IYX") and bands:
        return "CYX"
    return series.axes


def _is_ordinary(page: Any, count: int, bands: Sequence[int]) -> bool:
    if page.photometric not in (*_GREYS, PHOTOMETRIC.RGB):  # palettes, inks and the like
        return True
    colours = 1 if page.photometric in _GREYS else 3
    with_alpha = count == colours + 1 and _has_alpha(page) and not bands
    return (
        page.dtype in (np.uint8, bool)
        and page.compression in TiffImagePlugin.COMPRESSION_INFO
        and count == page.samplesperpixel
        and (count == colours or with_alpha)
    )


def _has_alpha(page: Any) -> bool:
    """Only a lone extra band counts: writers mark the first of many as alpha by default."""
    return len(page.extrasamples) == 1 and page.extrasamples[0] in _ALPHAS


def _own_colours(page: Any, count: int) -> Sequence[int]:
    gdal = re.findall(r'sample="(\d+)" role="(?:colorinterp|description)">(\w+)<', page.tags.valueof(42112, ""))
    named = {name.lower(): int(place) for place, name in gdal}
    if named.keys() >= {"red", "green", "blue"}:
        return [named["red"], named["green"], named["blue"]]
    if page.photometric == PHOTOMETRIC.RGB:
        return range(3)
    return [0] if count == 2 and _has_alpha(page) else ()


def _first_picture(series: Any, axes: str, band_axis: str) -> Shaped[np.ndarray, "height width bands"]:
    """Reads only the pages that hold it, since a stack can be far larger than memory."""
    kept = [axis for axis in axes if axis in ("Y", "X", band_axis)]
    first = tuple(slice(None) if axis in kept else 0 for axis in axes)
    outer = len(axes) - series.keyframe.ndim
    pages = np.arange(math.prod(series.shape[:outer])).reshape(series.shape[:outer])[first[:outer]]
    values = series.asarray(key=np.ravel(pages).tolist()) if outer else series.asarray()
    values = values.reshape(*np.shape(pages), *series.shape[outer:])[(..., *first[outer:])]
    return np.moveaxis(values, kept.index(band_axis), -1) if band_axis in kept else values[..., None]


def _samples(
    page: Any, picture: Shaped[np.ndarray, "height width bands"], shown: list[int], bands: Sequence[int]
) -> Samples:
    if picture.dtype.kind == "c":
        raise ValueError("its samples are complex numbers")
    values, floating = picture[..., shown], picture.dtype.kind == "f"
    no_data = page.tags.valueof("GDAL_NODATA")
    missing = None if no_data is None else values == float(no_data)
    chosen = [band + 1 for band in shown] == list(bands)
    alpha = picture[..., -1] if _has_alpha(page) and not chosen else None
    if alpha is not None and page.extrasamples[0] == EXTRASAMPLE.ASSOCALPHA:
        cover = np.where(alpha > 0, alpha / opaque(alpha.dtype), 1)[..., None]
        values = (values / cover).clip(max=None if floating else opaque(values.dtype)).astype(values.dtype)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        values = 2**page.bitspersample - 1 - values if values.dtype.kind == "u" else 1 - values if floating else ~values
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
    return Samples(values, floating, missing, alpha, {"exif": exif.tobytes(), "icc_profile": page.iccprofile})
