"""Weighted points that integrate a density about its modes: Gauss-Hermite rules, or else importance sampling."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from scipy.special import logsumexp

from jbayes._core import variates
from jbayes._solve.newton import Mode
from jbayes._solve.quadrature import hermite_rule
from jbayes.evidence._estimate import Estimate, defined
from jbayes.evidence._importance import Proposal, from_weights, refitted
from jbayes.evidence._marginal import ORDERS, SETTLED, UNSETTLED
from jbayes.evidence._modes import Density, log_partition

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


def cubature(key: Array, density: Density, modes: Sequence[Mode]) -> Cubature:
    count, found = int(np.clip(_WORK // density.work, _FEWEST, _MOST)) // len(modes), None
    orders = [order for order in ORDERS if order**density.size <= count]
    for order in orders if len(orders) > 2 else ():
        nodes, log_weights = hermite_rule(order, density.size)
        points = [mode.position + nodes @ mode.root.T for mode in modes]
        last, found = found, _at(density, modes, points, [log_weights + np.linalg.slogdet(m.root)[1] for m in modes])
        if last is not None:
            error = abs(found.estimate.log_evidence - last.estimate.log_evidence)
            # The coarsest two can agree by chance.
            if error < SETTLED / 10 and order > ORDERS[1]:
                return found._replace(estimate=found.estimate._replace(se=error))
            if UNSETTLED * error < _ROUGH and order == orders[-1]:
                return found._replace(estimate=found.estimate._replace(se=UNSETTLED * error))
    proposals = [Proposal.at(mode) for mode in modes]
    if len(modes) == 1 and count > 2 * _FEWEST:
        proposals[0], efficiency = refitted(key, density, proposals[0])
        count = min(count, max(_ENOUGH, int((1 / max(efficiency, 0.01) - 1) / _ROUGH**2)))
    rng = variates.host_generator(key)
    points = [proposal.draw(rng, count) for proposal in proposals]
    log_weights = [-q.log_density(x) - math.log(count) for q, x in zip(proposals, points, strict=True)]
    found = _at(density, modes, points, log_weights)
    logs = (defined(found.slopes[0]) + found.log_weights).reshape(len(modes), count)
    return found._replace(estimate=from_weights(logsumexp(logs, axis=0) + math.log(count)))


def single_point(density: Density, point: Float[np.ndarray, " 0"]) -> Cubature:
    """The integral over no dimensions."""
    slopes = density.slopes(point[None])
    return Cubature(point[None], np.zeros(1), slopes, Estimate(slopes[0][0], np.float64(0), "quadrature"))


def _at(density: Density, modes: Sequence[Mode], parts: list[np.ndarray], logs: list[np.ndarray]) -> Cubature:
    """The points about each mode integrate its part of the density."""
    log_weights = np.concatenate([logs[k] + log_partition(modes, part)[k] for k, part in enumerate(parts)])
    points = np.concatenate(parts).astype(modes[0].position.dtype)
    slopes = density.slopes(points)
    return Cubature(
        points, log_weights, slopes, Estimate(logsumexp(defined(slopes[0]) + log_weights), np.nan, "quadrature")
    )


def moments(log_weights: np.ndarray, slopes: tuple[np.ndarray, Any]) -> tuple[Any, np.ndarray, np.ndarray]:
    """The log integral, its gradient in the flattened held variables, and the covariance of that if from draws."""
    logs = defined(slopes[0]) + log_weights
    weights = np.exp(logs - (total := logsumexp(logs)))
    gradients = np.concatenate([leaf.reshape(len(logs), -1) for leaf in jax.tree.leaves(slopes[1])], 1)
    # A point without weight may have no finite gradient either.
    gradients = np.where(weights[:, None] < np.finfo(gradients.dtype).eps, 0, gradients)
    errors = weights[:, None] * (gradients - (mean := weights @ gradients))
    return total, mean, errors.T @ errors
