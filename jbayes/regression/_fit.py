"""Regression at the α and β that maximise the evidence."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import Shape, common_batch, map_problems
from jbayes._core.failures import nan_unless
from jbayes._core.inputs import as_count, as_float, as_positive
from jbayes._core.memory import require_memory
from jbayes._core.precision import array_module, entry_point, to_numpy, tracing
from jbayes._core.records import record
from jbayes._core.slopes import with_slope
from jbayes._linalg.ridge import Terms, solve_preconditioned
from jbayes._linalg.rows import center_rows
from jbayes._solve.optimize import as_optimizer, without_derivative
from jbayes.basis import Basis
from jbayes.errors import DataError
from jbayes.regression import _bands, _evidence
from jbayes.regression._chain import Relevant, Tuned
from jbayes.regression._evidence import Optimum
from jbayes.regression._posterior import Conditional, PlugIn, conditional, to_caller_units
from jbayes.regression._problem import as_problem, new_design
from jbayes.regression._quadrature import Optimized, Traced
from jbayes.regression._reduce import Reduced, reduce
from jbayes.regression._relevance import Groups, as_groups, relevance
from jbayes.regression._result import LinearResult
from jbayes.regression._spectrum import Design, Response, scaled_rows, target_rows
from jbayes.regression._spread import Learned
from jbayes.regression._tuning import as_tuned, tune_basis
from jbayes.results import Prediction

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@record
class Fit(LinearResult):
    """A regression at the α and β that were given or that maximise the evidence.

    ``alpha`` is infinite where the evidence is highest with every weight at 0. ``beta`` is infinite, and
    ``noise_identified`` false, where it is highest with no noise. ``effective_parameters`` is γ = Σ βλ/(α + βλ), which
    does not count the intercept.

    The covariance, the bands and the draws are centred on these estimates, and allow for the uncertainty of every
    hyperparameter that was learned.

    ``covariance`` is the posterior mean of (w - ``coef``)(w - ``coef``)ᵀ. Bands and draws are Student-t with that
    covariance and the residuals' degrees of freedom, or Gaussian if ``beta`` was given. So they allow for weights too
    small to detect even where ``alpha`` is infinite, and a pruned coefficient still has an sd. They are computed when
    first asked for, under these priors:

    - β is flat in its log.
    - For α, p(g) ∝ (1 + g)^(-3/2), where g is the curve's prior variance over the noise's.
    - With ``ard``, each group's variance is g times a beta-prime(2, 1) variable.
    - A parameter in ``tune`` is Student-t about its given value. The scale is a factor of 2.8 for a width and 1.2 for a
      period, two widths for a centre, and otherwise 60% of the value.

    The last two need a chain. Its key is fixed, so a fit always gives the same bands, with a Monte Carlo error of a few
    percent.
    """

    _noiseless = (
        "The noise is not identified{where}: the model can fit y exactly, so the evidence is highest at beta = inf. "
        "Give beta, or use more rows or fewer columns."
    )
    _unconverged = "The optimiser did not converge{where}. Use the default one, or another learning rate."

    def _ask(self, method: str, *options: Any, **arguments: Any) -> Any:
        ask = _bands.ask if isinstance(self._posterior, Learned) else LinearResult._ask
        return ask(self, method, *options, **arguments)

    def predict(self, x: ArrayLike) -> Prediction:
        """The predictive distribution at each row of ``x``, which is shaped (P,) or (..., P, D)."""
        found = super().predict(x)
        if not isinstance(self._posterior, Learned):
            return found
        return found._with_scales(functools.partial(self._scales, self._inputs(x), found.mean))

    @entry_point
    def _inputs(self, x: ArrayLike) -> Array:
        """A copy, since the caller may change x before asking for a band."""
        return new_design(x, None, self._num_inputs)[0].copy()

    def _scales(self, x: Array, center: Array) -> tuple[Array, Array, Array]:
        rows = new_design(x, None if isinstance(self._posterior, Tuned) else self.basis, self._num_inputs)[0]
        size = 16 * rows.shape[-2] * (self.coef.shape[-1] + 1)
        return self._ask("scales", size=size, x=(rows, rows.shape[:-2]), center=(center, center.shape[:-1]))

    @entry_point
    def sample_curves(self, key: Array, x: ArrayLike, num_draws: int = 100) -> Float[Array, "*batch draw point"]:
        """Draws of the whole curve at the rows of ``x``, without the noise."""
        if not isinstance(self._posterior, Tuned):
            return super().sample_curves(key, x, num_draws)
        center, rows, count = super().predict(x).mean, self._inputs(x), as_count("num_draws", num_draws, 1)
        points, batch = center.shape[-1], center.shape[:-1]
        size = self._require_memory(points * (4 * points + 2 * count), "The curves", batch)
        arguments = {**self._keys(key), "x": (rows, rows.shape[:-2]), "center": (center, batch)}
        return self._ask("tuned_curves", count, size=size, **arguments)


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

    The intercept's prior has density 1 in y's units, so scaling y by c moves the log evidence by -(N - 1) log c. An
    exact fit gives β = ∞, and an infinite evidence if that has no limit. An ``x`` that many ``y`` share is factorised
    once.

    The search scans log β/α for the highest peak, refines it, and compares it with the limits α = ∞ and β = ∞. A given
    ``optimizer`` sees a problem scaled to a curvature of at most 1. Reuse that object, or each call compiles again.
    Under a trace the fit has derivatives for every input, through the optimum. With ``ard`` or ``tune`` it has none,
    and finds a local maximum.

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
        precisions = _as_precisions(problem.batch, alpha, beta)
        arguments = {"basis": (learned, learned.batch_shape), **inputs.arguments, **precisions}
        options = names, groups, bool(intercept), bool(standardize), optimizer
        basis, changes, settled = map_problems(tune_basis, *options, **arguments)
        problem = as_problem(x, y, weights, basis if tracing() else to_numpy(basis))
    result = fit_reduced(reduce(problem, intercept, standardize), alpha, beta, optimizer, groups, settled)
    result._check_residuals(problem)
    if not names:
        return result
    batch, plain = np.shape(result.log_evidence), result._posterior
    kept = {name: _kept(arguments[name], batch) for name in ("basis", "x", "y", "weights")}
    kept["changes"] = _kept((changes, np.shape(settled)), batch)
    known = alpha is not None, beta is not None, groups
    posterior = Tuned(plain.offset, plain.given, *known, **kept, names=names, standardize=bool(standardize))
    return dataclasses.replace(result, _posterior=posterior, _optimized=(*result._optimized, *names))


def _kept(argument: tuple[Any, Shape], batch: Shape) -> Any:
    """A copy that the caller cannot change, with the fit's batch axes in place of its own."""
    (tree, own), xp = argument, array_module()
    return jax.tree.map(lambda leaf: xp.broadcast_to(xp.array(leaf), batch + np.shape(leaf)[len(own) :]), tree)


def _as_precisions(batch: Shape, alpha: Any, beta: Any) -> dict[str, Any]:
    """α and β with their batch shapes, as ``map_problems`` takes them. One that is to be optimised is None."""
    given: dict[str, Any] = {n: None if v is None else as_positive(n, v) for n, v in (("alpha", alpha), ("beta", beta))}
    common_batch(data=batch, **{name: np.shape(value) for name, value in given.items()})
    return {name: (value, np.shape(value)) for name, value in given.items()}


def fit_reduced(
    data: Reduced, alpha: Any, beta: Any, optimizer: Any = None, groups: Groups | None = None, settled: Any = None
) -> Fit:
    """``settled`` says whether an earlier search, for the basis, converged."""
    precisions = _as_precisions(data.problem.batch, alpha, beta)
    if beta is None:
        data.require_observations()
    arguments, design, columns = {**data.arguments, **precisions}, data.design, data.design.scale.shape[-1]
    if groups:
        require_memory(64 * columns**2, f"ard on {columns:,} columns", "Use fewer columns.")
        result, design = map_problems(_solve_relevance, groups, optimizer, item_bytes=64 * columns**2, **arguments)
    elif tracing():
        arguments |= data.problem.arguments
        result, design = map_problems(_solve_differentiably, optimizer, data.standardize, **arguments)
    else:
        result = map_problems(_solve, optimizer, item_bytes=1024 + 32 * columns, **arguments)
        # The response joins the result outside the compiled code, which would copy it.
        batch = np.shape(result.log_evidence)
        response = data.response if data.problem.batch == batch else _kept(arguments["response"], batch)
        result = dataclasses.replace(result, _posterior=_posterior_of(response, result._posterior.given, alpha, beta))
    if settled is not None:
        result = dataclasses.replace(result, converged=result.converged & settled)
    optimized = tuple(name for name, (value, _) in precisions.items() if value is None)
    return (result if tracing() else to_numpy(result))._finished(dataclasses.replace(data, design=design), optimized)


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


def _posterior_of(response: Response, given: Conditional, alpha: Any, beta: Any, traced: Any = None) -> PlugIn:
    if alpha is not None and beta is not None:
        return PlugIn(response.offset, given)
    return Optimized(response.offset, given, alpha is not None, beta is not None, response, traced)


def _finish(
    design: Design, response: Response, optimum: Optimum, posterior: PlugIn, log_evidence: Array, effective: Array
) -> Fit:
    given = posterior.given
    coef, intercept = to_caller_units(design, response.offset, jnp.sum(design.rotation * given.mean, axis=-1))
    failed = jnp.isnan(response.residual + log_evidence + intercept) | ((design.dof <= 0) & optimum.noiseless)
    numbers: Any = coef, intercept, 1 / given.prior_variance, 1 / given.noise_variance, log_evidence, effective
    numbers, posterior = nan_unless(~failed, (numbers, posterior))
    fields: Any = [*numbers, optimum.converged & ~failed, ~optimum.noiseless & ~failed, posterior]
    return Fit(*fields)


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
    posterior = Relevant(plain.offset, plain.given, False, beta is not None, groups, design, response)
    return dataclasses.replace(result, alpha=alphas, _posterior=posterior), rescaled


def _solve_differentiably(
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
    targets = target_rows(y, weights, design.intercept)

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
    variances = jnp.full_like(dense.coordinates, prior_variance)
    given = Conditional(dense.coordinates, variances, prior_variance, noise_variance)
    both = jnp.column_stack([rows, targets])
    gram = both.T @ both
    traced = Traced(design.rotation, with_slope(jnp.zeros_like(gram), gram))
    design = dataclasses.replace(design, rotation=dense.root)
    posterior = _posterior_of(response, given, alpha, beta, traced)
    return _finish(design, response, optimum, posterior, log_evidence, len(dense.root) - jnp.sum(dense.root**2)), design
