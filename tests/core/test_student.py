import jax
import mpmath
import numpy as np
import pytest
from scipy import stats

from jbayes._core.special import student_cdf


@pytest.mark.slow
@pytest.mark.parametrize(("x64", "tolerance"), [(True, 1e-12), (False, 3e-5)])
def test_few_degrees_of_freedom_keep_their_digits_in_the_tail(x64, tolerance):
    t, dof = np.r_[-np.geomspace(1e-9, 30, 12), np.linspace(-2, 2, 41)][:, None], np.array([0.1, 1, 2.5, 4, 12, 29.9])

    @np.vectorize
    @mpmath.workdps(40)
    def exact(t, dof):
        tail = mpmath.betainc(dof / 2, 0.5, 0, dof / (dof + mpmath.mpf(t) ** 2), regularized=True) / 2
        return float(tail if t < 0 else 1 - tail)

    with jax.enable_x64(x64):
        np.testing.assert_allclose(jax.jit(student_cdf)(t, dof), exact(t, dof), rtol=tolerance)


def test_the_derivative_is_the_density_also_at_the_median():
    t, dof = (axis.ravel() for axis in np.meshgrid([-3.0, 0.0, 0.7], [1.0, 4.0, 50.0, np.inf]))
    with jax.enable_x64():
        np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(student_cdf)))(t, dof), stats.t.pdf(t, dof), rtol=1e-8)
