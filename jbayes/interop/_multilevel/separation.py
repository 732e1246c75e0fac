"""Whether the likelihood rises for ever along some coefficients, by a linear programme (Konis, 2007)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jbayes.interop._design.blocks import Term
from jbayes.interop._multilevel.problem import Problem

if TYPE_CHECKING:
    from jaxtyping import Float

# If so many constraints of full rank leave no such direction, neither do all.
_TRIED_FIRST = 2000
# With columns and coefficients of size 1, a smaller gain is the solver's rounding.
_NEGLIGIBLE = 1e-5


def separation_notes(problem: Problem) -> list[str]:
    """A note that names as few terms as will separate the response, if any do."""
    own = problem.specification
    if not own.likelihood.entry.discrete:
        return []
    x = own.fixed.x[problem.index]
    x = x - own.intercept * x.mean(0)
    x = x / np.maximum(np.abs(x).max(0), np.finfo(float).tiny)

    def separate(terms: list[Term]) -> bool:
        return _has_direction(_constraints(problem, x[:, [k for term in terms for k in term.columns]]))

    if not separate(needed := own.fixed.structure.terms):
        return []
    for term in reversed(needed):
        needed = others if separate(others := [kept for kept in needed if kept is not term]) else needed
    return [
        f"There is perfect separation: some values of {own.response.name!r} are predicted without error by "
        f"{', '.join(term.name for term in needed) or 'the intercept'}. The likelihood has no maximum, so the prior "
        "sets how large those effects are."
    ]


def _constraints(problem: Problem, x: np.ndarray) -> Float[np.ndarray, "constraint coefficient"]:
    """A, such that no row's likelihood falls along b if A b ≥ 0."""
    own = problem.specification
    family, y, count = own.likelihood.family, own.response.y[problem.index], len(own.response.levels)
    if family == "ordinal":
        cuts = np.eye(count - 1)
        below, above = (
            np.hstack([-x[y < count - 1], cuts[y[y < count - 1]]]),
            np.hstack([x[y > 0], -cuts[y[y > 0] - 1]]),
        )
        return np.vstack([below, above])
    x = np.pad(x, [(0, 0), (0, int(own.intercept))], constant_values=1)
    if family == "categorical":
        signs = np.eye(count)[:, 1:]
        rivals = [(signs[y[y != k]] - signs[k])[:, :, None] * x[y != k, None] for k in range(count)]
        return np.concatenate(rivals).reshape((count - 1) * len(y), -1)
    trials = 1 if own.response.trials is None else own.response.trials[problem.index]
    return np.vstack([x[y > 0], -x[y < trials] if family == "binomial" else -x])


def _has_direction(constraints: np.ndarray) -> bool:
    """Whether A b ≥ 0 for some b with A b ≠ 0."""
    from scipy.optimize import linprog

    if not constraints.size:
        return False
    if len(constraints) >= 2 * _TRIED_FIRST:
        some = constraints[np.random.default_rng(0).choice(len(constraints), _TRIED_FIRST, replace=False)]
        if np.linalg.matrix_rank(some) == some.shape[1] and not _has_direction(some):
            return False
    own = np.unique(constraints, axis=0)
    return -linprog(-own.sum(0), -own, np.zeros(len(own)), bounds=(-1, 1)).fun > _NEGLIGIBLE
