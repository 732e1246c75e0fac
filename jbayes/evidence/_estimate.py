"""What each way of integrating, and of optimising, gives."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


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


def defined(logs: np.ndarray) -> np.ndarray:
    """Log densities in which a point with no defined density has none, as for a chain."""
    return np.where(logs < np.inf, logs, -np.inf)


def log_mean(logs: np.ndarray) -> tuple[Any, Any]:
    """The log of the mean of independent weights, from their logs, and its standard error."""
    if not np.isfinite(top := logs.max()):
        return np.float64(np.nan), np.float64(np.nan)
    weights = np.exp(logs - top)
    return top + np.log(weights.mean()), weights.std(ddof=1) / weights.mean() / np.sqrt(len(logs))
