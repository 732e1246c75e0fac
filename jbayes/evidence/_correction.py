"""From a start, such as the optimum of Laplace's approximation, to that of the evidence itself, by Newton's method.

At each step the latent variables are integrated out anew: independent groups one by one, and the rest together about
each of their modes. That work is on the host and its result may be noisy, so ``find_mode`` cannot take these steps.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

from jbayes._core import variates
from jbayes._core.failures import defined
from jbayes._solve.multistart import distinct, search_from, select_starts
from jbayes._solve.newton import Mode
from jbayes.evidence._ascent import Quadratic, fit_quadratic
from jbayes.evidence._cubature import Cubature, cubature, mass_missed_by, moments, single_point
from jbayes.evidence._estimate import Estimate, Optima
from jbayes.evidence._groups import LARGEST_GROUP, find_groups
from jbayes.evidence._marginal import Marginal
from jbayes.evidence._modes import FEW_PEAKS, candidates, distinct_modes, find_modes, modes_among
from jbayes.evidence._reduced import Reduced
from jbayes.evidence._tails import may_have_tail
from jbayes.models import Target, unconstrained

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# The most Newton steps, and how often one that goes down is halved.
_MAX_STEPS, _HALVINGS = 50, 6
# The optimum is reached when a Newton step would gain less than this, which puts it within a thousandth of an sd.
_LAST_GAIN = 5e-7
# The largest change from one quadrature rule to the next that can stand as the error of a result.
_LARGEST_ERROR = 0.05
# Each point of a marginal density costs a quadrature, so fewer are tried as starts.
_MARGINAL_CANDIDATES = 64
_UNSETTLED = (
    "The steps or the quadrature did not settle, and the evidence may have no maximum. Give the variables proper "
    "priors and set hyperprior=True, or try gradients='draws'."
)


class _End(NamedTuple):
    """``moved`` says whether the start proved to be off."""

    position: Any
    estimate: Estimate
    quadratic: Quadratic
    moved: bool


class _State(NamedTuple):
    """The integral at one position."""

    position: Any
    density: Reduced | Marginal
    modes: list[Mode]
    cubature: Cubature


@jax.jit
def _held(space: Target, position: Array) -> tuple[dict[str, Array], Float[Array, "held size"]]:
    """The held values, and their Jacobian."""
    flat = jax.jacfwd(lambda at: ravel_pytree(unconstrained.to_values(space, at))[0])
    return unconstrained.to_values(space, position), flat(position)


@dataclasses.dataclass(frozen=True)
class Corrector:
    """``grouped`` is the density by groups, if there are any. One key at every position keeps the integral smooth."""

    key: Array
    reduced: Reduced
    space: Target
    grouped: Marginal | None

    @classmethod
    def of(cls, key: Array, reduced: Reduced, space: Target, position: np.ndarray) -> Corrector:
        plain, latent = cls(key, reduced, space, None), tuple(n for n in reduced.graph.latent if n not in reduced.held)
        if reduced.size <= LARGEST_GROUP or any(reduced.graph.variables[name].discrete for name in latent):
            return plain
        # An exact integral over a common mean would tie its groups together, so none is used.
        whole = dataclasses.replace(plain._placed(reduced, position), integrals=(), continuous=latent)
        whole = dataclasses.replace(whole, center=np.zeros(whole.size, position.dtype))
        if whole.angles.any():
            return plain
        points = candidates(key, whole, search=False)[::2]
        groups = find_groups(variates.host_generator(key), whole, points)
        if groups is None or len(groups.shared) >= reduced.size - 1:
            return plain
        return cls(key, reduced, space, Marginal.of(whole, groups, np.median(points, axis=0)))

    def screened(self, center: np.ndarray, points: np.ndarray, count: int) -> np.ndarray:
        """Up to ``count`` starts: the peaks among some of the points, by a rough evidence."""
        if (found := self._modes(center)) is None:
            return center[None]
        density, modes = found

        def height(position: np.ndarray) -> Any:
            placed = self._placed(density, position)
            return placed.mode_from(modes[0].position).log_mass if modes else placed.at(center[:0]).log_density

        points = points[: max(count, _MARGINAL_CANDIDATES // (1 + density.size))]
        return select_starts(points, np.array([*map(height, points)]), count)

    def maximize(self, starts: np.ndarray, units: np.ndarray, laplace: Optima | None = None) -> Optima | None:
        """None unless the first start leads to an optimum. One of Laplace's that stands keeps its exact curvature."""
        if (first := self._from(starts[0], units)) is None:
            return None
        others = (self._from(other, units) for other in starts[1:])
        ends = [first, *(other for other in others if other and not other.estimate.reasons)]
        parts = ((end.estimate.log_evidence, end.position, end.quadratic.root, end.estimate.se) for end in ends)
        heights, positions, roots, errors = map(np.array, zip(*parts, strict=True))
        kept = distinct(heights, positions, roots, 1.0, 0.01 + 4 * errors.max())[0]
        best = ends[kept[0]]
        curvature, gradients = best.quadratic.curvature, best.estimate.method
        if laplace is not None and best is first and not best.moved:
            curvature, gradients = laplace.curvature if gradients == "importance" else curvature, "laplace"
        return Optima(positions[kept], heights[kept], curvature, best.estimate, gradients)

    def _from(self, start: np.ndarray, units: np.ndarray) -> _End | None:
        """The optimum near ``start``, or None if the integrals or the steps do not settle and draws may do better."""
        state, searched, last = self._searched(start), True, None
        for _ in range(_MAX_STEPS):
            if state is None:
                break
            estimate, (_, gradient, noise) = state.cubature.estimate, self._moments(state, state.position)
            found = fit_quadratic(functools.partial(self._slope, state), state.position, units)
            if found.height == -np.inf:
                break
            last = _End(state.position, estimate, found, state.position is not start)
            # The optimum cannot be placed more closely than the error of the draws' gradient, or of the rule.
            drawn, white = estimate.method == "importance", gradient @ found.root
            slack = 2 * np.trace(found.root.T @ noise @ found.root) if drawn else min(estimate.se, _LARGEST_ERROR) ** 2
            if white @ white / 2 > _LAST_GAIN + slack:
                state, searched = self._stepped(state, found.root @ white, units), False
            elif not searched:
                state, searched = self._searched(state.position), True
            elif not estimate.reasons and estimate.se < _LARGEST_ERROR and (not last.moved or found.gain < np.inf):
                return last._replace(estimate=estimate._replace(se=estimate.se + self._mass_missed(state)))
            else:
                break
        # Where the evidence rises into posteriors that the finest rule cannot resolve, chains would only take longer.
        finest = self.grouped is not None and self.grouped.starts.shape[-1] == 1
        if last and last.moved and finest and last.estimate.method == "quadrature":
            return last._replace(estimate=last.estimate._replace(reasons=(_UNSETTLED,)))
        return None

    def _mass_missed(self, state: _State) -> float:
        """What tails may add to the integral. Among several modes, a line would meet the others."""
        density, modes = state.density, state.modes
        if not may_have_tail(self.reduced):
            return 0.0
        missed = mass_missed_by(state.cubature, density, modes[0]) if len(modes) == 1 else 0.0
        if isinstance(density, Marginal):
            missed += density.mass_missed(modes[0].position if modes else state.position[:0])
        return missed

    def _slope(self, state: _State, position: np.ndarray) -> tuple[Any, np.ndarray]:
        return self._moments(state, position)[:2]

    def _placed(self, density: Any, position: np.ndarray) -> Any:
        if isinstance(density, Marginal):
            return dataclasses.replace(density, whole=self._placed(density.whole, position))
        return dataclasses.replace(density, held=jax.device_get(_held(self.space, position)[0]))

    def _moments(self, state: _State, position: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
        """The log evidence, its gradient and that gradient's covariance, from the state's points."""
        own = state.cubature
        slopes = own.slopes if position is state.position else self._placed(state.density, position).slopes(own.points)
        jacobian = np.asarray(_held(self.space, position)[1])
        total, gradient, noise = moments(own.log_weights, slopes)
        return total, gradient @ jacobian, jacobian.T @ noise @ jacobian

    def _stepped(self, state: _State, step: np.ndarray, units: np.ndarray) -> _State | None:
        """The first of ever shorter steps that does not go down. None of them much more than doubles a coordinate."""
        before, step = state.cubature.estimate, step / max(1, np.max(np.abs(step) / (units + np.abs(state.position))))
        for halving in range(_HALVINGS):
            position = (state.position + step / 2**halving).astype(state.position.dtype)
            new = self._followed(position, self._placed(state.density, position), state.modes)
            if new and new.cubature.estimate.log_evidence > before.log_evidence - min(2 * before.se, 1) - _LAST_GAIN:
                return new
        return None

    def _searched(self, position: np.ndarray) -> _State | None:
        found = self._modes(position)
        return None if found is None else self._followed(position, *found)

    def _modes(self, position: np.ndarray) -> tuple[Any, list[Mode]] | None:
        """The density there and all the modes that a search finds, unless it suggests that there are more."""
        density = self._placed(self.grouped or self.reduced, position)
        if isinstance(density, Marginal):
            points = candidates(self.key, density.whole)
            shared = points[:_MARGINAL_CANDIDATES, density.groups.shared]
            best = shared[defined(density.log_densities(shared)).argmax() if density.size else 0]
            density = density.searched(best, points).settled(best)[0]
            modes, complete = modes_among(density, shared, FEW_PEAKS) if density.size else ([], True)
            density = density.searched(modes[0].position, points) if modes else density
        else:
            modes, complete = find_modes(self.key, density)
        return (density, modes) if complete else None

    def _followed(self, position: np.ndarray, density: Any, modes: list[Mode]) -> _State | None:
        """The integral about the modes that these have moved to."""
        center, error = np.zeros(0, position.dtype), 0.0
        if density.size:
            if not (modes := distinct_modes(search_from(density.mode_from, [m.position for m in modes]))[0]):
                return None
            center = modes[0].position
        if isinstance(density, Marginal):
            density, error = density.settled(center)
        found = cubature(self.key, density, modes) if modes else single_point(density, center)
        error += found.estimate.se
        return _State(position, density, modes, found.with_error(error)) if error < 1 else None
