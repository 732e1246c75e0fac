"""Importance and bridge sampling from a fitted proposal."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import expit

from jbayes._core.precision import float_dtype
from jbayes._solve.newton import Mode
from jbayes.evidence._estimate import Estimate, defined, log_mean
from jbayes.evidence._modes import Density
from jbayes.evidence._reduced import Reduced
from jbayes.mcmc import StudentTMixture

if TYPE_CHECKING:
    from jaxtyping import Float

_MIXTURE = StudentTMixture(weight=0.15)
_PILOT, _MOST_DRAWS = 2048, 2**18
# Importance weights are trusted with this share of effective draws, and a tail index below that.
_LEAST_EFFICIENCY, _HEAVIEST_TAIL = 0.15, 0.4
_LEAST_OVERLAP = 100
# Two estimates conflict if they differ by so many standard errors.
_CLEARLY = 5


@dataclasses.dataclass(frozen=True)
class Proposal:
    """A normal distribution, with a share of Student-t that keeps the weights bounded. ``root`` is lower triangular."""

    center: Float[np.ndarray, " size"]
    root: Float[np.ndarray, "size size"]

    @classmethod
    def of_root(cls, center: np.ndarray, root: np.ndarray) -> Proposal:
        return cls(center, np.linalg.qr(root.T).R.T)

    @classmethod
    def fit(cls, points: Float[np.ndarray, "n size"], weights: np.ndarray | None = None) -> Proposal:
        """With few points for each dimension, the correlations are shrunk."""
        weights = np.full(len(points), 1 / len(points)) if weights is None else weights / weights.sum()
        center = weights @ points
        rows = np.sqrt(weights)[:, None] * (points - center)
        sds = np.maximum(np.linalg.norm(rows, axis=0), np.finfo(rows.dtype).tiny ** 0.25)
        correlation, size = (rows / sds).T @ (rows / sds), len(center)
        noise, signal = size * (size - 1) * (weights @ weights), np.sum((correlation - np.eye(size)) ** 2)
        ridge = np.clip((noise / signal) ** 2 if signal else 1, 1e-12, 1) if size > 30 else 1e-12
        return cls(center, sds[:, None] * np.linalg.cholesky((1 - ridge) * correlation + ridge * np.eye(size)))

    def draw(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count size"]:
        white = _MIXTURE.draw(
            rng.standard_normal((len(self.center), count)), rng.random((_MIXTURE.num_uniforms, count))
        ).T
        return (self.center + white @ self.root.T).astype(float_dtype())

    def log_density(self, points: Float[np.ndarray, "n size"]) -> Float[np.ndarray, " n"]:
        square = np.sum(solve_triangular(self.root, (points - self.center).T, lower=True) ** 2, axis=0)
        return _MIXTURE.log_density(square, len(self.center)) - np.log(np.abs(np.diagonal(self.root))).sum()


def _log_weights(density: Density, proposal: Proposal, points: np.ndarray) -> np.ndarray:
    return defined(density.log_densities(points)) - proposal.log_density(points)


def _efficiency(logs: np.ndarray) -> float:
    """The share of draws that are effective."""
    return float(np.nan_to_num(1 / (1 + len(logs) * log_mean(logs)[1] ** 2)))


def _tail_index(logs: np.ndarray) -> float:
    """Hill's estimate from the largest weights. Their variance is infinite from ½ on."""
    top = np.sort(logs)[-int(2 * math.sqrt(len(logs))) :]
    return float(np.mean(top[1:] - top[0])) if np.isfinite(top[0]) else math.inf


def refitted(rng: np.random.Generator, density: Density, proposal: Proposal) -> tuple[float, Proposal]:
    """The best proposal that pilot draws lead to, and the share of its draws that are effective."""
    best = 0.0, proposal
    for _ in range(4):
        points = proposal.draw(rng, _PILOT)
        efficiency = _efficiency(logs := _log_weights(density, proposal, points))
        best = max(best, (efficiency, proposal), key=lambda pair: pair[0])
        if efficiency > 0.8 or efficiency * _PILOT < 10 * density.size:
            break
        proposal = Proposal.fit(points, np.exp(logs - logs.max()))
    return best


def by_importance(rng: np.random.Generator, reduced: Reduced, proposal: Proposal, tolerance: float) -> Estimate:
    """Pilot draws refit the proposal and set the number of fresh draws, so the choice does not bias the estimate."""
    efficiency, proposal = refitted(rng, reduced, proposal)
    wanted = 1.3 * (1 / efficiency - 1) / tolerance**2 if efficiency > _LEAST_EFFICIENCY / 2 else 0
    rounds = int(np.clip(wanted // _PILOT + 1, 2, _MOST_DRAWS // _PILOT))
    logs = np.concatenate([_log_weights(reduced, proposal, proposal.draw(rng, _PILOT)) for _ in range(rounds)])
    return from_weights(logs)


def from_weights(logs: np.ndarray) -> Estimate:
    """The mean of importance weights, from their logs, and whether to trust it."""
    efficiency, tail = _efficiency(logs), _tail_index(logs)
    if efficiency > _LEAST_EFFICIENCY and tail < _HEAVIEST_TAIL:
        return Estimate(*log_mean(logs), "importance")
    reason = (
        f"The importance weights are too uneven to trust: {efficiency:.1%} of the draws are effective, and their tail "
        f"index is {tail:.2f}. Use method='bridge' or 'smc'."
    )
    return Estimate(*log_mean(logs), "importance", (reason,))


def held_to_mode(rng: np.random.Generator, reduced: Reduced, mode: Mode, found: Estimate) -> Estimate:
    """``found``, with a reason if a known mode holds more than that. Draws about it can only find too little."""
    proposal = Proposal.of_root(mode.position, mode.root)
    least, se = log_mean(_log_weights(reduced, proposal, proposal.draw(rng, _PILOT)))
    if not least - found.log_evidence > _CLEARLY * (se + found.se):
        return found
    reason = f"It misses a mode that alone has a log evidence of {least:.2f}. Narrow the prior, or reparameterise."
    return found._replace(reasons=(*found.reasons, reason))


def by_bridge(rng: np.random.Generator, reduced: Reduced, draws: Float[np.ndarray, "chain draw size"]) -> Estimate:
    """Meng and Wong's (1996) bridge. Half of the draws fit the proposal, and the other half meet it.

    The error of that half comes from the spread between chains, or between long stretches of them.
    """
    chains, length, size = draws.shape
    cuts = -(-64 // chains)
    stretches = draws[:, : length // cuts * cuts].reshape(chains * cuts, length // cuts, size)
    fitting, held_out = np.array_split(stretches, 2)
    proposal, count = Proposal.fit(fitting.reshape(-1, size)), math.prod(held_out.shape[:2])
    ours = _log_weights(reduced, proposal, proposal.draw(rng, count))
    theirs = _log_weights(reduced, proposal, held_out.reshape(count, size))
    value = np.median(theirs)
    for _ in range(1000):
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
