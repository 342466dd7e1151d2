"""Checking an output file before the work that would fill it: it replaces only an earlier output of its own kind."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from etils import epath

from cdfsl_jax import files, workdir
from cdfsl_jax.errors import require


class Kind(NamedTuple):
    name: str
    marks: dict[str, bytes]  # for each ending, a pattern that such a file has near its start


FEATURES = Kind("a features file", {".npz": rb"(?s)\APK.{28}features\.npy"})
EXPORT = Kind(
    "an exported encoder", {".safetensors": rb'"header":"\{\\"model\\"', ".onnx": rb"(?s)\A\x08.\x12\tcdfsl-jax"}
)
FITTED = Kind("a fitted classifier", {".safetensors": rb'"header":"\{\\"fitted\\"'})
SCORES = Kind("a page of scores", {".html": rb"<title>Classifier scores"})
REPORT = Kind(
    "a report",
    {
        ".html": rb"<title>Few-shot report",
        ".md": rb"\A\| run \| (classifier|method) \|",
        ".csv": rb"\Arun,classifier,task,",
        ".tex": rb"\A\\begin\{tabular\}\{l+\}\nrun & ",
    },
)
_START = 2**20


def check(path: files.PathLike, kind: Kind, inputs: Iterable[object] = ()) -> None:
    target = epath.Path(path)
    require(not target.is_dir(), f"{path} is a folder. Name a file.")
    ending = target.suffix.lower()
    require(ending in kind.marks, f"{path} would be {kind.name}, so its name must end in {' or '.join(kind.marks)}.")
    if not files.is_remote(path):
        _check_local(Path(path), [given for given in inputs if isinstance(given, str | os.PathLike)])
    if target.exists() and target.stat().length:
        require(
            looks_like(path, kind, ending),
            f"{path} exists, and is not {kind.name}. Choose another name, or move that file away.",
        )


def looks_like(path: files.PathLike, kind: Kind, ending: str) -> bool:
    with epath.Path(path).open("rb") as file:
        return bool(re.search(kind.marks[ending], file.read(_START)))


def _check_local(path: Path, inputs: list[files.PathLike]) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    require(folder.is_dir() and os.access(folder, os.W_OK), f"Cannot write {path}: {folder} is not a writable folder.")
    if path.exists():
        require(path.is_file(), f"{path} is not an ordinary file.")
        for given in inputs:
            require(not (Path(given).exists() and path.samefile(given)), f"{path} is an input. Choose another name.")
        real = path.resolve()
        of_a_run = real.name == workdir.ENCODER and (real.parent / workdir.RUN).exists()
        require(not of_a_run, f"{path} is the encoder of a run. Choose another name.")
