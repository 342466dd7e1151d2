"""An experiment's images, decoded, with the held-out ones kept out of training."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from cdfsl_jax import console
from cdfsl_jax.data import cache
from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.data.images import Framing
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.data.sources import POOL, SOURCE, TEST, VAL
from cdfsl_jax.errors import abridged, require

# Up to this many held-out images in the training data are strays. More are a mistake in the folders.
_STRAY_IMAGES, _STRAY_SHARE = 5, 0.02


@dataclasses.dataclass(frozen=True)
class Splits:
    training: dict[str, ImageSet]
    held_out: dict[str, ImageSet]
    dropped: dict[str, int]  # training images that were copies of held-out ones

    def describe(self) -> dict[str, dict]:
        return {
            name: summary(images) | {"duplicates_dropped": self.dropped.get(name, 0)}
            for name, images in (self.training | self.held_out).items()
        }


def summary(images: ImageSet) -> dict:
    return {
        "images": len(images),
        "classes": len(images.classes),
        "fingerprint": images.fingerprint,
        "layout": images.layout,
        "broken": list(images.broken),
    }


def load(listings: Mapping[str, Listing], framing: Framing) -> Splits:
    sets = {name: cache.decoded(listing, framing) for name, listing in listings.items()}
    held_out = {name: sets[name] for name in (VAL, TEST) if name in sets}
    training = {name: sets[name] for name in (SOURCE, POOL) if name in sets}
    for name in training:
        for held_name, held in held_out.items():
            training[name] = _without(training[name], name, held, held_name)
    if POOL in training:  # in order of content, so that not even the order carries the folders' names
        training[POOL] = training[POOL].select(np.argsort(training[POOL].digests, kind="stable"))
    return Splits(training, held_out, {name: len(sets[name]) - len(images) for name, images in training.items()})


def _without(images: ImageSet, name: str, held: ImageSet, held_name: str) -> ImageSet:
    leaked, copies = np.isin(held.digests, images.digests), np.isin(images.digests, held.digests)
    if not leaked.any():
        return images
    original = dict(zip(held.digests[leaked], held.names[leaked], strict=True))
    pairs = [
        f"{original[key]} = {copy}" for key, copy in zip(images.digests[copies], images.names[copies], strict=True)
    ]
    require(
        leaked.sum() <= max(_STRAY_IMAGES, _STRAY_SHARE * len(held)) and not copies.all(),
        f"{leaked.sum():,} of the {len(held):,} {held_name} images in {held.origin} are also among the {name} images "
        f"in {images.origin}. The accuracy would mean nothing; remove them from one side.{abridged(pairs)}",
    )
    console.say(f"Dropped {copies.sum():,} {name} images that duplicate {held_name} images:{abridged(pairs)}")
    return images.select(~copies)
