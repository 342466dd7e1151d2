"""Compiling in a child process, because a fault in the compiler aborts the process that it runs in."""

import contextlib
import dataclasses
import fnmatch
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import jax

from cdfsl_jax import parallel
from cdfsl_jax.config import loading
from cdfsl_jax.errors import UserError, require, require_positive
from tools.compiling import counts, h100, programs

_ALLOCATED_SHARE = 0.75  # of a GPU's memory, which JAX takes by default


@dataclasses.dataclass(frozen=True)
class Request:
    job: programs.Job
    devices: int = 1
    gigabytes: float = 80
    only: str = "*"  # a pattern of the programs' names
    largest: int = 0  # kernels to list

    def __post_init__(self) -> None:
        require_positive(devices=self.devices, gigabytes=self.gigabytes)

    @property
    def usable_bytes(self) -> int:
        return int(_ALLOCATED_SHARE * self.gigabytes * 1e9)


def compile_all(*requests: Request) -> Iterator[dict[str, Any]]:
    """The counts of each program, as they come."""
    os.environ["JAX_PLATFORMS"] = "cpu"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        try:
            for request in requests:
                name = request.job.config
                for program in child.submit(_open, request).result():
                    name = f"{program} of {request.job.config}"
                    yield child.submit(_compile, request, program).result()
        except BrokenProcessPool:
            raise UserError(f"The compiler of jax {jax.__version__} aborted on {name}. Its reason is above.") from None
        except jax.errors.JaxRuntimeError as error:
            raise UserError(f"The compiler of jax {jax.__version__} failed on {name}: {error}") from None


_held, _programs = contextlib.ExitStack(), {}  # in the child


def _open(request: Request) -> list[str]:
    loading.load(request.job.config, request.job.overrides)  # a fault in the config is reported first
    devices = h100.devices(request.devices, int(request.gigabytes * 1e9))
    _held.close()
    _programs.clear()
    _held.enter_context(parallel.standing_in(devices, request.usable_bytes))
    _programs.update(programs.of(request.job))
    chosen = fnmatch.filter(_programs, request.only)
    require(chosen, f"No program matches {request.only!r}. Choose from: {', '.join(_programs)}.")
    return chosen


def _compile(request: Request, name: str) -> dict[str, Any]:
    compiled = _programs[name]().lower().compile()
    found = {"config": request.job.config, "program": name, "devices": request.devices, **counts.summary(compiled)}
    found["fits"] = found["memory_bytes"] <= request.usable_bytes
    if request.largest:
        kernels = sorted(counts.kernels(compiled.as_text()), key=lambda pair: -pair[1])[: request.largest]
        found["largest"] = [{"bytes": moved, "result": each.result, "origin": each.origin} for each, moved in kernels]
    return found
