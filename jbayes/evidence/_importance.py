"""Importance and bridge sampling from a fitted proposal."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax import lax
from scipy.special import expit

from jbayes._backend import Effort, jit, map_slices, worker_devices
from jbayes._core import variates
from jbayes._core.failures import defined
from jbayes._core.precision import array_module, float_dtype, tracing
from jbayes._solve.newton import Mode
from jbayes.evidence._estimate import Estimate, efficiency, log_mean
from jbayes.evidence._modes import Density
from jbayes.evidence._reduced import Reduced
from jbayes.evidence._tails import has_heavy_tail, may_have_tail, probed, tail_index
from jbayes.mcmc import StudentTMixture, choose

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# So many of the draws have heavy tails. That costs little where the posterior is normal.
_MIXTURE = StudentTMixture(weight=0.15)
# Draws come in rounds of this size, which bounds their memory. There are at most so many, after so many pilot rounds.
ROUND, MOST_ROUNDS, _PILOT_ROUNDS = 2048, 128, 4
# A proposal with this fraction of effective draws is not refitted. A fit needs so many of them for each dimension.
_EFFICIENT, _DRAWS_PER_DIMENSION = 0.8, 10
# Importance weights are trusted with this fraction of effective draws, and a tail index below that.
_LEAST_EFFICIENCY, _HEAVIEST_TAIL = 0.15, 0.4
# A pilot's efficiency is itself an estimate, so this many times the draws that it suggests are made.
_MARGIN = 1.3
# In more dimensions than this, the fitted correlations are shrunk.
_UNSHRUNK = 30
# A bridge needs so many draws that both sides could have made, and so many stretches of chain to judge its error by.
_LEAST_OVERLAP, _STRETCHES = 100, 64
# Its fixed-point iteration takes a few steps where the two sides overlap, and is given up after so many.
_BRIDGE_STEPS = 1000
# Two estimates conflict if they differ by so many standard errors.
_CLEARLY = 5


class Proposal(NamedTuple):
    """A normal distribution, with a Student-t part that keeps the weights bounded. ``root`` is lower triangular.

    It computes in NumPy unless it is traced.
    """

    center: Float[Any, " size"]
    root: Float[Any, "size size"]

    @classmethod
    def at(cls, mode: Mode) -> Proposal:
        return cls(mode.position, array_module().linalg.qr(mode.root.T).R.T)

    @classmethod
    def fit(cls, points: Float[Any, "n size"], weights: Any = None) -> Proposal:
        """With few points for each dimension, the correlations are shrunk."""
        xp, size = array_module(), points.shape[1]
        weights = xp.full(len(points), 1 / len(points)) if weights is None else weights / weights.sum()
        center = weights @ points
        rows, least = xp.sqrt(weights)[:, None] * (points - center), xp.finfo(center.dtype).tiny ** 0.25
        sds = xp.maximum(xp.linalg.norm(rows, axis=0), least)
        correlation = (rows / sds).T @ (rows / sds)
        noise, signal = size * (size - 1) * (weights @ weights), xp.sum((correlation - xp.eye(size)) ** 2)
        ridge = xp.clip((noise / (signal + least)) ** 2, 1e-12, 1) if size > _UNSHRUNK else 1e-12
        return cls(center, sds[:, None] * xp.linalg.cholesky((1 - ridge) * correlation + ridge * xp.eye(size)))

    def draw(self, source: Any, count: int) -> Float[Any, "count size"]:
        """``source`` is a key under a trace, and otherwise a NumPy generator."""
        return self.draw_scored(source, count)[0]

    def draw_scored(self, source: Any, count: int) -> tuple[Float[Any, "count size"], Float[Any, " count"]]:
        """Draws and their log densities."""
        shapes = (len(self.center), count), (_MIXTURE.num_uniforms, count)
        if tracing():
            keys = variates.split(source)
            white = _MIXTURE.draw(variates.normal(keys[0], shapes[0]), variates.uniform(keys[1], shapes[1]))
        else:
            white = _MIXTURE.draw(source.standard_normal(shapes[0]), source.random(shapes[1]))
        points = (self.center + (self.root @ white).T).astype(float_dtype())
        return points, self.log_density_at(array_module().sum(white**2, axis=0))

    def log_density(self, points: Float[Any, "n size"]) -> Float[Any, " n"]:
        return self.log_density_at(array_module().sum(self.whiten(points) ** 2, axis=0))

    def whiten(self, points: Float[Any, "n size"]) -> Float[Any, "size n"]:
        linalg = jax.scipy.linalg if tracing() else scipy.linalg
        return linalg.solve_triangular(self.root, (points - self.center).T, lower=True)

    def log_density_at(self, squares: Float[Any, "*n"], mixture: StudentTMixture = _MIXTURE) -> Float[Any, "*n"]:
        """At these squared distances from the centre, in sds."""
        xp = array_module()
        log_det = xp.log(xp.abs(xp.diagonal(self.root))).sum()
        return mixture.log_density(squares, len(self.center)) - log_det


def _log_weights(density: Density, proposal: Proposal, points: Any) -> Any:
    return defined(density.log_densities(points) - proposal.log_density(points))


class _Rounds(NamedTuple):
    """The log weights by round, and the best proposal so far with its fraction of effective draws."""

    logs: Float[Any, "round draw"]
    best: Proposal
    efficiency: Any


def one_round(key: Array, density: Density, proposal: Proposal, number: Array) -> tuple[Array, Array]:
    """The draws of the round with this number, and their log weights."""
    points, scores = proposal.draw_scored(variates.fold_in(key, number), ROUND)
    return points, defined(density.log_densities(points) - scores)


@jit(effort=Effort.SHORT)
def _rounds(key: Array, density: Density, proposal: Proposal, first: Array, stop: Array, adapts: Array) -> _Rounds:
    """The rounds of these numbers. One that ``adapts`` refits the proposal for the next, while that may help."""

    def one(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, proposal, found = carry
        points, logs = one_round(key, density, proposal, index + MOST_ROUNDS * adapts)
        own = efficiency(logs)
        best = choose(own > found.efficiency, (proposal, own), found[1:])
        refits = adapts & (own <= _EFFICIENT) & (own * ROUND >= _DRAWS_PER_DIMENSION * density.size)
        proposal = lax.cond(refits, lambda: Proposal.fit(points, jnp.exp(logs - logs.max())), lambda: proposal)
        return jnp.where(refits | ~adapts, index + 1, stop), proposal, _Rounds(found.logs.at[index].set(logs), *best)

    nothing = _Rounds(jnp.zeros((MOST_ROUNDS, ROUND)), proposal, jnp.zeros(()))
    return lax.while_loop(lambda carry: carry[0] < stop, one, (first, proposal, nothing))[2]


def refitted(key: Array, density: Density, proposal: Proposal) -> tuple[Proposal, float]:
    """The best proposal that pilot draws lead to, and the fraction of its draws that are effective."""
    found = _rounds(key, density, proposal, np.int32(0), np.int32(_PILOT_ROUNDS), np.True_)
    return jax.device_get(found.best), float(found.efficiency)


def count_rounds(fraction: float, tolerance: float, margin: float = _MARGIN) -> int:
    """How many rounds reach a standard error of ``tolerance``, if this fraction of the draws is effective."""
    wanted = margin * (1 / fraction - 1) / tolerance**2 if fraction > _LEAST_EFFICIENCY / 2 else 0
    return int(np.clip(wanted // ROUND + 1, 2, MOST_ROUNDS))


def by_importance(key: Array, reduced: Reduced, proposal: Proposal, tolerance: float) -> Estimate:
    """Pilot draws refit the proposal and set the number of fresh draws, so the choice does not bias the estimate."""
    best, fraction = refitted(key, reduced, proposal)
    count = count_rounds(fraction, tolerance)

    def logs_of(rounds: slice) -> np.ndarray:
        first, stop = np.int32(rounds.start), np.int32(rounds.stop)
        return np.asarray(_rounds(key, reduced, best, first, stop, np.False_).logs)[rounds]

    found = from_weights(logs := map_slices(logs_of, count, -(-count // len(worker_devices()))).ravel())
    if found.reasons or not may_have_tail(reduced):
        return found
    if not has_heavy_tail(found, logs, np.asarray(probes_of(reduced, proposal, best)[1])):
        return found
    return found._replace(reasons=("The posterior has a tail that its draws seldom meet. Leave method out.",))


def compile_importance_ahead(key: Array, reduced: Reduced) -> None:
    """Let the programs of :func:`by_importance` compile on an idle core, while the caller finds the mode."""
    blank = Proposal(reduced.center, np.diag(reduced.center))
    _rounds.compile_ahead(key, reduced, blank, np.int32(0), np.int32(0), np.True_)
    if may_have_tail(reduced):
        probes_of.compile_ahead(reduced, blank, blank)


@jit(effort=Effort.ONCE)
def probes_of(reduced: Reduced, at_mode: Proposal, proposal: Proposal) -> tuple[Array, Array]:
    return probed(reduced, *at_mode, proposal.log_density)


def from_weights(logs: np.ndarray) -> Estimate:
    """The mean of importance weights, from their logs, and whether to trust it."""
    fraction, tail = efficiency(logs), tail_index(logs)
    if fraction > _LEAST_EFFICIENCY and tail < _HEAVIEST_TAIL:
        return Estimate(*log_mean(logs), "importance")
    reason = (
        f"The importance weights are too uneven to trust: {fraction:.1%} of the draws are effective, and their tail "
        f"index is {tail:.2f}. Use method='bridge' or 'smc'."
    )
    return Estimate(*log_mean(logs), "importance", (reason,))


def held_to_mode(rng: np.random.Generator, reduced: Reduced, mode: Mode, found: Estimate) -> Estimate:
    """``found``, with a reason if a known mode holds more than that. Draws about it can only find too little."""
    proposal = Proposal.at(mode)
    least, se = log_mean(_log_weights(reduced, proposal, proposal.draw(rng, ROUND)))
    if not least - found.log_evidence > _CLEARLY * (se + found.se):
        return found
    reason = f"It misses a mode that alone has a log evidence of {least:.2f}. Narrow the prior, or reparameterise."
    return found._replace(reasons=(*found.reasons, reason))


def by_bridge(rng: np.random.Generator, reduced: Reduced, draws: Float[np.ndarray, "chain draw size"]) -> Estimate:
    """Meng and Wong's (1996) bridge. Half of the draws fit the proposal, and the other half meet it.

    The error of that half comes from the spread between chains, or between long stretches of them.
    """
    chains, length, size = draws.shape
    cuts = -(-_STRETCHES // chains)
    stretches = draws[:, : length // cuts * cuts].reshape(chains * cuts, length // cuts, size)
    fitting, held_out = np.array_split(stretches, 2)
    proposal, count = Proposal.fit(fitting.reshape(-1, size)), math.prod(held_out.shape[:2])
    ours = _log_weights(reduced, proposal, proposal.draw(rng, count))
    theirs = _log_weights(reduced, proposal, held_out.reshape(count, size))
    value = np.median(theirs)
    for _ in range(_BRIDGE_STEPS):
        up, down = expit(ours - value), expit(value - theirs)
        with np.errstate(all="ignore"):
            change = np.log(up.mean() / down.mean())
            value += change
        if not abs(change) > 1e-9:
            break
    means = down.reshape(held_out.shape[:2]).mean(1)
    with np.errstate(all="ignore"):
        se = np.sqrt(up.var() / up.mean() ** 2 / count + means.var(ddof=1) / means.mean() ** 2 / len(means))
    if up.sum() > _LEAST_OVERLAP and abs(change) < 1e-6:
        return Estimate(value, se, "bridge")
    reason = f"The posterior and its normal approximation share only {up.sum():.3g} draws. Use method='smc'."
    return Estimate(value, se, "bridge", (reason,))
