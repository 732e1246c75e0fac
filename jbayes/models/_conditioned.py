"""A program with its data, and what its variables are, which an abstract run of it shows.

All that evaluates, checks or draws from a model works on a ``Conditioned``. ``Target`` is one with the user's methods.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes._core.inputs import as_array, as_float, is_tracer, require
from jbayes._core.precision import precision_scope, tracing
from jbayes._core.records import record, static
from jbayes.errors import DataError, ModelError
from jbayes.models._dependence import as_tracer
from jbayes.models._program import ArrayTypes, Program, Values, Visitor, suggest, types_of
from jbayes.models.distributions import (
    Kind,
    base_support,
    cast,
    core,
    is_censored,
    is_circular,
    is_improper,
    is_masked,
    masked_latents,
    parameters,
    require_shape,
    unconstrained_size,
)

if TYPE_CHECKING:
    from jaxtyping import Array


Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Variable:
    """One variable of a target. A *fixed* one is a parameter that was conditioned on; an *observed* one is data."""

    role: Literal["latent", "observed", "fixed", "derived"]
    shape: Shape
    discrete: bool = False
    circular: bool = False
    improper: bool = False
    # The shape of the distribution, which is smaller than `shape` where observations repeat it.
    own_shape: Shape = ()
    # None where the support depends on other values, or the variable is masked, unless it is latent and discrete.
    support: Any = None
    unconstrained_size: int | None = None
    masked: bool = False
    censored: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@record
class Conditioned:
    """A pytree whose leaves are the data. The rest keys the compiled programs."""

    program: Program = static()
    constants: tuple[tuple[str, Any], ...] = static(default=())
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The centre of the starts and their spread on the unconstrained scale, for variables whose priors do not tell.
    starts: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)

    @property
    def variables(self) -> Mapping[str, Variable]:
        """Each variable's ``role`` and ``shape``, and whether it is ``discrete``, ``circular`` or ``improper``."""
        return _describe(self.program, self.constants, types_of(self.data))

    @property
    def latent(self) -> tuple[str, ...]:
        """The names of the variables to be inferred, parents first."""
        return tuple(name for name, variable in self.variables.items() if variable.role == "latent")


T = TypeVar("T", bound=Conditioned)


@functools.lru_cache(maxsize=256)
def _describe(program: Program, constants: tuple[Any, ...], types: ArrayTypes) -> Mapping[str, Variable]:
    if missing := program.missing_inputs([name for name, *_ in (*constants, *types)]):
        raise ModelError(missing[0])
    found: dict[str, Variable] = {}
    kinds = masked_latents(constants)

    def run(data: Values, false: Array) -> None:
        unknown = set()

        def choose(name: str, distribution: Any) -> Array:
            if name in data:
                require_shape(name, data[name], distribution)
                return cast(data[name], distribution)
            unknown.add(name)
            return as_tracer(cast(jnp.zeros(distribution.shape()), distribution), false)

        def record(name: str, distribution: Any, value: Array) -> Array:
            if not isinstance(distribution, dist.Unit):
                found[name] = _variable(distribution, None if name in unknown else value, kinds.get(name))
            return value

        for name, value in program.run({**dict(constants), **data}, Visitor(choose, record)).items():
            found[name] = Variable("derived", value.shape, discrete=not jnp.issubdtype(value.dtype, jnp.floating))

    # An eager call will run the model in float64, and the model may run in no other precision.
    wide = {} if tracing() else {np.dtype(np.float32): np.float64, np.dtype(np.int32): np.int64}
    with precision_scope(np.float64) if wide else contextlib.nullcontext():
        data = {name: jax.ShapeDtypeStruct(shape, wide.get(dtype, dtype)) for name, shape, dtype in types}
        jax.eval_shape(run, data, False)
    latent = [name for name, variable in found.items() if variable.role == "latent"]
    for name, variable in found.items():
        if variable.role == "observed" and not program.is_outcome(name, latent):
            found[name] = dataclasses.replace(variable, role="fixed")
    return MappingProxyType(found)


def _variable(distribution: Any, observed: Array | None, kind: Kind | None) -> Variable:
    """``kind`` is that of the pseudo-prior of its masked entries, if it has one."""
    own_shape = tuple(distribution.shape())
    support, masked = base_support(distribution), is_masked(distribution)
    # Masked data may lie outside the support, and no conjugate rule knows a masked prior.
    binding = not masked or (support.is_discrete and (observed is None or kind is not None))
    constant = binding and not any(map(is_tracer, parameters(support)))
    flat = isinstance(core(distribution), dist.ImproperUniform)
    return Variable(
        role="latent" if observed is None else "observed",
        shape=own_shape if observed is None else observed.shape,
        discrete=bool(support.is_discrete),
        circular=is_circular(distribution),
        improper=flat if kind in ("standard", "own") else is_improper(distribution),
        own_shape=own_shape,
        support=support if constant else None,
        unconstrained_size=unconstrained_size(distribution),
        masked=masked,
        censored=is_censored(distribution),
    )


def latent_arrays(target: Conditioned, values: Values, what: str, partial: bool = False) -> dict[str, Any]:
    """The latent variables among ``values``, as arrays. Derived quantities are passed over."""
    variables, latent = target.variables, target.latent
    if not isinstance(values, Mapping):
        raise DataError(f"{what} must be a dict with an array for each of: {', '.join(latent)}.")
    for name in values:
        if name not in variables:
            raise DataError(f"{what} names {name!r}, which is not a variable. {suggest(name, latent)}")
        if variables[name].role in ("observed", "fixed"):
            raise DataError(f"{what} names {name!r}, which is observed. Leave it out, or condition on the new value.")
    if not partial and (missing := [name for name in latent if name not in values]):
        raise DataError(f"{what} lacks {', '.join(missing)}. Give every latent variable, or condition on it.")
    arrays = {}
    for name in latent:
        if name in values:
            arrays[name] = array = (as_array if variables[name].discrete else as_float)(name, values[name])
            if variables[name].discrete and array.dtype.kind == "f":
                require(name, array, array % 1 == 0, "its distribution is discrete, so it must be a whole number.")
    return arrays


def leading_shape(target: Conditioned, arrays: Values) -> Shape:
    """The axes, such as (chain, draw), that all the arrays have in front of their variables' own."""
    leading: dict[Shape, str] = {}
    for name, array in arrays.items():
        shape = target.variables[name].shape
        extra = array.ndim - len(shape)
        if extra < 0 or array.shape[extra:] != shape:
            raise DataError(f"{name} has shape {array.shape}, but in this target it has shape {shape}. Reshape it.")
        leading[array.shape[:extra]] = name
    if len(leading) > 1:
        found = ", ".join(f"{name} has {shape}" for shape, name in leading.items())
        raise DataError(f"The variables must have the same leading axes, but {found}. Reshape them.")
    return next(iter(leading), ())
