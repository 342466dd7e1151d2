"""Settings as nested dictionaries, and the same under dotted keys."""

import json
from collections.abc import Mapping
from typing import Any

from flax import traverse_util

from cdfsl_jax.errors import require, require_known

Settings = dict[str, Any]  # nested dictionaries of JSON values
Flat = dict[str, Any]


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Flat:
    flat = traverse_util.flatten_dict(json.loads(json.dumps(settings)), sep=".")
    return {prefix + key: value for key, value in flat.items()}


def nest(flat: Flat) -> Settings:
    return {"stages": {}, "classifiers": {}} | traverse_util.unflatten_dict(dict(sorted(flat.items())), sep=".")


def require_key(key: str, flat: Flat) -> None:
    namesakes = [known for known in flat if known.endswith(f".{key}") or known.startswith(f"{key}.")]
    require(
        key in flat or not namesakes,
        f"Unknown config key {key!r}. Did you mean {' or '.join(map(repr, namesakes[:4]))}?",
    )
    require_known("config key", key, flat)
