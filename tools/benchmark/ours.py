"""The product's side of the cases that are not whole commands."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy

import cdfsl_jax
from cdfsl_jax import parallel, runtime, tensor_file
from cdfsl_jax.clustering import pseudo_labels
from cdfsl_jax.config import loading, plan
from cdfsl_jax.data import folders, splits
from cdfsl_jax.evaluation.spec import EvalSpec
from cdfsl_jax.features import embedding
from cdfsl_jax.features.readouts import FrozenEncoder, Plain
from cdfsl_jax.models import backbones
from cdfsl_jax.objectives import Adda, Distillation
from cdfsl_jax.objectives.base import cross_entropy
from cdfsl_jax.training import feed, loop, step
from cdfsl_jax.training.checkpoints import Snapshot
from cdfsl_jax.training.optimizer import Optimizer
from cdfsl_jax.training.stage import Recipe
from tools.benchmark import inputs
from tools.benchmark.worker import Work

_POOL = 20_000


def machine() -> dict[str, Any]:
    return {"accelerator": not parallel.on_cpu(), **runtime.describe()}


def write_network(folder: str, backbone: str, width: float, size: int) -> None:
    """An untrained encoder, and its weights alone for the peers."""
    model = backbones.ModelSpec(backbone, width, size)
    variables = _initial(model)
    cdfsl_jax.Encoder(FrozenEncoder(model, variables), EvalSpec()).save(Path(folder, "encoder.safetensors"))
    safetensors.numpy.save_file(tensor_file.flatten(variables), Path(folder, "weights.safetensors"))


def write_fitted(folder: str, run: str, support: str) -> None:
    cdfsl_jax.fit(run, support, Path(folder, "fitted.safetensors"))


def _initial(model: backbones.ModelSpec) -> backbones.Variables:
    return parallel.to_host(jax.jit(partial(backbones.init, model))(jax.random.key(0)))


def embed(model: str, reference: str) -> Work:
    runtime.keep_freed_memory()
    encoder, given = cdfsl_jax.load(model).frozen, dict(np.load(Path(reference, "reference.npz")))

    def run() -> np.ndarray:
        return embedding.join(embedding.embed_stream(encoder, Plain(), given["pixels"]))

    return Work(run, len(given["pixels"]), inputs.least_cosine(run(), given["features"]))


def _updates(advance: Callable[[Any], tuple[Any, jax.Array]], state: Any, images: int) -> Work:
    """`advance` gives the next state, and the loss."""
    held = [state, None]

    def run() -> None:
        held[:] = advance(held[0])

    for _ in range(inputs.CHECKED_STEPS):
        run()
    return Work(run, images, float(held[1]), lambda: jax.block_until_ready(held))


def _passes(encoder: FrozenEncoder, batch: int, frozen_batch: int = 0, frozen_statistics: bool = False) -> Work:
    """Forward, backward and an SGD update on images that are already on the device."""
    model, variables = encoder.model, encoder.variables
    optimizer = Optimizer(momentum=inputs.MOMENTUM, weight_decay=inputs.WEIGHT_DECAY)
    weights = {"encoder": variables["params"], "heads": inputs.head(backbones.shapes(model)[1])}
    images, labels = inputs.batch(batch + frozen_batch, model.image_size)

    def loss(weights: Any, statistics: Any, images: jax.Array) -> tuple[jax.Array, Any]:
        own, key = {"params": weights["encoder"], "batch_stats": statistics}, jax.random.key(0)
        trained = parallel.split_rows(images[:batch])
        last, updated = backbones.run_training(model, own, trained, key, 0.5, None, frozen_statistics)
        value = cross_entropy(backbones.pool(model, last) @ weights["heads"], labels[:batch])
        teacher = backbones.features(model, jax.lax.stop_gradient(own), images[batch:]).mean() if frozen_batch else 0
        return value, (updated["batch_stats"], teacher)

    @partial(jax.jit, donate_argnums=1)
    def advance(images: jax.Array, state: Any) -> tuple[Any, jax.Array]:
        weights, statistics, moments, _ = state
        (value, (statistics, teacher)), gradients = jax.value_and_grad(loss, has_aux=True)(weights, statistics, images)
        weights, moments = optimizer.update(weights, gradients, moments, inputs.LEARNING_RATE)
        return (weights, statistics, moments, jnp.float32(teacher)), value

    state = weights, variables["batch_stats"], optimizer.direction().init(weights), np.float32(0)
    return _updates(partial(advance, parallel.replicate(images)), parallel.replicate(state), batch)


def bare_step(network: str, batch: int) -> Work:
    runtime.keep_freed_memory()
    return _passes(cdfsl_jax.Encoder.load(Path(network, "encoder.safetensors")).frozen, batch)


def _recipe(config: str, overrides: Mapping[str, Any] | None = None) -> Recipe:
    runtime.keep_freed_memory()
    return plan.make(loading.load(config, overrides)).recipe


def last_step(config: str, overrides: Mapping[str, Any] | None = None, start: str = "") -> Work:
    """A whole step of the config's last stage, with its augmentation, on images that are on the device.

    Its check is the number of weights that it trains, in millions.
    """
    recipe = _recipe(config, overrides)
    state = step.State(cdfsl_jax.load(start).frozen.variables if start else _initial(recipe.model), {}, {}, None)
    for stage in recipe.stages:
        state = jax.jit(partial(step.begin, recipe, stage, inputs.CLASSES, _POOL))(state, jax.random.key(0))
    rng, compiled = np.random.default_rng(0), loop.compiled_step(recipe, stage)
    pixels = parallel.replicate(rng.integers(0, 256, (1000, recipe.model.stored_size**2 * 3), np.uint8))
    drawn = [
        step.Drawn(*rng.integers(0, [[1000], [inputs.CLASSES]], (2, sampler.size), np.int32), None)
        for sampler in stage.samplers
    ]
    given = step.Inputs.at(stage, 0.5, drawn)

    def advance(state: step.State) -> tuple[step.State, jax.Array]:
        state, metrics = compiled(state, dict.fromkeys(stage.splits, pixels), given)
        return state, metrics["loss"]

    millions = sum(weight.size for weight in jax.tree.leaves(step.trainable(stage, state))) / 1e6
    return _updates(advance, parallel.replicate(parallel.to_host(state)), stage.images_a_step)._replace(check=millions)


def last_passes(config: str) -> Work:
    """The encoder's passes in that step, a teacher's included. A stylizer's and attention's count as overhead."""
    recipe = _recipe(config)
    stage, encoder = recipe.stages[-1], FrozenEncoder(recipe.model, _initial(recipe.model))
    frozen = sum(objective.batch for objective in stage.objectives if isinstance(objective, Adda | Distillation))
    return _passes(encoder, stage.images_a_step, frozen, stage.batch_norm == "frozen")._replace(check=None)


def train(network: str, images: str, batch: int, stream: bool = False) -> Work:
    """The steps of `cdfsl train backbone:folders`, through its cache of images and its feed."""
    runtime.keep_freed_memory()
    encoder = cdfsl_jax.Encoder.load(Path(network, "encoder.safetensors"))
    model = encoder.model
    overrides = {f"model.{name}": getattr(model, name) for name in ("backbone", "width", "image_size", "dropout")}
    overrides |= {"model.margin": {32: 1.5, 224: 256 / 224}.get(model.image_size, 1.0)}
    overrides |= {"data.source": images, "stages.pretrain.objectives.supervised.batch": batch}
    recipe = _recipe("backbone:folders", overrides)
    (stage,), listing = recipe.stages, folders.labelled(images)
    data = splits.load({"source": listing}, recipe.model.frame(encoder.reading)).training
    resident, compiled = feed.make_resident(data, 0 if stream else 16), loop.compiled_step(recipe, stage)
    state = loop.opening_state(recipe, data, Snapshot(step.State(encoder.frozen.variables, {}, {}, [])))
    steps = feed.steps(recipe, 0, range(stage.steps), data, resident, {})

    def advance(state: step.State) -> tuple[step.State, jax.Array]:
        state, metrics = compiled(state, resident, next(steps))
        return state, metrics["loss"]

    return _updates(advance, state, batch)._replace(check=None)


def episodes(features: str, **task: Any) -> Work:
    runtime.keep_freed_memory()
    run = partial(cdfsl_jax.evaluate_features, **np.load(Path(features, "features.npz")), **task)
    return Work(run, check=run()["results"][0]["accuracy"])


def cluster(points: int) -> Work:
    features, _ = inputs.features(points, 512, classes=points // 100, noise=2)
    run = partial(pseudo_labels.dbscan, features, pseudo_labels.Dbscan())
    run()
    return Work(run)
