"""Finding the images that a table of labels names."""

import collections
import functools
import os
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

from cdfsl_jax import console
from cdfsl_jax.data import decoding, label_tables, labels
from cdfsl_jax.data.label_tables import Entry, LabelTable
from cdfsl_jax.data.listing import Listing, counted
from cdfsl_jax.errors import abridged, require
from cdfsl_jax.files import PathLike

_TRIAL_ROWS = 200  # that decide which folder the paths start from


def labelled(file: PathLike, folders: Sequence[Path] = ()) -> Listing:
    """The rows that have labels, each file once, in the order that class folders would give."""
    table = label_tables.parse(file)
    rows = table.entries()
    entries = [entry for entry in rows if entry.label]
    require(entries, f"{file} has no labels yet." if rows else f"{file} lists no images.")
    names = labels.merged([str(entry.label) for entry in entries], table.file)
    first: dict[str, tuple[str, str, int]] = {}
    conflicts = []
    for entry, label, path in zip(entries, names, located(table, entries, folders), strict=True):
        earlier, _, line = first.setdefault(_identity(path), (label, path, entry.line))
        if earlier != label:
            conflicts.append(f"lines {line} and {entry.line}: {entry.path} is {earlier!r} and {label!r}")
    require(not conflicts, f"{file} gives an image two labels:{abridged(conflicts)}")
    if len(entries) < len(rows):
        console.say(f"Passed over in {file}: {counted(len(rows) - len(entries), 'row')} with no label.")
    ordered = sorted(first.values())
    return Listing(table.file, [path for _, path, _ in ordered], [label for label, _, _ in ordered])


def unlabelled(file: PathLike) -> Listing:
    """Every file of the table, once."""
    table = label_tables.parse(file)
    paths = {_identity(path): path for path in located(table, table.entries())}
    require(paths, f"{file} lists no images.")
    return Listing(table.file, list(paths.values()), None)


def located(table: LabelTable, entries: Sequence[Entry], folders: Sequence[Path] = ()) -> list[str]:
    """The file of each entry. All relative paths start from one of `folders`: the first that holds most of them."""
    home = Path(table.file).parent
    folders = folders or (home, Path(), home / Path(table.file).stem, home / "images")
    index = functools.cache(_by_loose_name)
    trial = entries[:: len(entries) // _TRIAL_ROWS + 1]
    start = max(folders, key=lambda folder: sum(bool(_meant(folder, entry.path, index)) for entry in trial))
    found = [_meant(start, entry.path, index) for entry in entries]
    faults = [
        f"line {entry.line}: {entry.path} " + (f"could be {' or '.join(paths)}" if paths else "does not exist")
        for entry, paths in zip(entries, found, strict=True)
        if len(paths) != 1
    ]
    require(
        not faults,
        f"{table.file} names {counted(len(faults), 'file')} that cannot be found from {start.absolute()}:"
        f"{abridged(faults)}",
    )
    return [path for (path,) in found]


def _meant(start: Path, written: str, index: Callable[[Path], dict[str, list[str]]]) -> list[str]:
    path = start / written.replace("\\", "/")
    for exact in (start / written, path):
        if os.path.isfile(exact):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            return [str(exact)]
    return index(path.parent).get(_loose(path.name), [])


def _by_loose_name(folder: Path) -> dict[str, list[str]]:
    """A folder's images under their names with and without the suffix."""
    found = collections.defaultdict(list)
    for path in sorted(folder.iterdir()) if os.path.isdir(folder) else ():  # noqa: PTH112
        if path.suffix.lower() in decoding.SUFFIXES:
            for name in (path.name, path.stem):
                found[_loose(name)].append(str(path))
    return found


def _loose(name: str) -> str:
    """As Windows and macOS compare names."""
    return unicodedata.normalize("NFC", name).casefold().strip()


def _identity(path: str) -> str:
    return os.path.abspath(path)  # noqa: PTH100 (links stay apart, as they do in folders)
