"""Weighted points that integrate a density about its modes: Gauss-Hermite rules, or else importance sampling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from scipy.special import logsumexp

from jbayes._core import variates
from jbayes._core.failures import defined
from jbayes._solve.newton import Mode
from jbayes._solve.quadrature import hermite_rule
from jbayes.evidence._estimate import Estimate
from jbayes.evidence._importance import Proposal, from_weights, probes_of, refitted
from jbayes.evidence._marginal import ORDERS, SETTLED, UNSETTLED
from jbayes.evidence._modes import MODEST, Density, about_mode, log_part, square_distance
from jbayes.evidence._reduced import Reduced
from jbayes.evidence._tails import missed_mass, probed_outward

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# One integral works through about so many bytes, with no fewer and no more points than these.
_WORK, _FEWEST, _MOST = 1 << 30, 1024, 1 << 16
# Draws aim for this standard error, so a rule that has not settled is still better if its error is below it.
_ROUGH = 0.005
# However even their weights, it takes so many draws to place an optimum within about a hundredth of an sd.
_ENOUGH = 8192


class Cubature(NamedTuple):
    """The integral is the sum over the ``points`` of the density times their weights. ``slopes`` are those there."""

    points: Float[np.ndarray, "n size"]
    log_weights: Float[np.ndarray, " n"]
    slopes: tuple[np.ndarray, Any]
    estimate: Estimate

    def with_error(self, se: Any) -> Cubature:
        return self._replace(estimate=self.estimate._replace(se=np.float64(se)))


def cubature(key: Array, density: Density, modes: Sequence[Mode]) -> Cubature:
    count, found = int(np.clip(_WORK // density.work, _FEWEST, _MOST)) // len(modes), None
    orders = [order for order in ORDERS if order**density.size <= count]
    for order in orders if len(orders) > 2 else ():
        rules = [about_mode(modes, index, *hermite_rule(order, density.size)) for index in range(len(modes))]
        last, found = found, _joined(density, rules)
        if last is not None:
            error = abs(found.estimate.log_evidence - last.estimate.log_evidence)
            # The coarsest two can agree by chance.
            if error < SETTLED / 10 and order > ORDERS[1]:
                return found.with_error(error)
            if UNSETTLED * error < _ROUGH and order == orders[-1]:
                return found.with_error(UNSETTLED * error)
    proposals = [Proposal.at(mode) for mode in modes]
    if len(modes) == 1 and count > 2 * _FEWEST:
        proposals[0], efficiency = refitted(key, density, proposals[0])
        count = min(count, max(_ENOUGH, int((1 / max(efficiency, 0.01) - 1) / _ROUGH**2)))
    rng, rules = variates.host_generator(key), []
    for index, proposal in enumerate(proposals):
        points = proposal.draw(rng, count)
        rules.append((points, log_part(modes, index, points) - proposal.log_density(points) - math.log(count)))
    found = _joined(density, rules)
    logs = (defined(found.slopes[0]) + found.log_weights).reshape(len(modes), count)
    return found._replace(estimate=from_weights(logsumexp(logs, axis=0) + math.log(count)))


def mass_missed_by(found: Cubature, density: Density, mode: Mode) -> float:
    """About how much of the density lies in tails that its points do not reach, as a share of all."""
    proposal, estimate = Proposal.at(mode), found.estimate
    if isinstance(density, Reduced) and density.size <= MODEST:
        points, (heights, scores) = jax.device_get(probes_of(density, proposal, proposal))
    else:
        points, heights = probed_outward(density.log_densities, mode)
        scores = proposal.log_density(points)
    if estimate.method == "quadrature":
        reach = np.abs(np.linalg.solve(mode.root, (found.points - mode.position).T)).max()
        scores = np.where((square_distance(mode, points) > reach**2) & (scores < np.inf), -np.inf, np.inf)
    return missed_mass(estimate, len(found.points), np.stack([heights, scores]))


def single_point(density: Density, point: Float[np.ndarray, " 0"]) -> Cubature:
    """The integral over no dimensions."""
    return _joined(density, [(point[None], np.zeros(1))]).with_error(0)


def _joined(density: Density, rules: list[tuple[np.ndarray, np.ndarray]]) -> Cubature:
    """The sum of several rules, each of points and log weights. Its error is not yet known."""
    points, log_weights = map(np.concatenate, zip(*rules, strict=True))
    slopes = density.slopes(points)
    total = logsumexp(defined(slopes[0]) + log_weights)
    return Cubature(points, log_weights, slopes, Estimate(total, np.nan, "quadrature"))


def moments(log_weights: np.ndarray, slopes: tuple[np.ndarray, Any]) -> tuple[Any, np.ndarray, np.ndarray]:
    """The log integral, its gradient in the flattened held variables, and the covariance of that if from draws."""
    logs = defined(slopes[0]) + log_weights
    weights = np.exp(logs - (total := logsumexp(logs)))
    gradients = np.concatenate([leaf.reshape(len(logs), -1) for leaf in jax.tree.leaves(slopes[1])], 1)
    # A point without weight may have no finite gradient either.
    gradients = np.where(weights[:, None] < np.finfo(gradients.dtype).eps, 0, gradients)
    errors = weights[:, None] * (gradients - (mean := weights @ gradients))
    return total, mean, errors.T @ errors
