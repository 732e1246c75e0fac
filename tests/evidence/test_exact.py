"""Evidences that the planner proves exact, against SciPy and enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import integrate, special, stats

import jbayes as jb
from jbayes.errors import ModelError

KEY = jax.random.key(0)
rng = np.random.default_rng(0)
X, Y, G, H = rng.normal(size=(30, 3)), rng.normal(size=30), rng.integers(10, size=30), rng.integers(9, size=30)


def exact(target):
    result = jb.evidence.compute(KEY, target)
    assert (result.method, result.se, result.reliable) == ("exact", 0, True)
    return result.log_evidence


@pytest.mark.slow
def test_radiata_pine(published):
    known = published["radiata_pine"]
    model = jb.Model(
        tau=dist.Gamma(3.0, 180_000.0),
        a=lambda tau: dist.Normal(3000.0, (0.06 * tau) ** -0.5),
        b=lambda tau: dist.Normal(185.0, 1 / jnp.sqrt(6 * tau)),
        y=lambda a, b, tau, c: dist.Normal(a + b * (c - c.mean()), tau**-0.5),
    )
    found = [exact(model.condition(c=known["data"][name], y=known["data"]["y"])) for name in "xz"]
    np.testing.assert_allclose(found, known["computed"]["log_evidence"], rtol=0, atol=1e-6)


@pytest.mark.quick
def test_a_bayes_factor_far_in_the_tail():
    from sklearn.datasets import load_diabetes

    x, y = ((v - v.mean(0)) / v.std(0) for v in load_diabetes(return_X_y=True))
    model = jb.Model(
        v=dist.InverseGamma(2.0, 1.0),
        w=lambda v, X: dist.MultivariateNormal(0.0, v * jnp.eye(X.shape[1])),
        y=lambda w, v, X: dist.Normal(X @ w, jnp.sqrt(v)),
    )
    design = np.c_[np.ones(len(y)), x]
    full, without = (exact(model.condition(X=columns, y=y)) for columns in (design, np.delete(design, 3, 1)))
    assert (full, full - without) == pytest.approx((-498.8222, 26.6065), abs=1e-4)


@pytest.mark.slow
def test_crossed_effects_with_a_mask_and_a_log_normal():
    seen = np.arange(30) % 4 > 0
    model = jb.Model(
        b=dist.Normal(1.0, 2.0),
        u=dist.Normal(np.zeros(10), 0.5),
        v=dist.Normal(np.zeros(9), 0.3),
        y=lambda b, u, v, g, h, seen: dist.LogNormal(b + u[g] + v[h], 0.7).mask(seen),
    )
    covariance = 4 + 0.25 * (G[:, None] == G) + 0.09 * (H[:, None] == H) + 0.49 * np.eye(30)
    expected = stats.multivariate_normal(np.ones(seen.sum()), covariance[seen][:, seen]).logpdf(Y[seen]) - Y[seen].sum()
    assert exact(model.condition(g=G, h=H, seen=seen, y=np.exp(Y))) == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
def test_flat_priors_are_integrated_and_recorded():
    x, y = np.arange(6.0), np.array([1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
    model = jb.Model(
        intercept=jb.flat(), w=dist.Normal(), y=lambda intercept, w, x: dist.Normal(intercept + w * x, 1.0)
    )
    result = jb.evidence.compute(KEY, model.condition(x=x, y=y + 1e9))
    assert (result.log_evidence, result.improper) == (pytest.approx(-8.853782, abs=1e-5), ("intercept",))
    model = jb.Model(mu=jb.flat(), s=jb.flat(support=dist.constraints.positive), y=lambda mu, s: dist.Normal(mu, s))
    area = integrate.quad(lambda s: (2 * np.pi * s * s) ** -2.5 * np.exp(-3 * y.var() / s**2) / np.sqrt(6), 0, np.inf)
    assert exact(model.condition(y=y)) == pytest.approx(np.log(area[0]), abs=1e-6)


def test_an_integral_that_diverges_is_refused():
    model = jb.Model(a=jb.flat(), b=jb.flat(), y=lambda a, b: dist.Normal(a + b, 1.0))
    with pytest.raises(ModelError, match="integral over a, b is not finite"):
        jb.evidence.compute(KEY, model.condition(y=Y))


@pytest.mark.slow
def test_a_scale_that_misses_part_of_the_block_is_not_exact():
    model = jb.Model(
        t=dist.Gamma(3.0, 2.0),
        w=lambda t: dist.Normal(0.0, jnp.where(jnp.arange(3) > 0, t**-0.5, 1.0)),
        y=lambda w, t, X: dist.Normal(X @ w, t**-0.5),
    )

    def joint(t):
        covariance = X * [1, 1 / t, 1 / t] @ X.T + np.eye(30) / t
        return stats.multivariate_normal(cov=covariance).pdf(Y) * stats.gamma(3, scale=0.5).pdf(t) * 1e20

    result = jb.evidence.compute(KEY, model.condition(X=X, y=Y))
    assert result.method == "quadrature"
    assert result.log_evidence == pytest.approx(np.log(integrate.quad(joint, 0.05, 9)[0] / 1e20), abs=1e-7)


@pytest.mark.slow
def test_counts_and_strong_priors():
    model = jb.Model(
        rate=dist.Gamma(np.full(2, 2.5), 0.5),
        n=lambda rate: dist.Poisson(3 * rate),
        p=dist.Beta(1e15, 1e15),
        k=lambda p: dist.Binomial(10, p),
        q=dist.Dirichlet(np.array([1.0, 2.0, 0.5])),
        m=lambda q: dist.Multinomial(6, q),
    )
    expected = stats.nbinom(2.5, 0.5 / 3.5).logpmf([4, 0]).sum() - 2.143980
    expected += stats.dirichlet_multinomial.logpmf([1, 5, 0], [1, 2, 0.5], 6)
    assert exact(model.condition(n=[4, 0], k=3, m=[1, 5, 0])) == pytest.approx(expected, abs=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("inverse", [False, True])
def test_wishart(inverse):
    scale, role = np.array([[1.0, 0.4], [0.4, 0.5]]), "covariance_matrix" if inverse else "precision_matrix"
    model = jb.Model(
        m=lambda: dist.InverseWishart(5.0, np.linalg.inv(scale)) if inverse else dist.Wishart(5.0, scale),
        y=lambda m: dist.MultivariateNormal(jnp.zeros(2), **{role: m}),
    )
    rows, scatter, expected = X[:4, :2], np.linalg.inv(scale), 0
    for count, row in enumerate(rows):
        expected += stats.multivariate_t(np.zeros(2), scatter / (4 + count), 4 + count).logpdf(row)
        scatter = scatter + np.outer(row, row)
    assert exact(model.condition(y=rows)) == pytest.approx(expected, abs=1e-9)


@pytest.mark.slow
def test_a_change_point_and_a_selection_are_summed_over():
    counts = np.array([4, 5, 3, 6, 1, 0, 2, 1])
    model = jb.Model(
        when=dist.DiscreteUniform(0, 7),
        rate=dist.Gamma(np.full(2, 2.0), 1.0),
        y=lambda when, rate: dist.Poisson(rate[(jnp.arange(8) >= when) * 1]),
    )

    def part(c):
        return special.gammaln(2 + c.sum()) - (2 + c.sum()) * np.log(1 + len(c)) - special.gammaln(c + 1).sum()

    expected = special.logsumexp([part(counts[:k]) + part(counts[k:]) for k in range(8)]) - np.log(8)
    assert exact(model.condition(y=counts)) == pytest.approx(expected, abs=1e-9)
    model = jb.Model(
        used=dist.Bernoulli(np.full(3, 0.5)),
        w=dist.Normal(np.zeros(3), 1.0),
        y=lambda used, w, X: dist.Normal(X @ (used * w), 1.0),
    )
    subsets = itertools.product([0, 1], repeat=3)
    logs = [stats.multivariate_normal(cov=X * used @ X.T + np.eye(30)).logpdf(Y) for used in subsets]
    assert exact(model.condition(X=X, y=Y)) == pytest.approx(special.logsumexp(logs) - np.log(8), abs=1e-9)


@pytest.mark.slow
def test_labels_and_a_markov_chain():
    means, moves = np.array([-1.0, 0.0, 2.0]), np.array([[0.8, 0.2, 0.0], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]])
    densities = stats.norm.pdf(Y[:, None], means)
    model = jb.Model(z=dist.Categorical(moves[1]).expand([30]), y=lambda z: dist.Normal(jnp.asarray(means)[z], 1.0))
    assert exact(model.condition(y=Y)) == pytest.approx(np.log(densities @ moves[1]).sum(), abs=1e-9)

    def chain(y):
        def step(state, y):
            state = numpyro.sample("state", dist.Categorical(jnp.asarray(moves)[state]))
            numpyro.sample("y", dist.Normal(jnp.asarray(means)[state], 1.0), obs=y)
            return state, None

        scan(step, 0, y)

    forward = np.eye(3)[0]
    for density in densities:
        forward = forward @ moves * density
    assert exact(jb.from_numpyro(chain, Y)) == pytest.approx(np.log(forward.sum()), abs=1e-9)


HIERARCHY = jb.Model(
    s=dist.HalfCauchy(1.0), mu=lambda s: dist.Normal(0.0, s), y=lambda mu: dist.Normal(mu, 1.0)
)  # fmt: skip


def test_the_prior_of_a_fixed_parameter_does_not_count():
    assert exact(HIERARCHY.condition(s=2.0, y=1.0)) == pytest.approx(stats.norm(0, np.sqrt(5)).logpdf(1))


def test_it_traces_and_lowers(lowers_for_cuda):
    def log_evidence(s):
        return jb.evidence.compute(KEY, HIERARCHY.condition(s=s, y=1.0)).log_evidence

    assert jax.jit(jax.grad(log_evidence))(2.0) == pytest.approx(-2 / 5 + 2 / 25, rel=1e-5)
    lowers_for_cuda(log_evidence, 2.0)
    with pytest.raises(ModelError, match="Only an exact evidence can be traced, and s"):
        jax.jit(lambda y: jb.evidence.compute(KEY, HIERARCHY.condition(y=y)))(1.0)


@pytest.mark.slow
@pytest.mark.usefixtures("wrong_poisson_proof")
def test_the_guard_stops_a_wrong_integral():
    target = jb.Model(rate=dist.Gamma(2.0, 1.0), y=lambda rate: dist.Poisson(rate)).condition(y=3)
    result = jb.evidence.compute(KEY, target)
    assert (result.method, result.log_evidence) == ("quadrature", pytest.approx(stats.nbinom(2, 0.5).logpmf(3)))
