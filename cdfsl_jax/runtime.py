"""Settings that hold for a whole process: the compilation cache and the allocator."""

import ctypes
import os
import platform
from importlib import metadata
from typing import Any

import jax

from cdfsl_jax import files

_LIBRARIES = ("cdfsl-jax", "jax", "flax", "optax", "orbax-checkpoint", "grain", "scikit-learn", "numpy", "pillow")


def cache_compilations() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has chosen one."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_dir("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


def keep_freed_memory() -> None:
    """XLA's CPU backend frees its scratch memory after each step, and glibc would fault it all in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8  # from malloc.h
        for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def describe() -> dict[str, Any]:
    """The versions and hardware behind a figure."""
    return {
        "versions": {"python": platform.python_version(), **{name: metadata.version(name) for name in _LIBRARIES}},
        "hardware": {
            "device": jax.devices()[0].device_kind,
            "hosts": jax.process_count(),
            "machine": platform.machine(),
            "cores": cores(),
        },
    }


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
