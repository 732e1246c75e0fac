"""The numbers that a function adds up, read from its jaxpr."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Operations that keep the total of their operand.
_KEEPS_TOTAL = frozenset(["reduce_sum", "reshape", "squeeze", "convert_element_type", "copy"])

# For each variable of a jaxpr, arrays whose entries add up to what its own do.
Parts = list["Array"]


def summands(function: Callable[[Array], Array], vector: Array) -> Float[Array, " summand"]:
    """Numbers whose sum is ``function(vector)``: the entries of each array that it sums, with their multipliers.

    >>> summands(lambda x: 1 - jnp.sum(x**2) / 2, jnp.array([2.0, 4.0])).tolist()
    [1.0, -2.0, -8.0]
    """
    (parts,) = _split(jax.make_jaxpr(function)(vector), [vector], [[vector]])
    return jnp.concatenate([jnp.ravel(part) for part in parts])


def _split(program: Any, arguments: Sequence[Any], given: Sequence[Parts]) -> list[Parts]:
    """The parts of each result. Every variable is evaluated, and XLA drops those that go unused."""
    jaxpr = program.jaxpr
    made = [*jaxpr.constvars, *jaxpr.invars, *(out for equation in jaxpr.eqns for out in equation.outvars)]
    values = dict(zip(made, jax.core.eval_jaxpr(jaxpr.replace(outvars=made), program.consts, *arguments), strict=True))
    known = dict(zip(jaxpr.invars, given, strict=True))

    def value(atom: Any) -> Array:
        dtype = atom.aval.dtype
        return jnp.asarray(atom.val, dtype) if isinstance(atom, Literal) else values[atom]

    def parts(atom: Any) -> Parts:
        return known[atom] if not isinstance(atom, Literal) and atom in known else [value(atom)]

    for equation in jaxpr.eqns:
        name, operands, results = equation.primitive.name, equation.invars, equation.outvars
        numbers = any(out.aval.size == 1 and jnp.issubdtype(out.aval.dtype, jnp.floating) for out in results)
        if not numbers and name != "reduce_sum":
            continue
        if name in ("jit", "pjit"):
            inner = _split(equation.params["jaxpr"], [*map(value, operands)], [*map(parts, operands)])
            known.update(zip(results, inner, strict=True))
        elif name in _KEEPS_TOTAL and jnp.issubdtype(operands[0].aval.dtype, jnp.floating):
            known[results[0]] = parts(operands[0])
        elif name in ("add", "add_any", "sub", "neg"):
            first, last = [] if name == "neg" else parts(operands[0]), parts(operands[-1])
            known[results[0]] = first + (last if name.startswith("add") else [-part for part in last])
        elif name == "div":
            known[results[0]] = [part / value(operands[1]).reshape(()) for part in parts(operands[0])]
        elif name == "mul":
            factor, total = sorted(operands, key=lambda atom: sum(part.size for part in parts(atom)))
            known[results[0]] = [part * value(factor).reshape(()) for part in parts(total)]
    return [parts(out) for out in jaxpr.outvars]
