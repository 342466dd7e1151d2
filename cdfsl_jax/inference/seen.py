"""The signatures of a run's training images, by which an evaluation counts the test images that training saw."""

from collections.abc import Mapping

import numpy as np
from etils import epath

from cdfsl_jax import console, files, workdir
from cdfsl_jax.data import copies
from cdfsl_jax.data.cache import ImageSet
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.inference.encoder import Encoder
from cdfsl_jax.inference.runs import Run


def write(folder: epath.Path, training: Mapping[str, ImageSet]) -> None:
    files.write_arrays(folder / workdir.TRAINING_DIGESTS, {name: s.signatures for name, s in training.items()})


def read(folder: epath.Path) -> np.ndarray:
    """Signatures, or in a work directory of format 1 the digests of the exact pixels."""
    arrays = list(files.read_arrays(workdir.output(folder, workdir.TRAINING_DIGESTS)).values())
    require(arrays, f"{folder / workdir.TRAINING_DIGESTS} is damaged: it is empty.")
    return np.concatenate(arrays)


def count(run: Run, test: ImageSet) -> int | None:
    """None where it cannot be known: only a work directory has the signatures."""
    if isinstance(run, Encoder) or not (epath.Path(run) / workdir.RUN).exists():
        return None
    try:
        known = read(epath.Path(run))
    except (UserError, OSError) as error:
        console.say(f"{error} The training command makes it again. Until then, images seen in training go uncounted.")
        return None
    if known.ndim == 1:  # finding no exact copy says nothing of re-saved ones
        return int(np.isin(test.digests, known).sum()) or None
    return int((copies.matches(test.signatures, known) >= 0).sum())
