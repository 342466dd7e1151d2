"""What RUN can be: a work directory, an exported file, a fitted classifier, or a pretrained model's folder or name."""

import os

from etils import epath

from cdfsl_jax import files, workdir
from cdfsl_jax.errors import require
from cdfsl_jax.evaluation.spec import EvalSpec
from cdfsl_jax.features.readouts import FrozenEncoder
from cdfsl_jax.inference.encoder import Encoder
from cdfsl_jax.inference.fitted import FittedClassifier
from cdfsl_jax.models.backbones import ModelSpec
from cdfsl_jax.pretrained import catalogue, hub

Run = files.PathLike | Encoder | FittedClassifier

_PUBLISHED_EVALUATION = EvalSpec(classifiers=("cued",))


def load(run: Run) -> Encoder:
    if isinstance(run, Encoder):
        return run
    if isinstance(run, FittedClassifier):
        return run.encoder
    if published := hub.find(os.fspath(run)):
        origin = {"model": {"pretrained": published.name, "revision": published.revision}}
        return Encoder(FrozenEncoder(*catalogue.load(published)), _PUBLISHED_EVALUATION, origin)
    path = epath.Path(run)
    require(path.exists(), f"There is no run at {os.fspath(run)}.")
    return Encoder.load(workdir.output(path, workdir.ENCODER) if path.is_dir() else path)


def describe(location: str) -> tuple[ModelSpec, hub.Published]:
    """The model and its exact origin, without fetching weights."""
    published = hub.find(location)
    return (catalogue.describe(published), published) if published else (load(location).model, hub.Published(location))
