"""What the results of a function may depend on, read from its jaxpr."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Literal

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
        return function(lambda label, value: checkpoint_name(traced(value, zero), own + label), *arguments)

    program, shapes = jax.make_jaxpr(marked, return_shape=True)(False, *arguments)
    found: dict[Any, frozenset[str]] = {}

    def read(variable: Any) -> frozenset[str]:
        return frozenset() if isinstance(variable, Literal) else found.get(variable, frozenset())

    for equation in program.eqns:
        labels = frozenset[str]().union(*map(read, equation.invars))
        if equation.primitive.name == "name" and equation.params["name"].startswith(own):
            labels |= {equation.params["name"].removeprefix(own)}
        found.update(dict.fromkeys(equation.outvars, labels))
    return jax.tree.unflatten(jax.tree.structure(shapes), [Sources(read(out)) for out in program.jaxpr.outvars])


def traced(value: Any, false: Array) -> Array:
    """``value`` as a tracer, given a traced False, even where constants are folded."""
    return jnp.where(false, value, value)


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
        return dict(zip(results, map(jnp.asarray, jax.core.eval_jaxpr(part, self.program.consts, *given)), strict=True))
