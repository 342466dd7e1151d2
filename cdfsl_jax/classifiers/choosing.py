"""From what a user types, such as `adapted-ridge:alpha=3` or `mine.py:k=2`, to a classifier."""

import dataclasses
import re
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdfsl_jax import typed
from cdfsl_jax.classifiers.base import ADAPTED, Classifier
from cdfsl_jax.errors import build, require, require_known

Choice = str | Classifier


def names() -> list[str]:
    return [*Classifier.kinds, *(ADAPTED + name for name, kind in Classifier.kinds.items() if kind.adaptable)]


def named(name: str, settings: Mapping[str, Any] | None = None) -> Classifier:
    """Runs no file, so it is safe for a name that was stored."""
    require_known("classifier", name, names(), "For one of your own, name its file: --classifier FILE.py.")
    kind = Classifier.kinds[name.removeprefix(ADAPTED)]
    values = {field.name: field.default for field in dataclasses.fields(kind) if field.name != "adapted"}
    for field, value in (settings or {}).items():
        require_known(f"setting of {name}", field, values)
        values[field] = typed.like(values[field], value, f"{name}'s {field}", signed=True)
    return build(kind, values | {"adapted": name.startswith(ADAPTED)}, name)


def name_in(text: str) -> str:
    """`text` is a classifier's name, or a Python file that defines one, which is run."""
    if not text.endswith(".py"):
        return text
    file = text if Path(text).is_file() else text.removeprefix(ADAPTED)
    require(Path(file).is_file(), f"The classifier's file {file} does not exist.")
    defined = runpy.run_path(file, run_name="cdfsl_classifier").values()
    own = [name for name, kind in Classifier.kinds.items() if kind.__module__ == "cdfsl_classifier"]
    own = [name for name in own if any(Classifier.kinds[name] is value for value in defined)]
    require(len(own) == 1, f"{file} must define one subclass of Classifier with a name, and defines {len(own)}.")
    return ADAPTED * (file != text) + own[0]


def choose(choice: Choice, run_settings: Mapping[str, Mapping[str, Any]] | None = None) -> Classifier:
    """A setting that is not typed is as `run_settings` has it under the classifier's name, or else at its default."""
    if isinstance(choice, Classifier):
        return choice
    require(isinstance(choice, str), f"A classifier is a name or an instance of Classifier, not {choice!r}.")
    head, *pairs = re.split(r"[:,]\s*(?=\w+=)", choice)
    name, typed_in = name_in(head), dict(pair.split("=", 1) for pair in pairs)
    return named(name, {**(run_settings or {}).get(name, {}), **typed_in})
