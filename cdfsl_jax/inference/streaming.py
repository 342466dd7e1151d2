"""Features and predictions for any number of images, a batch at a time."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from cdfsl_jax import console
from cdfsl_jax.data.images import BrokenImage
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import require
from cdfsl_jax.evaluation import classifiers, embedding
from cdfsl_jax.inference import predictor
from cdfsl_jax.inference.encoder import Encoder

OnBroken = Callable[[BrokenImage], None]


class Prediction(NamedTuple):
    path: str
    label: str | None  # None: "none of these"
    confidence: float  # in the likeliest class


def refuse(error: BrokenImage) -> None:
    raise error


def read_out(
    encoder: Encoder, readout: embedding.Pooled, listing: Listing, on_broken: OnBroken
) -> Iterator[tuple[list[int], Any]]:
    """Batches of readable images: their places in the listing, and their outputs."""
    places: collections.deque[int] = collections.deque()

    def readable() -> Iterator[np.ndarray]:
        images = console.progress_bar(
            f"reading {listing.origin}", len(listing.names), "image", over=listing.read(encoder.framing)
        )
        for place, image in enumerate(images):
            if isinstance(image, BrokenImage):
                on_broken(image)
            else:
                places.append(place)
                yield image

    for output in embedding.embed_stream(readout, readable()):
        yield [places.popleft() for _ in jax.tree.leaves(output)[0]], output


def read_out_all(
    encoder: Encoder, readout: embedding.Pooled, listing: Listing, on_broken: OnBroken
) -> tuple[Listing, Any]:
    """The readable part of the listing, and its outputs."""
    kept: list[int] = []
    whole = None
    for places, output in read_out(encoder, readout, listing, on_broken):
        if whole is None:
            whole = jax.tree.map(lambda x: np.empty((len(listing.names), *x.shape[1:]), x.dtype), output)
        for rows, new in zip(jax.tree.leaves(whole), jax.tree.leaves(output), strict=True):
            rows[len(kept) : len(kept) + len(places)] = new
        kept += places
    require(kept, f"There is no readable image in {listing.origin}.")
    return listing.select(kept), jax.tree.map(lambda rows: rows[: len(kept)], whole)


@dataclasses.dataclass(frozen=True, eq=False)
class Labeller:
    """An encoder and a predictor fitted to a support set."""

    encoder: Encoder
    classifier: str
    classes: list[str]
    predictor: predictor.Predictor

    @classmethod
    def fit(cls, encoder: Encoder, classifier: str, support: Listing, on_broken: OnBroken = refuse) -> "Labeller":
        require(classifier != classifiers.STYLEMIX, "The stylemix classifier is for evaluation only. Choose another.")
        count = len(support.names)
        require(
            count <= predictor.MAX_SUPPORT,
            f"The support is limited to {predictor.MAX_SUPPORT:,} images, not {count:,}.",
        )
        readable, items = read_out_all(encoder, encoder.readout(classifier), support, on_broken)
        for name in support.class_sizes:
            require(name in readable.class_sizes, f"Class {name!r} in {support.origin} has no readable image.")
        classes, labels = np.unique(readable.labels or [], return_inverse=True)
        fitted = predictor.fit(encoder.classifier(classifier, int(np.bincount(labels).max())), items, labels)
        return cls(encoder, classifier, classes.tolist(), fitted)

    def probabilities(self, images: Listing, on_broken: OnBroken = refuse) -> Iterator[tuple[str, np.ndarray, bool]]:
        """For each readable image: its name, its class probabilities, and whether it is familiar."""
        readout = self.encoder.readout(self.classifier)
        if self.predictor.classifier.transductive:
            limit = predictor.MAX_TRANSDUCTIVE_QUERIES
            require(len(images.names) <= limit, f"A transductive classifier is limited to {limit:,} images a call.")
            readable, items = read_out_all(self.encoder, readout, images, on_broken)
            yield from zip(readable.names, *self.predictor(items), strict=True)
            return
        size = embedding.batch_size(self.encoder.model)
        for places, items in read_out(self.encoder, readout, images, on_broken):
            padded = jax.tree.map(lambda rows: np.resize(rows, (size, *rows.shape[1:])), items)
            yield from zip((images.names[place] for place in places), *self.predictor(padded), strict=False)

    def predict(self, images: Listing, reject: bool = False, on_broken: OnBroken = refuse) -> Iterator[Prediction]:
        for name, probabilities, familiar in self.probabilities(images, on_broken):
            label = self.classes[probabilities.argmax()] if familiar or not reject else None
            yield Prediction(name, label, float(probabilities.max()))
