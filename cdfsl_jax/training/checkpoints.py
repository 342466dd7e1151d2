"""Orbax checkpoints. They hold host arrays, so they restore on any number of devices and hosts."""

import dataclasses
import functools
import logging
import os
import re
import sys
import zlib
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from cdfsl_jax import console, files, hosts, tensor_file
from cdfsl_jax.errors import UserError, require
from cdfsl_jax.training.step import State

_FORMAT = 1
_KEPT = 2
_SEAL = "seal.json"


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A run between two steps."""

    state: State  # on the host, with the optimiser as a list of its leaves
    stage: int = 0
    step: int = 0  # within the stage
    seconds: float = 0.0  # of training so far
    log: tuple[dict[str, Any], ...] = ()
    devices: int = 0  # that the last step ran on

    def as_tree_and_header(self) -> tuple[dict[str, Any], dict[str, Any]]:
        leaves = {str(index): leaf for index, leaf in enumerate(jax.tree.leaves(self.state.optimizer))}
        header = {name: value for name, value in vars(self).items() if name != "state"}
        return self.state._replace(optimizer=leaves)._asdict(), header

    @classmethod
    def from_tree_and_header(cls, tree: dict[str, Any], header: dict[str, Any]) -> "Snapshot":
        state = State(*(tree.get(part, {}) for part in State._fields))
        state = state._replace(optimizer=[state.optimizer[str(index)] for index in range(len(state.optimizer))])
        return cls(state, header["stage"], header["step"], header["seconds"], tuple(header["log"]), header["devices"])


class Checkpoints:
    """Numbered by the steps done over all stages. One counts once it is sealed with a checksum of its files."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._orbax = ocp.Checkpointer(ocp.CompositeCheckpointHandler())

    def save(self, number: int, snapshot: Snapshot) -> None:
        path, (tree, header) = self._folder / str(number), snapshot.as_tree_and_header()
        state = ocp.args.PyTreeSave(tensor_file.unflatten(tensor_file.flatten(tree)))  # without empty branches
        items = ocp.args.Composite(state=state, header=ocp.args.JsonSave(header))
        _silence_echoes_of_failed_saves()
        try:
            self._orbax.save(path, args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            raise UserError(
                f"Cannot write a checkpoint in {self._folder}: {_cause(error)}.\nEarlier checkpoints are intact. "
                "Free some space or restore write access, and run the same command again."
            ) from error
        if hosts.is_first():
            files.write_json(path / _SEAL, {"format": _FORMAT, "checksum": _checksum(path)})
            kept = [sealed for sealed in self._sealed() if int(sealed.name) <= number][:_KEPT]
            for other in self._folder.glob("[0-9]*"):
                if other not in kept:
                    other.rmtree()
        hosts.wait_for_hosts("checkpoint sealed")

    def latest(self) -> Snapshot | None:
        """The newest intact checkpoint."""
        sealed = self._sealed()
        for path in sealed:
            if _intact(path):
                items = ocp.args.Composite(state=ocp.args.PyTreeRestore(), header=ocp.args.JsonRestore())
                found = self._orbax.restore(path, items)
                return Snapshot.from_tree_and_header(jax.tree.map(np.asarray, found["state"]), found["header"])
            console.say(f"Passing over the damaged checkpoint {path}.")
        require(not sealed, f"Every checkpoint is damaged. Restore {self._folder}, or delete it to train again.")
        return None

    def _sealed(self) -> list[epath.Path]:
        """Newest first."""
        found = [seal.parent for seal in self._folder.glob(f"*/{_SEAL}") if seal.parent.name.isdigit()]
        return sorted(found, key=lambda path: -int(path.name))


@functools.cache
def _silence_echoes_of_failed_saves() -> None:
    """For the rest of the process, since writes still under way repeat a save's error after it has been raised."""
    show = sys.unraisablehook

    def show_others(report: Any) -> None:
        if str(report.exc_value) != "Event loop is closed":  # TensorStore, calling back to the save's loop
            show(report)

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and "orbax" in record.pathname)  # each of Orbax's threads logs the traceback

    sys.unraisablehook = show_others
    logging.getLogger("absl").addFilter(is_news)


def _cause(error: Exception) -> str:
    if code := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(code[1]))
    return getattr(error, "strerror", None) or str(error).split(" [")[0]


def _checksum(folder: epath.Path) -> str:
    """Of every file but the seal, and hidden ones that a file browser may have added."""
    entries = [path for path in folder.iterdir() if path.name != _SEAL and not path.name.startswith(".")]
    sums = {path.name: _checksum(path) if path.is_dir() else zlib.crc32(path.read_bytes()) for path in entries}
    return files.digest(sums)


def _intact(path: epath.Path) -> bool:
    try:
        seal = files.read_json(path / _SEAL)
    except UserError:
        return False
    files.require_format(path, seal.get("format", _FORMAT), _FORMAT)
    return seal.get("checksum") == _checksum(path)
