"""A regression's posterior as a few of its draws, from which it predicts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core.memory import require_memory
from jbayes._core.records import record
from jbayes.regression._hierarchy import DEFAULT_DF, scale_of
from jbayes.regression._problem import new_design
from jbayes.results import Prediction

if TYPE_CHECKING:
    from jaxtyping import ArrayLike, Float

# The draws that a prediction mixes. Its memory grows with their number, and its Monte Carlo error is then 3% of an sd.
_MEMBERS = 1024


@record
class Sampled:
    """``coef``, ``intercept`` and ``covariance`` are those of all draws. Predictions mix a thinned set."""

    coef: Float[np.ndarray, " m"]
    intercept: Any
    covariance: Float[np.ndarray, "m m"]
    converged: Any
    _members: Float[np.ndarray, "member m+1"]
    _noise_scale: Float[np.ndarray, " member"]
    _dof: Any

    def predict(self, x: ArrayLike) -> Prediction:
        """At rows of the design."""
        rows = new_design(x, None, len(self.coef))[0]
        require_memory(32 * len(rows) * len(self._members), "The predictions", "Predict fewer rows at a time.")
        location, one = rows @ self._members[:, 1:].T + self._members[:, 0], np.ones((1, 1))
        weight = np.full((1, len(self._members)), 1 / len(self._members))
        fields: Any = location, 0 * one, self._noise_scale[None], self._dof * one, weight
        return Prediction(*fields)


def sampled(draws: Mapping[str, Any], converged: Any, noise: str, noise_df: float | None) -> Sampled:
    """From the (chain, draw, ...) draws of one regression."""
    beta = np.ravel(draws["beta"])
    level = np.ravel(draws["intercept"]) if "intercept" in draws else np.zeros(len(beta))
    weights = np.column_stack([level, np.reshape(draws["coef"], (len(beta), draws["coef"].shape[-1]))])
    chosen, mean = np.random.default_rng(0).permutation(len(beta))[:_MEMBERS], weights.mean(0)
    scale = scale_of(noise, beta[chosen])
    if noise == "laplace":
        # That is Gaussian noise whose variance is exponential, with twice the squared scale as its mean.
        variance = -np.log((np.arange(len(chosen)) + 0.5) / len(chosen))
        scale = scale * np.sqrt(2 * variance / variance.mean())
    dof = {"student_t": noise_df or DEFAULT_DF, "cauchy": 1.0}.get(noise, np.inf)
    members, centered = weights[chosen] - weights[chosen].mean(0) + mean, weights[:, 1:] - mean[1:]
    return Sampled(
        mean[1:], mean[0], centered.T @ centered / len(beta), np.bool(converged), members, scale, np.float64(dof)
    )
