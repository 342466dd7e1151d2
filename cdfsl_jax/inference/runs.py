"""What RUN can be: a work directory, an exported file, or a pretrained model's folder or name."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from cdfsl_jax import files, tensor_file, workdir
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.evaluation.protocol import Protocol
from cdfsl_jax.inference.encoder import Encoder
from cdfsl_jax.pretrained import hub

Run = files.PathLike | Encoder

_HUB_NAME = re.compile(r"(?!runs/)\w[\w-]*/\w[\w.-]*\w(?<!\.safetensors)")


class Record(NamedTuple):
    """What a report shows of a run."""

    name: str
    results: dict[str, Any]
    log: list[dict[str, Any]]
    details: dict[str, np.ndarray]
    stylized: bytes | None


def load(run: Run) -> Encoder:
    if isinstance(run, Encoder):
        return run
    path, name = epath.Path(run), os.fspath(run)
    if not path.exists():
        # A mistyped path must not be sent to the hub.
        require(_HUB_NAME.fullmatch(name) and not path.parent.exists(), f"There is no run at {name}.")
        return Encoder(*hub.from_hub(name), Protocol(classifiers=("logistic",)))
    if (path / hub.CONFIG).exists():
        return Encoder(*hub.from_folder(Path(name)), Protocol(classifiers=("logistic",)))
    return Encoder.load(_finished(path, workdir.ENCODER) if path.is_dir() else path)


def _finished(folder: epath.Path, name: str) -> epath.Path:
    if not (folder / name).exists():
        require((folder / workdir.RUN).exists(), f"{folder} is not a work directory: it has no {name}.")
        require(False, f"{folder} has no {name} yet. Run its training command again to finish it.")
    return folder / name


def read_record(run: files.PathLike) -> Record:
    path = epath.Path(run)
    require(path.exists(), f"There is no run at {path}. A report needs work directories or exported runs.")
    if not path.is_dir():
        tree, header = tensor_file.load(path)
        require(
            "results" in header, f"{path} holds no results. Give the work directory, or a file from `cdfsl export`."
        )
        return Record(path.stem, header["results"], header["log"], tree.get("details", {}), None)
    results = workdir.read_versioned(_finished(path, workdir.RESULTS))
    try:
        log = [json.loads(line) for line in _finished(path, workdir.METRICS).read_text().splitlines()]
    except json.JSONDecodeError as error:
        raise UserError(f"{path / workdir.METRICS} is damaged: {error}.") from error
    stylized = (path / workdir.STYLIZED).read_bytes() if results["stylizer"] else None
    name = path.name if path.name not in ("", "..") else Path(path).resolve().name
    return Record(name, results, log, files.read_arrays(_finished(path, workdir.DETAILS)), stylized)


def export(run: files.PathLike, out: files.PathLike) -> None:
    """The encoder and its figures in one file. None of the user's pictures goes in."""
    path, (tree, header) = epath.Path(run), load(run).as_tree_and_header()
    if (path / workdir.RESULTS).exists() or (path.is_file() and "results" in tensor_file.load(path)[1]):
        record = read_record(run)
        header |= {"results": record.results, "log": record.log}
        tree["details"] = {name: array for name, array in record.details.items() if name == "correct"}
    tensor_file.save(out, tree, header)


def training_digests(run: Run) -> np.ndarray:
    """Of the images that a work directory's encoder was trained on."""
    if isinstance(run, Encoder) or not (path := epath.Path(run) / workdir.TRAINING_DIGESTS).exists():
        return np.zeros(0, np.uint64)
    return np.concatenate(list(files.read_arrays(path).values()))
