"""Data parallelism: one mesh axis over every device of every host."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


class _Machine(NamedTuple):
    mesh: Mesh
    device_bytes: int | None


_stand_ins: list[_Machine] = []


@functools.cache
def _this_machine() -> _Machine:
    memory = jax.local_devices()[0].memory_stats() or {}
    return _Machine(Mesh(np.array(jax.devices()), ("data",)), memory.get("bytes_limit"))


def _machine() -> _Machine:
    return _stand_ins[-1] if _stand_ins else _this_machine()


@contextlib.contextmanager
def standing_in(devices: list[Any], memory: int | None) -> Iterator[None]:
    """Traces and compiles as if for other `devices`, each able to allocate `memory` bytes."""
    _stand_ins.append(_Machine(Mesh(np.array(devices), ("data",)), memory))
    jax.clear_caches()  # traces depend on the mesh
    try:
        yield
    finally:
        _stand_ins.pop()
        jax.clear_caches()


def mesh() -> Mesh:
    return _machine().mesh


def replicated() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def by_rows() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec("data"))


def device_count() -> int:
    return mesh().size


def device_bytes() -> int | None:
    """The memory that each accelerator can allocate. A CPU states none."""
    return _machine().device_bytes


def on_cpu() -> bool:
    return mesh().devices.flat[0].platform == "cpu"


def on_lone_cpu() -> bool:
    return on_cpu() and device_count() == 1


def divisible(rows: int) -> int:
    """`rows` rounded up to a multiple of the device count."""
    return -(-rows // device_count()) * device_count()


def replicate(tree: Any) -> Any:
    """Puts host arrays, equal on all hosts, on every device."""

    def place(leaf: Any) -> jax.Array:
        array = np.asarray(leaf)
        return jax.make_array_from_callback(array.shape, replicated(), array.__getitem__)

    return jax.tree.map(place, tree)


def load_rows(read: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, row_shape: tuple[int, ...]) -> jax.Array:
    """`read(rows)` spread over the devices, padded to divide evenly. Each host reads only its own rows."""
    padded = np.resize(rows, divisible(len(rows)))

    def share(part: Any) -> np.ndarray:
        return read(padded[part[0]])

    return jax.make_array_from_callback((len(padded), *row_shape), by_rows(), share)


def split_rows(tree: Tree) -> Tree:
    """Inside `jit`: spreads the leading axis over the devices, evenly or not."""
    return jax.lax.with_sharding_constraint(tree, by_rows())


def share_rows(tree: Tree) -> Tree:
    """Inside `jit`: gives every device the whole of each array."""
    return jax.lax.with_sharding_constraint(tree, replicated())


def to_host(tree: Tree) -> Tree:
    """NumPy copies of replicated arrays, which outlive the donation of the originals."""
    return jax.tree.map(np.array, tree)
