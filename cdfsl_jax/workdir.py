"""A run's folder: its files, its default name, and keeping other runs out of it."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock
import jax
from etils import epath
from flax import traverse_util

from cdfsl_jax import files, hosts
from cdfsl_jax.errors import UserError, abridged, require

RUN, ENCODER, RESULTS, DETAILS = "run.json", "encoder.safetensors", "results.json", "details.npz"
METRICS, REPORT, STYLIZED, TRAINING_DIGESTS = "metrics.jsonl", "report.html", "stylized.png", "training_digests.npz"
FORMAT = 1  # of run.json, results.json and the .npz files

_FREE_KEYS = ("data.device_gigabytes",)  # they leave the result as it is, so a resumed run may change them


def decisive(settings: dict[str, Any]) -> dict[str, Any]:
    """The keys that decide a run's result."""
    return {key: value for key, value in traverse_util.flatten_dict(settings, sep=".").items() if key not in _FREE_KEYS}


def locate(path: files.PathLike | None, settings: dict[str, Any]) -> epath.Path:
    if path is None:
        path = f"runs/{settings['name']}-{settings['data']['preset']}-{files.digest(decisive(settings))[:8]}"
    return epath.Path(path if files.is_remote(path) else Path(path).expanduser().resolve())


def require_same_run(folder: epath.Path, settings: dict[str, Any], data: Mapping[str, str] | None = None) -> None:
    """Refuses a folder that holds another run. `data` has the fingerprints of the training splits. Writes nothing."""
    require(folder.is_dir() or not folder.exists(), f"The work directory {folder} is a file.")
    if not (folder / RUN).exists():
        orphans = [name for name in ("checkpoints", ENCODER, RESULTS, REPORT) if (folder / name).exists()]
        require(
            not orphans, f"{folder} has {', '.join(orphans)} but no {RUN}. Restore it, or choose another --workdir."
        )
        return
    stored = read_versioned(folder / RUN)
    old, new = decisive(stored["config"]), decisive(settings)
    differences = [
        f"{key}: {old.get(key, 'absent')!r} there, {new.get(key, 'absent')!r} here"
        for key in sorted(old.keys() | new.keys(), key=lambda key: (key not in old or key not in new, key))
        if old.get(key) != new.get(key)
    ]
    require(not differences, f"{folder} holds a different config. Choose another --workdir.{abridged(differences, 20)}")
    changed = [name for name, fingerprint in (data or {}).items() if stored["data"].get(name) != fingerprint]
    require(
        not changed, f"The {' and '.join(changed)} images have changed since {folder} began. Choose another --workdir."
    )


def read_versioned(path: epath.Path) -> dict[str, Any]:
    content = files.read_json(path)
    files.require_format(path, content.get("format") if isinstance(content, dict) else None, FORMAT)
    return content


@contextlib.contextmanager
def claimed(folder: epath.Path, settings: dict[str, Any], data: Mapping[str, str]) -> Iterator[None]:
    """Holds the folder for this run. The lock dies with the process; a bucket has none."""
    require_same_run(folder, settings, data)
    with contextlib.ExitStack() as stack:
        if jax.process_index() == 0:
            if not files.is_remote(folder):
                stack.enter_context(_lock(folder))
            require_same_run(folder, settings, data)
            if not (folder / RUN).exists():
                files.write_json(folder / RUN, {"format": FORMAT, "config": settings, "data": dict(data)})
        hosts.wait_for_hosts("work directory claimed")
        yield


def _lock(folder: epath.Path) -> contextlib.AbstractContextManager:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        require(os.access(folder, os.W_OK), f"The work directory {folder} is read-only.")
        return filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise UserError(f"Another run is using {folder}. Wait for it, or choose another --workdir.") from None
    except OSError as error:
        raise UserError(f"Cannot write in the work directory {folder}: {error.strerror}.") from error
