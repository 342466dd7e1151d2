"""Reading any number of images through an encoder, a batch at a time."""

import collections
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from cdfsl_jax import console
from cdfsl_jax.data.images import BrokenImage
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import require
from cdfsl_jax.features import embedding
from cdfsl_jax.features.readouts import Readout
from cdfsl_jax.inference.encoder import Encoder

OnBroken = Callable[[BrokenImage], None]
OnImage = Callable[[np.ndarray], None]


def refuse(error: BrokenImage) -> None:
    raise error


def read_out(
    encoder: Encoder, readout: Readout, listing: Listing, on_broken: OnBroken, on_image: OnImage | None = None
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
                if on_image:
                    on_image(image)
                yield image

    for output in embedding.embed_stream(encoder.frozen, readout, readable()):
        yield [places.popleft() for _ in range(embedding.count(output))], output


def read_out_all(
    encoder: Encoder, readout: Readout, listing: Listing, on_broken: OnBroken, on_image: OnImage | None = None
) -> tuple[Listing, Any]:
    """The readable part of the listing, and its outputs."""
    kept: list[int] = []
    whole = None
    for places, output in read_out(encoder, readout, listing, on_broken, on_image):
        if whole is None:
            whole = jax.tree.map(lambda x: np.empty((len(listing.names), *x.shape[1:]), x.dtype), output)
        for rows, new in zip(jax.tree.leaves(whole), jax.tree.leaves(output), strict=True):
            rows[len(kept) : len(kept) + len(places)] = new
        kept += places
    require(kept, f"There is no readable image in {listing.origin}.")
    return listing.select(kept), embedding.select(whole, slice(len(kept)))
