"""What the results of a function, and the terms of a program, may depend on. It is read from their jaxprs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import JaxprEqn, Literal

from jbayes._tracing.jaxprs import propagate
from jbayes.errors import ModelError
from jbayes.models._program import ArrayTypes, Layout, Program, Values, Visitor, abstract
from jbayes.models.distributions import base_support, cast, in_support, kept_entries, log_prob, require_shape

if TYPE_CHECKING:
    from jaxtyping import Array

Mark = Callable[[str, Any], "Array"]

_TAG = "jbayes:"


class Sources(frozenset[str]):
    """The labels of the marks that a value may depend on."""


def sources(function: Callable[..., Any], *arguments: Any) -> Any:
    """The result of ``function(mark, *arguments)``, with each array replaced by its :class:`Sources`.

    ``mark(label, value)`` returns the value, traced and labelled. Nothing is computed. A result of an inner program is
    taken to depend on all its arguments.
    """
    own = f"{_TAG}{id(function)}:"

    def marked(zero: Array, *arguments: Any) -> Any:
        return function(lambda label, value: checkpoint_name(as_tracer(value, zero), own + label), *arguments)

    program, shapes = jax.make_jaxpr(marked, return_shape=True)(False, *arguments)

    def rule(equation: JaxprEqn, operands: list[frozenset[str]]) -> list[frozenset[str]]:
        labels = frozenset[str]().union(*operands)
        if equation.primitive.name == "name" and equation.params["name"].startswith(own):
            labels |= {equation.params["name"].removeprefix(own)}
        return [labels] * len(equation.outvars)

    found = propagate(program, [frozenset()] * len(program.in_avals), rule)
    return jax.tree.unflatten(jax.tree.structure(shapes), map(Sources, found))


def as_tracer(value: Any, false: Array) -> Array:
    """``value`` as a tracer, given a traced False, even where constants are folded."""
    return jnp.where(false, value, value)


class SiteSources(NamedTuple):
    """The sites of a program in order, and the other sites that their parts read.

    A term reads its own variable only through its parameters, as in a scan. Only an observed site has the sources of a
    ``value`` and a ``support``. The ``distributions`` hold tracers, so only their form can be read.
    """

    distributions: dict[str, Any]
    latent: list[str]
    derived: list[str]
    term: dict[str, Sources]
    value: dict[str, Sources]
    mask: dict[str, Sources]
    support: dict[str, Sources]


def site_sources(program: Program, constants: Values, types: ArrayTypes) -> SiteSources:
    """Found by one abstract run, which raises whatever the model raises."""
    found = SiteSources({}, [], [], {}, {}, {}, {})

    def run(mark: Mark, data: Values) -> tuple[dict[str, Array], ...]:
        terms, values, masks, supports = {}, {}, {}, {}

        def choose(name: str, distribution: Any) -> Array:
            if name in data:
                return cast(data[name], distribution)
            found.latent.append(name)
            return mark(name, cast(jnp.zeros(distribution.shape()), distribution))

        def record(name: str, distribution: Any, value: Array) -> Array:
            if isinstance(distribution, dist.Unit):
                terms[name] = distribution.log_factor
                return value
            require_shape(name, value, distribution)
            found.distributions[name], masks[name] = distribution, kept_entries(distribution)
            own = jnp.zeros_like(value) if name in found.latent else cast(value, distribution)
            terms[name] = log_prob(distribution, own)
            if name in found.latent:
                return value
            values[name], supports[name] = value, in_support(base_support(distribution), value)
            return mark(name, value)

        found.derived.extend(program.run({**constants, **data}, Visitor(choose, record)))
        return terms, values, masks, supports

    return SiteSources(*found[:3], *sources(run, abstract(types)))


@functools.lru_cache(maxsize=256)
def layout_of(program: Program, constants: tuple[Any, ...], types: ArrayTypes, precision: np.dtype) -> Layout:
    """``precision`` is that of the current scope, and only keys the cache."""
    found = site_sources(program, dict(constants), types)
    if not found.term:
        raise ModelError("The model has no sample site. Pass a function that calls numpyro.sample.")
    value, mask, support = (
        frozenset(name for name, origins in part.items() if origins.isdisjoint(found.latent))
        for part in (found.value, found.mask, found.support)
    )
    parents = tuple((name, frozenset(origins - {name})) for name, origins in found.term.items())
    names, tied = (*found.distributions, *found.derived), frozenset(found.value) - value
    return Layout(names, tuple(found.latent), parents, tied, value & mask, value & mask & support)


class Sliced:
    """A function from arrays to a list of arrays, of which some results can be had from only what they need."""

    def __init__(self, function: Callable[..., list[Array]], *arguments: Any) -> None:
        self.program = jax.make_jaxpr(function)(*arguments)

    def _slice(self, results: Collection[int]) -> tuple[list[Any], set[Any]]:
        """The equations behind these results, and all the variables that they read."""
        jaxpr, equations = self.program.jaxpr, []
        live = {out for place in results if not isinstance(out := jaxpr.outvars[place], Literal)}
        for equation in reversed(jaxpr.eqns):
            if not live.isdisjoint(equation.outvars):
                equations.append(equation)
                live.update(variable for variable in equation.invars if not isinstance(variable, Literal))
        return equations[::-1], live

    def needs(self, results: Collection[int]) -> set[int]:
        """The places of the arguments that these results read."""
        live = self._slice(results)[1]
        return {place for place, variable in enumerate(self.program.jaxpr.invars) if variable in live}

    def __call__(self, results: list[int], arguments: dict[int, Array]) -> dict[int, Array]:
        jaxpr = self.program.jaxpr
        outvars = [jaxpr.outvars[place] for place in results]
        part = jaxpr.replace(eqns=self._slice(results)[0], outvars=outvars)
        given = (arguments.get(place, False) for place in range(len(jaxpr.invars)))
        # This keeps the line of source of each equation, which the check of indices reads.
        return dict(zip(results, map(jnp.asarray, jax.core.eval_jaxpr(part, self.program.consts, *given)), strict=True))
