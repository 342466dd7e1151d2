"""One contract that every shipped config keeps."""

import dataclasses
import json
import math
import os
import signal
from pathlib import Path

import jax
import numpy as np
import pytest

import cdfsl_jax
from cdfsl_jax.config import loading, plan
from cdfsl_jax.data.sampling import Shuffled
from cdfsl_jax.models import backbones
from cdfsl_jax.objectives import Objective, Rotation, Supervised
from cdfsl_jax.training import loop, step
from cdfsl_jax.training.interrupts import Interrupted
from cdfsl_jax.training.journal import Journal
from cdfsl_jax.training.optimizer import Optimizer
from cdfsl_jax.training.stage import Stage
from tests import support

CONFIGS = list(loading.shipped())


def test_every_objective_is_in_a_shipped_config():
    used = {name for config in CONFIGS for name in plan.make(loading.load(config)).schedule.objectives}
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
    assert whole.results["results"][0]["accuracy"] > 35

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


@pytest.mark.parametrize("presets", ["demo", "folders", "miniimagenet", "domainnet", "domainnet,small"])
@pytest.mark.parametrize("config", CONFIGS)
def test_every_config_takes_every_preset(config, presets):
    needed = {"folders": {"data.source": "a", "data.unlabelled": "b"}, "miniimagenet": {"data.root": "a"}}
    made = plan.make(loading.load(f"{config}:{presets}", needed.get(presets)))
    assert made.data.preset == presets.split(",")[0]
    assert made.schedule.images_encoded > 0


@pytest.mark.parametrize("config", ["ssl", "attention", "stylemix", "stylize_contrastive", "best"])
def test_full_size_steps_lower_for_the_tpu_in_bfloat16(config, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    schedule, key = plan.make(loading.load(f"{config}:domainnet")).schedule, jax.random.key(0)
    state = step.State(jax.eval_shape(lambda: backbones.init(schedule.model, key)), {}, {}, None)
    for stage in schedule.stages:
        state = jax.eval_shape(lambda state, stage=stage: step.begin(schedule, stage, 64, 5000, state, key), state)
    rows = [jax.ShapeDtypeStruct((sampler.size,), np.int32) for sampler in stage.samplers]
    drawn = tuple(step.Drawn(row, row, jax.ShapeDtypeStruct((row.size, 256, 256, 3), np.uint8)) for row in rows)
    inputs = step.Inputs(np.zeros(3, np.uint32), np.float32(0), drawn)
    text = loop.compiled_step(schedule, stage).trace(state, {}, inputs).lower(lowering_platforms=("tpu",)).as_text()
    assert any("stablehlo.convolution" in line and "bf16" in line for line in text.splitlines())
    assert "callback" not in text


def test_equal_views_share_one_pass():
    s4l = Stage("s4l", 1, (Supervised(batch=8, rotations="all"), Rotation(batch=8, rotations="all")), Optimizer())
    assert s4l.samplers == (Shuffled("source", 8), Shuffled("unlabelled", 8))
    assert s4l.images_a_step == 64


def test_best_passes_no_more_images_than_its_baselines():
    for presets in ("demo", "domainnet", "small"):
        best, *baselines = (
            plan.make(loading.load(f"{n}:{presets}")).schedule.images_encoded for n in ("best", "backbone", "ssl")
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
    assert all(layer["out"].any() for layer in cdfsl_jax.load(run).attention_layers.values())
    (tmp_path / "few").mkdir()
    for shots, name in enumerate("jkl", 1):
        support.copy_images(data / "test" / name, tmp_path / "few" / name, shots)
    together = cdfsl_jax.predict(run, tmp_path / "few", data / "test")
    assert cdfsl_jax.predict(run, tmp_path / "few", data / "test/l/09.png") == [together[29]]
    assert (
        "leave the attention layers out"
        in command("embed", run.workdir, data / "test", "--out", tmp_path / "f.npz").err
    )


def test_stylemix_at_test_time_is_the_centroid_when_it_never_mixes(trained):
    encoder = cdfsl_jax.load(trained)

    def accuracy(p):
        protocol = dataclasses.replace(encoder.protocol, mix_blocks=(1, 2), mix_alpha=5.0, mix_p=p)
        return cdfsl_jax.evaluate(dataclasses.replace(encoder, protocol=protocol), classifier="stylemix")["results"][0][
            "accuracy"
        ]

    assert accuracy(1.0) < accuracy(0.0) == trained.results["results"][0]["accuracy"]
