"""Checks of a model's predictions on rows that it has not seen. The best of a set of bad models fails them."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import bdtr

from jbayes._core import variates
from jbayes._core.inputs import as_count, as_float, as_probability, require_finite, warn
from jbayes._core.precision import entry_point
from jbayes._core.records import format_table
from jbayes.errors import DataError, ModelCheckWarning

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike

# Coverage is too low if it is this improbable for honest bands, and misses half as often again as they should.
_IMPLAUSIBLE, _EXCESS = 1e-3, 1.5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PredictiveCheck:
    """For each of the held-out ``rows``: its ``error``, its ``log_density``, and whether it was ``covered``."""

    rows: np.ndarray
    error: np.ndarray
    log_density: np.ndarray
    covered: np.ndarray
    level: float

    @property
    def coverage(self) -> float:
        """The fraction of the rows that lay in their central interval of mass ``level``."""
        return float(self.covered.mean())

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.mean(self.error**2)))

    @property
    def calibrated(self) -> bool:
        """False if the intervals missed far more often than they claim to."""
        p_value = bdtr(int(self.covered.sum()), len(self.rows), self.level)
        return bool(p_value > _IMPLAUSIBLE or 1 - self.coverage < _EXCESS * (1 - self.level))

    def __repr__(self) -> str:
        rows = [
            ("rows", len(self.rows)),
            (f"coverage of {self.level:.0%} intervals", f"{self.coverage:.1%}"),
            ("rmse", self.rmse),
            ("mean log density", self.log_density.mean()),
            ("calibrated", self.calibrated),
        ]
        return format_table(["PredictiveCheck", ""], rows)


@entry_point
def check_holdout(
    key: Array, fit: Callable[[Any, Any], Any], x: ArrayLike, y: ArrayLike, *, folds: int = 5, level: float = 0.95
) -> PredictiveCheck:
    """Predict each of some random folds of the rows from the others, and warn if the intervals cover too few.

    ``fit(x, y)`` gives anything whose ``predict(x)`` is a ``Prediction``: a regression, a GP or a comparison.

    >>> x = np.linspace(0, 1, 50)
    >>> y = x + np.random.default_rng(0).normal(0, 0.1, 50)
    >>> jb.evidence.check_holdout(jax.random.key(0), jb.regression.integrate, x, y).calibrated
    True
    """
    x, y, folds = *_as_data(x, y), as_count("folds", folds, 2)
    if folds > len(y):
        raise DataError(f"{folds} folds need at least as many rows, not {len(y)}.")
    order = variates.host_generator(key).permutation(len(y))
    splits = [(np.setdiff1d(order, part), np.sort(part)) for part in np.array_split(order, folds)]
    return _check(fit, x, y, splits, level, "held-out")


@entry_point
def check_forecast(
    fit: Callable[[Any, Any], Any], x: ArrayLike, y: ArrayLike, *, folds: int = 4, level: float = 0.95
) -> PredictiveCheck:
    """:func:`check_holdout` forward in time. Each fold of the later half of the rows is predicted from all before it.

    >>> x = np.linspace(0, 1, 50)
    >>> y = x + np.random.default_rng(0).normal(0, 0.1, 50)
    >>> jb.evidence.check_forecast(jb.regression.integrate, x, y).rows[:3]
    array([25, 26, 27])
    """
    x, y, folds = *_as_data(x, y), as_count("folds", folds, 1)
    if 2 * folds > len(y):
        raise DataError(f"{folds} folds need at least twice as many rows, not {len(y)}.")
    splits = [(np.arange(part[0]), part) for part in np.array_split(np.arange(len(y) // 2, len(y)), folds)]
    return _check(fit, x, y, splits, level, "later")


def _as_data(x: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    x, y = as_float("x", x), as_float("y", y)
    if y.ndim != 1 or x.ndim not in (1, 2) or len(x) != len(y):
        raise DataError(f"x must be shaped (N,) or (N, D) and y (N,), not {x.shape} and {y.shape}.")
    require_finite("x", x)
    require_finite("y", y)
    return x, y


def _check(fit: Any, x: Any, y: Any, splits: Sequence[tuple[Any, Any]], level: Any, kind: str) -> PredictiveCheck:
    level, parts = float(as_probability("level", level)), []
    for seen, unseen in splits:
        # The check measures what these warnings guess at.
        with warnings.catch_warnings(action="ignore", category=ModelCheckWarning):
            prediction = fit(x[seen], y[seen]).predict(x[unseen])
        (low, high), truth = prediction.interval(level), y[unseen]
        parts.append((unseen, truth - prediction.mean, prediction.log_density(truth), (low <= truth) & (truth <= high)))
    columns = [np.concatenate(column) for column in zip(*parts, strict=True)]
    rows, error, log_density, covered = (column[np.argsort(columns[0])] for column in columns)
    result = PredictiveCheck(rows, error, log_density, covered, level)
    if not result.calibrated:
        warn(
            f"The {level:.0%} intervals cover only {result.coverage:.0%} of {len(result.rows):,} {kind} rows. The "
            "model is overconfident there, whatever its evidence.",
            ModelCheckWarning,
        )
    return result
