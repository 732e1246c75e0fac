"""One precision for each weight, or for each group of them: automatic relevance determination.

Given each column's ratio t = β/α, the model is the ordinary one on the columns times √t, with α = β.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._linalg import Dense
from jbayes._linalg.ridge import Terms, terms_by_qr
from jbayes._linalg.sweep import leverages, reweigh
from jbayes._solve.optimize import LBFGS, minimize
from jbayes.basis import Sum
from jbayes.errors import DataError
from jbayes.regression import _evidence
from jbayes.regression._evidence import Optimum
from jbayes.regression._problem import Problem
from jbayes.regression._spectrum import Design, Response

if TYPE_CHECKING:
    from jaxtyping import Array, Float

Groups = tuple[int, ...]
_MAX_STEPS = 10_000
# A group whose columns add less than this to the variance of y, in units of the noise, has α = ∞.
_PRUNED = 1e-5


def as_groups(ard: Any, problem: Problem) -> Groups | None:
    """The group of each column, numbered from 0, or None for one shared precision."""
    columns = problem.design.shape[-1]
    if ard is None or isinstance(ard, bool | np.bool):
        return tuple(range(columns)) if ard else None
    if isinstance(ard, str):
        if ard != "terms" or problem.basis is None:
            raise DataError(f"ard may be True, a label for each column, or 'terms' with a sum of bases, not {ard!r}.")
        sizes = [term.size(problem.num_inputs) for term in _terms(problem.basis)]
        ard = np.repeat(np.arange(len(sizes)), sizes)
    if np.shape(ard) != (columns,):
        raise DataError(f"ard has shape {np.shape(ard)}, but there are {columns} columns. Give a label for each.")
    numbers: dict[Any, int] = {}
    return tuple(numbers.setdefault(label, len(numbers)) for label in np.asarray(ard).tolist())


def _terms(basis: Any) -> list[Any]:
    return [*_terms(basis.left), *_terms(basis.right)] if isinstance(basis, Sum) else [basis]


def group_means(groups: Groups, values: Float[Array, " m"]) -> Float[Array, " g"]:
    index = np.array(groups, int)
    return jnp.zeros(len(set(groups))).at[index].add(values) / np.bincount(index)


def find_peak(function: Callable[[Any], Array], start: Array, optimizer: Any, dof: Array) -> tuple[Array, Array]:
    """The nearest peak of a log evidence, and whether it was reached."""
    eps = jnp.finfo(start.dtype).eps
    point, slope, _ = minimize(lambda u: -function(u), start, optimizer or LBFGS, eps**0.45, _MAX_STEPS)
    return point, slope <= eps**0.25 * jnp.sqrt(dof + 100)


def relevance(
    design: Design, response: Response, beta: Array | None, groups: Groups, optimizer: Any
) -> tuple[Design, Response, Optimum, Float[Array, " m"]]:
    """The spectrum of the rescaled columns, the optimum there, and each column's ratio."""
    rows = design.root
    squares = jnp.sum(rows**2, axis=0)
    live = squares > 0
    shared = jnp.exp(_evidence.maximize(design, response, None, beta, None).log_ratio)
    # Every column starts in, or two that only help together would never enter.
    gains = jnp.clip(jnp.where(response.residual > 0, shared * squares, 0), jnp.maximum(design.dof, 1), 1e8)
    if optimizer is None and len(set(groups)) == len(groups):
        norms = jnp.sqrt(jnp.where(live, squares, 1))
        ratios, converged = _one_at_a_time(rows / norms, response, design.dof, gains, beta)
        ratios /= norms**2
    else:
        index, size = np.array(groups, int), group_means(groups, squares)
        first = jnp.where(size > 0, group_means(groups, gains) / size, 1)

        def log_evidence(logs: Array) -> Array:
            log_det, misfit = terms_by_qr(rows, response.projection, (first * jnp.exp(logs))[index])
            terms = Terms(log_det, misfit + response.residual)
            return _evidence.log_evidence(design, terms, design.dof / terms.misfit if beta is None else beta)

        logs, converged = find_peak(log_evidence, jnp.zeros_like(size), optimizer, design.dof)
        ratios = jnp.where(first * jnp.exp(logs) * size > _PRUNED, first * jnp.exp(logs), 0)[index]
    ratios = jnp.where(live & (response.total > 0), ratios, 0)

    left, singular, right = jnp.linalg.svd(jnp.nan_to_num(rows * jnp.sqrt(ratios)), full_matrices=False)
    real = singular > 64 * jnp.finfo(rows.dtype).eps * jnp.max(singular, initial=0)
    eigenvalues, projection = jnp.where(real, singular**2, 0), response.projection @ left
    design = dataclasses.replace(
        design, scale=design.scale / jnp.sqrt(ratios), rotation=right.T, eigenvalues=eigenvalues
    )
    residual = response.residual + jnp.sum(jnp.where(real, 0, projection**2))
    rescaled = Response(response.offset, jnp.where(real, projection, 0), residual)
    misfit = _evidence.spectral_terms(design, rescaled, jnp.ones(())).misfit
    exact = (beta is None) & (response.residual == 0) & (misfit <= jnp.finfo(rows.dtype).eps ** 0.5 * response.total)
    return design, rescaled, Optimum(jnp.zeros(()), converged & ~exact, exact, exact), ratios


def _one_at_a_time(
    rows: Float[Array, "k m"], response: Response, dof: Array, ratios: Array, beta: Array | None
) -> tuple[Array, Array]:
    """Give the column that gains most its best ratio, until none gains (Tipping and Faul, 2003). Columns have norm 1.

    With θ = βq²/s and g = 1/(1 + ts), a column adds (θ(1 - g) + log g)/2 to the log evidence. That peaks at g = 1/θ if
    θ > 1, and otherwise at t = 0, so pruning is exact.
    """
    eps, size = jnp.finfo(rows.dtype).eps, len(ratios)
    if size == 0:
        return ratios, jnp.ones((), bool)
    inverse = Dense.of(rows.T @ rows + jnp.diag(1 / ratios)).solve(jnp.eye(size))
    mean = inverse @ (response.projection @ rows)
    misfit = jnp.sum((response.projection - rows @ mean) ** 2) + jnp.sum(mean**2 / ratios)
    tableau = jnp.block([[-inverse, mean[:, None]], [mean[None], misfit[None, None]]])

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, tableau, ratios, _ = carry
        s, q = leverages(tableau, ratios)
        misfit = response.residual + jnp.maximum(tableau[-1, -1], 256 * eps * response.total)
        useful = (s > eps**0.7) & (misfit > 0)
        theta = jnp.where(useful, (dof / misfit if beta is None else beta) * q * q / s, 0)
        best = jnp.maximum(theta, 1)
        change = best / (1 + ratios * jnp.maximum(s, 0)) - 1
        gains = jnp.where(theta > 1, change, theta * change) - jnp.log1p(change)
        gains = jnp.where((theta <= 1) & (ratios > 0), jnp.maximum(gains, 1e-3), gains)
        column = jnp.argmax(gains)
        new = jnp.where(theta > 1, (theta - 1) / s, 0)[column]
        ratios, tableau = ratios.at[column].set(new), reweigh(tableau, column, ratios[column], new)
        return count + 1, tableau, ratios, gains[column]

    tolerance, limit = eps**0.6, 2000 + 200 * size
    carry = 0, tableau, ratios, jnp.full((), jnp.inf, rows.dtype)
    *_, ratios, gain = lax.while_loop(lambda carry: (carry[0] < limit) & (carry[3] > tolerance), step, carry)
    return ratios, gain <= eps**0.35
