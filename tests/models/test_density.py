import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import potential_energy
from scipy import integrate, stats

import jbayes as jb

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(7, 3)), RNG.normal(size=7)
VALUES = {"alpha": 0.7, "beta": 1.9, "w": np.array([0.3, -1.0, 2.0])}
MODEL = jb.Model(
    y=lambda mu, beta: dist.Normal(mu, beta**-0.5),
    mu=lambda w, X: X @ w,
    w=lambda alpha, X: dist.Normal(0.0, alpha**-0.5).expand([X.shape[1]]),
    alpha=dist.Gamma(1.1, 0.3),
    beta=dist.Gamma(2.0, 1.0),
)


def by_scipy(y, alpha, beta, w):
    prior = stats.gamma(1.1, scale=1 / 0.3).logpdf(alpha) + stats.gamma(2).logpdf(beta)
    return prior + stats.norm(0, alpha**-0.5).logpdf(w).sum() + stats.norm(X @ w, beta**-0.5).logpdf(y).sum()


@pytest.mark.quick
def test_joint_density_in_float64():
    result = MODEL.condition(X=X, y=Y).log_density(VALUES)
    assert result.dtype == np.float64
    assert result == pytest.approx(by_scipy(Y, **VALUES), rel=1e-14)


def test_conditioning_in_steps_and_on_a_parameter():
    target = MODEL.condition().condition(X=X).condition(y=Y, alpha=0.7)
    assert set(target.latent) == {"beta", "w"}
    assert [target.variables[name].role for name in ("alpha", "y", "mu")] == ["fixed", "observed", "derived"]
    assert target.log_density({"beta": 1.9, "w": VALUES["w"]}) == pytest.approx(by_scipy(Y, **VALUES))


def test_leaves_are_the_data_and_are_safe_from_the_caller():
    y = Y.copy()
    target = MODEL.condition(X=X, y=y)
    y[0] = 99
    for leaf, expected in zip(jax.tree.leaves(target), (X, Y), strict=True):
        np.testing.assert_array_equal(leaf, expected)


@pytest.mark.quick
def test_jit_vmap_and_grad():
    def density(y, values):
        return MODEL.condition(X=X, y=y).log_density(values)

    batch = jax.jit(jax.vmap(density, (0, None)))(np.stack([Y, 2 * Y]), VALUES)
    np.testing.assert_allclose(batch, [by_scipy(Y, **VALUES), by_scipy(2 * Y, **VALUES)], rtol=1e-5)
    by_y, by_values = jax.grad(density, (0, 1))(Y, VALUES)
    residual = Y - X @ VALUES["w"]
    np.testing.assert_allclose(by_y, -1.9 * residual, rtol=1e-4)
    np.testing.assert_allclose(by_values["w"], 1.9 * X.T @ residual - 0.7 * VALUES["w"], rtol=1e-4)


def test_gradient_with_respect_to_a_prior_constant():
    slope = jax.grad(lambda s: jb.Model(x=dist.Normal(0.0, s)).condition().log_density({"x": 3.0}))(2.0)
    assert slope == pytest.approx(9 / 8 - 1 / 2)


def test_new_data_compile_nothing(no_compilation):
    MODEL.condition(X=X, y=Y).log_density(VALUES)
    with no_compilation():
        MODEL.condition(X=2 * X, y=Y + 1).log_density(VALUES)


def test_pointwise_likelihood_and_derived_quantities():
    draws = {"alpha": np.ones((2, 5)), "beta": RNG.uniform(1, 2, (2, 5)), "w": RNG.normal(size=(2, 5, 3))}
    target, mu = MODEL.condition(X=X, y=Y), draws["w"] @ X.T
    np.testing.assert_allclose(target.derived(draws)["mu"], mu)
    pointwise = target.log_likelihood(draws)
    assert list(pointwise) == ["y"]
    np.testing.assert_allclose(pointwise["y"], stats.norm(mu, draws["beta"][..., None] ** -0.5).logpdf(Y))


@pytest.mark.parametrize("validate", [True, False])
def test_support_and_parameters_are_enforced_whatever_numpyro_does(validate):
    with numpyro.validation_enabled(validate):
        target = jb.Model(s=dist.Exponential(1.0), y=lambda s: dist.Normal(0.0, s)).condition(y=1.0)
        assert target.log_density({"s": -1.0}) == -np.inf
        target = jb.Model(p=dist.Normal(0.0, 1.0), y=lambda p: dist.Bernoulli(probs=p)).condition(y=1)
        assert np.isnan(target.log_density({"p": 1.5}))


def test_masked_entries_do_not_count():
    model = jb.Model(r=jb.flat(), y=lambda r, seen: dist.Exponential(r).mask(seen))
    target = model.condition(y=[1.0, -5.0], seen=np.array([True, False]))
    assert target.log_density({"r": 2.0}) == pytest.approx(np.log(2) - 2)


def test_an_integer_input_can_set_a_shape():
    target = jb.Model(x=lambda k: dist.Normal(0.0, 1.0).expand([k])).condition(k=4)
    assert target.variables["x"].shape == (4,)


@pytest.mark.quick
def test_jacobians_match_a_numpyro_model():
    parts = dict(
        a=dist.Gamma(2.0, 1.0),
        b=lambda a: dist.Uniform(0.0, a).expand([2]),
        c=lambda: dist.Dirichlet(jnp.array([1.0, 2.0, 3.0])),
        d=lambda: dist.LKJCholesky(3, 2.0),
        e=lambda: dist.ImproperUniform(dist.constraints.ordered_vector, (), (3,)),
    )

    def in_numpyro():
        numpyro.sample("b", parts["b"](numpyro.sample("a", parts["a"])))
        for name in "cde":
            numpyro.sample(name, parts[name]())

    target = jb.Model(**parts).condition()
    free = {
        "a": 0.3,
        "b": np.array([0.5, -1.0]),
        **{n: RNG.normal(size=k) for n, k in zip("cde", (2, 3, 3), strict=True)},
    }
    vector = np.hstack([free[name] for name in target.latent])
    with jax.enable_x64():
        expected = float(jax.jit(lambda free: -potential_energy(in_numpyro, (), {}, free))(free))
    space = target.unconstrained
    assert space.log_density(vector) == pytest.approx(expected, rel=1e-12)
    np.testing.assert_allclose(space.to_vector(space.to_values(vector)), vector, atol=1e-12)


def test_unconstrained_density_keeps_its_mass():
    grid = np.linspace(-30, 30, 2001)
    space = jb.Model(p=dist.Beta(2.0, 5.0)).condition().unconstrained
    assert integrate.trapezoid(np.exp(space.log_density(grid[:, None])), grid) == pytest.approx(1, abs=1e-8)


@pytest.mark.parametrize(
    ("angle", "concentration", "expected"),
    [(0.01, 2000.0, 2.78145101426), (1e-4, 1e8, 7.79140183794), (0.01 + 2 * np.pi, 2000.0, 2.78145101426)],
)
def test_von_mises_density(angle, concentration, expected):
    target = jb.Model(x=lambda k: dist.VonMises(0.0, k)).condition(k=concentration)
    assert target.log_density({"x": angle}) == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("loc", [0.0, np.zeros(3), np.array([0.0, 1.5, -2.0])])
@pytest.mark.parametrize(
    ("family", "oracle"),
    [
        (lambda loc: dist.StudentT(3.0, loc, 2.0), lambda loc: stats.t(3, loc, 2)),
        (lambda loc: dist.StudentT(1e15, loc, 2.0), lambda loc: stats.norm(loc, 2)),
        (lambda loc: dist.Gumbel(loc, 2.0), lambda loc: stats.gumbel_r(loc, 2)),
    ],
)
def test_a_folded_density_has_both_signs(family, oracle, loc):
    target, x = jb.Model(x=lambda: dist.FoldedDistribution(family(loc)).expand([3])).condition(), np.array([0.1, 1, 7])
    assert target.log_density({"x": x}) == pytest.approx(np.log(oracle(loc).pdf(x) + oracle(loc).pdf(-x)).sum(), 1e-10)
    assert target.log_density({"x": -x}) == -np.inf


def test_a_normal_density_by_its_precision():
    rng = np.random.default_rng(0)
    roots, loc, x = rng.normal(size=(2, 3, 5)), rng.normal(size=3), rng.normal(size=(4, 2, 3))
    model = jb.Model(x=lambda matrix: dist.MultivariateNormal(loc, precision_matrix=matrix).expand([4, 2]))
    expected = sum(stats.multivariate_normal(loc, np.linalg.inv(r @ r.T)).logpdf(x[:, k]) for k, r in enumerate(roots))
    assert model.condition(matrix=roots @ roots.mT).log_density({"x": x}) == pytest.approx(expected.sum(), 1e-12)


def test_from_log_density(no_compilation):
    def density(values, y):
        return -jnp.sum((y - values["m"]) ** 2) / values["s"]

    def build(y):
        supports = {"s": dist.constraints.interval(0.0, 4.0)}
        return jb.from_log_density(density, {"m": 0, "s": 1}, data={"y": y}, supports=supports)

    assert build(Y).log_density({"m": 0.5, "s": 2.0}) == pytest.approx(-np.sum((Y - 0.5) ** 2) / 2)
    assert build(Y).unconstrained.log_density([0.5, 0.0]) == pytest.approx(-np.sum((Y - 0.5) ** 2) / 2 + np.log(1))
    with no_compilation():
        assert build(2 * Y).log_density({"m": 0.5, "s": 5.0}) == -np.inf


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    def everything(key, y, values):
        target = MODEL.condition(X=X, y=y)
        space = target.unconstrained
        predictive = target.predict(key, values), target.sample_prior(key, 3)
        return target.log_likelihood(values), space.log_density(space.to_vector(values)), predictive

    lowers_for_cuda(everything, jax.random.PRNGKey(0), Y, VALUES)
