"""``vmap`` that keeps the mapped axis last in every intermediate array.

``jax.vmap`` moves that axis to the front at the first reshape or broadcast. The innermost loops of many small problems
then run over a handful of numbers, and each small matrix product is a call of its own. With the axis last, every loop
runs over the problems, which a CPU vectorises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jbayes._backend.cpu import products
from jbayes._core import elementary

T = TypeVar("T")

# Primitives that only call another program, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
}
_ELEMENTWISE = frozenset(
    """abs add add_any and atan2 clamp convert_element_type div eq exp ge gt integer_pow is_finite le lt max min mul ne
    neg not or rem rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sqrt square sub xor""".split()  # noqa: SIM905
)


def map_last(function: Callable[..., T], *arguments: Any) -> T:
    """``jax.vmap(function, -1, -1)(*arguments)``, up to rounding. Derivatives must be taken inside ``function``."""
    leaves = jax.tree.leaves(arguments)
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), arguments)
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*one)
    results = _Mapped(leaves[0].shape[-1]).run_whole(program, leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class _Mapped:
    """Evaluates programs for ``count`` problems. A value is mapped if it has one more axis than its variable."""

    def __init__(self, count: int) -> None:
        self.count = count

    def run(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = getattr(program, "jaxpr", program)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(program, "consts", ()), *inputs], strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            results = self._apply(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results if isinstance(results, list) else [results], strict=True))
        return list(map(read, jaxpr.outvars))

    def run_whole(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        """With every result mapped."""
        return list(map(self._spread, self.run(program, inputs), program.out_avals))

    def _spread(self, value: Any, own: Any, shape: Sequence[int] | None = None) -> Any:
        """A value of the type ``own``, mapped, and broadcast to ``shape``."""
        shape = (*(own.shape if shape is None else shape), self.count)
        axes = [*range(own.ndim), *[len(shape) - 1] * (np.ndim(value) > own.ndim)]
        return value if np.shape(value) == shape else lax.broadcast_in_dim(_typed(value, own), shape, axes)

    def _apply(self, equation: JaxprEqn, operands: list[Any]) -> Any:
        name, params = equation.primitive.name, equation.params
        types: list[Any] = [variable.aval for variable in equation.invars]
        axes = [-1 if np.ndim(value) > own.ndim else None for value, own in zip(operands, types, strict=True)]

        def bind(*values: Any) -> Any:
            with equation.ctx.manager:
                results = equation.primitive.bind(*values, **equation.primitive.get_bind_params(params))
            return list(results) if equation.primitive.multiple_results else results

        if name in CALLS:
            return self.run(params[CALLS[name]], operands)
        if not any(axes):
            return bind(*operands)
        result: Any = equation.outvars[0].aval if equation.outvars else None
        first, shape = operands[0], (*getattr(result, "shape", ()), self.count)
        match name:
            case _ if name in _ELEMENTWISE:
                return bind(*(self._spread(value, own, shape[:-1]) for value, own in zip(operands, types, strict=True)))
            case "log" | "log1p":
                return getattr(elementary, name)(first)
            case "pow" if isinstance(equation.invars[1], Literal) and np.ndim(operands[1]) == 0 and operands[1] == -0.5:
                return lax.rsqrt(first)
            case "broadcast_in_dim":
                return lax.broadcast_in_dim(first, shape, (*params["broadcast_dimensions"], len(shape) - 1))
            case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
                return lax.reshape(first, shape)
            case "transpose":
                return lax.transpose(first, (*params["permutation"], len(shape) - 1))
            case "concatenate" | "stack":
                return bind(*map(self._spread, operands, types))
            case "dot_general" if products.is_small(types, result, params["dimension_numbers"]):
                return products.written_out(list(map(self._spread, operands, types)), params["dimension_numbers"])
            case "dot_general" if all(axes) and products.is_narrow(types, result, params["dimension_numbers"]):
                return products.looped(operands, params["dimension_numbers"], shape)
            case "while":
                return self._loop(operands, types, **params)
        return jax.vmap(bind, axes, -1)(*operands)

    def _loop(self, operands: list[Any], types: list[Any], **params: Any) -> list[Any]:
        """It goes on while any problem's condition holds, and the others keep their values."""
        middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def with_condition(values: list[Any]) -> tuple[Any, list[Any]]:
            return self.run_whole(params["cond_jaxpr"], [*operands[:middle], *values])[0], values

        def body(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            going, old = state
            new = self.run_whole(params["body_jaxpr"], [*operands[middle:end], *old])
            # A loop that has met vmap has a condition for each index of its values' leading axes.
            flags = (lax.broadcast_in_dim(going, x.shape, (*range(going.ndim - 1), x.ndim - 1)) for x in old)
            return with_condition(list(map(lax.select, flags, new, old)))

        start = with_condition(list(map(self._spread, operands[end:], types[end:])))
        return lax.while_loop(lambda state: state[0].any(), body, start)[1]


def _typed(value: Any, own: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value, own.dtype)
