"""One contract that every shipped config keeps."""

import dataclasses
import json
import math
import os
import signal
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import cdfsl_jax
from cdfsl_jax.config import loading, plan
from cdfsl_jax.data.augment import Augmentation
from cdfsl_jax.data.sampling import Shuffled
from cdfsl_jax.models import backbones
from cdfsl_jax.objectives import Objective, Rotation, Supervised
from cdfsl_jax.training import loop, step
from cdfsl_jax.training.interrupts import Interrupted
from cdfsl_jax.training.journal import Journal
from cdfsl_jax.training.optimizer import Optimizer
from cdfsl_jax.training.stage import Recipe, Stage
from tests import support

CONFIGS = loading.from_scratch()


def test_every_objective_is_in_a_shipped_config():
    used = {name for config in CONFIGS for name in plan.make(loading.load(config)).recipe.objectives}
    assert used == {name for name, kind in Objective.kinds.items() if kind.__module__.startswith("cdfsl_jax")}


@pytest.mark.parametrize("config", CONFIGS)
def test_trains_resumes_exactly_and_predicts(config, data, tmp_path, monkeypatch):
    def train(name):
        return cdfsl_jax.train(f"{config}:folders,small", support.tiny(config, data), tmp_path / name)

    whole = train("whole")
    stages = whole.results["config"]["stages"]
    log = [json.loads(line) for line in Path(whole, "metrics.jsonl").read_text().splitlines()]
    assert {line["stage"] for line in log} == set(stages)
    assert all(math.isfinite(line["loss"]) for line in log if "loss" in line)

    # Ctrl-C within the last stage, once its memories and teachers have begun to change.
    last, read = max(stages, key=lambda name: stages[name]["order"]), loop._StageRun._read_metrics

    def interrupt(run, leave):
        if (run.stage.name, run.step, bool(leave)) == (last, 3, True):
            os.kill(os.getpid(), signal.SIGINT)
        read(run, leave)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(loop._StageRun, "_read_metrics", interrupt)
        train("resumed")
    observed = []
    monkeypatch.setattr(Journal, "observe", lambda _, metrics: observed.append(metrics))
    assert train("resumed").results["results"] == whole.results["results"]
    assert len(observed) == 3
    support.assert_same_weights(whole.workdir, tmp_path / "resumed")

    together = cdfsl_jax.predict(whole, data / "test", data / "test/k")
    assert cdfsl_jax.predict(whole, data / "test", data / "test/k/07.png") == [together[7]]
    assert sum(prediction.label == "k" for prediction in together) >= 5


@pytest.fixture(scope="session")
def textures(tmp_path_factory):
    root = tmp_path_factory.mktemp("textures")
    for seed, split in enumerate(("source", "unlabelled", "test")):
        support.write_textures(root / split, 25, seed)
    return root


@pytest.mark.parametrize(("config", "backbone"), [*((config, "conv4") for config in CONFIGS), ("backbone", "vit_tiny")])
def test_beats_its_own_untrained_encoder(config, backbone, textures, tmp_path):
    """Read by the centroid, so that the gain is the encoder's. A last stage that can learn alone must do so."""
    stages = plan.make(loading.load(config)).recipe.stages
    learner = stages[0] if config in ("adda", "ssl") else stages[-1]  # ssl's last stage is protonet's
    changes = {"eval.classifiers": "centroid", "eval.episodes": 300, "stages.pretrain.steps": 0}
    own = {"steps": 800, "optimizer.name": "adam", "optimizer.learning_rate": 0.005, "optimizer.schedule": "cosine"}
    own |= {f"objectives.{each.name}.batch": 16 for each in learner.objectives if hasattr(each, "batch")}
    changes |= {f"stages.{learner.name}.{key}": value for key, value in own.items()}
    changes |= {"stages.decoder.steps": 200} if "decoder" in (stage.name for stage in stages) else {}
    changes |= {"stages.cluster.objectives.contrastive.round_steps": 200} if learner.name == "cluster" else {}
    if backbone != "conv4":
        changes |= {"model.backbone": backbone, "model.network.depth": 2, "model.network.patch": 4}
        changes |= {"stages.pretrain.optimizer.learning_rate": 1e-3}

    def accuracy(budget):
        overrides = support.tiny(config, textures, budget=budget, **changes)
        return cdfsl_jax.train(f"{config}:folders,small", overrides, tmp_path / str(budget)).results["results"][0][
            "accuracy"
        ]

    untrained, learnt = accuracy(0), accuracy(1)
    assert untrained < 55 and learnt > untrained + 20


@pytest.mark.parametrize("presets", ["demo", "folders", "miniimagenet", "domainnet", "domainnet,small"])
@pytest.mark.parametrize("config", CONFIGS)
def test_every_config_takes_every_preset(config, presets):
    needed = {"folders": {"data.source": "a", "data.unlabelled": "b"}, "miniimagenet": {"data.root": "a"}}
    made = plan.make(loading.load(f"{config}:{presets}", needed.get(presets)))
    assert made.data.preset == presets.split(",")[0]
    assert made.recipe.images_encoded > 0


def test_equal_views_share_one_pass():
    s4l = Stage("s4l", 1, (Supervised(batch=8, rotations="all"), Rotation(batch=8, rotations="all")), Optimizer())
    assert s4l.samplers == (Shuffled("source", 8), Shuffled("unlabelled", 8))
    assert s4l.images_a_step == 64


def test_best_passes_no_more_images_than_its_baselines():
    for presets in ("demo", "domainnet", "small"):
        best, *baselines = (
            plan.make(loading.load(f"{n}:{presets}")).recipe.images_encoded for n in ("best", "backbone", "ssl")
        )
        assert best <= min(baselines)


def test_new_rounds_of_clusters_compile_nothing(data, tmp_path, monkeypatch):
    traces, original = [], step._total_loss
    monkeypatch.setattr(step, "_total_loss", lambda stage, *rest: traces.append(stage.name) or original(stage, *rest))
    changes = {"stages.cluster.steps": 12, "stages.cluster.objectives.contrastive.round_steps": 2, "budget": 1}
    run = cdfsl_jax.train("contrastive:folders,small", support.tiny("contrastive", data, **changes), tmp_path)
    rounds = [
        line
        for line in map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        if "round/clusters" in line
    ]
    assert [line["step"] for line in rounds] == [0, 2, 4, 6, 8, 10]
    assert len({(line["round/clusters"], line["round/outliers"]) for line in rounds}) > 1
    assert traces == ["pretrain", "cluster"]


def test_attention_in_every_place_predicts_each_query_alone(data, tmp_path, command):
    own = "stages.episodic.objectives.attention"
    changes = {
        f"{own}.blocks": "2,4",
        f"{own}.variants": "support,prototypes,query",
        "stages.episodic.optimizer.head_rate": 30,
    }
    run = cdfsl_jax.train("attention:folders,small", support.tiny("attention", data, **changes), tmp_path / "run")
    assert [result["classifier"] for result in run.results["results"]] == ["attention", "centroid"]
    assert all(layer["out"].any() for layer in cdfsl_jax.load(run).frozen.heads["attention"].values())
    (tmp_path / "few").mkdir()
    for shots, name in enumerate("jkl", 1):
        support.copy_images(data / "test" / name, tmp_path / "few" / name, shots)
    together = cdfsl_jax.predict(run, tmp_path / "few", data / "test")
    assert cdfsl_jax.predict(run, tmp_path / "few", data / "test/l/09.png") == [together[29]]
    assert (
        "These are the plain features" in command("embed", run.workdir, data / "test", "--out", tmp_path / "f.npz").err
    )


def test_stylemix_at_test_time_is_the_centroid_when_it_never_mixes(trained):
    chosen = [f"stylemix:blocks=1,2,alpha=5,p={p}" for p in (1, 0)]
    always, never = (result["accuracy"] for result in cdfsl_jax.evaluate(trained, classifier=chosen)["results"])
    assert always < never == trained.results["results"][0]["accuracy"]


def test_per_domain_batch_norm_normalises_each_domain_alone_and_keeps_the_pools_statistics():
    """The pool is far darker than the source, so the first layer's running mean shows which of them it saw."""
    model, views = backbones.ModelSpec("conv4", 0.125, 16), Rotation(batch=8, rotations="one")
    rng, key = np.random.default_rng(0), jax.random.key(0)
    pixels = {
        "source": rng.integers(200, 256, (8, 768), np.uint8),
        "unlabelled": rng.integers(0, 50, (8, 768), np.uint8),
    }

    def after_a_step(objective, batch_norm):
        stage = Stage("only", 1, (objective,), Optimizer(), batch_norm)
        recipe = Recipe(model, {"weak": Augmentation()}, (stage,), 0)
        state = step.begin(recipe, stage, 2, 8, step.State(backbones.init(model, key), {}, {}, None), key)
        drawn = (step.Drawn(np.arange(8), np.zeros(8, int), None),) * len(stage.samplers)
        inputs = step.Inputs.at(stage, 0.5, drawn)
        state, metrics = jax.jit(partial(step.train_step, recipe, stage))(state, pixels, inputs)
        return state.encoder["batch_stats"]["block1"]["bn1"]["mean"], float(metrics["loss"])

    (_, source_loss), (pool_mean, pool_loss) = (
        after_a_step(dataclasses.replace(views, domains=(domain,)), "joint") for domain in pixels
    )
    mean, loss = after_a_step(views, "per_domain")
    np.testing.assert_allclose(mean, pool_mean, atol=1e-6)
    assert loss == pytest.approx((source_loss + pool_loss) / 2, rel=1e-5)
    assert not np.allclose(after_a_step(views, "joint")[0], pool_mean, atol=0.01)
    assert not after_a_step(views, "frozen")[0].any()


def test_a_step_that_runs_out_of_memory_names_the_keys_to_lower(command, data, tmp_path, monkeypatch):
    def exhaust(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 bytes.")

    monkeypatch.setattr(loop, "compiled_step", lambda *_: exhaust)
    finished = command(*support.train_arguments("ssl", support.tiny("ssl", data), tmp_path))
    finished.refused("out of memory in the pretrain stage", "--config.stages.pretrain.objectives.rotation.batch")
