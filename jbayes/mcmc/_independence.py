"""Metropolis-Hastings that jumps to draws from a fitted approximation, mixed with a random walk."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core import variates
from jbayes._core.angles import wrap_where
from jbayes._core.records import record
from jbayes.mcmc import _proposal_shape
from jbayes.mcmc._ensemble import Frame, Moments, first_frame, fit_positions, moments, transform, typical
from jbayes.mcmc._kernel import Adaptation, Ensemble, Info, Schedule, Targets, choose, metropolis
from jbayes.mcmc._proposal_shape import Proposal, ShapeAdaptation
from jbayes.models import Target, Values, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

    from jbayes.mcmc._kernel import Kernel

# No chain jumps before this share of the adaptation, so that each can first reach the mode that its start leads to.
FIRST_JUMP = 0.3
_LEAST_LOCAL, _LEAST_TAIL = 0.08, 0.08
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
    """``jumped`` says whether the last proposal came from the approximation."""

    position: Float[Array, "size *chain"]
    log_density: Float[Array, "*chain"]
    jumped: Bool[Array, "*chain"]


@record
class Approximation:
    """The share ``local`` of proposals are steps of ``walk``. Of the rest, the share ``tail`` are from the Student-t.

    ``refusals`` counts the jumps that each chain has rejected since it last took one.
    """

    frame: Frame
    walk: Proposal
    local: Array
    tail: Array
    refusals: Float[Array, " chain"]
    progress: Array


def _components(tuning: Approximation, white: Float[Array, "size chain"]) -> tuple[Array, Array]:
    """The log of each component's weight times its density at white positions, up to a constant that they share."""
    size, square = len(white), jnp.sum(white**2, axis=0)
    constant = math.lgamma(2 + size / 2) - size / 2 * math.log(2)
    student = jnp.log(tuning.tail) + constant - (2 + size / 2) * jnp.log(1 + square / 4)
    return jnp.log1p(-tuning.tail) - square / 2, student


def _log_proposal(tuning: Approximation, white: Float[Array, "size chain"]) -> Float[Array, " chain"]:
    normal, student = _components(tuning, white)
    # The Student-t is never far below the normal distribution, so this cannot overflow.
    return student + jnp.log(1 + jnp.exp(normal - student))


def _keeping_to_modes(key: Array, targets: Targets, states: State, position: Array, tuning: Approximation) -> Any:
    """The log density of the proposals, and which of them cross a valley while the approximation is still learning.

    The test is the same in both directions, so refusing those leaves the move valid.
    """
    learning = (tuning.progress > 0) & (tuning.progress < 1)
    share = 0.3 + 0.4 * variates.uniform(key, states.log_density.shape)
    between = states.position + share * wrap_where(tuning.frame.angles, position - states.position)

    def evaluate(index: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        density = targets.map(unconstrained.log_density, jnp.where(index == 0, position, between))
        return jnp.where(index == 0, density, found[0]), density

    density, middle = lax.fori_loop(0, 1 + learning, evaluate, (states.log_density,) * 2)
    valley = middle < jnp.minimum(density, states.log_density) - _VALLEY
    return density, valley & (jnp.abs(density - states.log_density) < _NEGLIGIBLE)


@dataclasses.dataclass(frozen=True, eq=False)
class Independence(Ensemble):
    def init(self, target: Target, values: Values) -> State:
        position = unconstrained.to_vector(target, values)
        return State(position, unconstrained.log_density(target, position), jnp.zeros((), bool))

    def values(self, target: Target, state: State) -> Values:
        return unconstrained.to_values(target, state.position)

    def step_all(self, key: Array, targets: Targets, states: State, tuning: Approximation) -> tuple[State, Info]:
        frame, walk, keys = tuning.frame, tuning.walk, variates.split(key, 4)
        noise = variates.normal(keys[0], states.position.shape)
        kind, first, second = variates.uniform(keys[1], (3, *states.log_density.shape))
        jumped = kind > tuning.local
        # χ²₄ is -2 log of the product of two uniforms.
        heavy = 1 - kind < tuning.tail * (1 - tuning.local)
        white = noise * jnp.where(heavy, jnp.sqrt(-2 / jnp.log(first * second)), 1)
        offset = transform(frame.factor, white)
        stepped = states.position + jnp.exp(walk.log_scale) * transform(walk.factor, noise)
        position = wrap_where(frame.angles, jnp.where(jumped, frame.center[:, None] + offset, stepped))
        if len(jumped) < FEW_CHAINS:
            density, refused = _keeping_to_modes(keys[3], targets, states, position, tuning)
        else:
            density, refused = targets.map(unconstrained.log_density, position), None

        correction = _log_proposal(tuning, frame.whiten(states.position)) - _log_proposal(tuning, white)
        if any(frame.angles):
            # Refusing jumps of over half a turn from the centre leaves one way to propose each angle.
            beyond = jnp.any(jnp.abs(offset[np.array(frame.angles)]) > math.pi, axis=0)
            correction = jnp.where(beyond, -jnp.inf, correction)
        log_ratio = density - states.log_density + jnp.where(jumped, correction, 0)
        point, info = metropolis(keys[2], states[:2], (position, density), log_ratio)
        # A refused move still counts as accepted, since it will be once the tuning is frozen.
        return State(*(point if refused is None else choose(refused, states[:2], point)), jumped), info

    @property
    def adaptation(self) -> Adaptation:
        return FitAdaptation(ShapeAdaptation(None, None, True))

    def schedule(self, target: Target) -> Schedule:
        size = target.unconstrained.size
        return Schedule(num_warmup=min(100 + 25 * size + 8 * size**2, 20_000), thin=min(1 + size // 4, 50))


class Statistics(NamedTuple):
    """Sums over steps and chains: typical chains for the white ``positions``, their ``moves`` and ``tail``."""

    positions: Moments
    moves: Array
    tail: Array
    jumps: Array
    landings: Array
    refusals: Array
    walk: _proposal_shape.Statistics | None


@dataclasses.dataclass(frozen=True, eq=False)
class FitAdaptation(Adaptation):
    """Fits the approximation. With no adaptation for the ``walk``, its steps take the approximation's shape."""

    walk: ShapeAdaptation | None

    def init(self, target: Target, state: Any, num_chains: int) -> Approximation:
        frame = first_frame(state.position, jnp.ones(len(state.position)), target.unconstrained.angles, None)
        walk = self.walk.init(target, state, num_chains) if self.walk else _walk_like(frame, num_chains)
        return Approximation(frame, walk, jnp.ones(()), jnp.full((), 0.25), jnp.zeros(num_chains), jnp.zeros(()))

    def update(self, tuning: Approximation, states: Any, info: Info, progress: Array) -> tuple[Approximation, Any]:
        counted, white = typical(states.log_density), tuning.frame.whiten(states.position)
        normal, student = _components(tuning, white)
        jumped, walk, walk_statistics = states.jumped, tuning.walk, None
        if self.walk:
            walk, walk_statistics = self.walk.update(walk, states, info, progress)
            walk = dataclasses.replace(walk, log_scale=jnp.where(jumped, tuning.walk.log_scale, walk.log_scale))
        refusals = jnp.where(jumped, (tuning.refusals + 1) * (1 - info.accepted), tuning.refusals)
        sums = (
            counted * info.accepted,
            jnp.where(counted, 1 / (1 + jnp.exp(normal - student)), 0),
            1.0 * jumped,
            jumped * info.accepted,
            jumped * refusals,
        )
        statistics = Statistics(moments(white, counted, tuning.frame.dense), *jnp.stack(sums).sum(1), walk_statistics)  # type: ignore[call-arg]
        return dataclasses.replace(tuning, walk=walk, refusals=refusals, progress=progress), statistics

    def retune(self, tuning: Approximation, statistics: Statistics, last: Array) -> Approximation:
        frame = fit_positions(tuning.frame, statistics.positions, statistics.moves)
        if self.walk:
            walk = self.walk.retune(tuning.walk, statistics.walk, last)
        else:
            walk = _walk_like(frame, len(tuning.refusals))
        # One step of EM, once there is a fit to measure the chains against.
        tail = jnp.clip(statistics.tail / statistics.positions.count, _LEAST_TAIL, 0.9)
        tail = jnp.where((statistics.jumps > 0) & (tail > 0), tail, tuning.tail)
        landing = (statistics.landings + 1) / (statistics.jumps + 2)
        local = jnp.clip(1 - 2.5 * landing, jnp.where(last | (self.walk is None), _LEAST_LOCAL, 0.3), 0.8)
        local = jnp.where(tuning.progress < FIRST_JUMP, 1, local)
        return Approximation(frame, walk, local, tail, tuning.refusals, tuning.progress)


def _walk_like(frame: Frame, num_chains: int) -> Proposal:
    log_scale = jnp.full(num_chains, math.log(2 / math.sqrt(max(len(frame.center), 1))))
    return Proposal(log_scale, frame.factor, frame.inverse, frame.center, frame.angles)
