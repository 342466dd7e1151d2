"""Which of the folders above an image names its class."""

import collections
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from cdfsl_jax.errors import UserError, abridged, require

Place = tuple[str, ...]  # the folders between the labelled folder and an image

_SPLIT = r"(train|training|val|valid|validation|dev|test|testing|eval|evaluation|background|support|query|holdout)"
_SPLIT_NAME = re.compile(rf"(images|seg|meta)?[\W_]*{_SPLIT}[\W_]*(set|data|images|split)?\d*", re.IGNORECASE)
_STORE_NAME = re.compile(r"(jpeg)?images?|imgs?|data|masks|labels|annotations|unlabell?ed", re.IGNORECASE)
_BATCH = (
    "batch|subject|subj|sub|patient|participant|person|case|session|ses|visit|day|week|plate|well|slide|site|run|scan"
    "|series|study|part|fold|video|clip|camera|cam|donor|animal|sample|specimen|experiment|exp|rep|replicate|lot"
)
_BATCH_NAME = re.compile(rf"({_BATCH})([\W_]*\d.*|[\W_]+[a-z])|(19|20)\d\d([\W_]?[01]\d.*)?", re.IGNORECASE)
_CHARACTER_NAME = re.compile(r"character\d+")  # Omniglot's


def split_levels(location: str) -> tuple[str, tuple[int, ...]]:
    """`DIR@2` says that the classes are the second level of folders, and `DIR@1+2` the first two together."""
    given = re.fullmatch(r"(.+)@([1-9](?:\+[1-9])*)", location)
    if not given or Path(location).exists():
        return location, ()
    return given[1], tuple(map(int, given[2].split("+")))


def class_names(folder: str, places: Collection[Place], levels: Sequence[int] = ()) -> dict[Place, str]:
    """The class at each place. Without `levels`, a layout that does not show them is refused."""
    levels = levels or _evident_levels(folder, places, 1)
    shallow = sorted(str(Path(folder, *place)) for place in places if len(place) < max(levels))
    require(not shallow, f"The classes of {folder} are at level {max(levels)}, below the images in:{abridged(shallow)}")
    return {place: "/".join(place[level - 1] for level in levels) for place in places}


def require_class_like(folder: str, classes: Collection[str]) -> None:
    """For folders that nobody has called labelled, where `day1` and `day2` are likelier batches than classes."""
    require(
        not all(map(_BATCH_NAME.fullmatch, classes)),
        f"The folders in {folder} are named like batches. If they are classes, write {folder}@1.",
    )


def _evident_levels(folder: str, places: Collection[Place], level: int) -> tuple[int, ...]:
    """`places` share their folders above `level`."""
    inside = collections.defaultdict(list)
    for place in sorted(places):
        inside[place[level - 1]].append(place[level:])
    nested = [name for name, below in inside.items() if () not in below]
    here = Path(folder, *min(places)[: level - 1])
    _refuse_splits(here, list(inside), nested, f"{folder}@{level}")
    if all(len(place) > level and _CHARACTER_NAME.fullmatch(place[level]) for place in places):
        return level, level + 1
    unclear = [name for name in nested if not _are_batches(inside[name])]
    if len(inside) == len(nested) == 1 and (unclear or _names_no_class(nested[0])):  # a wrapper, as archives have
        return _evident_levels(folder, places, level + 1)
    if not unclear or len(nested) < len(inside) / 2:
        return (level,)
    outer, inner = unclear[0], inside[unclear[0]][0][0]
    raise UserError(
        f"{here} has folders inside folders, such as {Path(outer, inner)}, and they do not show which are the classes. "
        f"Write {folder}@{level} for {outer!r}, {folder}@{level + 1} for {inner!r}, "
        f"or {folder}@{level}+{level + 1} for {f'{outer}/{inner}'!r}."
    )


def _refuse_splits(here: Path, names: list[str], nested: list[str], as_classes: str) -> None:
    splits = [name for name in names if _SPLIT_NAME.fullmatch(name)]
    otherwise = f"If they are classes, write {as_classes}."
    if len(splits) > 1 and (holders := [name for name in splits if name in nested]):
        first = next((name for name in holders if "train" in name.lower()), holders[0])
        raise UserError(
            f"{here} holds the splits {', '.join(splits)}, not classes. Give one of them, such as {here / first}. "
            f"{otherwise}"
        )
    require(
        not all(map(_names_no_class, names)) or len(names) == len(nested) == 1,
        f"The folders in {here} ({', '.join(names)}) are not named like classes. Put the images in one folder a class, "
        f"or give a CSV file of paths and labels. {otherwise}",
    )


def _names_no_class(name: str) -> bool:
    return bool(_SPLIT_NAME.fullmatch(name) or _STORE_NAME.fullmatch(name))


def _are_batches(places: list[Place]) -> bool:
    """Whether the first folders that divide these images, if any do, are named like batches of one class."""
    for names in map(set, zip(*places, strict=False)):
        if len(names) > 1:
            return all(_BATCH_NAME.fullmatch(name) or _SPLIT_NAME.fullmatch(name) for name in names)
    return True
