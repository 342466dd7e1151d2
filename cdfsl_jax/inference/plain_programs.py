"""A JAX function in the few primitives that jax2onnx converts well.

Given the function itself, jax2onnx would put its own partial versions in the place of `jax.numpy`'s functions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core

from cdfsl_jax import parallel

_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call")


def _stack(*arrays: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(x, [axis]) for x in arrays], axis)


def _unstack(x: Array, axis: int) -> list[Array]:
    return [lax.index_in_dim(x, place, axis, keepdims=False) for place in range(x.shape[axis])]


def _tile(x: Array, reps: Sequence[int]) -> Array:
    for axis, times in enumerate(reps):
        x = lax.concatenate([x] * times, axis)
    return x


def _product(left: Array, right: Array, dimension_numbers: Any, **_: Any) -> Array:
    """Any `dot_general` as one product of stacks of matrices. jax2onnx misplaces the axes of some others."""
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers

    def matrices(x: Array, batch: Sequence[int], summed: Sequence[int], summed_last: bool) -> tuple[Array, list[int]]:
        free = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]
        groups = (batch, free, summed) if summed_last else (batch, summed, free)
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        ordered = lax.transpose(x, [axis for group in groups for axis in group])
        return lax.reshape(ordered, sizes if batch else sizes[1:]), [x.shape[axis] for axis in free]

    first, rows = matrices(left, left_batch, left_summed, summed_last=True)
    second, columns = matrices(right, right_batch, right_summed, summed_last=False)
    return lax.reshape(lax.batch_matmul(first, second), [*(left.shape[axis] for axis in left_batch), *rows, *columns])


_REWRITTEN: dict[str, Callable[..., Any]] = {
    "dot_general": _product,
    "stack": _stack,
    "unstack": _unstack,
    "tile": _tile,
    "optimization_barrier": lambda *arrays: arrays,
}


def plain(function: Callable[[Array], Array], example: np.ndarray) -> Callable[[Array], list[Array]]:
    """For inputs of the example's shape."""
    with parallel.standing_in(jax.devices("cpu")[:1] * 2, None):  # a lone CPU would stack its maps
        program = jax.make_jaxpr(function)(example)
    return core.jaxpr_as_fun(jax.make_jaxpr(lambda x: _inlined(program, x))(example))


def _inlined(program: core.ClosedJaxpr, *arguments: Any) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *arguments], strict=True))

    def read(names: Sequence[Any]) -> list[Any]:
        return [name.val if isinstance(name, core.Literal) else values[name] for name in names]

    for step in jaxpr.eqns:
        inputs, name = read(step.invars), step.primitive.name
        if name in _CALLS:
            results = _inlined(step.params.get("jaxpr") or step.params["call_jaxpr"], *inputs)
        elif name in _REWRITTEN:
            results = _REWRITTEN[name](*inputs, **step.params)
        else:
            results = step.primitive.bind(*inputs, **step.params)
        values.update(zip(step.outvars, results if step.primitive.multiple_results else [results], strict=True))
    return read(jaxpr.outvars)
