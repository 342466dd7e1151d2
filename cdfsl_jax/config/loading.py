"""From a config's name and command-line overrides to plain settings."""

import json
import math
import os
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import traverse_util

from cdfsl_jax.data.sources import SPLITS
from cdfsl_jax.errors import UserError, require, require_known

Settings = dict[str, Any]  # a config as nested dictionaries of JSON values

_PACKAGE = Path(__file__).parents[1]
_PATH_KEYS = ("data.root", *(f"data.{split}" for split in SPLITS), "stylizer.vgg", "stylizer.decoder")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def shipped() -> dict[str, Path]:
    """The configs that come with the package: inside a wheel, or beside it in a checkout."""
    folder = _PACKAGE / "shipped_configs" if (_PACKAGE / "shipped_configs").is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("[a-z]*.py"))}


def load(config: str, overrides: Mapping[str, Any] | None = None) -> Settings:
    """`config` is NAME or FILE.py, then optionally `:presets`. Overrides have dotted keys."""
    name, separator, presets = config.rpartition(":")
    if not separator or presets.endswith(".py"):
        name, presets = config, ""
    if not name.endswith(".py"):
        require_known("config", name, shipped())
        name = str(shipped()[name])
    elif not Path(name).is_file():
        require_known("config file", name, [str(path) for path in Path(name).parent.glob("[a-z]*.py")] or shipped())
    module = runpy.run_path(name)
    require("get_config" in module, f"{name} does not define get_config(presets).")
    flat = flatten(module["get_config"](presets).to_dict())
    for key, value in (overrides or {}).items():
        _require_key(key, flat)
        flat[key] = _like(flat[key], value, key)
    for key in (*_PATH_KEYS, "model.pretrained"):  # so that a run can be evaluated from any directory
        path = Path(flat[key]).expanduser()
        if flat[key] and not flat[key].startswith("tfds:") and (key in _PATH_KEYS or path.exists()):
            flat[key] = str(path.resolve())
    return json.loads(json.dumps({"stages": {}} | traverse_util.unflatten_dict(flat, sep=".")))


def flatten(settings: Settings) -> dict[str, Any]:
    return traverse_util.flatten_dict(settings, sep=".")


def _require_key(key: str, flat: Mapping[str, Any]) -> None:
    namesakes = [known for known in flat if known.endswith(f".{key}") or known.startswith(f"{key}.")]
    require(
        key in flat or not namesakes,
        f"Unknown config key {key!r}. Did you mean {' or '.join(map(repr, namesakes[:4]))}?",
    )
    require_known("config key", key, flat)


def _like(default: Any, value: Any, key: str) -> Any:
    """`value`, which may be text, in the type of `default`."""
    if isinstance(default, tuple | list):
        parts = value if isinstance(value, tuple | list) else str(value).strip("()[]").split(",")
        parts = [str(part).strip(" '\"") for part in parts]
        return [_like(default[0] if default else "", part, key) for part in parts if part]
    if isinstance(default, str):
        return os.fspath(value) if isinstance(value, os.PathLike) else str(value)
    if isinstance(default, bool):
        require(str(value).lower() in _BOOLEANS, f"{key} must be true or false, not {value!r}.")
        return _BOOLEANS[str(value).lower()]
    kind = "a whole number" if isinstance(default, int) else "a number"
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise UserError(f"{key} must be {kind}, not {value!r}.") from None
    fits = math.isfinite(number) and number >= 0 and (number.is_integer() or isinstance(default, float))
    require(fits, f"{key} must be {kind}, 0 or more, not {value!r}.")
    return type(default)(number)
