"""Looking for a heavy tail that importance sampling has missed, and that would leave its estimate and error too low.

A heavy-tailed prior or an outlier leaves a tail in one direction, which draws in all directions seldom meet. So the
density is probed along lines through the mode: in each coordinate, and along each ridge that a search finds far out.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.ndimage
import scipy.special
from jax import lax

from jbayes._core.failures import defined
from jbayes._solve.newton import Mode
from jbayes.evidence._estimate import Estimate
from jbayes.evidence._quadrature import DIED_AWAY, NODES
from jbayes.evidence._reduced import Reduced
from jbayes.mcmc import choose
from jbayes.planner import is_log_concave

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The points on a line are even in t, and lie sinh t sds from the mode. They reach some 80,000 sds.
PROBES = np.linspace(-12.0, 12.0, 64)
# Each coordinate has one line, and two searches for a ridge.
LINES = 3
# A tail takes over from the normal core at about so many sds. A search takes so many steps at each of these distances.
_ONSET, _STEPS, _RADII = 4.0, 5, (6.0, 12.0, 24.0)
# Two lines that meet at a larger cosine than this are one.
_SAME_LINE = 0.99
# Below this tail index, weights have a fifth moment, so that their standard error is itself well estimated.
_LIGHT_TAIL = 0.2
# One of n weights that is √n times their mean makes up much of their variance, so that it must be rare. Points count as
# seldom met from this share of that weight. Their mass may be this share of the error, which leaves 94% coverage.
_SELDOM, _MOST_MISSED = 0.25, 0.3


def tail_index(logs: np.ndarray) -> float:
    """Hill's (1975) estimate from the largest weights. Their variance is infinite from ½ on."""
    top = np.sort(logs)[-int(2 * math.sqrt(len(logs))) :]
    return float(np.mean(top[1:] - top[0])) if np.isfinite(top[0]) else math.inf


def may_have_tail(reduced: Reduced) -> bool:
    """A log-concave density falls exponentially, and a solver could take without end so far out."""
    return not is_log_concave(reduced.graph) and not reduced.solved


def probed(
    reduced: Reduced, center: Float[Array, " size"], root: Float[Array, "size size"], score: Callable[[Array], Array]
) -> tuple[Float[Array, "line*probe size"], Float[Array, "2 line*probe"]]:
    """The probes, and the log densities there of the posterior and of the proposal, which ``score`` gives.

    ``center`` and ``root`` are those of the normal at the mode. A line that repeats another has scores of ∞. The
    posterior's is NaN where it may be lost to rounding.
    """
    size, axes = reduced.size, jnp.linalg.inv(root).T
    axes /= jnp.linalg.norm(axes, axis=1, keepdims=True)
    slope = jax.value_and_grad(lambda white: reduced.log_density(center + root @ white, {}))
    starts = jnp.concatenate([jnp.eye(size), -jnp.eye(size)])
    ridges = lax.map(lambda start: _ridge(slope, start), starts, batch_size=min(len(starts), reduced.batch_size))
    lines = jnp.concatenate([axes, ridges])
    repeats = jnp.tril(jnp.abs(lines @ lines.T) > _SAME_LINE, -1).any(1) & (jnp.arange(len(lines)) >= size)
    points: Any = center + ((lines @ root.T)[:, None] * np.sinh(PROBES).astype(root.dtype)[:, None]).reshape(-1, size)
    scores = jnp.where(repeats.repeat(len(PROBES)), jnp.inf, score(points))
    heights = reduced.log_densities(points)
    return points, jnp.stack([jnp.where(jnp.isnan(heights) & reduced.may_round, heights, defined(heights)), scores])


@np.errstate(all="ignore")
def probed_outward(
    log_densities: Callable[[np.ndarray], np.ndarray], mode: Mode
) -> tuple[Float[np.ndarray, "line*probe size"], Float[np.ndarray, " line*probe"]]:
    """The probes of each coordinate and their log densities, for a costly density. A line ends where that dies away."""
    steps, middle = np.diag(1 / np.linalg.norm(np.linalg.inv(mode.root), axis=0)), len(PROBES) // 2
    points = (mode.position + steps[:, None] * np.sinh(PROBES)[:, None]).astype(mode.position.dtype)
    heights = np.full(points.shape[:2], -np.inf)
    for side in (range(middle, len(PROBES)), range(middle - 1, -1, -1)):
        lines = np.arange(len(steps))
        for place in side:
            if len(lines):
                heights[lines, place] = defined(log_densities(points[lines, place]))
                lines = lines[heights[lines, place] > mode.log_density - DIED_AWAY]
    return points.reshape(-1, len(steps)), heights.ravel()


def _ridge(slope: Callable[[Array], tuple[Array, Array]], start: Float[Array, " size"]) -> Float[Array, " size"]:
    """The direction in which the whitened density is highest far out, by gradient ascent on spheres about the mode.

    A full step takes each normal direction to 0 and leaves a flat one as it is. One that goes down is halved. The first
    sphere is so large that any direction is past the onset at one of the starts.
    """
    radii = jnp.array([_ONSET * math.sqrt(len(start)), *_RADII])

    def step(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        ((direction, height, gradient), length), radius, first = carry, radii[index // _STEPS], index % _STEPS == 0
        moved = jnp.where(first, direction, radius * direction + length * gradient)
        moved /= jnp.linalg.norm(moved)
        new = moved, *slope(radius * moved)
        better = first | (new[1] > height)
        return choose(better, new, carry[0]), jnp.where(first, 1, jnp.where(better, length, length / 2))

    return lax.fori_loop(0, _STEPS * len(radii), step, ((start, jnp.zeros(()), start), jnp.ones(())))[0][0]


@np.errstate(all="ignore")
def missed_mass(estimate: Estimate, count: int, probes: Float[np.ndarray, "2 line*probe"]) -> float:
    """The share of the posterior along the lines that so many draws seldom meet, or 0 if the error allows for it."""
    heights, scores = np.reshape(probes, (2, -1, len(PROBES)))
    shares = scipy.special.softmax(defined(heights) + np.log(np.cosh(PROBES)), axis=1)
    seldom = heights - scores > estimate.log_evidence + np.log(_SELDOM * count**0.5)
    # What lies next to a place that no draw can weigh stands for what may lie there.
    missed = shares[seldom | scipy.ndimage.binary_dilation(np.isnan(heights), np.ones((1, 3)))].sum()
    return missed if missed > _MOST_MISSED * estimate.se else 0.0


def has_heavy_tail(estimate: Estimate, logs: np.ndarray, probes: Float[np.ndarray, "2 line*probe"]) -> bool:
    """From an estimate's log weights, and the log densities of the posterior and of the proposal at the ``probes``.

    The tail index counts in few dimensions only, since in more of them mere skewness makes it large.
    """
    few = probes.shape[1] // (LINES * len(PROBES)) in NODES
    return bool(missed_mass(estimate, len(logs), probes) or (few and tail_index(logs) >= _LIGHT_TAIL))
