"""What must hold for every pair."""

import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, special

from jbayes import conjugate as c
from jbayes.errors import DataError


def assert_close(found, expected, rtol=1e-10, atol=1e-12):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol, atol, equal_nan=False), found, expected)


def log_joint(case, z, data):
    value, log_prior, jacobian = case.prior_at(z)
    return value, log_prior + jacobian + sum(case.log_likelihood(value, *row) for row in zip(*data, strict=True))


def quadrature(case, data):
    """Nodes and log masses of the trapezoid rule around the mode, which a general optimiser finds."""
    if not case.size:
        return log_joint(case, None, data)

    def cost(z):
        return -log_joint(case, np.atleast_2d(z), data)[1]

    mode = optimize.minimize(lambda z: cost(z)[0], np.zeros(case.size)).x
    hessian = optimize.approx_fprime(mode, lambda z: optimize.approx_fprime(z, lambda z: cost(z)[0], 1e-4), 1e-4)
    root = np.linalg.cholesky(np.linalg.inv(np.atleast_2d(hessian)))
    t = np.linspace(-2.1, 2.1, 13) if case.size > 3 else np.linspace(-2.8, 2.8, 41)
    nodes = np.stack(np.meshgrid(*[t] * case.size), axis=-1).reshape(-1, case.size)
    value, logs = log_joint(case, mode + 1.6 * np.sinh(nodes) @ root.T, data)
    return value, logs + np.log(1.6 * np.cosh(nodes) * (t[1] - t[0]) * np.diag(root)).sum(1)


def test_every_pair_has_a_case(cases):
    exported = (getattr(c, name) for name in c.__all__)
    assert {t.__name__ for t in exported if isinstance(t, type) and issubclass(t, c.Conjugate)} == {*cases, "Conjugate"}


@pytest.mark.slow
def test_agrees_with_quadrature(case):
    data, new = case.rows(slice(1, None)), case.rows(0)
    posterior = case.prior.update(*data)
    value, logs = quadrature(case, data)
    mass, tolerance = special.softmax(logs), 2e-3 if case.size > 3 else 1e-6
    mean = jax.tree.map(lambda v: np.tensordot(mass, v, 1), value)
    std = jax.tree.map(lambda v, m: np.sqrt(np.tensordot(mass, (v - m) ** 2, 1)), value, mean)
    assert_close((posterior.mean, posterior.std), (mean, std), tolerance, 0)
    assert posterior.log_evidence == pytest.approx(special.logsumexp(logs), abs=tolerance)
    arguments, outcome = case.ask(*new)
    expected = np.log(mass @ np.exp(case.log_likelihood(value, *new)))
    assert posterior.predictive(*arguments).log_density(outcome) == pytest.approx(expected, abs=tolerance)


@pytest.mark.slow
def test_bayes_rule_and_the_bayes_factor_hold_at_any_point(case):
    posterior = case.prior.update(*case.data)
    values, log_prior, _ = case.prior_at(np.random.default_rng(1).normal(size=(3, case.size)))
    log_likelihood = sum(case.log_likelihood(values, *row) for row in zip(*case.data, strict=True))
    for index in range(3):
        point = jax.tree.map(lambda v, index=index: v[index], values)
        log_factor = log_likelihood[index] - posterior.log_evidence
        assert case.prior.log_density(point) == pytest.approx(log_prior[index], abs=1e-10)
        assert posterior.log_density(point) == pytest.approx(log_prior[index] + log_factor, abs=1e-9)
        assert c.bayes_factor(point, case.prior, *case.data).log_factor == pytest.approx(log_factor, abs=1e-9)


@pytest.mark.slow
def test_order_and_splitting_do_not_matter(case, no_compilation):
    whole = case.prior.update(*case.data)
    case.prior.update(case.prior.statistics(*case.data) + case.prior.statistics(*case.rows(slice(0))))
    case.prior.update(*case.rows(slice(0)))
    for seed in range(10):
        rng = np.random.default_rng(seed)
        parts = [case.rows(index) for index in np.split(rng.permutation(13), np.sort(rng.integers(0, 14, 3)))]
        with no_compilation():
            posterior = case.prior
            for part in parts:
                posterior = posterior.update(*part)
            merged = case.prior.update(sum(case.prior.statistics(*part) for part in parts[::-1]))
        assert_close(posterior, whole)
        assert_close(merged, whole)


def test_no_data_give_the_prior(case):
    for posterior in (case.prior.update(*[[]] * len(case.data)), case.prior.update(*case.data, weights=0)):
        jax.tree.map(assert_array_equal, posterior, case.prior)
        assert posterior.log_evidence == 0


def test_weights_are_repeated_rows(case):
    weights = np.array([1, 2, 0, 3, 1, 1])
    weighted = case.prior.update(*case.rows(slice(6)), weights=weights)
    assert_close(weighted, case.prior.update(*case.rows(np.repeat(np.arange(6), weights))))


def test_one_observation_needs_no_axis(case):
    assert_close(case.prior.update(*case.rows(4)), case.prior.update(*case.rows(slice(4, 5))))


def test_bad_data_and_weights_are_named(case):
    spoilt = case.data[0].astype(float)
    spoilt[5] = np.nan
    with pytest.raises(DataError, match=r"\w\[5.*\] is nan"):
        case.prior.update(spoilt, *case.data[1:])
    with pytest.raises(DataError, match=r"weights\[1\] is -1"):
        case.prior.update(*case.rows(slice(2)), weights=[1, -1])
    with pytest.raises(DataError, match=r"weights has shape \(13, 1\)"):
        case.prior.update(*case.data, weights=np.ones((13, 1)))


def test_results_print_pickle_and_are_immutable(case):
    posterior = pickle.loads(pickle.dumps(case.prior.update(*case.data)))
    assert_close(posterior, case.prior.update(pickle.loads(pickle.dumps(case.prior.statistics(*case.data)))))
    assert f"log evidence {posterior.log_evidence:.5g}" in repr(posterior)
    assert all(leaf.dtype == np.float64 for leaf in jax.tree.leaves(posterior))
    with pytest.raises(AttributeError, match="immutable"):
        posterior.log_evidence = 0


@pytest.mark.slow
def test_everything_traces_and_lowers_for_cuda(case, lowers_for_cuda):
    arguments, outcome = case.ask(*case.rows(0))

    def everything(prior, *data):
        statistics = prior.statistics(*data)
        posterior = prior.update(statistics + statistics)
        predictive, key = posterior.predictive(*arguments), jax.random.key(0)
        summaries = [(law.std, law.quantile(0.1), law.sample(key, 2)) for law in (posterior, predictive)]
        factor = c.bayes_factor(posterior.mean, prior, statistics)
        return summaries, posterior.log_density(posterior.mean), predictive.log_density(outcome), factor

    lowers_for_cuda(everything, case.prior, *case.data)
