"""Whether a target's density has a gradient that is worth following."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jbayes._core.precision import float_dtype
from jbayes._tracing.jaxprs import Facts, callee, propagate
from jbayes.models import Target, evaluate, unconstrained

_FLAT = frozenset(["floor", "ceil", "round", "sign", "stop_gradient"])
# The facts of a value pair a latent variable with each of these that holds: it depends on it, and has a derivative.
_DEPENDS, _SMOOTH = "depends", "smooth"


def _abstract(target: Target) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(target)
    shapes = tuple(jax.ShapeDtypeStruct(jnp.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves)
    return structure, shapes, float_dtype()


def gradient_fault(target: Target) -> str | None:
    """Why JAX cannot differentiate the density, if it cannot."""
    return _gradient_fault(*_abstract(target))


@functools.lru_cache(maxsize=256)
def _gradient_fault(structure: Any, shapes: tuple[Any, ...], dtype: Any) -> str | None:
    target = jax.tree.unflatten(structure, shapes)
    position = jax.ShapeDtypeStruct((target.unconstrained.size,), dtype)
    density = jax.jit(unconstrained.log_density)
    # An error of the model itself is raised here, so that those below can only come from differentiating it.
    density.eval_shape(target, position)
    try:
        jax.eval_shape(jax.grad(density, 1), target, position)
    except (ValueError, TypeError, NotImplementedError) as error:
        return f"JAX cannot differentiate the density ({str(error).splitlines()[0].split('. ')[0].rstrip('.')})"
    return None


def stepwise(target: Target) -> tuple[str, ...]:
    """The latent variables in which some term of the density, other than their own prior, is piecewise constant."""
    return _stepwise(*_abstract(target))


@functools.lru_cache(maxsize=256)
def _stepwise(structure: Any, shapes: tuple[Any, ...], dtype: Any) -> tuple[str, ...]:
    target = jax.tree.unflatten(structure, shapes)
    values = {name: jax.ShapeDtypeStruct(target.variables[name].shape, dtype) for name in target.latent}
    trace = jax.make_jaxpr(lambda values, target: evaluate.run_at(target, values).log_probs, return_shape=True)
    program, terms = trace(values, target)
    own = [frozenset([(name, _DEPENDS), (name, _SMOOTH)]) for name in sorted(values)]
    facts = dict(zip(sorted(terms), propagate(program, own + [frozenset()] * len(shapes), _rule), strict=True))
    # A support that moves with other variables is followed smoothly by the map to the unconstrained scale.
    moving = {name for name in target.latent if target.variables[name].support is None}

    def steps_in(term: str, name: str) -> bool:
        return term != name and (name, _DEPENDS) in facts[term] and (name, _SMOOTH) not in facts[term]

    return tuple(name for name in target.latent if any(steps_in(term, name) for term in facts.keys() - moving))


def _rule(equation: JaxprEqn, operands: list[Facts]) -> list[Facts]:
    """Where in doubt, as in a loop or under a custom derivative, a dependence counts as smooth."""
    name = equation.primitive.name
    if (inner := callee(equation)) is not None and not name.startswith("custom_"):
        return propagate(inner, operands, _rule)
    facts = frozenset[Any]().union(*operands)
    flat = frozenset(fact for fact in facts if fact[1] == _DEPENDS)
    results: list[Any] = equation.outvars
    return [facts if name not in _FLAT and jnp.issubdtype(v.aval.dtype, jnp.inexact) else flat for v in results]
