"""The names of the random streams. A stream is drawn from the seed, the step and its name alone.

So adding an objective leaves the others' randomness as it was. A stored run resumes exactly only while these names, and
the `stream` of each sampler and view, keep their spelling.
"""

import zlib
from collections.abc import Iterable

import jax
from jax import Array

from cdfsl_jax.objectives.base import View

HEADS = "('heads',)"


def of_objective(name: str) -> str:
    return f"('{name}',)"


def of_augmentation(view: View) -> str:
    return f"({view.sampler.stream}, '{view.augmentation}', {view.copy})"


def of_turns(view: View) -> str:
    return f"({view.sampler.stream}, '{view.augmentation}', {view.copy}, 'turns')"


def of_dropout(views: Iterable[View]) -> str:
    return f"('dropout', {', '.join(view.stream for view in views)})"


def number(name: str) -> int:
    return zlib.crc32(name.encode())


def key(parent: Array, name: str) -> Array:
    return jax.random.fold_in(parent, number(name))
