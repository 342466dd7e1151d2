"""What the page shows of a workspace: plain data, and pictures."""

import collections
import io
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from cdfsl_jax.data import decoding, depth
from cdfsl_jax.data.framing import WHOLE
from cdfsl_jax.data.images import Framing, ImageLike, Reading, read_image
from cdfsl_jax.data.samples import Samples
from cdfsl_jax.labelling.workspace import Workspace

_GUESSES, _UPCOMING = 3, 7


def state(work: Workspace, reviewed: str | None, limit: int, held: Sequence[int]) -> dict[str, Any]:
    """`reviewed` is the class whose grid is open, and `held` are images that the page keeps in view."""
    size, sizes = work.images.size, collections.Counter(work.labels.values())
    unlabelled = np.setdiff1d(np.arange(size), list(work.labels), assume_unique=True)
    predicted, doubtful = {}, []
    examples = [place for place, label in work.labels.items() if label == reviewed and place < size]
    if work.predictions:
        classes, probabilities = work.predictions
        winners = probabilities.argmax(1)[unlabelled]
        predicted = dict(zip(classes, np.bincount(winners, minlength=len(classes)).tolist(), strict=True))
        if reviewed in classes:
            column = classes.index(reviewed)
            doubtful = _least_first(unlabelled[winners == column], probabilities[:, column])
            examples = _least_first(np.array(examples, int), probabilities[:, column])
    groups = {"queue": work.queue[:_UPCOMING], "predicted": doubtful[:limit], "examples": examples[:limit]}
    shown = {place for group in (*groups.values(), held) for place in group if 0 <= place < size}
    return groups | {
        "images": {place: _card(work, place) for place in shown},
        "classes": [{"name": name, "labelled": n, "predicted": predicted.get(name, 0)} for name, n in sizes.items()],
        "more": max(len(doubtful), len(examples)) > limit,
        "total": size,
        "unlabelled": len(unlabelled),
        "exhausted": work.exhausted,
        "accuracy": work.validation and work.validation._asdict(),
        "transductive": work.images.classifier.transductive,
        "settled": work.settled,
        "undoable": bool(work.steps),
        "file": work.sheet.file.name,
        "tableProblem": work.table_problem,
        "problem": work.problem,
    }


def _least_first(places: np.ndarray, confidences: np.ndarray) -> list[int]:
    return places[np.argsort(confidences[places], kind="stable")].tolist()


def _card(work: Workspace, place: int) -> dict[str, Any]:
    listing, guesses = work.images.listing, []
    if work.predictions:
        classes, shares = work.predictions.classes, work.predictions.probabilities[place]
        best = np.argsort(-shares, kind="stable")[:_GUESSES]
        guesses = [{"name": classes[column], "probability": float(shares[column])} for column in best]
    name = listing.names[place].removeprefix(listing.origin).lstrip(os.sep)
    return {"name": name, "label": work.labels.get(place), "guesses": guesses}


def thumbnail(source: ImageLike, reading: Reading, longest: int) -> bytes:
    """A JPEG of the whole picture in its own proportions, with the colours that the encoder sees."""
    with decoding.opened(source, reading.bands) as (picture, _):
        image = depth.to_image(picture, reading)[0] if isinstance(picture, Samples) else picture
        sides = image.size[::-1] if image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else image.size
    side, file = min(longest, max(sides)), io.BytesIO()
    square = Image.fromarray(read_image(source, Framing(side, side, WHOLE, reading=reading)))
    width, height = (max(round(length * side / max(sides)), 1) for length in sides)
    square.resize((width, height)).save(file, "JPEG", quality=92, subsampling=0)
    return file.getvalue()
