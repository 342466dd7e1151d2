"""Fitting an encoder's adapted features to unlabelled images."""

import dataclasses
from functools import partial

import numpy as np

from cdfsl_jax import hosts
from cdfsl_jax.data import copies
from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.errors import require, require_known
from cdfsl_jax.features import embedding, neighbourhood, whitening
from cdfsl_jax.features.readouts import Detailed, FrozenEncoder, Layers

_POOL_IMAGES, _SOURCE_IMAGES = 4000, 500


@dataclasses.dataclass(frozen=True)
class AdaptedSpec:
    """The config's `adapted` section."""

    method: str = "whitening"  # of the detailed features; or "neighbours", on the features of several blocks
    mirrored: bool = False  # whether the detailed features average an image and its mirror

    def __post_init__(self) -> None:
        require_known("method", self.method, ("whitening", "neighbours"))

    def require_pool(self, images: int) -> None:
        least = neighbourhood.SMALLEST_POOL if self.method == "neighbours" else 1
        require(images >= least, f"Adapting needs at least {least} different unlabelled images, not {images}.")

    def fit(self, encoder: FrozenEncoder, pool: ImageSet, source: ImageSet | None) -> FrozenEncoder:
        sample, near = _sample(pool, _POOL_IMAGES), None
        if self.method == "neighbours":  # among which an image's copies would crowd out all others
            distinct = np.unique(copies.groups(sample.signatures, sample.take))
            self.require_pool(len(distinct))
            near, fitted = neighbourhood.fit(embedding.embed(encoder, Layers(), sample.select(distinct)))
        else:
            usual = embedding.embed(encoder, Detailed(), _sample(source, _SOURCE_IMAGES)) if source else None
            fitted = whitening.fit(embedding.embed(encoder, Detailed(), sample), usual)
        fitted, near = hosts.from_first_host((fitted, near))
        return encoder.replace(whitening=fitted, neighbourhood=near)

    def shaped(self, encoder: FrozenEncoder) -> FrozenEncoder:
        """With zeros in the shapes that `fit` gives on a large pool, for compiling ahead."""
        zeros, near = partial(np.zeros, dtype=np.float32), None
        if self.method == "neighbours":
            dim = sum(part.shape[1] for part in embedding.shapes(encoder, Layers()))
            anchors, places = (
                np.zeros((_POOL_IMAGES, dim), np.float16),
                zeros((_POOL_IMAGES, neighbourhood.COORDINATES)),
            )
            near = neighbourhood.Neighbourhood(zeros(dim), anchors, places, zeros(()))
        else:
            dim = embedding.shapes(encoder, Detailed()).shape[1]
        rank = min(dim, whitening.DIRECTIONS)
        fitted = whitening.Whitening(zeros(dim), zeros((dim, rank)), zeros(rank))
        return encoder.replace(whitening=fitted, neighbourhood=near)


def _sample(images: ImageSet, most: int) -> ImageSet:
    return images.select(np.sort(np.random.default_rng(0).permutation(len(images))[:most]))
