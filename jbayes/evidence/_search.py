"""The methods, in the order tried, by which ``jb.evidence.optimize`` finds its optimum."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes._core import variates
from jbayes._core.failures import defined
from jbayes._solve.optimize import LBFGS
from jbayes.errors import ModelError
from jbayes.evidence._ascent import Objective, maximize, screened
from jbayes.evidence._compute import MOST_LAPLACE
from jbayes.evidence._correction import Corrector
from jbayes.evidence._estimate import Optima
from jbayes.evidence._from_draws import maximize_by_draws
from jbayes.evidence._modes import MODEST, candidates, smoothness_fault
from jbayes.evidence._reduced import Reduced
from jbayes.models import Target

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_NOWHERE_FINITE = (
    "The evidence is not finite at any start. Give each variable that the data leave undetermined a proper prior, or "
    "try gradients='draws'."
)


def search(
    key: Array,
    reduced: Reduced,
    space: Target,
    points: Float[np.ndarray, "candidate size"],
    count: int,
    optimizer: Any,
    asked: str | None,
) -> Optima:
    """The optima from ``count`` starts among the dispersed ``points``."""
    keys, start = list(variates.split(key, 3)), np.median(points, axis=0)
    # A first step of 1 would leap over all of a prior that is much narrower than that.
    spread = np.subtract(*np.quantile(points, [0.75, 0.25], axis=0))
    units = np.where(spread > 0, np.minimum(spread, 1), 1).astype(points.dtype)

    def by_optax() -> Optima | None:
        inner = candidates(keys[0], reduced) if reduced.size else np.zeros((1, 0), points.dtype)
        best = defined(reduced.log_densities(inner)).argmax() if reduced.size else 0
        objective = Objective(reduced, space, inner[best], reduced.solved)
        return maximize(objective, screened(objective, points, count), units, optimizer)

    if not reduced.size and not reduced.discrete:
        return _required(by_optax())
    fault, large = smoothness_fault(reduced), reduced.size > MOST_LAPLACE
    if asked == "laplace":
        if fault := fault or (f"{reduced.size:,} dimensions are left" if large else None):
            raise ModelError(f"The Laplace approximation cannot be used: {fault}. Use gradients='draws'.")
        return _required(by_optax())
    if asked == "draws" or fault or _is_kinked(reduced):
        return maximize_by_draws(keys[2], reduced, space, start, optimizer)

    corrector = Corrector.of(keys[1], reduced, space, start)
    # Many groups are integrated sooner than a dense curvature is factorised, and so is a density with a solver in it.
    costly = reduced.solved or (corrector.grouped and reduced.size > MODEST)
    direct = corrector.grouped if large else costly and optimizer is LBFGS
    if direct and (found := corrector.maximize(corrector.screened(start, points, count), units)):
        return found
    optima = None if large else by_optax()
    starts = start[None] if optima is None else optima.positions
    if not large and (found := corrector.maximize(starts, units, optima)):
        return found
    # Chains would not settle where the evidence has no bound, or where flat priors may leave no finite one.
    hopeless = optima.estimate.reasons if optima else not large and reduced.may_be_infinite
    return _required(optima) if hopeless else maximize_by_draws(keys[2], reduced, space, starts[0], optimizer)


def _is_kinked(reduced: Reduced) -> bool:
    terms = [term for term in reduced.graph.touching(reduced.continuous) if term.has_kink]
    return any(not term.nodes or term.nodes["residual"].depends & {*reduced.continuous} for term in terms)


def _required(optima: Optima | None) -> Optima:
    if optima is None:
        raise ModelError(_NOWHERE_FINITE)
    return optima
