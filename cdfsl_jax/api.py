"""The commands as Python functions. `run` is a work directory, an exported file, a model's name or an `Encoder`."""

import dataclasses
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from cdfsl_jax import console, runtime, workdir
from cdfsl_jax.config import loading
from cdfsl_jax.data import cache, folders, sources, splits
from cdfsl_jax.data.images import ImageLike
from cdfsl_jax.data.listing import Listing
from cdfsl_jax.errors import UserError, build
from cdfsl_jax.evaluation.protocol import Protocol
from cdfsl_jax.files import PathLike
from cdfsl_jax.inference import runs, scoring, streaming
from cdfsl_jax.inference.encoder import Encoder
from cdfsl_jax.inference.runs import Run
from cdfsl_jax.inference.streaming import Labeller, Prediction

Images = PathLike | Iterable[ImageLike]  # a file or folder, or several files, folders, PIL images or arrays


@dataclasses.dataclass(frozen=True)
class Trained:
    """A finished run. It serves as `run` in the other functions."""

    workdir: str
    results: dict[str, Any]

    def __fspath__(self) -> str:
        return self.workdir


def train(
    config: str,
    overrides: Mapping[str, Any] | None = None,
    workdir: PathLike | None = None,
    stage_cache: PathLike | None = None,
) -> Trained:
    """Trains or resumes, as in `train("ssl:folders,small", {"data.source": "photos", "data.unlabelled": "scans"})`."""
    from cdfsl_jax import experiment  # Orbax and Grain are slow to import

    runtime.cache_compilations()
    folder, results = experiment.run(loading.load(config, overrides), workdir, stage_cache)
    return Trained(os.fspath(folder), results)


def load(run: Run) -> Encoder:
    """Reads the encoder once, for several calls."""
    runtime.cache_compilations()
    return runs.load(run)


def export(run: PathLike, out: PathLike) -> None:
    """Writes the run as one safetensors file."""
    runs.export(run, out)


def report(run_paths: Sequence[PathLike], out: PathLike) -> None:
    """Compares runs in the form that `out` ends in: .html, .md, .csv or .tex."""
    from cdfsl_jax.reporting import page

    page.write([runs.read_record(run) for run in run_paths], out)


def embed(run: Run, images: Images, classifier: str | None = None) -> Float[np.ndarray, "n dim"]:
    """The features that `classifier`, by default the run's own, reads."""
    listing, encoder = as_listing(images), load(run)
    readout = encoder.feature_readout(classifier or encoder.own_classifier)
    return streaming.read_out_all(encoder, readout, listing, streaming.refuse)[1]


def predict(
    run: Run, support: PathLike, images: Images, classifier: str | None = None, reject: bool = False
) -> list[Prediction]:
    """Labels `images` from the examples in `support/class/`. With `reject`, an unfamiliar image's label is None."""
    examples, listing, encoder = folders.labelled(support), as_listing(images), load(run)
    return list(Labeller.fit(encoder, classifier or encoder.own_classifier, examples).predict(listing, reject))


def evaluate(
    run: Run,
    test: PathLike | None = None,
    support: PathLike | None = None,
    *,
    classifier: str | Sequence[str] | None = None,
    way: int | None = None,
    shot: int | Sequence[int] | None = None,
    query: int | None = None,
    episodes: int | None = None,
    seed: int | None = None,
) -> dict[str, Any]:
    """Few-shot accuracy on `test`, with examples from `support` if given. What is left out is as the run had it."""
    began, encoder = time.monotonic(), load(run)
    protocol = _amended(encoder.protocol, classifier, way, shot, query, episodes)
    seed = encoder.settings.get("seed", 0) if seed is None else seed
    protocol.tasks(seed)
    for name in protocol.classifiers:
        encoder.readout(name)
    listings = {"support": sources.at(os.fspath(support))} if support else {}
    listings["test"] = sources.at(os.fspath(test)) if test else _own_test_set(encoder)
    scoring.require_fit(protocol, *listings.values())
    sets = {name: cache.decoded(listing, encoder.framing) for name, listing in listings.items()}
    scoring.require_fit(protocol, *sets.values())
    seen = int(np.isin(sets["test"].digests, runs.training_digests(run)).sum())
    if seen:
        console.say(
            f"{seen:,} of these {len(sets['test']):,} images were in the training data, which flatters the figures."
        )
    results = [result for result, _ in scoring.score_images(encoder, protocol, seed, *sets.values())]
    data = {name: splits.summary(images) for name, images in sets.items()}
    return _evaluation(results, seed, began, config=encoder.settings, data=data, seen_in_training=seen)


def evaluate_features(
    features: ArrayLike,
    labels: ArrayLike,
    *,
    classifier: str | Sequence[str] | None = None,
    way: int | None = None,
    shot: int | Sequence[int] | None = None,
    query: int | None = None,
    episodes: int | None = None,
    seed: int | None = None,
    adapted: bool = False,
) -> dict[str, Any]:
    """Few-shot accuracy of features from anywhere. `adapted` says that they are a run's adapted features."""
    runtime.cache_compilations()
    began, protocol = time.monotonic(), _amended(Protocol(), classifier, way, shot, query, episodes)
    results, data = scoring.score_features(features, labels, protocol, seed or 0, adapted)
    return _evaluation(results, seed or 0, began, data={"test": data})


def as_listing(images: Images) -> Listing:
    single = isinstance(images, str | os.PathLike | bytes) or not isinstance(images, Iterable)
    several: Any = [images] if single else images
    names: list[str] = []
    in_memory = {}
    for place, image in enumerate(several):
        if isinstance(image, str | os.PathLike):
            names += folders.files_at(image)
        else:
            names.append(f"<image {place}>")
            in_memory[names[-1]] = image
    return Listing("the images", names, None, lambda name: in_memory.get(name, name))


def _own_test_set(encoder: Encoder) -> Listing:
    data = encoder.settings.get("data")
    found = sources.find(build(sources.DataSpec, data, "data"), sources.TEST) if data else None
    if found is None:
        raise UserError("This run has no test images of its own. Give some with --test DIR.")
    return found


def _amended(
    protocol: Protocol, classifier: Any, way: int | None, shot: Any, query: int | None, episodes: int | None
) -> Protocol:
    lists = {
        name: None if value is None else tuple(np.ravel(value).tolist())
        for name, value in (("classifiers", classifier), ("shots", shot))
    }
    changes: dict[str, Any] = {"way": way, "query": query, "episodes": episodes, **lists}
    return dataclasses.replace(protocol, **{name: value for name, value in changes.items() if value is not None})


def _evaluation(results: list[dict[str, Any]], seed: int, began: float, **more: Any) -> dict[str, Any]:
    seconds = {"command_seconds": time.monotonic() - began}
    return {"results": results, "format": workdir.FORMAT, "seed": seed, **more, "time": seconds, **runtime.describe()}
