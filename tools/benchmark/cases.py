"""What is timed: laptop sizes on a CPU, and the papers' sizes on an accelerator."""

import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tools.benchmark import inputs

CONFIGS = ("backbone", "ssl", "protonet", "stylemix", "attention", "stylize", "adda", "contrastive", "simclr")
CONFIGS += ("startup", "dynamic_distillation", "best")
CLASSIFIERS = ("centroid", "cosine", "matching", "ridge", "logistic", "bdcspn", "laplacianshot", "tim", "ptmap")


class Case(NamedTuple):
    name: str
    ours: tuple  # a module of this package, a function in it, and its arguments
    peer: tuple | None
    prepare: Callable[[], object] = lambda: None


def _same(name, function, prepare=lambda: None, **arguments):
    return Case(name, ("ours", function, arguments), ("peer", function, arguments), prepare)


def _networks(accelerator):
    if accelerator:
        sizes = [
            ("resnet18", 1.0, 224, 256),
            ("resnet18", 1.0, 224, 100),
            ("resnet12", 1.0, 84, 256),
            ("resnet12", 1.0, 84, 100),
        ]
    else:
        sizes = [
            ("conv4", 1.0, 32, 128),
            ("conv4", 1.0, 84, 32),
            ("resnet12", 0.25, 32, 128),
            ("resnet18", 1.0, 64, 64),
        ]
    for backbone, width, size, batch in sizes:
        name = f"{backbone}{'' if width == 1 else f' x {width}'}, {size} px, batch {batch}"
        yield name, {"backbone": backbone, "width": width, "size": size, "batch": batch}


def steps(accelerator, scratch):
    for name, network in _networks(accelerator):
        yield _same(name, "bare_step", **network)


def training(accelerator, scratch):
    for name, network in list(_networks(accelerator))[::2]:
        folder, side = str(scratch / f"train{network['size']}"), max(84, network["size"] * 8 // 7)
        prepare = partial(inputs.write_photos, folder, classes=64, count=200 if accelerator else 40, side=side)
        yield _same(name, "train", prepare, folder=folder, steps=400 if accelerator else 80, **network)


def streaming(accelerator, scratch):
    for case in training(accelerator, scratch):
        yield case._replace(ours=("ours", "train", case.ours[2] | {"stream": True}), peer=case.ours)


def objectives(accelerator, scratch):
    for config in CONFIGS:
        arguments = {"config": f"{config}:{'demo,small' if not accelerator else 'miniimagenet'}"}
        yield Case(config, ("ours", "objective_step", arguments), ("ours", "objective_passes", arguments))


def episodes(accelerator, scratch):
    for classifier in CLASSIFIERS:
        yield _same(f"{classifier}, 5-way 5-shot, 640-d", "episodes", classifier=classifier, way=5, shot=5, dim=640)
    yield _same("centroid, 20-way 1-shot, 2048-d", "episodes", classifier="centroid", way=20, shot=1, dim=2048)


def commands(accelerator, scratch):
    network = (
        {"backbone": "resnet12", "width": 1.0, "size": 84}
        if accelerator
        else {"backbone": "conv4", "width": 1.0, "size": 32}
    )
    folder, few = str(scratch / "test"), str(scratch / "few")

    def prepare():
        inputs.write_photos(folder, classes=20, count=600, side=84)
        inputs.write_photos(few, classes=6, count=5, side=84)

    shared = {"prepare": prepare, **network}
    yield _same("eval, 12,000 files, 10,000 episodes", "evaluate", folder=folder, **shared)
    yield _same("embed, 12,000 files", "embed", folder=folder, **shared)
    yield _same("predict, 12,000 files", "predict", support=few, images=folder, **shared)
    yield _same("predict, one file", "predict", support=few, images=f"{folder}/0/0.jpg", **shared)
    yield _same(
        "predict with DINOv2, 30 examples, one file", "predict_dinov2", prepare, support=few, images=f"{folder}/0/0.jpg"
    )
    yield Case(
        "train, the whole demo",
        ("ours", "command", {"arguments": ["train", "ssl", f"--workdir={scratch}/demo"], "warm": False}),
        None,
    )
    finish_the_demo = partial(
        subprocess.run,
        [sys.executable, "-m", "cdfsl_jax.main", "ssl", f"--workdir={scratch}/demo"],
        capture_output=True,
    )
    for verb, out in (("report", "report.html"), ("export", "run.safetensors")):
        arguments = [verb, f"{scratch}/demo", f"--out={scratch}/{out}"]
        yield Case(verb, ("ours", "command", {"arguments": arguments}), None, finish_the_demo)


def clustering(accelerator, scratch):
    for points in (5_000, 50_000, 500_000) if accelerator else (5_000, 50_000):
        arguments = {"points": points}
        yield Case(
            f"{points:,} x 512",
            ("ours", "cluster", arguments),
            ("peer_clustering", "cluster", arguments) if points < 1e5 else None,
        )


GROUPS = {
    "steps": ("the bare training step", "PyTorch", steps),
    "training": ("training from image folders", "PyTorch", training),
    "streaming": ("training with streamed data", "ours, resident", streaming),
    "objectives": ("the last stage's full step", "its bare passes", objectives),
    "episodes": ("10,000 episodes from features", "easyfsl", episodes),
    "commands": ("a whole command", "PyTorch", commands),
    "clustering": ("one round of clustering", "plain DBSCAN", clustering),
}
