"""A gradient that stays finite where the chain rule meets 0 · ∞.

√(b x) at x = 0 does not depend on b, yet its derivative comes out as ∞ · 0. The branch that ``where`` does not take
does the same if it holds a NaN. Either spoils the whole gradient, unless it is dropped where it arises.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal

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


def with_finite_cotangents(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """The same function. In its reverse-mode derivative, an elementwise operation passes back 0 for NaN and ±∞."""
    return lambda x: _run(jax.make_jaxpr(function)(x), [x])[0]


def _run(program: Any, inputs: Sequence[Any]) -> list[Any]:
    jaxpr = program.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*program.consts, *inputs], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, _apply(equation, list(map(read, equation.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


def _rewritten(program: Any) -> Any:
    inputs = (jax.ShapeDtypeStruct(own.shape, own.dtype, weak_type=own.weak_type) for own in program.in_avals)
    return jax.make_jaxpr(lambda *values: _run(program, values))(*inputs)


def _apply(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
    primitive, params = equation.primitive, dict(equation.params)
    if primitive.name == "jit":
        return _run(params["jaxpr"], operands)
    if primitive.name == "scan":
        params["jaxpr"] = _rewritten(params["jaxpr"])
    elif primitive.name == "cond":
        params["branches"] = tuple(map(_rewritten, params["branches"]))
    elif primitive.name in _SINGULAR or primitive.name == "custom_jvp_call":
        result: Any = equation.outvars[0].aval
        for index, x in enumerate(operands):
            if isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.floating):
                # Filtering must come before the sum that undoes a broadcast.
                operands[index] = _filtered(jnp.broadcast_to(x, result.shape) if primitive.name in _SINGULAR else x)
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return results if primitive.multiple_results else [results]
