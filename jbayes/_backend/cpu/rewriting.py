"""Replacing single operations of a traced program, at any depth, by forms that suit a CPU.

It comes after derivatives and ``vmap``, so it reaches the operations that they have made, and knows their real sizes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun, jaxprs_in_params

from jbayes._backend.cpu.loops import unfused
from jbayes._core import elementary
from jbayes._core.platform import on_cpu
from jbayes._tracing.jaxprs import subjaxprs

T = TypeVar("T")
# The function of its operands that replaces an equation, or None.
Rule = Callable[[JaxprEqn], Callable[..., Any] | None]

# Fewer logs than this are left to the C library. XLA stores those, whereas it would repeat the arithmetic of a
# vectorised one for each row that it is broadcast to.
_MANY_LOGS = 256
# From this many rows on, the sums of a few columns are several times as fast in rows of about the second figure.
_LONG_SUM, _ROW = 256, 64


def vectorized_log(equation: JaxprEqn, count: int = 1) -> Callable[..., Any] | None:
    """The rule that puts ``elementary``'s logs in place of the C library's. They take longer to compile.

    ``count`` is the number of problems over which the equation is about to be mapped.
    """
    if (name := equation.primitive.name) not in ("log", "log1p"):
        return None
    operand: Any = equation.invars[0].aval
    return getattr(elementary, name) if count * operand.size >= _MANY_LOGS and operand.dtype == "float64" else None


def widened_sum(equation: JaxprEqn) -> Callable[..., Any] | None:
    """The rule for a long sum in each of a few chains, whose axis is last."""
    if equation.primitive.name != "reduce_sum" or not on_cpu():
        return None
    terms, result = (cast(Any, own[0].aval) for own in (equation.invars, equation.outvars))
    by_chain = result.ndim == 1 and terms.ndim - 1 not in equation.params["axes"] and 1 < result.size < _ROW // 4
    return functools.partial(unfused, _sum_by_rows) if by_chain and terms.size >= _LONG_SUM * result.size else None


def _sum_by_rows(terms: Any) -> Any:
    count, total = terms.shape[-1], functools.partial(jax.lax.reduce_sum, axes=(0,))
    flat, width = terms.ravel(), _ROW - _ROW % count
    whole, rest = jax.numpy.split(flat, [len(flat) - len(flat) % width])
    return total(total(whole.reshape(-1, width)).reshape(-1, count)) + total(rest.reshape(-1, count))


def rewritten(function: Callable[..., T], rules: Sequence[Rule]) -> Callable[..., T]:
    """``function``, for ``jit``, with each equation replaced by the first rule that applies to it."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> T:
        # As one call, the program is not traced again equation by equation when it is evaluated.
        program, shapes = jax.make_jaxpr(jax.jit(lambda: function(*arguments, **options)), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(_program(rules, program))())

    return wrapper


def _applies(rules: Sequence[Rule], equation: JaxprEqn) -> bool:
    """To it or inside it, though not in a branch for other platforms."""
    inner = subjaxprs(equation)
    if platforms := equation.params.get("branches_platforms"):
        inner = [branch for branch, names in zip(inner, platforms, strict=True) if "cpu" in (names or ())] or inner
    return any(rule(equation) for rule in rules) or any(_applies(rules, step) for own in inner for step in own.eqns)


def _program(rules: Sequence[Rule], program: Any) -> Any:
    if isinstance(program, Jaxpr):
        return program.replace(eqns=[_equation(rules, own) if _applies(rules, own) else own for own in program.eqns])
    return ClosedJaxpr(_program(rules, program.jaxpr), program.consts) if isinstance(program, ClosedJaxpr) else program


def _equation(rules: Sequence[Rule], equation: JaxprEqn) -> JaxprEqn:
    for replacement in filter(None, (rule(equation) for rule in rules)):
        (call,) = jax.make_jaxpr(jax.jit(replacement))(*(variable.aval for variable in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    nested = {name: value for name, value in equation.params.items() if list(jaxprs_in_params({name: value}))}
    return equation.replace(params={**equation.params, **jax.tree.map(functools.partial(_program, rules), nested)})
