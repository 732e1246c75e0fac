"""The sites of a NumPyro model and how they depend on each other, and the checks of its data that this allows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jbayes._core.inputs import is_tracer, require
from jbayes._core.precision import float_dtype, precision_scope, to_numpy
from jbayes.errors import ModelError
from jbayes.models import _evaluate
from jbayes.models._arguments import PREFIX
from jbayes.models._censoring import Limits
from jbayes.models._dependence import Mark, sources
from jbayes.models._distributions import base_support, kept_entries, log_prob
from jbayes.models._parameters import parameters
from jbayes.models._program import Program, Values, Visitor
from jbayes.models._variables import cast, require_shape

if TYPE_CHECKING:
    from jaxtyping import Array

    from jbayes.models._target import Target


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model's sites before any is conditioned on by name."""

    names: tuple[str, ...]
    latent: tuple[str, ...]
    # For each term of the density, the other sites that it reads.
    parents: tuple[tuple[str, frozenset[str]], ...]
    # The sites whose observations depend on latent variables.
    tied: frozenset[str]
    # The observed sites whose mask no latent variable can move, and those of them whose support none can move either.
    fixed_mask: frozenset[str]
    fixed_support: frozenset[str]

    def is_outcome(self, name: str, latent: Collection[str]) -> bool:
        parents = dict(self.parents)
        ancestors = set(parents[name])
        while more := set().union(*(parents[other] for other in ancestors)) - ancestors:
            ancestors |= more
        return not ancestors.isdisjoint(latent) or not any(name in others for others in parents.values())


def layout_of(program: Program, data: Values) -> Layout:
    """Found by one abstract run, which raises whatever the model raises."""
    shapes = tuple((key, jax.typeof(value).shape, jax.typeof(value).dtype) for key, value in sorted(data.items()))
    return _layout(program, shapes, float_dtype())


@functools.lru_cache(maxsize=256)
def _layout(program: Program, shapes: tuple[Any, ...], precision: np.dtype) -> Layout:
    names: list[str] = []
    latent: list[str] = []

    def run(mark: Mark, data: Values) -> dict[str, dict[str, Array]]:
        found: dict[str, dict[str, Array]] = {"term": {}, "value": {}, "mask": {}, "support": {}}

        def choose(name: str, distribution: Any) -> Array:
            latent.append(name)
            return mark(name, cast(jnp.zeros(distribution.shape()), distribution))

        def record(name: str, distribution: Any, value: Array) -> Array:
            if isinstance(distribution, dist.Unit):
                found["term"][name] = distribution.log_factor
                return value
            names.append(name)
            require_shape(name, value, distribution)
            if name not in latent:
                found["value"][name], found["mask"][name] = value, kept_entries(distribution)
                found["support"][name] = _inside(base_support(distribution), value)
                value = mark(name, value)
            found["term"][name] = log_prob(distribution, cast(value, distribution))
            return value

        names.extend(program.run(data, Visitor(choose, record)))
        return found

    found = sources(run, {key: jax.ShapeDtypeStruct(shape, dtype) for key, shape, dtype in shapes})
    if not found["term"]:
        raise ModelError("The model has no sample site. Pass a function that calls numpyro.sample.")
    value, mask, support = (
        frozenset(name for name, origins in found[part].items() if origins.isdisjoint(latent))
        for part in ("value", "mask", "support")
    )
    parents = tuple((name, frozenset(origins - {name})) for name, origins in found["term"].items())
    tied = frozenset(found["value"]) - value
    return Layout(tuple(names), tuple(latent), parents, tied, value & mask, value & mask & support)


def _inside(support: Any, value: Array) -> Array:
    """Whether each entry belongs to an event in the support."""
    inside = True if type(support) is type(constraints.circular) else support(value * 1)
    return jnp.broadcast_to(jnp.reshape(inside, jnp.shape(inside) + (1,) * support.event_dim), value.shape)


@functools.partial(jax.jit, static_argnums=1)
def _inspect(target: Target, with_parameters: bool) -> tuple[dict[str, Any], dict[str, Array]]:
    trace = _evaluate.run_anywhere(target)
    observed, undefined = {}, {}
    for name, value in trace.observations.items():
        distribution = trace.distributions[name]
        support, kept = base_support(distribution), jnp.broadcast_to(kept_entries(distribution), value.shape)
        defined = _inside(support.unbounded(), value) if isinstance(support, Limits) else jnp.isfinite(value)
        observed[name] = value, kept, defined, _inside(support, value)
    for name, distribution in trace.distributions.items() if with_parameters else ():
        leaves = [leaf for leaf in parameters(distribution) if is_tracer(leaf)]
        undefined[name] = jnp.array([jnp.isnan(leaf).any() for leaf in leaves], bool).any()
    return observed, undefined


def check_data(target: Target, layout: Layout) -> None:
    """Raise an error for an observation that no mask hides and that cannot be, and for NaN that reaches a parameter."""
    gaps = [key for key, value in target.data.items() if value.dtype.kind == "f" and np.isnan(value).any()]
    with precision_scope(np.float64):
        observed, undefined = to_numpy(_inspect(target, bool(gaps)))
    remedy = "Correct the data, or choose a distribution that allows them."
    for name in (name for name in layout.names if name in layout.fixed_mask and name in observed):
        (value, kept, defined, inside), variable = observed[name], target.variables[name]
        rule = "limits must be in order, and an exact value" if variable.censored else "an observation must be"
        require(name, value, ~kept | defined, f"{rule} finite. Drop, fill or mask it.")
        if variable.discrete and not variable.censored:
            require(name, value, ~kept | (np.nan_to_num(value) % 1 == 0), f"its distribution is discrete. {remedy}")
        if name in layout.fixed_support:
            support = "" if variable.support is None else f", {variable.support}"
            require(name, value, ~kept | inside, f"that is outside its support{support}. {remedy}")
    if not any(undefined.values()):
        return
    # The parameters may be undefined for another reason, so an argument is blamed only if filling it changes that.
    for index, key in enumerate(gaps):
        filled = {gap: np.nan_to_num(target.data[gap], nan=1.0) for gap in gaps[: index + 1]}
        with precision_scope(np.float64):
            still = to_numpy(_inspect(_evaluate.observe(target, filled), True)[1])
        if cured := [name for name in undefined if undefined[name] and not still[name]]:
            problem = f"it makes the parameters of {cured[0]} undefined, which no mask prevents. Drop or fill it."
            require(key.removeprefix(PREFIX), target.data[key], ~np.isnan(target.data[key]), problem)
