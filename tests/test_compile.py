"""What the compiled programs do, short of running them on an accelerator. `make compile` uses the GPU compiler."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from cdfsl_jax import parallel
from cdfsl_jax.config import loading
from tests import support
from tools import compile_for
from tools.compiling import counts, programs

ROOT = Path(__file__).parents[1]
CONFIGS = loading.from_scratch()


def lowered(config, stage, overrides, monkeypatch):
    monkeypatch.setattr(parallel, "on_cpu", lambda: False)
    program = programs.of(programs.Job(config, overrides, pool=5000))[f"train {stage}"]
    return program().lower(lowering_platforms=("tpu",)).as_text()


def products(text, kind="convolution|dot_general"):
    """The type of each product's factors, and whether it asks for full precision."""
    lines = [line for line in text.splitlines() if re.search(rf"stablehlo\.({kind})", line)]
    return {(re.search(r": \(tensor<(?:\d+x)*(\w+)>", line)[1], "HIGHEST" in line) for line in lines}


def distinct_stages():
    """Every stage of every shipped config, but only once if several configs have it."""
    found = {}
    for config in CONFIGS:
        settings = loading.load(f"{config}:domainnet")
        for name, stage in settings["stages"].items():
            found.setdefault(json.dumps([stage, settings["augment"], settings["model"]]), (config, name))
    return list(found.values())


@pytest.mark.parametrize(("config", "stage"), distinct_stages())
def test_every_stage_lowers_for_the_tpu_with_bfloat16_convolutions_and_true_float32(config, stage, monkeypatch):
    text = lowered(f"{config}:domainnet", stage, {}, monkeypatch)
    assert "callback" not in text
    assert {kind for kind, _ in products(text, "convolution")} == {"bf16"}
    assert ("f32", False) not in products(text)


def test_precision_float32_means_float32_in_every_product(monkeypatch):
    text = lowered("best:folders,small", "pretrain", {"model.precision": "float32"}, monkeypatch)
    assert products(text) == {("f32", True)}


def test_another_rate_or_length_is_the_same_program(monkeypatch):
    changes = {"stages.pretrain.optimizer.learning_rate": 0.037, "stages.pretrain.steps": 77}
    usual, changed = (lowered("backbone:folders,small", "pretrain", keys, monkeypatch) for keys in ({}, changes))
    assert hash(usual) == hash(changed)  # pytest would take minutes to print the texts' difference


def test_tilting_gathers_no_pixels(monkeypatch):
    text = lowered("best:folders,small", "pretrain", {}, monkeypatch)
    assert not re.findall(r"stablehlo\.gather.*tensor<\d+x32x32x", text)


def test_the_contrastive_step_scatters_only_its_batch(monkeypatch):
    text = lowered("contrastive:folders,small", "cluster", {}, monkeypatch)
    updates = re.findall(r'"stablehlo\.scatter".*?\}\) : \(\S+, \S+, tensor<(\d+)', text, re.DOTALL)
    assert set(updates) == {"128"}


def on_four_devices(config, changes, resident):
    """Maps are at least 3 px on a side, and no batch divides by four."""
    overrides = (
        support.shrinking(loading.load(config)) | {"model.image_size": 48, "model.precision": "float32"} | changes
    )
    overrides |= {key: "sgd" for key in loading.flatten(loading.load(config)) if key.endswith("optimizer.name")}
    command = [sys.executable, "-m", "tests.several_devices", json.dumps([config, overrides, resident])]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    found = json.loads(finished.stdout)
    assert found["losses"][0] == pytest.approx(found["losses"][1], rel=1e-4)
    assert found["difference"] < 2e-3
    weights = [sorted(shape) for shape in found["weights"]]
    assert any(sorted(shape) in weights for shape, _ in found["crossing"])
    return [(shape, origin) for shape, origin in found["crossing"] if sorted(shape) not in weights]


def are_maps(shape):
    """Features, statistics and an episode's distances have fewer long axes."""
    return sum(side >= 3 for side in shape[-3:]) == 3 and len(shape) >= 4 and shape[-3] == shape[-2]


@pytest.mark.parametrize(
    ("config", "changes", "resident"),
    [
        ("best", {"model.dropout": 0.2}, False),
        ("ssl", {"stages.episodic.steps": 0, "stages.pretrain.objectives.supervised.batch": 8}, True),
        ("stylize", {f"stages.{name}.steps": 0 for name in ("pretrain", "episodic")}, False),
        ("stylize_contrastive", {}, True),
        ("stylemix", {"stages.episodic.objectives.stylemix.p": 1}, False),
        ("dynamic_distillation", {}, False),
    ],
)
def test_no_images_or_maps_cross_devices_and_the_step_is_one_devices(config, changes, resident):
    crossing = on_four_devices(f"{config}:demo", changes, resident)
    assert [found for found in crossing if are_maps(found[0]) or math.prod(found[0]) > 2000] == []


def test_attention_moves_only_the_supports_last_maps():
    crossing = on_four_devices("attention:demo", {}, False)
    assert max(math.prod(shape) for shape, _ in crossing if are_maps(shape)) <= 16 * 3 * 3 * 8


PROGRAM = """
%body (p: f32[8]) -> f32[8] {
  %p = f32[8]{0} parameter(0)
  ROOT %summed = f32[8]{0} all-reduce(%p), to_apply=%add
}

ENTRY %main (x: bf16[4,10]) -> bf16[4,20] {
  %x = bf16[4,10]{1,0} parameter(0)
  %conv = (bf16[4,20]{1,0}, u8[0]{0}) fusion(%x, /*index=5*/%x), kind=kCustom, calls=%conv_fprop.2_fusion_comp
  %y = bf16[4,20]{1,0} get-tuple-element(%conv), index=0
  %mask = pred[4,20]{1,0} fusion(%y), kind=kLoop, calls=%compare
  %start = (bf16[4,20]{1,0}, bf16[8,20]{1,0}) all-gather-start(%y), dimensions={0}
  ROOT %done = bf16[8,20]{1,0} all-gather-done(%start)
}
"""


def test_counts_of_a_small_program():
    kernels = [(kernel.name, kernel.is_convolution, moved) for kernel, moved in counts.kernels(PROGRAM)]
    assert kernels == [("%conv", True, 320), ("%mask", False, 240), ("%start", False, 640)]
    assert [found.bytes for found in counts.collectives(PROGRAM)] == [32, 320]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["ssl", "--devices=0"], "devices must be above 0"),
        (["ssl", "--pool=0"], "pool must be above 0"),
        (["ssl", "--budget=2"], "Unknown argument '--budget=2'"),
    ],
)
def test_compile_for_refuses_bad_options(arguments, message, capsys):
    assert compile_for.main(arguments) == 1
    assert message in capsys.readouterr().err


def test_a_compiler_abort_is_a_message(tmp_path, capsys):
    (tmp_path / "aborting.py").write_text("import os\nos.abort()")
    assert compile_for.main([str(tmp_path / "aborting.py")]) == 1
    assert "aborted on" in capsys.readouterr().err
