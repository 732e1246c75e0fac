"""Regression with α and β integrated out.

With t = β/α and Gamma priors (a, b) on α and (c, d) on β, the posterior of β given t is Gamma(A, R(t)), where
A = N/2 + a + c and R(t) = misfit(t)/2 + b/t + d. What is left is a smooth integral over log t, on which the trapezoid
rule converges geometrically, and the weights are Student-t given t.
"""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import gammaln

from jbayes._backend import common_batch, map_problems
from jbayes._core import variates
from jbayes._core.failures import nan_unless
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import record, static
from jbayes._core.special import log_rising
from jbayes._solve.optimize import without_derivative
from jbayes._solve.quadrature import even_nodes, find_bulk, trapezoid
from jbayes.regression import _evidence
from jbayes.regression._hyperpriors import Gamma, as_prior, with_defaults
from jbayes.regression._posterior import Conditional, Mixture, conditional, to_caller_units
from jbayes.regression._problem import as_problem
from jbayes.regression._reduce import Reduced, reduce
from jbayes.regression._result import LinearResult
from jbayes.regression._spectrum import Design, Response

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

    from jbayes.basis import Basis

# Node counts, each tried if the one before fails its own error check, unless the batch already has so many.
_NODES, _MOST_NODES = (128, 1024, 8192), 10**7
# The range of integration ends where the integrand is this many nats below its peak. So many zooms find it.
_DEPTH, _ZOOMS = 30.0, 3


@record
class IntegratedFit(LinearResult):
    """A regression with α and β integrated out. ``coef``, ``alpha`` and ``beta`` are posterior means.

    ``log_evidence`` is that of the whole hierarchy, so it can rank models, the empty one included. ``sample`` gives
    independent draws of α, β and the weights.
    """

    alpha_std: Float[Array, "*batch"] = dataclasses.field(kw_only=True)
    beta_std: Float[Array, "*batch"] = dataclasses.field(kw_only=True)

    _method = "quadrature"
    _noiseless = (
        "The noise is not identified{where}: the model can fit y exactly or nearly so, and the bands depend on where "
        "the default prior on beta ends. Give beta_prior, or use more rows or fewer columns."
    )
    _unconverged = "The quadrature did not converge{where}. Give alpha_prior a larger concentration."


@entry_point
def integrate(
    x: ArrayLike,
    y: ArrayLike,
    *,
    basis: Basis | None = None,
    alpha_prior: Any = None,
    beta_prior: Any = None,
    intercept: bool = True,
    standardize: bool = True,
    weights: ArrayLike | None = None,
    dtype: Any = None,
) -> IntegratedFit:
    """The model of :func:`fit` with Gamma priors on α and β, which are integrated out by quadrature.

    ``alpha_prior`` and ``beta_prior`` are NumPyro ``Gamma`` distributions. The defaults are proper and follow the
    units of the data. The other arguments are those of :func:`fit`.

    Every model of one y gets the same default prior on β. The bands are mixtures of Student-t distributions. Under a
    trace the result has derivatives for y and the priors.

    >>> fit = jb.regression.integrate(np.arange(6), [1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
    >>> np.round(fit.predict([2.5]).interval(0.95), 2)
    array([[5.5],
           [6.5]])
    """
    problem = as_problem(x, y, weights, basis)
    if tracing():
        message = "regression.integrate has no derivative for x, the basis or the weights. regression.fit has."
        design, weights = without_derivative((problem.design, problem.weights), message)
        problem = dataclasses.replace(problem, design=design, weights=weights)
    result = integrate_reduced(reduce(problem, intercept, standardize), alpha_prior, beta_prior)
    result._check_residuals(problem)
    return result


def integrate_reduced(data: Reduced, alpha_prior: Any, beta_prior: Any) -> IntegratedFit:
    priors = {"alpha_prior": as_prior("alpha_prior", alpha_prior), "beta_prior": as_prior("beta_prior", beta_prior)}
    count = math.prod(common_batch(data=data.problem.batch, **{name: shape for name, (_, shape) in priors.items()}))
    data.require_observations()
    for nodes in _NODES:
        size = 64 * nodes * (data.design.eigenvalues.shape[-1] + 1)
        result, accurate = map_problems(_solve, nodes, item_bytes=size, **data.arguments, **priors)
        if tracing() or np.all(np.asarray(accurate) | np.isnan(result.log_evidence)) or count * nodes > _MOST_NODES:
            break
    return result._finished(data, ())


@record
class _Hierarchy(Mixture):
    """The posterior of one problem, with ``size`` even nodes on log t from ``low`` to ``high``."""

    response: Response
    alpha: Gamma
    beta: Gamma
    low: Array
    high: Array
    size: int = static()

    @property
    def offset(self) -> Array:  # type: ignore[override]
        return self.response.offset

    def nodes(self, size: int) -> Array:
        return even_nodes(self.low, self.high, size)

    def at(self, design: Design, log_ratio: Array) -> tuple[Array, Gamma]:
        """log p(y, log t), and the posterior of β given t.

        The first is p(y | t, β) p(log α) p(β) / p(β | y, t), which is the same for every β and is taken at β = 1/R.
        """
        (a, b), (c, d), ratio = self.alpha, self.beta, jnp.exp(log_ratio)
        terms = _evidence.spectral_terms(design, self.response, ratio)
        rate = terms.misfit / 2 + b / ratio + d
        likelihood = _evidence.log_evidence(design, terms, 1 / rate) + terms.misfit / (2 * rate)
        priors = a * (jnp.log(b) - log_ratio - jnp.log(rate)) + c * (jnp.log(d) - jnp.log(rate))
        constant = log_rising(a, design.dof / 2 + c) - gammaln(c)
        return likelihood + priors + constant, Gamma(design.dof / 2 + a + c, rate)

    def members(self, design: Design) -> tuple[Conditional, Array, Array]:
        nodes = self.nodes(self.size)
        log_joint, beta = self.at(design, nodes)
        given = self._given(design, nodes, beta.rate / beta.concentration)
        return given, jax.nn.softmax(log_joint), 2 * beta.concentration

    def draw_members(self, key: Array, design: Design, num_draws: int) -> tuple[Conditional, dict[str, Array]]:
        """log t by inverting its distribution function on a grid 32 times finer, then β given t exactly."""
        nodes = self.nodes(32 * self.size)
        density = jax.nn.softmax(self.at(design, nodes)[0])
        uniforms = variates.uniform(variates.fold_in(key, 0), (num_draws,))
        log_ratio = jnp.interp(uniforms, jnp.cumsum(density) - density / 2, nodes)
        posterior = self.at(design, log_ratio)[1]
        beta = variates.gamma(variates.fold_in(key, 1), posterior.concentration, (num_draws,)) / posterior.rate
        return self._given(design, log_ratio, 1 / beta), {"alpha": beta * jnp.exp(-log_ratio), "beta": beta}

    def _given(self, design: Design, log_ratio: Array, noise_variance: Array) -> Conditional:
        ratio = jnp.exp(log_ratio)
        return conditional(design, self.response, ratio, ratio * noise_variance, noise_variance)


def _locate(design: Design, response: Response, alpha: Gamma, beta: Gamma, size: int) -> tuple[Array, Array]:
    """Start from a range that holds every peak and its tails, and close in on where the mass is."""
    (a, b), (c, d), half = alpha, beta, design.dof / 2
    rises_below = jnp.log(b / (response.total / 2 + d)) - jnp.log1p((a + design.rank / 2) / (half + c))
    norm = _evidence.squared_norm(design, response)
    falls_above = jnp.log1p((half + c) / a) + jnp.log(b + norm / 2) - jnp.log(response.residual / 2 + d)
    low = rises_below - 3 - jnp.minimum(_DEPTH / (half + c), 70)
    high = falls_above + 3 + jnp.minimum(_DEPTH / (a + design.rank / 2), 70)
    high += jnp.where(design.rank > 0, jnp.maximum(-_evidence.eigenvalue_range(design)[0] - falls_above, 0), 0)
    model = _Hierarchy(response, alpha, beta, low, high, size)
    return find_bulk(lambda nodes: model.at(design, nodes)[0], low, high, _DEPTH, size, _ZOOMS)


def _solve(
    design: Design, response: Response, alpha: Gamma | None, beta: Gamma | None, size: int
) -> tuple[IntegratedFit, Array]:
    priors = with_defaults(design, response, alpha, beta)
    model = _Hierarchy(response, *priors, *_locate(*lax.stop_gradient((design, response, *priors)), size), size)
    nodes = model.nodes(size)
    log_joint, posterior = model.at(design, nodes)
    log_evidence, weight, error, rim = trapezoid(log_joint, (model.high - model.low) / (size - 1))
    accurate = (error < 1e-3 + 16 * jnp.finfo(nodes.dtype).eps * jnp.abs(log_evidence)) & (rim < 1e-8)
    given = model.members(design)[0]
    identified = (beta is not None) | (weight @ (model.beta.rate / posterior.rate) < 1e-3)

    def moments(means: Array) -> tuple[Array, Array]:
        mean = weight @ means
        return mean, mean * jnp.sqrt(weight @ ((means / mean - 1) ** 2 + (means / mean) ** 2 / posterior.concentration))

    alpha_mean, alpha_std = moments(1 / given.prior_variance)
    beta_mean, beta_std = moments(1 / given.noise_variance)
    coef, intercept = to_caller_units(design, response.offset, design.rotation @ (weight @ given.mean))
    effective = weight @ _evidence.effective_parameters(design, jnp.exp(nodes))
    failed = ~jnp.isfinite(log_evidence) | (design.dof <= 0)
    numbers = coef, intercept, alpha_mean, beta_mean, log_evidence, effective, model, alpha_std, beta_std
    *means, model, alpha_std, beta_std = nan_unless(~failed, numbers)
    fields: Any = [*means, accurate & identified & ~failed, identified & ~failed, model]
    return IntegratedFit(*fields, alpha_std=alpha_std, beta_std=beta_std), accurate
