import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import jbayes as jb
from jbayes.errors import FitWarning, ModelError

KEY = jax.random.key(0)
ROWS = [np.random.default_rng(n).normal(2.5, 1, n) for n in (4, 1, 9, 6, 2)]
NORMAL = jb.Model(sd=dist.HalfNormal(2.0), m=lambda sd: dist.Normal(0.0, sd), y=lambda m: dist.Normal(m, 1.0))


def marginal(y, sd):
    return stats.multivariate_normal(np.zeros(len(y)), np.eye(len(y)) + sd**2).logpdf(y)


@pytest.mark.quick
def test_exact_evidences_of_unequal_data_sets_with_a_bad_one():
    with pytest.warns(FitWarning, match=r"1 of 6 data sets \(5\)"):
        found = jb.evidence.compute(KEY, NORMAL.condition(sd=2.0).condition_each(y=[*ROWS, [1.0, np.inf]]))
    np.testing.assert_allclose(found.log_evidence, [*(marginal(y, 2) for y in ROWS), np.nan], rtol=1e-12)
    assert found.reliable.tolist() == [True] * 5 + [False]
    assert found.methods == ("exact",) * 5 + (None,)


@pytest.mark.slow
def test_estimated_evidences_compare_with_exact_ones():
    free = jb.evidence.compute(KEY, NORMAL.condition_each(y=ROWS))
    expected = [
        np.log(
            integrate.quad(lambda sd, y=y: np.exp(marginal(y, sd)) * stats.halfnorm.pdf(sd, 0, 2), 0, 20, epsabs=0)[0]
        )
        for y in ROWS
    ]
    np.testing.assert_allclose(free.log_evidence, expected, atol=0.005)
    assert free.method == "quadrature"
    null = jb.evidence.compute(KEY, NORMAL.condition(sd=1.0, m=0.0).condition_each(y=ROWS))
    factors = jb.evidence.compare({"effect": free, "none": null}).log_bayes_factor("effect", "none")[0]
    np.testing.assert_allclose(factors, np.subtract(expected, [marginal(y, 0) for y in ROWS]), atol=0.005)
    with pytest.raises(ModelError, match="cannot be integrated out exactly"):
        jb.evidence.compute(KEY, NORMAL.condition_each(y=ROWS), method="exact")


@pytest.mark.slow
def test_each_data_set_gets_its_own_optimum():
    with pytest.warns(FitWarning, match=r"flat in sd at the optimum for 1 of 6 data sets \(5\)"):
        found = jb.evidence.optimize(KEY, NORMAL.condition_each(y=[*ROWS, [0.1, -0.1]]), "sd")
    best = [np.sqrt(y.mean() ** 2 - 1 / len(y)) for y in ROWS]
    np.testing.assert_allclose(found.values["sd"], [*best, 0], atol=2e-3)
    np.testing.assert_allclose(found.log_evidence[:5], list(map(marginal, ROWS, best)), atol=1e-6)
    assert found.converged.all()
    assert found.curvature.shape == (6, 1, 1)
