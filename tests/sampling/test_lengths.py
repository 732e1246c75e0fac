import arviz
import jax
import numpy as np
import numpyro.distributions as dist
import pytest

import jbayes as jb
from jbayes.errors import ConvergenceWarning, DataError
from jbayes.sampling._stopping import LEAST_THINNING, Attempt, Outcome, Stage, StoppingRule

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
        assert jb.sample(KEY, TARGET, min_ess=1e7, max_draws=700)["x"].shape == (16, 700)


@pytest.mark.slow
def test_slow_chains_go_on_unless_the_lengths_are_given(assert_moments):
    options = dict(kernel=jb.mcmc.random_walk(0.8, adapt=False))
    with pytest.warns(ConvergenceWarning):
        jb.sample(KEY, TARGET, thin=1, num_draws=60, **options)
    assert_moments(jb.sample(KEY, TARGET, num_draws=60, **options)["x"], 1, 2)


@pytest.mark.parametrize("step", [0.2, 0.7, 2.0])
def test_a_default_run_stops_soon_after_it_has_enough_effective_draws(step, assert_moments):
    """The autocorrelation times of these walks span a factor of 60."""
    draws = jb.sample(KEY, TARGET, kernel=jb.mcmc.random_walk(step, adapt=False))
    assert draws["x"].shape == (16, 250)
    assert 1000 <= arviz.ess(draws["x"]) < 4000
    assert arviz.rhat(draws["x"]) <= 1.01
    assert_moments(draws["x"], 1, 2)


def test_a_run_that_falls_short_keeps_its_draws():
    """It is an unbroken run of the same chains, thinned about evenly from its start to its end."""
    options = dict(kernel=jb.mcmc.random_walk(0.9, adapt=False), num_warmup=100)
    draws = jb.sample(KEY, TARGET, **options)
    steps = int(draws._steps[0])
    assert steps >= 4 * 250
    assert draws._sequel.factor.item().bit_count() > 1, "the run has only doubled"
    unbroken = jb.sample(KEY, TARGET, num_draws=2 * steps, thin=1, **options)["x"]
    taken = np.flatnonzero(np.isin(unbroken.sum(0), draws["x"].sum(0)))
    np.testing.assert_array_equal(draws["x"], unbroken[:, taken])
    assert taken[-1] == steps - 1
    assert np.abs(taken - np.linspace(0, steps, 251)[1:]).max() < 3 * steps / 250
    grown = jb.sample(KEY, TARGET, thin=1, **options)["x"]
    assert arviz.ess(grown) >= 1000
    np.testing.assert_array_equal(grown[:, : 2 * steps], unbroken[:, : grown.shape[1]])


def test_each_data_set_of_a_batch_goes_on_only_as_long_as_it_needs():
    model = jb.Model(x=lambda sd: dist.Normal(0.0, sd))
    batch, options = model.condition_each(sd=[1.0, 3.0, 1.0]), dict(kernel=jb.mcmc.random_walk(2.4, adapt=False))
    draws = jb.sample(KEY, batch, num_warmup=100, **options)
    steps = draws._steps[:, 0].astype(int)
    assert steps[1] > max(steps[0], steps[2])
    unbroken = jb.sample(KEY, batch, num_warmup=100, num_draws=int(steps[1]), thin=1, **options)["x"]
    for own, whole, count in zip(draws["x"], unbroken, steps, strict=True):
        assert arviz.ess(own) >= 400
        np.testing.assert_array_equal(own, whole[:, count // 250 - 1 : count : count // 250])


@pytest.mark.parametrize(
    ("options", "shape"),
    [(dict(num_chains=4), (4, 1000)), (dict(num_draws=301), (16, 301)), (dict(num_draws=40), (128, 40))],
)
def test_given_sizes_are_obeyed_however_long_the_run_goes_on(options, shape):
    draws = jb.sample(KEY, TARGET, kernel=jb.mcmc.random_walk(2.0, adapt=False), **options)
    assert draws["x"].shape == shape
    assert draws._steps[0] > shape[1]


def test_an_extension_keeps_no_draw_of_a_shortcut_that_proves_unfit():
    first = Stage(planned=True, thin=1, warmup=1, num_draws=300, kept=250)
    unfit = Outcome(600, False, True, 1.0, 900.0, False, False, False, False)
    attempt = StoppingRule(first, final=True).next(Attempt(first._replace(planned=False)), unfit)
    assert attempt.stage == first._replace(kept=0)


@pytest.mark.parametrize(
    ("shortfall", "most_thin", "warmup", "kept"), [(12.0, 256, 1, 125), (40.0, 256, 4, 0), (12.0, 1, 4, 0)]
)
def test_chains_warm_up_again_only_if_going_on_is_far_longer_or_not_allowed(shortfall, most_thin, warmup, kept):
    first = Stage(planned=True, thin=1, warmup=1, num_draws=250)
    short = Outcome(550, True, False, shortfall, 80.0, False, False, False, False)
    stage = StoppingRule(first, most_thin=most_thin, most_warmup=16).next(Attempt(first), short).stage
    assert (stage.warmup, stage.kept) == (warmup, kept)


@pytest.mark.parametrize(("ess", "thin", "kept"), [(980.0, 10, 200), (700.0, 14, 142), (100.0, 16, 125)])
def test_one_target_goes_on_by_about_what_it_lacks(ess, thin, kept):
    first = Stage(planned=True, thin=1, warmup=1, num_draws=250)
    rule = StoppingRule(first, 1000, most_thin=256, least_thinning=LEAST_THINNING, thin_for_ess=True)
    short = Outcome(2300, True, True, 1.0, ess, False, False, False, False)
    assert rule.next(Attempt(first._replace(thin=8)), short).stage == Stage(True, thin, 1, 250, kept, 2300)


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
