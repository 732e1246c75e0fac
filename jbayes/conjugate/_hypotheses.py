"""Bayes' rule over a finite set of hypotheses."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

from jbayes._core.inputs import require, require_finite
from jbayes._core.precision import array_module, entry_point
from jbayes.conjugate._batched import Operand, apply, operand
from jbayes.conjugate._continuous import on_simplex
from jbayes.conjugate._discrete import Finite, labelled
from jbayes.conjugate._observations import Rule, nonnegative, observed
from jbayes.conjugate._pair import Conjugate
from jbayes.conjugate._statistics import Sums, sums
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike


class Hypotheses(Conjugate, Finite):
    """Bayes' rule over k hypotheses: P(hypothesis | data) ∝ P(hypothesis) Πₙ p(xₙ | hypothesis).

    ``values`` gives each hypothesis a number, such as a point of a grid, for ``mean``, ``interval`` and ``sample`` to
    describe. They are 0, ..., k - 1 by default. Probabilities are held as logs, so none is lost to underflow.

    Data: ``update(likelihood)`` or ``update(log_likelihood=...)``, shaped (k,) for one observation or (..., n, k).

    >>> posterior = jb.conjugate.Hypotheses([0.4, 0.6]).update([0.75, 0.25])
    >>> posterior.probabilities.round(4), float(np.exp(posterior.log_evidence).round(4))
    (array([0.6667, 0.3333]), 0.45)
    """

    _failure: ClassVar[str] = "The data are impossible under every hypothesis that has any probability. Add one."

    @entry_point
    def __init__(self, probabilities: ArrayLike, values: ArrayLike | None = None) -> None:
        p = _probabilities("probabilities", probabilities, ("k",), {})
        points = operand("values", np.arange(p.shape[-1]) if values is None else values, ("k",), {"k": p.shape[-1]})
        require_finite("values", points.array)
        self._store(log_probabilities=_log(p / p.sum(-1, keepdims=True)), values=points.array)

    def _observations(self, likelihood: Any = None, *, log_likelihood: Any = None) -> list[Operand]:
        if (likelihood is None) == (log_likelihood is None):
            raise DataError("Give either likelihood or log_likelihood, with one entry for each hypothesis.")
        if likelihood is None:
            return [observed("log_likelihood", log_likelihood, ("k",), self._sizes())]
        data = observed("likelihood", likelihood, ("k",), self._sizes())
        if not data.batch_shape:
            require(*nonnegative("likelihood", data.array))
        return [data._replace(array=_log(data.array))]

    def _rules(self, *data: Any) -> list[Rule]:
        return [Rule("log_likelihood", data[0], data[0] < np.inf, "a likelihood must be finite and not negative.")]

    def _statistics(self, weights: Array, log_likelihood: Array) -> Sums:
        return sums(weights, log_likelihood)

    def _update(self, statistics: Sums) -> tuple[Self, Array]:
        joint = self.log_probabilities + statistics.total
        # With the largest taken out first, huge log likelihoods still leave probabilities that sum to 1.
        relative = joint - joint.max()
        return self._replace(log_probabilities=relative - logsumexp(relative)), logsumexp(joint)

    def _log_likelihood(self, value: Array, statistics: Sums) -> Array:
        matches = self.values == value
        return jnp.where(matches.sum() == 1, statistics.total[matches.argmax()], jnp.nan)

    @entry_point
    def predictive(self, outcomes: ArrayLike) -> Finite:
        """The distribution of a new outcome 0, ..., m - 1, given the table P(outcome | hypothesis), shaped (k, m)."""
        return apply(
            _predictive, self, Operand("outcomes", _probabilities("outcomes", outcomes, ("k", "m"), self._sizes()), 2)
        )


def _predictive(hypotheses: Hypotheses, outcomes: Array) -> Finite:
    return labelled(_log(hypotheses.probabilities @ outcomes))


def _probabilities(name: str, value: Any, axes: tuple[str, ...], sizes: dict[str, int]) -> Array:
    array = operand(name, value, axes, sizes).array
    require(*nonnegative(name, array))
    require(f"The sum of {name}", array.sum(-1), on_simplex(array), "it must be 1. Divide by the sum.")
    return array


def _log(x: Any) -> Any:
    """The log, whose derivative at 0 is 0 rather than ∞."""
    xp = array_module()
    with np.errstate(invalid="ignore"):
        return xp.where(x == 0, -np.inf, xp.log(xp.where(x == 0, 1, x)))
