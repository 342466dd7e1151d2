"""How a file becomes an encoder's input, as plain data that can be stored beside the weights."""

import dataclasses
import math

from PIL import Image

from cdfsl_jax.errors import require, require_known

FITS = CENTRE, WHOLE = "centre", "whole"
INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos")


@dataclasses.dataclass(frozen=True)
class Reading:
    """How samples become colours. `Reading(**values)` restores `dataclasses.asdict`, also from JSON."""

    bands: tuple[int, ...] = ()  # numbered from 1: red, green and blue, or one for grey
    # The samples that read as black and as white in deep images, from `ranges.fit_range`. Empty if none was fitted.
    integer_range: tuple[float, ...] = ()
    float_range: tuple[float, ...] = ()
    colour_profiles: bool = True
    range_given: bool = False  # by a user, so that no set of images may change it

    def __post_init__(self) -> None:
        for name in ("bands", "integer_range", "float_range"):
            object.__setattr__(self, name, tuple(getattr(self, name)))
        require(
            len(self.bands) in (0, 1, 3) and all(isinstance(band, int) and band >= 1 for band in self.bands),
            f"bands takes three numbers from 1 up, such as 4,3,2, or one for grey, not {list(self.bands)}.",
        )
        for ends in filter(None, (self.integer_range, self.float_range)):
            valid = len(ends) == 2 and -math.inf < ends[0] < ends[1] < math.inf
            require(valid, f"A range is a lower and a higher number, not {list(ends)}.")


@dataclasses.dataclass(frozen=True)
class Framing:
    """`centre` scales the short side to `short_side` and keeps the central square. `whole` squashes the picture."""

    size: int
    short_side: int
    fit: str = CENTRE
    interpolation: str = "bicubic"
    reading: Reading = Reading()

    def __post_init__(self) -> None:
        require_known("fit", self.fit, FITS)
        require_known("interpolation", self.interpolation, INTERPOLATIONS)


def frame(image: Image.Image, framing: Framing) -> Image.Image:
    box = None if framing.fit == WHOLE else _central_box(image.size, framing)
    return image.resize((framing.size,) * 2, Image.Resampling[framing.interpolation.upper()], box)


def _central_box(lengths: tuple[int, int], framing: Framing) -> tuple[float, float, float, float]:
    """Only the part that is kept gets resampled, so that a long strip costs no more than a square."""
    spans = []
    for length in lengths:
        scaled = framing.short_side * length // min(lengths)
        start = (scaled - framing.size) // 2
        spans.append((start * length / scaled, (start + framing.size) * length / scaled))
    (left, right), (top, bottom) = spans
    return left, top, right, bottom
