"""Gaussian regressions on more columns than rows. The oracle is the rows' dense normal distribution, from SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jbayes as jb

pytestmark = pytest.mark.slow
KEY, ROWS, COLUMNS = jax.random.key(0), 12, 400
rng = np.random.default_rng(0)
X, SDS = rng.normal(size=(ROWS, COLUMNS)) / 20, rng.uniform(0.2, 3, COLUMNS)
Y = 1 + 2 * X @ rng.normal(size=COLUMNS) + rng.normal(size=ROWS)
STANDARD = dist.Normal().expand([COLUMNS])


def response(w, b, x):
    return dist.Normal(b + x @ w, 1.0)


def marginal(variances, y=Y):
    return stats.multivariate_normal(cov=9 + X * variances @ X.T + np.eye(ROWS)).logpdf(y)


# The variables, their other data, the weights' prior variances, and the log density of those other data.
SPELLINGS = {
    "alike": (dict(w=dist.Normal(0.0, 2.0).expand([COLUMNS]), y=response), {}, 4.0, 0),
    "sds of their own": (dict(w=dist.Normal(0.0, SDS), y=response), {}, SDS**2, 0),
    "scaled columns": (dict(w=STANDARD, y=lambda w, b, x: response(SDS * w, b, x)), {}, SDS**2, 0),
    "each also seen": (
        dict(w=STANDARD, seen=lambda w: dist.Normal(w, SDS), y=response),
        dict(seen=np.zeros(COLUMNS)),
        1 / (1 + SDS**-2),
        stats.norm.logpdf(0, 0, np.hypot(1, SDS)).sum(),
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_evidence_is_exact(spelling):
    variables, data, variances, other = SPELLINGS[spelling]
    evidence = jb.evidence.compute(KEY, jb.Model(b=dist.Normal(0.0, 3.0), **variables).condition(x=X, y=Y, **data))
    assert evidence.se == 0
    assert evidence.log_evidence == pytest.approx(marginal(variances) + other, abs=1e-8)


def test_group_effects_and_more_weights_are_drawn_with_the_widest():
    g, other = np.arange(ROWS) % 10, X[::-1, :120]

    def y(w, v, u, b, x):
        return response(w, b + other @ v + u[g], x)

    model = jb.Model(
        b=dist.Normal(0.0, 3.0), w=STANDARD, v=dist.Normal(np.zeros(120)), u=dist.Normal(np.zeros(10)), y=y
    )
    target, covariance = model.condition(x=X, y=Y), 9 + X @ X.T + other @ other.T + (g == g[:, None]) + np.eye(ROWS)
    assert len(jb.plan(target).blocks) == 1
    expected = stats.multivariate_normal(cov=covariance).logpdf(Y)
    assert jb.evidence.compute(KEY, target).log_evidence == pytest.approx(expected, abs=1e-8)


def test_latent_scales_of_the_columns_are_not_taken_for_alike():
    def y(w, b, power, x):
        return response(w * jnp.exp(power * np.log(SDS)), b, x)

    target = jb.Model(b=dist.Normal(0.0, 3.0), power=dist.Normal(), w=STANDARD, y=y).condition(x=X, y=Y)
    grid = np.linspace(-6, 6, 400)
    logs = stats.norm.logpdf(grid) + [marginal(SDS ** (2 * power)) for power in grid]
    expected = special.logsumexp(logs) + np.log(grid[1] - grid[0])
    assert jb.evidence.compute(KEY, target).log_evidence == pytest.approx(expected, abs=1e-3)


def test_a_column_that_would_swamp_the_others_is_left_to_a_general_method(no_compilation):
    """The same model has just passed the guard on other data."""
    model = jb.Model(b=dist.Normal(0.0, 3.0), **SPELLINGS["alike"][0])
    assert "solved through" in repr(jb.plan(model.condition(x=X, y=Y)))
    with no_compilation():
        assert "solved through" in repr(jb.plan(model.condition(x=1e9 * X, y=Y)))
    swamped = model.condition(x=X * np.r_[1e7, np.ones(COLUMNS - 1)], y=Y)
    assert "failed a numerical check" in " ".join(repr(jb.plan(swamped)).split())
    with pytest.raises(jb.errors.ModelError, match="cannot be integrated out exactly"):
        jb.evidence.compute(KEY, swamped, method="exact")


@pytest.mark.optimized
def test_a_batch_of_ridge_regressions_matches_quadrature(assert_moments):
    model = jb.Model(
        b=dist.Normal(0.0, 3.0), sd=dist.LogNormal(), w=lambda sd: dist.Normal(0.0, sd).expand([COLUMNS]), y=response
    )
    ys, grid = np.stack([Y, 3 * Y]), np.exp(np.linspace(-6, 4, 400))
    batch = model.condition(x=X).condition_each(y=ys)
    assert "w is solved through the 12 rows of y" in " ".join(repr(jb.plan(batch)).split())
    draws = jb.sample(KEY, batch, num_draws=500)
    for y, sds, ws in zip(ys, draws["sd"], draws["w"], strict=True):
        weights = special.softmax(stats.norm.logpdf(np.log(grid)) + [marginal(sd**2, y) for sd in grid])
        mean = weights @ np.log(grid)
        assert_moments(np.log(sds), mean, np.sqrt(weights @ np.log(grid) ** 2 - mean**2))
        # The first row's fit, which the prior alone would leave far wider.
        gains = [sd**2 * X @ X[0] for sd in grid]
        solved = [
            np.linalg.solve(9 + sd**2 * X @ X.T + np.eye(ROWS), gain) for sd, gain in zip(grid, gains, strict=True)
        ]
        means, variances = solved @ y, grid**2 * (X[0] @ X[0]) - np.sum(np.multiply(solved, gains), 1)
        mean = weights @ means
        assert_moments(ws @ X[0], mean, np.sqrt(weights @ (variances + means**2) - mean**2))


def test_a_horseshoe_lowers_for_cuda(lowers_for_cuda):
    model = jb.Model(
        b=dist.Normal(0.0, 3.0),
        overall=dist.HalfCauchy(0.1),
        local=dist.HalfCauchy(np.ones(COLUMNS)),
        w=lambda overall, local: dist.Normal(0.0, overall * local),
        y=response,
    )
    lowers_for_cuda(lambda key, y: jb.sample(key, model.condition(x=X, y=y))["w"], jax.random.PRNGKey(0), Y)


@pytest.mark.parametrize(
    "variables",
    [
        dict(w=dist.ImproperUniform(dist.constraints.real, (COLUMNS,), ())),
        dict(w=lambda: dist.MultivariateNormal(np.zeros(COLUMNS), np.eye(COLUMNS) + 0.5)),
        dict(w=STANDARD, total=lambda w: dist.Normal(w.sum(), 1.0)),
    ],
    ids=["flat", "correlated", "two dense terms"],
)
def test_weights_that_are_not_independent_apart_from_one_term_are_not_solved_so(variables):
    target = jb.Model(b=dist.Normal(0.0, 3.0), **variables, y=response).condition(x=X, y=Y)
    target = target.condition(total=0.0) if "total" in variables else target
    assert "too many to factorise" in " ".join(repr(jb.plan(target)).split())
