"""Fitting one range of brightness to the deep images of a set."""

import contextlib
import dataclasses
import zlib
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np

from cdfsl_jax.data import decoding, depth
from cdfsl_jax.data.decoding import BrokenImage
from cdfsl_jax.data.framing import Reading
from cdfsl_jax.data.listing import Listing, naming
from cdfsl_jax.data.samples import Samples

_MOST_OPENED, _MOST_MEASURED = 10_000, 300
_OUTLYING_IMAGES = 0.02  # at each end
_LEAST_SHOWN, _LEAST_USED = 0.7, 0.15  # of the images' own range, and of a stored one, for that to suit them


def fit_range(listing: Listing, reading: Reading = Reading()) -> Reading:  # noqa: B008 (it is frozen)
    """`reading` with ranges for the listing's deep integer and float images. Ranges that it already has are kept.

    Ordinary files cost a look at their header at most. Images whose bands are unclear are refused here.
    """
    extents: dict[bool, list[depth.Range]] = {False: [], True: []}
    in_memory = {False: True, True: True}
    for count, (picture, extent) in enumerate(_deep_pictures(listing, reading), 1):
        extents[picture.floating].append(extent)
        in_memory[picture.floating] &= picture.in_memory
        if count == _MOST_MEASURED:
            break
    integers, floats = (_spanning(extents[floating], floating, in_memory[floating]) for floating in (False, True))
    return dataclasses.replace(
        reading, integer_range=reading.integer_range or integers, float_range=reading.float_range or floats
    )


def refit(listing: Listing, reading: Reading) -> Reading:
    """`reading` with each range that does not suit the listing's images replaced by one that does."""
    if reading.range_given:
        return reading
    own = fit_range(listing, dataclasses.replace(reading, integer_range=(), float_range=()))
    integers, floats = (
        _suiting(reading.integer_range, own.integer_range),
        _suiting(reading.float_range, own.float_range),
    )
    return dataclasses.replace(reading, integer_range=integers, float_range=floats)


def _suiting(stored: depth.Range, own: depth.Range) -> depth.Range:
    if not (stored and own):
        return stored or own
    shared = min(stored[1], own[1]) - max(stored[0], own[0])
    suits = shared >= _LEAST_SHOWN * (own[1] - own[0]) and shared >= _LEAST_USED * (stored[1] - stored[0])
    return stored if suits else own


def _deep_pictures(listing: Listing, reading: Reading) -> Iterator[tuple[Samples, depth.Range]]:
    """In an order that mixes the classes, and does not depend on where the folder lies."""
    names = [name for name in listing.names if name[name.rfind(".") :].lower() not in decoding.SHALLOW_SUFFIXES]
    names.sort(key=lambda name: zlib.crc32(PurePath(name).name.encode(errors="replace")))
    for name in names[:_MOST_OPENED]:
        # Broken files are named when the set is read.
        with contextlib.suppress(BrokenImage), naming(name):
            with decoding.opened(listing.fetch(name), reading.bands) as (picture, _):
                if not isinstance(picture, Samples) or depth.exact_levels(picture) is not None:
                    continue
                extent = depth.extent(picture)
            if extent:
                yield picture, extent


def _spanning(extents: Sequence[depth.Range], floating: bool, in_memory: bool) -> depth.Range:
    if not extents:
        return ()
    lows, highs = np.transpose(extents)
    low = float(np.quantile(lows, _OUTLYING_IMAGES, method="lower"))
    high = float(np.quantile(highs, 1 - _OUTLYING_IMAGES, method="higher"))
    return depth.usual_range(low, high, floating, in_memory) or depth.stretched_range(low, high)
