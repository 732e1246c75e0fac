"""A new target means what its functions read now. An old one keeps its meaning, or says that it cannot."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from numpyro.infer import MCMC
from scipy import stats

import jbayes as jb
from jbayes.errors import ModelError
from jbayes.interop.numpyro import Kernel

KEY, Y, HERE = jax.random.key(0), np.full(4, 5.0), sys.modules[__name__]
S, ARRAY, TABLE, HOLDER = 10.0, np.array([10.0]), {"s": 10.0}, types.ModuleType("settings")
HOLDER.s = 10.0


def helper():
    return 10.0


def times_s(x, _=None):
    return S * x, None


jitted = jax.jit(times_s)


def builders(scale):
    def written(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal(0.0, scale())), 1.0), obs=y)

    def density(values, y):
        return dist.Normal(0.0, scale()).log_prob(values["m"]) + dist.Normal(values["m"], 1.0).log_prob(y).sum()

    model = jb.Model(m=lambda: dist.Normal(0.0, scale()), y=lambda m: dist.Normal(m, 1.0))
    return [
        lambda: model.condition(y=Y),
        lambda: jb.from_numpyro(written, Y),
        lambda: jb.from_log_density(density, {"m": 0.0}, data={"y": Y}),
    ]


def joint(scale, m=0.3):
    return stats.norm(0, scale).logpdf(m) + stats.norm(m).logpdf(Y).sum()


@pytest.fixture(autouse=True)
def _restore_array():
    yield
    ARRAY[:] = 10.0


ROUTES = {
    "global": (lambda: S, lambda patch: patch.setattr(HERE, "S", 0.1)),
    "rebound array": (lambda: ARRAY[0], lambda patch: patch.setattr(HERE, "ARRAY", np.array([0.1]))),
    "array in place": (lambda: jnp.sum(ARRAY), lambda patch: ARRAY.fill(0.1)),
    "dict entry": (lambda: TABLE["s"], lambda patch: patch.setitem(TABLE, "s", 0.1)),
    "module attribute": (lambda: HOLDER.s, lambda patch: patch.setattr(HOLDER, "s", 0.1)),
    "helper": (lambda: helper(), lambda patch: patch.setattr(HERE, "helper", lambda: 0.1)),
    "jitted helper": (lambda: jitted(1.0)[0], lambda patch: patch.setattr(HERE, "S", 0.1)),
    "scanned helper": (lambda: lax.scan(times_s, 1.0, length=1)[0], lambda patch: patch.setattr(HERE, "S", 0.1)),
}


@pytest.mark.parametrize("route", [pytest.param(name, marks=pytest.mark.quick) for name in ROUTES])
def test_a_change_by_any_route(route, monkeypatch):
    scale, change = ROUTES[route]
    makers = builders(scale)
    olds = [make() for make in makers]
    for old in olds:
        assert old.log_density({"m": 0.3}) == pytest.approx(joint(10.0), rel=1e-12)
    change(monkeypatch)
    for make, old in zip(makers, olds, strict=True):
        assert make().log_density({"m": 0.3}) == pytest.approx(joint(0.1), rel=1e-12)
        assert old.log_density({"m": 0.3}) == pytest.approx(joint(10.0), rel=1e-12)
        with pytest.raises(ModelError, match="has changed since"):
            old.log_density({"m": np.zeros(7)})
        with pytest.raises(ModelError, match="has changed since"):
            old.predict(KEY, {"m": 0.3})


@pytest.mark.slow
def test_the_posterior_and_the_evidence(monkeypatch, assert_moments):
    make = builders(lambda: S)[0]
    for scale in (10.0, 0.1):
        monkeypatch.setattr(HERE, "S", scale)
        precision = 4 + scale**-2
        assert_moments(jb.sample(KEY, make())["m"], 20 / precision, precision**-0.5)
        expected = stats.multivariate_normal(np.zeros(4), np.eye(4) + scale**2).logpdf(Y)
        assert jb.evidence.compute(KEY, make()).log_evidence == pytest.approx(expected, rel=1e-9)


def test_a_cached_trace_does_not_follow_an_array_that_was_changed_in_place():
    def target(scales):
        return jb.Model(m=lambda: dist.Normal(0.0, scales), y=lambda m: dist.Normal(m, 1.0)).condition(y=Y)

    first = np.full(4, 3.0)
    jb.plan(target(first))
    first[:] = 0.1
    found = jb.evidence.compute(KEY, target(np.full(4, 3.0))).log_evidence
    assert found == pytest.approx(stats.norm(0, 10**0.5).logpdf(Y).sum(), rel=1e-9)


def test_an_array_changed_in_place_in_single_precision():
    model = jb.Model(m=lambda: dist.Normal(0.0, jnp.sum(ARRAY * jnp.ones(1))), y=lambda m: dist.Normal(m, 1.0))
    for scale in (10.0, 0.1):
        ARRAY[:] = scale
        assert jax.jit(model.condition(y=Y).log_density)({"m": 0.3}) == pytest.approx(joint(scale), rel=1e-5)


def test_a_distribution_of_the_users(monkeypatch):
    class Mine(dist.Distribution):
        support = dist.constraints.real

        def log_prob(self, value):
            return dist.Normal(0.0, S).log_prob(value)

        def sample(self, key, sample_shape=()):
            return jnp.full(sample_shape, TABLE["s"])

    model = jb.Model(m=lambda: Mine(), y=lambda m: dist.Normal(m, 1.0))
    for scale in (10.0, 0.1):
        monkeypatch.setattr(HERE, "S", scale)
        assert model.condition(y=Y).log_density({"m": 0.3}) == pytest.approx(joint(scale), rel=1e-12)
    for value in (1.0, 2.0):
        monkeypatch.setitem(TABLE, "s", value)
        assert model.condition(y=Y).sample_prior(KEY, 1)["m"] == value


def test_a_rule_for_a_derivative(monkeypatch):
    same = jax.custom_jvp(lambda x: x)
    same.defjvps(lambda tangent, *_: S * tangent)

    def density(values):
        return same(values["x"])

    for slope in (10.0, 0.1):
        monkeypatch.setattr(HERE, "S", slope)
        assert jax.grad(jb.from_log_density(density, {"x": 0.0}).log_density)({"x": 1.0})["x"] == pytest.approx(slope)


def test_a_value_that_only_prediction_reads(monkeypatch):
    def model(y=None):
        m = numpyro.sample("m", dist.Normal(0.0, 1.0))
        numpyro.deterministic("shown", m * (S if y is None else 1.0))
        numpyro.sample("y", dist.Normal(m, 1.0), obs=y)

    for scale in (10.0, 0.1):
        monkeypatch.setattr(HERE, "S", scale)
        batch = jb.from_numpyro(model).condition_each(y=np.ones((2, 4)))
        np.testing.assert_allclose(batch.predict(KEY, {"m": np.ones(2)}, y=None)["shown"], scale)


def test_an_old_batch_gives_no_target_of_another_model(monkeypatch):
    batch = jb.Model(m=lambda: dist.Normal(0.0, S), y=lambda m: dist.Normal(m, 1.0)).condition_each(y=[Y, Y])
    monkeypatch.setattr(HERE, "S", 0.1)
    with pytest.raises(ModelError, match=r"'S' from outside .* has changed"):
        batch[0]


def test_a_model_that_is_written_anew_compiles_nothing(no_compilation):
    for make in builders(lambda: 2.0):
        make().log_density({"m": 0.3})
    with no_compilation():
        for make in builders(lambda: 2.0):
            assert make().log_density({"m": 0.3}) == pytest.approx(joint(2.0), rel=1e-12)


def test_a_batch_is_traced_once_for_each_shape():
    calls = []
    model = jb.Model(m=dist.Normal(0.0, 1.0), y=lambda m: calls.append(1) or dist.Poisson(jnp.exp(m)))
    assert len(model.condition_each(y=np.arange(-100, 100)[:, None]).faults) == 100
    assert len(calls) < 10


def hinge(x):
    return jnp.maximum(x - S, 0.0)


@pytest.mark.slow
def test_a_basis_of_a_function(monkeypatch, no_compilation):
    x, basis = np.linspace(0.0, 20.0, 9), jb.basis.identity() + jb.basis.from_function(hinge).on(0)
    old = basis.learn(x)
    for knot in (10.0, 0.1):
        monkeypatch.setattr(HERE, "S", knot)
        np.testing.assert_allclose(basis(x)[:, 1], np.maximum(x - knot, 0.0))
    with no_compilation():
        basis(x + 1)
    with pytest.raises(ModelError, match="has changed since"):
        old(x[:4])


def test_an_exponential_family(monkeypatch):
    def family():
        return jb.conjugate.ExponentialFamily(lambda x: x, lambda eta: jitted(eta[0] ** 2 / 2)[0], init=[0.0])

    old = family()
    monkeypatch.setattr(HERE, "S", 0.1)
    np.testing.assert_allclose(family().mean([2.0]), [0.2])
    with pytest.raises(ModelError, match=r"log_normalizer .* has changed since"):
        old.mean([2.0])


@pytest.mark.slow
def test_an_estimator_and_a_simulator(monkeypatch):
    def estimator(x, y, x_test):
        return jnp.full(len(x_test), S + y.mean())

    def simulate(key, x):
        return S + 1e-9 * jax.random.normal(key, x.shape)

    for level in (10.0, 0.1):
        monkeypatch.setattr(HERE, "S", level)
        parts = jb.regression.bias_variance(KEY, estimator, Y, truth=np.zeros_like, simulate=simulate, num_draws=4)
        assert parts.vectorized
        assert parts.bias_squared == pytest.approx((2 * level) ** 2)


@pytest.mark.slow
def test_a_second_run_of_numpyros_mcmc(monkeypatch):
    def model():
        numpyro.deterministic("shown", S * numpyro.sample("m", dist.Normal(S, 0.01)))

    run = MCMC(Kernel(model), num_warmup=1, num_samples=10, progress_bar=False)
    for level in (10.0, 0.1):
        monkeypatch.setattr(HERE, "S", level)
        run.run(KEY)
        np.testing.assert_allclose(run.get_samples()["shown"] / level, level, atol=0.05)
