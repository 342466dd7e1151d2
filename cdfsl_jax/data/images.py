"""The one image reader, for training, evaluation and prediction."""

import collections

import numpy as np
from jaxtyping import UInt8
from PIL import ImageOps

from cdfsl_jax.data import colour, decoding, depth
from cdfsl_jax.data.decoding import BrokenImage, ImageLike
from cdfsl_jax.data.framing import Framing, Reading, frame
from cdfsl_jax.data.samples import Samples

__all__ = ["PAGES", "BrokenImage", "Framing", "ImageLike", "Reading", "read_image"]

PAGES = "pages"


def read_image(
    source: ImageLike, framing: Framing, tally: collections.Counter[str] | None = None
) -> UInt8[np.ndarray, "size size 3"]:
    """The picture as a viewer shows it: upright, opaque, in 8-bit sRGB.

    `tally` counts what the user should hear of: pages passed over, and the doubts that `depth` names.
    """
    with decoding.opened(source, framing.reading.bands) as (picture, extra_pages):
        image, doubt = depth.to_image(picture, framing.reading) if isinstance(picture, Samples) else (picture, None)
        image.draft(None, (3 * framing.short_side,) * 2)  # a large JPEG decodes much faster at 1/2 to 1/8 scale
        ImageOps.exif_transpose(image, in_place=True)
        transform = colour.to_srgb(image) if framing.reading.colour_profiles else None
        image = frame(image if transform and image.mode == "CMYK" else colour.flattened(image), framing)
        if transform:  # last, when there are few pixels left
            image = transform.apply(image.convert(transform.input_mode))
    if tally is not None:
        tally.update({PAGES: extra_pages} | ({doubt: 1} if doubt else {}))
    return np.asarray(image)
