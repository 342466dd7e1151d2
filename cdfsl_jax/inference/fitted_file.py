"""A fitted classifier in one safetensors file: an encoder's file with one more section. Reading it runs no code."""

import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from cdfsl_jax import files, outputs, tensor_file
from cdfsl_jax.classifiers import Classifier, choosing
from cdfsl_jax.errors import UserError, build, require, tupled
from cdfsl_jax.inference import encoder as encoders
from cdfsl_jax.inference.encoder import Encoder
from cdfsl_jax.inference.familiarity import Familiarity
from cdfsl_jax.inference.fitted import FittedClassifier
from cdfsl_jax.inference.runs import Run
from cdfsl_jax.inference.validation import Validation

Fitted = files.PathLike | FittedClassifier

_FORMAT = 1
_KEPT_SETTINGS = ("version", "seed", "classifiers")  # the rest of a run's config names files and folders


def save(fitted: FittedClassifier, path: files.PathLike) -> None:
    classifier, state = fitted.classifier, tensor_file.flatten(fitted.state)
    require(
        len({jax.tree.structure(tree) for tree in (tensor_file.unflatten(state), dict(fitted.state))}) == 1,
        f"{classifier.name} cannot be stored: its state must be arrays in dictionaries, under names without a slash.",
    )
    require(
        tupled(json.loads(json.dumps(classifier.settings, default=repr))) == classifier.settings,
        f"{classifier.name} cannot be stored: its settings must be numbers, text, or tuples of them.",
    )
    narrow = [name for name, array in state.items() if array.dtype == jnp.bfloat16]  # NumPy's reader lacks the type
    about = {
        "format": _FORMAT,
        "classifier": classifier.name,
        "own": _is_a_users(type(classifier)),
        "adapted": classifier.adapted,
        "settings": classifier.settings,
        "classes": list(fitted.class_sizes.items()),
        "scale": fitted.scale,
        "validation": fitted.validation and fitted.validation._asdict(),
        "bfloat16": narrow,
    }
    arrays = {
        "state": state | {name: state[name].astype(np.float32) for name in narrow},
        "familiarity": fitted.familiarity._asdict() if fitted.familiarity else {},
        "signatures": fitted.signatures,
    }
    settings = {key: value for key, value in fitted.encoder.settings.items() if key in _KEPT_SETTINGS}
    tree, header = dataclasses.replace(fitted.encoder, settings=settings).as_tree_and_header()
    tensor_file.save(path, tree | {"fitted": arrays}, {"fitted": about} | header)


def is_fitted(run: Run) -> bool:
    if isinstance(run, Encoder | FittedClassifier):
        return isinstance(run, FittedClassifier)
    path = epath.Path(run)
    return path.exists() and not path.is_dir() and outputs.looks_like(path, outputs.FITTED, ".safetensors")


def load(fitted: Run, choice: choosing.Choice | None = None) -> FittedClassifier:
    """`choice` must be the classifier that was fitted. One of the user's own needs it."""
    if isinstance(fitted, FittedClassifier):
        require(choice is None or choice == fitted.classifier, "A fitted classifier takes no other. Fit again.")
        return fitted
    advice = "Give a file from `cdfsl fit`, or to predict without one, give examples with --support DIR."
    if isinstance(fitted, Encoder):
        raise UserError(f"An encoder is not a fitted classifier. {advice}")
    origin, path = os.fspath(fitted), epath.Path(fitted)
    require(path.exists() and not path.is_dir(), f"There is no fitted classifier at {origin}. {advice}")
    tree, header = encoders.read(path)
    require("fitted" in header, f"{origin} is not a fitted classifier. {advice}")
    about, arrays = header["fitted"], tree["fitted"]
    files.require_format(origin, about["format"], _FORMAT)
    state = tensor_file.flatten(arrays.get("state", {}))
    state |= {name: state[name].astype(jnp.bfloat16) for name in about["bfloat16"]}
    return FittedClassifier(
        Encoder.from_tree_and_header(tree, header, origin),
        _classifier(about, choice, origin),
        dict(about["classes"]),
        tensor_file.unflatten(state),
        about["scale"],
        Familiarity(**arrays["familiarity"]) if "familiarity" in arrays else None,
        about["validation"] and Validation(**tupled(about["validation"])),
        arrays["signatures"],
    )


def _classifier(about: Mapping[str, Any], choice: choosing.Choice | None, origin: str) -> Classifier:
    name, settings = about["classifier"], tupled(about["settings"])
    chosen = None if choice is None else choosing.choose(choice)
    kind = type(chosen) if chosen else Classifier.kinds.get(name)
    advice = "It is one of your own, so name its file again: --classifier FILE.py."
    if not (kind and kind.name == name and _is_a_users(kind) == about["own"]):
        built_in = "To use another, fit again." if chosen else "This release lacks it. Upgrade cdfsl-jax."
        raise UserError(f"{origin} was fitted with the classifier {name!r}. {advice if about['own'] else built_in}")
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    require(set(settings) <= set(defaults), f"{origin} was fitted with another version of {name}. Fit again.")
    classifier = build(kind, settings | {"adapted": about["adapted"]}, origin)
    typed_in = {key: value for key, value in vars(chosen or classifier).items() if value != defaults[key]}
    require(
        all(getattr(classifier, key) == value for key, value in typed_in.items()),
        f"{origin} was fitted with {classifier.label}. To use other settings, fit again.",
    )
    return classifier


def _is_a_users(kind: type[Classifier]) -> bool:
    return not kind.__module__.startswith("cdfsl_jax.")
