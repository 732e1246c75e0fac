"""The independence sampler (Tierney, 1994): proposals from a fitted approximation, mixed with a random walk."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core import variates
from jbayes._core.angles import wrap_where
from jbayes.mcmc._acceptance import choose, metropolis
from jbayes.mcmc._adaptation.independence import IndependenceAdaptation, IndependenceTuning
from jbayes.mcmc._adaptation.random_walk import RandomWalkAdaptation
from jbayes.mcmc._kernel import Adaptation, Info, Kernel, Schedule, Targets, VectorizedKernel
from jbayes.models import Target, Values, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

T = TypeVar("T")
Evaluate = Callable[["Array"], tuple["Array", Any]]
# Fewer chains than this could all gather in one mode by chance, and the next fit would then forget the others.
FEW_CHAINS = 16
# A valley is this far below both ends of a move. Only a mode this far below another may be left across one.
_VALLEY, _NEGLIGIBLE = 2.0, 12.0


def independence() -> Kernel:
    """Metropolis-Hastings with proposals from an approximation to the posterior, on the unconstrained scale.

    The approximation is a mixture of a normal distribution and a Student-t with 4 degrees of freedom. It is fitted to
    all chains during warm-up, and then frozen. Some steps are a random walk instead, so that no chain sticks where the
    fit is poor, and the worse the fit, the more are. It needs no gradient, and suits up to about ten dimensions. A few
    chains keep to their modes during warm-up, so that the fit covers them all.

    >>> target = jb.Model(x=dist.Gamma(3.0, 1.0)).condition()
    >>> draws = jb.sample(jax.random.key(0), target, kernel=jb.mcmc.independence())
    >>> round(float(draws["x"].mean())), bool(draws.acceptance_rate.mean() > 0.7)
    (3, True)
    """
    return Independence()


class State(NamedTuple):
    """``independent`` says whether the last proposal came from the approximation."""

    position: Float[Array, "size *chain"]
    log_density: Float[Array, "*chain"]
    independent: Bool[Array, "*chain"]


def _keeping_to_modes(
    key: Array, evaluate: Evaluate, states: State, held: Any, position: Array, tuning: IndependenceTuning
) -> Any:
    """The evaluated proposals, and which of them cross a valley while the approximation is still learning.

    The test is the same in both directions, so rejecting those leaves the move valid.
    """
    learning = (tuning.progress > 0) & (tuning.progress < 1)
    fraction = 0.3 + 0.4 * variates.uniform(key, states.log_density.shape)
    between = states.position + fraction * wrap_where(tuning.metric.angles, position - states.position)

    def visit(index: Array, found: tuple[Any, Array]) -> tuple[Any, Array]:
        return evaluate(jnp.where(index == 0, between, position)), found[0][0]

    (density, held), middle = lax.fori_loop(1 - learning, 2, visit, ((states.log_density, held), states.log_density))
    valley = middle < jnp.minimum(density, states.log_density) - _VALLEY
    return (density, held), valley & (jnp.abs(density - states.log_density) < _NEGLIGIBLE)


def independence_step(
    key: Array, evaluate: Evaluate, states: State, held: T, tuning: IndependenceTuning
) -> tuple[State, T, Info]:
    """One transition of all chains. What ``evaluate`` gives beside a log density is ``held`` with its position."""
    metric, mixture, keys = tuning.metric, tuning.mixture, variates.split(key, 4)
    noise = variates.normal(keys[0], states.position.shape)
    kind, *uniforms = variates.stored_uniform(keys[1], (mixture.num_uniforms, *states.log_density.shape))
    independent = kind > tuning.walk_probability
    # Given that, what is left of the same number is uniform again, and picks the mixture's part.
    white = mixture.draw(noise, ((1 - kind) / (1 - tuning.walk_probability), *uniforms))
    offset, stepped = metric.displacement(white), states.position + tuning.walk.step(noise)
    position = wrap_where(metric.angles, jnp.where(independent, metric.position(offset), stepped))
    # A skewed approximation puts some mass beyond all positions. Such a proposal is a rejection.
    position = jnp.where(nowhere := jnp.isnan(position).any(0), states.position, position)
    if len(independent) < FEW_CHAINS:
        (density, found), crossing = _keeping_to_modes(keys[3], evaluate, states, held, position, tuning)
    else:
        (density, found), crossing = evaluate(position), None

    def log_proposal(white: Array) -> Array:
        return mixture.log_density(jnp.sum(white**2, axis=0), metric.size)

    correction = log_proposal(metric.whiten(states.position)) - log_proposal(white)
    correction = jnp.where(
        nowhere, -jnp.inf, correction + metric.log_jacobian(states.position) - metric.log_jacobian(position)
    )
    if any(metric.angles):
        # Rejecting what is over half a turn from the centre leaves one way to propose each angle.
        beyond = jnp.any(jnp.abs(offset[np.array(metric.angles)]) > math.pi, axis=0)
        correction = jnp.where(beyond, -jnp.inf, correction)
    log_ratio = density - states.log_density + jnp.where(independent, correction, 0)
    old = *states[:2], held
    new, info = metropolis(keys[2], old, (position, density, found), log_ratio)
    # A move across a valley still counts as accepted, since it will be once the tuning is frozen.
    position, density, held = new if crossing is None else choose(crossing, old, new)
    return State(position, density, independent), held, info


@dataclasses.dataclass(frozen=True, eq=False)
class Independence(VectorizedKernel):
    """A ``skewed`` approximation suits scales that may be near 0."""

    skewed: bool = False

    def init(self, target: Target, values: Values) -> State:
        position = unconstrained.to_vector(target, values)
        return State(position, unconstrained.log_density(target, position), jnp.zeros((), bool))

    def values(self, target: Target, state: State) -> Values:
        return unconstrained.to_values(target, state.position)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: IndependenceTuning) -> tuple[State, Info]:
        def evaluate(position: Array) -> tuple[Array, None]:
            return targets.evaluate(unconstrained.log_density, position), None

        states, _, info = independence_step(key, evaluate, states, None, tuning)
        return states, info

    @property
    def adaptation(self) -> Adaptation:
        return IndependenceAdaptation(RandomWalkAdaptation(), self.skewed)

    def schedule(self, target: Target) -> Schedule:
        size = target.unconstrained.size
        return Schedule(num_warmup=min(100 + 25 * size + 8 * size**2, 20_000), thin=min(1 + size // 4, 50))
