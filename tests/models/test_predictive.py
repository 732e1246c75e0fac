import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError, ModelError

KEY = jax.random.key(3)
GROUPS = jb.Model(
    mu=dist.Normal(1.0, 2.0),
    effect=lambda mu, x: dist.Normal(mu, 1.0).expand(x.shape),
    level=lambda effect, x: effect + x,
    y=lambda level: dist.Normal(level, 0.5),
)


def assert_normal(draws, mean, variance):
    assert stats.kstest(draws.ravel(), stats.norm(mean, np.sqrt(variance)).cdf).pvalue > 1e-3


@pytest.mark.quick
def test_prior_predictive_of_a_hierarchy():
    draws = GROUPS.condition(x=[0.0, 10.0], y=np.zeros((3, 2))).sample_prior(KEY, 20_000)
    assert draws["y"].shape == (20_000, 3, 2)
    assert_normal(draws["y"][:, 0, 1], 11, 4 + 1 + 0.25)
    assert_normal(draws["y"][:, 0, 1] - draws["y"][:, 1, 1], 0, 0.5)
    np.testing.assert_allclose(draws["level"], draws["effect"] + [0, 10])


@pytest.mark.slow
def test_posterior_predictive_for_new_groups():
    target = GROUPS.condition(x=[0.0, 10.0], y=[0.0, 1.0])
    draws = {"mu": np.full((4, 2000), 5.0), "effect": np.zeros((4, 2000, 2))}
    assert_normal(target.predict(KEY, draws)["y"][..., 1], 10, 0.25)
    assert_normal(target.predict(KEY, {"mu": draws["mu"]}, x=np.ones(3))["y"], 6, 1.25)
    with pytest.raises(DataError, match="Leave effect out"):
        target.predict(KEY, draws, x=np.ones(3))


def test_a_fixed_parameter_is_not_redrawn():
    draws = GROUPS.condition(mu=50.0, x=[0.0], y=[0.0]).sample_prior(KEY, 5000)
    assert "mu" not in draws
    assert_normal(draws["y"], 50, 1.25)


@pytest.mark.slow
def test_vague_gamma_family_gives_no_zero_and_no_nan():
    model = jb.Model(
        precision=dist.Gamma(0.001, 0.001),
        variance=dist.InverseGamma(0.001, 0.001),
        p=dist.Beta(0.001, 0.003),
        shares=dist.Dirichlet(np.full(3, 0.001)),
        y=lambda precision: dist.Normal(0.0, precision**-0.5),
    )
    draws = model.condition().sample_prior(KEY, 10_000)
    assert all(np.isfinite(value).all() for value in draws.values())
    assert all((draws[name] > 0).all() for name in ("precision", "variance", "p", "shares"))
    np.testing.assert_allclose(draws["shares"].sum(-1), 1)
    assert abs(draws["p"].mean() - 0.25) < 4 * np.sqrt(0.25 * 0.75 / 10_000)


@pytest.mark.slow
def test_gamma_family_laws():
    model = jb.Model(a=dist.Gamma(2.0, 3.0), b=dist.InverseGamma(3.0, 2.0), c=dist.Beta(0.5, 2.0), d=dist.Chi2(3.0))
    laws = dict(a=stats.gamma(2, scale=1 / 3), b=stats.invgamma(3, scale=2), c=stats.beta(0.5, 2), d=stats.chi2(3))
    for name, draws in model.condition().sample_prior(KEY, 10_000).items():
        assert stats.kstest(draws, laws[name].cdf).pvalue > 1e-3


def test_a_flat_prior_cannot_be_drawn_from():
    with pytest.raises(ModelError, match="mu has no proper distribution"):
        jb.Model(mu=jb.flat()).condition().sample_prior(KEY)
