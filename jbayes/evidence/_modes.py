"""The modes of a reduced density, and the Laplace approximation at each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import log_softmax

from jbayes._backend import Effort, jit
from jbayes._core import variates
from jbayes._core.precision import array_module
from jbayes._solve.multistart import distinct, search_from, select_starts
from jbayes._solve.newton import Mode
from jbayes.evidence._reduced import Reduced
from jbayes.evidence._reference import draw_reference
from jbayes.mcmc import gradient_fault, stepwise
from jbayes.models import dispersed_starts, evaluate

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# Modes are sought with full effort in up to this many dimensions.
MODEST = 40
# Some candidates are the best of 16 draws, so a basin with 1/1000 of the prior holds several. Large models get fewer.
_MOST_CANDIDATES, _FEWEST_CANDIDATES, _CANDIDATE_BYTES = 1024, 256, 1 << 24
# A mode that is this many nats below the best in mass does not count.
_NEGLIGIBLE = 12.0
# Searches that end within so many sds of each other have found one mode. One that stalls that far away is elsewhere.
_SAME_MODE, _FAR = 0.1, 10.0
# A mode that fewer searches reach suggests that there are others that none has reached.
_VISITS = 3
# The peaks among the candidates that are searched from, and their number where a search is costly.
_PEAKS, FEW_PEAKS = 12, 2
# A second search adds so many times the candidates.
_MORE_CANDIDATES = 7


class Density(Protocol):
    """A log density over one vector, which can be evaluated and searched for modes."""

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
    return array_module().asarray(_candidates(key, reduced, count_candidates(reduced) // 2, search))


def count_candidates(reduced: Reduced) -> int:
    return int(np.clip(_CANDIDATE_BYTES // reduced.work, _FEWEST_CANDIDATES, _MOST_CANDIDATES))


@jit(effort=Effort.ONCE, static_argnums=2)
def _candidates(key: Array, reduced: Reduced, pairs: int, search: Any) -> Float[Array, "candidate size"]:
    near_key, far_key = variates.split(key)
    near = dispersed_starts(near_key, evaluate.observe(reduced.target, reduced.held), pairs, search)[0]
    if reduced.solved:
        # The tails of a vague prior hold values at which a solver would take without end.
        return jax.vmap(reduced.locate)(near)[0]
    far = jax.vmap(draw_reference, (0, None))(variates.split(far_key, pairs), reduced)[0]
    return jnp.stack([jax.vmap(reduced.locate)(near)[0], far], 1).reshape(2 * pairs, -1)


class Modes(NamedTuple):
    """The distinct modes that count, best first. They are ``complete`` if nothing suggests that one is missing."""

    modes: list[Mode]
    complete: bool


def find_modes(key: Array, reduced: Reduced) -> Modes:
    """A search that suggests that a mode is missing is made again, with more candidates."""
    points, peaks = candidates(key, reduced), _PEAKS if reduced.size <= MODEST else FEW_PEAKS
    found = modes_among(reduced, points, peaks)
    if found.complete or not found.modes:
        return found
    more = [candidates(variates.fold_in(key, number), reduced) for number in range(_MORE_CANDIDATES)]
    return modes_among(reduced, np.concatenate([points, *more]), 2 * peaks)


def modes_among(density: Density, points: Float[np.ndarray, "n size"], peaks: int) -> Modes:
    """Newton's method from a few points at each of the highest ``peaks``, and from as many that are dispersed."""
    starts = starts_among(points, density.log_densities(points), peaks)
    return modes_at(search_from(density.mode_from, starts)) if len(starts) else Modes([], False)


def starts_among(
    points: Float[np.ndarray, "n size"], heights: Float[np.ndarray, " n"], peaks: int = _PEAKS
) -> Float[np.ndarray, "start size"]:
    """There are none if no point has a finite density."""
    if not (usable := np.isfinite(heights) & np.isfinite(points).all(1)).any():
        return points[:0]
    return select_starts(points[usable], heights[usable], peaks, _VISITS, peaks * (_VISITS + 1))


def modes_at(ends: Mode) -> Modes:
    """What the ends of the searches show."""
    modes, visits = distinct_modes(ends)
    if not modes:
        return Modes([], False)
    # A search that stalls on high ground away from every mode may be on one that has no curvature.
    stalled = ends.position[~ends.found & (ends.log_density > modes[0].log_density - _NEGLIGIBLE)]
    astray = np.any(np.min([square_distance(mode, stalled) for mode in modes], axis=0) > _FAR**2)
    return Modes(modes, min(visits) >= _VISITS and not astray)


def distinct_ends(ends: Mode) -> tuple[np.ndarray, np.ndarray]:
    """Which ends of searches stand for the modes that count, best first, and how many searches reached each."""
    masses = np.where(ends.found, ends.log_mass, -np.inf)
    masses[masses <= masses.max(0) - _NEGLIGIBLE] = -np.inf
    return distinct(masses, ends.position, ends.root, _SAME_MODE)


def distinct_modes(ends: Mode) -> tuple[list[Mode], np.ndarray]:
    indices, visits = distinct_ends(ends)
    return [Mode(*(field[index] for field in ends)) for index in indices[visits > 0]], visits


def square_distance(mode: Mode, points: Float[np.ndarray, "*n size"]) -> Float[np.ndarray, "*n"]:
    return np.sum(np.linalg.solve(mode.root, (points - mode.position).T) ** 2, axis=0)


def log_claim(peak: Any, square: Any) -> Any:
    """A partition of unity splits a density among its modes, in proportion to this heavy-tailed one about each."""
    return peak - 8 * array_module().log1p(square / 16)


def log_part(modes: Sequence[Mode], index: int, points: Float[np.ndarray, "n size"]) -> Float[np.ndarray, " n"]:
    """The log of the part of the density at each point that belongs to this mode."""
    return log_softmax([log_claim(mode.log_density, square_distance(mode, points)) for mode in modes], axis=0)[index]


def about_mode(modes: Sequence[Mode], index: int, nodes: np.ndarray, log_weights: np.ndarray) -> tuple[Any, Any]:
    """The points and log weights that integrate this mode's part of the density, from a rule in its sds."""
    mode = modes[index]
    points = (mode.position + nodes @ mode.root.T).astype(mode.position.dtype)
    return points, log_weights + np.linalg.slogdet(mode.root)[1] + log_part(modes, index, points)
