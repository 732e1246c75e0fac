"""The modes of a reduced density, and the Laplace approximation at each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial import KDTree
from scipy.special import log_softmax
from scipy.stats import rankdata

from jbayes._backend import jit
from jbayes._core import variates
from jbayes._solve.newton import Mode
from jbayes.evidence._estimate import defined
from jbayes.evidence._reduced import Reduced
from jbayes.evidence._reference import draw_reference
from jbayes.mcmc import gradient_fault, stepwise
from jbayes.models import dispersed_starts, evaluate

if TYPE_CHECKING:
    from jaxtyping import Array, Float, Int

# Modes are sought with full effort in up to this many dimensions.
MODEST = 40
# Some candidates are the best of 16 draws, so a basin with 1/1000 of the prior holds several. Large models get fewer.
_MOST_CANDIDATES, _FEWEST_CANDIDATES = 1024, 256
# A mode that is this many nats below the best in mass does not count.
NEGLIGIBLE = 12.0
# Searches that end within so many sds of each other have found one mode.
SAME_MODE = 0.1
# A mode that fewer searches reach suggests that there are others that none has reached.
_VISITS = 3
# A candidate is the top of a hill if it is higher than so many of its nearest neighbours.
_NEIGHBOURS = 8
# The hills that are climbed, and those where climbing is costly. A second search adds so many times the candidates.
_HILLS, FEW_HILLS, _MORE_CANDIDATES = 12, 2, 7


class Density(Protocol):
    """A log density over one vector, which can be evaluated and climbed."""

    @property
    def size(self) -> int: ...

    @property
    def work(self) -> int: ...

    def slopes(self, vectors: Float[np.ndarray, "n size"]) -> tuple[np.ndarray, dict[str, np.ndarray]]: ...

    def log_densities(self, vectors: Float[np.ndarray, "n size"]) -> np.ndarray: ...

    def mode_from(self, start: Float[np.ndarray, " size"]) -> Mode: ...


def smoothness_fault(reduced: Reduced) -> str | None:
    """Why the curvature says nothing of this density, if it does not."""
    if reduced.discrete:
        return f"{', '.join(reduced.discrete)} is discrete"
    if reduced.angles.any():
        return "it has an angle"
    given = reduced.given({})
    if fault := gradient_fault(given):
        return fault
    return f"it is piecewise constant in {', '.join(rough)}" if (rough := stepwise(given)) else None


def candidates(key: Array, reduced: Reduced, search: bool = True) -> Float[np.ndarray, "candidate size"]:
    """Dispersed starts, which are wider in a ``search`` for modes, and draws from the prior, by turns."""
    count = int(np.clip((1 << 24) // reduced.work, _FEWEST_CANDIDATES, _MOST_CANDIDATES))
    return np.asarray(_candidates(key, reduced, count // 2, search))


@jit(static_argnums=2)
def _candidates(key: Array, reduced: Reduced, pairs: int, search: Any) -> Float[Array, "candidate size"]:
    near_key, far_key = variates.split(key)
    near = dispersed_starts(near_key, evaluate.observe(reduced.target, reduced.held), pairs, search)[0]
    if reduced.solved:
        # The tails of a vague prior hold values at which a solver would take without end.
        return jax.vmap(reduced.locate)(near)[0]
    far = jax.vmap(draw_reference, (0, None))(variates.split(far_key, pairs), reduced)[0]
    return jnp.stack([jax.vmap(reduced.locate)(near)[0], far], 1).reshape(2 * pairs, -1)


def hilltops(points: Float[np.ndarray, "n size"], heights: np.ndarray) -> Int[np.ndarray, "hill neighbour"]:
    """The points that are higher than their neighbours, best first, each followed by those neighbours.

    This is the topographical method of Törn and Viitanen (1992). Distances are in ranks, so no unit affects them.
    """
    ranks, order = rankdata(points, axis=0), np.argsort(-heights)
    # Only the higher quarter is examined, since the hills that matter have their tops there.
    higher, places = order[: -(-len(order) // 4)], 1 + np.arange(min(1 + _NEIGHBOURS, len(order)))
    nearest = KDTree(ranks).query(ranks[higher], places)[1]
    return nearest[heights[nearest[:, 0]] >= heights[nearest].max(1)]


class Modes(NamedTuple):
    """The distinct modes that count, best first. They are ``complete`` if nothing suggests that one is missing."""

    modes: list[Mode]
    complete: bool


def find_modes(key: Array, reduced: Reduced) -> Modes:
    """A search that suggests that a mode is missing is made again, with more candidates."""
    points, hills = candidates(key, reduced), _HILLS if reduced.size <= MODEST else FEW_HILLS
    found = modes_among(reduced, points, hills)
    if found.complete or not found.modes:
        return found
    more = [candidates(variates.fold_in(key, number), reduced) for number in range(_MORE_CANDIDATES)]
    return modes_among(reduced, np.concatenate([points, *more]), 2 * hills)


def modes_among(density: Density, points: Float[np.ndarray, "n size"], hills: int) -> Modes:
    """Newton's method from a few points on each of the highest ``hills``, and from as many that are dispersed."""
    heights = defined(density.log_densities(points))
    usable = np.isfinite(heights) & np.isfinite(points).all(1)
    if not usable.any():
        return Modes([], False)
    points, heights = points[usable], heights[usable]
    picked = [*hilltops(points, heights)[:hills, :_VISITS].ravel(), *range(len(points))]
    ends = [density.mode_from(points[index]) for index in list(dict.fromkeys(picked))[: hills * (_VISITS + 1)]]
    modes, visits = distinct(ends)
    if not modes:
        return Modes([], False)
    # A search that stalls on high ground away from every mode may be on one that has no curvature.
    stalled = (end.position for end in ends if not end.found and end.log_density > modes[0].log_density - NEGLIGIBLE)
    astray = any(min(square_distance(mode, position) for mode in modes) > 10**2 for position in stalled)
    return Modes(modes, min(visits) >= _VISITS and not astray)


def distinct(ends: Sequence[Mode]) -> tuple[list[Mode], list[int]]:
    """The modes that count among the ends of searches, best first, and how many searches reached each."""
    modes: list[Mode] = []
    visits: list[int] = []
    for end in sorted((end for end in ends if end.found), key=lambda end: -end.log_mass):
        same = [square_distance(mode, end.position) < SAME_MODE**2 for mode in modes]
        if any(same):
            visits[int(np.argmax(same))] += 1
        elif not modes or end.log_mass > modes[0].log_mass - NEGLIGIBLE:
            modes.append(end)
            visits.append(1)
    return modes, visits


def square_distance(mode: Mode, points: Float[np.ndarray, "*n size"]) -> Float[np.ndarray, "*n"]:
    return np.sum(np.linalg.solve(mode.root, (points - mode.position).T) ** 2, axis=0)


def share_of(peak: Any, square: Any, xp: Any = np) -> Any:
    """A density is shared among its modes in proportion to this heavy-tailed one about each, so each part has one."""
    return peak - 8 * xp.log1p(square / 16)


def log_shares(modes: Sequence[Mode], points: Float[np.ndarray, "n size"]) -> Float[np.ndarray, "mode n"]:
    return log_softmax([share_of(mode.log_density, square_distance(mode, points)) for mode in modes], axis=0)
