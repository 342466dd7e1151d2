"""A picture as its file or array holds it, before its numbers have become 8-bit colours."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Shaped

from cdfsl_jax.errors import UserError

MAX_PIXELS = 250_000_000


class UnclearBands(UserError):
    """Which bands to show is the user's to say. It ends the work, since the set's other images will be the same."""


@dataclasses.dataclass(frozen=True)
class Samples:
    values: Shaped[np.ndarray, "height width bands"]  # one band or three; higher is brighter
    floating: bool  # as stored, whatever rescaling has made of the values
    missing: Bool[np.ndarray, "height width bands"] | None = None  # what the file marks as no data
    alpha: Shaped[np.ndarray, "height width"] | None = None
    info: dict = dataclasses.field(default_factory=dict)  # EXIF and colour profile, under Pillow's names
    window: tuple[float, ...] = ()  # the range that the file suggests for viewing
    in_memory: bool = False


def require_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ValueError(too_large())


def too_large() -> str:
    return f"larger than the limit of {MAX_PIXELS:,} pixels"


def shown_bands(count: int, asked: Sequence[int], own: Sequence[int] = ()) -> list[int]:
    """The places of the bands to show: those asked for, or else the file's `own` colours.

    Grey and RGB pictures keep their colours whatever is asked, so they can share a set with pictures of many bands.
    """
    if count == 1 or len(own) == count:
        return list(own) or [0]
    if asked and max(asked) <= count:
        return [band - 1 for band in asked]
    if own or count == 3:
        return list(own or range(3))
    if asked:
        raise UnclearBands(f"it has {count} bands, and --bands asks for band {max(asked)}.")
    example = "4,3,2" if count > 4 else "1,2,3" if count == 4 else "1,2,1"
    raise UnclearBands(
        f"it has {count} bands and does not say which are red, green and blue. "
        f"Name them, from 1 up, as in --bands {example}, or name one for grey."
    )


def opaque(dtype: np.dtype) -> int:
    return int(np.iinfo(dtype).max) if dtype.kind in "iu" else 1


def from_array(array: Shaped[np.ndarray, "height width *bands"], bands: Sequence[int]) -> Samples:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"an image array holds real numbers, not {array.dtype}")
    if array.ndim not in (2, 3) or not array.size or _has_bands_first(array.shape):
        raise ValueError(f"an image array has shape (height, width) or (height, width, bands), not {array.shape}")
    values = np.atleast_3d(np.ma.getdata(array))
    count = values.shape[-1]
    # A last band that is opaque throughout says nothing, whether it is transparency or not.
    padded = count in (2, 4) and (values[..., -1] == values[0, 0, -1]).all() and values[0, 0, -1] in (1, 255, 65535)
    shown = shown_bands(count, bands, range(3) if count == 3 else range(count - 1) if padded else ())
    missing = np.atleast_3d(np.ma.getmaskarray(array))[..., shown] if np.ma.is_masked(array) else None
    return Samples(values[..., shown], values.dtype.kind == "f", missing, in_memory=True)


def _has_bands_first(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] > 4 and shape[0] < min(*shape[1:], 17)
