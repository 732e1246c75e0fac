"""Masked arrays as data: which entries of which variables are missing, and what reads them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes._core.inputs import as_array, is_tracer
from jbayes._core.precision import precision_scope, to_numpy
from jbayes.errors import DataError, ModelError
from jbayes.models import _evaluate
from jbayes.models._conditioned import Conditioned, T, inspectable, key_of
from jbayes.models._dependence import Mark, sources
from jbayes.models._gaps import SEEN, Gap, WithGaps
from jbayes.models._program import PREFIX, Program, Values, Visitor, abstract, frozen, types_of
from jbayes.models._starts import scatter
from jbayes.models._traced import traced, untraced
from jbayes.models.distributions import cast, core, is_censored, is_masked, is_scaled, parameters, require_shape

if TYPE_CHECKING:
    from jaxtyping import Array

# Starts the key of the flags of a site whose observations the program works out from masked arguments.
_WORKED_OUT = "the seen observations of "


def split_masks(values: Values) -> tuple[dict[str, Any], dict[str, Any]]:
    """The values as plain arrays, and the flags of the entries that no mask hid, under their keys in the data."""
    plain, flags = {}, {}
    for name, value in values.items():
        if name.startswith(SEEN):
            flags[name] = frozen(value)
        elif isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
            flags[SEEN + name] = seen = frozen(~np.ma.getmaskarray(value))
            plain[name] = filled(as_array(name, value.filled(0)), seen)
        else:
            plain[name] = value
    return plain, flags


def filled(array: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """With a value that was seen in each missing entry, so that it is finite, and whole if the others are."""
    usable = array[seen & np.isfinite(array)]
    return np.where(seen, array, usable.min() if usable.size else np.ones((), array.dtype))


def with_gaps(target: T, earlier: Program, former: Values, fresh: bool) -> T:
    """The target in whose density the masked entries of its data are missing.

    ``earlier`` and ``former`` are its program and data before it was last conditioned, and ``fresh`` says that this
    gave it masked arrays. Traced data keep the gaps that they had.
    """
    masked = {key.removeprefix(SEEN): seen for key, seen in target.data.items() if key.startswith(SEEN)}
    arguments = [name for name in masked if key_of(target, name) == PREFIX + name]
    for name in masked.keys() - {*arguments, *target.program.random_names}:
        raise DataError(
            f"{name} has masked entries, but the model does not say what they may be. Give {name} a distribution, so "
            "that they are imputed; or drop or fill them."
        )
    if any(map(is_tracer, masked.values())) or (arguments and not inspectable(target)):
        if fresh:
            raise DataError("Masked arrays cannot be given along with traced data. Call this outside jit and vmap.")
        return _as_before(target, earlier, former)
    flags, values = {name: SEEN + name for name in masked if name not in arguments}, {}
    added: dict[str, Any] = {}
    with jax.core.eval_context(), precision_scope(np.float64):
        for name, (value, seen, source) in _observed_from(target, arguments).items():
            flags[name], values[name] = SEEN + source if source else _WORKED_OUT + name, frozen(filled(value, seen))
            added |= {} if source else {flags[name]: frozen(seen)}
        gaps = list(_gaps(_evaluate.observe(target, values | added), flags, arguments)) if flags else []
    for gap in (gap for gap in gaps if gap.latent):
        missing = ~_by_event(gap, {**target.data, **added}[gap.flags])
        slots = np.maximum(np.cumsum(missing) - 1, 0).reshape(missing.shape)
        added |= {gap.index_key: frozen(np.flatnonzero(missing)), gap.slots_key: frozen(slots)}
        added |= {gap.name: values[gap.name]} if gap.name in values else {}
    target = _wrapped(target, tuple(gaps), added)
    if arguments and (gaps or fresh):
        _require_unread(target, arguments)
    return target


def _wrapped(target: T, gaps: tuple[Gap, ...], added: Values) -> T:
    if not gaps:
        return target
    program = WithGaps(untraced(target.program), gaps, tuple(sorted(added)))  # type: ignore[arg-type]
    target = _evaluate.observe(target, added)
    return dataclasses.replace(target, program=traced(program, target.constants, target.data))


def _as_before(target: T, earlier: Program, former: Values) -> T:
    if not isinstance(earlier, WithGaps):
        return target
    added = {key: former[key] for key in earlier.added if key in former}
    gaps = tuple(gap for gap in earlier.gaps if gap.flags in target.data or gap.flags in added)
    return _wrapped(target, gaps, added)


def _by_event(gap: Gap, seen: np.ndarray) -> Any:
    return seen if gap.partial else seen.all(tuple(range(-gap.event_dim, 0)))


def _gaps(target: Conditioned, flags: dict[str, str], arguments: list[str]) -> Iterator[Gap]:
    """``flags`` has the key of the flags of each variable, whose values are among the data."""
    distributions, read = _readers(target, flags)
    for name, key in flags.items():
        distribution, seen = distributions[name], target.data[key]
        base = core(distribution)
        axes = tuple(range(-base.event_dim, 0))
        partial = bool((seen.any(axes) != seen.all(axes)).any())
        if partial and type(base) is not dist.MultivariateNormal:
            raise DataError(
                f"Only some entries of an event of {name} are masked, and its {type(base).__name__} does not say what "
                "the others tell of them. Mask whole events, or write it as a MultivariateNormal or a scan."
            )
        origins = tuple(arguments) if key.startswith(_WORKED_OUT) else (key.removeprefix(SEEN),)
        gap = Gap(name, key, origins, tuple(distribution.shape()), base.event_dim, partial, name in read, 0)
        gap = gap._replace(size=int((~_by_event(gap, seen)).sum()) * gap.read)
        if gap.latent in target.variables:
            raise ModelError(f"The missing entries of {name} take the name {gap.latent}. Rename that variable.")
        weighted = partial and (is_masked(distribution) or is_scaled(distribution))
        if gap.latent and (is_censored(distribution) or name in target.program.tied_names or weighted):
            raise ModelError(
                f"The model reads the missing entries of {name}, which cannot be imputed: the variable is censored, is "
                "computed from latent variables, or is seen in part under a mask or a scale. Make them a latent "
                "variable of the model."
            )
        yield gap


def _readers(target: Conditioned, names: Collection[str]) -> tuple[dict[str, Any], frozenset[str]]:
    """The distributions of these variables, of which only the form can be read; and those that anything depends on."""
    distributions = {}

    def run(mark: Mark, data: Values) -> list[Array]:
        parts: list[Any] = []

        def choose(name: str, distribution: Any) -> Array:
            if name in names:
                require_shape(name, data[name], distribution)
                return mark(name, cast(data[name], distribution))
            return cast(data[name] if name in data else jnp.zeros(distribution.shape()), distribution)

        def record(name: str, distribution: Any, value: Array) -> Array:
            distributions[name] = distribution
            parts.extend([*parameters(distribution), *([] if name in names else [value])])
            return value

        derived = target.program.run({**dict(target.constants), **data}, Visitor(choose, record))
        return list(filter(is_tracer, [*parts, *derived.values()]))

    return distributions, frozenset[str]().union(*sources(run, abstract(types_of(target.data))))


@jax.jit
def _at_some_point(target: Conditioned) -> tuple[dict[str, Array], dict[str, Any]]:
    """The observations that the program works out; and the parameters of every term, with the derived quantities."""
    trace = _evaluate.run_at(target, scatter(jax.random.key(0), target, jnp.ones(()))[0])
    found: dict[str, Any] = {
        name: list(filter(is_tracer, parameters(own))) for name, own in trace.distributions.items()
    }
    return trace.observations, found | {name: value for name, value in trace.values.items() if name not in found}


def _changes(target: Conditioned, name: str, part: int) -> tuple[Any, Any]:
    """A part of :func:`_at_some_point`, and which of its entries depend on the masked ones of the argument ``name``."""
    array, seen = target.data[PREFIX + name], target.data[SEEN + name]
    usable = array[np.isfinite(array)]
    low, high = float(usable.min()), float(usable.max())
    high = high if high > low else low + 1
    # A sign or a square may be alike at both ends of the range, and then it differs in between.
    fillings = (False, True) if array.dtype == bool else (low + 0.618 * (high - low), high)
    trials = (
        _evaluate.observe(target, {PREFIX + name: np.where(seen, array, x).astype(array.dtype)}) for x in fillings
    )
    first, *others = (to_numpy(_at_some_point(trial))[part] for trial in (target, *trials))

    def differs(own: Any, *rest: Any) -> Any:
        return np.any([~np.isclose(own, other, rtol=1e-12, atol=0, equal_nan=True) for other in rest], axis=0)

    return first, jax.tree.map(differs, first, *others)


def _observed_from(target: Conditioned, arguments: Collection[str]) -> dict[str, tuple[Any, Any, str | None]]:
    """For each site that observes a masked argument: its value, the seen entries, and the argument if it is that."""
    given = {name: own for name, own in target.variables.items() if own.role in ("observed", "fixed")}
    found: dict[str, tuple[Any, Any, str | None]] = {}
    for argument in arguments:
        key, seen = PREFIX + argument, target.data[SEEN + argument]
        found |= {name: (target.data[key], seen, argument) for name, own in given.items() if own.stored_as == key}
        if all(own.stored_as for own in given.values()):
            continue
        values, changed = _changes(target, argument, 0)
        for name in (name for name in values if not given[name].stored_as and changed[name].any()):
            if changed[name].sum() > (~seen).sum():
                raise DataError(
                    f"The observations of {name} are computed from several entries of {argument} at once, as by a mean "
                    "or a difference, and some of those are masked. Compute them outside the model, and mask them."
                )
            found[name] = np.asarray(values[name]), ~changed[name] & (found[name][1] if name in found else True), None
    return found


def _require_unread(target: Conditioned, arguments: Collection[str]) -> None:
    for argument in arguments:
        with jax.core.eval_context(), precision_scope(np.float64):
            changed = _changes(target, argument, 1)[1]
        for name in (name for name, own in changed.items() if any(map(np.any, jax.tree.leaves(own)))):
            raise DataError(
                f"{name} depends on masked entries of the argument {argument}. To impute them, give them a "
                f"distribution and go on with what it returns: {argument} = numpyro.sample(..., obs={argument}). "
                "Compute any mean or sd of it outside the model."
            )
