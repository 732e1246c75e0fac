"""Families that tend to a limit keep their digits on the way there. The oracle is the textbook formula in mpmath."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jbayes as jb

FACTOR = np.array([[2.0, 0.0], [1.0, 0.5]])


def multisets(a, k):
    return mp.loggamma(a + k) - mp.loggamma(a) - mp.loggamma(k + 1)


def negative_binomial(c, mean=3, k=7):
    return multisets(c, k) + c * mp.log(c / (c + mean)) + k * mp.log(mean / (c + mean))


def two_urns(c):
    return multisets(c / 4, 3) + multisets(3 * c / 4, 6) - multisets(c, 9)


def student(c, square, size):
    constant = mp.loggamma((c + size) / 2) - mp.loggamma(c / 2) - size * mp.log(mp.pi * c) / 2
    return constant - (c + size) / 2 * mp.log(1 + square / c)


CASES = {
    "logits": (lambda c: dist.NegativeBinomialLogits(c, jnp.log(3 / c)), 7, negative_binomial),
    "probs": (lambda c: dist.NegativeBinomialProbs(c, 3 / (3 + c)), 7, negative_binomial),
    "mean": (lambda c: dist.NegativeBinomial2(3.0, c), 7, negative_binomial),
    "gamma-Poisson": (lambda c: dist.GammaPoisson(c, c / 3), 0, lambda c: negative_binomial(c, k=0)),
    "beta-binomial": (lambda c: dist.BetaBinomial(c / 4, 3 * c / 4, 9), 3, two_urns),
    "Dirichlet": (lambda c: dist.DirichletMultinomial(c * jnp.array([0.25, 0.75]), 9), [3, 6], two_urns),
    "t": (lambda c: dist.StudentT(c, 1.0, 2.0), 4.0, lambda c: student(c, 2.25, 1) - mp.log(2)),
    "two t": (lambda c: dist.MultivariateStudentT(c, jnp.zeros(2), FACTOR), [2.0, 2.0], lambda c: student(c, 5, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_density_and_its_slope(name):
    family, y, exact = CASES[name]
    target = jb.Model(x=jb.flat(), y=lambda x: family(jnp.exp(x))).condition(y=y)
    logs = np.array([-5.0, 0.0, 2.5, 3.5, 12.0, 25.0, 37.0, 60.0])
    with jax.enable_x64(True):
        found = jax.jit(jax.vmap(jax.value_and_grad(lambda x: target.log_density({"x": x}))))(logs)
    with mp.workdps(80):
        wanted = [[float(mp.diff(lambda x: exact(mp.exp(x)), x, order)) for x in logs] for order in (0, 1)]
    np.testing.assert_allclose(found, wanted, rtol=1e-10, atol=1e-10)


def test_a_chain_leaves_the_plateau_of_the_poisson_limit():
    y = np.array([1, 0, 0, 0, 0, 0, 0, 1, 0, 0, 2, 0])
    model = jb.Model(x=dist.Laplace(0.0, 2.0), y=lambda x: dist.NegativeBinomialLogits(jnp.exp(x), -1 - x))
    draws = jb.sample(jax.random.key(0), model.condition(y=y), init={"x": 37.0})
    grid = np.linspace(-12, 20, 3201)
    shape = np.exp(grid)[:, None]
    weights = stats.laplace.pdf(grid, 0, 2) * stats.nbinom.pmf(y, shape, shape / (shape + np.exp(-1))).prod(1)
    assert draws.converged
    error = draws["x"].std() / np.sqrt(1000)
    assert draws["x"].mean() == pytest.approx(np.average(grid, weights=weights), abs=4 * error)
