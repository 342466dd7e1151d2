"""Feeding steps through Grain: indices alone where the images live on the devices, or else the images too."""

from collections.abc import Mapping

import grain
import jax
import numpy as np

from cdfsl_jax import parallel
from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.training import streams
from cdfsl_jax.training.stage import Recipe
from cdfsl_jax.training.step import Drawn, Inputs, Resident

_PREFETCH = grain.ReadOptions(num_threads=4, prefetch_buffer_size=8)
_SHARE_OF_A_DEVICE, _BYTES_ON_A_CPU = 0.4, 1e9


def make_resident(data: Mapping[str, ImageSet], gigabytes: float) -> Resident:
    """The splits on every device, if they fit. Hosts always stream, so that each reads only its share."""
    memory = parallel.device_bytes()
    room = min(gigabytes * 1e9, _SHARE_OF_A_DEVICE * memory if memory else _BYTES_ON_A_CPU)
    if jax.process_count() > 1 or sum(images.nbytes for images in data.values()) > room:
        return {}
    return {
        name: parallel.replicate(images.take(np.arange(len(images))).reshape(len(images), -1))
        for name, images in data.items()
    }


def steps(
    recipe: Recipe,
    stage_number: int,
    span: range,
    data: Mapping[str, ImageSet],
    resident: Resident,
    pseudo_labels: Mapping[str, np.ndarray],
) -> grain.DatasetIterator[Inputs]:
    """The inputs of the steps in `span`. They are the same whether the images are resident or streamed."""
    stage = recipe.stages[stage_number]
    labels = {name: images.labels for name, images in data.items()} | dict(pseudo_labels)
    draws = [
        (
            sampler.split,
            sampler.bind(labels[sampler.split], (recipe.seed, stage_number, streams.number(sampler.stream))),
        )
        for sampler in stage.samplers
    ]

    def drawn(split: str, index: np.ndarray) -> Drawn:
        images = data[split]
        pixels = None if split in resident else parallel.load_rows(images.take, index, images.image_shape)
        return Drawn(index.astype(np.int32), images.labels[index], pixels)

    def inputs(step: int) -> Inputs:
        batches = [drawn(split, draw(step)) for split, draw in draws]
        return Inputs.at(stage, (step + 0.5) / stage.steps, batches, seed=(recipe.seed, stage_number, step))

    return iter(grain.MapDataset.range(span.start, span.stop).map(inputs).to_iter_dataset(_PREFETCH))
