"""The device programs of an experiment, traced from shapes alone for the mesh in `parallel`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from cdfsl_jax import parallel
from cdfsl_jax.classifiers import Classifier
from cdfsl_jax.config import loading, plan
from cdfsl_jax.evaluation import episodes
from cdfsl_jax.features import embedding, readouts
from cdfsl_jax.models import backbones
from cdfsl_jax.training import loop, step
from cdfsl_jax.training.stage import Recipe, Stage

Program = Callable[[], jax.stages.Traced]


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
    made, key = plan.make(loading.load(job.config, job.overrides)), jax.random.key(0)
    state = step.State(jax.eval_shape(partial(backbones.init, made.recipe.model), key), *made.load_supplies(), None)
    programs = {}
    for stage in made.recipe.stages:
        state = jax.eval_shape(partial(step.begin, made.recipe, stage, job.classes, job.pool), state, key)
        programs[f"train {stage.name}"] = partial(_training_step, made.recipe, stage, state, job.resident)
    return programs | dict(_evaluation(made, state, job.test_images))


def _training_step(recipe: Recipe, stage: Stage, state: step.State, resident: int) -> jax.stages.Traced:
    def drawn(size: int) -> step.Drawn:
        rows = jax.ShapeDtypeStruct((size,), np.int32)
        return step.Drawn(rows, rows, None if resident else _pixels(recipe.model, size))

    split = jax.ShapeDtypeStruct((resident, 3 * recipe.model.stored_size**2), np.uint8)
    inputs = step.Inputs.at(stage, 0, [drawn(each.size) for each in stage.samplers])
    splits = dict.fromkeys(stage.splits, split) if resident else {}
    return loop.compiled_step(recipe, stage).trace(state, splits, inputs)


def _evaluation(made: plan.Plan, state: step.State, images: int) -> Iterator[tuple[str, Program]]:
    frozen = _on_every_device(made.adapted.shaped(made.frozen(state.encoder, state.heads)))
    members = _on_every_device((episodes.Members.of(np.arange(images) % max(20, made.evaluation.way)),))

    def embed(readout: readouts.Readout) -> jax.stages.Traced:
        return embedding.read_batch.trace(frozen, readout, _pixels(frozen.model, embedding.batch_size(frozen, readout)))

    def solve(classifier: Classifier, task: episodes.Task) -> jax.stages.Traced:
        one = embedding.shapes(frozen, classifier.reads(frozen))
        items = _on_every_device(jax.tree.map(lambda x: x.update(shape=(images, *x.shape[1:])), one))
        solver = classifier.bind(frozen, task.shot)
        return episodes.solve.trace(solver, items, members, 0, 0, task, episodes.chunking(solver, items, task))

    for classifier in made.classifiers:
        yield f"embed {classifier.reads(frozen)}", partial(embed, classifier.reads(frozen))
        for task in made.evaluation.tasks(seed=0):
            yield f"episodes {classifier.label} {task.shot}-shot", partial(solve, classifier, task)


def _pixels(model: backbones.ModelSpec, rows: int) -> jax.ShapeDtypeStruct:
    shape = (parallel.divisible(rows), model.stored_size, model.stored_size, 3)
    return jax.ShapeDtypeStruct(shape, np.uint8, sharding=parallel.by_rows())


def _on_every_device(tree: Any) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=parallel.replicated()), tree)
