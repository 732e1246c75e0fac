"""The sparse Gaussian against dense algebra."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse

from jbayes._linalg.ordering import minimum_degree
from jbayes._linalg.sparse import Entries, Sparse


def entries(matrices):
    """Matrix k is multiplied by input k."""
    inputs, rows, columns = np.nonzero(matrices)
    return Entries(rows, columns, matrices[inputs, rows, columns], inputs)


@pytest.mark.parametrize(("size", "density", "wide"), [(1, 1.0, 0), (40, 0.04, 0), (23, 1.0, 0), (30, 0.05, 2)])
def test_it_maps_noise_as_a_dense_cholesky_factor_would(size, density, wide):
    rng = np.random.default_rng(size)
    roots = rng.normal(size=(2, size, size)) * (rng.random((2, size, size)) < density) + np.eye(size)
    parts, sides = roots.transpose(0, 2, 1) @ roots, rng.normal(size=(2, 1 + wide, size))
    ordering = minimum_degree(scipy.sparse.csr_array(np.abs(parts).sum(0)), np.inf)
    order, mapping = ordering.order, np.zeros((3, size, size + 1))
    mapping[2, order, np.arange(size)] = 1
    lower = entries(np.tril(parts[:, order][:, :, order]))
    gaussian = Sparse.of(ordering, 3, lower, entries(sides[..., order]), entries(mapping), invertible=True)
    # One chain has no noise, and each of the others a unit vector.
    inputs, noise = np.tile([[0.7], [1.9], [1.0]], size + 1), np.eye(size, size + 1, 1)

    @jax.jit
    def run(gaussian, gradient):
        values = gaussian.sample(factor := gaussian.factor(inputs), noise)
        return values, factor.log_volume, gaussian.whiten(factor, values), gaussian.whiten_gradient(factor, gradient)

    with jax.enable_x64():
        values, log_volume, back, forces = jax.device_get(run(gaussian, gradient := rng.normal(size=noise.shape)))
    side, *columns = np.tensordot([0.7, 1.9], sides, 1)
    precision, root = np.tensordot([0.7, 1.9], parts, 1), values[:, 1:] - values[:, :1]
    columns = np.reshape(columns, (wide, size))
    basis = scipy.linalg.null_space(columns) if wide else np.eye(size)
    covariance = basis @ np.linalg.solve(basis.T @ precision @ basis, basis.T)
    logdets = (np.linalg.slogdet(matrix)[1] for matrix in (basis.T @ precision @ basis, columns @ columns.T))
    np.testing.assert_allclose(values[:, 0], covariance @ side, atol=1e-9)
    np.testing.assert_allclose(root @ root.T, covariance, atol=1e-9)
    np.testing.assert_allclose(log_volume, -sum(logdets) / 2)
    if not wide:
        np.testing.assert_allclose(back, noise, atol=1e-9)
    np.testing.assert_allclose(forces, root.T @ gradient, atol=1e-9)


def test_a_path_takes_few_rounds_and_little_fill():
    path = scipy.sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(20_000, 20_000))
    ordering = minimum_degree(path, np.inf)
    assert len(ordering.rounds) < 40
    assert len(ordering.rows) < 2 * 20_000
    assert minimum_degree(path, 1000) is None
