"""Running a target's program at given values."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes._backend import map_problems, result_bytes
from jbayes._core.conversions import fresh, fresh_leaves
from jbayes._core.memory import require_memory
from jbayes._core.precision import entry_point, float_dtype, tracing
from jbayes.errors import DataError
from jbayes.models._conditioned import Conditioned, T, latent_arrays, leading_shape
from jbayes.models._program import Choice, Known, Values, Visitor, suggest
from jbayes.models._traced import traced_within
from jbayes.models.distributions import (
    MASKED,
    cast,
    feasible_value,
    fill_hidden,
    flat_key,
    log_prob,
    masked_latents,
    pseudo_prior,
    unscaled,
)

if TYPE_CHECKING:
    from jaxtyping import Array


@dataclasses.dataclass
class Trace:
    """One run of a program. XLA drops whatever part of it goes unused."""

    values: dict[str, Array] = dataclasses.field(default_factory=dict)
    log_probs: dict[str, Array] = dataclasses.field(default_factory=dict)
    distributions: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The observations that the program worked out. In ``values``, those that a mask hides are made harmless.
    observations: dict[str, Array] = dataclasses.field(default_factory=dict)

    def log_density(self) -> Array:
        """The sum of all terms. A value outside its support gives -∞, even where it makes its children's terms NaN."""
        return _total([jnp.zeros((), float_dtype()), *(term.sum() for term in self.log_probs.values())])


@jax.custom_jvp
def _total(terms: list[Array]) -> Array:
    return functools.reduce(lambda total, term: jnp.where(total == -jnp.inf, total, total + term), terms)


@_total.defjvp
def _total_jvp(primals: tuple[list[Array]], tangents: tuple[list[Array]]) -> tuple[Array, Any]:
    """It does not ask which terms are -∞, so that a gradient need not compute their values."""
    return _total(*primals), sum(*tangents)


def inputs_of(target: Conditioned) -> dict[str, Any]:
    """Everything that the target was given, as its functions see it."""
    return {**dict(target.constants), **jax.tree.map(jnp.asarray, fresh_leaves(target.data))}


def observe(target: T, values: Values) -> T:
    """``target.condition(**values)`` for values that jbayes made, which need no checks."""
    return dataclasses.replace(target, data=dict(sorted({**target.data, **values}.items())))


def as_stated(target: T) -> T:
    """The target without pseudo-priors, whose density is NumPyro's."""
    flags = [flat_key(name) for name in masked_latents(target.constants)]
    constants = tuple((key, value) for key, value in target.constants if key != MASKED)
    data = {key: value for key, value in target.data.items() if key not in flags}
    return dataclasses.replace(target, constants=constants, data=data)


def run(
    target: Conditioned,
    choose: Choice,
    keys: Mapping[str, Array] | None = None,
    known: Mapping[str, Known] | None = None,
) -> Trace:
    """Run the program with ``choose(name, distribution)`` as the value of each latent variable.

    Inside a scan, ``choose`` sees only a distribution of the right shape and support. So the variables that it draws
    need ``keys``, with which the scan draws them instead, given any entries that are ``known``.
    """
    trace, chosen, masked = Trace(), set(keys or ()), masked_latents(target.constants)

    def value_of(name: str, distribution: Any) -> Array:
        chosen.add(name)
        return cast(fresh(target.data[name]) if name in target.data else choose(name, distribution), distribution)

    def record(name: str, distribution: Any, value: Array) -> Array:
        trace.distributions[name] = distribution
        if isinstance(distribution, dist.Unit):
            trace.log_probs[name] = jnp.asarray(distribution.log_factor)
            return value
        used = value
        if name not in chosen:
            trace.observations[name], used = value, cast(fill_hidden(distribution, value), distribution)
        trace.values[name], trace.log_probs[name] = used, log_prob(distribution, used)
        if name in masked:
            term = pseudo_prior(distribution, used, masked[name], target.data.get(flat_key(name)))
            record(f"the masked entries of {name}", term, value)
        return value

    trace.values.update(target.program.run(inputs_of(target), Visitor(value_of, record, keys or {}, known or {})))
    return trace


def run_anywhere(target: Conditioned) -> Trace:
    """Run the program at some point of the support, for what does not depend on the latent variables."""
    return run(target, lambda _, distribution: feasible_value(distribution))


def run_at(target: Conditioned, values: Values) -> Trace:
    return run(target, lambda name, _: values[name])


def joint(target: Conditioned, values: Values) -> Array:
    return run_at(target, values).log_density()


def stated_joint(target: Conditioned, values: Values) -> Array:
    """:func:`joint` as the model states it, in which a masked entry counts 0."""
    return joint(as_stated(target), values)


@jax.jit
def _worked_out(target: Conditioned) -> dict[str, Array]:
    return run_anywhere(target).observations


@entry_point
def observations(target: Conditioned) -> dict[str, Any]:
    tied = target.program.tied_names
    keys = {name: v.stored_as for name, v in target.variables.items() if v.role == "observed" and name not in tied}
    worked_out = {} if all(keys.values()) else _worked_out(target)
    return {name: fresh(target.data[key]) if key else worked_out[name] for name, key in keys.items()}


def pointwise(target: Conditioned, values: Values) -> dict[str, Array]:
    """As in NumPyro's ``log_likelihood``, a scale is left out, and a masked entry counts 0."""
    trace = run_at(target, values)
    observed = (name for name, variable in target.variables.items() if variable.role == "observed")
    return {name: log_prob(unscaled(trace.distributions[name]), trace.values[name]) for name in observed}


def derived(target: Conditioned, values: Values, names: tuple[str, ...]) -> dict[str, Array]:
    known = [name for name, variable in target.variables.items() if variable.role == "derived"]
    for name in names:
        if name not in known:
            raise DataError(f"The target has no derived quantity {name!r}. {suggest(name, known)}")
    found = run_at(target, values).values
    return {name: found[name] for name in names or known}


def derived_entries(target: Conditioned, draws: Values, name: str, start: int, width: int) -> Any:
    """So many consecutive entries of a flattened derived quantity, for each draw."""
    arrays = latent_arrays(target, draws, "draws")
    leading = leading_shape(target, arrays)
    return over_leading(_some_entries, target, (arrays, np.full(leading, start)), leading, name, width)


def _some_entries(target: Conditioned, own: tuple[Values, Array], name: str, width: int) -> Array:
    return jax.lax.dynamic_slice_in_dim(run_at(target, own[0]).values[name].ravel(), own[1], width)


def working_bytes(target: Conditioned) -> int:
    """Roughly the memory that one evaluation needs."""
    own, held = traced_within(target.program), sum(variable.size for variable in target.variables.values())
    return float_dtype().itemsize * max(held, own.largest if own else 0)


def over_leading(
    function: Callable[..., Any],
    target: Any,
    arrays: Any,
    leading: Any,
    *options: Any,
    item_bytes: int | None = None,
    remedy: str = "Pass fewer draws, or a part of them at a time.",
) -> Any:
    """``function(target, one entry of arrays, *options)`` for each index of the arrays' ``leading`` axes."""
    arguments = {"target": (target, ()), "arrays": (arrays, tuple(leading))}
    if leading and not tracing():
        what = f"The results for {math.prod(leading):,} draws"
        require_memory(result_bytes(function, *options, **arguments), what, remedy)
    return map_problems(function, *options, item_bytes=item_bytes or working_bytes(target), **arguments)


def over_draws(function: Callable[..., Any], target: Conditioned, draws: Values, *options: Any) -> Any:
    """:func:`over_leading` for values that a user gave."""
    arrays = latent_arrays(target, draws, "The dict of values")
    return over_leading(function, target, arrays, leading_shape(target, arrays), *options)


def over_data_sets(
    function: Callable[..., Any],
    target: Conditioned,
    each: Values,
    *options: Any,
    own: tuple[Any, ...] = (),
    shared: tuple[Any, ...] = (),
    runs: int = 1,
    kept: int = 0,
) -> Any:
    """``function(target, *own, *shared, *options)`` for each data set along the first axis of ``each`` and ``own``.

    It holds so many ``runs`` of the model at once. The results of ``kept`` data sets must fit in memory.
    """
    count = len(next(iter(each.values())))
    arguments: Any = {"own": ((dict(each), *own), (count,)), "shared": ((target, *shared), ())}
    size = result_bytes(_on_data_set, function, options, **arguments) // count if kept and not tracing() else 0
    require_memory(size * kept, f"The results for {kept:,} data sets", "Pass fewer draws.")
    size += runs * working_bytes(observe(target, {key: array[0] for key, array in each.items()}))
    return map_problems(_on_data_set, function, options, item_bytes=size, **arguments)


def _on_data_set(own: Any, shared: Any, function: Callable[..., Any], options: tuple[Any, ...]) -> Any:
    return function(observe(shared[0], own[0]), *own[1:], *shared[1:], *options)
