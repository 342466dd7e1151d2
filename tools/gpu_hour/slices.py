"""Running steps in order until a slice's time is up. A step that has ended has a record, and the others resume."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from cdfsl_jax import files

DONE, FAILED, LACKING = "done", "failed", "lacking"
_SHARE_FOR_SAVING = 0.08  # of a slice, kept for a training that is cut off
_SHARE_WORTH_STARTING = 0.1

Record = dict[str, Any]


class Command(NamedTuple):
    arguments: Sequence[Any]
    environment: Mapping[str, str] = {}


class Step(NamedTuple):
    name: str
    commands: Sequence[Command]  # they run side by side, and must resume when run again
    needs: Sequence[Path] = ()
    progress: Callable[[], object] = lambda: None  # changes whenever the commands have stored some work
    findings: Callable[[], Record] = dict  # added to the record, whose status it may change


class Slices(NamedTuple):
    steps: Sequence[Step]
    records: Path
    logs: Path
    seconds: float

    def record(self, step: Step) -> Record:
        path = self.records / f"{step.name}.json"
        return files.read_json(path) if path.exists() else {}

    def with_status(self, status: str | None) -> list[Step]:
        return [step for step in self.steps if self.record(step).get("status") == status]

    def left(self) -> list[Step]:
        """The steps with no record, and those that were passed over for a folder that has come since."""
        supplied = [step for step in self.with_status(LACKING) if not _absent(step)]
        return [step for step in self.steps if step in supplied or not self.record(step)]

    def run_one(self, began: float) -> None:
        """One slice, which ends within `seconds` of `began`."""
        deadline, first = began + self.seconds * (1 - _SHARE_FOR_SAVING), True
        for step in self.left():
            if absent := _absent(step):
                self._keep(step, {"status": LACKING, "why": f"needs {', '.join(absent)}"})
                continue
            if not first and deadline - time.monotonic() < self.seconds * _SHARE_WORTH_STARTING:
                return
            before = step.progress()
            codes = self._run(step, deadline)
            if None not in codes:
                self._keep(step, self._outcome(step, codes))
            elif first and step.progress() == before:
                self._keep(step, {"status": FAILED, "why": "stored nothing in a whole slice; raise --seconds"})
            else:
                print(f"{step.name}: cut off; the next slice resumes it", file=sys.stderr)
            first = False

    def _outcome(self, step: Step, codes: Sequence[int | None]) -> Record:
        for number, code in enumerate(codes):
            if code:
                return {"status": FAILED, "why": f"exit code {code}; see {self._log(step, number).name}"}
        return {"status": DONE} | step.findings()

    def _keep(self, step: Step, record: Record) -> None:
        files.write_json(self.records / f"{step.name}.json", record)
        print(f"{step.name}: {summary(record)}", file=sys.stderr)

    def _log(self, step: Step, number: int) -> Path:
        return self.logs / f"{step.name}.{number}.log"

    def _run(self, step: Step, deadline: float) -> list[int | None]:
        """The commands' exit codes, with None for one that was cut off."""
        self.logs.mkdir(parents=True, exist_ok=True)
        processes: list[subprocess.Popen] = []
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # one that is cut off cannot tidy up
            try:
                for number, command in enumerate(step.commands):
                    processes.append(_start(command, self._log(step, number), scratch))
                _wait(processes, deadline)
                return [process.poll() for process in processes]
            finally:
                running = [process for process in processes if process.poll() is None]
                _signal(running, signal.SIGTERM)
                try:
                    _wait(running, time.monotonic() + 0.9 * self.seconds * _SHARE_FOR_SAVING)
                finally:
                    _signal(running, signal.SIGKILL)
                    for process in running:
                        process.wait()


def summary(record: Record) -> str:
    return record["status"] + (f" ({record['why']})" if "why" in record else "")


def _absent(step: Step) -> list[str]:
    return ["/".join(path.parts[-2:]) for path in step.needs if not path.exists()]


def _start(command: Command, log: Path, scratch: str) -> subprocess.Popen:
    """In a process group of its own, so that its children can be stopped with it."""
    with log.open("ab") as output:
        return subprocess.Popen(
            [str(argument) for argument in command.arguments],
            env={**os.environ, "TMPDIR": scratch, **command.environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            process_group=0,
        )


def _wait(processes: Sequence[subprocess.Popen], deadline: float) -> None:
    for process in processes:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(max(deadline - time.monotonic(), 0))


def _signal(processes: Sequence[subprocess.Popen], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
