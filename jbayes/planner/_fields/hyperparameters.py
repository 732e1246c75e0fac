"""A field's hyperparameters as one unconstrained vector."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from jbayes.models import Program, Target, Values, Visitor, flat, unconstrained
from jbayes.planner._fields.structure import Field

if TYPE_CHECKING:
    from jaxtyping import Array


@dataclasses.dataclass(frozen=True)
class _Supports(Program):
    field: Field

    @property
    def random_names(self) -> Collection[str]:
        return self.field.hyperparameters

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        for name in self.field.hyperparameters:
            variable = self.field.graph.variables[name]
            visit(name, flat(variable.shape, variable.support))
        return {}


@functools.lru_cache(maxsize=256)
def space_of(field: Field) -> Target:
    """A target of the hyperparameters alone, with a flat density."""
    return Target(_Supports(field))


def hyperparameters_at(field: Field, position: Array) -> tuple[dict[str, Array], Array]:
    """Their values, and the log Jacobian."""
    trace, log_jacobian = unconstrained._run(space_of(field), position)
    return trace.values, log_jacobian


def variables_in(field: Field, vector: Array) -> dict[str, Array]:
    """The field's variables, from their entries in one vector."""
    variables = [field.graph.variables[name] for name in field.names]
    pieces = jnp.split(vector, np.cumsum([variable.size for variable in variables])[:-1])
    return {name: x.reshape(own.shape) for name, x, own in zip(field.names, pieces, variables, strict=True)}
