"""Random-walk Metropolis, with the adaptive covariance of Haario, Saksman and Tamminen (2001) during warm-up."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes._core import variates
from jbayes._core.angles import wrap_where
from jbayes._core.inputs import as_array, is_tracer, require, require_finite
from jbayes.errors import DataError
from jbayes.mcmc._acceptance import metropolis
from jbayes.mcmc._adaptation.random_walk import RandomWalkAdaptation, RandomWalkTuning
from jbayes.mcmc._kernel import Adaptation, Info, Kernel, Schedule, Targets, VectorizedKernel
from jbayes.models import Target, Values, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


def random_walk(
    scale: ArrayLike | None = None,
    *,
    covariance: ArrayLike | None = None,
    adapt: bool = True,
    dense: bool | None = None,
) -> Kernel:
    """Metropolis with Gaussian steps on the unconstrained scale (see ``target.unconstrained``).

    The step size and the covariance of the steps are learned from all chains during warm-up, and then frozen.

    In d dimensions it aims at an acceptance rate of 0.234 + 0.206/d, and needs about 3d steps for each effective draw,
    or more in funnels and curved posteriors. By default it warms up for 1,000 + 150d steps, up to 20,000, and takes d
    steps for each draw, up to 50.

    Args:
        scale: The sd of the first steps, one number or one per coordinate. By default it is found by probing.
        covariance: The covariance of the first steps, in place of ``scale``.
        adapt: False keeps the first steps throughout.
        dense: Whether to learn correlations. By default they are learned in up to 100 dimensions.

    >>> target = jb.Model(x=dist.Normal(3.0, 2.0)).condition()
    >>> draws = jb.sample(jax.random.key(0), target, kernel=jb.mcmc.random_walk())
    >>> round(float(draws["x"].mean()))
    3
    """
    if scale is not None and covariance is not None:
        raise DataError("Give random_walk a scale or a covariance, not both.")
    factor = None
    if scale is not None:
        factor = as_array("scale", scale) * np.ones(())
        require("scale", factor, (factor > 0) & (factor < np.inf), "it must be positive and finite.")
        if factor.ndim > 1:
            raise DataError(f"scale has shape {factor.shape}. Give a number or a vector, or pass covariance=.")
        factor = factor.reshape(-1)
    if covariance is not None:
        if dense is False:
            raise DataError("A covariance is dense. With dense=False, give the sds as scale.")
        factor = _cholesky(as_array("covariance", covariance))
    return _RandomWalk(factor, adapt, dense)


def _cholesky(covariance: Any) -> Any:
    if is_tracer(covariance):
        return jnp.linalg.cholesky(covariance)
    require_finite("covariance", covariance)
    try:
        if covariance.ndim == 2 and np.allclose(covariance, covariance.T, atol=1e-8 * np.abs(covariance).max()):
            return np.linalg.cholesky(covariance.astype(np.float64))
    except ValueError:
        pass
    raise DataError("covariance must be a symmetric positive definite matrix.")


class State(NamedTuple):
    position: Float[Array, "size *chain"]
    log_density: Float[Array, "*chain"]


@dataclasses.dataclass(frozen=True, eq=False)
class _RandomWalk(VectorizedKernel):
    factor: Any
    adapt: bool
    dense: bool | None

    def init(self, target: Target, values: Values) -> State:
        position = unconstrained.to_vector(target, values)
        return State(position, unconstrained.log_density(target, position))

    def values(self, target: Target, state: State) -> Values:
        return unconstrained.to_values(target, state.position)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: RandomWalkTuning) -> tuple[State, Info]:
        noise_key, accept_key = variates.split(key)
        step = tuning.step(variates.proposal_noise(noise_key, states.position.shape))
        position = wrap_where(tuning.metric.angles, states.position + step)
        proposed = State(position, targets.evaluate(unconstrained.log_density, position))
        return metropolis(accept_key, states, proposed, proposed.log_density - states.log_density)

    @property
    def adaptation(self) -> Adaptation:
        return RandomWalkAdaptation(self.factor, self.dense, self.adapt)

    def schedule(self, target: Target) -> Schedule:
        """A well-tuned walk forgets its past in about three steps per dimension."""
        size = target.unconstrained.size
        return Schedule(num_warmup=min(1000 + 150 * size, 20_000), thin=min(max(size, 1), 50))
