"""``vmap`` that keeps the mapped axis last in every intermediate array.

``jax.vmap`` moves that axis to the front at the first reshape or broadcast. The innermost loops of many small problems
then run over a handful of numbers, and each small matrix product is a call of its own. With the axis last, every loop
runs over the problems, which a CPU vectorises.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jbayes._numerics import elementary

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
# A product with so few terms is written out. It is stored if it has so few entries, and otherwise fuses with its use.
_FEW_TERMS, _FEW_RESULTS = 16, 128
# A longer one is a loop over such groups of terms, unless a library does better: if a side is shared or both are wide.
_NARROW = 32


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
            case "dot_general" if _is_small_product(types, result, params["dimension_numbers"]):
                return _product(list(map(self._spread, operands, types)), params["dimension_numbers"])
            case "dot_general" if all(axes) and _is_narrow_product(types, result, params["dimension_numbers"]):
                return _long_product(operands, params["dimension_numbers"], shape)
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


def _is_small_product(types: list[Any], result: Any, numbers: Any) -> bool:
    terms = math.prod(types[0].shape[axis] for axis in numbers[0][0])
    return 0 < terms <= _FEW_TERMS and _all_one_float(result, *types)


def _is_narrow_product(types: list[Any], result: Any, numbers: Any) -> bool:
    terms, batch = (math.prod(types[0].shape[axis] for axis in axes[0]) for axes in numbers)
    narrow = 0 < min(own.size for own in types) <= _NARROW * terms * batch
    return narrow and len(numbers[0][0]) == 1 and _all_one_float(result, *types)


def _all_one_float(*types: Any) -> bool:
    return all(own.dtype == types[0].dtype and own.dtype.kind == "f" for own in types)


def _long_product(operands: list[Any], numbers: Any, shape: tuple[int, ...]) -> Any:
    """``dot_general`` over one axis. The loop reads its operands where they lie, and makes XLA compute them just once."""
    ((left,), (right,)), batches = numbers
    terms, shared = operands[0].shape[left], len(batches[0])
    groups = -(-terms // _FEW_TERMS)
    size, free = -(-terms // groups), operands[0].ndim - shared - 2
    # The side with more entries goes on the outer axes, so that the other one stays in the nearest cache.
    own = [list(range(shared, shared + free)), list(range(shared + free, len(shape) - 1))]
    order = [*range(shared), *sum(own[:: 1 if operands[0].size >= operands[1].size else -1], []), len(shape) - 1]
    turned = tuple(shape[axis] for axis in order)

    def factor(side: int, index: Any) -> Any:
        x, summed = operands[side], (left, right)[side]
        others = [axis for axis in range(x.ndim) if axis != summed and axis not in batches[side]]
        part = lax.dynamic_slice_in_dim(x, index, 1, summed, allow_negative_indices=False)
        part = lax.transpose(part, (summed, *batches[side], *others))[0]
        return lax.broadcast_in_dim(part, turned, [order.index(a) for a in (*range(shared), *own[side], len(shape) - 1)])

    def add(group: Any, total: Any) -> Any:
        for offset in range(size):
            index = offset * groups + group
            term = factor(0, index) * factor(1, index)
            total += term if (offset + 1) * groups <= terms else jnp.where(index < terms, term, 0)
        return total

    total = lax.fori_loop(0, groups, add, jnp.zeros(turned, operands[0].dtype))
    return lax.transpose(total, tuple(np.argsort(order).tolist()))


def _product(operands: list[Any], numbers: Any) -> Any:
    """``dot_general`` of mapped operands, term by term. Its axes are the batch's, then each side's free ones."""
    free = [
        [axis for axis in range(x.ndim - 1) if axis not in (*summed, *batch)]
        for x, summed, batch in zip(operands, *numbers, strict=True)
    ]
    sides = []
    for side, (x, summed, batch) in enumerate(zip(operands, *numbers, strict=True)):
        ordered = lax.transpose(x, (*summed, *batch, *free[side], x.ndim - 1))
        terms = ordered.reshape(math.prod(ordered.shape[: len(summed)]), *ordered.shape[len(summed) :])
        start = 1 + len(batch) + (0 if side else len(free[0]))
        sides.append(jnp.expand_dims(terms, range(start, start + len(free[1 - side]))))
    total = functools.reduce(operator.add, map(operator.mul, *sides))
    if len(sides[0]) == 1 or math.prod(total.shape[:-1]) > _FEW_RESULTS:
        return total
    # XLA stores a quotient of two arrays, whereas it would add the terms again for each use of their sum.
    return total / jnp.where(jnp.isnan(total), total, 1)
