import numpy as np
import pytest
import pywt
from scipy import interpolate, special
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import jbayes as jb
from jbayes import basis

X = np.random.default_rng(0).gamma(2.0, size=(12, 2)) * [1, 30]
LOW, HIGH = X.min(0), X.max(0)


@pytest.mark.quick
def test_polynomial_agrees_with_scikit_learn():
    peer = PolynomialFeatures(3, include_bias=False)
    np.testing.assert_allclose(basis.polynomial(3)(X), peer.fit_transform(StandardScaler().fit_transform(X)))
    names = tuple(name.replace(" ", ":") for name in peer.get_feature_names_out(["a", "b"]))
    assert basis.polynomial(3).names(["a", "b"]) == names
    separate = basis.polynomial(2, interactions=False, center=[0, 1], scale=2)
    z = (X - [0, 1]) / 2
    np.testing.assert_allclose(separate(X), np.hstack([z, z**2]))


@pytest.mark.parametrize("degree", [0, 4])
def test_raw_powers(degree):
    design = basis.polynomial(degree, center=0.0, scale=1.0, constant=True)(X[:, 0])
    np.testing.assert_allclose(design, np.vander(X[:, 0], degree + 1, increasing=True))


def test_degree_zero_without_the_constant_has_no_columns():
    assert basis.polynomial(0)(X).shape == (12, 0)


def test_orthogonal_polynomials_stay_stable_at_high_degree():
    x, degrees = np.linspace(2000, 2020, 4000), np.arange(1, 101)
    design = basis.polynomial(100, orthogonal=True)(x)
    expected = np.sqrt(2 * degrees + 1) * special.eval_legendre(degrees, (x[:, None] - 2010) / 10)
    np.testing.assert_allclose(design, expected, atol=1e-10)
    assert np.linalg.cond(design) < 3


@pytest.mark.parametrize(
    ("factory", "shape"),
    [(basis.gaussian, lambda z: np.exp(-(z**2) / 2)), (basis.sigmoid, special.expit), (basis.tanh, np.tanh)],
)
def test_local_functions_are_evenly_spaced(factory, shape):
    columns = [shape((x[:, None] - np.linspace(x.min(), x.max(), 4)) / (np.ptp(x) / 3)) for x in X.T]
    np.testing.assert_allclose(factory(4)(X), np.hstack(columns), atol=1e-14)


def test_given_centers_widths_and_bounds_are_kept():
    x, centers = X[:, :1], np.array([0.0, 2.0, 4.0])
    expected = rbf_kernel(x, centers[:, None], gamma=1 / 8)
    np.testing.assert_allclose(basis.gaussian(centers=centers)(x), expected)
    np.testing.assert_allclose(basis.gaussian(3, bounds=(0, 4))(x), expected)
    radial = basis.gaussian(centers=X[:5], width=[1.0, 30.0])
    np.testing.assert_allclose(radial(X), rbf_kernel(X / [1, 30], X[:5] / [1, 30], gamma=0.5))


def reference_splines(inner, low, high, degree):
    knots = np.r_[[low] * (degree + 1), inner, [high] * (degree + 1)]
    return interpolate.BSpline(knots, np.eye(len(knots) - degree - 1), degree)


@pytest.mark.quick
@pytest.mark.parametrize(("degree", "knots"), [(1, "uniform"), (3, "uniform"), (2, "quantile")])
def test_splines_agree_with_scipy_and_continue_as_lines(degree, knots):
    learned, fractions = basis.bspline(6, degree=degree, knots=knots).learn(X), np.arange(1, 6 - degree) / (6 - degree)
    new, columns = np.vstack([X, LOW - 3, HIGH + 50]), []
    for x, at, low, high in zip(X.T, new.T, LOW, HIGH, strict=True):
        even = low + fractions * (high - low)
        splines = reference_splines(
            even if knots == "uniform" else np.quantile(x, fractions, method="inverted_cdf"), low, high, degree
        )
        edge = at.clip(low, high)
        columns.append(splines(edge) + (at - edge)[:, None] * splines(edge, 1))
    np.testing.assert_allclose(learned(new), np.hstack(columns), atol=1e-12)


def test_splines_with_repeated_knots_and_knots_beyond_the_data():
    x = X[:, 0]
    np.testing.assert_allclose(
        basis.bspline(knots=[1, 1, 2], bounds=(0, 20))(x), reference_splines([1, 1, 2], 0, 20, 3)(x), atol=1e-14
    )
    for design in (basis.bspline(knots=[-1, 2, 50])(x), basis.bspline(9, knots="quantile")(1.0 * (x > 1.5))):
        np.testing.assert_allclose(design.sum(1), 1)
        assert design.min() >= 0


def test_spline_extrapolation_is_flagged_and_widens_the_bands():
    x, new = np.arange(6.0), [2.5, 5.0, 6.0, 50.0, -1.0]
    learned = basis.bspline(5).learn(x)
    assert learned.outside(new).tolist() == [False, False, True, True, True]
    covariance = np.linalg.inv(np.eye(5) + 25 * learned(x).T @ learned(x))
    variance = np.einsum("ni,ij,nj->n", learned(new), covariance, learned(new))
    assert variance[0] < variance[1] < variance[2] < variance[3] / 100


def test_fourier():
    x = X[:, 0]
    given, learned = basis.fourier(2, period=3.0, origin=0.0).learn(x), basis.fourier(2).learn(x)
    for fourier, t in ((given, x / 3), (learned, (x - x.min()) / np.ptp(x))):
        expected = [wave(2 * np.pi * k * t) for k in (1, 2) for wave in (np.sin, np.cos)]
        np.testing.assert_allclose(fourier(x), np.transpose(expected), atol=1e-13)
    assert not given.outside(x + 300).any()
    assert learned.outside(x + 300).all()


def test_the_sine_that_vanishes_on_monthly_data_is_exactly_zero():
    assert not basis.fourier(6, period=1.0)(1958 + np.arange(400) / 12)[:, 10].any()


def test_haar_is_the_discrete_transform_in_any_units():
    expected = 4 * np.hstack(pywt.wavedec(np.eye(16), "haar")[1:])
    for unit in (1, 0.1, 1e-7 / 3):
        np.testing.assert_allclose(basis.wavelet(4, bounds=(7 * unit, 23 * unit))(np.arange(7, 23) * unit), expected)


@pytest.mark.parametrize(("family", "tolerance"), [("db2", 2e-2), ("db6", 2e-3)])
def test_daubechies_wavelets_are_orthonormal_and_those_of_pywavelets(family, tolerance):
    u = np.arange(2**16) / 2**16
    design = basis.wavelet(5, family, bounds=(0, 1))(u)
    whole = np.c_[np.ones_like(u), design]
    np.testing.assert_allclose(whole.T @ whole / len(u), np.eye(32), atol=1e-4)
    # The cascade of PyWavelets only approximates the wavelet, and slowly where that is rough.
    _, psi, t = pywt.Wavelet(family).wavefun(level=16)
    np.testing.assert_allclose(design[:, 15 + 2] / 4, np.interp(16 * u - 2, t, psi), atol=tolerance)


def test_daubechies_values_are_exact_at_dyadic_points():
    design = basis.wavelet(3, "db2", bounds=(0, 4))([0.5, 1.0, 1.5, 2.0])
    root = np.sqrt(3)
    np.testing.assert_allclose(design[:, 3] / 2, [-1 / 4, (1 - root) / 2, root, -(1 + root) / 2], atol=1e-12)


def test_a_function_of_the_user():
    custom = jb.basis.from_function(lambda x, power: x[:, 0] ** power * x[:, 1], power=0.5)
    np.testing.assert_allclose(custom(X)[:, 0], np.sqrt(X[:, 0]) * X[:, 1])
    assert custom.names(["a", "b"]) == ("f(a,b)",)
