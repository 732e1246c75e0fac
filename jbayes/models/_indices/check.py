"""The check that no index of a model is out of range.

A first pass computes only the indices. If one strays, a second finds out whether that matters, since a model may read
any entry for a row that a mask or a ``where`` then discards. It reads another entry there, and sees what changes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import Effort, jit, map_problems
from jbayes._core.calls import once_a_call
from jbayes._core.inputs import label
from jbayes._core.precision import precision_scope, to_numpy, tracing
from jbayes._tracing.fingerprints import Same
from jbayes.errors import DataError, ModelError
from jbayes.models import _evaluate
from jbayes.models._conditioned import Conditioned, inspectable
from jbayes.models._indices.lookups import COPY, Labels, Lookup, lookups
from jbayes.models._indices.watch import NONE, Watch
from jbayes.models._outline import COUNT, UNBOUNDED, Point, Site
from jbayes.models._program import PREFIX, Values, is_pandas
from jbayes.models._traced import Traced, outside_values
from jbayes.models.distributions import bijection, feasible_value

if TYPE_CHECKING:
    from jaxtyping import Array


# The size and sign of the unconstrained values in each trial of the second pass, so that a `where` on a latent
# variable goes both ways.
_LEVELS = (0.5, -0.5, 1.0, -3.0, 8.0, 0.1)
# Sums may be taken in any order on a GPU.
_ROUNDING = 1e-12
_REMEDY = 'If that is intended, say what should happen, as with .at[index].get(mode="clip").'


class _Pass:
    """A program's lookups, and ``run(data, low, high)``, which gives the least stray of each and what they change."""

    def __init__(self, program: Traced, thorough: bool) -> None:
        outline = program.current()
        if thorough:
            outline = program.signature.outline(program.inner, program.fingerprint.nested, _place)
        self.program, self.sites = outline.jaxpr, outline.sites
        self.types = {name: dtype for name, _, dtype in program.signature.arrays}
        self.lookups = _lookups(self.program, program)
        self.everything = np.full(len(self.lookups), -NONE - 1), np.full(len(self.lookups), NONE)
        self._function: Any = self._effects if thorough else self._strays
        self.run = jit(self._function, effort=Effort.ONCE)

    def run_member(self, own: Values, shared: Values) -> Any:
        return self._function({**shared, **own}, *self.everything)

    def _inputs(self, data: Values, point: Point) -> list[Any]:
        return [*(data[name].astype(dtype) for name, dtype in self.types.items()), *point]

    def _strays(self, data: Values, low: Array, high: Array) -> tuple[Array, None]:
        def at(highest: Array) -> Array:
            return Watch(self.lookups, low, high)(self.program, self._inputs(data, Point(highest, np.float64(0.5))))[1]

        if any(name.startswith(COUNT) for lookup in self.lookups for name in lookup.labels):
            return lax.map(at, np.array([False, True])).min(0), None
        return at(jnp.array(False)), None

    def _effects(self, data: Values, low: Array, high: Array) -> tuple[Array, dict[str, Array]]:
        def trial(number: Array) -> Any:
            inputs = self._inputs(data, Point(number % 2 == 1, jnp.array(_LEVELS)[number]))
            results, least = lax.map(
                lambda shaken: Watch(self.lookups, low, high, shaken, number)(self.program, inputs),
                np.array([False, True]),
            )
            sites = jax.tree.unflatten(jax.tree.structure(self.sites), results)
            return least[0], _changes(sites), [~jnp.isfinite(site.term[0]) for site in sites if site.term is not None]

        least, changes, undefined = lax.map(trial, np.arange(len(_LEVELS)))
        changes = jax.tree.map(jnp.any, changes)
        # A term that is never finite cannot show that it ignores a stray.
        changes["density"] |= jnp.array([flags.all(0).any() for flags in undefined], bool).any()
        return least.min(0), changes


def _lookups(jaxpr: Any, program: Traced) -> list[Lookup]:
    labels = [*(Labels([name]) for name, *_ in program.signature.arrays), *[Labels()] * len(Point._fields)]
    return once_a_call((_lookups, Same(jaxpr)), lambda: lookups(jaxpr, labels))


def _pass(program: Traced, thorough: bool) -> _Pass:
    """Equal programs can differ in which lookups have a ``mode``, and in the lines that an error is to name."""
    found = _lookups(program.current().jaxpr, program)
    return _cached_pass(program, thorough, tuple((lookup, thorough and lookup.source) for lookup in found))


@functools.lru_cache(maxsize=256)
def _cached_pass(program: Traced, thorough: bool, key: Any) -> _Pass:
    return _Pass(program, thorough)


def _place(number: int, distribution: Any, level: Array) -> Array:
    """A point of the support whose entries all differ."""
    try:
        transform = bijection(distribution)
    except NotImplementedError:
        return feasible_value(distribution)
    shape = transform.inverse_shape(distribution.shape())
    return transform(level * np.random.default_rng(number).uniform(0.2, 1.0, shape))


def _changes(sites: list[Site]) -> dict[str, Array]:
    """Whether two evaluations differ in the density, in the parameters of masked sites, and in derived quantities."""
    arrays: dict[str, list[Array]] = {"density": [], "masked": [], "derived": []}
    for site in sites:
        arrays["derived" if site.role == "derived" else "masked" if site.masked else "density"] += site.arrays
        arrays["density"] += [] if site.term is None else [site.term]
    return {
        name: ~jnp.array([jnp.allclose(x[0], x[1], _ROUNDING, 0, equal_nan=True) for x in pairs], bool).all()
        for name, pairs in arrays.items()
    }


def _checked(target: Conditioned) -> Traced | None:
    """The program of a target that has lookups, unless its values cannot be seen."""
    program = inspectable(target)
    return program if program and _lookups(program.current().jaxpr, program) else None


def may_stray(shared: Conditioned, each: Values) -> np.ndarray:
    """For data sets that differ in the arrays of ``each``: whether :func:`check_indices` could find a fault."""
    flags = np.zeros(len(next(iter(each.values()))), bool)
    if tracing() or (program := _checked(shared)) is None:
        return flags
    data = {name: value for name, value in shared.data.items() if name not in each}
    size = sum(value[0].nbytes for value in each.values()) + 8 * sum(np.size(value) for value in data.values())
    arguments = {"own": (each, flags.shape), "shared": (data, ())}
    with precision_scope(np.float64):
        flags = (map_problems(_pass(program, False).run_member, item_bytes=size, **arguments)[0] != NONE).any(1)
        if flags.any():
            first = _evaluate.observe(shared, {name: value[0] for name, value in each.items()})
            size += len(_LEVELS) * _evaluate.working_bytes(first)
            changes = map_problems(_pass(program, True).run_member, item_bytes=size, **arguments)[1]
            flags &= changes["density"] | changes["derived"]
    return flags


def check_indices(target: Conditioned) -> None:
    """Raise an error for an index that is out of range, unless nothing that the model states depends on it."""
    if (program := _checked(target)) is None:
        return
    with jax.core.eval_context(), precision_scope(np.float64):
        first = _pass(program, False)
        if np.all(np.asarray(first.run(target.data, *first.everything)[0]) == NONE):
            return
        second = _pass(program, True)
        for lookup, index, changes in _each_stray(second, target.data):
            # A derived quantity on the way to a masked row may hold anything there.
            if changes["density"] or (changes["derived"] and not changes["masked"]):
                raise _index_error(second.program, lookup, index, program, target.data)


def _each_stray(second: _Pass, data: Values) -> Iterator[tuple[Lookup, int, Any]]:
    """Each value with which each lookup strays, and what it changes. There are none if all together change nothing."""

    def between(number: int, start: int, end: int) -> tuple[int, Any]:
        own = np.arange(len(second.lookups)) == number
        least, changes = to_numpy(second.run(data, np.where(own, start, 1), np.where(own, end, 0)))
        return int(least[number]), changes

    least, changes = to_numpy(second.run(data, *second.everything))
    for number, lookup in enumerate(second.lookups) if changes["density"] or changes["derived"] else ():
        index = int(least[number])
        while index != NONE:
            yield lookup, index, between(number, index, index)[1]
            index = between(number, index + 1, NONE)[0]


def _index_error(jaxpr: Any, lookup: Lookup, index: int, program: Traced, data: Values) -> Exception:
    """For a ``lookup`` of this jaxpr of the program that strays to ``index``."""
    # JAX has already added the size to a negative index.
    value = index - lookup.size if index < 0 else index
    problem = f"out of range for an axis of size {lookup.size}{f' at {lookup.source}' if lookup.source else ''}."
    if counts := sorted(name.removeprefix(COUNT) for name in lookup.labels if name.startswith(COUNT)):
        reach = "has no upper bound, so it can be" if abs(value) > UNBOUNDED // 2 else f"can be {value}, which is"
        return ModelError(
            f"An index that depends on the latent variable {' and '.join(counts)} {reach} {problem} "
            f"Make its support fit the array. {_REMEDY}"
        )
    held = dict(_held_arrays(program))
    arrays = {name.removeprefix(PREFIX): data[name] for name, *_ in program.signature.arrays}
    labels = _labels(jaxpr, lookup, list(arrays), held)
    # A Python integer is part of the program, so only its value can point to it.
    copied = [name for name in (*arrays, *held) if COPY + name in labels]
    copied += [name for name, array in held.items() if lookup.single and not labels and _is_integer(array)]
    for name in copied:
        array = np.asarray({**held, **arrays}[name])
        if len(places := np.argwhere(array == value)):
            hint = f"Codes must lie between 0 and {lookup.last}, and a new group needs an entry of its own."
            if value == lookup.last + 1 == array.max() and array.ndim and array.min() == 1:
                hint = f"The codes in {name} start at 1, but indices start at 0: subtract 1."
            return DataError(f"{label(name, tuple(places[0]))} is {value}, which is {problem} {hint} {_REMEDY}")
    hint = "Indices start at 0. If the codes start at 1, subtract 1. " * (value == lookup.size) + _REMEDY
    if names := [name for name in (*arrays, *held) if name in labels] or list(program.static_arrays):
        return DataError(f"An index computed from {' and '.join(names)} is {value}, which is {problem} {hint}")
    return ModelError(f"An index that the model computes is {value}, which is {problem} {hint}")


def _labels(jaxpr: Any, lookup: Lookup, inputs: list[str], held: Values) -> Labels:
    """What the lookup depends on and is a copy of, with the constants that equal a ``held`` array named after it."""
    known = [next((name for name, own in held.items() if _equal(own, constant)), None) for constant in jaxpr.consts]
    labels = [Labels([name, COPY + name] if name else []) for name in (*known, *inputs, *[None] * len(Point._fields))]
    found = lookups(jaxpr, labels[len(known) :], dict(zip(map(id, jaxpr.consts), labels, strict=False)))
    return next(own.labels for own in found if (own.path, own.component) == (lookup.path, lookup.component))


def _equal(array: np.ndarray, constant: Any) -> bool:
    return (
        array.shape == np.shape(constant)
        and array.dtype.kind == getattr(constant.dtype, "kind", "")
        and np.array_equal(array, constant)
    )


def _is_integer(array: np.ndarray) -> bool:
    return not array.ndim and array.dtype.kind in "iu"


def _held_arrays(program: Traced) -> Iterator[tuple[str, np.ndarray]]:
    """The numbers that are constants of the program and have a name: globals, and inputs that are not traced."""
    given = {**dict(program.signature.constants), **program.inner.static_values}
    others = {name: value for name, value in outside_values(program.inner.functions).items() if name not in given}
    for name, value in {**given, **others}.items():
        framed = is_pandas(value, "DataFrame")
        for own, column in ((f"{name}[{key!r}]", part) for key, part in value.items()) if framed else [(name, value)]:
            if (array := np.asarray(column)).dtype.kind in "iuf":
                yield own, array
