"""Distributions of a response in NumPy, for predictions: SciPy's, and two that it lacks, behind its method names."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float


def from_scipy(name: str, *arguments: Any, **options: Any) -> Any:
    """``scipy.stats`` takes long to import, and a fit does not need it."""
    from scipy import stats

    return getattr(stats, name)(*arguments, **options)


def log_probability(law: Any, y: np.ndarray) -> np.ndarray:
    return law.logpmf(y) if hasattr(law, "logpmf") else law.logpdf(y)


@dataclasses.dataclass(frozen=True)
class ZeroInflated:
    """0 with probability ``zero``, and otherwise a draw of ``counts``."""

    zero: np.ndarray
    counts: Any

    def mean(self) -> np.ndarray:
        return (1 - self.zero) * self.counts.mean()

    def var(self) -> np.ndarray:
        return (1 - self.zero) * (self.counts.var() + self.zero * self.counts.mean() ** 2)

    def cdf(self, y: np.ndarray) -> np.ndarray:
        return self.zero * (y >= 0) + (1 - self.zero) * self.counts.cdf(y)

    def logpmf(self, y: np.ndarray) -> np.ndarray:
        return np.logaddexp(np.where(y == 0, np.log(self.zero), -np.inf), np.log1p(-self.zero) + self.counts.logpmf(y))

    def rvs(self, random_state: np.random.Generator) -> np.ndarray:
        counts = self.counts.rvs(random_state=random_state)
        return counts * (random_state.random(np.shape(counts)) >= self.zero)


@dataclasses.dataclass(frozen=True)
class Finite:
    """One of the categories 0, 1, ... ."""

    logs: Float[np.ndarray, "draw row category"]

    def logpmf(self, y: np.ndarray) -> np.ndarray:
        return self.logs[:, np.arange(len(y)), y.astype(int)]

    def rvs(self, random_state: np.random.Generator) -> np.ndarray:
        return (self.logs + random_state.gumbel(size=self.logs.shape)).argmax(-1)
