"""The examples that the other examples put in another class."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from cdfsl_jax.inference.validation import HeldOut, Labels

_ODDS = 5.0  # of the likeliest class against the given one


class Suspect(NamedTuple):
    path: str
    label: str
    likelier: str
    odds: float


def find(
    held: HeldOut, scale: float, labels: Labels, classes: Sequence[str], paths: Sequence[str]
) -> tuple[Suspect, ...]:
    """The most doubtful first. `scale` calibrates the logits."""
    rows, turn = np.unique(held.rows, return_inverse=True)
    shares = np.full((len(rows), len(classes)), 1e-12)
    np.add.at(shares, turn, special.softmax(scale * held.logits.astype(float), -1))
    odds = shares.max(1) / shares[np.arange(len(rows)), labels[rows]]
    return tuple(
        Suspect(paths[rows[place]], classes[labels[rows[place]]], classes[shares[place].argmax()], float(odds[place]))
        for place in np.argsort(-odds, kind="stable")
        if odds[place] >= _ODDS
    )
