"""Which image each row of a training batch holds, for the layers that look beyond one image.

Several devices hold a batch in another order than one device, and with padding (see `parallel.Interleaving`).
Statistics leave the padding out and noise follows the image, so the result is that of one device.
"""

import contextlib
import contextvars
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.random import threefry2x32_p
from jaxtyping import Float, Int

from cdfsl_jax.models.ops import RowWeights

_places = contextvars.ContextVar[np.ndarray | None]("places", default=None)


@contextlib.contextmanager
def placed(places: Int[np.ndarray, "batch"]) -> Iterator[None]:
    """While tracing a pass: row i is row `places[i]` of one device's batch, or padding where that is -1."""
    token = _places.set(None if np.array_equal(places, np.arange(len(places))) else places)
    try:
        yield
    finally:
        _places.reset(token)


def weights() -> RowWeights:
    places = _places.get()
    if places is None or places.min() >= 0:
        return 1.0
    return jnp.asarray((places >= 0) / np.mean(places >= 0), jnp.float32)[:, None, None, None]


def uniform(key: Array, shape: tuple[int, ...]) -> Float[Array, "batch *rest"]:
    """`jax.random.uniform(key, shape)[places]`. JAX hashes each value's index, so a device can make its rows alone."""
    places = _places.get()
    if places is None:
        return jax.random.uniform(key, shape)
    length = math.prod(shape[1:])
    index = jnp.asarray(places.astype(np.uint32))[:, None] * length + jnp.arange(length, dtype=jnp.uint32)
    first, second = threefry2x32_p.bind(*jax.random.key_data(key), jnp.zeros_like(index), index)
    return ((first ^ second) >> 9).astype(jnp.float32).reshape(shape) / 2**23
