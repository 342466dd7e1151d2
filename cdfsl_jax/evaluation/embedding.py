"""Passing images through a frozen encoder, in batches of one fixed size, and the ways to read its output."""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import Float

from cdfsl_jax import console, parallel
from cdfsl_jax.data import augment
from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.evaluation.whitening import Whitening, whiten
from cdfsl_jax.models import backbones
from cdfsl_jax.models.backbones import BLOCKS, Activation, Features, ModelSpec, Variables
from cdfsl_jax.models.ops import unit

_PIXELS_A_CPU_BATCH, _IMAGES_AN_ACCELERATOR = 200_000, 256
_GRIDS = {4: 2, 3: 4}  # from a block to the side of the grid over its maps


class Pooled(struct.PyTreeNode):
    """The papers' features."""

    model: ModelSpec = struct.field(pytree_node=False)
    variables: Variables

    def __call__(self, pixels: augment.Pixels) -> Any:
        return backbones.features(self.model, self.variables, augment.plain(pixels, self.model.image_size))


class AfterBlock(Pooled):
    """The maps after one block, for classifiers that finish the pass within each episode."""

    block: int = struct.field(pytree_node=False)

    def __call__(self, pixels: augment.Pixels) -> Activation:
        images = Activation(augment.plain(pixels, self.model.image_size))
        return backbones.run(self.model, self.variables, images, BLOCKS[: self.block])[-1]


class Adapted(Pooled):
    """Coarse grids over the last two blocks' maps, averaged over mirror images and sizes, and whitened on the pool."""

    whitening: Whitening | None = None

    def __call__(self, pixels: augment.Pixels) -> Features:
        scaled = [augment.plain(pixels, size) for size in sorted({self.model.image_size, self.model.stored_size})]
        views = [self._detailed(view) for images in scaled for view in (images, images[:, :, ::-1])]
        features = unit(jnp.sum(jnp.stack(views), 0))
        return features if self.whitening is None else whiten(self.whitening, features)

    def _detailed(self, images: augment.Images) -> Features:
        outputs = backbones.run(self.model, self.variables, Activation(images))
        parts = [] if self.model.architecture.flatten else [backbones.pool(self.model, outputs[-1])]
        if outputs[-1].token is None:  # a transformer's class token has already seen where things are
            sides = [shape[0] for shape in backbones.shapes(self.model)[0]]
            parts += [_grid(outputs[block - 1].maps, min(side, sides[block - 1])) for block, side in _GRIDS.items()]
        return jnp.concatenate([unit(part) for part in parts], -1)


def _grid(maps: Float[Array, "batch height width channels"], side: int) -> Features:
    shape = (len(maps), side, side, maps.shape[-1])
    return jax.image.resize(maps.astype(jnp.float32), shape, "linear").reshape(len(maps), -1)


@jax.jit
def _read_out(readout: Pooled, pixels: augment.Pixels) -> Any:
    with jax.default_matmul_precision("highest"):  # float32 means float32, on a GPU too
        output = readout(pixels)
    return jax.lax.with_sharding_constraint(output, parallel.replicated())


def batch_size(model: ModelSpec) -> int:
    """It never depends on the number of images, so neither does an image's result, and one program serves all."""
    on_cpu = min(max(_PIXELS_A_CPU_BATCH // model.image_size**2, 4), 64)
    return parallel.divisible(on_cpu) if parallel.on_cpu() else _IMAGES_AN_ACCELERATOR * parallel.device_count()


def _run(readout: Pooled, batches: Iterable[tuple[Array, int]]) -> Iterator[Any]:
    """Each padded batch's output without its padding. The next batch is read while this one runs."""
    readout, running = parallel.replicate(readout), collections.deque[tuple[Any, int]]()
    outputs = ((_read_out(readout, pixels), count) for pixels, count in batches)
    running.extend(itertools.islice(outputs, 1))
    while running:
        running.extend(itertools.islice(outputs, 1))
        output, count = running.popleft()
        yield jax.tree.map(lambda x, count=count: np.array(x)[:count], output)


def embed(readout: Pooled, images: ImageSet) -> Any:
    size = batch_size(readout.model)
    parts = np.split(np.arange(len(images)), range(size, len(images), size))
    batches = (
        (parallel.load_rows(images.take, np.resize(part, size), images.image_shape), len(part)) for part in parts
    )
    return join(console.progress_bar(f"embedding {images.origin}", len(parts), "batch", over=_run(readout, batches)))


def embed_stream(readout: Pooled, images: Iterable[np.ndarray]) -> Iterator[Any]:
    """Batches of outputs, holding only a few images at a time."""
    size, images = batch_size(readout.model), iter(images)

    def batches() -> Iterator[tuple[Array, int]]:
        while batch := list(itertools.islice(images, size)):
            pixels = np.stack(batch)
            yield parallel.load_rows(pixels.__getitem__, np.arange(size) % len(batch), pixels.shape[1:]), len(batch)

    return _run(readout, batches())


def join(outputs: Iterable[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)
