"""What a few examples say of the classifier that is fitted to them: its accuracy, and how far to trust its logits."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from scipy import special

from cdfsl_jax.classifiers.base import Solver
from cdfsl_jax.evaluation import statistics
from cdfsl_jax.features.embedding import select

Labels = Int[np.ndarray, "n"]

_FOLDS, _ENOUGH_TRIALS = 10, 2_000
_PRIOR_MARGIN, _PRIOR_SPREAD = 6.0, 0.35  # before any held-out evidence: the support's own logit margin, and its log-sd
_QUERY_NOISE = 0.15  # a margin's variance is taken as this plus 1 / shots, up to a factor; chosen on validation images


class HeldOut(NamedTuple):
    """Examples judged without themselves. An example may be here several times."""

    rows: Int[np.ndarray, "trials"]
    logits: Float[np.ndarray, "trials way"]
    truth: Int[np.ndarray, "trials"]
    shots: Int[np.ndarray, "way"]  # that the judges had of each class


class Validation(NamedTuple):
    """The balanced accuracy to expect, and its 95% interval, in per cent."""

    accuracy: float
    low: float
    high: float
    tried: int  # examples
    untested: tuple[str, ...]  # the classes without a second example


def hold_out(solver: Solver, support: Any, labels: Labels) -> HeldOut | None:
    """Each fold takes a tenth, or one, from every class that can spare it. Taking from one alone would handicap it."""
    members = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    rng = np.random.default_rng(0)
    turns = [_turns(rows, rng) for rows in members if len(rows) > 1]
    if not turns or len(members) < 2:
        return None
    held = np.concatenate(turns, 1)
    held = held[: math.ceil(_ENOUGH_TRIALS / held.shape[1])]
    logits = []
    for asked in held:
        kept = np.delete(np.arange(len(labels)), asked)
        logits.append(_judge(solver, support, labels[kept], kept, asked, len(members)))
    return HeldOut(held.ravel(), np.concatenate(logits), labels[held.ravel()], np.bincount(labels[kept]))


def _turns(rows: np.ndarray, rng: np.random.Generator) -> Int[np.ndarray, "folds held"]:
    """All of a class's rows are held out once before any is again."""
    held = math.ceil(len(rows) / _FOLDS)
    folds_a_round = math.ceil(len(rows) / held)
    rounds = [np.resize(rng.permutation(rows), (folds_a_round, held)) for _ in range(math.ceil(_FOLDS / folds_a_round))]
    return np.concatenate(rounds)[:_FOLDS]


@jax.jit(static_argnames="way")
@jax.default_matmul_precision("highest")
def _judge(solver: Solver, support: Any, labels: Array, kept: Array, held: Array, way: int) -> Array:
    state = solver.fit(jax.random.key(0), select(support, kept), jax.nn.one_hot(labels, way))
    return solver.logits(state, select(support, held))


def validate(held: HeldOut, labels: Labels, classes: list[str]) -> Validation:
    times, sizes = np.bincount(held.rows, minlength=len(labels)), np.bincount(labels)
    right = np.bincount(held.rows, held.logits.argmax(1) == held.truth, len(labels)) / np.maximum(times, 1)
    tried = np.bincount(labels, times > 0)
    tested = tried > 0
    figures = statistics.balanced(np.bincount(labels, right)[tested] / tried[tested], tried[tested])
    accuracy, low, high = (100 * _with_more_shots(figure, held.shots, sizes) for figure in figures)
    untested = tuple(name for name, was_tested in zip(classes, tested, strict=True) if not was_tested)
    return Validation(accuracy, low, high, int(tried.sum()), untested)


def _with_more_shots(accuracy: float, had: np.ndarray, has: np.ndarray) -> float:
    """The folds had fewer examples than the classifier has: at two shots, half. This undoes what that cost them.

    The right class's score is taken to lead independent normal rivals by a margin that more shots make less noisy.
    """
    noise, weights = np.polynomial.hermite_e.hermegauss(40)
    margins = np.linspace(0, 12, 241)
    curve = special.ndtr(margins[:, None] + noise) ** (len(has) - 1) @ weights / weights.sum()
    gain = np.sqrt((_QUERY_NOISE + np.mean(1 / had)) / (_QUERY_NOISE + np.mean(1 / has)))
    if not curve[0] < accuracy < 1:  # no better than chance, or faultless
        return accuracy
    return float(np.interp(gain * np.interp(accuracy, curve, margins), margins, curve))


def logit_scale(own_logits: Float[np.ndarray, "n way"], own_labels: Labels, held: HeldOut | None) -> float:
    """The most probable scale of the logits, given the held-out examples and a prior that alone serves one shot."""
    way = own_logits.shape[1]
    margin = np.mean(own_logits[np.arange(len(own_labels)), own_labels] - own_logits.mean(1)) * way / (way - 1)
    prior = _PRIOR_MARGIN / max(margin, 1e-12)
    if held is None:
        return float(prior)
    once_each = 1 / np.bincount(held.rows)[held.rows]

    def log_posterior(step: float) -> float:
        log_probabilities = special.log_softmax(prior * np.exp(step) * held.logits, -1)
        return once_each @ log_probabilities[np.arange(len(held.rows)), held.truth] - (step / _PRIOR_SPREAD) ** 2 / 2

    return float(prior * np.exp(max(np.linspace(-4, 4, 81), key=log_posterior)))
