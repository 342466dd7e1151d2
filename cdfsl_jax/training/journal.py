"""A run's metrics, as JSON lines and for TensorBoard."""

import collections
import json
import time
from collections.abc import Iterable, Mapping
from typing import Any

import jax
from etils import epath

from cdfsl_jax import files, workdir

_SECONDS_BETWEEN_WRITES = 5


class Journal:
    """Lines travel with the checkpoint and the files are replaced whole, so a resumed run logs no step twice."""

    def __init__(self, folder: epath.Path, lines: Iterable[dict[str, Any]] = ()) -> None:
        self.lines: list[dict[str, Any]] = []
        self._folder, self._events, self._written = folder, bytearray(), time.monotonic()
        self._window: dict[str, list[float]] = collections.defaultdict(list)
        for line in lines:
            self._append(line)

    def observe(self, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._window[name].append(value)

    def close_window(self, stage: str, step: int) -> None:
        """Logs the mean of what has been observed since the last call."""
        means = {name: sum(values) / len(values) for name, values in self._window.items()}
        self._window.clear()
        self.record(stage, step, means)

    def record(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        self._append({"stage": stage, "step": step, "time": time.time(), **metrics})
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self.write()

    def write(self) -> None:
        self._written = time.monotonic()
        if jax.process_index() == 0:
            files.write(self._folder / workdir.METRICS, "".join(json.dumps(line) + "\n" for line in self.lines))
            files.write(self._folder / "tensorboard" / "events.out.tfevents.0.cdfsl", bytes(self._events))

    def _append(self, line: dict[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        self.lines.append(line)
        event = Event(wall_time=line["time"], step=line["step"])
        for name in sorted(line.keys() - {"stage", "step", "time"}):
            event.summary.value.add(tag=f"{line['stage']}/{name}", simple_value=line[name])
        content = event.SerializeToString()
        for part in (len(content).to_bytes(8, "little"), content):  # a TFRecord
            self._events += part + masked_crc32c(part).to_bytes(4, "little")
