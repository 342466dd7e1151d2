"""A job of several hosts: joining it, and agreeing with the others."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from cdfsl_jax.errors import require
from cdfsl_jax.parallel import Tree, to_host


def join(coordinator: str | None, hosts: int | None, host_id: int | None) -> None:
    """Joins a job of several hosts: by explicit address or, given none, as the TPU pod or Slurm describes it."""
    explicit = [value is not None for value in (coordinator, hosts, host_id)]
    require(all(explicit) or not any(explicit), "Give --coordinator, --hosts and --host-id together.")
    jax.distributed.initialize(
        coordinator,
        hosts,
        host_id,
        coordinator_bind_address=coordinator,  # the default listens on every interface
        cluster_detection_method="deactivate" if coordinator else None,
    )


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
