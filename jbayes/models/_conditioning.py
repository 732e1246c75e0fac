"""Giving a program its data, and the checks that those must pass."""

from __future__ import annotations

import dataclasses
import functools
import textwrap
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_array, is_tracer, require, require_finite
from jbayes._core.precision import float_dtype, precision_scope, to_numpy
from jbayes.errors import DataError, ModelError
from jbayes.models import _evaluate
from jbayes.models._conditioned import Conditioned, T, inspectable
from jbayes.models._dependence import layout_of
from jbayes.models._gaps import SEEN, without_gaps
from jbayes.models._indices.check import check_indices
from jbayes.models._mask_analysis import with_pseudo_priors
from jbayes.models._missing import split_masks, with_gaps
from jbayes.models._outline import Variable
from jbayes.models._program import PREFIX, Values, Written, frozen, types_of
from jbayes.models._traced import traced, untraced
from jbayes.models.distributions import Limits, base_support, in_support, is_circle, is_users, kept_entries, parameters

if TYPE_CHECKING:
    from jaxtyping import Array


_REMEDY = "Correct the data, or choose a distribution that allows them."
_MISSING = "Drop or fill it, or mark it as missing with np.ma.masked_invalid."
# The characters of a support that an error shows, as it may have a bound for every row.
_LONGEST_SUPPORT = 100


def condition(target: T, values: Values, checked: bool = True) -> T:
    """Within one call, the model is traced once for each shape. Unless ``checked``, only shapes can be wrong."""
    values, flags = split_masks(values)
    target.program.check_names(values)
    stated, earlier = _evaluate.as_stated(target), untraced(target.program)
    program, data = without_gaps(earlier, stated.data)
    data = {key: array for key, array in data.items() if not (key.startswith(SEEN) and key[len(SEEN) :] in values)}
    program, data, values = program.take_inputs(data | flags, values)
    constants = dict(stated.constants)
    for name, value in values.items():
        data.pop(name, None)
        constants.pop(name, None)
        if isinstance(value, int | str | None) and name not in program.random_names:
            constants[name] = value
        else:
            data[name] = store(name, value)
    for name in [key.removeprefix(SEEN) for key in data if key.startswith(SEEN)]:
        if name in program.static_arrays:
            raise DataError(f"{name} has masked entries, but the model needs its values concretely. Use jax.numpy.")
        if name not in data and PREFIX + name not in data:
            del data[SEEN + name]
    pairs = tuple(sorted(constants.items()))
    target = dataclasses.replace(target, program=program, constants=pairs, data=dict(sorted(data.items())))
    if missing := program.missing_inputs([*data, *constants]):
        # A parameter may be held fixed before its inputs come, as they do in a batch.
        read = {name for parents in program.parents.values() for name in parents}
        if any(name in data and name not in read for name in program.random_names):
            raise ModelError(missing[0])
        return target
    if isinstance(program, Written):
        target = dataclasses.replace(target, program=traced(program, pairs, data))
        if any(key.startswith(SEEN) for key in data):
            target = with_gaps(target, earlier, stated.data, bool(flags))
    if checked:
        _check_data(target)
        check_indices(target)
    return with_pseudo_priors(target)


def store(name: str, value: Any) -> Any:
    """An array without NaN that the caller cannot change later, with floats kept in float64."""
    array = as_array(name, value)
    if not is_tracer(array):
        # A censoring limit may be infinite, so infinity is checked once the variables are known.
        require(name, array, ~np.isnan(array), f"all values must be finite. {_MISSING}")
    return frozen(array)


def require_in_support(name: str, value: Any, support: Any, remedy: str) -> None:
    if any(map(is_tracer, parameters((value, support)))) or is_circle(support):
        return
    with jax.ensure_compile_time_eval(), precision_scope(np.float64):
        inside = support(value * 1)
    require(name, value, inside, f"that is outside its support, {support}. {remedy}")


def _check_data(target: Conditioned) -> None:
    """Raise an error for an observation that no mask hides and that cannot be, and for NaN that reaches a parameter.

    NumPy checks what is stored as it is observed. The model is compiled only for what it must work out first.
    """
    variables, data = target.variables, target.data
    for key, array in data.items():
        if not (key.startswith(PREFIX) or (key in variables and variables[key].censored)):
            require_finite(key, array)
    given = {name: variable for name, variable in variables.items() if variable.role in ("observed", "fixed")}
    stored = {
        name: data[variable.stored_as]
        for name, variable in given.items()
        # A NumPyro model's argument may hold anything behind a mask.
        if variable.stored_as and not variable.censored and (name in data or not variable.masked)
    }
    for name, value in stored.items():
        if not is_tracer(value):
            _require_number(name, given[name], value, np.True_, np.isfinite(value))
            if given[name].support is not None:
                require_in_support(name, value, given[name].support, _REMEDY)
    if not inspectable(target):
        return
    with jax.core.eval_context(), precision_scope(np.float64):
        if rest := [name for name, variable in given.items() if name not in stored or variable.support is None]:
            _check_worked_out(target, rest, stored)
        if gaps := [key for key, array in data.items() if array.dtype.kind == "f" and np.isnan(array).any()]:
            _check_gaps(target, gaps)


def _require_number(name: str, variable: Variable, value: Any, kept: Any, defined: Any) -> None:
    rule = "limits must be in order, and an exact value" if variable.censored else "an observation must be"
    require(name, value, ~kept | defined, f"{rule} finite. {_MISSING}")
    if variable.discrete and not variable.censored:
        require(name, value, ~kept | (np.nan_to_num(value) % 1 == 0), f"its distribution is discrete. {_REMEDY}")


def _check_worked_out(target: Conditioned, names: list[str], stored: Collection[str]) -> None:
    """Check the values, masks and supports of these sites, as far as no latent variable can move them."""
    layout = target.program.layout
    if not layout.names or not target.data.keys().isdisjoint(layout.names):
        layout = layout_of(target.program, target.constants, types_of(target.data), float_dtype())
    names = [name for name in names if name in (layout.fixed_support if name in stored else layout.fixed_mask)]
    found = to_numpy(_observed(target, tuple(names))) if names else {}
    for name in names:
        value, kept, defined, inside, support = found[name]
        _require_number(name, target.variables[name], value, kept, defined)
        if name in layout.fixed_support:
            shown = "" if support is None else f", {textwrap.shorten(str(support), _LONGEST_SUPPORT)}"
            require(name, value, ~kept | inside, f"that is outside its support{shown}. {_REMEDY}")


@functools.partial(jax.jit, static_argnums=1)
def _observed(target: Conditioned, names: tuple[str, ...]) -> dict[str, Any]:
    """For each site: its value, which entries are kept, defined and inside the support, and that support."""
    trace, found = _evaluate.run(target, lambda _, distribution: jnp.zeros(distribution.shape())), {}
    for name in names:
        distribution, value = trace.distributions[name], {**trace.observations, **target.data}[name]
        support, kept = base_support(distribution), jnp.broadcast_to(kept_entries(distribution), value.shape)
        defined = in_support(support.unbounded(), value) if isinstance(support, Limits) else jnp.isfinite(value)
        # A constraint of the user's own class may be no pytree.
        returned = None if any(map(is_users, jax.tree.leaves(support, is_users))) else support
        found[name] = value, kept, defined, in_support(support, value), returned
    return found


@jax.jit
def _undefined(target: Conditioned) -> dict[str, Array]:
    """Whether each site has a parameter that is NaN."""
    return {
        name: jnp.array([jnp.isnan(leaf).any() for leaf in parameters(distribution) if is_tracer(leaf)], bool).any()
        for name, distribution in _evaluate.run_anywhere(target).distributions.items()
    }


def _check_gaps(target: Conditioned, gaps: list[str]) -> None:
    """``gaps`` are the keys of the arrays that hold NaN."""
    undefined = to_numpy(_undefined(target))
    if not any(undefined.values()):
        return
    # The parameters may be undefined for another reason, so an argument is blamed only if filling it changes that.
    for index, key in enumerate(gaps):
        filled = {gap: np.nan_to_num(target.data[gap], nan=1.0) for gap in gaps[: index + 1]}
        still = to_numpy(_undefined(_evaluate.observe(target, filled)))
        if cured := [name for name in undefined if undefined[name] and not still[name]]:
            problem = f"it makes the parameters of {cured[0]} undefined, which no mask prevents. Drop or fill it."
            require(key.removeprefix(PREFIX), target.data[key], ~np.isnan(target.data[key]), problem)
