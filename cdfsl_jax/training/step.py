"""One training step of any stage, as a pure function: views, one shared pass, the objectives' losses, an update."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int, UInt8

from cdfsl_jax import parallel
from cdfsl_jax.data import augment
from cdfsl_jax.data.sources import POOL, SOURCE
from cdfsl_jax.models import backbones, rows
from cdfsl_jax.models.ops import Maps
from cdfsl_jax.objectives.base import Batch, Objective, Scalar, Setup, Step, Tree, View
from cdfsl_jax.training import streams
from cdfsl_jax.training.stage import Recipe, Stage

Resident = Mapping[str, UInt8[Array, "n values"]]  # whole splits on the device, each image a row


class State(NamedTuple):
    encoder: Tree
    heads: Tree
    buffers: Tree
    optimizer: Any


class Drawn(NamedTuple):
    """What one sampler drew."""

    rows: Int[np.ndarray, "batch"]
    labels: Int[np.ndarray, "batch"]
    pixels: UInt8[Array, "padded stored stored 3"] | None  # None when the split is resident


class Inputs(NamedTuple):
    seed: Int[np.ndarray, "3"]  # the run's seed, the stage's number and the step's
    progress: np.float32
    rate: np.float32  # the encoder's learning rate
    drawn: tuple[Drawn, ...]  # in the order of the stage's samplers

    @classmethod
    def at(cls, stage: Stage, progress: float, drawn: Iterable[Drawn], seed: Sequence[int] = (0, 0, 0)) -> Self:
        rate = stage.optimizer.rate(progress)
        return cls(np.array(seed, np.uint32), np.float32(progress), np.float32(rate), tuple(drawn))


def trainable(stage: Stage, state: State) -> Tree:
    heads = {o.name: state.heads[o.name] for o in stage.objectives if o.name in state.heads}
    return {"encoder": stage.trained_part(state.encoder["params"]), "heads": heads}


def begin(recipe: Recipe, stage: Stage, classes: int, pool_size: int, state: State, key: Array) -> State:
    """Adds the heads and buffers of objectives that are new in this stage, and a new optimiser."""
    heads, buffers = dict(state.heads), dict(state.buffers)
    for objective in sorted(stage.objectives, key=lambda objective: len(objective.needs)):
        setup = Setup(recipe.model, state.encoder, heads, classes, pool_size)
        own = streams.key(key, streams.of_objective(objective.name))
        if objective.name not in heads and (head := objective.init_head(own, setup)):
            heads[objective.name] = head
        if objective.name not in buffers and (buffer := objective.init_buffer(setup)):
            buffers[objective.name] = buffer
    state = state._replace(heads=heads, buffers=buffers)
    return state._replace(optimizer=stage.optimizer.direction().init(trainable(stage, state)))


@jax.default_matmul_precision("highest")  # or an accelerator rounds float32 factors to TF32 or bfloat16
def train_step(
    recipe: Recipe, stage: Stage, state: State, resident: Resident, inputs: Inputs
) -> tuple[State, dict[str, Scalar]]:
    key = jax.random.fold_in(jax.random.fold_in(jax.random.key(inputs.seed[0]), inputs.seed[1]), inputs.seed[2])
    batches = _batches(recipe, stage, resident, inputs.drawn, key)
    progress, rate = jnp.asarray(inputs.progress), jnp.asarray(inputs.rate)
    step = Step(
        recipe.model, state.encoder, state.heads, state.buffers, key, progress, batches, {}, {}, recipe.objectives
    )
    for objective in stage.objectives:
        step = step._replace(batches={**step.batches, **objective.edit(_own(step, objective))})
    weights = trainable(stage, state)
    gradients, (encoder, buffers, metrics) = jax.grad(partial(_total_loss, stage, step), has_aux=True)(weights)
    weights, optimizer = stage.optimizer.update(weights, gradients, state.optimizer, rate)
    encoder = {**encoder, "params": {**state.encoder["params"], **weights["encoder"]}}
    metrics["learning_rate"] = rate
    return State(encoder, {**state.heads, **weights["heads"]}, buffers, optimizer), metrics


def _own(step: Step, objective: Objective) -> Step:
    return step._replace(key=streams.key(step.key, streams.of_objective(objective.name)))


def _batches(recipe: Recipe, stage: Stage, resident: Resident, drawn: Sequence[Drawn], key: Array) -> dict[View, Batch]:
    model, augmented, batches = recipe.model, {}, {}
    for view in stage.views:
        index, labels, pixels = drawn[stage.samplers.index(view.sampler)]
        upright = streams.of_augmentation(view)
        if upright not in augmented:
            flat = resident[view.sampler.split][parallel.split_rows(index)] if pixels is None else pixels[: len(index)]
            stored = parallel.split_rows(flat.reshape(len(index), model.stored_size, model.stored_size, 3))
            settings = recipe.augmentations[view.augmentation]
            augmented[upright] = augment.augment(
                streams.key(key, upright), stored, stage.view_size(model), settings, model.dtype
            )
        drawn_turns = jax.random.randint(streams.key(key, streams.of_turns(view)), index.shape, 0, 4)
        turns = drawn_turns if view.turns is None else view.turns
        images = augment.rotate(augmented[upright], turns)
        batches[view] = Batch(images, jnp.asarray(index), jnp.asarray(labels), jnp.broadcast_to(turns, index.shape))
    return batches


def _total_loss(stage: Stage, step: Step, weights: Tree) -> tuple[Scalar, tuple[Tree, Tree, dict[str, Scalar]]]:
    encoder = {**step.encoder, "params": {**step.encoder["params"], **weights["encoder"]}}
    step = step._replace(encoder=encoder, heads={**step.heads, **weights["heads"]})
    for views in _passes(stage):
        outputs, encoder = _encode(stage, step, views)
        features = {view: parallel.split_rows(backbones.pool(step.model, last)) for view, last in outputs.items()}
        step = step._replace(outputs={**step.outputs, **outputs}, features={**step.features, **features})
    total, buffers = jnp.zeros(()), dict(step.buffers)
    metrics: dict[str, Scalar] = {}
    for objective in stage.objectives:
        outcome = objective.loss(_own(step, objective))
        total += objective.weight * outcome.loss
        metrics |= {
            f"{objective.name}/{name}": value for name, value in {"loss": outcome.loss, **outcome.metrics}.items()
        }
        if outcome.buffer is not None:
            buffers[objective.name] = outcome.buffer
    return total, (encoder, buffers, {"loss": total, **metrics})


def _passes(stage: Stage) -> list[list[View]]:
    """The views that share BatchNorm statistics. The encoder keeps those of the last pass."""
    domains = [(SOURCE,), (POOL,)] if stage.batch_norm == "per_domain" else [(SOURCE, POOL)]
    passes = [[view for view in stage.views if view.encode and view.sampler.split in splits] for splits in domains]
    return [views for views in passes if views]


def _encode(stage: Stage, step: Step, views: list[View]) -> tuple[dict[View, backbones.Activation], Tree]:
    layout = parallel.Interleaving(tuple(view.sampler.size for view in views))

    def hook(block: int, maps: Maps) -> Maps:
        for objective in stage.objectives:
            if block in objective.hooked_blocks() and objective.views()[0] in views:
                parts, own = layout.split(maps), views.index(objective.views()[0])
                parts[own] = objective.after_block(_own(step, objective), block, parts[own])
                maps = layout.join(parts)
        return maps

    images = layout.join([step.batches[view].images for view in views])
    key, frozen = streams.key(step.key, streams.of_dropout(views)), stage.batch_norm == "frozen"
    with rows.placed(layout.places()):
        last, encoder = backbones.run_training(step.model, step.encoder, images, key, step.progress, hook, frozen)
    arrays, structure = jax.tree.flatten(last)
    outputs = (jax.tree.unflatten(structure, own) for own in zip(*map(layout.split, arrays), strict=True))
    return dict(zip(views, outputs, strict=True)), encoder
