"""Cross-domain few-shot image classification with unlabelled data. See docs/python.md."""

import importlib
from typing import TYPE_CHECKING, Any

from cdfsl_jax.errors import UserError

if TYPE_CHECKING:
    from cdfsl_jax.api import (
        Encoder,
        Prediction,
        Trained,
        embed,
        evaluate,
        evaluate_features,
        export,
        load,
        predict,
        report,
        train,
    )
    from cdfsl_jax.estimator import FewShotClassifier

__all__ = [
    "Encoder",
    "FewShotClassifier",
    "Prediction",
    "Trained",
    "UserError",
    "embed",
    "evaluate",
    "evaluate_features",
    "export",
    "load",
    "predict",
    "report",
    "train",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that a command pays only for the libraries that it needs."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{'estimator' if name == 'FewShotClassifier' else 'api'}"), name)
