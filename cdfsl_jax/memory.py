"""Sizing work to a device's memory, and saying what to lower when it still runs out."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from cdfsl_jax.errors import UserError


def footprint(function: Callable[..., Any], *arguments: Any) -> int:
    """The most bytes that `function` holds at once beside its arguments, if the compiler fuses nothing."""
    return _peak(jax.make_jaxpr(function)(*arguments).jaxpr)


def _peak(program: core.Jaxpr) -> int:
    def size(value: Any) -> int:
        return value.aval.size * value.aval.dtype.itemsize

    live = {value for value in program.outvars if isinstance(value, core.Var)}
    given, held = {*program.invars, *program.constvars}, sum(map(size, live))
    peak = held
    for equation in reversed(program.eqns):  # backwards, a value comes to life at its last use
        made = live.intersection(equation.outvars)
        if not made:
            continue
        read = {value for value in equation.invars if isinstance(value, core.Var)} - given - live
        held += sum(map(size, read))
        peak = max(peak, held + max(map(_peak, core.jaxprs_in_params(equation.params)), default=0))
        held -= sum(map(size, made))
        live = (live | read) - made
    return peak


@contextlib.contextmanager
def explained(work: str, advice: str) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # a program that has run before raises the second
        if not any(words in str(error) for words in ("RESOURCE_EXHAUSTED", "Out of memory")):
            raise
        raise UserError(f"The device ran out of memory in {work}. {advice}") from error
