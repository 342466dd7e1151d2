"""Accuracies with their intervals."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from cdfsl_jax.evaluation.episodes import Task

_NORMAL_95 = 1.96


def mean_and_interval(values: Float[np.ndarray, "episodes"]) -> tuple[float, float]:
    """The mean, and the half-width of its 95% confidence interval."""
    return float(values.mean()), float(_NORMAL_95 * values.std(ddof=1) / np.sqrt(len(values)))


def percentages(correct: Int[np.ndarray, "episodes"], way: int, query: int) -> Float[np.ndarray, "episodes"]:
    return 100 * correct.astype(np.float64) / (way * query)


def result(correct: Int[np.ndarray, "episodes"], task: Task, classifier: str, transductive: bool) -> dict[str, Any]:
    """One entry of `results`."""
    accuracy, ci95 = mean_and_interval(percentages(correct, task.way, task.query))
    return {
        "way": task.way,
        "shot": task.shot,
        "classifier": classifier,
        "episodes": task.episodes,
        "accuracy": accuracy,
        "ci95": ci95,
        "query": task.query,
        "transductive": transductive,
    }
