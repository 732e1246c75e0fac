"""One case for each conjugate pair: a prior, data, and the same model written out with SciPy."""

import dataclasses
from collections.abc import Callable

import numpy as np
import pytest
from scipy import special, stats

from jbayes import conjugate as c

N = 13
MATRIX, NOISE = np.array([[2.0, -0.6], [-0.6, 0.9]]), np.array([[0.7, 0.2], [0.2, 1.5]])
CENTER = np.array([0.5, -1.0])
GRID, CHANCES = np.array([0.9, 0.2, 0.5]), np.array([0.2, 0.5, 0.3])


@dataclasses.dataclass
class Case:
    """``prior_at`` maps rows of ``size`` free coordinates to the parameters, their log prior and the log Jacobian."""

    prior: c.Conjugate
    data: tuple
    size: int
    prior_at: Callable
    log_likelihood: Callable
    # From one observation, the arguments of `predictive` and the value to be predicted.
    ask: Callable = lambda x: ((), x)

    def rows(self, index):
        return tuple(array[index] for array in self.data)


def beta(z):
    p = special.expit(z[:, 0])
    return p, stats.beta.logpdf(p, 2.5, 1.5), np.log(p * (1 - p))


def dirichlet(z):
    p = special.softmax(np.pad(z, ((0, 0), (0, 1))), axis=1)
    return p, stats.dirichlet.logpdf(p.T, [1.5, 2.0, 3.0]), np.log(p).sum(1)


def gamma(z):
    return np.exp(z[:, 0]), stats.gamma.logpdf(np.exp(z[:, 0]), 3.0, scale=1 / 2.0), z[:, 0]


def gaussian_gamma(z):
    precision, log_prior, jacobian = gamma(z)
    mean = 0.5 + z[:, 1] / np.sqrt(precision)
    log_prior += stats.norm.logpdf(mean, 0.5, (0.7 * precision) ** -0.5)
    return {"mean": mean, "precision": precision}, log_prior, jacobian - z[:, 0] / 2


def regression(z):
    precision, log_prior, jacobian = gamma(z)
    log_prior += stats.multivariate_normal.logpdf(
        (z[:, 1:] - CENTER) * np.sqrt(precision)[:, None], cov=np.linalg.inv(MATRIX)
    )
    return {"coef": z[:, 1:], "noise_precision": precision}, log_prior + z[:, 0], jacobian


def determinant(m):
    return m[..., 0, 0] * m[..., 1, 1] - m[..., 0, 1] ** 2


def normal_2d(x, mean, precision):
    u, v = (x - mean).T
    distance = precision[..., 0, 0] * u**2 + 2 * precision[..., 0, 1] * u * v + precision[..., 1, 1] * v**2
    return (np.log(determinant(precision)) - distance) / 2 - np.log(2 * np.pi)


def wishart(z):
    """SciPy gives the constant. It would loop over the matrices for the rest."""
    a, b, s = np.exp(z[:, 0]), np.exp(z[:, 1]), z[:, 2]
    matrix = np.stack([a, a * s, a * s, a * s**2 + b], axis=1).reshape(-1, 2, 2)
    constant = stats.wishart.logpdf(np.eye(2), 6.5, np.linalg.inv(MATRIX)) + np.trace(MATRIX) / 2
    log_prior = constant + 1.75 * np.log(a * b) - (matrix * MATRIX).sum((1, 2)) / 2
    return matrix, log_prior, np.log(a * a * b)


def gaussian_wishart(z):
    precision, log_prior, jacobian = wishart(z)
    log_prior += normal_2d(z[:, 3:], CENTER, 0.7 * precision)
    return {"mean": z[:, 3:], "precision": precision}, log_prior, jacobian


def make_cases():
    rng = np.random.default_rng(0)
    trials, exposure = rng.integers(1, 9, N), rng.uniform(0.5, 2, N)
    scalars, vectors = rng.normal(1, 1, N), rng.normal(size=(N, 2)) @ NOISE
    table, outcomes = np.stack([1 - GRID, GRID], axis=1), rng.integers(0, 2, N)
    return {
        "Hypotheses": Case(
            c.Hypotheses(CHANCES, GRID),
            (table.T[outcomes],),
            0,
            lambda _: (GRID, np.log(CHANCES), np.zeros(3)),
            lambda _, likelihood: np.log(likelihood),
            lambda likelihood: ((table,), float(likelihood[0] == GRID[0])),
        ),
        "BetaBinomial": Case(
            c.BetaBinomial(2.5, 1.5),
            (rng.binomial(trials, 0.3), trials),
            1,
            beta,
            lambda p, k, n: stats.binom.logpmf(k, n, p),
            lambda k, n: ((n,), k),
        ),
        "DirichletCategorical": Case(
            c.DirichletCategorical([1.5, 2.0, 3.0]),
            (rng.integers(0, 3, N),),
            2,
            dirichlet,
            lambda p, k: np.log(p[:, k]),
        ),
        "DirichletMultinomial": Case(
            c.DirichletMultinomial([1.5, 2.0, 3.0]),
            (rng.multinomial(trials, CHANCES),),
            2,
            dirichlet,
            lambda p, counts: stats.multinomial.logpmf(counts, counts.sum(), p),
            lambda counts: ((counts.sum(),), counts),
        ),
        "GammaPoisson": Case(
            c.GammaPoisson(3.0, 2.0),
            (rng.poisson(3 * exposure), exposure),
            1,
            gamma,
            lambda rate, k, t: stats.poisson.logpmf(k, rate * t),
            lambda k, t: ((t,), k),
        ),
        "GammaExponential": Case(
            c.GammaExponential(3.0, 2.0), (exposure,), 1, gamma, lambda rate, x: stats.expon.logpdf(x, scale=1 / rate)
        ),
        "GaussianMean": Case(
            c.GaussianMean(0.5, 0.25, 4.0),
            (scalars,),
            1,
            lambda z: (z[:, 0], stats.norm.logpdf(z[:, 0], 0.5, 2), 0 * z[:, 0]),
            lambda mean, x: stats.norm.logpdf(x, mean, 0.5),
        ),
        "GaussianPrecision": Case(
            c.GaussianPrecision(3.0, 2.0, 0.5), (scalars,), 1, gamma, lambda t, x: stats.norm.logpdf(x, 0.5, t**-0.5)
        ),
        "GaussianGamma": Case(
            c.GaussianGamma(0.5, 0.7, 3.0, 2.0),
            (scalars,),
            2,
            gaussian_gamma,
            lambda v, x: stats.norm.logpdf(x, v["mean"], v["precision"] ** -0.5),
        ),
        "MultivariateGaussianMean": Case(
            c.MultivariateGaussianMean(CENTER, MATRIX, NOISE),
            (vectors,),
            2,
            lambda z: (z, normal_2d(z, CENTER, MATRIX), 0 * z[:, 0]),
            lambda mean, x: normal_2d(x, mean, NOISE),
        ),
        "MultivariateGaussianPrecision": Case(
            c.MultivariateGaussianPrecision(6.5, MATRIX, CENTER),
            (vectors,),
            3,
            wishart,
            lambda m, x: normal_2d(x, CENTER, m),
        ),
        "GaussianWishart": Case(
            c.GaussianWishart(CENTER, 0.7, 6.5, MATRIX),
            (vectors,),
            5,
            gaussian_wishart,
            lambda v, x: normal_2d(x, v["mean"], v["precision"]),
        ),
        "GaussianGammaRegression": Case(
            c.GaussianGammaRegression(CENTER, MATRIX, 3.0, 2.0),
            (np.column_stack([np.ones(N), exposure]), scalars),
            3,
            regression,
            lambda v, x, y: stats.norm.logpdf(y, v["coef"] @ x, v["noise_precision"] ** -0.5),
            lambda x, y: ((x,), y),
        ),
    }


CASES = make_cases()
QUICK = ("BetaBinomial", "GaussianGammaRegression")


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.quick] * (name in QUICK)) for name in CASES])
def case(request):
    return CASES[request.param]


@pytest.fixture
def cases():
    return CASES
