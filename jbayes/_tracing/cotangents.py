"""A gradient that stays finite where the chain rule meets 0 · ∞.

√(b x) at x = 0 does not depend on b, yet its derivative comes out as ∞ · 0. The branch that ``where`` does not take
does the same if it holds a NaN. Either spoils the whole gradient, unless it is dropped where it arises.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jbayes._tracing.jaxprs import bind, interpret

if TYPE_CHECKING:
    from jaxtyping import Array

# Elementwise operations whose derivative can be infinite or NaN.
_SINGULAR = frozenset(
    """acos acosh asin atan2 atanh cbrt digamma div erf erf_inv erfc exp exp2 expm1 integer_pow lgamma log log1p
    logistic mul pow rsqrt sqrt square tan tanh""".split()  # noqa: SIM905
)


@jax.custom_vjp
def _filtered(x: Array) -> Array:
    return x


_filtered.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.where(jnp.isfinite(cotangent), cotangent, 0),))


def with_finite_cotangents(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function. In its reverse-mode derivative, an elementwise operation passes back 0 for NaN and ±∞."""

    def rewritten(*arrays: Array) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
        return jax.tree.unflatten(jax.tree.structure(shapes), interpret(program, arrays, _apply))

    return rewritten


def _rewritten(program: Any) -> Any:
    inputs = (jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type) for own in program.in_avals)
    return jax.make_jaxpr(lambda *values: interpret(program, values, _apply))(*inputs)


def _apply(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name == "jit":
        return interpret(params["jaxpr"], operands, _apply)
    if name == "scan":
        return bind(equation, operands, jaxpr=_rewritten(params["jaxpr"]))
    if name == "cond":
        return bind(equation, operands, branches=tuple(map(_rewritten, params["branches"])))
    if name in _SINGULAR or name == "custom_jvp_call":
        result: Any = equation.outvars[0].aval
        for index, x in enumerate(operands):
            if isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.floating):
                # Filtering must come before the sum that undoes a broadcast.
                operands[index] = _filtered(jnp.broadcast_to(x, result.shape) if name in _SINGULAR else x)
    return bind(equation, operands)
