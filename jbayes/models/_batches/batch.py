"""One model with many data sets."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core import variates
from jbayes._core.calls import one_call
from jbayes._core.inputs import as_array, describe_indices, require_finite, warn
from jbayes._core.precision import entry_point, precision_scope, tracing
from jbayes._core.records import record, static
from jbayes.errors import DataError, FitWarning, ModelError
from jbayes.models import _evaluate, _predictive
from jbayes.models._axes import labelled_alike
from jbayes.models._batches.buckets import Bucket, Sorter, blank, is_blank, join, trimmed, without_padding
from jbayes.models._batches.data_sets import DataSets, as_columns, example_of
from jbayes.models._batches.padding import unpadded
from jbayes.models._coding import coded, recoded
from jbayes.models._conditioned import Conditioned, T, key_of, latent_arrays, latent_size
from jbayes.models._conditioning import condition
from jbayes.models._gaps import SEEN, gaps_of
from jbayes.models._indices.check import check_indices, may_stray
from jbayes.models._lengthening import require_continuation
from jbayes.models._program import PREFIX, Values, suggest
from jbayes.models._traced import require_unchanged

if TYPE_CHECKING:
    from jaxtyping import Array


# An error lists up to this many labels.
_LISTED_LABELS = 50


@record
class Batch(Generic[T]):
    """Targets of one model, one for each data set. Get it from ``condition_each``; ``batch[i]`` is one target.

    A label that is not an integer picks its data set too, as in ``batch["Norway"]``.

    Its methods are those of a target, with an axis of data sets in front of every array. Results are NaN for a bad
    data set, and beyond the length of a short one. Integers have their type's lowest value there.
    """

    _base: T
    _columns: dict[str, DataSets]
    _buckets: tuple[Bucket[T], ...]
    _labels: tuple[Any, ...] | None = static()
    _faults: tuple[tuple[int, str], ...] = static()

    def __len__(self) -> int:
        return len(next(iter(self._columns.values())))

    def __getitem__(self, index: Any) -> T:
        index = position_of(self.labels, index)
        with one_call(new=False):
            require_unchanged(self._buckets[0].shared.program)
            return condition(self._base, {name: column[index] for name, column in self._columns.items()})

    @property
    def labels(self) -> tuple[Any, ...]:
        """The group of each data set, in sorted order; or else its index."""
        return self._labels or tuple(range(len(self)))

    @property
    def faults(self) -> dict[int, str]:
        """What is wrong with each bad data set, by its index."""
        return dict(self._faults)

    @property
    def latent(self) -> tuple[str, ...]:
        """The names of the variables to be inferred, parents first."""
        return self._buckets[0].member(0).latent

    @property
    @entry_point
    def observations(self) -> dict[str, Any]:
        """The value of each observed variable, unless it depends on latent ones."""
        return self._map(_observations, {})

    @entry_point
    def log_density(self, values: Values) -> Array:
        """The joint log density of each data set's latent ``values`` and its observations."""
        return self._map(_over_draws, self._latent(values), _joint)[""]

    @entry_point
    def log_likelihood(self, draws: Values) -> dict[str, Array]:
        """The log density of each single observation, for each observed variable."""
        return self._map(_over_draws, self._latent(draws), _evaluate.pointwise)

    @entry_point
    def derived(self, draws: Values, *names: str) -> dict[str, Array]:
        """The named derived quantities, or all of them."""
        return self._map(_over_draws, self._latent(draws), _evaluate.derived, names)

    @entry_point
    def predict(
        self, key: Array, draws: Values, /, *names: str, lengthen: str | Iterable[str] = (), **inputs: Any
    ) -> dict[str, Array]:
        """Posterior predictive draws for each data set, at new inputs if given. See :meth:`Target.predict`.

        A new input with the axes that one data set's has is shared. With one more in front, each data set has its own.

        A new input cannot be a list of unequal arrays.

        >>> model = jb.Model(w=dist.Normal(0.0, 1.0), y=lambda w, x: dist.Normal(w * x, 0.1))
        >>> batch = model.condition(x=[1.0, 2.0]).condition_each(y=[[0.5, 1.1], [2.0, 3.9], [0.0, 0.1]])
        >>> batch.predict(jax.random.key(0), {"w": np.ones((3, 4, 10))}, x=[3.0, 4.0, 5.0, 6.0, 7.0])["y"].shape
        (3, 4, 10, 5)
        """
        member = self._buckets[0].member(0)
        member.program.check_names(inputs)
        latent, lengthen = self._latent(draws, partial=True), _predictive.as_names("lengthen", lengthen)
        inputs = recoded(member, inputs, latent, lengthen)[0]
        constants = tuple((name, value) for name, value in inputs.items() if isinstance(value, int | str | None))
        arrays = {name: as_array(name, value) for name, value in inputs.items() if name not in dict(constants)}
        own = {}
        for name, array in arrays.items():
            require_finite(name, array)
            if array.ndim == np.ndim(member.data.get(key_of(member, name) or "", array)) + 1:
                own[name] = self._leading(name, array)
        ragged = {name for name, column in self._columns.items() if isinstance(column, list)}
        renewed = ragged & arrays.keys()
        if renewed and (stale := ragged - inputs.keys() - {*member.program.random_names}):
            raise DataError(f"{min(renewed)} has new rows, so {min(stale)} needs them too. Give it as well.")
        shared = {name: array for name, array in arrays.items() if name not in own}
        if kept := [name for name in lengthen if name not in member.latent and ragged]:
            raise DataError(f"The data sets differ in length, so {kept[0]} must be lengthened for one at a time.")
        programs, faults = self._inspect_inputs({**dict(constants), **shared}, own, lengthen)
        if lengthen and not tracing():
            self._require_continuation(key, latent, {**dict(constants), **shared}, own, lengthen, faults)
        found = self._map(
            _predict,
            latent,
            constants,
            _predictive.as_names("Each name", names),
            lengthen,
            programs,
            own=(own, np.arange(len(self))),
            shared=(shared, variates.as_key(key)),
            trim=not renewed,
        )
        if faults:
            self._warn_of_faults(faults)
            for array in found.values():
                array[list(faults)] = blank(array.dtype)
        return found

    @entry_point
    def impute(self, key: Array, draws: Values, /, *names: str) -> dict[str, Array]:
        """For each draw, the named variables with their missing entries filled in; by default all that have any."""
        names, numbers = _predictive.imputed_names(member_of(self), names), np.arange(len(self))
        return self._map(_impute, self._latent(draws), names, own=(numbers,), shared=(variates.as_key(key),))

    def _require_continuation(
        self,
        key: Array,
        latent: Values,
        shared: Values,
        own: Values,
        lengthen: tuple[str, ...],
        faults: Collection[int],
    ) -> None:
        """It is a matter of the model, so one data set of each bucket stands for the others."""
        drawn = ~np.any([is_blank(x.reshape(len(self), -1)).all(1) for x in latent.values()], axis=0)
        for bucket in self._buckets:
            for index in [k for k in bucket.index.tolist() if drawn[k] and k not in {*faults, *self.faults}][:1]:
                target, inputs = self[index], {**shared, **{name: array[index] for name, array in own.items()}}
                values = {name: trimmed(target, name, array[index]) for name, array in latent.items()}
                given = _predictive.posterior_draws(key, target, values, True)
                predictor = _predictive.predictor_at(target, values, inputs, (), lengthen)
                require_continuation(target, predictor, given, inputs)

    def _inspect_inputs(
        self, shared: Values, own: Values, lengthen: tuple[str, ...]
    ) -> tuple[tuple[Any, ...], dict[int, str]]:
        """The programs that predict at new inputs, and the data sets in which an index is then out of range."""
        programs, errors = [], {}

        def inputs(index: int) -> Values:
            return {**shared, **{name: array[index] for name, array in own.items()}}

        for bucket in self._buckets:
            template = _predictive.unobserved_at(unpadded(bucket.member(0)), inputs(0), False, lengthen)
            programs.append(template.program)
            if tracing():
                continue
            renewed = {key for name in (*shared, *own) for key in (name, PREFIX + name)}
            each = {key: array for key, array in bucket.each.items() if key in template.data.keys() - renewed}
            each |= {key: array[bucket.index] for name, array in own.items() if (key := key_of(template, name))}
            if not each:
                check_indices(template)
                continue
            for index in set(bucket.index[may_stray(template, each)].tolist()) - self.faults.keys():
                try:
                    _predictive.unobserved_at(self[index], inputs(index), True, lengthen)
                except (DataError, ModelError) as error:
                    errors[index] = error
        if errors and len(errors) + len(self._faults) == len(self):
            first = errors[min(errors)]
            raise type(first)(f"No data set can be used. In {self._name(min(errors))}: {first}") from first
        return tuple(programs), {index: str(error) for index, error in errors.items()}

    def _only_bucket(self) -> Bucket[T]:
        """What a traced call works on."""
        if len(self._buckets) > 1 or self._faults:
            raise DataError("Only a batch of one bucket with no bad data set can be traced. Call this outside jit.")
        return self._buckets[0]

    def _leading(self, name: str, array: Any) -> Any:
        if array.shape[:1] != (len(self),):
            raise DataError(f"{name} has shape {array.shape}, but must lead with the {len(self):,} data sets.")
        return array

    def _latent(self, values: Values, partial: bool = False) -> dict[str, Any]:
        member = self._buckets[0].member(0)
        arrays = latent_arrays(member, getattr(labelled_alike(member, values), "_stored", values), "draws", partial)
        return {name: self._leading(name, array) for name, array in arrays.items()}

    def _map(
        self, function: Any, values: Values, *options: Any, own: Any = (), shared: Any = (), trim: bool = True
    ) -> dict[str, Any]:
        """``function(target, values, *own, *shared, *options)`` for each data set, as whole arrays."""
        parts = []
        for bucket in [self._only_bucket()] if tracing() else self._buckets:
            member, whole = bucket.member(0), len(bucket.index) == len(self)
            mine, others = jax.tree.map(lambda x: x if whole else x[bucket.index], (dict(values), own))  # noqa: B023
            if len(self._buckets) > 1:
                mine = {name: trimmed(member, name, x) for name, x in mine.items()}
            found = _evaluate.over_data_sets(
                function, bucket.shared, bucket.each, *options, own=(mine, *others), shared=shared, kept=len(self)
            )
            if tracing():
                return found
            if trim:
                events = _events(member) if _evaluate.pointwise in options else {}
                found = {n: without_padding(bucket, slice(None), n, x, events.get(n, 0)) for n, x in found.items()}
            parts.append((bucket.index, found))
        lost = np.isin(np.arange(len(self)), list(self.faults))
        for array in values.values():
            lost |= is_blank(array.reshape(len(self), -1)).all(1) & (array.size > 0)
        return {name: join(len(self), [(index, part[name]) for index, part in parts], lost) for name in parts[0][1]}

    def _warn_of_faults(self, more: Mapping[int, str] | None = None) -> None:
        if faults := self.faults | dict(more or {}):
            first = min(faults)
            warn(
                f"{self._describe(np.isin(np.arange(len(self)), list(faults)))} cannot be used, and the results there "
                f"are NaN. In {self._name(first)}: {faults[first]}",
                FitWarning,
            )

    def _describe(self, flags: np.ndarray) -> str:
        return f"{np.count_nonzero(flags):,} of {len(self):,} data sets ({describe_indices(flags)})"

    def _name(self, index: int) -> str:
        return f"data set {index}" + (f" ({self._labels[index]!r})" if self._labels else "")

    def __repr__(self) -> str:
        bad = f", {len(self._faults):,} of them bad" if self._faults else ""
        head = f"Batch of {len(self):,} data sets{bad}, in {len(self._buckets):,} bucket(s). The last bucket:"
        return f"{head}\n{self._buckets[-1].member(0)!r}"


def position_of(labels: tuple[Any, ...], index: Any) -> int:
    """An integer is a position, and anything else a label."""
    if hasattr(index, "__index__"):
        if not -len(labels) <= (index := operator.index(index)) < len(labels):
            hint = f" For the data set with that label, use labels.index({index})." * (index in labels)
            raise IndexError(f"There is no data set at position {index} of {len(labels):,}.{hint}")
        return index % len(labels)
    if index not in labels:
        known = [str(label) for label in labels]
        hint = suggest(str(index), known) if len(known) <= _LISTED_LABELS else "See .labels."
        raise DataError(f"No data set has the label {index!r}. {hint}")
    return labels.index(index)


def member_of(target: T | Batch[T]) -> T:
    """A target itself, or one that stands for those of a batch: the first of its bucket with the most unknowns."""
    if not isinstance(target, Batch):
        return target
    members = [bucket.member(0) for bucket in reversed(target._buckets)]
    return max(members, key=latent_size)


def batch_of(base: T, groups: Any, values: Values) -> Batch[T]:
    with one_call(new=True), contextlib.nullcontext() if tracing() else precision_scope(np.float64):
        base, values = coded(base, values, lambda plain: example_of(as_columns(groups, plain)[0]))
        columns, labels = as_columns(groups, values)
        if masked := [name.removeprefix(SEEN) for name in columns if name.startswith(SEEN)]:
            _require_masks_suffice(base, example_of(columns), masked)
        sorter = Sorter(base, columns)
        buckets = tuple(sorter.buckets())
    return Batch(base, columns, buckets, labels, tuple((k, str(error)) for k, error in sorted(sorter.faults.items())))


def _require_masks_suffice(base: Conditioned, example: Values, masked: list[str]) -> None:
    """Data sets share a program only if a mask is all that their missing entries need, whichever those are."""
    hidden = {SEEN + name: np.zeros_like(example[SEEN + name]) for name in masked}
    for gap in gaps_of(condition(base, {**example, **hidden}, checked=False).program).values():
        if not {*masked}.isdisjoint(gap.sources) and (gap.read or gap.event_dim or not gap.flags.startswith(SEEN)):
            raise ModelError(
                f"In a batch, the missing entries of {gap.name} must be single numbers, observed as they are given, "
                "that nothing else in the model reads. Fit these data sets one at a time."
            )


def _observations(target: Conditioned, *_: Any) -> dict[str, Array]:
    seen = {name: target.data[gap.flags] for name, gap in gaps_of(target.program).items()}
    found = _evaluate.observations(target)
    return {name: jnp.where(seen[name], x, blank(x.dtype)) if name in seen else x for name, x in found.items()}


def _events(target: Conditioned) -> dict[str, int]:
    """How many axes each variable has that its log density has not."""
    terms = jax.eval_shape(lambda target: _evaluate.run_anywhere(target).log_probs, target)
    return {name: len(v.shape) - terms[name].ndim for name, v in target.variables.items() if name in terms}


def _joint(target: Conditioned, values: Values) -> dict[str, Array]:
    return {"": _evaluate.stated_joint(target, values)}


def _over_draws(target: Conditioned, values: Values, function: Any, *options: Any) -> Any:
    return _evaluate.over_draws(function, target, values, *options)


def _predict(
    target: Conditioned,
    draws: Values,
    own: Values,
    index: Array,
    shared: Values,
    key: Array,
    constants: Any,
    names: tuple[str, ...],
    lengthen: tuple[str, ...],
    programs: Any,
) -> dict[str, Array]:
    """``programs`` only key the compiled function, since a model may read a value that it needs just to predict."""
    inputs = {**dict(constants), **shared, **own}
    given = _predictive.posterior_draws(variates.fold_in(key, index), target := unpadded(target), draws, True)
    return _predictive.draw_all(_predictive.predictor_at(target, draws, inputs, names, lengthen), given)


def _impute(target: Conditioned, draws: Values, index: Array, key: Array, names: tuple[str, ...]) -> dict[str, Array]:
    return _predictive.impute(variates.fold_in(key, index), target, draws, names)
