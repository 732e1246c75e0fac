"""Giving a program its data, and the checks that those must pass."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_array, is_tracer, require, require_finite
from jbayes._core.precision import precision_scope, to_numpy, tracing
from jbayes.errors import ModelError
from jbayes.models import _evaluate
from jbayes.models._conditioned import Conditioned, T
from jbayes.models._indices.check import check_indices
from jbayes.models._mask_analysis import with_pseudo_priors
from jbayes.models._program import PREFIX, Layout, Values, Visitor, Written, frozen
from jbayes.models._traced import traced, untraced
from jbayes.models.distributions import (
    Limits,
    base_support,
    cast,
    in_support,
    is_circle,
    is_masked,
    kept_entries,
    parameters,
)

if TYPE_CHECKING:
    from jaxtyping import Array


_REMEDY = "Correct the data, or choose a distribution that allows them."


def condition(target: T, values: Values, checked: bool = True) -> T:
    """Within one call, the model is traced once for each shape. Unless ``checked``, only shapes can be wrong."""
    target.program.check_names(values)
    stated = _evaluate.as_stated(target)
    program, data, values = untraced(target.program).take_inputs(stated.data, values)
    constants = dict(stated.constants)
    for name, value in values.items():
        data.pop(name, None)
        constants.pop(name, None)
        if isinstance(value, int | str | None) and name not in program.random_names:
            constants[name] = value
        else:
            data[name] = store(name, value)
    pairs = tuple(sorted(constants.items()))
    target = dataclasses.replace(target, program=program, constants=pairs, data=dict(sorted(data.items())))
    if missing := program.missing_inputs([*data, *constants]):
        if any(name in data for name in program.random_names):
            raise ModelError(missing[0])
        return target
    if isinstance(program, Written):
        target = dataclasses.replace(target, program=traced(program, pairs, data))
    if checked:
        _check_given(target, data)
        if program.layout is not None and not tracing():
            _check_worked_out(target, program.layout)
        check_indices(target)
    return with_pseudo_priors(target)


def store(name: str, value: Any) -> Any:
    """An array without NaN that the caller cannot change later, with floats kept in float64."""
    array = as_array(name, value)
    if not is_tracer(array):
        # A censoring limit may be infinite, so infinity is checked once the variables are known.
        require_finite(name, np.where(np.isinf(array), 0, array))
    return frozen(array)


def require_in_support(name: str, value: Any, support: Any, remedy: str) -> None:
    if any(map(is_tracer, parameters((value, support)))) or is_circle(support):
        return
    with jax.ensure_compile_time_eval(), precision_scope(np.float64):
        inside = support(value * 1)
    require(name, value, inside, f"that is outside its support, {support}. {remedy}")


def _check_given(target: Conditioned, names: Values) -> None:
    """Raise an error if one of the named observations lies outside a support that no latent variable can move."""
    variables, moving = target.variables, set()
    for name in names:
        if not (name.startswith(PREFIX) or (name in variables and variables[name].censored)):
            require_finite(name, target.data[name])
        if name in variables and not is_tracer(value := target.data[name]):
            variable = variables[name]
            if variable.discrete and not variable.censored:
                require(name, value, value % 1 == 0, f"its distribution is discrete. {_REMEDY}")
            if variable.support is None:
                moving.add(name)
            else:
                require_in_support(name, value, variable.support, _REMEDY)
    if not moving or any(map(is_tracer, target.data.values())):
        return

    def run(latent: Values) -> None:
        def choose(name: str, distribution: Any) -> Array:
            if name in moving and not is_masked(distribution):
                require_in_support(name, target.data[name], base_support(distribution), _REMEDY)
            return cast({**latent, **target.data}[name], distribution)

        with jax.ensure_compile_time_eval():
            target.program.run(_evaluate.inputs_of(target), Visitor(choose))

    # Only the latent variables are abstract here, so a support that depends on data alone has concrete bounds.
    with precision_scope(np.float64):
        jax.eval_shape(run, {name: jax.ShapeDtypeStruct(variables[name].shape, float) for name in target.latent})


@functools.partial(jax.jit, static_argnums=1)
def _inspect(target: Conditioned, with_parameters: bool) -> tuple[dict[str, Any], dict[str, Array]]:
    trace = _evaluate.run_anywhere(target)
    observed, undefined = {}, {}
    for name, value in trace.observations.items():
        distribution = trace.distributions[name]
        support, kept = base_support(distribution), jnp.broadcast_to(kept_entries(distribution), value.shape)
        defined = in_support(support.unbounded(), value) if isinstance(support, Limits) else jnp.isfinite(value)
        observed[name] = value, kept, defined, in_support(support, value)
    for name, distribution in trace.distributions.items() if with_parameters else ():
        leaves = [leaf for leaf in parameters(distribution) if is_tracer(leaf)]
        undefined[name] = jnp.array([jnp.isnan(leaf).any() for leaf in leaves], bool).any()
    return observed, undefined


def _check_worked_out(target: Conditioned, layout: Layout) -> None:
    """Raise an error for an observation that no mask hides and that cannot be, and for NaN that reaches a parameter."""
    gaps = [key for key, value in target.data.items() if value.dtype.kind == "f" and np.isnan(value).any()]
    with precision_scope(np.float64):
        observed, undefined = to_numpy(_inspect(target, bool(gaps)))
    for name in (name for name in layout.names if name in layout.fixed_mask and name in observed):
        (value, kept, defined, inside), variable = observed[name], target.variables[name]
        rule = "limits must be in order, and an exact value" if variable.censored else "an observation must be"
        require(name, value, ~kept | defined, f"{rule} finite. Drop, fill or mask it.")
        if variable.discrete and not variable.censored:
            require(name, value, ~kept | (np.nan_to_num(value) % 1 == 0), f"its distribution is discrete. {_REMEDY}")
        if name in layout.fixed_support:
            support = "" if variable.support is None else f", {variable.support}"
            require(name, value, ~kept | inside, f"that is outside its support{support}. {_REMEDY}")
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
