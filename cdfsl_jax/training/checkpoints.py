"""Orbax checkpoints. They hold host arrays, so they restore on any number of devices and hosts."""

import dataclasses
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from cdfsl_jax import console, files, parallel, tensor_file
from cdfsl_jax.errors import UserError
from cdfsl_jax.training.step import State

_FORMAT = 1
_KEPT = 2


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
    """Numbered by the steps done over all stages. Orbax makes each appear whole or not at all."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._orbax = ocp.Checkpointer(ocp.CompositeCheckpointHandler())

    def save(self, number: int, snapshot: Snapshot) -> None:
        tree, header = snapshot.as_tree_and_header()
        arrays = tensor_file.flatten(tree)
        header |= {"format": _FORMAT, "checksum": files.checksum(arrays)}
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(tensor_file.unflatten(arrays)), header=ocp.args.JsonSave(header)
        )
        try:
            self._orbax.save(self._folder / str(number), args=items, force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            cause = str(error).split(" [")[0]
            raise UserError(
                f"Cannot write a checkpoint in {self._folder}: {cause}\nEarlier checkpoints are intact. "
                "Free some space or restore write access, and run the same command again."
            ) from error
        if jax.process_index() == 0:
            kept = [str(earlier) for earlier in self._numbers() if earlier <= number][:_KEPT]
            for path in self._folder.iterdir():
                if path.name not in kept and path.name.split(".")[0].isdigit():
                    path.rmtree()
        parallel.wait_for_hosts("checkpoints tidied")

    def latest(self) -> Snapshot | None:
        """The newest intact checkpoint."""
        numbers = self._numbers()
        for number in numbers:
            if snapshot := self._restore(self._folder / str(number)):
                return snapshot
            console.say(f"Passing over the damaged checkpoint {self._folder / str(number)}.")
        if numbers:
            raise UserError(
                f"Every checkpoint is damaged. Restore {self._folder}, or delete it to train from the start."
            )
        return None

    def _numbers(self) -> list[int]:
        names = [path.name for path in self._folder.iterdir()] if self._folder.exists() else []
        return sorted((int(name) for name in names if name.isdigit()), reverse=True)

    def _restore(self, path: epath.Path) -> Snapshot | None:
        try:
            found = self._orbax.restore(
                path, ocp.args.Composite(state=ocp.args.PyTreeRestore(), header=ocp.args.JsonRestore())
            )
            tree, header = jax.tree.map(np.asarray, found["state"]), found["header"]
            version, intact = header["format"], header["checksum"] == files.checksum(tensor_file.flatten(tree))
        except Exception:  # damage surfaces as many kinds, from Orbax, TensorStore and JSON
            return None
        files.require_format(path, version, _FORMAT)
        return Snapshot.from_tree_and_header(tree, header) if intact else None
