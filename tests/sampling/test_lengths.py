import arviz
import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jbayes as jb
from jbayes.errors import ConvergenceWarning, DataError

KEY = jax.random.key(0)
TARGET = jb.Model(x=dist.Normal(1.0, 2.0)).condition()


@pytest.mark.slow
def test_min_ess_keeps_more_draws_of_the_same_chains():
    options = dict(kernel=jb.mcmc.random_walk(), num_chains=8, num_draws=2000, thin=1)
    first, more = (jb.sample(KEY, TARGET, min_ess=ess, **options)["x"] for ess in (None, 20_000))
    assert arviz.ess(first) < 20_000 <= min(arviz.ess(more), arviz.ess(more, method="tail")) < 40_000
    np.testing.assert_array_equal(more[:, :2000], first)


@pytest.mark.slow
def test_min_ess_stops_at_the_cap_and_says_so():
    with pytest.warns(ConvergenceWarning, match="after 700 draws, below min_ess.*max_draws"):
        assert jb.sample(KEY, TARGET, min_ess=1e7, max_draws=700)["x"].shape == (128, 700)


@pytest.mark.slow
def test_slow_chains_go_on_unless_the_lengths_are_given(assert_moments):
    options = dict(kernel=jb.mcmc.random_walk(0.8, adapt=False))
    with pytest.warns(ConvergenceWarning):
        jb.sample(KEY, TARGET, thin=1, num_draws=60, **options)
    assert_moments(jb.sample(KEY, TARGET, num_draws=60, **options)["x"], 1, 2)


@pytest.mark.slow
def test_a_costly_model_gets_fewer_chains():
    model = jb.Model(w=dist.Normal(), y=lambda w, x: dist.Laplace(w * x, 1.0))
    x = np.random.default_rng(0).normal(size=(2, 100_000))
    shapes = [
        jax.eval_shape(lambda x, y: jb.sample(KEY, model.condition(x=x, y=y))["w"], *x[:, :rows]).shape
        for rows in (100, 100_000)
    ]
    assert shapes == [(128, 500), (8, 500)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(min_ess=0), "positive number"),
        (dict(min_ess="many"), "positive number"),
        (dict(max_draws=10), "only caps min_ess"),
        (dict(min_ess=100, max_draws=10, num_draws=20), "less than num_draws"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(DataError, match=message):
        jb.sample(KEY, TARGET, **arguments)
