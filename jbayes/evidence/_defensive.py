"""A proposal for a field's hyperparameters that reaches into their tails.

A vague prior leaves a scale a long, low tail toward zero, and a Cauchy prior leaves a polynomial one. Chains seldom
visit either, so a fit to their draws would miss it. The density is therefore probed far out along each coordinate, and
at the farthest draws. Wherever the fit is too thin, the proposal gets a further part (Hesterberg, 1995).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes._core import variates
from jbayes._core.precision import array_module, tracing
from jbayes.evidence._estimate import Estimate
from jbayes.evidence._importance import Proposal

if TYPE_CHECKING:
    from jaxtyping import Float

# The probes on a coordinate lie so many sds to each side. Each part's sd along its line is this share of its distance,
# so that neighbouring parts overlap.
_DISTANCES, _STRETCH = 1.5 * 2.0 ** np.arange(13), 0.4
# So many of the farthest draws are probed, and so many ordinary ones, which show what weight is usual.
_FARTHEST, _ORDINARY = 24, 16
# The fit is too thin where a weight is this many times the usual. So many such places get a part.
_THIN, _PARTS = 2.0, 24
# A part's share of the draws is this times the root of its mass, which a probe beside a tail's ridge underrates.
# All of them together take at most that share.
_SHARE, _MOST_SHARE = 0.2, 0.3
ROUNDING = "Rounding spoils the field's factorisation in a part of the posterior."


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
        offsets, stretches = self.offsets[..., None], _stretches(self.offsets)[:, None]
        xp, white = array_module(), self.fit.whiten(points)[:, None] - offsets
        white -= offsets * _STRETCH**2 * xp.sum(offsets * white, axis=0) / (stretches * (1 + stretches))
        logs = self.fit.log_density_of_white(white)
        return (top := logs.max(0)) + xp.log(self.shares / stretches[:, 0] @ xp.exp(logs - top))


def _stretches(offsets: Float[Any, "size n"]) -> Float[Any, " n"]:
    return (1 + _STRETCH**2 * (offsets**2).sum(0)) ** 0.5


@np.errstate(all="ignore")
def defended(
    draws: Float[np.ndarray, "draw size"], log_densities: Callable[[np.ndarray], np.ndarray]
) -> tuple[Defended, float]:
    """The proposal, and about how much of the posterior lies where rounding makes ``log_densities`` NaN.

    They may be an approximation, such as Laplace's, and may be off by a constant.
    """
    fit, size = Proposal.fit(draws), draws.shape[1]
    steps = np.kron([[-1], [1]], np.diag(1 / np.linalg.norm(np.linalg.inv(fit.root), axis=0)))
    lines = np.median(draws, axis=0) + steps[:, None] * _DISTANCES[:, None]
    farthest = draws[np.argsort(np.linalg.norm(fit.whiten(draws), axis=0))[-_FARTHEST:]]
    ordinary = draws[np.linspace(0, len(draws) - 1, _ORDINARY).astype(int)]
    points = np.concatenate([lines.reshape(-1, size), farthest, ordinary])
    heights, offsets = log_densities(points), fit.whiten(points)
    logs = heights - fit.log_density(points)
    usual = np.median(np.nan_to_num(logs[-_ORDINARY:], nan=-np.inf))
    masses = np.exp(heights - usual - fit.log_density(fit.center[None])) * _stretches(offsets)
    shares = _SHARE * np.sqrt(np.where(logs > usual + np.log(_THIN), np.minimum(masses, 1), 0))
    kept = np.argsort(shares)[-_PARTS:]
    shares = shares[kept] / max(1, shares[kept].sum() / _MOST_SHARE)
    proposal = Defended(fit, np.c_[np.zeros(size), offsets[:, kept]], np.r_[1 - shares.sum(), shares])
    return proposal, _cut_off(masses[: lines[..., 0].size].reshape(lines.shape[:2]))


def _cut_off(masses: Float[np.ndarray, "line probe"]) -> float:
    """The mass of the probes at which a line turns NaN, if its density went on falling exponentially."""
    before, last = masses[:, :-2], masses[:, 1:-1]
    return float(np.nansum(np.isnan(masses[:, 2:]) * last * np.fmin(last / before, 1) ** 2))


def unless_cut_off(found: Estimate, mass: float) -> Estimate:
    """``found``, with a reason if the ``mass`` that rounding hides is more than its error."""
    return found._replace(reasons=(ROUNDING,)) if mass > found.se and not found.reasons else found
