import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

from jbayes._core.precision import entry_point
from jbayes.conjugate import _tails

SIZES = np.array([1e-3, 0.03, 0.5, 1.0, 2.5, 14.0, 16.0, 300.0, 1e5, 1e8, 1e10, 1e11, 1e15])
CHANCES = np.array([1e-12, 1e-4, 0.025, 0.4, 0.5, 0.6, 0.975, 1 - 1e-6])


@pytest.mark.slow
def test_gamma_quantiles_match_scipy():
    found = entry_point(jax.jit(_tails.gamma_quantile))(CHANCES[2:-1, None], SIZES, 2.0)
    np.testing.assert_allclose(found, stats.gamma.ppf(CHANCES[2:-1, None], SIZES, scale=0.5), rtol=1e-10, atol=1e-300)


@pytest.mark.slow
def test_student_quantiles_match_scipy():
    found = entry_point(jax.jit(_tails.student_quantile))(CHANCES[1:, None], SIZES[2:])
    np.testing.assert_allclose(found, stats.t.ppf(CHANCES[1:, None], SIZES[2:]), rtol=1e-9, atol=1e-9)


@pytest.mark.quick
def test_offset_quantiles_hold_their_probability_at_every_size():
    found = entry_point(_tails.offset_quantile)(CHANCES, SIZES[:, None, None], SIZES[:, None])
    assert (np.diff(found) > 0).all()
    rng = np.random.default_rng(0)
    corners = [(i, j, k) for i in (0, 12) for j in (0, 12) for k in (0, 2, 7)]
    for i, j, k in [*corners, *rng.integers(0, [13, 13, 8], (30, 3))]:
        v, a, b, p = found[i, j, k], SIZES[i], SIZES[j], CHANCES[k]
        tail = lower_tail(v, a, b) if p <= 0.5 else lower_tail(-v, b, a)
        assert tail == pytest.approx(min(p, 1 - p), rel=1e-8, abs=0), (a, b, p)


@mp.workdps(30)
def lower_tail(v, a, b):
    """Thirty digits leave enough after the cancellation at 1e15."""
    a, b = mp.mpf(a), mp.mpf(b)
    end, constant = v + mp.log(a / b), mp.loggamma(a + b) - mp.loggamma(a) - mp.loggamma(b)
    scale = mp.sqrt(1 / a + 1 / b + 1 / a**2 + 1 / b**2)
    cuts = {end - scale * s for s in (0, 0.1, 0.5, 2, 5, 12, 25, 50)}
    if scale > 1:
        cuts |= {end - s for s in (0.3, 1, 3)} | {mp.log((a + 1) / (b + 1)) + s for s in (-40, -10, -3, 0, 3, 10, 40)}
    points = sorted(cut for cut in cuts if cut <= end)

    def density(u):
        return mp.exp(constant + a * u - (a + b) * mp.log1p(mp.exp(u)))

    return float(mp.quad(density, points, method="gauss-legendre", maxdegree=3))


@mp.workdps(40)
def test_gamma_log_density_matches_mpmath():
    x = np.maximum(SIZES + np.array([[-1.0], [0.3], [4.0]]) * np.sqrt(SIZES), 1e-200)
    found = entry_point(jax.jit(_tails.gamma_log_density))(x, SIZES, 1.0)
    exact = np.vectorize(lambda x, a: float((mp.mpf(a) - 1) * mp.log(x) - x - mp.loggamma(a)))(x, SIZES)
    assert (abs(found - exact) < 1e-12 + 2e-15 * np.sqrt(SIZES)).all()


@pytest.mark.slow
def test_quantiles_are_differentiable_in_their_parameters():
    a, b = np.array([0.3, 4.0, 50.0]), np.array([2.0, 4.0, 0.7])
    with jax.enable_x64():
        found = jax.jit(jax.grad(lambda a, b: _tails.beta_quantile(0.2, a, b).sum(), (0, 1)))(a, b)
    for slope, (da, db) in zip(found, 1e-5 * np.eye(2), strict=True):
        expected = (stats.beta.ppf(0.2, a + da, b + db) - stats.beta.ppf(0.2, a - da, b - db)) / 2e-5
        np.testing.assert_allclose(slope, expected, rtol=1e-6)
