import jax
import numpy as np
import pytest
from scipy import stats

from jbayes.errors import DataError
from jbayes.results import Prediction

LOCATION, LATENT, NOISE = np.array([0.0, 1e6, -3.0]), np.array([1.0, 2.0, 1e-3]), 0.5


@pytest.mark.slow
@pytest.mark.parametrize("dof", [0.7, 1, 2.5, 4, 29.9, 30, 200, 1e7, np.inf])
def test_one_member_matches_scipy(dof):
    prediction = Prediction._single(LOCATION, LATENT, NOISE, dof)
    law = stats.t(dof, LOCATION, np.hypot(LATENT, NOISE))
    for level in (0.5, 0.95, 0.9999):
        np.testing.assert_allclose(prediction.interval(level) - LOCATION, law.interval(level) - LOCATION, rtol=1e-7)
    np.testing.assert_allclose(prediction.log_density(LOCATION + 1.5), law.logpdf(LOCATION + 1.5), rtol=1e-9)
    np.testing.assert_allclose(prediction.std, law.std() if dof > 2 else np.inf)
    np.testing.assert_allclose(prediction.quantile(0.9, latent=True), stats.t(dof, LOCATION, LATENT).ppf(0.9))


@pytest.mark.quick
@pytest.mark.parametrize("probability", [0.01, 0.29, 0.31, 0.975])
def test_quantiles_of_a_mixture_with_a_gap(probability):
    location, scale, weight = np.array([[-40.0, 25.0]]), np.array([0.1, 3.0]), np.array([0.3, 0.7])
    prediction = Prediction(location, scale, np.zeros(1), np.array([5.0]), weight)
    found = prediction.quantile(probability)
    assert weight @ stats.t(5, location[0], scale).cdf(found) == pytest.approx(probability, abs=1e-11)
    assert prediction.std == pytest.approx(np.sqrt(weight @ (scale**2 * 5 / 3 + (location[0] - 5.5) ** 2)))


@pytest.mark.slow
def test_quantile_is_differentiable():
    slope = jax.grad(lambda s: Prediction._single(jax.numpy.zeros(1), s, 0.0, 4.0).quantile(0.975)[0])(2.0)
    assert slope == pytest.approx(stats.t(4).ppf(0.975), rel=1e-4)


def test_bad_arguments_are_named():
    prediction = Prediction._single(LOCATION, LATENT, NOISE)
    with pytest.raises(DataError, match="level is 95"):
        prediction.interval(95)
    with pytest.raises(DataError, match=r"y has shape \(3, 1\)"):
        prediction.log_density(LOCATION[:, None])
