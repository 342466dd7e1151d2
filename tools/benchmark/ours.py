"""The product's side of each case."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import cdfsl_jax
from cdfsl_jax import parallel, runtime
from cdfsl_jax.clustering import pseudo_labels
from cdfsl_jax.config import loading, plan
from cdfsl_jax.evaluation.spec import EvalSpec
from cdfsl_jax.features.readouts import FrozenEncoder
from cdfsl_jax.models import backbones, layers
from cdfsl_jax.objectives import Adda, Distillation
from cdfsl_jax.objectives.base import cross_entropy
from cdfsl_jax.training import loop, step
from cdfsl_jax.training.optimizer import Optimizer
from tools.benchmark import inputs

runtime.keep_freed_memory()
KEY, CLASSES, POOL = jax.random.key(0), 64, 20_000


def machine():
    about = runtime.describe()
    return {"accelerator": not parallel.on_cpu(), "description": json.dumps(about)}


def _with_memory(timing):
    return timing | {"device_gb": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9}


def _time_updates(advance, state, *arguments):
    held = [state]

    def once():
        held[0] = advance(held[0], *arguments)

    return _with_memory(inputs.steady_steps(once, lambda: jax.block_until_ready(held)))


def _time_passes(model, batch, frozen_batch=0, frozen_statistics=False):
    """Forward, backward and an SGD update on images that are already on the device."""
    variables, optimizer = jax.jit(partial(backbones.init, model))(KEY), Optimizer(learning_rate=1e-3)
    weights = {"encoder": variables["params"], "heads": layers.init_mlp(KEY, (backbones.shapes(model)[1], CLASSES))}

    def loss(weights, statistics, images):
        encoder = {"params": weights["encoder"], "batch_stats": statistics}
        last, updated = backbones.run_training(model, encoder, images[:batch], KEY, 0.5, None, frozen_statistics)
        value = cross_entropy(layers.mlp(weights["heads"], backbones.pool(model, last)), jnp.arange(batch) % CLASSES)
        teacher = (
            backbones.features(model, jax.lax.stop_gradient(encoder), images[batch:]).mean() if frozen_batch else 0
        )
        return value, (updated["batch_stats"], teacher)

    @partial(jax.jit, donate_argnums=0)
    def advance(state, images):
        weights, statistics, moments, _ = state
        gradients, (statistics, teacher) = jax.grad(loss, has_aux=True)(weights, statistics, images)
        weights, moments = optimizer.update(weights, gradients, moments, 0.5)
        return weights, statistics, moments, jnp.float32(teacher)

    images = jax.random.uniform(KEY, (batch + frozen_batch, model.image_size, model.image_size, 3))
    state = weights, variables["batch_stats"], optimizer.direction().init(weights), jnp.float32(0)
    return _time_updates(advance, state, images) | {"images": batch}


def bare_step(backbone, width, size, batch):
    return _time_passes(backbones.ModelSpec(backbone, width, size), batch)


def _recipe(config):
    return plan.make(loading.load(config)).recipe


def objective_step(config):
    recipe = _recipe(config)
    state = step.State(jax.jit(partial(backbones.init, recipe.model))(KEY), {}, {}, None)
    for stage in recipe.stages:
        state = jax.jit(partial(step.begin, recipe, stage, CLASSES, POOL))(state, KEY)
    rng, advance = np.random.default_rng(0), loop.compiled_step(recipe, stage)
    pixels = parallel.replicate(rng.integers(0, 256, (1000, recipe.model.stored_size**2 * 3), np.uint8))
    drawn = [
        step.Drawn(*rng.integers(0, [[1000], [CLASSES]], (2, sampler.size), np.int32), None)
        for sampler in stage.samplers
    ]
    arguments = dict.fromkeys(stage.splits, pixels), step.Inputs(np.zeros(3, np.uint32), np.float32(0.5), tuple(drawn))
    state = parallel.replicate(parallel.to_host(state))
    return _time_updates(lambda *given: advance(*given)[0], state, *arguments) | {"images": stage.images_a_step}


def objective_passes(config):
    """The encoder's passes alone, a teacher's included. A stylizer's and attention's count as overhead."""
    recipe = _recipe(config)
    stage = recipe.stages[-1]
    frozen = sum(objective.batch for objective in stage.objectives if isinstance(objective, Adda | Distillation))
    return _time_passes(recipe.model, stage.images_a_step, frozen, stage.batch_norm == "frozen")


def train(folder, steps, backbone, width, size, batch, stream=False):
    """`cdfsl train`, timed from its own log once the step is compiled and logging has begun."""
    overrides = {"data.source": folder, "data.device_gigabytes": 0 if stream else 16, "model.dropout": 0}
    overrides |= {"model.backbone": backbone, "model.width": width, "model.image_size": size}
    overrides |= {"model.margin": {32: 1.5, 224: 256 / 224}.get(size, 1.0)}
    overrides |= {"stages.pretrain.steps": steps, "stages.pretrain.objectives.supervised.batch": batch}
    with tempfile.TemporaryDirectory() as workdir:
        total = cdfsl_jax.train("backbone:folders", overrides, workdir).results["time"]["training_seconds"]
        _, first, *_, last, _ = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
    usual = (last["time"] - first["time"]) / (last["step"] - first["step"])
    return _with_memory({"seconds": usual, "images": batch, "compile": max(total - steps * usual, 0)})


def episodes(classifier, way, shot, dim):
    features, labels = inputs.features(12_000, dim, classes=20, noise=4)
    work = partial(cdfsl_jax.evaluate_features, features, labels, classifier=classifier, way=way, shot=shot)
    return _with_memory(inputs.steady(work, repeats=1 if classifier == "tim" else 3))


def cluster(points):
    features, _ = inputs.features(points, 512, classes=points // 100, noise=2)
    return _with_memory({"seconds": inputs.seconds(lambda: pseudo_labels.dbscan(features, pseudo_labels.Dbscan()))})


def command(arguments, warm=True):
    """From starting Python to its exit. Compilations are cached by a first run, but decoded images are not."""

    def run():
        subprocess.run([Path(sys.executable).with_name("cdfsl"), *arguments], check=True, stdout=subprocess.DEVNULL)

    first = inputs.seconds(run)
    if not warm:
        return {"seconds": first}
    shutil.rmtree(Path(os.environ["CDFSL_CACHE"], "images"), ignore_errors=True)
    usual = inputs.seconds(run)
    return {"seconds": usual, "compile": max(first - usual, 0)}


def _encoder_file(backbone, width, size):
    model, path = backbones.ModelSpec(backbone, width, size), f"{os.environ['BENCHMARK_DIR']}/encoder.safetensors"
    variables = parallel.to_host(jax.jit(partial(backbones.init, model))(KEY))
    cdfsl_jax.Encoder(FrozenEncoder(model, variables), EvalSpec()).save(path)
    return path


def evaluate(folder, **network):
    return command(["eval", _encoder_file(**network), "--test", folder, "--shot", "5"])


def embed(folder, **network):
    return command(["embed", _encoder_file(**network), folder, "--out", f"{os.environ['BENCHMARK_DIR']}/features.npz"])


def predict(support, images, **network):
    return command(["predict", _encoder_file(**network), "--support", support, images])


def predict_dinov2(support, images):
    return command(["predict", "facebook/dinov2-small", "--support", support, images])
