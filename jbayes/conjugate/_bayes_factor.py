"""Weighing one value of the parameters against a prior over them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.precision import array_module, entry_point, tracing
from jbayes._core.records import format_table, record
from jbayes.conjugate._batched import Operand, apply, report
from jbayes.conjugate._pair import Conjugate
from jbayes.conjugate._statistics import Statistics
from jbayes.errors import ModelError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@record
class BayesFactor:
    """The log density of the data at a point, and under a prior. A factor above 1 favours the point."""

    log_likelihood: Float[Array, " *batch"]
    log_evidence: Float[Array, " *batch"]

    @property
    def log_factor(self) -> Float[Array, " *batch"]:
        return self.log_likelihood - self.log_evidence

    @property
    def factor(self) -> Float[Array, " *batch"]:
        return array_module().exp(self.log_factor)

    @property
    def probability(self) -> Float[Array, " *batch"]:
        """The posterior probability of the point, if it and the prior were equally likely."""
        xp = array_module()
        with np.errstate(invalid="ignore"):
            return xp.exp(-xp.logaddexp(0, -self.log_factor))

    def __repr__(self) -> str:
        if not isinstance(self.log_evidence, np.generic):
            return f"BayesFactor(batch_shape={np.shape(self.log_evidence)})"
        rows = [("point", self.log_likelihood, self.probability), ("prior", self.log_evidence, 1 - self.probability)]
        return format_table(["hypothesis", "log evidence", "probability"], rows)


@entry_point
def bayes_factor(
    point: Any, prior: Conjugate, *data: Any, weights: ArrayLike | None = None, **named: Any
) -> BayesFactor:
    """p(data | point) / p(data | prior). The data are passed as to ``prior.update``.

    ``point`` fixes every variable of ``prior``. If ``prior`` has seen data already, only the new data are weighed.

    >>> fair = jb.conjugate.bayes_factor(0.5, jb.conjugate.BetaBinomial(1.0, 1.0), 115, trials=200)
    >>> float(fair.factor.round(3))
    1.197
    """
    if not isinstance(prior, Conjugate):
        raise ModelError(f"prior must be a conjugate pair, such as BetaBinomial(1, 1), not {type(prior).__name__}.")
    values = prior._point(point)
    statistics = prior.statistics(*data, weights=weights, **named)
    log_evidence = prior._restart().update(statistics).log_evidence
    result = apply(_weigh, prior, statistics, *values, Operand("evidence", log_evidence))
    if not tracing():
        failed = np.isnan(np.asarray(result.log_likelihood)) & ~np.isnan(log_evidence)
        report(failed, f"The point is not a value that the parameters of {type(prior).__name__} can take.")
    return result


def _weigh(prior: Conjugate, statistics: Statistics, *arrays: Array) -> BayesFactor:
    point = prior._pack(arrays[:-1])
    return BayesFactor(prior._log_likelihood(point, statistics), arrays[-1])
