"""The evidence of Gaussian fields that fill in too far for the sparse tapes, against dense marginal likelihoods."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import sparse, special, stats

import jbayes as jb
from jbayes._core.precision import precision_scope
from jbayes._linalg import schur
from jbayes.errors import ModelError
from jbayes.evidence import _annealing, _crossed
from jbayes.planner import CrossedField, space_of
from jbayes.planner._fields import gaussian

KEY, _rng = jax.random.key(0), np.random.default_rng(0)
ROW, COLUMN, X = _rng.integers(0, 90, 500), _rng.integers(0, 70, 500), _rng.normal(size=500)
Y = 1 + _rng.normal(size=90)[ROW] + 0.5 * _rng.normal(size=70)[COLUMN] + _rng.normal(size=500)
SAME_ROW, SAME_COLUMN = ROW[:, None] == ROW, COLUMN[:, None] == COLUMN


@pytest.fixture
def target(monkeypatch):
    monkeypatch.setattr(gaussian, "_FREE_PRODUCTS", 0)
    monkeypatch.setattr(gaussian, "_PRODUCTS_PER_UNKNOWN", 12)
    return jb.Model(
        noise=dist.HalfNormal(3.0),
        a=dist.Normal(0.0, 3.0),
        row_sd=dist.HalfCauchy(1.0),
        column_sd=dist.HalfCauchy(1.0),
        row=lambda a, row_sd: dist.Normal(a, row_sd).expand([90]),
        column=dist.Normal().expand([70]),
        y=lambda row, column, column_sd, noise: dist.Normal(row[ROW] + column_sd * column[COLUMN], noise),
    ).condition(y=Y, noise=1.0)


@pytest.mark.parametrize("sparse_cost", [0, 1e9])
def test_a_draw_by_the_schur_complement_is_that_of_the_dense_factor(sparse_cost, monkeypatch):
    """The blocks are of unequal sizes, and interleaved."""
    monkeypatch.setattr(schur, "_SPARSE_COST", sparse_cost)
    rng, labels = np.random.default_rng(1), np.array([0, 1, 2, 0, 3, 2, 0])
    matrix = np.cov(rng.normal(size=(11, 200)))
    matrix[:7, :7] *= labels[:, None] == labels
    root, (shift, noise) = np.linalg.cholesky(matrix), rng.normal(size=(2, 11))
    found = schur.draw(sparse.csr_array(matrix), shift, 7, noise)
    np.testing.assert_allclose(found.vector, np.linalg.solve(matrix, shift + root @ noise))
    assert found.log_volume == pytest.approx(-np.linalg.slogdet(matrix)[1] / 2)
    assert schur.draw(sparse.csr_array(-matrix), shift, 7, noise).error == np.inf


@pytest.mark.slow
def test_correlated_slopes_are_integrated_out_in_blocks():
    target = jb.Model(
        sd=dist.HalfNormal(np.ones(2)),
        row=lambda sd: dist.MultivariateNormal(jnp.zeros(2), scale_tril=sd[:, None] * np.tri(2)).expand([90]),
        column=dist.Normal(0.2, 0.5).expand([70]),
        y=lambda row, column: dist.Normal(row[ROW, 0] + row[ROW, 1] * X + column[COLUMN], 1.0),
    ).condition(y=Y)
    sd = np.array([0.8, 0.3])
    effects = np.c_[np.ones(500), X] @ (sd[:, None] * np.tri(2))
    covariance = np.eye(500) + SAME_ROW * (effects @ effects.T) + SAME_COLUMN / 4
    exact = stats.multivariate_normal.logpdf(Y - 0.2, cov=covariance) + np.sum(stats.halfnorm.logpdf(sd) + np.log(sd))
    with precision_scope(np.float64):
        field = CrossedField.of(target, frozenset())
        position = np.asarray(space_of(field.field, target.data).unconstrained.to_vector({"sd": sd}))
        assert field.log_weight(position, np.random.default_rng(2)) == pytest.approx(exact, abs=1e-8)
    assert field.dense_size == 70


@pytest.mark.slow
def test_the_evidence_matches_quadrature(target):
    """The draws come from the grid. The prior of the noise, which is given, does not count."""
    (first, first_step), (second, step) = (
        np.linspace(*ends, retstep=True) for ends in [(-0.7, 0.7, 21), (-4, 0.5, 200)]
    )
    design, logs = np.eye(70)[COLUMN], []
    for sd in np.exp(first):
        rest = 9 + np.eye(500) + sd**2 * SAME_ROW
        solved = np.linalg.solve(rest, np.c_[design, Y])
        values, vectors = np.linalg.eigh(design.T @ solved[:, :-1])
        precisions = values + np.exp(-2 * second)[:, None]
        own = np.sum((Y @ solved[:, :-1] @ vectors) ** 2 / precisions - np.log(precisions), 1) / 2 - 70 * second
        logs.append(own - (Y @ solved[:, -1] + np.linalg.slogdet(2 * np.pi * rest)[1]) / 2)
    grid = np.stack(np.meshgrid(first, second, indexing="ij"), -1).reshape(-1, 2)
    logs = np.ravel(logs) + np.sum(stats.halfcauchy.logpdf(np.exp(grid)) + grid, 1)
    draws = np.exp(np.random.default_rng(3).choice(grid, (4, 1000), p=special.softmax(logs)))

    assert "then Metropolis" in " ".join(repr(jb.plan(target)).split())
    found = jb.evidence.compute(KEY, target, draws=dict(row_sd=draws[..., 0], column_sd=draws[..., 1]), tolerance=0.02)
    assert (found.method, found.reliable) == ("importance", True)
    assert found.se < 0.02
    assert found.log_evidence == pytest.approx(special.logsumexp(logs) + np.log(first_step * step), abs=4 * found.se)


@pytest.mark.slow
def test_too_large_a_dense_matrix_is_refused_before_any_sampling(target, monkeypatch):
    monkeypatch.setattr(_crossed, "_MOST_DENSE", 50)
    monkeypatch.delattr(_annealing, "sample_with")
    with pytest.raises(ModelError, match=r"the 71 effects outside its largest crossed factor, and the most is 50\."):
        jb.evidence.compute(KEY, target)
