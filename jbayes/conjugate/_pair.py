"""The interface of a conjugate pair."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.chunks import fold_chunks
from jbayes._core.failures import nan_unless
from jbayes._core.inputs import require
from jbayes._core.precision import array_module, entry_point, to_numpy, tracing
from jbayes._core.records import format_cell
from jbayes.conjugate._batched import Operand, apply, report
from jbayes.conjugate._distribution import Distribution
from jbayes.conjugate._observations import Rule, alongside, finite, nonnegative, padded
from jbayes.conjugate._statistics import Statistics
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool, Float


class Conjugate(Distribution):
    """A distribution over the parameters of a model, which data turn into another of the same type.

    A pair is a subclass of this and of the distribution of its parameters. It adds ``_observations``, ``_rules``,
    ``_statistics``, ``_update``, ``_log_likelihood`` and ``predictive``, all but the first and last for one problem.

    >>> posterior = jb.conjugate.BetaBinomial(1.0, 1.0).update([1, 0, 1]).update(1)
    >>> posterior
    BetaBinomial(a=4, b=2), log evidence -2.9957
                    mean      std
    probability  0.66667  0.17817
    """

    _evidence: Float[Array, " *batch"]

    _failure: ClassVar[str] = "The update overflowed. Put the data and the prior in units nearer to 1."
    # The data, as they were passed, in the order that `_rules` and `_statistics` take them. Each pair has its own.
    _observations: ClassVar[Callable[..., list[Operand]]]
    # The statistics of weights and data. Of the instance it may use only the shapes and the static fields.
    _statistics: ClassVar[Callable[..., Statistics]]

    def _rules(self, *data: Any) -> list[Rule]:
        return [finite("x", data[0])]

    def _update(self, statistics: Any) -> tuple[Self, Array]:
        """The posterior, and the log evidence of these data alone."""
        raise NotImplementedError

    def _log_likelihood(self, value: Any, statistics: Any) -> Array:
        """The log density of the data at one value of the parameters; NaN if they cannot take it."""
        raise NotImplementedError

    def _kind(self) -> Any:
        """What statistics must share with this pair to be of use to it."""
        return type(self).__name__ + "".join(f", {axis} = {size}" for axis, size in self._sizes().items())

    def _store(self, **fields: Any) -> None:
        super()._store(_evidence=0.0, **fields)

    def _restart(self) -> Self:
        """The same distribution as a first prior, which has seen no data."""
        return self._replace(_evidence=0 * self._evidence)

    @property
    def log_evidence(self) -> Float[Array, " *batch"]:
        """The log density of all the data seen since the first prior, with every constant. It is 0 for that prior."""
        return self._evidence

    @property
    def valid(self) -> Bool[Array, " *batch"]:
        """False for each problem that met invalid data. All its results are NaN."""
        return ~array_module().isnan(self._evidence)

    @entry_point
    def statistics(self, *data: Any, weights: ArrayLike | None = None, **named: Any) -> Statistics:
        """The sufficient statistics of the data, which are passed as to :meth:`update`."""
        given = self._given_statistics(data, named, weights)
        if given is not None:
            return given
        operands = self._operands(data, named, weights)
        statistics = apply(_compact_statistics, self._blank(), *padded(operands))
        if not tracing():
            statistics = to_numpy(statistics)
            self._report(np.isnan(statistics.count), operands)
        return statistics

    @entry_point
    def update(self, *data: Any, weights: ArrayLike | None = None, **named: Any) -> Self:
        """The posterior, given the data that the class describes or their :meth:`statistics`.

        Observations lie along the last axis, or the one before the axes of a single observation. Axes in front of it
        are separate problems and broadcast against those of the prior. A weight of k counts a row k times.
        """
        given = self._given_statistics(data, named, weights)
        operands = self._operands(data, named, weights) if given is None else []
        function, arguments = (_update_on_data, padded(operands)) if given is None else (_update, [given])
        posterior: Any = apply(function, self, *arguments)
        if not tracing():
            posterior = to_numpy(posterior)
            failed = np.isnan(posterior._evidence)
            if failed.any():
                # A problem that had failed before was reported then.
                self._report(failed & self.valid & (given is None or given.valid), operands)
        return posterior

    def update_from(self, chunks: Iterable[Any]) -> Self:
        """The posterior, given chunks of data of which none is kept.

        A chunk is what :meth:`update` takes: its only argument, a tuple of its arguments, or a dict of them.

        >>> float(jb.conjugate.GammaPoisson(1.0, 1.0).update_from(np.arange(k) for k in (2, 3, 4)).mean)
        1.1
        """

        def add(total: Any, *data: Any, **named: Any) -> Any:
            return total + self.statistics(*data, **named)

        total: Any = fold_chunks(add, 0, chunks)
        return self.update(total) if isinstance(total, Statistics) else self

    def _given_statistics(self, data: tuple[Any, ...], named: dict[str, Any], weights: Any) -> Statistics | None:
        if not data or not isinstance(data[0], Statistics):
            return None
        if len(data) > 1 or named or weights is not None:
            raise DataError("Statistics go alone. Merge several with +, and give weights when you make them.")
        data[0]._require_kind(self._kind())
        return data[0]

    def _operands(self, data: tuple[Any, ...], named: dict[str, Any], weights: Any) -> list[Operand]:
        """The weights, and then the data."""
        try:
            operands = self._observations(*data, **named)
        except TypeError as error:
            names = ", ".join(inspect.signature(self._observations).parameters)
            raise TypeError(f"The data of {type(self).__name__} are ({names}), and optionally weights=.") from error
        return [alongside("weights", 1.0 if weights is None else weights, operands[0]), *operands]

    def _all_rules(self, weights: Any, *data: Any) -> list[Rule]:
        return [*self._rules(*data), nonnegative("weights", weights)]

    def _report(self, failed: Any, operands: list[Operand]) -> None:
        """Compiled code says only that a problem failed. The rules, run again here, say which entry is to blame."""
        if not failed.any():
            return
        cause = self._failure
        try:
            for name, value, holds, problem in self._all_rules(*(each.array for each in operands)) if operands else []:
                require(name, np.broadcast_to(value, holds.shape), holds, problem)
        except DataError as error:
            cause = str(error)
        report(failed, cause)

    def _title(self) -> str:
        return f"{super()._title()}, log evidence {format_cell(self.log_evidence)}"


def _checked_statistics(pair: Conjugate, *operands: Array) -> Statistics:
    statistics = pair._statistics(*operands)._replace(_kind=pair._kind())
    good = jnp.stack([rule.holds.all() for rule in pair._all_rules(*operands)]).all()
    return statistics._replace(count=nan_unless(good, statistics.count))


def _compact_statistics(pair: Conjugate, *operands: Array) -> Statistics:
    statistics = _checked_statistics(pair, *operands)._compact()
    return nan_unless(statistics.valid, statistics)


def _update_on_data(prior: Conjugate, *operands: Array) -> Conjugate:
    """The statistics are not compacted on the way, which keeps derivatives of every order at any rank."""
    return _update(prior, _checked_statistics(prior, *operands))


def _update(prior: Conjugate, statistics: Statistics) -> Conjugate:
    posterior, log_evidence = prior._update(statistics)
    posterior = posterior._replace(_evidence=prior._evidence + log_evidence)
    # No data give back the prior to the last digit.
    posterior = jax.tree.map(lambda old, new: jnp.where(statistics.count == 0, old, new), prior, posterior)
    return nan_unless(statistics.valid & (abs(posterior._evidence) < math.inf), posterior)
