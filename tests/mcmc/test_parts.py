import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jbayes as jb
from jbayes.mcmc import StudentTMixture, accept_finite, metropolis
from jbayes.mcmc._acceptance import acceptance_probability
from jbayes.mcmc._integrator import IntegratorState, leapfrog
from jbayes.mcmc._metric import Metric
from jbayes.models import unconstrained


@pytest.mark.parametrize("mixture", [StudentTMixture(0.3), StudentTMixture(0.2, 8, 3.0, normal_core=False)])
def test_the_student_t_mixture_draws_from_its_density(mixture):
    rng, zero, dof = np.random.default_rng(0), np.zeros(3), mixture.dof
    points = mixture.draw(rng.normal(size=(3, 20_000)), rng.random((mixture.num_uniforms, 20_000)))
    square, weight = (points**2).sum(0), mixture.weight
    core = stats.multivariate_normal(zero) if mixture.normal_core else stats.multivariate_t(zero, df=dof)
    heavy = stats.multivariate_t(zero, mixture.width**2 * np.eye(3), df=dof)
    expected = np.log((1 - weight) * core.pdf(points.T) + weight * heavy.pdf(points.T))
    np.testing.assert_allclose(mixture.log_density(square, 3), expected, rtol=1e-10)

    inner, outer = stats.chi2(3) if mixture.normal_core else stats.f(3, dof, scale=3), stats.f(3, dof, scale=3)
    uniform = (1 - weight) * inner.cdf(square) + weight * outer.cdf(square / mixture.width**2)
    assert stats.kstest(uniform, "uniform").pvalue > 1e-3


def test_what_is_not_defined_is_rejected():
    log_ratio = jnp.array([jnp.nan, jnp.inf, -jnp.inf, 0.0, 3.0])
    new, info = jax.jit(metropolis)(jax.random.key(0), jnp.zeros(5), jnp.ones(5), log_ratio)
    assert new.tolist() == acceptance_probability(log_ratio).tolist() == [0, 0, 0, 1, 1]
    assert info.undefined.tolist() == [True, True, False, False, False]
    drawn = {"a": np.array([[1, np.nan, 1], [1, 1, 1]]), "b": np.array([1, 1, np.inf])}
    new, info = jax.jit(accept_finite)(jax.tree.map(np.zeros_like, drawn), drawn)
    assert (new["a"].tolist(), info.undefined.tolist()) == ([[1, 0, 0]] * 2, [False, True, True])


def test_leapfrog_follows_a_harmonic_oscillator():
    """Under the metric that is its covariance, a Gaussian's white position is x cos t + p sin t."""
    root, x, p = np.array([[2.0, 0.0], [3.0, 0.5]]), np.array([[1.0], [-0.5]]), np.array([[0.3], [0.7]])
    metric, precision = Metric(np.zeros(2), root, np.linalg.inv(root), (False, False)), np.linalg.inv(root @ root.T)

    def step(_, state):
        return leapfrog(lambda position: (jnp.zeros(1), -precision @ position), metric, state, 0.01)

    start = IntegratorState(root @ x, np.zeros(1), -precision @ root @ x, -x, p)
    end = jax.lax.fori_loop(0, 100, step, start)
    np.testing.assert_allclose(metric.inverse @ end.position, x * np.cos(1) + p * np.sin(1), atol=1e-4)


def test_a_gradient_computes_no_term_of_the_density():
    """HMC's inner loop would otherwise pay for each log, though only the ends of a trajectory need them."""
    model = jb.Model(w=dist.Cauchy(np.zeros(50), 1.0), y=lambda w: dist.Bernoulli(logits=w))
    density = functools.partial(unconstrained.log_density, model.condition(y=np.arange(50) % 2))
    value, gradient = (jax.jit(f).lower(jnp.ones(50)).as_text() for f in (density, jax.grad(density)))
    assert "log_plus_one" in value
    assert "log_plus_one" not in gradient
