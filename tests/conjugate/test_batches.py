"""Batches, derivatives and bad input."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from jbayes import conjugate as c
from jbayes.errors import DataError, FitWarning, MemoryLimitError, ModelError


@pytest.mark.slow
def test_batch_axes_of_prior_and_data_broadcast(case):
    priors = [case.prior, case.prior.update(*case.rows(0))]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *priors)[:, None]
    index = np.arange(12).reshape(3, 4)
    batch = stacked.update(*case.rows(index))
    assert batch.batch_shape == (2, 3)
    for i, j in np.ndindex(2, 3):
        jax.tree.map(
            lambda a, b: assert_allclose(a, b, 1e-12, 1e-14), batch[i, j], priors[i].update(*case.rows(index[j]))
        )


@pytest.mark.slow
def test_a_million_problems(no_compilation):
    rng = np.random.default_rng(0)
    trials = rng.integers(1, 50, (1_000_000, 1))
    successes = rng.binomial(trials, 0.3)
    posterior = c.BetaBinomial(1, 1).update(successes, trials)
    assert_allclose(posterior.log_evidence, -np.log(trials[:, 0] + 1), atol=1e-12)
    assert_allclose(posterior.mean, (successes + 1)[:, 0] / (trials + 2)[:, 0])
    with no_compilation():
        c.BetaBinomial(2, 3).update(trials - successes, trials)


@pytest.mark.slow
def test_a_bad_problem_is_flagged_and_spoils_no_other():
    counts = np.array([[1, 2], [3, -1], [0, 5.0]])
    with pytest.warns(FitWarning, match=r"problems are NaN: 1\. counts\[1, 1\] is -1"):
        posterior = c.GammaPoisson(1, 1).update(counts).update(counts[0])
    assert_array_equal(posterior.valid, [True, False, True])
    assert_allclose(posterior.mean, [7 / 5, np.nan, 9 / 5])
    assert_allclose(posterior.interval(0.9), stats.gamma([7, np.nan, 9], scale=1 / 5).interval(0.9))
    draws = posterior.sample(jax.random.key(0), 5)
    assert_array_equal(np.isnan(draws), np.repeat([[False], [True], [False]], 5, axis=1))
    assert not jax.jit(lambda x: c.GammaPoisson(1, 1).update(x).valid)(counts[1])


@pytest.mark.slow
def test_a_batch_of_regressions_predicts_as_each_does():
    rng = np.random.default_rng(0)
    batch = c.GaussianGammaRegression(rng.normal(size=(4, 2)), 1, 3, [1, 2, 3, 4])
    x = rng.normal(size=(5, 2))
    found = batch.predictive(x)
    for index in range(4):
        own = batch[index].predictive(x)
        assert_allclose([found.mean[index], found.std[index]], [own.mean, own.std])
        assert_allclose(np.array(found.interval(0.9))[:, index], own.interval(0.9))
    draws = found.sample(jax.random.key(0), 2000)
    assert draws.shape == (4, 2000, 5)
    standard = (draws - found.mean[:, None]) / found.std[:, None] * np.sqrt(6 / 4)
    assert stats.kstest(standard.ravel(), stats.t(6).cdf).pvalue > 1e-4


RANK_ONE = np.array([[1.0, 2.0], [1.0, 3.5], [1.0, -1.0]])
SMOOTH = {
    "beta": lambda t: c.BetaBinomial(t[0], t[1]).update([1, 0, 1], weights=t),
    "poisson": lambda t: c.GammaPoisson(t[0], t[1]).update([0, 3, 1], exposure=t),
    "equal data": lambda t: c.GaussianGamma(0.0, t[0], t[1], 1.0).update(t[np.array([2, 2])]),
    "one vector": lambda t: c.GaussianWishart([0, 0], t[0], 3 + t[1], t[1:]).update(t[:2] ** 2),
    "vector mean": lambda t: c.MultivariateGaussianMean(t[:2], t[1:], t[0]).update(RANK_ONE * t[2]),
    "constant column": lambda t: c.GaussianGammaRegression([0, 0], t[0], t[1], 1).update(RANK_ONE * t[2], t),
    "merged": lambda t: (prior := c.GaussianGammaRegression([0, 0], 1, 1, 1)).update(
        prior.statistics(RANK_ONE * t[2], t) + prior.statistics(t[:2], 1.0)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMOOTH)
def test_gradients_match_differences_even_at_deficient_rank(name):
    def total(t):
        return sum(leaf.sum() for leaf in jax.tree.leaves(SMOOTH[name](t)))

    point = np.array([0.7, 1.9, 1.3])
    with jax.enable_x64():
        found = jax.jit(jax.grad(total))(point)
    assert_allclose(found, [(total(point + h) - total(point - h)) / 2e-5 for h in 1e-5 * np.eye(3)], rtol=1e-6)


@pytest.mark.slow
def test_second_derivatives_in_the_data_at_deficient_rank():
    def evidence(scale):
        return c.GaussianGammaRegression([0, 0], 1, 2, 1).update(RANK_ONE * scale, [1, 0, 2]).log_evidence

    with jax.enable_x64():
        found = jax.jit(jax.jacfwd(jax.jacfwd(evidence)))(2.0)
    assert found == pytest.approx((evidence(2.001) - 2 * evidence(2.0) + evidence(1.999)) / 1e-6, rel=1e-5)


@pytest.mark.slow
def test_follows_single_precision_under_jit_and_vmap():
    x = np.random.default_rng(0).normal(size=(4, 9))
    prior = c.GaussianGamma(0, 1, 2, 3)
    traced = jax.jit(jax.vmap(lambda row: prior.update(row).interval(0.9)["precision"]))(x)
    assert traced[0].dtype == np.float32
    assert_allclose(np.transpose(traced), [prior.update(row).interval(0.9)["precision"] for row in x], rtol=2e-5)


COIN, LINE = c.BetaBinomial(1, 1), c.GaussianGammaRegression([0, 0], 1, 1, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: c.BetaBinomial(1, [2, 0]), r"b\[1\] is 0"),
        (lambda: c.BetaBinomial([1, 1, 1], [2, 2]), r"a \(3,\), b \(2,\)"),
        (lambda: c.GammaPoisson(np.inf, 1), "shape is inf"),
        (lambda: c.GaussianGamma(np.nan, 1, 1, 1), "location is nan"),
        (lambda: c.DirichletCategorical(1.0), "2 or more categories"),
        (lambda: c.Hypotheses([0.5, 0.6]), "sum of probabilities is 1.1"),
        (lambda: c.Hypotheses([1.5, -0.5]), r"probabilities\[1\] is -0.5"),
        (lambda: c.GaussianWishart([0, 0], 1, 1, 1), "dof is 1.0.*above 1"),
        (lambda: c.GaussianWishart([0, 0], 1, 3, [[1, 2], [2, 1]]), "scatter is not positive definite"),
        (lambda: c.GaussianWishart([0, 0], 1, 3, [[1, 0.5], [0, 1]]), r"scatter\[0, 1\].*symmetric"),
        (lambda: c.GaussianWishart([0, 0], 1, 3, np.eye(3)), r"scatter has shape \(3, 3\).*2, 2"),
        (lambda: COIN.update([0, 2]), r"successes\[1\] is 2.*trials"),
        (lambda: COIN.update([0.5]), r"successes\[0\] is 0.5.*whole"),
        (lambda: COIN.update(1, trials=2.5), r"trials\[0\] is 2.5"),
        (lambda: COIN.update([[1], [0], [1]], trials=[1, 2, 3]), r"trials has shape \(3,\)"),
        (lambda: COIN.update(["heads"]), "successes must hold real numbers"),
        (lambda: COIN.interval(95), "level is 95"),
        (lambda: COIN.predictive(-1), "trials is -1"),
        (lambda: COIN.predictive(1e9).interval(), "up to 10,000,000 trials"),
        (lambda: COIN.sample(0), "key must be"),
        (lambda: COIN.update(c.GammaPoisson(1, 1).statistics(1)), "statistics of GammaPoisson, not of BetaBinomial"),
        (lambda: COIN.statistics(1) + c.GammaPoisson(1, 1).statistics(1), "statistics of GammaPoisson"),
        (lambda: COIN.update(COIN.statistics(1), weights=2), "Statistics go alone"),
        (lambda: c.bayes_factor(1.5, COIN, [1, 1]), "point is not a value"),
        (lambda: c.DirichletCategorical([1, 1, 1]).update([0, 3]), r"labels\[1\] is 3.*0 to 2"),
        (lambda: c.DirichletMultinomial([1, 1, 1]).update([1, 2]), r"counts has shape \(2,\)"),
        (lambda: c.GammaPoisson(1, 1).update(2, exposure=0), "no exposure"),
        (lambda: c.GammaExponential(1, 1).update([1, -2]), r"x\[1\] is -2"),
        (lambda: c.GaussianGamma(0, 1, 1, 1).update([1e200, -1e200]), "overflowed"),
        (lambda: c.Hypotheses([0.5, 0.5, 0]).update([0, 0, 1]), "impossible under every hypothesis"),
        (lambda: c.Hypotheses([0.5, 0.5, 0]).update([1, -1, 1]), r"likelihood\[0, 1\] is -1"),
        (lambda: LINE.update(RANK_ONE, np.zeros((3, 1))), r"y has shape \(3, 1\)"),
        (lambda: LINE.predictive(np.zeros((4, 3))), r"x has shape \(4, 3\)"),
        (lambda: LINE.log_density([0, 0]), "keys .*noise_precision"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(DataError, match=message):
        call()


def test_refusals():
    with pytest.raises(MemoryLimitError, match="num_draws"):
        COIN.sample(jax.random.key(0), 10**13)
    with pytest.raises(MemoryLimitError, match="batch of shape"):
        c.BetaBinomial(np.ones((10**6, 1)), 1).log_density(np.full(10**6, 0.5))
    with pytest.raises(ModelError, match="conjugate pair"):
        c.bayes_factor(0.5, 1.0, [1])
    with pytest.raises(TypeError, match=r"data of BetaBinomial are \(successes, trials\)"):
        COIN.update(3, n=10)
    with pytest.raises(TypeError, match="no batch axes"):
        list(COIN)
