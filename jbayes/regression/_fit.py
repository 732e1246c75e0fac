"""Regression at the α and β that maximise the evidence."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import Shape, common_batch, map_problems
from jbayes._core.inputs import as_count, as_float, as_positive, describe_indices, require, warn
from jbayes._core.memory import require_memory
from jbayes._core.precision import array_module, entry_point, to_numpy, tracing
from jbayes._core.records import record
from jbayes._core.slopes import with_slope
from jbayes._linalg.ridge import Terms, solve_preconditioned
from jbayes._linalg.rows import center_rows
from jbayes._solve.optimize import as_optimizer, without_derivative
from jbayes.basis import Basis
from jbayes.errors import ConvergenceWarning, DataError, FitWarning
from jbayes.regression import _bands, _evidence
from jbayes.regression._chain import Relevant, Tuned
from jbayes.regression._evidence import Optimum
from jbayes.regression._posterior import Conditional, LinearResult, PlugIn, conditional, to_caller_units
from jbayes.regression._problem import Problem, as_problem, new_design
from jbayes.regression._quadrature import Optimized, Traced
from jbayes.regression._reduce import reduce
from jbayes.regression._relevance import Groups, as_groups, relevance
from jbayes.regression._spectrum import Design, Response, scaled_rows, target_rows
from jbayes.regression._tuning import as_tuned, tune_basis
from jbayes.results import CHECKED_ROWS, Fingerprint, Prediction, checksum, warn_if_correlated

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

R = TypeVar("R", bound=LinearResult)
_NOISELESS = (
    "The noise is not identified{where}: the model can fit y exactly, so the evidence is highest at beta = inf. "
    "Give beta, or use more rows or fewer columns."
)


@record
class Fit(LinearResult):
    """A regression at the α and β that were given or that maximise the evidence.

    ``alpha`` is infinite where the evidence is highest with every weight at 0. ``beta`` is infinite, and
    ``noise_identified`` false, where it is highest with no noise. ``effective_parameters`` is γ = Σ βλ/(α + βλ), which
    does not count the intercept.

    The covariance, the bands and the draws are centred on these estimates, and allow for the uncertainty of every
    hyperparameter that was learned.
    """

    @property
    def _is_textbook(self) -> bool:
        return type(self._posterior) is PlugIn

    @property
    @entry_point
    def covariance(self) -> Float[Array, "*batch m m"]:
        """The posterior mean of (w - coef)(w - coef)ᵀ, with any learned hyperparameters integrated out."""
        return super().covariance if self._is_textbook else _bands.covariance(self)

    def predict(self, x: ArrayLike) -> Prediction:
        """The predictive distribution at each row of ``x``, which is shaped (P,) or (..., P, D)."""
        found = super().predict(x)
        if self._is_textbook:
            return found
        return found._with_scales(functools.partial(_bands.scales, self, self._inputs(x), found.mean))

    @entry_point
    def _inputs(self, x: ArrayLike) -> Array:
        """A copy, since the caller may change x before asking for a band."""
        return new_design(x, None, self._num_inputs)[0].copy()

    @entry_point
    def sample(self, key: Array, num_draws: int = 1000) -> dict[str, Array]:
        """Independent draws of ``coef`` and any ``intercept``, shaped (*batch, draw, ...)."""
        if self._is_textbook:
            return super().sample(key, num_draws)
        return _bands.sample(self, key, as_count("num_draws", num_draws, 1))

    @entry_point
    def sample_curves(self, key: Array, x: ArrayLike, num_draws: int = 100) -> Float[Array, "*batch draw point"]:
        """Draws of the whole curve at the rows of ``x``, without the noise."""
        if not isinstance(self._posterior, Tuned):
            return super().sample_curves(key, x, num_draws)
        center, count = super().predict(x).mean, as_count("num_draws", num_draws, 1)
        return _bands.sample_tuned_curves(self, key, self._inputs(x), center, count)

    def _notes(self) -> list[str]:
        if not self.noise_identified:
            return [_NOISELESS.format(where="")]
        return ["The evidence is highest at alpha = inf: x does not help to predict y."] * bool(
            np.isinf(self.alpha).all()
        )


@entry_point
def fit(
    x: ArrayLike,
    y: ArrayLike,
    *,
    basis: Basis | None = None,
    alpha: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    intercept: bool = True,
    standardize: bool = True,
    ard: bool | str | Sequence[Any] = False,
    tune: str | Sequence[str] = (),
    weights: ArrayLike | None = None,
    optimizer: Any = None,
    dtype: Any = None,
) -> Fit:
    """Fit y ~ N(intercept + φ(x)ᵀw, 1/β) with w ~ N(0, I/α), choosing α and β to maximise the evidence.

    Args:
        x: Inputs, (N,) or (..., N, D). Leading axes of all arguments are separate problems, and broadcast.
        y: Targets, (..., N).
        basis: Features of x, from ``jb.basis``. By default the columns of x themselves.
        alpha: The precision of the weights on the scaled columns. Optimised unless given.
        beta: The precision of the noise, in y's units. Optimised unless given.
        intercept: Whether to add an intercept, which has a flat prior and is integrated out.
        standardize: Whether the prior sees each column divided by its sd. Results are in the caller's units either way.
        ard: True for one α per weight. For one per group, a label for each column, or ``"terms"`` for each basis of a
            sum. ``.alpha`` then has an entry for each column, which is infinite where that is pruned.
        tune: Parameters of the basis to optimise too: ``"width"``, ``"centers"``, ``"period"``, or those of a
            ``from_function``. They start from the basis's values, and ``.basis`` holds the result.
        weights: How many times each row counts, (..., N).
        optimizer: Any optax optimiser. By default Newton's method, or with ``tune`` or groups L-BFGS.
        dtype: ``np.float32`` to compute in single precision.

    >>> fit = jb.regression.fit(np.arange(6), [1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
    >>> fit.coef.round(2), fit.predict([2.5]).mean.round(2)
    (array([1.98]), array([6.]))
    """
    problem, optimizer = as_problem(x, y, weights, basis), as_optimizer(optimizer)
    groups, names = as_groups(ard, problem), as_tuned(tune, problem.basis)
    settled: Any = None
    if groups is not None and alpha is not None:
        raise DataError("ard sets an alpha for each weight or group, so leave alpha out.")
    if tracing() and (names or groups is not None):
        arrays = as_float("x", x), problem.y, problem.weights, problem.basis, alpha, beta
        x, y, weights, basis, alpha, beta = without_derivative(arrays, "fit has no derivative with ard or tune.")
        problem = as_problem(x, y, weights, basis)
    if names:
        inputs, learned = as_problem(x, y, weights, None), cast(Basis, problem.basis)
        arguments = {
            "basis": (learned, learned.batch_shape),
            **inputs.arguments,
            **as_precisions(problem.batch, alpha, beta),
        }
        options = names, groups, bool(intercept), bool(standardize), optimizer
        basis, changes, settled = map_problems(tune_basis, *options, **arguments)
        problem = as_problem(x, y, weights, basis if tracing() else to_numpy(basis))
    result = fit_problem(problem, alpha, beta, intercept, standardize, optimizer, groups, settled)
    check_residuals(problem, result)
    if not names:
        return result
    batch, plain = np.shape(result.log_evidence), result._posterior
    kept = {name: _kept(arguments[name], batch) for name in ("basis", "x", "y", "weights")}
    kept["changes"] = _kept((changes, np.shape(settled)), batch)
    known = groups, alpha is not None, beta is not None
    posterior = Tuned(plain.offset, plain.given, *known, **kept, names=names, standardize=bool(standardize))
    return dataclasses.replace(result, _posterior=posterior, _optimized=(*result._optimized, *names))


def _kept(argument: tuple[Any, Shape], batch: Shape) -> Any:
    """A copy that the caller cannot change, with the fit's batch axes in place of its own."""
    (tree, own), xp = argument, array_module()
    return jax.tree.map(lambda leaf: xp.broadcast_to(xp.array(leaf), batch + np.shape(leaf)[len(own) :]), tree)


def as_precisions(batch: Shape, alpha: Any, beta: Any) -> dict[str, Any]:
    """α and β with their batch shapes, as ``map_problems`` takes them. One that is to be optimised is None."""
    given: dict[str, Any] = {n: None if v is None else as_positive(n, v) for n, v in (("alpha", alpha), ("beta", beta))}
    common_batch(data=batch, **{name: np.shape(value) for name, value in given.items()})
    return {name: (value, np.shape(value)) for name, value in given.items()}


def fit_problem(
    problem: Problem,
    alpha: Any,
    beta: Any,
    intercept: bool,
    standardize: bool,
    optimizer: Any = None,
    groups: Groups | None = None,
    settled: Any = None,
) -> Fit:
    """``settled`` says whether an earlier search, for the basis, converged."""
    precisions = as_precisions(problem.batch, alpha, beta)
    design, response = reduce(problem, intercept, standardize)
    if beta is None:
        require_observations(problem, design)
    spectrum = {"design": (design, np.shape(design.weight)), "response": (response, problem.batch), **precisions}
    columns = design.scale.shape[-1]
    if groups:
        require_memory(64 * columns**2, f"ard on {columns:,} columns", "Use fewer columns.")
        result, design = map_problems(_solve_relevance, groups, optimizer, item_bytes=64 * columns**2, **spectrum)
    elif tracing():
        arguments: dict[str, Any] = {**spectrum, **problem.arguments}
        result, design = map_problems(solve_differentiably, optimizer, standardize, **arguments)
    else:
        result = solve_spectra(optimizer, **spectrum)
    if settled is not None:
        result = dataclasses.replace(result, converged=result.converged & settled)
    if not tracing():
        result = to_numpy(result)
        report_optimum(problem, result)
    optimized = tuple(name for name, (value, _) in precisions.items() if value is None)
    return described(result, problem, design, response, optimized)


def described(result: R, problem: Problem, design: Design, response: Response, optimized: tuple[str, ...]) -> R:
    """A solver's result, with what it needs in order to predict and to be compared."""
    xp, weights = array_module(), problem.weights
    count, offset, residual, projection = map(
        xp.asarray, (design.weight, response.offset, response.residual, response.projection)
    )
    with np.errstate(all="ignore"):
        squares = residual + xp.einsum("...k,...k", projection, projection) + count * offset**2
        numbers = count, checksum(problem.y if weights is None else weights * problem.y), xp.sqrt(squares)
    shape = np.shape(result.log_evidence)
    data = Fingerprint(*((xp.broadcast_to(number, shape) for number in numbers) if shape else numbers))
    fields: Any = {"basis": problem.basis, "_num_inputs": problem.num_inputs, "_labels": problem.labels}
    return dataclasses.replace(result, _design=design, _data=data, _optimized=optimized, **fields)


def check_residuals(problem: Problem, result: LinearResult) -> None:
    """Only a single fit is checked. For a batch, that would cost as much as fitting it."""
    if tracing() or result.log_evidence.ndim or not result.noise_identified:
        return
    rows = slice(CHECKED_ROWS)
    residuals = problem.y[rows] - np.asarray(problem.design[rows]) @ np.asarray(result.coef) - float(result.intercept)
    if problem.weights is not None:
        residuals = (residuals * np.sqrt(problem.weights[rows]))[problem.weights[rows] > 0]
    warn_if_correlated(residuals, 1 / float(result.beta))


def require_observations(problem: Problem, design: Design) -> None:
    """Raise an error if a single problem leaves nothing from which to learn the noise."""
    if not problem.batch and not tracing():
        weight = np.asarray(design.weight)
        remedy = "the intercept uses one up, which leaves none to tell the noise. A weight of 2 means two such rows."
        require("The number of rows (the sum of the weights)", weight, weight > design.intercept * (1 + 1e-9), remedy)


def report(problem: Problem, result: LinearResult, noiseless: str, method: str, remedy: str) -> None:
    """Turn the flags of an eager result into errors and warnings."""
    if np.asarray(result.converged).all():
        return
    failed, identified = np.isnan(result.log_evidence), np.asarray(result.noise_identified)
    problem.report_failures(
        failed, "NaN or infinite data, or values too extreme to square" + ", or too few rows" * bool(problem.batch)
    )

    def where(flags: np.ndarray) -> str:
        return f" in problems {describe_indices(flags)}" if flags.ndim else ""

    if np.any(flags := ~failed & ~identified):
        warn(noiseless.format(where=where(flags)), FitWarning)
    if np.any(flags := ~failed & identified & ~np.asarray(result.converged)):
        warn(f"{method} did not converge{where(flags)}. {remedy}", ConvergenceWarning)


def report_optimum(problem: Problem, result: Fit) -> None:
    report(problem, result, _NOISELESS, "The optimiser", "Use the default one, or another learning rate.")


def _precisions(
    design: Design, response: Response, optimum: Optimum, terms: Terms, alpha: Array | None, beta: Array | None
) -> tuple[Array, Array, Array]:
    """1/α, 1/β and the log evidence at the optimum, with their limits where it lies at β = ∞."""
    ratio = jnp.exp(optimum.log_ratio)
    found = _evidence.noise_precision(design, terms, ratio, alpha, beta)
    log_evidence = jnp.where(optimum.unbounded, jnp.inf, _evidence.log_evidence(design, terms, found))
    limit = _evidence.squared_norm(design, response) / jnp.maximum(design.rank, 1)
    prior_variance = jnp.where(optimum.unbounded, limit, ratio / found) if alpha is None else 1 / alpha
    return prior_variance, jnp.where(optimum.noiseless, 0, 1 / found), log_evidence


def _posterior_of(
    response: Response, given: Conditional, alpha: Array | None, beta: Array | None, traced: Traced | None = None
) -> PlugIn:
    if alpha is not None and beta is not None:
        return PlugIn(response.offset, given)
    return Optimized(response.offset, given, response, traced, alpha is not None, beta is not None)


def _finish(
    design: Design, response: Response, optimum: Optimum, posterior: PlugIn, log_evidence: Array, effective: Array
) -> Fit:
    given = posterior.given
    coef, intercept = to_caller_units(design, response.offset, jnp.sum(design.rotation * given.mean, axis=-1))
    failed = jnp.isnan(response.residual + log_evidence + intercept) | ((design.dof <= 0) & optimum.noiseless)
    numbers: Any = coef, intercept, 1 / given.prior_variance, 1 / given.noise_variance, log_evidence, effective
    numbers, posterior = jax.tree.map(lambda leaf: jnp.where(failed, jnp.nan, leaf), (numbers, posterior))
    fields: Any = [*numbers, optimum.converged & ~failed, ~optimum.noiseless & ~failed, posterior]
    return Fit(*fields)


def solve_spectra(optimizer: Any, design: Any, response: Any, alpha: Any, beta: Any) -> Fit:
    """Each argument but the first is a value with its batch shape.

    The response joins the result outside the compiled code, which would copy it.
    """
    size = 1024 + 32 * design[0].scale.shape[-1]
    result = map_problems(_solve, optimizer, item_bytes=size, design=design, response=response, alpha=alpha, beta=beta)
    batch = np.shape(result.log_evidence)
    kept = response[0] if response[1] == batch else _kept(response, batch)
    return dataclasses.replace(result, _posterior=_posterior_of(kept, result._posterior.given, alpha[0], beta[0]))


def _solve(design: Design, response: Response, alpha: Array | None, beta: Array | None, optimizer: Any) -> Fit:
    return _fit_at(design, response, _evidence.maximize(design, response, alpha, beta, optimizer), alpha, beta)


def _fit_at(design: Design, response: Response, optimum: Optimum, alpha: Array | None, beta: Array | None) -> Fit:
    ratio = jnp.exp(optimum.log_ratio)
    terms = _evidence.spectral_terms(design, response, ratio)
    *variances, log_evidence = _precisions(design, response, optimum, terms, alpha, beta)
    given = conditional(design, response, ratio, *variances)
    posterior, effective = PlugIn(response.offset, given), _evidence.effective_parameters(design, ratio)
    return _finish(design, response, optimum, posterior, log_evidence, effective)


def _solve_relevance(
    design: Design, response: Response, alpha: None, beta: Array | None, groups: Groups, optimizer: Any
) -> tuple[Fit, Design]:
    rescaled, projected, optimum, ratios = relevance(design, response, beta, groups, optimizer)
    result = _fit_at(rescaled, projected, optimum, alpha, beta)
    plain, alphas = result._posterior, jnp.where(ratios == 0, jnp.inf, result.alpha / ratios)
    posterior = Relevant(plain.offset, plain.given, groups, False, beta is not None, design, response)
    return dataclasses.replace(result, alpha=alphas, _posterior=posterior), rescaled


def solve_differentiably(
    design: Design,
    response: Response,
    alpha: Any,
    beta: Any,
    x: Array,
    y: Array,
    weights: Any,
    optimizer: Any,
    standardize: bool,
) -> tuple[Fit, Design]:
    """:func:`_solve` with derivatives for every input. Those of the optimum come from the implicit function theorem."""
    optimum = _evidence.maximize(*lax.stop_gradient((design, response, alpha, beta)), optimizer)
    rows, _ = scaled_rows(center_rows(x, weights), design.intercept, standardize)
    targets = target_rows(center_rows(y[:, None], weights), design.intercept)

    def solver(near: Array) -> Any:
        gains = jnp.exp(near) * design.eigenvalues
        return functools.partial(solve_preconditioned, rows, targets, design.rotation, gains)

    if alpha is not None and beta is not None:
        log_ratio = jnp.log(beta) - jnp.log(alpha)
    else:
        inner = jnp.isfinite(optimum.log_ratio) & ~optimum.noiseless
        near = jnp.where(inner, optimum.log_ratio, -_evidence.eigenvalue_range(design)[1])
        slope = jax.grad(_evidence.profile(design, response, lambda ratio: solver(near)(ratio).terms, alpha, beta))
        root = lax.custom_root(slope, near, lambda _, start: start, lambda line, b: b / jnp.where(inner, line(1.0), 1))
        log_ratio = jnp.where(inner, root, optimum.log_ratio)
    optimum, dense = optimum._replace(log_ratio=log_ratio), solver(optimum.log_ratio)(jnp.exp(log_ratio))
    prior_variance, noise_variance, log_evidence = _precisions(design, response, optimum, dense.terms, alpha, beta)
    given = Conditional(
        dense.coordinates, jnp.full_like(dense.coordinates, prior_variance), prior_variance, noise_variance
    )
    both = jnp.column_stack([rows, targets])
    gram = both.T @ both
    traced = Traced(design.rotation, with_slope(jnp.zeros_like(gram), gram))
    design, posterior = (
        dataclasses.replace(design, rotation=dense.root),
        _posterior_of(response, given, alpha, beta, traced),
    )
    return _finish(design, response, optimum, posterior, log_evidence, len(dense.root) - jnp.sum(dense.root**2)), design
