"""``evidence.optimize`` where Laplace's approximation is off, against sums over fine grids."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import optimize, special, stats

import jbayes as jb
from jbayes.errors import ConvergenceWarning, FitWarning

pytestmark = pytest.mark.slow
KEY, POSITIVE = jax.random.key(0), jb.flat(support=dist.constraints.positive)
Z = np.linspace(-9, 9, 721)
WEIGHTS = stats.norm.pdf(Z) * (Z[1] - Z[0])


def assert_optimum(result, log_evidence, method="quadrature", name="sd"):
    """The value is within a hundredth of its sd of the true optimum, or a tenth if it comes from draws."""
    best = optimize.minimize_scalar(lambda u: -log_evidence(np.exp(u)), (0.0, 0.5), tol=1e-6)
    bend = (-log_evidence(np.exp(best.x + 0.01)) - log_evidence(np.exp(best.x - 0.01)) - 2 * best.fun) / 0.01**2
    assert (result.method, result.converged) == (method, True), result
    assert abs(np.log(result.values[name]) - best.x) * bend**0.5 < (0.01 if method == "quadrature" else 0.1)
    assert result.se < 0.05
    assert result.log_evidence == pytest.approx(log_evidence(result.values[name]), abs=4 * result.se + 1e-5)
    assert result.curvature[0, 0] == pytest.approx(bend, rel=0.02 if method == "quadrature" else 0.25)


def binary_pairs(groups, mean=0.0):
    rng = np.random.default_rng(groups)
    y = rng.random((groups, 2)) < special.expit(rng.normal(mean, 2.5, (groups, 1)))
    counts = np.bincount(y.sum(1), minlength=3)

    def log_evidence(sd, mean=0.0):
        p = special.expit(np.add.outer(mean, sd * Z))
        return sum(count * np.log((p**k * (1 - p) ** (2 - k)) @ WEIGHTS) for k, count in enumerate(counts))

    return dict(g=np.repeat(np.arange(groups), 2), y=y.ravel().astype(int)), log_evidence


@pytest.mark.parametrize("groups", [200, 1500])
def test_groups_of_two_binary_rows(groups):
    data, log_evidence = binary_pairs(groups)
    model = jb.Model(
        sd=POSITIVE, u=lambda sd: dist.Normal(jnp.zeros(groups), sd), y=lambda u, g: dist.Bernoulli(logits=u[g])
    )
    assert_optimum(jb.evidence.optimize(KEY, model.condition(**data), "sd"), log_evidence)


def test_sparse_counts_in_a_bare_non_centred_density():
    rng = np.random.default_rng(0)
    y = rng.poisson(0.3 * np.exp(rng.normal(0, 1.5, 60)))

    def log_density(v, y):
        counts = dist.Poisson(0.3 * jnp.exp(v["sd"] * v["z"])).log_prob(y).sum()
        return counts - jnp.sum(v["z"] ** 2) / 2 - 30 * np.log(2 * np.pi)

    supports = {"sd": dist.constraints.positive}
    target = jb.from_log_density(log_density, {"sd": 1.0, "z": np.zeros(60)}, data={"y": y}, supports=supports)
    result = jb.evidence.optimize(KEY, target, "sd")
    assert_optimum(result, lambda sd: np.log(stats.poisson.pmf(y[:, None], 0.3 * np.exp(sd * Z)) @ WEIGHTS).sum())


def test_effects_about_a_latent_mean():
    (data, given), means = binary_pairs(100, 1.0), np.linspace(-4, 6, 201)

    def model(g, y):
        sd, mean = numpyro.sample("sd", dist.HalfNormal(3.0)), numpyro.sample("mean", dist.Normal(0.0, 2.0))
        u = numpyro.sample("u", dist.Normal(mean, sd).expand([100]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=u[g]), obs=y)

    result = jb.evidence.optimize(KEY, jb.from_numpyro(model, **data), "sd")
    assert_optimum(result, lambda sd: special.logsumexp(given(sd, means) + stats.norm.logpdf(means, 0, 2), b=0.05))


def test_a_positive_effect_and_a_slope_in_each_group():
    rng, x = np.random.default_rng(0), np.array([-1.0, 0.0, 1.0])
    y = rng.poisson(np.exp(rng.normal(0, 1.2, (30, 1)) + rng.normal(0, 0.5, (30, 1)) * x))
    model = jb.Model(
        sd=POSITIVE,
        rate=lambda sd: dist.LogNormal(jnp.zeros((30, 1)), sd),
        slope=dist.Normal(np.zeros((30, 1)), 0.5),
        y=lambda rate, slope, x: dist.Poisson(rate * jnp.exp(slope * x)),
    )

    def log_evidence(sd):
        rates = np.exp(sd * Z[::3, None, None] + 0.5 * Z[::6, None] * x)
        return sum(np.log(3 * WEIGHTS[::3] @ stats.poisson.pmf(own, rates).prod(-1) @ WEIGHTS[::6] * 6) for own in y)

    assert_optimum(jb.evidence.optimize(KEY, model.condition(x=x, y=y), "sd"), log_evidence)


@pytest.mark.optimized
def test_crossed_effects():
    """Five items cross 80 subjects. Given the items the subjects are independent, and the oracle draws the items."""
    rng = np.random.default_rng(0)
    y = (rng.random((80, 5)) < special.expit(rng.normal(0, 2.5, (80, 1)) + rng.normal(size=5))).astype(int)
    model = jb.Model(
        sd=POSITIVE,
        item=dist.Normal(np.zeros(5), 1.0),
        u=lambda sd: dist.Normal(jnp.zeros((80, 1)), sd),
        y=lambda u, item: dist.Bernoulli(logits=u + item),
    )
    z, weights = np.polynomial.hermite_e.hermegauss(50)
    scores = np.bincount(y.sum(1), minlength=6)

    def log_joint(items, sd):
        each = np.exp(-np.logaddexp(0, items[:, None] + sd * z[:, None]).sum(-1)) * weights / weights.sum()
        subjects = np.log(each @ np.exp(np.outer(sd * z, np.arange(6)))) @ scores
        return subjects + items @ y.sum(0) + stats.norm.logpdf(items).sum(1)

    fit = optimize.minimize(lambda items: -log_joint(items[None], 2.5)[0], np.zeros(5))
    wide = stats.qmc.MultivariateNormalQMC(fit.x, 1.5 * (fit.hess_inv + fit.hess_inv.T) / 2, seed=0).random(8192)
    log_wide = stats.multivariate_normal(fit.x, 1.5 * (fit.hess_inv + fit.hess_inv.T) / 2).logpdf(wide)
    result = jb.evidence.optimize(KEY, model.condition(y=y), "sd")
    assert_optimum(result, lambda sd: special.logsumexp(log_joint(wide, sd) - log_wide, b=1 / 8192), "importance")


@pytest.mark.parametrize(("size", "method"), [(2, "quadrature"), (8, "importance"), (60, "bridge")])
def test_a_skewed_posterior_without_groups(size, method):
    """A rotation ties every effect to every row, and leaves the evidence as it is."""
    y = np.resize([0, 9, 0, 1, 0, 0, 4, 0], size)
    model = jb.Model(
        sd=POSITIVE, w=lambda sd: dist.Normal(jnp.zeros(size), sd), y=lambda w, Q: dist.Poisson(jnp.exp(Q @ w))
    )
    result = jb.evidence.optimize(KEY, model.condition(Q=stats.ortho_group(size, seed=0).rvs(), y=y), "sd")
    assert_optimum(result, lambda sd: np.log(stats.poisson.pmf(y[:, None], np.exp(sd * Z)) @ WEIGHTS).sum(), method)


@pytest.mark.parametrize("size", [1, 50])
def test_both_modes_of_each_effect_count(size):
    y = np.random.default_rng(0).normal(4, 0.5, size)
    model = jb.Model(sd=POSITIVE, m=lambda sd: dist.Normal(jnp.zeros(size), sd), y=lambda m: dist.Normal(m**2, 0.5))
    result = jb.evidence.optimize(KEY, model.condition(y=y), "sd")
    assert_optimum(result, lambda sd: np.log(stats.norm.pdf(y[:, None], (sd * Z) ** 2, 0.5) @ WEIGHTS).sum())


def test_an_optimum_at_the_edge_stays_there():
    model = jb.Model(sd=POSITIVE, u=lambda sd: dist.Normal(jnp.zeros(50), sd), y=lambda u: dist.Poisson(3 * jnp.exp(u)))
    with pytest.warns(FitWarning, match="flat in sd"):
        result = jb.evidence.optimize(KEY, model.condition(y=np.full(50, 3)), "sd")
    assert result.log_evidence == pytest.approx(50 * stats.poisson.logpmf(3, 3), abs=1e-5)


def test_an_evidence_without_a_maximum_is_not_converged():
    """Both rows of every group agree, so the evidence rises with the sd for ever. Laplace's approximation does not."""
    model = jb.Model(
        sd=POSITIVE, u=lambda sd: dist.Normal(jnp.zeros((50, 1)), sd), y=lambda u: dist.Bernoulli(logits=u)
    )
    with pytest.warns(ConvergenceWarning, match="not reliable"):
        assert not jb.evidence.optimize(KEY, model.condition(y=np.tile([[0, 0], [1, 1]], (25, 1))), "sd").converged


def test_missing_counts_leave_the_evidence_exact():
    def model(y, seen):
        numpyro.sample(
            "y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0))).expand([4]), obs=y, obs_mask=seen
        )

    result = jb.evidence.optimize(KEY, jb.from_numpyro(model, np.array([3, 0, 4, 2]), np.arange(4) != 1), "rate")
    assert (result.method, result.values["rate"]) == ("exact", pytest.approx(3, rel=1e-4))
    assert result.log_evidence == pytest.approx(stats.poisson.logpmf([3, 4, 2], 3).sum())
