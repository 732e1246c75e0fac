"""Targets from a log density that the user wrote."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jbayes._core.conversions import on_fresh_views
from jbayes._core.inputs import as_array
from jbayes.errors import DataError, ModelError
from jbayes.models._conditioning import require_in_support, store
from jbayes.models._program import Values, Visitor, Written, require_known, suggest
from jbayes.models._target import Target
from jbayes.models.distributions import flat

if TYPE_CHECKING:
    from jaxtyping import Array


def from_log_density(
    fn: Callable[..., Any], init: Values, *, data: Values | None = None, supports: Values | None = None
) -> Target:
    """A target with the log density ``fn(values, **data)``, where ``values`` is a dict of arrays.

    ``init`` gives their shapes and the centre of the starts. ``supports`` maps names to NumPyro constraints; the rest
    are real. ``fn`` sees constrained values and leaves Jacobians to jbayes.

    >>> target = jb.from_log_density(
    ...     lambda values, rate: 2 * jnp.log(values["x"]) - rate * values["x"],
    ...     {"x": 1.0},
    ...     data={"rate": 1.0},
    ...     supports={"x": dist.constraints.positive},
    ... )
    >>> float(target.log_density({"x": 1.0})), float(target.log_density({"x": -1.0}))
    (-1.0, -inf)
    """
    if not isinstance(init, Mapping) or not init:
        raise ModelError('init must be a dict with an array for each variable, such as {"x": np.zeros(3)}.')
    data, supports = data or {}, supports or {}
    for name, support in supports.items():
        if name not in init:
            raise ModelError(f"supports names {name!r}, which is not in init. {suggest(name, init)}")
        if not isinstance(support, constraints.Constraint):
            raise ModelError(f"The support of {name} must be a NumPyro constraint, such as dist.constraints.positive.")
    if shared := sorted(set(init) & set(data)):
        raise ModelError(f"{shared[0]!r} is in both init and data. Rename one of them.")
    starts, priors = {}, {}
    for name, value in init.items():
        support = supports.get(name, constraints.real)
        array = store(name, as_array(name, value) * (1 if support.is_discrete else 1.0))
        if array.ndim < support.event_dim:
            raise DataError(f"init gives {name} the shape {array.shape}, too few axes for the support {support}.")
        require_in_support(name, array, support, "Give init a value inside it.")
        starts[name] = (array, np.ones(()))
        priors[name] = flat(array.shape, support)
    return Target(_Density(fn, priors, tuple(sorted(data))), starts=starts).condition(**data)


@dataclasses.dataclass(frozen=True, eq=False)
class _Density(Written):
    function: Callable[..., Any]
    priors: dict[str, dist.Distribution]
    inputs: tuple[str, ...]

    states_priors = False

    @property
    def model(self) -> Hashable:
        return self.function if isinstance(self.function, Hashable) else self

    @property
    def functions(self) -> Iterable[Any]:
        return [self.function]

    @property
    def structure(self) -> Hashable:
        return self.inputs

    @property
    def random_names(self) -> Collection[str]:
        return self.priors

    def run(self, data: Values, visit: Visitor) -> dict[str, Array]:
        values = {name: visit(name, prior) for name, prior in self.priors.items()}
        result = jnp.asarray(on_fresh_views(self.function)(values, **{name: data[name] for name in self.inputs}))
        if result.shape != ():
            raise ModelError(f"The log density must be a scalar, but it has shape {result.shape}. Sum its terms.")
        visit("the log density", dist.Unit(result))
        return {}

    def check_names(self, given: Collection[str]) -> None:
        require_known(given, [*self.random_names, *self.inputs], "The target has no variable or data named")
