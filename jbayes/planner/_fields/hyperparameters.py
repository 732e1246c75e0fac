"""A field's hyperparameters as one unconstrained vector."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from typing import TYPE_CHECKING, Protocol

import jax.numpy as jnp
import numpy as np

from jbayes.models import Program, Target, Values, Visitor, flat, observe, unconstrained
from jbayes.planner._analysis.graph import Graph
from jbayes.planner._fields.structure import Field, sums_to_zero

if TYPE_CHECKING:
    from jaxtyping import Array


class HasHyperparameters(Protocol):
    @property
    def graph(self) -> Graph: ...

    @property
    def hyperparameters(self) -> tuple[str, ...]: ...


@dataclasses.dataclass(frozen=True)
class _Supports(Program):
    field: HasHyperparameters

    @property
    def random_names(self) -> Collection[str]:
        return self.field.hyperparameters

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        for name in self.field.hyperparameters:
            variable = self.field.graph.variables[name]
            visit(name, flat(variable.shape, variable.support))
        return {}


def space_of(field: HasHyperparameters, data: Values) -> Target:
    """A target of the hyperparameters alone, of which only the supports count. Few of those need the model's data."""
    graph = field.graph
    if all(graph.variables[name].support is not None for name in field.hyperparameters):
        return Target(_Supports(field))
    others = {name: np.zeros(graph.variables[name].shape) for name in graph.latent if name not in field.hyperparameters}
    return observe(Target(graph.signature.program, graph.signature.constants, dict(data)), others)


def hyperparameters_at(field: HasHyperparameters, data: Values, position: Array) -> tuple[dict[str, Array], Array]:
    """Their values, and the log Jacobian."""
    trace, log_jacobian = unconstrained._run(space_of(field, data), position)
    return {name: trace.values[name] for name in field.hyperparameters}, log_jacobian


def variables_in(field: Field, vector: Array) -> dict[str, Array]:
    """The field's variables, from their entries in one vector."""
    variables = [field.graph.variables[name] for name in field.names]
    pieces = jnp.split(vector, np.cumsum([variable.size for variable in variables])[:-1])
    found = {name: x.reshape(own.shape) for name, x, own in zip(field.names, pieces, variables, strict=True)}
    # NumPyro's test of a zero sum leaves no room for the rounding of a solve.
    return {name: x - x.mean() if sums_to_zero(field.graph, name) else x for name, x in found.items()}
