"""Data parallelism: one mesh axis over every device of every host."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


@functools.cache
def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("data",))


def replicated() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def by_rows() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec("data"))


def device_count() -> int:
    return mesh().size


def device_bytes() -> int | None:
    """The memory that each accelerator can allocate. A CPU states none."""
    return (mesh().local_devices[0].memory_stats() or {}).get("bytes_limit")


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


def to_host(tree: Tree) -> Tree:
    """NumPy copies of replicated arrays, which outlive the donation of the originals."""
    return jax.tree.map(np.array, tree)
