import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest

import jbayes as jb
from jbayes.errors import DataError, ModelError
from jbayes.validation import calibrate

KEYS = jax.random.split(jax.random.key(0), 20)
MEAN = jb.Model(m=dist.Normal(0.0, 1.0), y=lambda m: dist.Normal(m, 1.0)).condition(y=np.zeros(3))


def by_hand(key, batch, shift=0.0, spread=1.0, weight=0.25):
    """The posterior is N(Σy / 4, 1/4)."""
    noise = np.random.default_rng(np.asarray(jax.random.key_data(key))).normal(size=(len(batch), 2, 60))
    return {"m": weight * batch.observations["y"].sum(1)[:, None, None] + (shift + spread * noise) / 2}


@pytest.mark.quick
def test_exact_draws_pass_with_p_values_that_are_not_too_small():
    results = [calibrate(key, MEAN, by_hand) for key in KEYS]
    assert all(result.calibrated for result in results)
    assert np.mean([p < 0.1 for result in results for p in result.p_values.values()]) < 0.25
    assert "Calibrated on 1,000 data sets." in repr(results[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (dict(shift=0.25), "true m is below"),
        (dict(spread=0.75), "true m is outside"),
        (dict(spread=1.25), "true m is outside"),
        (dict(shift=np.nan), "m is NaN in 1,000"),
    ],
    ids=str,
)
def test_the_faults_that_the_manual_names_show(fault, words):
    results = [calibrate(key, MEAN, functools.partial(by_hand, **fault)) for key in KEYS]
    assert sum(not result.calibrated for result in results) >= 18
    assert sum(words in repr(result) for result in results) >= 10


def test_a_sampler_that_returns_the_prior_fails_on_the_density_alone():
    result = calibrate(KEYS[0], MEAN, functools.partial(by_hand, spread=2.0, weight=0.0))
    assert [reason.partition(" is ")[0] for reason in result.reasons] == ["The true log density"]
    ax = jb.plot.calibration(result)
    plt.close(ax.figure)
    assert ax.lines[0].get_ydata()[50] == pytest.approx(np.mean(result.ranks["log density"] < 50) - 0.5)


@pytest.mark.slow
def test_the_plan_passes_with_a_discrete_variable_and_a_wrong_conditional_fails():
    model = jb.Model(
        z=dist.Bernoulli(0.3), rate=dist.Gamma(3.0, 2.0).expand([2]), y=lambda z, rate: dist.Poisson(rate * (1 + z))
    )
    target = model.condition(y=[0, 0])
    result = calibrate(KEYS[0], target)
    assert result.calibrated
    assert set(result.ranks) == {"z", "rate[0]", "rate[1]", "log density"}
    # A scale where the rate belongs.
    kernel = jb.mcmc.gibbs({"z": jb.mcmc.enumeration(), "rate": lambda z, y: dist.Gamma(3.0 + y, 1 / (3.0 + z))})
    assert not calibrate(KEYS[0], target, functools.partial(jb.sample, kernel=kernel), num_data_sets=100).calibrated


def test_what_cannot_be_calibrated_is_refused():
    with pytest.raises(ModelError, match="no proper distribution"):
        calibrate(KEYS[0], jb.Model(m=jb.flat(), y=lambda m: dist.Normal(m, 1.0)).condition(y=0.0))
    with pytest.raises(ModelError, match="needs an observed variable"):
        calibrate(KEYS[0], jb.Model(m=dist.Normal(0.0, 1.0)).condition())
    for draws in ({}, {"m": np.zeros((1000, 99))}, {"m": np.zeros((1000, 2, 40))}):
        with pytest.raises(DataError, match="must return m shaped"):
            calibrate(KEYS[0], MEAN, lambda key, batch: draws)  # noqa: B023
