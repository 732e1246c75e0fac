"""The regression hierarchy as a target, and its exact Gibbs sampler."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jbayes._numerics import variates
from jbayes._numerics.precision import entry_point, to_numpy, tracing
from jbayes.errors import DataError
from jbayes.mcmc._kernel import Info, Kernel, Schedule, Targets
from jbayes.models import Model, Target, flat
from jbayes.models._program import Values
from jbayes.regression._fit import require_observations
from jbayes.regression._hyperpriors import Gamma, as_prior, with_defaults
from jbayes.regression._posterior import complement, has_complement, to_caller_units
from jbayes.regression._problem import as_problem
from jbayes.regression._reduce import reduce
from jbayes.regression._spectrum import Design, Response
from jbayes.sampling import Draws
from jbayes.sampling._run import run_chains
from jbayes.sampling._settings import Settings

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

    from jbayes.basis import Basis


@entry_point
def target(
    x: ArrayLike,
    y: ArrayLike,
    *,
    basis: Basis | None = None,
    alpha_prior: Any = None,
    beta_prior: Any = None,
    intercept: bool = True,
    standardize: bool = True,
    weights: ArrayLike | None = None,
) -> Target:
    """The model of :func:`integrate`, for one problem, as a target for ``jb.sample`` and ``jb.crosscheck``.

    Its latent variables are ``alpha``, ``beta``, ``coef`` and ``intercept``. The basis's columns are its input
    ``design``.

    >>> sorted(jb.regression.target(np.arange(4), [1.1, 2.9, 5.2, 6.8]).latent)
    ['alpha', 'beta', 'coef', 'intercept']
    """
    return _prepare(x, y, basis, alpha_prior, beta_prior, intercept, standardize, weights)[0]


@entry_point
def sample(
    key: Array,
    x: ArrayLike,
    y: ArrayLike,
    *,
    basis: Basis | None = None,
    alpha_prior: Any = None,
    beta_prior: Any = None,
    intercept: bool = True,
    standardize: bool = True,
    weights: ArrayLike | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    thin: int | None = None,
    progress: bool | None = None,
    dtype: Any = None,
) -> Draws:
    """Sample :func:`target` by exact Gibbs sweeps, whose cost does not grow with the number of rows.

    The arguments are those of :func:`integrate` and of ``jb.sample``. ``draws.target`` is the target.

    >>> draws = jb.regression.sample(jax.random.key(0), np.arange(6), [1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
    >>> draws["coef"].shape, round(float(np.median(draws["coef"])), 1)
    ((128, 500, 1), 2.0)
    """
    hierarchy, kernel = _prepare(x, y, basis, alpha_prior, beta_prior, intercept, standardize, weights)

    def starter(key: Array, count: int, superchains: np.ndarray | None) -> dict[str, Any]:
        groups = np.arange(count) if superchains is None else superchains
        starts = _scatter(key, hierarchy.starts, int(groups[-1]) + 1)
        return {name: (value if tracing() else np.asarray(value))[groups] for name, value in starts.items()}

    settings = Settings(num_chains, num_warmup, num_draws, thin, None, None, progress)
    return run_chains(key, hierarchy, kernel, starter, settings, reads_target=False)


def _prepare(
    x: Any, y: Any, basis: Any, alpha_prior: Any, beta_prior: Any, intercept: bool, standardize: bool, weights: Any
) -> tuple[Target, _SpectralGibbs]:
    problem = as_problem(x, y, weights, basis)
    (alpha, alpha_batch), (beta, beta_batch) = as_prior("alpha_prior", alpha_prior), as_prior("beta_prior", beta_prior)
    if batch := problem.batch or alpha_batch or beta_batch:
        raise DataError(
            f"This takes one problem, not a batch of shape {batch}. Use integrate(...).sample(key) for those."
        )
    design, response = reduce(problem, intercept, standardize)
    require_observations(problem, design)
    problem.report_failures(jnp.isnan(response.residual))
    found = _priors_and_starts(design, response, alpha, beta)
    alpha, beta, starts = found if tracing() else to_numpy(found)
    inputs = {"design": problem.design, "scale": design.scale, "alpha_prior": alpha, "beta_prior": beta}
    if problem.weights is not None:
        inputs["weights"] = problem.weights
    hierarchy = _model(design.intercept, problem.weights is not None).condition(**inputs, y=problem.y)
    return dataclasses.replace(hierarchy, starts=starts), _SpectralGibbs(design, response, alpha, beta)


@functools.cache
def _model(has_intercept: bool, weighted: bool) -> Model:
    variables: dict[str, Any] = dict(
        alpha=lambda alpha_prior: dist.Gamma(alpha_prior[0], alpha_prior[1]),
        beta=lambda beta_prior: dist.Gamma(beta_prior[0], beta_prior[1]),
        coef=lambda alpha, scale: dist.Normal(0.0, alpha**-0.5 / scale),
    )

    def noise(design: Array, coef: Array, beta: Array, intercept: ArrayLike = 0.0) -> dist.Distribution:
        return dist.Normal(intercept + design @ coef, beta**-0.5)

    def repeats(y: Array, weights: Array, design: Array, coef: Array, beta: Array, intercept: ArrayLike = 0.0) -> Any:
        return dist.Unit(jnp.sum((weights - 1) * noise(design, coef, beta, intercept).log_prob(y)))

    return Model(
        **variables,
        **({"intercept": flat()} if has_intercept else {}),
        y=noise,
        **({"repeats": repeats} if weighted else {}),
    )


@jax.jit
def _priors_and_starts(
    design: Design, response: Response, alpha: Gamma | None, beta: Gamma | None
) -> tuple[Gamma, Gamma, Any]:
    """The priors, and starts that span what the data allow, from all noise and no signal toward least squares."""
    alpha, beta = with_defaults(design, response, alpha, beta)
    noise = (beta.concentration + design.dof / 2) / (beta.rate + response.total / 4 + response.residual / 4)
    signal = response.total / jnp.where(design.rank > 0, design.eigenvalues.sum(), jnp.inf)
    precision = (alpha.concentration + design.rank / 2) / (alpha.rate + design.rank * signal / 2)
    spread = jnp.full((), 1.5)
    starts = {
        "alpha": (precision, spread),
        "beta": (noise, spread),
        "coef": (jnp.zeros_like(design.scale), precision**-0.5 / design.scale),
    }
    if design.intercept:
        starts["intercept"] = (response.offset, noise**-0.5)
    return alpha, beta, starts


@functools.partial(jax.jit, static_argnums=2)
def _scatter(key: Array, starts: dict[str, tuple[Array, Array]], count: int) -> dict[str, Array]:
    """Dispersed α and β. A sweep draws the weights first, so their starts do not matter."""
    values = {name: jnp.broadcast_to(center, (count, *center.shape)) for name, (center, _) in starts.items()}
    for name, jitter in zip(("alpha", "beta"), 4 * variates.uniform(key, (2, count)) - 2, strict=True):
        values[name] *= jnp.exp(starts[name][1] * jitter)
    return values


class _State(NamedTuple):
    """α, β, the weights along the design's rotation, and standard normal noise for the intercept and the complement."""

    alpha: Float[Array, "*chain"]
    beta: Float[Array, "*chain"]
    rotated: Float[Array, "k *chain"]
    noise: Float[Array, "spare *chain"]


@dataclasses.dataclass(frozen=True, eq=False)
class _SpectralGibbs(Kernel):
    """A sweep in the eigenbasis: the weights given α and β, then α and β given the weights.

    The intercept, and the directions about which the data say nothing, are integrated out of those two steps and drawn
    after them. Otherwise a wide design would pin α to its last value.
    """

    design: Design
    response: Response
    alpha: Gamma
    beta: Gamma

    def init(self, target: Target, values: Values) -> _State:
        columns, directions = self.design.rotation.shape
        spare = self.design.intercept + columns * has_complement(self.design)
        return _State(values["alpha"], values["beta"], jnp.zeros(directions), jnp.zeros(spare))

    def step(self, key: Array, target: Target, state: _State, tuning: None) -> tuple[_State, Info]:
        design, response, chains = self.design, self.response, state.alpha.shape
        eigenvalues, projection = (v.reshape(-1, *[1] * len(chains)) for v in (design.eigenvalues, response.projection))
        normal_key, gamma_key = variates.split(key)
        noise, spare = jnp.split(
            variates.normal(normal_key, (len(state.rotated) + len(state.noise), *chains)), [len(state.rotated)]
        )
        sd = jax.lax.rsqrt(state.alpha + state.beta * eigenvalues)
        informed = jnp.where(eigenvalues > 0, sd * (sd * state.beta * jnp.sqrt(eigenvalues) * projection + noise), 0)
        misfit = response.residual + jnp.sum((projection - jnp.sqrt(eigenvalues) * informed) ** 2, axis=0)
        concentration = jnp.stack(
            [self.alpha.concentration + design.rank / 2, self.beta.concentration + design.dof / 2]
        )
        gammas = variates.gamma(gamma_key, concentration.reshape(2, *[1] * len(chains)), (2, *chains))
        alpha = gammas[0] / (self.alpha.rate + jnp.sum(informed**2, axis=0) / 2)
        beta = gammas[1] / (self.beta.rate + misfit / 2)
        rotated = jnp.where(eigenvalues > 0, informed, noise * jax.lax.rsqrt(alpha))
        return _State(alpha, beta, rotated, spare), Info(jnp.ones(chains), jnp.zeros(chains))

    def step_all(self, key: Array, targets: Targets, states: _State, tuning: None) -> tuple[_State, Info]:
        return self.step(key, targets.shared, states, tuning)

    def values(self, target: Target, state: _State) -> Values:
        design = self.design
        weights = design.rotation @ state.rotated
        if has_complement(design):
            weights += complement(design, state.noise[design.intercept :]) * state.alpha**-0.5
        coef, intercept = to_caller_units(design, self.response.offset, weights)
        values = {"alpha": state.alpha, "beta": state.beta, "coef": coef}
        if design.intercept:
            values["intercept"] = intercept + state.noise[0] * jax.lax.rsqrt(design.weight * state.beta)
        return values

    def schedule(self, target: Target) -> Schedule:
        """The precisions mix more slowly the more weights there are for each row."""
        columns, rows = self.design.rotation.shape[1], target.variables["y"].size
        thin = 1 + min(8 * columns // rows + columns // 25, 15)
        return Schedule(num_warmup=100 * thin, thin=thin, work=len(self.design.scale) + 3)
