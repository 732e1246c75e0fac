"""Evidences that are estimated for many data sets at once, against sums over grids."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jbayes as jb
from jbayes._backend import Hosts
from jbayes._core.precision import precision_scope
from jbayes.errors import ConvergenceWarning, FitWarning
from jbayes.evidence import _batch_importance, _compute, _stack, _tails
from jbayes.evidence._reduced import reduce

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
COUNTS = jb.Model(w=dist.Normal(np.zeros(2), 1.0), y=lambda w, x: dist.Poisson(jnp.exp(w[0] + w[1] * x)))
# m is integrated out. Data well above 0 leave a mode at each sign of a.
SQUARE = jb.Model(a=dist.Normal(0.2, 1.0), m=lambda a: dist.Normal(a**2, 0.3), y=lambda m: dist.Normal(m, 1.0))


def counts(number):
    rng = np.random.default_rng(0)
    x = [rng.normal(size=rows) for rows in rng.integers(2, 12, number)]
    return x, [rng.poisson(np.exp(rng.normal(0, 0.7) + rng.normal(0, 0.5) * own)) for own in x]


def evidence_of_counts(x, y):
    axis, step = np.linspace(-6, 6, 241, retstep=True)
    log_rate = axis[:, None, None] + axis[:, None] * x
    likelihood = (y * log_rate - np.exp(log_rate) - special.gammaln(y + 1)).sum(-1)
    return special.logsumexp(likelihood + np.add.outer(*[stats.norm.logpdf(axis)] * 2)) + 2 * np.log(step)


def evidence_of_square(y):
    a, step = np.linspace(-6, 6, 2001, retstep=True)
    likelihood = stats.multivariate_normal(cov=np.eye(len(y)) + 0.09).logpdf(y - a[:, None] ** 2)
    return special.logsumexp(likelihood + stats.norm.logpdf(a, 0.2)) + np.log(step)


def estimated_together(batch):
    with precision_scope(np.float64):
        return _batch_importance.about_modes(KEY, batch, None, 0.005, Hosts.of(False))


def assert_standard_normal(z):
    assert abs(z.mean()) < 4 / np.sqrt(len(z))
    assert abs(z.std() - 1) < 4 / np.sqrt(2 * len(z))
    assert np.abs(z).max() < 4.5


def test_the_error_bars_of_ragged_data_sets_cover_and_a_bad_one_changes_no_other():
    x, y = counts(200)
    found = jb.evidence.compute(KEY, COUNTS.condition_each(x=x, y=y))
    assert found.methods == ("importance",) * 200
    assert found.reliable.all()
    assert found.se.max() < 0.005
    assert_standard_normal((found.log_evidence - list(map(evidence_of_counts, x, y))) / found.se)

    x[7] = np.full_like(x[7], np.inf)
    with pytest.warns(FitWarning, match=r"1 of 200 data sets \(7\)"):
        spoilt = jb.evidence.compute(KEY, COUNTS.condition_each(x=x, y=y))
    np.testing.assert_allclose(spoilt.log_evidence, np.where(np.arange(200) == 7, np.nan, found.log_evidence), 1e-12)
    assert (spoilt.methods[7], spoilt.reliable[7]) == (None, False)


def test_a_data_set_with_two_modes_gets_both_and_each_has_its_own_conjugate_summary():
    y = np.random.default_rng(0).normal(size=(16, 10)) + np.where(np.arange(16) % 4, -2, 6)[:, None]
    batch, expected = SQUARE.condition_each(y=y), list(map(evidence_of_square, y))
    found = jb.evidence.compute(KEY, batch)
    assert found.methods == ("quadrature", "importance", "importance", "importance") * 4
    assert found.integrated == ("m",)
    assert np.all(np.abs(found.log_evidence - expected) < 4 * found.se + 1e-9)
    # The data of either route are recognised as those of an exact evidence.
    exact = jb.evidence.compute(KEY, SQUARE.condition(a=0.0).condition_each(y=y))
    factors = jb.evidence.compare({"free": found, "fixed": exact}).log_bayes_factor("free", "fixed")[0]
    np.testing.assert_allclose(factors, found.log_evidence - exact.log_evidence)

    precise = jb.evidence.compute(KEY, batch, tolerance=1e-5)
    assert precise.method == "quadrature"
    np.testing.assert_allclose(precise.log_evidence, expected, atol=1e-5)


def test_a_skewed_posterior_in_many_dimensions_and_its_laplace_approximation():
    """Each log rate has its own count, so the evidence is a product of integrals in one dimension."""
    y = np.random.default_rng(0).poisson(1.0, (16, 36))
    model = jb.Model(w=dist.Normal(np.zeros(36), 1.0), y=lambda w: dist.Poisson(jnp.exp(w)))
    batch, (w, step) = model.condition_each(y=y), np.linspace(-8, 8, 1601, retstep=True)
    logs = stats.poisson.logpmf(y[..., None], np.exp(w)) + stats.norm.logpdf(w)
    found = jb.evidence.compute(KEY, batch)
    assert found.method == "importance"
    assert found.se.max() < 0.005
    z = (found.log_evidence - (special.logsumexp(logs, -1) + np.log(step)).sum(1)) / found.se
    assert abs(z.mean()) < 4 / np.sqrt(16)
    assert np.abs(z).max() < 4

    rate = special.lambertw(np.exp(y)).real
    peaks = stats.poisson.logpmf(y, rate) - np.log(rate) ** 2 / 2 - np.log1p(rate) / 2
    approximate = jb.evidence.compute(KEY, batch, method="laplace")
    np.testing.assert_allclose(approximate.log_evidence, peaks.sum(1), atol=1e-5)
    assert approximate.method == "laplace"


def outliers(size, count):
    """Each observation may be an outlier, which leaves its location a low tail as wide as the prior."""
    y, labels = np.random.default_rng(0).normal(size=(count, size)), dist.Categorical(np.array([0.98, 0.02]))
    model = jb.Model(
        m=dist.Normal(np.zeros(size), 30.0),
        y=lambda m: dist.MixtureSameFamily(labels, dist.Normal(m[:, None] * np.array([1, 0]), np.array([1.0, 30.0]))),
    )
    exact = np.log(0.98 * stats.norm.pdf(y, 0, np.hypot(30, 1)) + 0.02 * stats.norm.pdf(y, 0, 30)).sum(1)
    return model.condition_each(y=y), exact


@pytest.mark.parametrize("size", [3, 5])
def test_weights_with_a_heavy_tail_give_no_estimate_that_is_too_low(size):
    batch, exact = outliers(size, 32)
    found = estimated_together(batch)
    z = np.array([(own["log_evidence"] - exact[index]) / own["se"] for index, own in found.items() if own])
    assert abs(z.sum()) <= 4 * np.sqrt(len(z))
    assert np.all(np.abs(z) < 4)
    assert len(z) < len(found)


@pytest.mark.parametrize(("index", "size", "heavy"), [(0.3, 3, True), (0.1, 3, False), (0.3, 24, False)])
def test_the_tail_index_of_the_weights_counts_in_few_dimensions(index, size, heavy):
    """Pareto weights, and probes that find nothing, as where the tail lies along no coordinate."""
    rng = np.random.default_rng(0)
    weights = _batch_importance._Weights.of(rng.exponential(index, 20_000), rng.uniform(0, 2, 20_000))
    assert _tails.has_heavy_tail(weights.estimate, weights.logs, np.full((2, size * _tails.LINES * 64), -1e9)) == heavy


@pytest.mark.parametrize("size", [3, 5])
def test_a_single_target_with_a_heavy_tail_gets_its_exact_evidence(size):
    batch, exact = outliers(size, 2)
    for index in range(2):
        found = jb.evidence.compute(KEY, batch[index])
        assert found.reliable
        assert found.log_evidence == pytest.approx(exact[index], abs=4 * found.se)
    with pytest.warns(ConvergenceWarning, match="seldom meet|too uneven"):
        assert not jb.evidence.compute(KEY, batch[0], method="importance").reliable


def test_a_data_set_with_a_heavy_tail_gets_no_importance_sampling_of_its_own(monkeypatch):
    y = np.random.default_rng(0).poisson(3.0, (2, 4))
    batch = jb.Model(w=dist.Normal(np.zeros(4), 1.0), y=lambda w: dist.Poisson(jnp.exp(w))).condition_each(y=y)
    monkeypatch.setattr(_compute, "about_modes", lambda *_: {1: None})
    assert jb.evidence.compute(KEY, batch).methods == ("importance", "bridge")


def test_the_error_bars_cover_where_a_scale_is_skewed_and_its_location_has_a_heavy_tail():
    y = np.random.default_rng(0).normal(size=(200, 5))
    model = jb.Model(m=dist.Cauchy(0.0, 10.0), sd=dist.HalfCauchy(2.0), y=lambda m, sd: dist.Normal(m, sd))
    # The location is y's mean plus z times its standard error.
    (z, z_step), (log_sd, step) = np.linspace(-8, 8, 161, retstep=True), np.linspace(-5, 6, 221, retstep=True)
    sd, means, squares = np.exp(log_sd)[:, None], y.mean(1)[:, None, None], 5 * y.var(1)[:, None, None]
    logs = stats.cauchy.logpdf(means + z * sd / 5**0.5, 0, 10) + stats.halfcauchy.logpdf(sd, 0, 2)
    logs -= (z**2 + squares / sd**2) / 2 + 3 * np.log(sd) + 2.5 * np.log(2 * np.pi) + np.log(5) / 2
    exact = special.logsumexp(logs, (1, 2)) + np.log(z_step * step)
    found = {index: own for index, own in estimated_together(model.condition_each(y=y)).items() if own}
    assert len(found) > 180
    assert_standard_normal(np.array([(own["log_evidence"] - exact[k]) / own["se"] for k, own in found.items()]))


def test_a_proposal_that_has_left_the_mode_gives_no_estimate(monkeypatch):
    """So far out, and so narrow, rounding makes its weights all equal."""
    fitted = _batch_importance._fitted

    def astray(*arguments):
        proposal = fitted(*arguments)
        return proposal._replace(center=proposal.center + 60, root=1e-20 * proposal.root)

    monkeypatch.setattr(_batch_importance, "_fitted", astray)
    x, y = np.ones((2, 16, 3))
    assert estimated_together(COUNTS.condition_each(x=x, y=y)) == {}


def test_each_mapped_program_lowers_for_cuda(lowers_for_cuda):
    y, keys = np.ones((3, 10)), np.zeros((3, 2), np.uint32)
    with precision_scope(np.float64):
        reduced = reduce(COUNTS.condition(x=y[0], y=y[0]))

    def stages(reduced, y, keys):
        def mapped(function, *arguments):
            return _stack._mapped(function, 3, reduced, {"y": y}, arguments)

        points = mapped(_batch_importance._candidates, keys)[0]
        modes = mapped(_batch_importance.nearest_mode, points[:, 0])
        fitted = mapped(_batch_importance._refitted, keys, mapped(_batch_importance._fitted, keys, modes))
        weights = mapped(_batch_importance._log_weights, keys, fitted, jnp.arange(3))
        return weights, mapped(_batch_importance.along_lines, fitted, modes), mapped(_batch_importance._data)

    leaves, structure = jax.tree.flatten(reduced)
    lowers_for_cuda(lambda y, keys, *leaves: stages(structure.unflatten(leaves), y, keys), y, keys, *leaves)
