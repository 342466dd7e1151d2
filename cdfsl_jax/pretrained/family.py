"""What a converter says of a published model, and filling our weights from its file."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from flax import traverse_util

from cdfsl_jax.errors import UserError
from cdfsl_jax.models import backbones
from cdfsl_jax.models.backbones import ModelSpec, Variables
from cdfsl_jax.models.network import Network

Config = Mapping[str, Any]
Rules = tuple[tuple[str, Any], ...]  # arguments of `re.sub`, in order

ZEROS = "zeros"  # the name of a weight that a model does without

_LEAVES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "variance": "running_var"}


@dataclasses.dataclass(frozen=True)
class Conversion:
    network: Network
    # From our name for a weight, with PyTorch's word for its kind, to theirs. `NAME#1/3` is the second third of NAME.
    rules: Rules
    prefixes: tuple[str, ...] = ("",)  # one stands before all names, where the model is part of a larger one
    preprocessing: Config = dataclasses.field(default_factory=dict)  # what its preprocessing file may leave out
    has_preprocessing_file: bool = True


Converter = Callable[[Config], Conversion]


def read_weights(path: Path, model: ModelSpec, conversion: Conversion) -> Variables:
    wanted = traverse_util.flatten_dict(jax.eval_shape(partial(backbones.init, model), jax.random.key(0)))
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = {key: _their_name(key, conversion.rules) for key in wanted}
            stored, probe = set(file.keys()), next(name for name in names.values() if name.endswith(".weight"))
            prefix = next((prefix for prefix in conversion.prefixes if prefix + probe in stored), "")
            weights = {key: _weight(file, prefix, names[key], key[-1], leaf.shape) for key, leaf in wanted.items()}
    except (safetensors.SafetensorError, ValueError) as error:
        raise UserError(f"{path} does not hold the weights that its config describes: {error}.") from error
    return traverse_util.unflatten_dict(weights)


def _their_name(key: tuple[str, ...], rules: Rules) -> str:
    name = ".".join((*key[1:-1], _LEAVES.get(key[-1], key[-1])))
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


def _weight(file: Any, prefix: str, name: str, kind: str, shape: tuple[int, ...]) -> np.ndarray:
    if name == ZEROS:
        return np.zeros(shape, np.float32)
    name, _, share = name.partition("#")
    weight = file.get_tensor(prefix + name).astype(np.float32, copy=False)
    if share:
        place, parts = map(int, share.split("/"))
        weight = np.split(weight, parts)[place]
    if kind == "kernel":  # PyTorch has the outputs first
        weight = weight.T if weight.ndim == 2 else weight.transpose(2, 3, 1, 0)
    return np.ascontiguousarray(weight.reshape(shape))
