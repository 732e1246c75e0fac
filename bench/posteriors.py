"""Thirteen posteriors of posteriordb as plain NumPyro models. Their data and moments come from the reference folder."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import sample
from numpyro.distributions import constraints

from bench.problems import Problem, read_reference


def flat(support: Any = constraints.real, shape: tuple[int, ...] = ()) -> dist.Distribution:
    return dist.ImproperUniform(support, (), shape)


def autoregression(K: int, y: Any) -> None:
    alpha = sample("alpha", dist.Normal(0.0, 10.0))
    beta = sample("beta", dist.Normal(0.0, 10.0).expand([K]))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    lags = jnp.stack([y[K - k : -k] for k in range(1, K + 1)], axis=1)
    sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[K:])


def earnings(earn: Any, height: Any) -> None:
    beta = sample("beta", flat(shape=(2,)))
    sigma = sample("sigma", flat(constraints.positive))
    sample("earn", dist.Normal(beta[0] + beta[1] * height, sigma), obs=earn)


def eight_schools(y: Any, sigma: Any) -> None:
    mu = sample("mu", dist.Normal(0.0, 5.0))
    tau = sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("schools", len(y)):
        theta = numpyro.deterministic("theta", mu + tau * sample("z", dist.Normal(0.0, 1.0)))
        sample("y", dist.Normal(theta, sigma), obs=y)


def garch(y: Any, sigma1: float) -> None:
    mu = sample("mu", flat())
    alpha0 = sample("alpha0", flat(constraints.positive))
    alpha1 = sample("alpha1", flat(constraints.unit_interval))
    beta1 = sample("beta1", flat(constraints.interval(0.0, 1 - alpha1)))

    def step(variance: Any, y: Any) -> tuple[Any, Any]:
        return alpha0 + alpha1 * (y - mu) ** 2 + beta1 * variance, variance

    variances = jax.lax.scan(step, sigma1**2, y)[1]
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def gaussian_process(x: Any, y: Any) -> None:
    rho = sample("rho", dist.Gamma(25.0, 4.0))
    alpha = sample("alpha", dist.HalfNormal(2.0))
    sigma = sample("sigma", dist.HalfNormal(1.0))
    covariance = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + sigma * jnp.eye(len(x))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


def hidden_markov(y: Any) -> None:
    """The states are summed out by the forward algorithm."""
    rows = [sample(name, dist.Dirichlet(jnp.ones(2))) for name in ("theta1", "theta2")]
    mu = sample("mu", flat(constraints.positive_ordered_vector, (2,)))
    numpyro.factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1.0).log_prob(mu).sum())
    moves, emissions = jnp.log(jnp.stack(rows)), dist.Normal(mu, 1.0).log_prob(y[:, None])

    def step(forward: Any, emission: Any) -> tuple[Any, None]:
        return jax.nn.logsumexp(forward[:, None] + moves, axis=0) + emission, None

    forward = jax.lax.scan(step, emissions[0] - jnp.log(2), emissions[1:])[0]
    numpyro.factor("y", jax.nn.logsumexp(forward))


def kid_interaction(kid_score: Any, mom_hs: Any, mom_iq: Any) -> None:
    beta = sample("beta", flat(shape=(4,)))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    mean = beta[0] + beta[1] * mom_hs + beta[2] * mom_iq + beta[3] * mom_hs * mom_iq
    sample("kid_score", dist.Normal(mean, sigma), obs=kid_score)


def kid_mom_iq(kid_score: Any, mom_iq: Any) -> None:
    beta = sample("beta", flat(shape=(2,)))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def kid_mom_work(kid_score: Any, mom_work: Any) -> None:
    beta = sample("beta", flat(shape=(4,)))
    sigma = sample("sigma", flat(constraints.positive))
    mean = beta[0] + beta[1] * (mom_work == 2) + beta[2] * (mom_work == 3) + beta[3] * (mom_work == 4)
    sample("kid_score", dist.Normal(mean, sigma), obs=kid_score)


def kilpisjarvi(x: Any, y: Any, pmualpha: float, psalpha: float, pmubeta: float, psbeta: float) -> None:
    alpha = sample("alpha", dist.Normal(pmualpha, psalpha))
    beta = sample("beta", dist.Normal(pmubeta, psbeta))
    sigma = sample("sigma", flat(constraints.positive))
    sample("y", dist.Normal(alpha + beta * x, sigma), obs=y)


def gaussian_mixture(y: Any) -> None:
    """The labels are summed out."""
    mu = sample("mu", flat(constraints.ordered_vector, (2,)))
    numpyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = sample("sigma", dist.HalfNormal(2.0).expand([2]))
    theta = sample("theta", dist.Beta(5.0, 5.0))
    labels = dist.Categorical(jnp.stack([theta, 1 - theta]))
    with numpyro.plate("rows", len(y)):
        sample("y", dist.MixtureSameFamily(labels, dist.Normal(mu, sigma)), obs=y)


def mesquite(
    weight: Any, diam1: Any, diam2: Any, canopy_height: Any, total_height: Any, density: Any, group: Any
) -> None:
    beta = sample("beta", flat(shape=(7,)))
    sigma = sample("sigma", flat(constraints.positive))
    logs = map(jnp.log, (diam1, diam2, canopy_height, total_height, density))
    X = jnp.column_stack([jnp.ones(len(group)), *logs, group])
    sample("log_weight", dist.Normal(X @ beta, sigma), obs=jnp.log(weight))


def correlated_regression(X: Any, y: Any) -> None:
    beta = sample("beta", dist.Normal(0.0, 10.0).expand([X.shape[1]]))
    sigma = sample("sigma", dist.HalfNormal(10.0))
    sample("y", dist.Normal(X @ beta, sigma), obs=y)


MODELS: dict[str, Callable[..., None]] = {
    "arK-arK": autoregression,
    "earnings-earn_height": earnings,
    "eight_schools-eight_schools_noncentered": eight_schools,
    "garch-garch11": garch,
    "gp_pois_regr-gp_regr": gaussian_process,
    "hmm_example-hmm_example": hidden_markov,
    "kidiq-kidscore_interaction": kid_interaction,
    "kidiq-kidscore_momiq": kid_mom_iq,
    "kidiq_with_mom_work-kidscore_mom_work": kid_mom_work,
    "kilpisjarvi_mod-kilpisjarvi": kilpisjarvi,
    "low_dim_gauss_mix-low_dim_gauss_mix": gaussian_mixture,
    "mesquite-logmesquite": mesquite,
    "sblrc-blr": correlated_regression,
}


def load(name: str) -> Problem:
    """The named posterior. Each argument of its model is the entry of that name in the data."""
    model, file = MODELS[name], read_reference(f"posteriordb/{name}.json")
    values = (file["data"][argument] for argument in inspect.signature(model).parameters)
    return Problem(model, tuple(np.array(x) if isinstance(x, list) else x for x in values), file["reference"])
