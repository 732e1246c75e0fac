"""What a target's variables are, found by an abstract run of its program, and checks of values against them."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jbayes._core.inputs import as_array, as_float, is_tracer, require, require_finite
from jbayes._core.precision import precision_scope, tracing
from jbayes.errors import DataError, ModelError
from jbayes.models import _distributions
from jbayes.models._arguments import PREFIX
from jbayes.models._dependence import traced
from jbayes.models._masks import Kind, masked_latents
from jbayes.models._parameters import parameters
from jbayes.models._program import Program, Values, Visitor, suggest

if TYPE_CHECKING:
    from jaxtyping import Array

    from jbayes.models._target import Target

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


def store(name: str, value: Any) -> Any:
    """An array without NaN that the caller cannot change later, with floats kept in float64."""
    array = as_array(name, value)
    if is_tracer(array):
        return array
    # A censoring limit may be infinite, so infinity is checked once the variables are known.
    require_finite(name, np.where(np.isinf(array), 0, array))
    array = np.array(array, np.float64 if array.dtype.kind == "f" else None)
    array.flags.writeable = False
    return array


def cast(value: Any, distribution: Any) -> Array:
    """A value in the number type that its distribution works in."""
    if not _distributions.base_support(distribution).is_discrete:
        return jnp.asarray(as_float("value", value))
    # The censoring limit of a count need not be a whole number.
    return jnp.asarray(value) if _distributions.is_censored(distribution) else jnp.asarray(value).astype(int)


def describe(target: Target) -> Mapping[str, Variable]:
    types = {name: jax.typeof(value) for name, value in target.data.items()}
    shapes = tuple((name, own.shape, own.dtype) for name, own in types.items())
    return _describe(target.program, target.constants, shapes)


@functools.lru_cache(maxsize=256)
def _describe(program: Program, constants: tuple[Any, ...], shapes: tuple[Any, ...]) -> Mapping[str, Variable]:
    if missing := program.missing_inputs([name for name, *_ in (*constants, *shapes)]):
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
            return traced(cast(jnp.zeros(distribution.shape()), distribution), false)

        def record(name: str, distribution: Any, value: Array) -> Array:
            if not isinstance(distribution, dist.Unit):
                found[name] = _variable(distribution, None if name in unknown else value, kinds.get(name))
            return value

        for name, value in program.run({**dict(constants), **data}, Visitor(choose, record)).items():
            found[name] = Variable("derived", value.shape, discrete=not jnp.issubdtype(value.dtype, jnp.floating))

    # An eager call will run the model in float64, and JAX warns of an array that it meets in both precisions.
    wide = {} if tracing() else {np.dtype(np.float32): np.float64, np.dtype(np.int32): np.int64}
    with precision_scope(np.float64) if wide else contextlib.nullcontext():
        data = {name: jax.ShapeDtypeStruct(shape, wide.get(dtype, dtype)) for name, shape, dtype in shapes}
        jax.eval_shape(run, data, False)
    latent = [name for name, variable in found.items() if variable.role == "latent"]
    for name, variable in found.items():
        if variable.role == "observed" and not program.is_outcome(name, latent):
            found[name] = dataclasses.replace(variable, role="fixed")
    return MappingProxyType(found)


def require_shape(name: str, value: Array, distribution: Any) -> None:
    own_shape = tuple(distribution.shape())
    if not repeats(value.shape, own_shape, distribution.event_dim):
        raise DataError(
            f"{name} has shape {value.shape}, but its distribution has shape {own_shape}. "
            f"Reshape {name} to match, or mend the shapes of its parameters."
        )


def _variable(distribution: Any, observed: Array | None, kind: Kind | None) -> Variable:
    """``kind`` is that of the pseudo-prior of its masked entries, if it has one."""
    own_shape = tuple(distribution.shape())
    support, masked = _distributions.base_support(distribution), _distributions.is_masked(distribution)
    # Masked data may lie outside the support, and no conjugate rule knows a masked prior.
    binding = not masked or (support.is_discrete and (observed is None or kind is not None))
    constant = binding and not any(map(is_tracer, parameters(support)))
    flat = isinstance(_distributions.core(distribution), dist.ImproperUniform)
    return Variable(
        role="latent" if observed is None else "observed",
        shape=own_shape if observed is None else observed.shape,
        discrete=bool(support.is_discrete),
        circular=_distributions.is_circular(distribution),
        improper=flat if kind in ("standard", "own") else _distributions.is_improper(distribution),
        own_shape=own_shape,
        support=support if constant else None,
        unconstrained_size=_distributions.unconstrained_size(distribution),
        masked=masked,
        censored=_distributions.is_censored(distribution),
    )


def repeats(shape: Shape, own: Shape, event_dim: int) -> bool:
    """Whether ``shape`` holds independent repeats of a distribution of shape ``own``, with no entry used twice."""
    pairs = enumerate(zip(reversed(own), reversed(shape), strict=False))
    return len(shape) >= len(own) and all(a == b or (a == 1 and axis >= event_dim) for axis, (a, b) in pairs)


def require_in_support(name: str, value: Any, support: Any, remedy: str) -> None:
    if any(map(is_tracer, parameters((value, support)))) or type(support) is type(constraints.circular):
        return
    with jax.ensure_compile_time_eval(), precision_scope(np.float64):
        inside = support(value * 1)
    require(name, value, inside, f"that is outside its support, {support}. {remedy}")


def check_observations(target: Target, names: Values) -> None:
    """Raise an error if one of the named observations lies outside a support that no latent variable can move."""
    variables, remedy = describe(target), "Correct the data, or choose a distribution that allows them."
    moving = set()
    for name in names:
        if not (name.startswith(PREFIX) or (name in variables and variables[name].censored)):
            require_finite(name, target.data[name])
        if name in variables and not is_tracer(value := target.data[name]):
            variable = variables[name]
            if variable.discrete and not variable.censored:
                require(name, value, value % 1 == 0, f"its distribution is discrete. {remedy}")
            if variable.support is None:
                moving.add(name)
            else:
                require_in_support(name, value, variable.support, remedy)
    if not moving or any(map(is_tracer, target.data.values())):
        return

    def run(latent: Values) -> None:
        def choose(name: str, distribution: Any) -> Array:
            if name in moving and not _distributions.is_masked(distribution):
                require_in_support(name, target.data[name], _distributions.base_support(distribution), remedy)
            return cast({**latent, **target.data}[name], distribution)

        with jax.ensure_compile_time_eval():
            target.program.run({**dict(target.constants), **jax.tree.map(jnp.asarray, target.data)}, Visitor(choose))

    # Only the latent variables are abstract here, so a support that depends on data alone has concrete bounds.
    with precision_scope(np.float64):
        jax.eval_shape(
            run, {n: jax.ShapeDtypeStruct(v.shape, float) for n, v in variables.items() if v.role == "latent"}
        )


def latent_arrays(target: Target, values: Values, what: str, partial: bool = False) -> dict[str, Any]:
    """The latent variables among ``values``, as arrays. Derived quantities are passed over."""
    variables, latent = describe(target), target.latent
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


def leading_shape(target: Target, arrays: Values) -> Shape:
    """The axes, such as (chain, draw), that all the arrays have in front of their variables' own."""
    leading: dict[Shape, str] = {}
    for name, array in arrays.items():
        shape = describe(target)[name].shape
        extra = array.ndim - len(shape)
        if extra < 0 or array.shape[extra:] != shape:
            raise DataError(f"{name} has shape {array.shape}, but in this target it has shape {shape}. Reshape it.")
        leading[array.shape[:extra]] = name
    if len(leading) > 1:
        found = ", ".join(f"{name} has {shape}" for shape, name in leading.items())
        raise DataError(f"The variables must have the same leading axes, but {found}. Reshape them.")
    return next(iter(leading), ())
