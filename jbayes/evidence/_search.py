"""The ladder of methods by which ``jb.evidence.optimize`` finds its optimum."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from scipy.stats import iqr

from jbayes._core import variates
from jbayes._solve.optimize import LBFGS
from jbayes.errors import ModelError
from jbayes.evidence._ascent import Objective, Optima, apart, climb_all, screened
from jbayes.evidence._compute import MOST_LAPLACE
from jbayes.evidence._correction import Corrector
from jbayes.evidence._estimate import defined
from jbayes.evidence._from_draws import climb_by_draws
from jbayes.evidence._modes import MODEST, candidates, smoothness_fault
from jbayes.evidence._reduced import Reduced
from jbayes.models import Target
from jbayes.planner import KINKED

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_NOWHERE_FINITE = (
    "The evidence is not finite at any start. Give each variable that the data leave undetermined a proper prior, or "
    "try gradients='draws'."
)
_UNREACHED = "The optimiser did not converge. The evidence may grow without bound."


class Found(NamedTuple):
    """Optima, best first. Draws give no ``heights``, and the rest describes the best."""

    positions: Any
    heights: Any
    curvature: Any
    se: Any
    method: str
    gradients: str
    reasons: tuple[str, ...] = ()


def search(
    key: Array,
    reduced: Reduced,
    space: Target,
    points: Float[np.ndarray, "candidate size"],
    count: int,
    optimizer: Any,
    asked: str | None,
) -> Found:
    """The optima from ``count`` starts among the dispersed ``points``."""
    keys, start = list(variates.split(key, 3)), np.median(points, axis=0)
    # A first step of 1 would leap over all of a prior that is much narrower than that.
    units = np.where((spread := iqr(points, axis=0)) > 0, np.minimum(spread, 1), 1).astype(points.dtype)

    def climbed() -> Optima | None:
        inner = candidates(keys[0], reduced) if reduced.size else np.zeros((1, 0), points.dtype)
        best = defined(reduced.log_densities(inner)).argmax() if reduced.size else 0
        objective = Objective(reduced, space, inner[best], reduced.solved)
        return climb_all(objective, screened(objective, points, count), units, optimizer)

    def by_draws(start: np.ndarray) -> Found:
        position, curvature, reasons = climb_by_draws(keys[2], reduced, space, start, optimizer)
        return Found(position[None], None, curvature, np.nan, "draws", "draws", reasons)

    if not reduced.size and not reduced.discrete:
        return _unchecked(climbed(), "exact")
    fault, large = smoothness_fault(reduced), reduced.size > MOST_LAPLACE
    if asked == "laplace":
        if fault := fault or (f"{reduced.size:,} dimensions are left" if large else None):
            raise ModelError(f"The Laplace approximation cannot be used: {fault}. Use gradients='draws'.")
        return _unchecked(climbed(), "laplace")
    if asked == "draws" or fault or _is_kinked(reduced):
        return by_draws(start)

    corrector = Corrector.of(keys[1], reduced, space, start)
    # Many groups are integrated sooner than a dense curvature is factorised, and so is a density with a solver in it.
    costly = reduced.solved or (corrector.grouped and reduced.size > MODEST)
    direct = corrector.grouped if large else costly and optimizer is LBFGS
    if direct and (found := _corrected(corrector, corrector.screened(start, points, count), units, None)):
        return found
    optima = None if large else climbed()
    starts = start[None] if optima is None else optima.positions
    if not large and (found := _corrected(corrector, starts, units, optima)):
        return found
    # Chains would not settle where the evidence has no bound, or where flat priors may leave no finite one.
    improper = any(reduced.graph.variables[name].improper for name in reduced.continuous)
    hopeless = not optima.reached if optima else not large and improper and reduced.target.program.states_priors
    return _unchecked(optima, "laplace") if hopeless else by_draws(starts[0])


def _is_kinked(reduced: Reduced) -> bool:
    terms = [term for term in reduced.graph.touching(reduced.continuous) if term.kind in KINKED]
    return any(not term.nodes or term.nodes["residual"].depends & {*reduced.continuous} for term in terms)


def _unchecked(optima: Optima | None, method: str) -> Found:
    if optima is None:
        raise ModelError(_NOWHERE_FINITE)
    se, reasons = np.float64(0 if method == "exact" else np.nan), () if optima.reached else (_UNREACHED,)
    return Found(optima.positions, optima.heights, optima.curvatures[0], se, method, method, reasons)


def _corrected(corrector: Corrector, starts: np.ndarray, units: np.ndarray, laplace: Optima | None) -> Found | None:
    """None unless the first start leads to an optimum. One of Laplace's that stands keeps its noiseless curvature."""
    if (first := corrector.climb(starts[0], units)) is None:
        return None
    others = (corrector.climb(other, units) for other in starts[1:])
    found = [first, *(other for other in others if other and not other.estimate.reasons)]
    positions, estimates, curvatures, _ = zip(*found, strict=True)
    heights = np.array([estimate.log_evidence for estimate in estimates])
    margin = 0.01 + 4 * max(estimate.se for estimate in estimates)
    kept = apart(np.argsort(-heights), positions, heights, curvatures, margin)
    best, method = found[kept[0]], estimates[kept[0]].method
    result = Found(
        np.array(positions)[kept],
        heights[kept],
        best.curvature,
        best.estimate.se,
        method,
        method,
        best.estimate.reasons,
    )
    if laplace is None or best is not first or best.moved:
        return result
    return result._replace(
        gradients="laplace", curvature=laplace.curvatures[0] if method == "importance" else best.curvature
    )
