"""What each way of integrating, and of optimising, gives."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from jbayes._core.precision import array_module


class Estimate(NamedTuple):
    log_evidence: Any
    se: Any
    method: str
    reasons: tuple[str, ...] = ()


class Optima(NamedTuple):
    """Distinct optima, best first, with the ``estimate`` and the ``curvature`` at the best. Draws give no ``heights``.

    ``gradients`` says what led there.
    """

    positions: Any
    heights: Any
    curvature: Any
    estimate: Estimate
    gradients: str


def efficiency(logs: Any) -> Any:
    """The effective sample size of weights (Kish, 1965), from their logs, over their number. It is 0 if all are 0."""
    xp = array_module()
    weights = xp.exp(logs - xp.nan_to_num(logs.max()))
    return weights.mean() ** 2 / xp.maximum(xp.mean(weights**2), xp.finfo(weights.dtype).tiny)


def log_mean(logs: np.ndarray) -> tuple[Any, Any]:
    """The log of the mean of independent weights, from their logs, and its standard error."""
    if not np.isfinite(top := logs.max()):
        return np.float64(np.nan), np.float64(np.nan)
    weights = np.exp(logs - top)
    return top + np.log(weights.mean()), weights.std(ddof=1) / weights.mean() / np.sqrt(len(logs))
