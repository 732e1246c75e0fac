"""Quadrature and estimated evidences, against known values, and the honesty of their errors."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

import jbayes as jb
from bench import plain_models
from jbayes._core import variates
from jbayes.errors import ConvergenceWarning, DataError, ModelError
from jbayes.evidence import _importance, _modes, _smc
from jbayes.evidence._reduced import _mode_from, reduce

KEY = jax.random.key(0)


def log_area(density, low=-30, high=30):
    grid = np.linspace(low, high, 600_001)
    return np.log(integrate.trapezoid(density(grid), grid))


def mixed(size):
    """An orthogonal matrix that hides that a model is a product of one-dimensional ones."""
    return stats.ortho_group(size, seed=size).rvs()


def skewed(size):
    counts = np.arange(size) % 5
    model = jb.Model(w=dist.Normal(np.zeros(size), 1.0), y=lambda w, Q: dist.Poisson(jnp.exp(Q @ w)))
    logs = [log_area(lambda t, n=n: stats.norm.pdf(t) * stats.poisson.pmf(n, np.exp(t)), -9, 6) for n in range(5)]
    return model.condition(Q=mixed(size), y=counts), np.array(logs)[counts].sum()


def kinked():
    y = np.array([0.1, -2.0, 0.5, 4.0, 0.0, 1.0])
    model = jb.Model(w=dist.Laplace(np.zeros(6), 1.0), y=lambda w: dist.StudentT(5.0, w, 1.0))
    return model.condition(y=y), sum(log_area(lambda t, v=v: stats.laplace.pdf(t) * stats.t(5).pdf(v - t)) for v in y)


def many_modes():
    """Sixteen modes of unequal mass."""
    y = np.array([2.0, 3.0, 1.5, 4.0])
    model = jb.Model(w=dist.Normal(np.full(4, 0.3), 1.5), y=lambda w: dist.Normal(w**2, 0.3))
    logs = [log_area(lambda t, v=v: stats.norm(0.3, 1.5).pdf(t) * stats.norm(t**2, 0.3).pdf(v)) for v in y]
    return model.condition(y=y), sum(logs)


def close(result, truth, method, most_se=0.05):
    assert (result.method, result.reliable) == (method, True), result
    assert 0 < result.se < most_se
    assert abs(result.log_evidence - truth) < 4 * result.se, (result, truth)


def assert_honest_errors(build, method, asked):
    target, truth = build()
    results = [jb.evidence.compute(jax.random.key(seed), target, method=asked, tolerance=0.05) for seed in range(100)]
    assert {result.method for result in results} == {method}
    errors, ses = np.transpose([(result.log_evidence - truth, result.se) for result in results])
    assert np.sum(np.abs(errors) < 2 * ses) >= 88
    assert 1 / 1.5 < ses.mean() / np.sqrt(np.mean(errors**2)) < 1.5


@pytest.mark.slow
def test_the_errors_are_honest_over_100_seeds():
    """``make validate`` does the same for the slower methods."""
    assert_honest_errors(lambda: skewed(5), "importance", None)


@pytest.mark.slow
def test_several_modes_are_noticed():
    target, truth = many_modes()
    close(jb.evidence.compute(KEY, target), truth, "smc")
    with pytest.warns(ConvergenceWarning, match="not reliable. The chains have not converged"):
        assert not jb.evidence.compute(KEY, target, method="bridge").reliable


@pytest.mark.slow
@pytest.mark.parametrize(("size", "asked", "method"), [(60, None, "bridge"), (20, "smc", "smc")])
def test_many_dimensions(size, asked, method):
    target, truth = skewed(size)
    close(jb.evidence.compute(KEY, target, method=asked), truth, method)


@pytest.mark.slow
def test_given_draws_fit_the_proposal_and_new_data_compile_nothing(no_compilation):
    target, truth = skewed(5)
    draws = jb.sample(KEY, target)
    close(jb.evidence.compute(KEY, target, draws=draws), truth, "bridge")
    close(jb.evidence.compute(KEY, target, draws=dict(draws), method="importance"), truth, "importance", 0.006)
    jb.evidence.compute(KEY, target)
    with no_compilation():
        jb.evidence.compute(KEY, target.condition(y=[3, 1, 4, 1, 5]))


def test_the_laplace_approximation_keeps_its_constants():
    """Along each hidden axis the mode solves n = t + exp(t), and the curvature there is 1 + exp(t)."""
    counts = np.arange(5)
    modes = counts - special.lambertw(np.exp(counts)).real
    heights = stats.norm.logpdf(modes) + stats.poisson.logpmf(counts, np.exp(modes))
    expected = np.sum(heights + np.log(2 * np.pi / (1 + np.exp(modes))) / 2)
    assert jb.evidence.compute(KEY, skewed(5)[0], method="laplace").log_evidence == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_pima(published):
    known, (x, y) = published["pima"]["computed"], plain_models.load("G3").args
    model = jb.Model(
        w=lambda tau, x: dist.Normal(jnp.zeros(x.shape[1]), tau**-0.5), y=lambda w, x: dist.Bernoulli(logits=x @ w)
    )
    for tau in (0.01, 1):
        for index, columns in enumerate((5, 6)):
            target, answers = model.condition(x=x[:, :columns], y=y, tau=float(tau)), known[f"tau={tau}"]
            assert jb.evidence.compute(KEY, target).log_evidence == pytest.approx(
                answers["log_evidence"][index], abs=0.02
            )
            laplace = jb.evidence.compute(KEY, target, method="laplace")
            assert laplace.log_evidence == pytest.approx(answers["laplace_at_mode"][index], abs=1e-4)
            assert (laplace.method, np.isnan(laplace.se)) == ("laplace", True)


@pytest.mark.slow
def test_pumps(published):
    result = jb.evidence.compute(KEY, plain_models.load("pumps").target())
    assert (result.method, result.integrated) == ("quadrature", ("theta",))
    assert result.log_evidence == pytest.approx(published["pumps"]["computed"]["log_evidence"], abs=1e-5)


@pytest.mark.quick
def test_the_regression_hierarchy_equals_its_own_quadrature():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 3))
    y = 1e6 * (x[:, 0] + rng.normal(size=40))
    results = {"general": jb.evidence.compute(KEY, jb.regression.target(x, y)), "own": jb.regression.integrate(x, y)}
    assert results["general"].method == "quadrature"
    assert jb.evidence.compare(results).log_bayes_factor("general", "own")[0] == pytest.approx(0, abs=1e-5)


@pytest.mark.slow
def test_quadrature_over_modes_that_are_far_apart_for_their_width():
    model = jb.Model(w=dist.Normal(1.0, 3.0), y=lambda w: dist.Normal(w**2, 0.01))
    result = jb.evidence.compute(KEY, model.condition(y=9.0))
    assert result.method == "quadrature"
    expected = log_area(lambda t: stats.norm(1, 3).pdf(t) * stats.norm(t**2, 0.01).pdf(9), -4, 4)
    assert result.log_evidence == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
def test_an_angle_whose_mode_is_on_the_seam():
    y = np.array([3.0, -3.1, 2.9, -2.8])
    target = jb.Model(mu=dist.VonMises(0.0, 0.5), y=lambda mu: dist.VonMises(mu, 2.0)).condition(y=y)
    resultant = abs(0.5 + 2 * np.exp(1j * y).sum())
    truth = np.log(special.i0(resultant) / special.i0(0.5)) - 4 * np.log(2 * np.pi * special.i0(2))
    close(jb.evidence.compute(KEY, target), truth, "bridge")
    close(jb.evidence.compute(KEY, target, method="smc"), truth, "smc")


@pytest.mark.slow
def test_a_path_of_temperatures_that_is_cut_for_memory_gives_the_same_estimate(monkeypatch):
    def cut(*arguments):
        tuning, path = whole(*arguments)
        return tuning, path._replace(length=np.int32(2))

    target, whole = many_modes()[0], _smc._first_tuning
    expected = jb.evidence.compute(KEY, target, method="smc", tolerance=1)
    monkeypatch.setattr(_smc, "_first_tuning", cut)
    assert jb.evidence.compute(KEY, target, method="smc", tolerance=1).log_evidence == expected.log_evidence
    monkeypatch.setattr(_smc, "_MOST_STAGES", 3)
    with pytest.warns(ConvergenceWarning, match="did not reach the posterior"):
        assert np.isnan(jb.evidence.compute(KEY, target, method="smc").log_evidence)


@pytest.mark.slow
def test_a_bare_log_density_with_two_modes():
    def log_density(v):
        return jnp.logaddexp(-8 * jnp.sum((v["x"] - 1.5) ** 2), -2 * jnp.sum((v["x"] + 2) ** 2) - 2)

    result = jb.evidence.compute(KEY, jb.from_log_density(log_density, {"x": np.zeros(4)}))
    close(result, np.log((np.pi / 8) ** 2 + (np.pi / 2) ** 2 / np.e**2), "smc", 0.1)
    assert result.improper == ()


@pytest.mark.slow
def test_a_count_that_cannot_be_summed_out():
    model = jb.Model(n=dist.Poisson(20.0), s=dist.LogNormal(0.0, 0.5), y=lambda n, s: dist.Normal(n, s))
    n, y = np.arange(80), np.array([26.0, 27.5, 25.0])
    s = np.linspace(0.02, 12, 4000)[:, None]
    joint = stats.poisson.pmf(n, 20) * stats.lognorm(0.5).pdf(s) * stats.norm.pdf(y[:, None, None], n, s).prod(0)
    close(jb.evidence.compute(KEY, model.condition(y=y)), np.log(integrate.trapezoid(joint.sum(1), s[:, 0])), "smc")


@pytest.mark.slow
def test_a_mixture_counts_both_orders_of_its_components():
    y = np.r_[np.linspace(-4, -2, 6), np.linspace(2, 4, 6)]
    model = jb.Model(
        mu=dist.Normal(np.zeros(2), 3.0),
        p=dist.Beta(1.0, 1.0),
        z=lambda p: dist.Bernoulli(p).expand([12]),
        y=lambda mu, z: dist.Normal(mu[z], 1.0),
    )
    labels = np.arange(4096)[:, None] >> np.arange(12) & 1
    counts = labels.sum(1)
    logs = special.betaln(counts + 1, 13 - counts) + stats.norm.logpdf(y).sum()
    for side in (labels, 1 - labels):
        logs += (side @ y) ** 2 / (side.sum(1) + 1 / 9) / 2 - np.log1p(9 * side.sum(1)) / 2
    for method, rest in ((None, "exact"), ("quadrature", "quadrature")):
        result = jb.evidence.compute(KEY, model.condition(y=y), method=method)
        assert (result.method, result.log_evidence) == (rest, pytest.approx(special.logsumexp(logs), abs=1e-5))
    close(jb.evidence.compute(KEY, model.condition(y=y), method="smc"), special.logsumexp(logs), "smc")


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "smc"])
def test_an_improper_posterior_is_not_given_a_trusted_evidence(method):
    model = jb.Model(a=jb.flat(), b=jb.flat(), y=lambda a, b: dist.Logistic(a + b, 1.0))
    with pytest.warns(ConvergenceWarning, match="not reliable"):
        assert not jb.evidence.compute(KEY, model.condition(y=[0.0, 1.0]), method=method).reliable


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (dict(method="nested"), DataError, "method must be one of"),
        (dict(method="exact"), ModelError, "w cannot be integrated out exactly"),
        (dict(method="quadrature"), ModelError, "up to 3 dimensions, but 5"),
        (dict(tolerance=0), DataError, "tolerance"),
        (dict(method="smc", draws={}), DataError, "no use for draws"),
        (dict(draws={"w": np.zeros((2, 10, 5))}), DataError, "256 or more"),
        (dict(draws={}), DataError, "lacks w"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jb.evidence.compute(KEY, skewed(5)[0], **arguments)


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    target = skewed(5)[0]

    def everything(key, y):
        reduced, key = reduce(target.condition(y=y)), variates.as_key(key)
        mode = _mode_from(reduced, _modes._candidates(key, reduced, 1, True)[0])
        weights = _importance._rounds(key, reduced, _importance.Proposal(mode.position, mode.root), 0, 2, np.True_)
        kernel, population = jb.mcmc.independence(), _smc._begin(key, 0, reduced)
        tuning, path = _smc._first_tuning(kernel, reduced, population)
        return weights, _smc._temper(kernel, reduced, population, tuning, path, np.True_, np.int32(2))[0].log_evidence

    lowers_for_cuda(everything, jax.random.PRNGKey(0), np.arange(5))
