"""Whether a target's density has a gradient that is worth following."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from jbayes._core.precision import float_dtype
from jbayes.models import Target, evaluate, unconstrained

_FLAT = frozenset(["floor", "ceil", "round", "sign", "stop_gradient"])
_CALLS = frozenset(["jit", "pjit", "closed_call"])

# The latent variables that a value depends on at all, and those that it has a derivative in.
Reach = tuple[frozenset[str], frozenset[str]]
_NOTHING: Reach = (frozenset(), frozenset())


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
    own: list[Reach] = [(frozenset([name]),) * 2 for name in sorted(values)]
    reaches = _follow(program.jaxpr, own + [_NOTHING] * len(shapes))
    # A support that moves with other variables is followed smoothly by the map to the unconstrained scale.
    moving = {name for name in target.latent if target.variables[name].support is None}
    steps = (
        some - smooth - {term}
        for term, (some, smooth) in zip(sorted(terms), reaches, strict=True)
        if term not in moving
    )
    found = frozenset[str]().union(*steps)
    return tuple(name for name in target.latent if name in found)


def _follow(jaxpr: Any, inputs: list[Reach]) -> list[Reach]:
    """The reach of each output. Where in doubt, as in a loop, a dependence counts as smooth."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variables: Any) -> list[Reach]:
        return [_NOTHING if isinstance(v, Literal) else known.get(v, _NOTHING) for v in variables]

    for equation in jaxpr.eqns:
        name, reaches = equation.primitive.name, read(equation.invars)
        if name in _CALLS:
            outputs = _follow(next(iter(jaxprs_in_params(equation.params))), reaches)
        else:
            some, smooth = (frozenset[str]().union(*(reach[side] for reach in reaches)) for side in (0, 1))
            outputs = [
                (some, smooth if name not in _FLAT and jnp.issubdtype(v.aval.dtype, jnp.inexact) else frozenset())
                for v in equation.outvars
            ]
        known.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars)
