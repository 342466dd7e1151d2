"""From deep samples to 8 bits: which values are data, and which read as black and as white."""

import numpy as np
from jaxtyping import Bool, UInt8
from PIL import Image

from cdfsl_jax.data.framing import Reading
from cdfsl_jax.data.samples import Samples, opaque

Range = tuple[float, ...]  # black and white, or empty
ALONE, OUTSIDE = "alone", "outside"  # the ways in which a reading can be in doubt

_UNIT, _BYTE, _WORD = (0.0, 1.0), (0.0, 255.0), (0.0, 65535.0)
_OUTLYING_SHARE, _OUTLYING_PIXELS = 0.001, 4  # at each end
_MOST_MEASURED = 2**20
_OVERSHOOT = 0.1  # resampling leaves floats a little outside their scale


def to_image(picture: Samples, reading: Reading) -> tuple[Image.Image, str | None]:
    """The picture in 8 bits, and any doubt about its brightness."""
    levels, doubt = exact_levels(picture), None
    if levels is None:
        ends, doubt = _range_for(picture, reading)
        levels = _scaled(picture, ends)
    image = Image.fromarray(levels[..., 0] if levels.shape[-1] == 1 else levels)
    if picture.alpha is not None:
        cover = np.nan_to_num(picture.alpha / opaque(picture.alpha.dtype)).clip(0, 1)
        image.putalpha(Image.fromarray(np.rint(255 * cover).astype(np.uint8)))
    image.info.update(picture.info)
    return image, doubt


def exact_levels(picture: Samples) -> UInt8[np.ndarray, "height width bands"] | None:
    """The levels of an 8-bit picture, also where they were multiplied by 257 or divided by 255. None if it is deep."""
    values = picture.values
    if values.dtype == np.uint8:
        return values
    if values.dtype == bool:
        return values.astype(np.uint8) * 255
    if values.dtype == np.int8:
        return values.view(np.uint8) ^ 128
    white = 1 if picture.floating else 65535
    if not 0 <= values.min() < values.max() <= white:
        return None
    tolerance = max(2 * float(np.finfo(values.dtype).eps), 1e-6) if picture.floating else 1e-6
    for part in (values[len(values) // 2], values):  # one row rules most deep pictures out
        levels = part.astype(np.float32) * np.float32(255 / white)
        if not np.allclose(levels, np.rint(levels), rtol=tolerance, atol=0):
            return None
    return np.rint(levels).astype(np.uint8)


def extent(picture: Samples) -> Range:
    """The lowest and highest of the data, without no-data and the few most extreme pixels."""
    known = _known(picture)
    if picture.alpha is not None:
        known &= picture.alpha[..., None] > 0
    values = picture.values[known]
    if not values.size:
        return ()
    if values.dtype.kind in "iu":  # the type's maximum, far above all else, is a fill value or a dead column
        rest = values[values < opaque(values.dtype)]
        if rest.size and rest.min() < rest.max() < opaque(values.dtype) // 4:
            values = rest
    values = np.sort(values[:: values.size // _MOST_MEASURED + 1])
    outlying = max(int(_OUTLYING_SHARE * values.size), _OUTLYING_PIXELS * picture.values.shape[-1])
    outlying = min(outlying, values.size // 16)
    if values[outlying] == values[-1 - outlying]:  # a few marks on a plain ground are the picture
        outlying = 0
    return float(values[outlying]), float(values[-1 - outlying])


def usual_range(low: float, high: float, floating: bool, in_memory: bool) -> Range:
    """The conventional scale that data of this extent is evidently on, if there is one."""
    for ends in (_UNIT, _BYTE) if floating else (_BYTE, _WORD):
        white, slack = ends[1], _OVERSHOOT * ends[1] * floating
        by_convention = in_memory and ends != _WORD and (high >= white / 32 or not floating)
        if -slack <= low and high <= white + slack and (by_convention or high - low >= white / 2):
            return ends
    return ()


def stretched_range(low: float, high: float) -> Range:
    """Black stays at zero, which keeps the ratios of brightness, unless that would waste most of the levels."""
    if 0 <= low <= high / 2 or low == high > 0:
        low = 0.0
    return low, high if high > low else low + 1


def _range_for(picture: Samples, reading: Reading) -> tuple[Range, str | None]:
    fitted = reading.float_range if picture.floating else reading.integer_range
    own = extent(picture)
    if not own:
        return _UNIT, None
    low, high = own
    usual = usual_range(low, high, picture.floating, picture.in_memory)
    if usual and picture.in_memory and fitted in ((), _UNIT, _BYTE):
        return usual, None
    if fitted:
        black, white = fitted
        level = (white - black) / 255
        lost = low < high and (high < black + level or (low + high) / 2 > 2 * white - black or low > white)
        return fitted, OUTSIDE if lost else None
    if picture.window:
        return picture.window, ALONE
    return (usual, None) if usual else (stretched_range(low, high), ALONE)


def _known(picture: Samples) -> Bool[np.ndarray, "height width bands"]:
    """Besides what the file marks, the fill values that are often left unmarked are no data."""
    values = picture.values
    known = np.ones(values.shape, bool) if picture.missing is None else ~picture.missing
    if values.dtype.kind == "f":
        known &= np.abs(values) < np.float32(1e30)  # false for NaN too
    if values.dtype.kind in "if" and values.itemsize > 1:
        known &= (values != -9999) & (values != -32768) & (values != np.int64(-(2**31)))
    return known


def _scaled(picture: Samples, ends: Range) -> UInt8[np.ndarray, "height width bands"]:
    """No-data reads as black."""
    black, white = ends
    values = picture.values.astype(np.result_type(picture.values.dtype, np.float32))
    values[~_known(picture)] = black
    values.clip(black, white, out=values)
    values -= black
    values *= 255 / (white - black)
    return np.rint(values, out=values).astype(np.uint8)
