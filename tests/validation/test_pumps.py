import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.special import gammaln

import jbayes as jb


@pytest.mark.slow
def test_a_skewed_hierarchy_against_exact_draws(published):
    t, x = (np.array(published["pumps"]["data"][name]) for name in "tx")
    model = jb.Model(
        alpha=dist.Exponential(1.0),
        beta=dist.Gamma(0.1, 1.0),
        theta=lambda alpha, beta: dist.Gamma(alpha, beta).expand([10]),
        x=lambda theta, t: dist.Poisson(theta * t),
    )
    # With theta integrated out, (log alpha, log beta) is drawn from a fine grid.
    a, b = (np.exp(u).reshape(-1, 1) for u in np.meshgrid(np.linspace(-4, 2, 400), np.linspace(-8, 3, 600)))
    likelihood = a * np.log(b) + gammaln(a + x) - gammaln(a) - (a + x) * np.log(b + t)
    weight = np.exp(likelihood.sum(1) + (np.log(a) - a + 0.1 * np.log(b) - b)[:, 0])
    rng = np.random.default_rng(0)
    cell = rng.choice(len(weight), (4, 1000), p=weight / weight.sum())
    draws = {"alpha": a[cell, 0], "beta": b[cell, 0], "theta": rng.gamma(a[cell] + x, 1 / (b[cell] + t))}

    target = model.condition(t=t, x=x)
    result = jb.crosscheck(jax.random.key(0), target, draws)
    assert result.agrees, result
    exact = published["pumps"]["computed"]
    assert (abs(result.table.nuts_mean - exact["mean"]) < 4 * np.array(exact["sd"]) / np.sqrt(3000)).all()
    draws["beta"] = draws["beta"].mean() + 0.8 * (draws["beta"] - draws["beta"].mean())
    assert jb.crosscheck(jax.random.key(0), target, draws).verdict == "disagrees"
