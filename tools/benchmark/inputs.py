"""Inputs and a stopwatch for both sides. Neither JAX nor PyTorch is imported here."""

import statistics
import time
from pathlib import Path

import numpy as np
from PIL import Image


def write_photos(folder, classes, count, side):
    """JPEGs with about a photo's detail, and so its decoding cost."""
    rng = np.random.default_rng(0)
    for label in range(0 if Path(folder).exists() else classes):
        Path(folder, str(label)).mkdir(parents=True)
        for number in range(count):
            coarse = Image.fromarray(rng.integers(0, 256, (side // 4, side // 4, 3), np.uint8))
            coarse.resize((side, side)).save(Path(folder, str(label), f"{number}.jpg"), quality=90)


def features(points, dim, classes, noise):
    """Non-negative, like a network's, and in loose classes."""
    rng = np.random.default_rng(0)
    labels, centres = np.arange(points) % classes, rng.standard_normal((classes, dim), np.float32)
    rows = rng.standard_normal((points, dim), np.float32)
    rows *= noise
    rows += centres[labels]
    np.maximum(rows, 0, out=rows)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return rows, labels


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def steady(work, repeats=5):
    """The median time of `work`, and how much longer its first call took."""
    first = seconds(work)
    usual = statistics.median(seconds(work) for _ in range(repeats))
    return {"seconds": usual, "compile": max(first - usual, 0)}


def steady_steps(step, wait):
    """The same for one step of a queue of them, timed in runs of about half a second."""

    def run(count):
        for _ in range(count):
            step()
        wait()

    first = seconds(lambda: run(1))
    run(2)
    count = max(1, round(0.5 / seconds(lambda: run(1))))
    usual = statistics.median(seconds(lambda: run(count)) for _ in range(7)) / count
    return {"seconds": usual, "compile": max(first - usual, 0)}
