"""Step-size adaptation, by stochastic approximation (Robbins and Monro, 1951) on the log step size."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp

from jbayes._core.records import record

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A step of e⁻⁶⁰ moves nothing that a float can hold, and a chain can still grow back from it.
_LEAST_LOG_STEP_SIZE = -60.0


@record
class Average:
    """A sum over steps and chains, and the number of its terms."""

    total: Array
    count: Array

    @classmethod
    def over_chains(cls, values: Float[Array, "... chain"], counted: Array | None = None) -> Average:
        if counted is None:
            return cls(values.sum(-1), jnp.full((), values.shape[-1], values.dtype))
        return cls(jnp.where(counted, values, 0).sum(-1), counted.sum().astype(values.dtype))

    def mean(self, otherwise: Any = 0) -> Array:
        return jnp.where(self.count > 0, self.total / self.count, otherwise)


def earliness(progress: Array) -> Array:
    """From 1 to 0 as adaptation goes on. It is under 1/8 in the second half, so that the tuning can settle."""
    return (1 - progress) ** 3


@dataclasses.dataclass(frozen=True, eq=False)
class StepSizeAdaptation:
    """log ε ← log ε + gain · (acceptance - target), with a gain that falls by ``early_gain`` to ``final_gain``.

    Each chain steers its own step size, so one that starts far out catches up. In the end all get the mean of their
    log step sizes over the last window.
    """

    target_acceptance: Any
    early_gain: float
    final_gain: float
    least: float = _LEAST_LOG_STEP_SIZE

    def update(self, log_step_size: Array, acceptance: Array, progress: Array, most: Any) -> Array:
        gain = self.final_gain + self.early_gain * earliness(progress)
        return jnp.clip(log_step_size + gain * (acceptance - self.target_acceptance), self.least, most)


def pooled_if_last(log_step_size: Float[Array, "... chain"], window: Average, last: Array) -> Float[Array, "... chain"]:
    return jnp.where(last, window.mean(log_step_size[..., 0])[..., None], log_step_size)
