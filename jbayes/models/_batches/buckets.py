"""Sorting data sets into buckets that each share one compiled program, and finding the bad ones.

The buckets' results are joined into whole arrays, with *blanks* for padding and for bad data sets.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import warn
from jbayes._core.precision import tracing
from jbayes._core.records import record
from jbayes.errors import DataError, FitWarning, ModelError
from jbayes.models import _evaluate
from jbayes.models._batches.data_sets import DataSets, odd_ones
from jbayes.models._batches.padding import LENGTHS, Unpaddable, by_size, length_groups, padded_program, real_entries
from jbayes.models._conditioned import Conditioned, T, key_of
from jbayes.models._conditioning import condition
from jbayes.models._gaps import SEEN
from jbayes.models._indices.check import may_stray
from jbayes.models._mask_analysis import flat_entries_of_each
from jbayes.models._program import Values
from jbayes.models._starts import scatter

if TYPE_CHECKING:
    from jaxtyping import Array, Int


# If this many data sets from all over the batch are bad, the fault is taken to be the model's.
_TRIALS = 64
# More programs than this are worth a warning.
_FEW_PROGRAMS = 8
# A sum over padded rows is taken in another order, so it may differ by this fraction of the sizes of its terms.
_ROUNDING = 1e-9


@record
class Bucket(Generic[T]):
    """Data sets of one shape. ``each`` holds what differs, and a good data set stands in for each bad one."""

    shared: T
    each: dict[str, Any]
    index: Int[np.ndarray, " n"]

    def member(self, row: int) -> T:
        return _evaluate.observe(self.shared, {key: value[row] for key, value in self.each.items()})


def _probe(target: Conditioned) -> tuple[Array, Array]:
    """Figures of the model at some point, which padding must not change; and whether an observation looks wrong."""
    trace = _evaluate.run_at(target, scatter(jax.random.key(0), target, jnp.ones(()))[0])
    parts, odd = list(trace.log_probs.values()), jnp.zeros((), bool)
    for name, variable in target.variables.items():
        if variable.role == "derived":
            real = real_entries(target.program, name, target.data.get(LENGTHS))
            parts.append(jnp.where(True if real is None else real, trace.values[name], 0.0))
        elif variable.role != "latent":
            value = trace.observations[name] if name in trace.observations else target.data[name]
            odd |= ~jnp.isfinite(trace.log_probs[name]).all() | (variable.discrete & jnp.any(value * 1 % 1 != 0))
    finite = [jnp.where(jnp.isfinite(part), part, 0.0) for part in parts]
    return jnp.array([[part.sum(), jnp.abs(part).sum()] for part in finite]), odd


probe = jax.jit(_probe)


def _same_figures(first: Any, second: Any) -> Any:
    """Whether the figures of two probes agree, up to rounding."""
    return np.all(np.abs(first - second) <= _ROUNDING * first[..., 1:], axis=(-2, -1))


class Sorter:
    """A data set is bad if ``condition`` refuses it. Quick checks of all of them say which are worth asking about."""

    def __init__(self, base: Conditioned, columns: Mapping[str, DataSets]) -> None:
        self.base, self.columns, self.count = base, columns, len(next(iter(columns.values())))
        self.faults: dict[int, DataError | ModelError] = {}
        self._asked: set[int] = set()

    def buckets(self) -> list[Bucket]:
        self.base.program.check_names([name for name in self.columns if not name.startswith(SEEN)])
        if missing := self.base.program.missing_inputs([*self.base.data, *dict(self.base.constants), *self.columns]):
            raise ModelError(missing[0])
        spread = np.unique(np.linspace(0, self.count - 1, _TRIALS).astype(int)).tolist()
        ragged = [name for name, column in self.columns.items() if isinstance(column, list)]
        spread.sort(key=lambda index: -min(2, *(self.columns[name][index].size for name in ragged), 2))
        if (found := self._first_good(spread)) is None:
            error = self.faults[spread[0]]
            raise type(error)(f"No data set can be used. In data set {spread[0]}: {error}") from error
        if not tracing():
            self._ask(np.flatnonzero(odd_ones(self.columns)))
        static = [name for name in self.columns if key_of(found[1], name) is None]
        reason = f"it needs the values of {static[0]}" if static else ""
        if ragged and not static:
            try:
                return self._padded(ragged, *found)
            except (DataError, ModelError) as error:
                reason = str(error) if isinstance(error, Unpaddable) else "it fails on more rows"
        buckets = self._by_shape(ragged, static)
        if len(buckets) > _FEW_PROGRAMS:
            warn(
                f"The data sets cannot share one program, because of the model: {reason}. The results will be right, "
                f"but slow, since {len(buckets):,} programs must be compiled.",
                FitWarning,
            )
        return buckets

    def _values(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self.columns.items()}

    def _conditioned(self, index: int) -> Conditioned | None:
        self._asked.add(index)
        try:
            return condition(self.base, self._values(index))
        except (DataError, ModelError) as error:
            self.faults[index] = error
            return None

    def _first_good(self, indices: Iterable[int]) -> tuple[int, Conditioned] | None:
        for index in indices:
            if index not in self.faults and (target := self._conditioned(index)) is not None:
                return index, target
        return None

    def _ask(self, indices: np.ndarray) -> None:
        for index in sorted(set(indices.tolist()) - self._asked):
            self._conditioned(index)

    def _bucket(self, template: Conditioned, arrays: Values, index: np.ndarray) -> tuple[Bucket, Any]:
        """The bucket in which ``template`` stands in for bad data sets, and the figures of its probe."""
        each = {key: array for name, array in arrays.items() if (key := key_of(template, name))}
        # A bucket with nothing that differs still needs an axis of data sets.
        each = each or {LENGTHS: np.zeros((len(index), 0), int)}
        shared = dataclasses.replace(template, data={key: v for key, v in template.data.items() if key not in each})
        each |= flat_entries_of_each(shared, each)
        if tracing():
            return Bucket(shared, each, index), None
        figures, odd = _evaluate.over_data_sets(_probe, shared, each)
        self._ask(index[odd | may_stray(shared, each)])
        if (bad := np.isin(index, list(self.faults))).any():
            for key in each.keys() & template.data.keys():
                each[key] = np.array(each[key])
                each[key][bad] = template.data[key]
        return Bucket(shared, each, index), figures

    def _by_shape(self, ragged: list[str], static: list[str]) -> list[Bucket]:
        kinds: dict[Any, list[int]] = {}
        for index in range(self.count):
            shapes = tuple(self.columns[name][index].shape for name in ragged)
            kinds.setdefault((shapes, *(self.columns[name][index].tobytes() for name in static)), []).append(index)
        buckets = []
        for members in kinds.values():
            if (found := self._first_good(members)) is not None:
                arrays = {
                    name: np.stack([column[k] for k in members])
                    if name in ragged
                    else (column if len(kinds) == 1 else column[members])
                    for name, column in self.columns.items()
                }
                buckets.append(self._bucket(found[1], arrays, np.array(members))[0])
        return buckets

    def _padded(self, ragged: list[str], good: int, example: Conditioned) -> list[Bucket]:
        """Spare rows repeat real ones, so they are valid data. That they change nothing is checked numerically."""
        model, parts = self._values(good), {}
        for name in ragged:
            row = model[name].shape[1:]
            fits = [part.ndim > 0 and part.shape[1:] == row for part in self.columns[name]]
            if not model[name].size or any(k not in self.faults for k in np.flatnonzero(np.logical_not(fits))):
                raise Unpaddable(f"the data sets of {name} differ in more than their number of rows")
            parts[name] = [part if fit else model[name] for part, fit in zip(self.columns[name], fits, strict=True)]
        sound = ~np.isin(np.arange(self.count), list(self.faults))
        counts = {name: np.array([len(part) for part in parts[name]]) for name in ragged}
        groups = length_groups({name: own[sound] for name, own in counts.items()})
        lengths = np.stack([counts[names[0]] for names in groups], axis=1)

        def stretched(sizes: np.ndarray, values: Values, filling: Any = np.resize) -> dict[str, Any]:
            rows = {name: size for names, size in zip(groups, sizes, strict=True) for name in names}
            return {
                name: filling(value if len(value) else model[name], (rows[name], *value.shape[1:]))
                for name, value in values.items()
            }

        def target_at(sizes: np.ndarray) -> Conditioned:
            target = condition(example, stretched(sizes, {name: model[name] for name in ragged}), checked=False)
            for name in (name for name in ragged if key_of(target, name) is None):
                raise Unpaddable(f"it needs the values of {name}")
            return target

        buckets = []
        for index in (index for index in by_size(lengths) if sound[index].any()):
            sizes = np.maximum(lengths[index].max(0), 2)
            template, longer = target_at(sizes), [target_at(sizes + step) for step in np.eye(len(sizes), dtype=int)]
            program = padded_program(template, longer, sizes.tolist())
            template = _evaluate.observe(dataclasses.replace(template, program=program), {LENGTHS: sizes})
            dense = {name: column[index] for name, column in self.columns.items() if name not in ragged}
            versions = []
            for filling in (_repeat_last, np.resize):
                rows = [stretched(sizes, {name: parts[name][k] for name in ragged}, filling) for k in index]
                arrays = {name: np.stack([own[name] for own in rows]) for name in ragged}
                bucket, figures = self._bucket(template, {**dense, **arrays, LENGTHS: lengths[index]}, index)
                versions.append(figures)
            counted = ~np.isin(index, list(self.faults))
            agree = _same_figures(*versions)[counted].all()
            if (counted := counted & lengths[index].all(1)).any() and agree:
                row = int(np.flatnonzero(counted)[lengths[index][counted].sum(1).argmin()])
                alone = self._conditioned(int(index[row]))
                agree = alone is None or _same_figures(np.asarray(probe(alone)[0]), figures[row])
            if not agree:
                raise Unpaddable("it reads rows other than through independent observations, as x.mean() or len(x) do")
            buckets.append(bucket)
        return buckets


def _repeat_last(rows: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return rows[np.minimum(np.arange(shape[0]), len(rows) - 1)]


def blank(dtype: Any) -> Any:
    """What stands where there is no result."""
    kind = np.dtype(dtype).kind
    return np.nan if kind == "f" else False if kind == "b" else np.iinfo(dtype).min


def is_blank(array: np.ndarray) -> np.ndarray:
    return np.isnan(array) if array.dtype.kind == "f" else (array == blank(array.dtype)) & (array.dtype.kind == "i")


def without_padding(bucket: Bucket, rows: Any, name: str, array: np.ndarray, events: int = 0) -> np.ndarray:
    """Blank the padding in values of a variable, shaped (data set, ..., *shape) less ``events`` trailing axes."""
    lengths = bucket.each[LENGTHS][rows] if LENGTHS in bucket.each else None
    if (real := real_entries(bucket.shared.program, name, lengths)) is None:
        return array
    real = real.any(tuple(range(-events, 0)))
    return np.where(np.expand_dims(real, tuple(range(1, 1 + array.ndim - real.ndim))), array, blank(array.dtype))


def trimmed(target: Conditioned, name: str, value: Any) -> Any:
    """Arrays of a variable without the blanks that make room for larger data sets."""
    return jax.tree.map(lambda array: array[(..., *map(slice, target.variables[name].shape))], value)


def join(count: int, parts: list[tuple[np.ndarray, np.ndarray]], lost: np.ndarray) -> np.ndarray:
    """One array from each bucket's indices and results, which may differ in shape."""
    whole: Any = parts[0][1]
    if len(whole) < count:
        shape = np.max([part.shape[1:] for _, part in parts], axis=0).astype(int)
        whole = np.full((count, *shape), blank(whole.dtype), whole.dtype)
        for index, part in parts:
            whole[(index, *map(slice, part.shape[1:]))] = part
    whole[lost] = blank(whole.dtype)
    return whole
