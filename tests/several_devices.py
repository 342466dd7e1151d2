"""Run with several CPU devices: one step of a config on all of them and on the first alone. Prints a JSON report."""

import json
import sys
from functools import partial

import jax
import numpy as np

from cdfsl_jax import parallel
from cdfsl_jax.config import loading, plan
from cdfsl_jax.models import backbones
from cdfsl_jax.training import loop, step
from tools.compiling import counts

IMAGES, CLASSES = 40, 5


def opening_state(recipe):
    def opening(key):
        state = step.State(backbones.init(recipe.model, key), {}, {}, None)
        for stage in recipe.stages:
            state = step.begin(recipe, stage, CLASSES, IMAGES, state, key)
        return state

    def fill(path, leaf):
        """Random weights, which cost no compilation and leave no gradient at zero."""
        name = jax.tree_util.keystr(path)
        if leaf.dtype != np.float32:
            return np.ones(leaf.shape, leaf.dtype) if "sizes" in name else np.arange(leaf.size, dtype=leaf.dtype)
        values = rng.normal(0, 0.3 * ("optimizer" not in name), leaf.shape) + ("scale" in name)
        return np.float32(1 + values**2 if "variance" in name else values)

    rng = np.random.default_rng(0)
    return jax.tree.map_with_path(fill, jax.eval_shape(opening, jax.random.key(0)))


def advance(recipe, stage, resident):
    """The step's metrics, how it changed the state, and its compiled text."""
    rng, side = np.random.default_rng(0), recipe.model.stored_size
    pixels = rng.integers(0, 256, (IMAGES, side, side, 3), np.uint8)
    load = partial(parallel.load_rows, pixels.__getitem__, row_shape=pixels.shape[1:])
    draws = [rng.integers(0, IMAGES, sampler.size, np.int32) for sampler in stage.samplers]
    drawn = tuple(step.Drawn(rows, rows % CLASSES, None if resident else load(rows)) for rows in draws)
    splits = dict.fromkeys(stage.splits, pixels.reshape(IMAGES, -1)) if resident else {}
    before = opening_state(recipe)
    arguments = parallel.replicate(before), splits, step.Inputs.at(stage, 0.5, drawn, seed=(0, 1, 2))
    compiled = loop.compiled_step(recipe, stage).lower(*arguments).compile()
    after, metrics = parallel.to_host(compiled(*arguments))
    changes = jax.tree.leaves(jax.tree.map(np.subtract, after, before))
    return float(metrics["loss"]), np.concatenate([np.ravel(leaf) for leaf in changes]), compiled.as_text()


def report(config, overrides, resident):
    recipe = plan.make(loading.load(config, overrides)).recipe
    loss, change, text = advance(recipe, recipe.stages[-1], resident)
    with parallel.standing_in(jax.devices()[:1], None):
        alone, change_alone, _ = advance(recipe, recipe.stages[-1], resident)
    return {
        "losses": [loss, alone],
        "difference": float(np.linalg.norm(change - change_alone) / np.linalg.norm(change_alone)),
        "crossing": [[shape, found.origin] for found in counts.collectives(text) for _, shape in found.arrays],
        "weights": [leaf.shape for leaf in jax.tree.leaves(step.trainable(recipe.stages[-1], opening_state(recipe)))],
    }


if __name__ == "__main__":
    print(json.dumps(report(*json.loads(sys.argv[1]))))
