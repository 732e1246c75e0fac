"""Proposals that reach into a posterior's tails.

A vague prior leaves a scale a long, low tail toward zero, and a Cauchy prior or an outlier leaves a wide one. Chains
seldom visit either, so a fit to their draws misses it, and so does a bridge. The density is therefore probed far out,
and wherever the fit is too thin, the proposal gets a further part (Hesterberg, 1995).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jbayes._core import variates
from jbayes._core.failures import defined
from jbayes._core.precision import array_module, tracing
from jbayes.evidence._estimate import Estimate, efficiency
from jbayes.evidence._importance import ROUND, Proposal, count_rounds, from_weights, probes_of, refitted
from jbayes.evidence._reduced import Reduced
from jbayes.evidence._tails import missed_mass
from jbayes.planner import ROUNDING

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The probes on a coordinate lie so many sds to each side. Each part's sd along its line is this share of its distance,
# so that neighbouring parts overlap.
_DISTANCES, _STRETCH = 1.5 * 2.0 ** np.arange(13), 0.4
# So many of the farthest draws are probed, and so many ordinary ones, which show what weight is usual.
_FARTHEST, _ORDINARY = 24, 16
# The fit is too thin where a weight is this many times the usual.
_THIN = 2.0
# So many such places get a part in a field's proposal, which each step of a chain reads, and so many in any other.
_PARTS, _MANY_PARTS = 24, 256
# A part's share of the draws is this times the root of its mass, which a probe beside a tail's ridge underrates.
# All of them together take at most that share.
_SHARE, _MOST_SHARE = 0.2, 0.3


class Defended(NamedTuple):
    """A mixture of copies of ``fit``, each moved by one of the whitened ``offsets`` and stretched along it.

    The first offset is 0. It computes in NumPy unless it is traced.
    """

    fit: Proposal
    offsets: Float[Any, "size part"]
    shares: Float[Any, " part"]

    @classmethod
    def of(cls, fit: Proposal) -> Defended:
        """The fit alone, in the shapes that any other has."""
        return cls(fit, np.zeros((len(fit.center), 1 + _PARTS)), np.eye(1 + _PARTS)[0])

    @classmethod
    @np.errstate(all="ignore")
    def reaching(cls, fit: Proposal, points: np.ndarray, heights: np.ndarray, parts: int) -> Defended:
        """With so many parts, at the points where the normalised log density, ``heights``, is well above the fit's."""
        thin = heights > fit.log_density(points) + np.log(_THIN)
        shares = _SHARE * np.sqrt(np.where(thin, np.minimum(_masses(fit, points, heights), 1), 0))
        kept = np.argsort(shares)[-parts:]
        shares = shares[kept] / max(1, shares[kept].sum() / _MOST_SHARE)
        return cls(fit, np.pad(fit.whiten(points[kept]), [(0, 0), (1, 0)]), np.r_[1 - shares.sum(), shares])

    def draw(self, source: Any, count: int) -> Float[Any, "count size"]:
        """``source`` is a key under a trace, and otherwise a NumPy generator."""
        xp, size = array_module(), len(self.offsets)
        first, second = variates.split(source) if tracing() else (source, source)
        uniforms = variates.uniform(first, (count,)) if tracing() else first.random(count)
        offsets = self.offsets[:, xp.sum(xp.cumsum(self.shares)[:-1, None] < uniforms, axis=0)]
        white = Proposal(xp.zeros(size), xp.eye(size)).draw(second, count).T
        white += offsets * (1 + _STRETCH**2 * xp.sum(offsets * white, axis=0) / (1 + _stretches(offsets)))
        return self.fit.center + (self.fit.root @ white).T

    def log_density(self, points: Float[Any, "n size"]) -> Float[Any, " n"]:
        xp, white, stretches = array_module(), self.fit.whiten(points), _stretches(self.offsets)[:, None]
        along, lengths = self.offsets.T @ white, xp.sum(self.offsets**2, axis=0)[:, None]
        squares = xp.sum(white**2, axis=0) - 2 * along + lengths - (_STRETCH * (along - lengths) / stretches) ** 2
        logs = self.fit.log_density_at(squares)
        return (top := logs.max(0)) + xp.log(self.shares / stretches[:, 0] @ xp.exp(logs - top))


def _stretches(offsets: Float[Any, "size n"]) -> Float[Any, " n"]:
    return (1 + _STRETCH**2 * (offsets**2).sum(0)) ** 0.5


def _masses(fit: Proposal, points: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """About how much of the posterior a part at each point would cover."""
    return np.exp(heights - fit.log_density_at(np.zeros(()))) * _stretches(fit.whiten(points))


def with_tails(key: Array, reduced: Reduced, at_mode: Proposal, found: Estimate, tolerance: float) -> Estimate:
    """An estimate from chains, or one from draws that reach any tail which the probes show, if that is higher.

    Either can only miss mass. The error is the larger of the two, and allows for mass in two tails at once.
    Draws whose weights are too uneven only widen it.
    """
    points, probes = jax.device_get(probes_of(reduced, at_mode, at_mode))
    if not missed_mass(found, ROUND, probes):
        return found
    heights = np.where(probes[1] < np.inf, defined(probes[0]) - found.log_evidence, -np.inf)
    fit = jax.tree.map(np.float64, refitted(key, reduced, at_mode)[0])
    proposal, rng = Defended.reaching(fit, points[::2], heights[::2], _MANY_PARTS), variates.host_generator(key)

    def one_round() -> np.ndarray:
        draws = proposal.draw(rng, ROUND)
        return defined(reduced.log_densities(draws.astype(points.dtype)) - proposal.log_density(draws))

    own = from_weights(np.concatenate([one_round() for _ in range(count_rounds(efficiency(one_round()), tolerance))]))
    gain = np.fmax(own.log_evidence - found.log_evidence, 0)
    if own.reasons:
        return found._replace(se=max(found.se, gain))
    return (own if gain else found)._replace(se=np.hypot(max(own.se, found.se), gain**2 / 2))


@np.errstate(all="ignore")
def defended(
    draws: Float[np.ndarray, "draw size"], log_densities: Callable[[np.ndarray], np.ndarray]
) -> tuple[Defended, float]:
    """A proposal for a few hyperparameters, and about how much mass lies where ``log_densities`` are NaN.

    Those are probed along each coordinate and at the farthest draws. They may be approximate, and off by a constant.
    """
    fit, size = Proposal.fit(draws), draws.shape[1]
    steps = np.kron([[-1], [1]], np.diag(1 / np.linalg.norm(np.linalg.inv(fit.root), axis=0)))
    lines = np.median(draws, axis=0) + steps[:, None] * _DISTANCES[:, None]
    farthest = draws[np.argsort(np.linalg.norm(fit.whiten(draws), axis=0))[-_FARTHEST:]]
    ordinary = draws[np.linspace(0, len(draws) - 1, _ORDINARY).astype(int)]
    points = np.concatenate([lines.reshape(-1, size), farthest, ordinary])
    heights = log_densities(points)
    heights = heights - np.median(defined(heights[-_ORDINARY:] - fit.log_density(ordinary)))
    masses = _masses(fit, points, heights)[: lines[..., 0].size].reshape(lines.shape[:2])
    return Defended.reaching(fit, points, heights, _PARTS), _cut_off(masses)


def _cut_off(masses: Float[np.ndarray, "line probe"]) -> float:
    """The mass of the probes at which a line turns NaN, if its density went on falling exponentially."""
    # The centre stands before the first probe, since a line may turn NaN at once.
    masses = np.pad(masses, [(0, 0), (2, 0)], constant_values=1)
    before, last = masses[:, :-2], masses[:, 1:-1]
    return float(np.nansum(np.isnan(masses[:, 2:]) * last * np.fmin(last / before, 1) ** 2))


def unless_cut_off(found: Estimate, mass: float) -> Estimate:
    """``found``, with a reason if the ``mass`` that rounding hides is more than its error."""
    return found._replace(reasons=(ROUNDING,)) if mass > found.se and not found.reasons else found
