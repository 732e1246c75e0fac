"""Each form of a precision against NumPy on the matrix that it stands for."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import linalg, stats

from jbayes._linalg import Canonical, Dense, Diagonal, Grouped, Spectral, Wide
from jbayes._linalg.grouped import Rows, Vector, compress, zero_gaussian
from jbayes._linalg.ridge import solve_preconditioned, terms_by_qr, terms_by_spectrum
from jbayes._linalg.spectral import diagonalize
from jbayes._linalg.unrolled import eliminate

DENSE, VECTORS, GROUPS, ROWS = 2, 2, 3, 20
SIZE = DENSE + VECTORS * GROUPS
rng = np.random.default_rng(0)
INDEX, Y = np.arange(ROWS) % GROUPS, rng.normal(size=ROWS)
BORDER, SLOPES = rng.normal(size=(DENSE, ROWS)), rng.normal(size=(VECTORS, ROWS))
DESIGN = np.hstack([BORDER.T, *(z[:, None] * np.eye(GROUPS)[INDEX] for z in SLOPES)])
MATRIX, SHIFT = DESIGN.T @ DESIGN, DESIGN.T @ Y


@pytest.fixture(autouse=True)
def _double_precision():
    with jax.enable_x64(True):
        yield


class Members:
    def __init__(self, index):
        self.index = index

    def sum(self, rows):
        return jax.ops.segment_sum(rows, self.index, GROUPS)

    def take(self, entries):
        return entries[self.index]


def split(flat):
    return Vector(flat[:DENSE], tuple(flat[DENSE:].reshape(VECTORS, GROUPS)))


def least_squares(border=BORDER):
    rows = Rows(border, tuple(SLOPES), -Y)
    return rows.gaussian(zero_gaussian(DENSE, VECTORS, GROUPS), Members(INDEX), 1.0)


def spectral():
    axes, variances = np.linalg.qr(DESIGN[:5].T).Q, np.arange(1.0, 6)
    covariance = axes * variances @ axes.T + 7 * (np.eye(SIZE) - axes @ axes.T)
    return Spectral(jnp.array(axes), jnp.array(variances), jnp.array(7.0)), np.linalg.inv(covariance)


FORMS = {
    "dense": lambda: (Dense.of(MATRIX), MATRIX),
    "dense by covariance": lambda: (Dense.of_covariance_rows(DESIGN), np.linalg.inv(MATRIX)),
    "diagonal": lambda: (Diagonal(jnp.diag(MATRIX)), np.diag(np.diag(MATRIX))),
    "grouped": lambda: (least_squares().precision, MATRIX),
    "spectral": spectral,
}


@pytest.mark.parametrize("name", FORMS)
def test_solve_logdet_and_sample(name):
    def run():
        form, matrix = FORMS[name]()
        vector = split if isinstance(form, Grouped) else jnp.asarray

        def draw(noise):
            parts = (noise[:5], noise[5:]) if isinstance(form, Spectral) else (vector(noise[:SIZE]),)
            return ravel_pytree(form.sample(*parts))[0]

        return matrix, ravel_pytree(form.solve(vector(SHIFT)))[0], form.logdet(), jax.vmap(draw)(jnp.eye(5 + SIZE))

    matrix, solution, logdet, root = map(np.asarray, jax.jit(run)())
    np.testing.assert_allclose(matrix @ solution, SHIFT, atol=1e-10)
    assert logdet == pytest.approx(np.linalg.slogdet(matrix)[1])
    np.testing.assert_allclose(root.T @ root @ matrix, np.eye(SIZE), atol=1e-10)


@pytest.mark.parametrize("size", [1, 3, 17])
def test_a_pass_for_each_chain(size):
    roots = np.random.default_rng(size).normal(size=(4, 2 * size + 2, size))
    matrices, shifts, noise = roots.mT @ roots, roots[:, 0], roots[0, 1]
    found = jax.jit(jax.vmap(eliminate, (0, 0, None)))(matrices, shifts, noise)
    for matrix, shift, draw, pivots, square in zip(matrices, shifts, *jax.device_get(found), strict=True):
        root, mean = linalg.cholesky(matrix), linalg.solve(matrix, shift)
        np.testing.assert_allclose(draw, mean + linalg.solve(root, noise))
        np.testing.assert_allclose([*pivots, square], [*np.diag(root) ** 2, shift @ mean])


def test_the_canonical_form_and_its_compression():
    point, columns = np.random.default_rng(1).normal(size=(2, SIZE))

    @jax.jit
    def run():
        gaussian, members = least_squares(), Members(INDEX)
        parts = compress(Rows(BORDER, tuple(SLOPES), -Y), members)
        short = sum(jnp.sum(part.moved_by(split(point * columns)).residual ** 2) for part in parts)
        return gaussian.scaled(split(columns)).times(-2).at(split(point)), short, gaussian.log_integral()

    scaled, short, log_integral = map(float, run())
    assert [scaled, short] == pytest.approx([np.sum((Y - DESIGN @ (point * columns)) ** 2)] * 2)
    assert log_integral == pytest.approx(-(np.linalg.lstsq(DESIGN, Y)[1][0] + np.linalg.slogdet(MATRIX)[1]) / 2)


def test_a_singular_matrix_or_a_remote_peak_gives_nan():
    draw, log_integral, precise = jax.jit(lambda: least_squares(BORDER[[0, 0]] * [[1], [1 + 1e-9]]).eliminate())()
    assert np.isnan(ravel_pytree((draw, log_integral))[0]).all()
    assert not precise
    remote = jax.jit(lambda y: Canonical(-(y**2) / 2, y, Diagonal(jnp.ones(()))).log_integral())
    assert remote(1e3) == 0
    assert np.isnan(remote(1e9))


@pytest.mark.parametrize("variance", [1.0, 1e8])
def test_a_wide_gaussian(variance):
    """The rest ties w to u. However vague it is about u, the rows lose no digits."""
    rng, count = np.random.default_rng(2), 2
    scales, roots, residual = rng.normal(size=GROUPS), rng.uniform(1, 2, count), rng.normal(size=count)
    dense, design = rng.normal(size=(DENSE, count)), rng.normal(size=(count, GROUPS))
    own, size = SLOPES[0] / variance**0.5, DENSE + GROUPS
    rows = np.vstack([DESIGN[:, :size] / np.r_[1, 1, [variance**0.5] * GROUPS], np.c_[dense.T, design * scales]])
    rows, y = np.r_[np.ones(ROWS), roots][:, None] * rows, np.r_[Y, -roots * residual]

    @jax.jit
    def run(vector):
        rest = Rows(BORDER, (own,), -Y).gaussian(zero_gaussian(DENSE, 1, GROUPS), Members(INDEX), 1.0)
        wide = Wide(-y @ y / 2, rest, roots, residual, dense, scales, design)

        def draw(noise):
            return ravel_pytree(wide.eliminate(Vector(noise[:DENSE], (noise[DENSE:size], noise[size:])))[0])[0]

        mean, at = ravel_pytree(wide.eliminate()[0])[0], wide.at(Vector(vector[:DENSE], (vector[DENSE:],)))
        return mean, jax.vmap(draw)(jnp.eye(size + count)) - mean, at, wide.log_integral()

    mean, root, at, log_integral = jax.device_get(run(vector := rng.normal(size=size)))
    (expected, (misfit,), *_), upper = np.linalg.lstsq(rows, y), np.linalg.qr(rows).R
    np.testing.assert_allclose(upper @ (mean - expected), 0, atol=1e-9)
    np.testing.assert_allclose((root @ upper.T).T @ (root @ upper.T), np.eye(size), atol=1e-9)
    assert at == pytest.approx(-np.sum((y - rows @ vector) ** 2) / 2)
    assert log_integral == pytest.approx(-misfit / 2 - np.log(np.abs(np.diag(upper))).sum())


def test_dense_updates():
    rows, y = DESIGN[:4], Y[:4]

    @jax.jit
    def run():
        prior = Dense.of(MATRIX)
        return prior.condition(rows, y), prior.add_rows(1e-9 * rows)[1], prior.log_density(rows, 4), prior.inverse()

    (posterior, mean, misfit), growth, log_density, covariance = jax.device_get(run())
    np.testing.assert_allclose(covariance @ MATRIX, np.eye(SIZE), atol=1e-10)
    np.testing.assert_allclose(posterior.matrix, MATRIX + rows.T @ rows, atol=1e-10)
    np.testing.assert_allclose(posterior.matrix @ mean, y @ rows, atol=1e-10)
    assert misfit == pytest.approx(y @ np.linalg.solve(np.eye(4) + rows @ covariance @ rows.T, y))
    assert log_density == pytest.approx(stats.multivariate_normal(None, covariance).logpdf(rows).sum())
    with mpmath.workdps(50):
        matrix, tiny = mpmath.matrix(MATRIX), mpmath.matrix(1e-9 * rows)
        expected = float(mpmath.log(mpmath.det(matrix + tiny.T * tiny) / mpmath.det(matrix)))
    assert growth / expected == pytest.approx(1)


def test_spectral_variances_and_two_matrices_made_diagonal():
    form, matrix = spectral()
    part = DESIGN[:9].T @ DESIGN[:9]
    found = jax.jit(lambda: (form.inverse(), form.variances_of(DESIGN), *diagonalize(MATRIX, part)))()
    covariance, variances, eigenvalues, axes = jax.device_get(found)
    np.testing.assert_allclose(covariance @ matrix, np.eye(SIZE), atol=1e-10)
    np.testing.assert_allclose(variances, np.diag(DESIGN @ covariance @ DESIGN.T))
    np.testing.assert_allclose(eigenvalues, linalg.eigvalsh(part, MATRIX), atol=1e-10)
    np.testing.assert_allclose(axes.T @ part @ axes, np.diag(eigenvalues), atol=1e-10)


@pytest.mark.parametrize("count", [5, ROWS], ids=["wide", "tall"])
def test_each_route_to_the_ridge_terms(count):
    rows, y = DESIGN[:count], Y[:count]
    left, singular, right = np.linalg.svd(rows, full_matrices=False)
    spectrum = singular**2, y @ left, np.sum((y - left @ (y @ left)) ** 2)
    covariance = np.eye(count) + 3 * rows @ rows.T
    expected = np.linalg.slogdet(covariance)[1], y @ np.linalg.solve(covariance, y)
    np.testing.assert_allclose(jax.jit(terms_by_spectrum)(*spectrum, 3.0), expected)
    np.testing.assert_allclose(jax.jit(terms_by_qr)(rows, y, np.full(SIZE, 3.0)), expected)
    np.testing.assert_allclose(jax.jit(solve_preconditioned)(rows, y, right.T, 2 * singular**2, 3.0).terms, expected)
