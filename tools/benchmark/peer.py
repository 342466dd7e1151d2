"""PyTorch's side of each case: channels-last, loader workers on every core, and on a GPU bf16 and CUDA graphs.

Training takes the faster of eager and `torch.compile`. The allocator is tuned as the product tunes its own.
"""

import ctypes
import itertools
import os
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from tools.benchmark import inputs, peer_models

GPU = torch.cuda.is_available()
DEVICE, CORES = "cuda" if GPU else "cpu", len(os.sched_getaffinity(0))
torch.backends.cudnn.benchmark = True
for option, value in () if GPU else ((-1, 2**31 - 1), (-4, 0), (-8, 1)):
    ctypes.CDLL(None).mallopt(option, value)


def _wait():
    if GPU:
        torch.cuda.synchronize()


def _with_memory(timing):
    return timing | {"device_gb": torch.cuda.max_memory_allocated() / 1e9 if GPU else 0}


def _placed(images):
    return images.to(DEVICE, non_blocking=True, memory_format=torch.channels_last)


def _autocast():
    return torch.autocast(DEVICE, torch.bfloat16, enabled=GPU)


def _trainer(backbone, width, size, compiled):
    encoder = peer_models.encoder(backbone, width)
    head = torch.nn.Linear(encoder(torch.zeros(2, 3, size, size)).shape[1], 64)
    model = torch.nn.Sequential(encoder, head).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, 0.9, weight_decay=5e-4, nesterov=True, fused=GPU)
    forward = torch.compile(model, mode="reduce-overhead" if GPU else None) if compiled else model

    def step(images, labels):
        optimizer.zero_grad()
        with _autocast():
            loss = functional.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()

    return step


def _faster(timing_of):
    return _with_memory(min(map(timing_of, (False, True)), key=lambda timing: timing["seconds"]))


def bare_step(backbone, width, size, batch):
    images, labels = _placed(torch.rand(batch, 3, size, size)), torch.arange(batch, device=DEVICE) % 64

    def timing(compiled):
        step = _trainer(backbone, width, size, compiled)
        return inputs.steady_steps(lambda: step(images, labels), _wait) | {"images": batch}

    return _faster(timing)


def _to_tensor():
    return transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def train(folder, steps, backbone, width, size, batch):
    crop, jitter = transforms.RandomResizedCrop(size, (0.35, 1)), transforms.ColorJitter(0.4, 0.4, 0.4)
    images = datasets.ImageFolder(
        folder, transforms.Compose([crop, transforms.RandomHorizontalFlip(), jitter, *_to_tensor()])
    )

    def timing(compiled):
        sampler = torch.utils.data.RandomSampler(images, num_samples=batch * (steps + 100))
        batches = iter(DataLoader(images, batch, sampler=sampler, num_workers=CORES, pin_memory=GPU))
        step = _trainer(backbone, width, size, compiled)

        def run(count):
            for pixels, labels in itertools.islice(batches, count):
                step(_placed(pixels), labels.to(DEVICE, non_blocking=True))
            _wait()

        warm_steps = 2 * CORES + 2  # drains what the workers prefetched during compilation
        first, usual = inputs.seconds(lambda: run(warm_steps)), inputs.seconds(lambda: run(steps)) / steps
        return {"seconds": usual, "images": batch, "compile": max(first - warm_steps * usual, 0)}

    return _faster(timing)


def _matching(support, labels, queries):
    """easyfsl's own has LSTMs, which ours does without."""
    cosines = functional.normalize(queries) @ functional.normalize(support).T
    return (10 * cosines).softmax(1) @ functional.one_hot(labels).float()


def _ridge(support, labels, queries):
    """easyfsl has none, so this is the dual solution in plain PyTorch."""
    support, queries = functional.normalize(support), functional.normalize(queries)
    centred, targets = support - support.mean(0), functional.one_hot(labels).float()
    dual = torch.linalg.solve(centred @ centred.T + torch.eye(len(support), device=DEVICE), targets - targets.mean(0))
    return (queries - support.mean(0)) @ (centred.T @ dual) + targets.mean(0)


def _solver(classifier, backbone=None):
    if classifier in ("matching", "ridge"):
        return {"matching": _matching, "ridge": _ridge}[classifier]
    from easyfsl import methods

    names = {"centroid": "PrototypicalNetworks", "cosine": "SimpleShot", "logistic": "Finetune", "bdcspn": "BDCSPN"}
    names |= {"laplacianshot": "LaplacianShot", "tim": "TIM", "ptmap": "PTMAP"}
    method = getattr(methods, names[classifier])(backbone)

    def solve(support, labels, queries):
        method.process_support_set(support, labels)
        return method(queries)

    return solve


def _episode_rows(labels, way, shot):
    rng, members = np.random.default_rng(0), [np.flatnonzero(labels == label) for label in np.unique(labels)]
    while True:
        rows = np.stack(
            [rng.choice(members[c], shot + 15, replace=False) for c in rng.choice(len(members), way, replace=False)]
        )
        yield [*rows[:, :shot].ravel().tolist(), *rows[:, shot:].ravel().tolist()]


def _ten_thousand(solve, episodes, way, shot, for_seconds):
    """The time of 10,000 episodes, scaled from as many as fit in `for_seconds`."""
    labels, truth = (torch.arange(way, device=DEVICE).repeat_interleave(count) for count in (shot, 15))

    def score(items):
        with torch.no_grad():
            return (solve(items[: len(labels)], labels, items[len(labels) :]).argmax(1) == truth).sum().item()

    for _ in range(3):
        score(next(episodes))
    began, done = time.perf_counter(), 0
    while done < 10_000 and time.perf_counter() - began < for_seconds:
        score(next(episodes))
        done += 1
    return (time.perf_counter() - began) * 10_000 / done


def episodes(classifier, way, shot, dim):
    features, labels = inputs.features(12_000, dim, classes=20, noise=4)
    features = torch.tensor(features, device=DEVICE)
    drawn = (features[rows] for rows in _episode_rows(labels, way, shot))
    return _with_memory({"seconds": _ten_thousand(_solver(classifier), drawn, way, shot, for_seconds=3)})


def _frozen(backbone, width):
    return peer_models.encoder(backbone, width).to(DEVICE, memory_format=torch.channels_last).eval()


def _plain(size):
    return transforms.Compose([transforms.Resize(size), transforms.CenterCrop(size), *_to_tensor()])


def _finished():
    """A command is timed from the start of its process."""
    _wait()
    return _with_memory({"seconds": time.time() - float(os.environ["BENCHMARK_BEGAN"])})


def evaluate(folder, backbone, width, size):
    """Embeds every episode anew, as easyfsl's own evaluation does."""
    images, solve = datasets.ImageFolder(folder, _plain(size)), _solver("centroid", _frozen(backbone, width))
    loader = DataLoader(
        images, batch_sampler=_episode_rows(np.array(images.targets), 5, 5), num_workers=CORES, pin_memory=GPU
    )
    start_up = _finished()["seconds"]
    with _autocast():
        seconds = _ten_thousand(solve, (_placed(pixels) for pixels, _ in loader), 5, 5, for_seconds=8)
    return _with_memory({"seconds": start_up + seconds})


@torch.no_grad()
def _features(encoder, path, transform):
    """Features and labels of a folder or of one file."""
    if Path(path).is_file():
        batches, labels = [(transform(Image.open(path).convert("RGB"))[None], None)], [0]
    else:
        images = datasets.ImageFolder(path, transform)
        batches, labels = (
            DataLoader(images, 256 if GPU else 64, num_workers=CORES * (len(images) > 256), pin_memory=GPU),
            images.targets,
        )
    with _autocast():
        return torch.cat([encoder(_placed(pixels)).float() for pixels, _ in batches]), torch.tensor(
            labels, device=DEVICE
        )


def embed(folder, backbone, width, size):
    features, labels = _features(_frozen(backbone, width), folder, _plain(size))
    np.savez(f"{os.environ['BENCHMARK_DIR']}/peer.npz", features=features.cpu(), labels=labels.cpu())
    return _finished()


def _predict(encoder, transform, support, images):
    examples, labels = _features(encoder, support, transform)
    centres = torch.stack([examples[labels == label].mean(0) for label in labels.unique()])
    print(torch.cdist(_features(encoder, images, transform)[0], centres).argmin(1).tolist())
    return _finished()


def predict(support, images, backbone, width, size):
    return _predict(_frozen(backbone, width), _plain(size), support, images)


def predict_dinov2(support, images):
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small").to(DEVICE)
    transform = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), *_to_tensor()])
    return _predict(lambda pixels: model(pixels).pooler_output, transform, support, images)
