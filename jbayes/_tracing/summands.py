"""The numbers that a function adds up, read from its jaxpr."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jbayes._tracing.jaxprs import bind, interpret

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Operations that keep the total of their operand.
_KEEPS_TOTAL = frozenset(["reduce_sum", "reshape", "squeeze", "convert_element_type", "copy"])


class _Sum(NamedTuple):
    """A value, and arrays whose entries add up to what its own do. Both are evaluated, and XLA drops the unused one."""

    value: Any
    parts: list[Any]


def summands(function: Callable[[Array], Array], vector: Array) -> Float[Array, " summand"]:
    """Numbers whose sum is ``function(vector)``: the entries of each array that it sums, with their multipliers.

    >>> summands(lambda x: 1 - jnp.sum(x**2) / 2, jnp.array([2.0, 4.0])).tolist()
    [1.0, -2.0, -8.0]
    """
    (total,) = interpret(jax.make_jaxpr(function)(vector), [_whole(vector)], _split, _constant)
    return jnp.concatenate([jnp.ravel(part) for part in total.parts])


def _whole(value: Any) -> _Sum:
    return _Sum(value, [value])


def _constant(value: Any, aval: Any) -> _Sum:
    return _whole(jnp.asarray(value, aval.dtype) if jnp.issubdtype(aval.dtype, jnp.floating) else value)


def _split(equation: JaxprEqn, operands: list[_Sum]) -> list[_Sum]:
    name, types = equation.primitive.name, [out.aval for out in equation.outvars]
    numbers = any(own.size == 1 and jnp.issubdtype(own.dtype, jnp.floating) for own in types)  # type: ignore[attr-defined]
    if numbers and name == "jit":
        return interpret(equation.params["jaxpr"], operands, _split, _constant)
    results = bind(equation, [operand.value for operand in operands])
    parts = _parts(name, operands) if numbers or name == "reduce_sum" else None
    return list(map(_whole, results)) if parts is None else [_Sum(results[0], parts)]


def _parts(name: str, operands: list[_Sum]) -> list[Any] | None:
    """Those of the result of a sum, or of an operation on single numbers, if it is linear."""
    if name in _KEEPS_TOTAL and jnp.issubdtype(jnp.result_type(operands[0].value), jnp.floating):
        return operands[0].parts
    if name in ("add", "add_any", "sub", "neg"):
        first, last = [] if name == "neg" else operands[0].parts, operands[-1].parts
        return first + (last if name.startswith("add") else [-part for part in last])
    if name == "div":
        return [part / jnp.reshape(operands[1].value, ()) for part in operands[0].parts]
    if name == "mul":
        factor, total = sorted(operands, key=lambda operand: sum(map(jnp.size, operand.parts)))
        return [part * jnp.reshape(factor.value, ()) for part in total.parts]
    return None
