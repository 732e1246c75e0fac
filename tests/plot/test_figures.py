import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError

KEY = jax.random.key(0)
X = np.linspace(0, 1, 30)
Y = 2 * X + 0.3 * np.random.default_rng(0).normal(size=30)
ALPHA, BETA = 0.5, 9.0
PLAIN = dict(intercept=False, standardize=False)


@pytest.fixture(autouse=True)
def _render():
    """Text that matplotlib takes for broken mathematics fails only when it is drawn."""
    yield
    try:
        for number in plt.get_fignums():
            plt.figure(number).canvas.draw()
    finally:
        plt.close("all")


@pytest.fixture(scope="module")
def line():
    """A line through the origin, whose slope has this precision and mean."""
    precision = ALPHA + BETA * X @ X
    return jb.regression.fit(X, Y, alpha=ALPHA, beta=BETA, **PLAIN), precision, BETA * X @ Y / precision


@pytest.mark.quick
def test_bands_are_the_predictive_intervals(line):
    (fit, precision, slope), own = line, plt.subplots()[1]
    assert jb.plot.fit(fit, pd.Series(X, name=r"$\nosuch$"), Y, level=0.8, ax=own) is own
    np.testing.assert_allclose(own.lines[0].get_xydata(), np.c_[X, Y])
    np.testing.assert_allclose(own.lines[1].get_ydata(), slope * own.lines[1].get_xdata())
    for band, noise in zip(own.collections, (0, 1 / BETA), strict=True):
        x, y = band.get_paths()[0].vertices.T
        np.testing.assert_allclose(abs(y - slope * x), stats.norm.ppf(0.9) * np.sqrt(x**2 / precision + noise))


@pytest.mark.slow
def test_curves_bases_and_kernels(line):
    fit, precision, slope = line
    ends = [curve.get_ydata()[-1] for curve in jb.plot.curves(KEY, fit, X, num_draws=300).lines]
    assert stats.kstest(ends, "norm", (slope, precision**-0.5)).pvalue > 1e-3
    splines = jb.plot.basis(jb.basis.bspline(6), X).lines
    np.testing.assert_allclose(sum(curve.get_ydata() for curve in splines), 1)
    x, weight = jb.plot.equivalent_kernel(fit, 0.4, X).lines[1].get_data()
    np.testing.assert_allclose(weight, BETA * 0.4 * x / precision, atol=1e-12)
    assert len(jb.plot.fit(jb.gp.fit(X, Y), X).collections) == 2


@pytest.mark.slow
def test_updates_show_densities():
    prior = jb.conjugate.BetaBinomial(2, 2)
    for curve, shape in zip(jb.plot.update(prior, prior.update(7, trials=9)).lines, [(2, 2), (9, 4)], strict=True):
        np.testing.assert_allclose(curve.get_ydata(), stats.beta.pdf(curve.get_xdata(), *shape), rtol=0.005)
    x, density = jb.plot.update(jb.conjugate.DirichletCategorical([2, 3, 4]), index=1).lines[0].get_data()
    np.testing.assert_allclose(density, stats.beta.pdf(x, 3, 6), rtol=0.005)
    with pytest.raises(DataError, match="does not pick one entry"):
        jb.plot.update(jb.conjugate.DirichletCategorical([2, 3, 4]))


def test_a_rose_has_areas_in_proportion():
    hours = [23.5, 0.5, 0.7, 1.5, 2.0, 13.0]
    fit = jb.circular.fit(hours, period=24)
    ax = jb.plot.rose(hours, fit, bins=4)
    np.testing.assert_allclose([bar.get_height() ** 2 * np.pi / 2 for bar in ax.patches], np.array([4, 0, 1, 1]) / 6)
    angle, radius = ax.lines[0].get_data()
    np.testing.assert_allclose(radius**2, stats.vonmises.pdf(angle, fit.concentration, fit.mean * np.pi / 12))
    with pytest.raises(DataError, match="polar"):
        jb.plot.rose(hours, ax=plt.subplots()[1])


@pytest.mark.slow
def test_evidences_by_model_and_by_precisions():
    pairs = {r"$\nosuch$": (1, 1), "_b": (30, 10)}
    results = {name: jb.conjugate.BetaBinomial(*pair).update(7, trials=9) for name, pair in pairs.items()}
    logs = np.array([stats.betabinom.logpmf(7, 9, *pair) for pair in pairs.values()])
    ax = jb.plot.evidences(jb.evidence.compare(results))
    np.testing.assert_allclose(np.array(ax.lines[0].get_xdata(), float), logs - logs.max())

    def log_evidence(alpha, beta):
        return stats.multivariate_normal.logpdf(Y, cov=np.outer(X, X) / alpha + np.eye(30) / beta)

    ax = jb.plot.evidence_surface(X, Y, **PLAIN)
    peak, bands = log_evidence(*ax.lines[0].get_xydata()[0]), ax.collections[0]
    drops = [log_evidence(*point) - peak for point in bands.get_paths()[-1].vertices]
    assert np.median(drops) == pytest.approx(-0.5, abs=0.03)


@pytest.mark.slow
def test_paths_and_bias_with_variance():
    ax = jb.plot.path(jb.regression.map_estimate(X, Y, [3.0, 0.1, 1.0], **PLAIN))
    penalty, coef = ax.lines[1].get_data()
    np.testing.assert_allclose(coef, X @ Y / (X @ X + penalty))

    def shrunk(x, y, x_test, share):
        return share * y.mean() + 0 * x_test

    parts = jb.regression.bias_variance(KEY, shrunk, X, truth=lambda x: 1 + 0 * x, noise_std=1.0, settings=[1.0, 0.2])
    ax = jb.plot.bias_variance(parts)
    shown = dict(zip((text.get_text() for text in ax.get_legend().get_texts()), ax.containers, strict=True))
    np.testing.assert_allclose(np.array(shown["bias²"][0].get_ydata(), float), [0.64, 0], atol=0.01)
    np.testing.assert_allclose(np.array(shown["variance"][0].get_ydata(), float), [0.04 / 30, 1 / 30], rtol=0.2)


def test_a_graph_has_an_arrow_for_each_step():
    ax = jb.plot.transitions([[0.75, 0.25, 0], [0, 0, 1], [0.5, 0.5, 0]], ["$a_$", "b", "c"])
    assert sum(type(patch).__name__ == "FancyArrowPatch" for patch in ax.patches) == 4
    assert [text.get_text() for text in ax.texts][3:] == ["0.75", "0.25", "1", "0.5", "0.5"]


@pytest.mark.slow
def test_the_crosscheck_shows_both_samplers():
    target = jb.Model(m=dist.Normal(3.0, 2.0)).condition()
    shifted = {"m": np.random.default_rng(0).normal(5, 2, (4, 2000))}
    ax = jb.plot.crosscheck(jb.crosscheck(KEY, target, shifted))
    np.testing.assert_allclose([own[0].get_xdata()[0] for own in ax.containers], [1, 0], atol=0.15)
    assert "disagrees" in ax.get_title()


@pytest.mark.slow
def test_a_batch_or_several_inputs_are_refused(line):
    with pytest.raises(DataError, match="not of a batch"):
        jb.plot.fit(jb.regression.fit(X[:, None], np.array([Y, -Y])), X)
    with pytest.raises(DataError, match="one column"):
        jb.plot.fit(line[0], np.c_[X, X])
