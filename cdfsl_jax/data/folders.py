"""Finding images in folders."""

import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path

from cdfsl_jax import console
from cdfsl_jax.data import decoding, labels, layouts
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import UserError, abridged, require
from cdfsl_jax.files import PathLike

_CLUTTER = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
    | {"Thumbs.db", "thumbs.db", "ehthumbs.db", "desktop.ini", "Desktop.ini", "Icon\r", "DICOMDIR"}
)


@dataclasses.dataclass
class _Found:
    images: list[str] = dataclasses.field(default_factory=list)
    places: list[layouts.Place] = dataclasses.field(default_factory=list)  # of each image
    others: list[str] = dataclasses.field(default_factory=list)

    def walk(self, folder: str, place: layouts.Place, visited: set[Path]) -> None:
        """Follows links, but enters each real folder once."""
        real = Path(folder).resolve()
        if real not in visited:
            visited.add(real)
            for path in self.add_files(folder, place):
                self.walk(path, (*place, Path(path).name), visited)

    def add_files(self, folder: str, place: layouts.Place) -> list[str]:
        """Takes one folder's files in order, without system clutter, and returns its sub-folders."""
        with os.scandir(folder) as scan:
            entries = sorted((e for e in scan if e.name[0] != "." and e.name not in _CLUTTER), key=lambda e: e.name)
        for entry in entries:
            if not entry.is_dir():
                (self.images if _is_image(entry) else self.others).append(entry.path)
        self.places += [place] * (len(self.images) - len(self.places))
        return [entry.path for entry in entries if entry.is_dir()]

    def classes(self, folder: str, levels: Sequence[int]) -> list[str]:
        names = layouts.class_names(folder, set(self.places), levels)
        return labels.merged([names[place] for place in self.places], folder)


def labelled(folder: PathLike) -> Listing:
    """The images of `folder/class/...`. `layouts` decides about deeper folders."""
    folder, levels = _existing(folder)
    found = _Found()
    classes, loose = found.add_files(folder, ()), found.images
    layout = f"Labelled images go in one folder a class: {Path(folder) / 'CLASS' / 'IMAGE'}."
    require(classes or loose, f"{folder} holds no images. {layout}")
    require(not loose, f"{folder} has {len(loose):,} images outside any class folder. {layout}{abridged(loose)}")
    for path in classes:
        before, name = len(found.images), Path(path).name
        found.walk(path, (name,), {Path(folder).resolve()})
        require(len(found.images) > before, f"Class {name!r} has 0 images: there are none in {path}.")
    return Listing(folder, found.images, found.classes(folder, levels), passed_over=found.others)


def unlabelled(folder: PathLike) -> Listing:
    """The images at any depth of `folder`."""
    folder, _ = _existing(folder)
    found = _everything(folder)
    return Listing(folder, found.images, None, passed_over=found.others)


def labelled_if_possible(folder: PathLike) -> Listing:
    """The images at any depth, with labels where the layout shows the class of every one."""
    folder, levels = _existing(folder)
    found, classes = _everything(folder), None
    if levels:
        classes = found.classes(folder, levels)
    elif all(found.places):
        try:
            classes = found.classes(folder, ())
            layouts.require_class_like(folder, set(classes))
        except UserError as error:
            classes = None
            console.say(f"Reading the images without labels. {error}")
    return Listing(folder, found.images, classes, passed_over=found.others)


def _existing(location: PathLike) -> tuple[str, tuple[int, ...]]:
    require(os.fspath(location), "The folder's name is empty.")
    folder, levels = layouts.split_levels(os.fspath(location))
    require(Path(folder).exists(), f"The folder {folder} does not exist.")
    require(Path(folder).is_dir(), f"{folder} is a file, not a folder.")
    return folder, levels


def _everything(folder: str) -> _Found:
    found = _Found()
    found.walk(folder, (), set())
    others = f" Its files are of other kinds:{abridged(found.others)}" if found.others else ""
    require(found.images, f"{folder} holds no images.{others}")
    return found


def _is_image(entry: os.DirEntry[str]) -> bool:
    """By suffix, except that scanners name DICOM files like IM0001 or 1.2.840.17."""
    suffix = entry.name[entry.name.rfind(".") :].lower() if "." in entry.name else ""
    if re.fullmatch(r"\.?\d*", suffix):
        return entry.is_file() and decoding.is_dicom(entry.path)
    return suffix in decoding.SUFFIXES
