"""The public point estimators: checking, batching and reporting around the solvers for one problem."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from jbayes._backend import Shape, common_batch, map_problems
from jbayes._core.inputs import as_count, as_float, first_few, require
from jbayes._core.memory import require_memory
from jbayes._core.precision import array_module, entry_point, tracing
from jbayes.errors import ConvergenceWarning, DataError
from jbayes.regression._point._gaussian_noise import solve_gaussian_noise
from jbayes.regression._point._laplace_noise import solve_lad, solve_laplace_noise
from jbayes.regression._point._least_squares import solve_least_squares
from jbayes.regression._point._results import LadEstimate, LeastSquaresEstimate, MapEstimate
from jbayes.regression._point._scaling import Options, Solution
from jbayes.regression._point._shortcut import attempt_lasso
from jbayes.regression._problem import Problem, as_problem, input_names, warn_of

if TYPE_CHECKING:
    from jaxtyping import ArrayLike
    from numpy.typing import DTypeLike

    from jbayes.basis import Basis

_STARVED = (
    "No degrees of freedom are left{where}, so the noise is not identified and the standard errors are infinite. Give "
    "more rows than coefficients; a weight counts as that many rows."
)
_EXACT = "The fit is exact{where}, so the noise is not identified: it and the standard errors are 0 up to rounding."
_STALLED = (
    "The solver did not reach the optimum{where}; see .converged and .optimality. The columns are nearly dependent: "
    "drop some, use an orthogonal basis, or use a larger penalty."
)


@entry_point
def least_squares(
    x: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    basis: Basis | None = None,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> LeastSquaresEstimate:
    """Minimise ½ Σ wᵢ(yᵢ - intercept - φ(xᵢ)ᵀb)², and give the ML noise and the standard errors.

    ``x`` is (N,) or (..., N, D), and ``y`` and ``weights`` are (..., N). A weight repeats its row. A column that is a
    combination of the intercept and earlier columns is left out: it gets the coefficient 0 and is named in a warning.

    A column that is left out has an infinite standard error, and so have all columns if no degree of freedom is left.
    The coefficients are refined with residuals in twice the working precision. The standard errors are not, and lose
    about log₁₀ of the condition number in digits.

    NaN or infinite data, no positive weight, or values beyond about 1e±150, whose squares overflow or underflow, are an
    error. In a batch, such a problem gets NaN and a warning. Under a trace nothing is raised, so read ``converged``.

    >>> jb.regression.least_squares([0, 1, 2, 3, 4, 5], [1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
                 coef        se
    intercept  1.0571   0.12049
    x          1.9771  0.039795
    noise_std 0.13593, dof 4, converged True
    """
    problem = as_problem(x, y, weights, basis)
    width = problem.design.shape[-1]
    solution, fields = _solve(solve_least_squares, problem, bool(intercept), side=width, kept=width**2)
    fields |= {name: fields[name][..., :width] for name in ("dependent", "coef_se")}
    fields["covariance"] = fields["covariance"][..., :width, :width]
    fit = LeastSquaresEstimate(**_fields(solution, problem), **fields)
    _report_dependent(fit)
    starved = (fit.dof <= 0) & solution.valid
    warn_of(starved, _STARVED)
    warn_of(fit.exact & ~starved, _EXACT)
    return fit


@entry_point
def lad(
    x: ArrayLike,
    y: ArrayLike,
    *,
    intercept: bool = True,
    basis: Basis | None = None,
    weights: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> LadEstimate:
    """Least absolute deviations: minimise Σ wᵢ|yᵢ - intercept - φ(xᵢ)ᵀb|.

    The answer is a vertex, which passes through as many rows as it has coefficients; where several are equally good, it
    is one of them. Arguments and dependent columns are treated as in :func:`least_squares`.

    >>> fit = jb.regression.lad([0, 1, 2, 3, 4], [1, 3, 5, 1000, 9])
    >>> fit.coef.round(12), float(fit.intercept.round(12))
    (array([2.]), 1.0)
    """
    problem = as_problem(x, y, weights, basis)
    count, width = problem.design.shape[-2:]
    solution, dependent = _solve(solve_lad, problem, bool(intercept), side=width, kept=width)
    total = count if problem.weights is None else problem.weights.sum(-1)
    with np.errstate(invalid="ignore"):
        scale = solution.objective / total
    fit = LadEstimate(**_fields(solution, problem), dependent=dependent[..., :width], noise_scale=scale)
    _report_dependent(fit)
    return fit


@entry_point
def map_estimate(
    x: ArrayLike,
    y: ArrayLike,
    penalty: ArrayLike | None = None,
    *,
    noise: Literal["gaussian", "laplace"] = "gaussian",
    prior: Literal["gaussian", "laplace"] = "gaussian",
    intercept: bool = True,
    standardize: bool = True,
    basis: Basis | None = None,
    weights: ArrayLike | None = None,
    num_penalties: int | None = None,
    dtype: DTypeLike | None = None,
) -> MapEstimate:
    """The posterior mode: minimise Σ wᵢ ρ(residualᵢ) + λ Σ π(bⱼ). The defaults give ridge regression.

    ``noise`` sets ρ and ``prior`` sets π: each is t²/2 for ``"gaussian"`` and |t| for ``"laplace"``. With noise density
    ∝ exp(-β ρ) and prior density ∝ exp(-α π), the ``penalty`` is λ = α/β. So α and β are each a Gaussian's precision,
    or one over a Laplace scale. The intercept is not penalised. With ``standardize``, the prior is on the coefficients
    of the columns divided by their sds; the result is in the caller's units either way.

    An array of penalties gives the path along its last axis, and its leading axes broadcast with the batch. With no
    ``penalty``, the path has ``num_penalties`` (by default 50) values that are chosen from the data.

    The chosen penalties fall evenly in their logarithm. For a Laplace prior they run from a penalty that zeroes every
    coefficient to a thousandth of it, and for a Gaussian one from 1,000 to 1/10,000 times a penalty that about halves
    the fit. λ has y's units for the lasso, their inverse for Laplace noise with a Gaussian prior, and otherwise none.

    Under a Laplace prior, zeros are exact. A constant column beside an intercept gets 0. Of several minimisers one is
    returned, which may depend on the order and units of the data; for ridge with no penalty it is the shortest.
    Derivatives hold the zero coefficients and zero residuals fixed, so they are exact wherever a small change keeps
    those sets. The automatic grid counts as a constant.

    With Laplace noise and M columns, a solve takes several times M simplex steps. Each costs O(NM), or O(NM + M³) with
    a Gaussian prior.

    >>> x, y = [[1, 1], [1, -1], [-1, 1], [-1, -1]], [4, 2, -2, -4]
    >>> jb.regression.map_estimate(x, y, [2.0, 6.0, 20.0], prior="laplace").coef.round(12)
    array([[2.5, 0.5],
           [1.5, 0. ],
           [0. , 0. ]])
    """
    for name, value in (("noise", noise), ("prior", prior)):
        if not isinstance(value, str) or value not in ("gaussian", "laplace"):
            raise DataError(f"{name} must be 'gaussian' or 'laplace', not {value!r:.60}.")
    problem = as_problem(x, y, weights, basis)
    penalties, length, path = _as_penalties(penalty, num_penalties)
    count, width = problem.design.shape[-2:]
    options = Options(prior, bool(intercept), bool(standardize), length)
    side, kept = width if noise == prior == "laplace" else min(count, width), length * (width + 5)
    _require_room(problem, side, kept, problem.batch)
    attempt = attempt_lasso(problem, penalties, options) if (noise, prior) == ("gaussian", "laplace") else None
    solver = solve_gaussian_noise if noise == "gaussian" else solve_laplace_noise
    given = penalties, np.shape(penalties)[:-1]
    solution, grid = attempt or _solve(solver, problem, options, side, kept, penalty=given)
    if not path:
        solution = Solution._make([solution.coef[..., 0, :], *(part[..., 0] for part in solution[1:5]), solution.valid])
    return MapEstimate(**_fields(solution, problem), penalty=grid if path else grid[..., 0], path=path)


def _as_penalties(penalty: Any, num_penalties: int | None) -> tuple[Any, int, bool]:
    """The penalties with a path axis, or None; that axis's length; and whether the result keeps it."""
    if penalty is None:
        return None, as_count("num_penalties", 50 if num_penalties is None else num_penalties, 1), True
    if num_penalties is not None:
        raise DataError("num_penalties is the size of the automatic grid. Give either it or penalty, not both.")
    values = as_float("penalty", penalty)
    require("penalty", values, (values >= 0) & (values < np.inf), "a penalty must be finite and not negative.")
    if values.shape[-1:] == (0,):
        raise DataError("penalty is empty. Give at least one value, or None for an automatic grid.")
    return (values, values.shape[-1], True) if values.ndim else (values.reshape(1), 1, False)


def _require_room(problem: Problem, side: int, kept: int, batch: Shape) -> int:
    """The working bytes of a solver that factorises matrices of that ``side`` and gives ``kept`` numbers."""
    (count, width), itemsize = problem.design.shape[-2:], problem.design.dtype.itemsize
    work = itemsize * (2 * count * (width + 1) + 8 * side**2 + kept * (1 + count // (width + 1)))
    require_memory(work, "One problem's working arrays", "Use fewer columns, rows or penalties.")
    require_memory(itemsize * kept * math.prod(batch), "The result", "Pass the batch in parts.")
    return work


def _solve(solver: Any, problem: Problem, options: Any, side: int, kept: int, **more: Any) -> Any:
    arguments, design = {**problem.arguments, **more}, problem.design
    count, width = design.shape[-2:]
    work = _require_room(problem, side, kept, common_batch(**{name: own for name, (_, own) in arguments.items()}))
    if width == 0:
        # A column of zeros changes nothing, and spares every solver the empty case.
        arguments["x"] = (array_module().zeros((count, 1), design.dtype), ())
        arguments["y"] = (array_module().broadcast_to(problem.y, (*problem.batch, count)), problem.batch)
    result = map_problems(solver, options, item_bytes=work, **arguments)
    return result if tracing() else jax.tree.map(np.asarray, result)


def _fields(solution: Solution, problem: Problem) -> dict[str, Any]:
    """The fields of a ``PointEstimate``, after reporting the problems that failed."""
    valid = solution.valid
    problem.report_failures(~valid, "NaN or infinite data, no positive weight, or values too extreme to square")
    path_axes = tuple(range(valid.ndim, solution.converged.ndim))
    warn_of(valid & ~solution.converged.all(path_axes), _STALLED, ConvergenceWarning)
    fields = solution._replace(coef=solution.coef[..., : problem.design.shape[-1]])._asdict()
    del fields["valid"]
    inputs = input_names(problem.labels, problem.num_inputs)
    return dict(fields, basis=problem.basis, inputs=inputs, _labelled=bool(problem.labels))


def _report_dependent(fit: LadEstimate | LeastSquaresEstimate) -> None:
    if tracing() or not np.any(fit.dependent):
        return
    dependent, names = np.asarray(fit.dependent), fit.names
    columns = np.flatnonzero(dependent.reshape(-1, len(names)).any(0))
    listed = first_few(columns.tolist(), lambda column: f"{column} ({names[column]})", limit=10)
    warn_of(
        dependent.any(-1),
        f"The design is rank-deficient{{where}}: column(s) {listed} are zero, constant or combinations of earlier "
        "columns. They are left out, with coefficient 0. Drop them, or use a prior (regression.fit or "
        "regression.map_estimate).",
    )
