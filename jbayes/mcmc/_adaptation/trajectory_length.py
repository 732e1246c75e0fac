"""The length of HMC's trajectories, by the ChEES criterion (Hoffman, Radul and Sountsov, 2021).

ChEES is the mean square of the change that a trajectory makes in the squared distance from the centre.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import jax.numpy as jnp

from jbayes._core.records import record
from jbayes.mcmc._adaptation.step_size import Average

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The longest trajectory that suits a standard normal distribution.
_LOG_GAUSSIAN_LENGTH = math.log(2.5)
# With fewer chains than this, the gradient beyond the best length is all noise, and the length would wander to its
# limit. So it is pulled back by this much per √chain, which is well under the gradient where it is too short.
_FEW_CHAINS, _PULL = 16, 0.125
# The gradient is divided by the root of its running mean square, which forgets at this rate, as in RMSProp.
_DECAY = 0.8
# The learning rate falls in a line, by the first to the second.
_EARLY_RATE, _FINAL_RATE = 0.2, 0.05
# A trajectory that leaves the support has no gradient. It counts as this many typical ones toward a shorter length.
_OUTSIDE_PENALTY = 2.0
# While chains fall toward the bulk, a long trajectory would fling them far beyond it. So the most leapfrog steps start
# at the first figure, and double this many times over the adaptation.
_FIRST_STEPS, _DOUBLINGS = 2.0, 14


@record
class TrajectoryLength:
    """A time of up to exp(log_length), in at most ``max_steps`` leapfrog steps.

    ``weights`` are those of the white coordinates in the criterion, and ``mean_square`` is that of its gradient.
    """

    log_length: Array
    max_steps: Array
    weights: Float[Array, " size"]
    mean_square: Array

    @classmethod
    def initial(cls, size: int, max_steps: int) -> TrajectoryLength:
        first_steps = jnp.full((), min(_FIRST_STEPS, float(max_steps)))
        return cls(jnp.full((), _LOG_GAUSSIAN_LENGTH), first_steps, jnp.ones(size), jnp.zeros(()))

    def num_steps(self, log_step_size: Array) -> Array:
        """The leapfrog steps of the longest trajectory."""
        return jnp.clip(jnp.exp(self.log_length - log_step_size), 1, self.max_steps)

    def chees_gradient(self, start: Array, end: Array, momentum: Array, time: Array) -> Float[Array, " chain"]:
        """In the log length, up to a factor, from each chain's white positions and final momentum."""
        weights = self.weights[:, None]
        return jnp.sum(weights * (end**2 - start**2), axis=0) * jnp.sum(weights * end * momentum, axis=0) * time

    def updated(
        self, gradient: Array, outside: Array, num_chains: int, log_step_size: Array, max_steps: int, progress: Array
    ) -> TrajectoryLength:
        """After a step of normalised ascent, from the chains' mean gradient and the fraction that left the support."""
        square = jnp.where(self.mean_square > 0, _DECAY * self.mean_square + (1 - _DECAY) * gradient**2, gradient**2)
        square = jnp.where(jnp.isfinite(square), square, 0)
        ascent = jnp.where(square > 0, gradient / jnp.sqrt(square), 0) - _OUTSIDE_PENALTY * outside
        if num_chains < _FEW_CHAINS:
            ascent -= _PULL * num_chains**0.5 * jnp.clip(self.log_length - _LOG_GAUSSIAN_LENGTH, 0, 1)
        log_length = self.log_length + (_FINAL_RATE + _EARLY_RATE * (1 - progress)) * ascent
        steps = jnp.minimum(_FIRST_STEPS * 2 ** (_DOUBLINGS * progress), max_steps)
        most = jnp.maximum(log_step_size + jnp.log(steps), _LOG_GAUSSIAN_LENGTH)
        return TrajectoryLength(jnp.clip(log_length, jnp.minimum(log_step_size, 0), most), steps, self.weights, square)

    def retuned(self, window: Average, variances: Array, max_steps: int, last: Array) -> TrajectoryLength:
        """The criterion weighs white coordinates by their ``variances``, since the widest are the slowest to mix."""
        return dataclasses.replace(
            self,
            log_length=jnp.where(last, window.mean(self.log_length), self.log_length),
            max_steps=jnp.where(last, max_steps, self.max_steps),
            weights=jnp.nan_to_num(variances / variances.max(), nan=1),
            mean_square=jnp.zeros(()),
        )
