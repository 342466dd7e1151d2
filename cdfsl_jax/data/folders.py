"""Finding images in folders."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from cdfsl_jax.data.images import SUFFIXES
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import abridged, require
from cdfsl_jax.files import PathLike

_SYSTEM_FOLDERS = frozenset(
    {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
)


def labelled(folder: PathLike) -> Listing:
    """The images of `folder/class/...`."""
    classes, loose = _entries(_existing(folder))
    layout = f"Labelled images go in one folder a class: {Path(folder) / 'CLASS' / 'IMAGE'}."
    require(classes or loose, f"{folder} holds no images. {layout}")
    require(not loose, f"{folder} has {len(loose):,} images outside any class folder. {layout}{abridged(loose)}")
    names, labels = [], []
    for path in classes:
        found = list(_walk(path, {Path(folder).resolve()}))
        require(found, f"Class {Path(path).name!r} has 0 images: {path} is empty.")
        names += found
        labels += [Path(path).name] * len(found)
    return Listing(os.fspath(folder), names, labels)


def unlabelled(folder: PathLike) -> Listing:
    """The images at any depth of `folder`."""
    names = list(_walk(_existing(folder), set()))
    require(names, f"{folder} holds no images.")
    return Listing(os.fspath(folder), names, None)


def labelled_if_possible(folder: PathLike) -> Listing:
    """The images at any depth, with labels where every one of them lies in a class folder."""
    listing = unlabelled(folder)
    parts = [Path(name).relative_to(folder).parts for name in listing.names]
    labels = [part[0] for part in parts] if all(len(part) > 1 for part in parts) else None
    return Listing(listing.origin, listing.names, labels)


def files_at(path: PathLike) -> Sequence[str]:
    """The images of a folder, or the file itself."""
    return unlabelled(path).names if Path(path).is_dir() else [os.fspath(path)]


def _existing(folder: PathLike) -> str:
    require(Path(folder).exists(), f"The folder {folder} does not exist.")
    require(Path(folder).is_dir(), f"{folder} is a file, not a folder.")
    return os.fspath(folder)


def _entries(folder: str) -> tuple[list[str], list[str]]:
    """The sub-folders and the image files of one folder, sorted, without system clutter."""
    with os.scandir(folder) as scan:
        entries = sorted((e for e in scan if e.name[0] != "." and e.name not in _SYSTEM_FOLDERS), key=lambda e: e.name)
    images = [e.path for e in entries if not e.is_dir() and e.name[e.name.rfind(".") :].lower() in SUFFIXES]
    return [entry.path for entry in entries if entry.is_dir()], images


def _walk(folder: str, visited: set[Path]) -> Iterator[str]:
    """Follows links, but enters each real folder once."""
    real = Path(folder).resolve()
    if real not in visited:
        visited.add(real)
        folders, images = _entries(folder)
        yield from images
        for path in folders:
            yield from _walk(path, visited)
