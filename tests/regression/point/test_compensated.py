from fractions import Fraction

import jax
import numpy as np
import pytest

from jbayes._core import compensated


def residual(x, coef, y):
    fitted = compensated.total(compensated.multiply(x, compensated.exact(-coef)), axis=1)
    return compensated.add(compensated.exact(y), fitted)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("constants", [False, True])
def test_a_residual_that_cancels_keeps_twice_the_digits_when_compiled(dtype, constants):
    rng = np.random.default_rng(0)
    x, coef = (
        (rng.normal(size=(64, 37)) * 10.0 ** rng.integers(-3, 4, 37)).astype(dtype),
        rng.normal(size=37).astype(dtype),
    )
    y = x @ coef
    with jax.enable_x64(dtype == np.float64):
        high, low = jax.jit(lambda x: residual(x, coef, y))(x) if constants else jax.jit(residual)(x, coef, y)

    def exact(values):
        return np.vectorize(lambda value: Fraction(float(value)), otypes=[object])(np.asarray(values))

    truth = exact(y) - exact(x) @ exact(coef)
    error, size = np.abs((exact(high) + exact(low) - truth).astype(float)), np.abs(x) @ np.abs(coef)
    assert np.all(error <= 4 * np.finfo(dtype).eps ** 2 * size)
    assert np.median(np.abs(truth.astype(float)) / size) > np.finfo(dtype).eps / 100
