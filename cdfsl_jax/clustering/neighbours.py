"""Exact nearest neighbours on the devices, a block of rows at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from cdfsl_jax import parallel

_SCORES_ON_CPU, _SCORES_ON_ACCELERATOR = 2**24, 2**29  # held at once, on each device


@functools.partial(jax.jit, static_argnames=("rows", "k"))
def _block(
    points: Float[Array, "n dim"], norms: Float[Array, "n"], start: int, rows: int, k: int
) -> Int[Array, "rows k"]:
    own = jnp.minimum(start + jnp.arange(rows), len(points) - 1)
    scores = jnp.matmul(parallel.split_rows(points[own]), points.T, precision="highest") - norms / 2
    found = jax.lax.top_k(scores, k)[1]
    # Rounding or a copy can outrank a point itself; it must come first all the same.
    others = jnp.take_along_axis(found, jnp.argsort(found == own[:, None], axis=1, stable=True), 1)[:, :-1]
    return jax.lax.with_sharding_constraint(jnp.column_stack([own, others]), parallel.replicated())


def nearest(features: Float[np.ndarray, "n dim"], k: int) -> Int[np.ndarray, "n k"]:
    """Each row's `k` nearest rows by Euclidean distance: itself, then the others from the nearest."""
    centred = features - features.mean(0)  # keeps the order exact when the features have nearly collapsed
    points, norms = parallel.replicate((centred, np.einsum("nd,nd->n", centred, centred)))
    budget = (_SCORES_ON_CPU if parallel.on_cpu() else _SCORES_ON_ACCELERATOR) * parallel.device_count()
    rows = parallel.divisible(min(len(features), max(256, budget // len(features))))
    blocks = []
    for start in range(0, len(features), rows):
        blocks.append(_block(points, norms, start, rows, k))
        jax.block_until_ready(blocks[-2:-1])  # two blocks in flight bound the memory
    return np.concatenate(parallel.to_host(blocks))[: len(features)]
