"""The device programs of an experiment, traced from shapes alone for the mesh in `parallel`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from cdfsl_jax import parallel
from cdfsl_jax.config import loading, plan
from cdfsl_jax.evaluation import classifiers, embedding, episodes, whitening
from cdfsl_jax.inference import runs
from cdfsl_jax.inference.encoder import Encoder
from cdfsl_jax.models import backbones
from cdfsl_jax.objectives import Attention, Decoder
from cdfsl_jax.pretrained import adain_files
from cdfsl_jax.training import loop, step

Program = Callable[[], jax.stages.Traced]

_FOLDERS = {"folders": ("source", "unlabelled"), "miniimagenet": ("root",)}  # that each preset asks for


@dataclasses.dataclass(frozen=True)
class Job:
    """A config, and the sizes that its data would give."""

    config: str
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    classes: int = 64
    pool: int = 50_000
    test_images: int = 12_000
    resident: int = 0  # images of each split that live on the devices; 0 streams them


def of(job: Job) -> dict[str, Program]:
    """By name: each stage's step, each kind of embedding, and each classifier's episodes."""
    settings = loading.load(job.config, job.overrides)
    for name in _FOLDERS.get(settings["data"]["preset"], ()):
        if f"data.{name}" not in job.overrides:
            settings["data"][name] = "never opened"
    pretrained = runs.load(settings["model"]["pretrained"]).model if settings["model"]["pretrained"] else None
    made, key = plan.make(settings, pretrained), jax.random.key(0)
    state = step.State(jax.eval_shape(partial(backbones.init, made.schedule.model), key), {}, {}, None)
    if settings["stylizer"]["vgg"]:
        vgg, decoder = adain_files.load(settings["stylizer"]["vgg"], settings["stylizer"]["decoder"])
        state = state._replace(heads={Decoder.name: decoder}, buffers={Decoder.name: {"vgg": vgg}})
    programs = {}
    for stage in made.schedule.stages:
        state = jax.eval_shape(partial(step.begin, made.schedule, stage, job.classes, job.pool), state, key)
        programs[f"train {stage.name}"] = partial(_training_step, made.schedule, stage, state, job.resident)
    return programs | dict(_evaluation(made, state, job.test_images))


def _training_step(schedule: Any, stage: Any, state: step.State, resident: int) -> jax.stages.Traced:
    def drawn(size: int) -> step.Drawn:
        rows = jax.ShapeDtypeStruct((size,), np.int32)
        return step.Drawn(rows, rows, None if resident else _pixels(schedule.model, size))

    split = jax.ShapeDtypeStruct((resident, 3 * schedule.model.stored_size**2), np.uint8)
    inputs = step.Inputs(np.zeros(3, np.uint32), np.float32(0), tuple(drawn(each.size) for each in stage.samplers))
    splits = dict.fromkeys(stage.splits, split) if resident else {}
    return loop.compiled_step(schedule, stage).trace(state, splits, inputs)


def _evaluation(made: plan.Plan, state: step.State, images: int) -> Iterator[tuple[str, Program]]:
    """All that this tool knows of `evaluation`."""
    model, protocol = made.schedule.model, made.protocol
    pixels = _pixels(model, embedding.batch_size(model))
    fitted = None
    if any(name.startswith(classifiers.ADAPTED) for name in protocol.classifiers):
        dim = jax.eval_shape(embedding._read_out, embedding.Adapted(model, state.encoder), pixels).shape[1]
        rank = min(dim, whitening._DIRECTIONS)
        fitted = whitening.Whitening(*(np.zeros(shape, np.float32) for shape in (dim, (dim, rank), rank)))
    encoder = Encoder(model, state.encoder, protocol, state.heads.get(Attention.name, {}), fitted)
    members = _on_every_device((episodes.Members.of(np.arange(images) % max(20, protocol.way)),))

    def solve(name: str, task: episodes.Task) -> jax.stages.Traced:
        batch = jax.eval_shape(embedding._read_out, encoder.readout(name), pixels)
        items = jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), (images, *x.shape[1:])), batch)
        classifier = encoder.classifier(name, task.shot)
        chunking = episodes._chunking(classifier, items, task)
        return episodes._solve.trace(*_on_every_device((classifier, items)), members, 0, 0, task, chunking)

    for name in protocol.classifiers:
        readout = _on_every_device(encoder.readout(name))
        kind = f"{type(readout).__name__} {getattr(readout, 'block', '')}".strip()
        yield f"embed {kind}", partial(embedding._read_out.trace, readout, pixels)
        for task in protocol.tasks(seed=0):
            yield f"episodes {name} {task.shot}-shot", partial(solve, name, task)


def _pixels(model: backbones.ModelSpec, rows: int) -> jax.ShapeDtypeStruct:
    shape = (parallel.divisible(rows), model.stored_size, model.stored_size, 3)
    return jax.ShapeDtypeStruct(shape, np.uint8, sharding=parallel.by_rows())


def _on_every_device(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=parallel.replicated()), tree)
