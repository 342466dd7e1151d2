"""Data parallelism: one mesh axis over every device of every host."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Tree = TypeVar("Tree")


@functools.cache
def mesh() -> Mesh:
    return Mesh(np.array(jax.devices()), ("data",))


def replicated() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec())


def by_rows() -> NamedSharding:
    return NamedSharding(mesh(), PartitionSpec("data"))


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def on_lone_cpu() -> bool:
    return on_cpu() and jax.device_count() == 1


def divisible(rows: int) -> int:
    """`rows` rounded up to a multiple of the device count."""
    return -(-rows // jax.device_count()) * jax.device_count()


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


def from_first_host(tree: Tree) -> Tree:
    return tree if jax.process_count() == 1 else to_host(multihost_utils.broadcast_one_to_all(tree))


def on_any_host(*flags: bool) -> list[bool]:
    """For each flag, whether some host has raised it."""
    if jax.process_count() == 1:
        return list(flags)
    return list(multihost_utils.process_allgather(np.array(flags)).any(axis=0))


def wait_for_hosts(name: str) -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)
