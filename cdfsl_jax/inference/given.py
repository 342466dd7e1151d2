"""Images and labels as Python callers hold them."""

import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from cdfsl_jax.data import folders, sources
from cdfsl_jax.data.images import ImageLike
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import require
from cdfsl_jax.files import PathLike

# A file or folder, or several files, folders, PIL images or arrays.
Images = PathLike | Iterable[ImageLike] | Listing

_NARROWEST_GREY = 16  # a shorter last axis holds the bands of one image, not the columns of several grey ones


def listing(images: Images) -> Listing:
    if isinstance(images, Listing):
        return images
    names: list[str] = []
    passed_over: list[str] = []
    in_memory = {}
    for place, image in enumerate(_several(images)):
        if isinstance(image, str | os.PathLike):
            require(os.fspath(image), "An image's path is empty.")
            found = folders.unlabelled(image) if Path(image).is_dir() else Listing("", [os.fspath(image)], None)
            names += found.names
            passed_over += found.passed_over
        else:
            names.append(f"<image {place}>")
            in_memory[names[-1]] = image
    return Listing("the images", names, None, lambda name: in_memory.get(name, name), passed_over=passed_over)


def labelled(location: PathLike, role: str) -> Listing:
    require(os.fspath(location), f"The {role} folder's name is empty.")
    return sources.at(location)


def _several(images: Any) -> Iterable[Any]:
    if isinstance(images, str | os.PathLike | bytes) or not isinstance(images, Iterable):
        return [images]
    if not hasattr(images, "shape"):
        return images
    array = np.asarray(images)  # a table would iterate over the names of its columns
    if array.dtype.kind in "OUS":
        require(array.size == len(array), f"Give one column of images, not a table of shape {array.shape}.")
        return array.ravel()
    require(
        array.ndim == 4 or (array.ndim == 3 and array.shape[-1] >= _NARROWEST_GREY),
        f"An array of shape {array.shape} looks like one image, not several. Put a single image in a list.",
    )
    return array


def labels(given: ArrayLike, count: int, of_what: str) -> np.ndarray:
    """One label for each of `count` things, none of them missing."""
    as_given = np.asarray(given, None if hasattr(given, "dtype") else object)  # NumPy would turn NaN into "nan"
    require(
        as_given.size == count and count in as_given.shape,
        f"There are {count:,} {of_what}, but the labels have shape {as_given.shape}.",
    )
    values = as_given.ravel().tolist()
    missing = [place for place, label in enumerate(values) if _is_missing(label)]
    require(not missing, f"{len(missing):,} labels are NaN, infinite or empty, the first at place {missing[:1]}.")
    return np.array(values)


def _is_missing(label: Any) -> bool:
    if isinstance(label, str | bytes):
        return not label.strip()
    return not isinstance(label, int | float | np.number | np.bool_) or not math.isfinite(label)
