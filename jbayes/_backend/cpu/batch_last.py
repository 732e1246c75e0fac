"""``vmap`` that keeps the mapped axis last in every intermediate array.

``jax.vmap`` moves that axis to the front at the first reshape or broadcast. The innermost loops of many small problems
then run over a handful of numbers, and each small matrix product is a call of its own. With the axis last, every loop
runs over the problems, which a CPU vectorises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jbayes._backend.cpu import loops, products
from jbayes._backend.cpu.rewriting import vectorized_log
from jbayes._tracing import jaxprs

T = TypeVar("T")

# Operations that work entry by entry, so that their operands need only be brought to one shape.
_ELEMENTWISE = frozenset(
    """abs add add_any and atan2 clamp convert_element_type div eq exp ge gt integer_pow is_finite le lt max min mul ne
    neg not or rem rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sqrt square sub xor""".split()  # noqa: SIM905
)
# Arithmetic that XLA fuses into a concatenation, as it does a gradient's, is not vectorised. From this many entries on,
# it pays to keep the two apart.
_LONG_JOIN = 256


def vmap(function: Callable[..., T], *arguments: Any) -> T:
    """``jax.vmap(function, -1, -1)(*arguments)``, up to rounding. Derivatives must be taken inside ``function``."""
    leaves = jax.tree.leaves(arguments)
    one = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[:-1], leaf.dtype), arguments)
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*one)
    # Much of a gradient's program only finds the value. In a loop's body, JAX would lower that too.
    results = _Mapped(leaves[0].shape[-1]).run_whole(jaxprs.pruned(program), leaves)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


class _Mapped:
    """Evaluates programs for ``count`` problems. A value is mapped if it has one more axis than its variable."""

    def __init__(self, count: int) -> None:
        self.count = count

    def run(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        return jaxprs.interpret(program, inputs, self._apply)

    def run_whole(self, program: Any, inputs: Sequence[Any]) -> list[Any]:
        """With every result mapped."""
        return list(map(self._spread, self.run(program, inputs), program.out_avals))

    def _spread(self, value: Any, own: Any, shape: Sequence[int] | None = None) -> Any:
        """A value of the type ``own``, mapped, and broadcast to ``shape``."""
        shape = (*(own.shape if shape is None else shape), self.count)
        axes = [*range(own.ndim), *[len(shape) - 1] * (np.ndim(value) > own.ndim)]
        return value if np.shape(value) == shape else lax.broadcast_in_dim(_typed(value, own), shape, axes)

    def _apply(self, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
        types: list[Any] = [variable.aval for variable in equation.invars]
        axes = [-1 if np.ndim(value) > own.ndim else None for value, own in zip(operands, types, strict=True)]
        if (inner := jaxprs.callee(equation)) is not None:
            return self.run(inner, operands)
        if not any(axes):
            return jaxprs.bind(equation, operands)
        if equation.primitive.name == "while":
            return self._loop(equation, operands, types)
        if len(equation.outvars) == 1 and (result := self._by_rule(equation, operands, types, all(axes))) is not None:
            return [result]
        return jax.vmap(lambda *values: jaxprs.bind(equation, values), axes, -1)(*operands)

    def _by_rule(self, equation: JaxprEqn, operands: list[Any], types: list[Any], all_mapped: bool) -> Any:
        """The one result of an operation that ``jax.vmap`` would treat badly, or else None."""
        name, params = equation.primitive.name, equation.params
        result: Any = equation.outvars[0].aval
        first, shape = operands[0], (*getattr(result, "shape", ()), self.count)
        match name:
            case _ if name in _ELEMENTWISE:
                spread = [self._spread(value, own, shape[:-1]) for value, own in zip(operands, types, strict=True)]
                return jaxprs.bind(equation, spread)[0]
            case _ if log := vectorized_log(equation, self.count):
                return log(first)
            case "pow" if isinstance(equation.invars[1], Literal) and np.ndim(operands[1]) == 0 and operands[1] == -0.5:
                return lax.rsqrt(first)
            case "broadcast_in_dim":
                return lax.broadcast_in_dim(first, shape, (*params["broadcast_dimensions"], len(shape) - 1))
            case "reshape" | "squeeze" if name == "squeeze" or params["dimensions"] is None:
                return lax.reshape(first, shape)
            case "transpose":
                return lax.transpose(first, (*params["permutation"], len(shape) - 1))
            case "concatenate" if result.size >= _LONG_JOIN:
                join = functools.partial(lax.concatenate, dimension=params["dimension"])
                return loops.unfused(join, list(map(self._spread, operands, types)))
            case "concatenate" | "stack":
                return jaxprs.bind(equation, list(map(self._spread, operands, types)))[0]
            case "dot_general" if products.is_small(types, result, params["dimension_numbers"]):
                return products.written_out(list(map(self._spread, operands, types)), params["dimension_numbers"])
            case "dot_general" if products.is_transposed(operands, types, params["dimension_numbers"]):
                return products.from_the_left(operands, params)
            case "dot_general" if all_mapped and products.is_narrow(types, result, params["dimension_numbers"]):
                return products.looped(operands, params["dimension_numbers"], shape)
        return None

    def _loop(self, equation: JaxprEqn, operands: list[Any], types: list[Any]) -> list[Any]:
        """It goes on while any problem's condition holds, and the others keep their values."""
        params, (for_condition, for_body, carry) = equation.params, jaxprs.while_operands(equation, operands)

        def with_condition(values: list[Any]) -> tuple[Any, list[Any]]:
            return self.run_whole(params["cond_jaxpr"], [*for_condition, *values])[0], values

        def body(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            going, old = state
            new = self.run_whole(params["body_jaxpr"], [*for_body, *old])
            # A loop that has met vmap has a condition for each index of its values' leading axes.
            flags = (lax.broadcast_in_dim(going, x.shape, (*range(going.ndim - 1), x.ndim - 1)) for x in old)
            return with_condition(list(map(lax.select, flags, new, old)))

        start = with_condition(list(map(self._spread, carry, jaxprs.while_operands(equation, types)[2])))
        return lax.while_loop(lambda state: state[0].any(), body, start)[1]


def _typed(value: Any, own: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value, own.dtype)
