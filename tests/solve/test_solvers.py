"""Newton's method, multistart and quadrature, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from jbayes._solve.multistart import distinct, select_starts
from jbayes._solve.newton import find_mode
from jbayes._solve.quadrature import find_bulk, hermite_rule, tabulate, trapezoid

pytestmark = pytest.mark.quick
SHAPES = np.array([0.5, 2.0, 7.0, 30.0, 400.0])


@pytest.fixture(autouse=True)
def double_precision():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize("kind", ["line search", "blocks", "given gradient"])
def test_the_mode_and_the_laplace_approximation_in_any_units(kind):
    """The log of a Gamma(a) variable has its mode at log a, where the curvature is a."""
    units = np.array([1e-9, 1.0, 1e9, 1e3, 1e-3]) if kind != "given gradient" else np.ones(5)

    def terms(x):
        return SHAPES * x / units - jnp.exp(x / units)

    def search(start):
        if kind == "blocks":
            return find_mode(lambda x: terms(x[:, 0]), start[:, None])
        if kind == "line search":
            return find_mode(lambda x: terms(x).sum(), start)
        return find_mode(jax.value_and_grad(lambda x: terms(x).sum()), start, gives_gradient=True)

    mode, close = jax.jit(search)(-2 * units), 1e-3 if kind == "given gradient" else 1e-10
    assert mode.found.all()
    assert_allclose((mode.position + mode.step).ravel() / units, np.log(SHAPES), atol=close)
    stirling = SHAPES * np.log(SHAPES) - SHAPES + np.log(2 * np.pi / SHAPES) / 2 + np.log(units)
    assert mode.log_mass.sum() == pytest.approx(stirling.sum(), abs=close**0.5)


def test_a_saddle_is_left_or_is_no_mode():
    search = jax.jit(lambda start: find_mode(lambda x: -((x[0] ** 2 - 1) ** 2) - x[1] ** 2, start, tolerance=1e-4))
    assert not search(np.array([0.0, 1.0])).found
    assert_allclose(search(np.array([1e-4, 1.0])).position, [1, 0], atol=0.01)


def test_starts_lie_on_each_peak_and_points_without_a_value_come_last():
    points = np.linspace(-3, 3, 61)[:, None]
    values = np.where(points[:, 0] < -2.85, np.nan, 0.01 * points[:, 0] - (points[:, 0] ** 2 - 4) ** 2)
    assert_allclose(select_starts(points, values, 5)[:, 0], [2, -2])
    assert_allclose(select_starts(points, values, 1, total=3)[:, 0], [2, -2.8, -2.7])


def test_each_block_has_its_own_distinct_ends():
    positions = np.array([[0.0, 5.0], [0.05, 5.0], [3.0, 5.05], [9.0, 9.0]])[..., None]
    scores = np.array([[1.0, 0.0], [2.0, 1.0], [0.0, 2.0], [-np.inf, -np.inf]])
    indices, visits = distinct(scores, positions, np.ones((4, 2, 1, 1)), 0.1)
    assert (indices.tolist(), visits.tolist()) == ([[1, 2], [2, 2]], [[2, 3], [1, 0]])
    assert distinct(scores[:, 0], positions[:, 0], np.ones((4, 1, 1)), 0.1, margin=0.5)[0].tolist() == [1, 0, 2]


def test_the_trapezoid_rule_and_its_checks():
    def rule(reach, count):
        axis, spacing = np.linspace(-reach, reach, count, retstep=True)
        return trapezoid(stats.norm.logpdf(axis)[:, None] + stats.norm.logpdf(axis) - 900, spacing)

    fine, short = rule(9, 73), rule(2, 73)
    assert_allclose([fine.log_integral, fine.error, fine.rim], [-900, 0, 0], atol=1e-12)
    assert rule(9, 11).error > 0.1
    assert short.rim == pytest.approx(1 - short.mass[1:-1, 1:-1].sum())


def test_the_hermite_rule_is_exact_for_polynomials():
    nodes, log_weights = hermite_rule(3, 2)
    assert np.exp(log_weights + stats.norm.logpdf(nodes).sum(1)) @ (
        nodes[:, 0] ** 4 * nodes[:, 1] ** 2
    ) == pytest.approx(3)


def test_a_table_of_the_bulk_gives_the_normalizer_and_quantiles():
    def log_density(u):
        return 400 * u - jnp.exp(u)

    @jax.jit
    def integrate(low, high, levels):
        table = tabulate(log_density, *find_bulk(log_density, low, high, 36.0, 32))
        return table.log_normalizer, table.quantile(levels)

    levels = np.array([0.001, 0.5, 0.9])
    log_normalizer, quantiles = integrate(np.array(-100.0), np.array(100.0), levels)
    assert log_normalizer == pytest.approx(special.gammaln(400), abs=1e-9)
    assert_allclose(np.exp(quantiles), stats.gamma.ppf(levels, 400), rtol=1e-8)
