"""Writing files whole or not at all, on disk or in a bucket, and naming things by their content."""

import contextlib
import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from etils import epath

from cdfsl_jax.errors import UserError, require

PathLike = str | os.PathLike[str]


def cache_dir(name: str) -> Path:
    """A folder for what can be made again: under $CDFSL_CACHE, or else ~/.cache/cdfsl-jax."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "cdfsl-jax"
    return Path(os.environ.get("CDFSL_CACHE") or default).expanduser().absolute() / name


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[epath.Path]:
    """Yields a scratch path that takes the place of `path` once the block has succeeded."""
    target = epath.Path(path if is_remote(path) else Path(path).resolve())  # through a link, not over it
    require(is_remote(path) or Path(target).is_file() or not target.exists(), f"{path} is not an ordinary file.")
    scratch = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        scratch.replace(target)
    except OSError as error:
        raise UserError(f"Cannot write {target}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            scratch.unlink()


def write(path: PathLike, content: str | bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)


def write_json(path: PathLike, value: Any) -> None:
    write(path, json.dumps(value, indent=1) + "\n")


def write_arrays(path: PathLike, arrays: Mapping[str, Any]) -> None:
    with replacing(path) as scratch, scratch.open("wb") as file:
        np.savez(file, allow_pickle=False, **arrays)


def read_json(path: PathLike) -> Any:
    try:
        return json.loads(epath.Path(path).read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged: {error}.") from error


def read_arrays(path: PathLike, names: tuple[str, ...] | None = None) -> dict[str, np.ndarray]:
    """The arrays of an .npz file, or those of `names` that it has. Pickled objects are refused."""
    content = epath.Path(path).read_bytes()
    require(content.startswith(b"PK"), f"{path} is not an .npz file. Write one with numpy.savez.")
    try:
        with np.load(io.BytesIO(content), allow_pickle=False) as archive:
            return {name: archive[name] for name in archive.files if names is None or name in names}
    except Exception as error:  # zipfile, zlib and NumPy each have their own kinds
        raise UserError(f"Cannot read {path}: {error}. Its arrays must hold numbers or strings.") from error


def require_format(path: PathLike, found: Any, supported: int) -> None:
    require(isinstance(found, int), f"{path} was not written by cdfsl-jax.")
    require(found <= supported, f"{path} has format {found}, and this release reads up to {supported}. Upgrade it.")


def digest(value: Any) -> str:
    """A short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def checksum(arrays: Mapping[str, np.ndarray]) -> str:
    return digest({name: hashlib.sha256(array.tobytes()).hexdigest() for name, array in arrays.items()})
