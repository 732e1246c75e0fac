import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers, sample
from numpyro.contrib.control_flow import cond
from numpyro.infer.reparam import LocScaleReparam
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError, ModelError
from jbayes.models._evaluate import run_at
from jbayes.models.distributions import unwrap

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=6), RNG.normal(size=6)
GROUP = np.array([0, 1, 2, 0, 1, 2])
SEEN = np.array([True, False, True, True, False, True])
GAPS = np.where(SEEN, Y, np.nan)
VALUES = {"w": 0.4, "sd": 1.3}
LINE = stats.norm.logpdf(0.4) + stats.expon.logpdf(1.3) + stats.norm(0.4 * X, 1.3).logpdf(Y).sum()


def line(x, y=None):
    w, sd = sample("w", dist.Normal(0.0, 1.0)), sample("sd", dist.Exponential(1.0))
    mean = numpyro.deterministic("mean", w * x)
    with numpyro.plate("rows", len(x)):
        sample("y", dist.Normal(mean, sd), obs=y)


def with_slope(rest):
    def model(*args):
        rest(sample("w", dist.Normal(0.0, 1.0)), *args)

    return model


@pytest.mark.quick
def test_many_features_at_once(same_density):
    def model(x, y, counts, weight):
        flat = sample("flat", dist.ImproperUniform(dist.constraints.positive, (), ()))
        cut = sample("cut", dist.TruncatedNormal(1.0, 2.0, low=-flat))
        pair = sample(
            "pair", dist.TransformedDistribution(dist.Normal(jnp.zeros(2)), dist.transforms.OrderedTransform())
        )
        label = sample("label", dist.Categorical(jnp.array([0.25, 0.75])), sample_shape=(6,))
        with numpyro.plate("a", 2, dim=-2), numpyro.plate("b", 6):
            with handlers.scope(prefix="inner"), handlers.reparam(config={"u": LocScaleReparam(0)}):
                u = sample("u", dist.Normal(cut, flat))
            numpyro.factor("penalty", -(u**2))
        with handlers.scale(scale=weight), handlers.mask(mask=x > 0):
            sample("y", dist.Normal(pair[label] + u.sum(0), 1.0), obs=y)
            numpyro.factor("masked", x * cut)
        sample("counts", dist.Poisson(flat).mask(SEEN), obs=counts)
        sample("survived", dist.Bernoulli(logits=x * cut), obs=1)
        sample("residual", dist.Normal(0.0, flat), obs=y - cut)

    values = {"flat": 0.8, "cut": 0.1, "pair": np.array([-1, 0.5]), "label": GROUP % 2}
    target = same_density(model, {**values, "inner/u_decentered": np.stack([X, Y])}, X, Y, GROUP, 0.5)
    assert target.variables["inner/u"].role == "derived"
    assert set(target.observations) == {"y", "counts", "survived"}


def test_only_an_exact_density_looks_like_its_family():
    def rest(w, y):
        with numpyro.plate("rows", 6):
            sample("plain", dist.Normal(w, 1.0), obs=y)
            sample("moving", dist.Normal(0.0, 1.0), obs=y - w)
            with handlers.scale(scale=2.0):
                sample("scaled", dist.Normal(w, 1.0), obs=y)

    target, kinds = jb.from_numpyro(with_slope(rest), Y), {}
    jax.eval_shape(lambda w: kinds.update(run_at(target, {"w": w}).distributions), 0.0)
    assert [isinstance(unwrap(kinds[name]), dist.Normal) for name in ("plain", "moving", "scaled")] == [1, 0, 0]


def test_new_data_neither_compile_nor_trace(no_compilation):
    def model(x, y, scale):
        line(x * scale, jnp.log(y))

    first = jb.from_numpyro(model, Y, np.exp(X), 2.0)
    first.log_density(VALUES)
    with no_compilation():
        assert jb.from_numpyro(model, X, np.exp(Y), 1.0).log_density(VALUES) == pytest.approx(LINE, rel=1e-12)
        assert first.condition(x=X, y=np.exp(Y), scale=1.0).log_density(VALUES) == pytest.approx(LINE, rel=1e-12)
    assert first.program.static_arrays == ()


def test_traces_in_the_data_and_lowers(lowers_for_cuda):
    def density(x, y):
        return jb.from_numpyro(line, x, y).log_density(VALUES)

    assert jax.vmap(density, (None, 0))(X, np.stack([X, Y]))[1] == pytest.approx(LINE, rel=1e-5)
    lowers_for_cuda(density, X, Y)


def test_captured_values_are_never_stale():
    y = X.copy()

    def model():
        line(X, y)

    old = jb.from_numpyro(model)
    old.log_density(VALUES)
    y[:] = Y
    new = jb.from_numpyro(model)
    assert new.log_density(VALUES) == pytest.approx(LINE, rel=1e-12)
    np.testing.assert_array_equal(new.observations["y"], Y)
    with pytest.raises(ModelError, match=r"'y' from outside .* has changed"):
        old.log_likelihood(VALUES)


@dataclasses.dataclass
class Settings:
    x: np.ndarray


FRAME = pd.DataFrame({"x": X, "y": Y, "site": list("abcabc")}, index=range(10, 16))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "argument", "static"),
    [
        (lambda d: line(*d["columns"].values()), {"columns": {"z": X, "a": list(Y)}}, ()),
        (lambda d: line(d[0], d[1][0]), (X, [Y, None, "text"]), ()),
        (lambda d: line(d["x"].values, d.y), FRAME, ()),
        (lambda d: line(jnp.asarray(d[["x", "y"]])[:, 0], d["y"].to_numpy()), FRAME, ()),
        (lambda x: line(jnp.asarray((x - x.mean()) / x.std()) * X.std(ddof=1) + X.mean(), Y), FRAME["x"], ()),
        (lambda x: line(x.reshape(6), Y), FRAME["x"], ()),
        (lambda d: line(d.loc[d["site"] != "z", "x"].to_numpy(), Y), FRAME, ("d",)),
        (lambda d: line(d.x, Y), Settings(X), ()),
    ],
)
def test_nested_and_pandas_arguments(model, argument, static):
    target = jb.from_numpyro(model, argument)
    assert target.log_density(VALUES) == pytest.approx(LINE, rel=1e-12)
    assert target.program.static_arrays == static


@pytest.mark.slow
@pytest.mark.parametrize("count", [lambda g: len(np.unique(g)), lambda g: g.max() + 1, lambda g: int(jnp.max(g)) + 1])
def test_an_array_that_is_needed_concretely_is_keyed_by_content(count, no_compilation):
    def model(group, y):
        with numpyro.plate("groups", count(group)):
            u = sample("u", dist.Normal(0.0, sample("sd", dist.Exponential(1.0))[0]))
        sample("y", dist.Normal(u[group], 1.0), obs=y)

    def check(group, y):
        u, target = np.arange(group.max() + 1.0), jb.from_numpyro(model, group, y)
        expected = stats.norm.logpdf(u).sum() - len(u) + stats.norm(u[group]).logpdf(y).sum()
        assert target.log_density({"u": u, "sd": np.ones(len(u))}) == pytest.approx(expected, rel=1e-12)
        assert target.program.static_arrays == ("group",)

    check(GROUP, Y)
    check(GROUP % 2, Y)
    with no_compilation():
        check(GROUP.copy(), X)


def test_nan_behind_a_mask():
    def rest(w, y, counts):
        with handlers.mask(mask=~jnp.isnan(y)):
            sample("y", dist.Normal(w, 1.0), obs=y)
            sample("counts", dist.Poisson(jnp.exp(w)), obs=counts)

    target = jb.from_numpyro(with_slope(rest), GAPS, np.where(SEEN, GROUP, np.nan))
    terms = stats.norm(0.4).logpdf(Y) + stats.poisson(np.exp(0.4)).logpmf(GROUP)
    assert target.log_density({"w": 0.4}) == pytest.approx(stats.norm.logpdf(0.4) + terms[SEEN].sum(), rel=1e-12)
    slope = -0.4 + (Y - 0.4 + GROUP - np.exp(0.4))[SEEN].sum()
    assert jax.grad(target.log_density)({"w": 0.4})["w"] == pytest.approx(slope, rel=1e-5)
    np.testing.assert_array_equal(target.observations["y"], GAPS)


@pytest.mark.slow
def test_obs_mask_has_numpyros_density_and_a_proper_posterior(same_density, assert_moments):
    model = with_slope(lambda w, y: sample("y", dist.Normal(w, 1.0).expand([3]), obs=y, obs_mask=~jnp.isnan(y)))
    target = same_density(model, {"w": 0.4, "y_unobserved": X[:3]}, GAPS[:3])
    draws = jb.sample(KEY, target, kernel=jb.mcmc.random_walk())
    mean = (Y[0] + Y[2]) / 3
    assert_moments(draws["w"], mean, 3**-0.5)
    assert_moments(draws["y"][..., 1], mean, (4 / 3) ** 0.5)
    arviz = draws.to_arviz()
    np.testing.assert_array_equal(arviz.observed_data["y_observed"], GAPS[:3])


@pytest.mark.slow
def test_conditioning_on_sites_and_arguments():
    prior = jb.from_numpyro(line, X)
    assert prior.latent == ("w", "sd", "y")
    fixed = prior.condition(y=Y).condition(sd=1.3)
    handled = jb.from_numpyro(handlers.condition(line, {"sd": 1.3, "y": Y}), X)
    for target in (fixed, handled):
        assert [target.variables[name].role for name in ("w", "sd", "y")] == ["latent", "fixed", "observed"]
        assert target.log_density({"w": 0.4}) == pytest.approx(LINE, rel=1e-12)
        predicted = target.predict(KEY, {"w": np.zeros(2000)})
        assert set(predicted) == {"y", "mean"}
        assert predicted["y"].std() == pytest.approx(1.3, abs=4 * 1.3 / np.sqrt(24_000))


@pytest.mark.slow
def test_a_site_may_share_its_name_with_an_argument(same_density):
    def model(sd, y):
        sample("y", dist.Normal(y[:-1], sample("sd", dist.Exponential(sd))), obs=y[1:])

    target = same_density(model, {"sd": 1.3}, 2.0, Y)
    terms = stats.norm(X[:-1], 1.3).logpdf(X[1:])
    np.testing.assert_allclose(target.condition(y=X).log_likelihood({"sd": 1.3})["y"], terms)
    assert target.condition(sd=1.3).latent == ()
    np.testing.assert_allclose(target.predict(KEY, {"sd": 1e-9}, y=X[:4])["y"], X[:3], atol=1e-7)
    assert target.sample_prior(KEY, 7)["y"].shape == (7, 5)


@pytest.mark.slow
@pytest.mark.parametrize("extra", [{}, {"y": None}])
def test_prediction_at_new_inputs(extra):
    predicted = jb.from_numpyro(line, X, Y).predict(
        KEY, {"w": [2.0, 3.0], "sd": [1e-9] * 2}, x=[1.0, 5.0, 7.0], **extra
    )
    np.testing.assert_allclose(predicted["y"], [[2, 10, 14], [3, 15, 21]], atol=1e-7)


def test_threads_and_the_callers_handlers_see_nothing_of_each_other():
    with handlers.trace() as seen, ThreadPoolExecutor(4) as pool:
        targets = list(pool.map(lambda size: jb.from_numpyro(line, np.ones(size)), range(20, 28)))
    assert [target.variables["y"].shape for target in targets] == [(size,) for size in range(20, 28)]
    assert not seen


def subsampled(w):
    with numpyro.plate("rows", 6, subsample_size=2):
        pass


def masked_covariate(w, x):
    sample("y", dist.Normal(w * x, 1.0).mask(SEEN), obs=Y)


@pytest.mark.parametrize(
    ("rest", "arguments", "error", "message"),
    [
        (subsampled, (), ModelError, "plate 'rows' subsamples"),
        (lambda w: numpyro.param("p", 1.0), (), ModelError, r"param\('p'\)"),
        (lambda w: numpyro.primitives.mutable("m", 1.0), (), ModelError, r"mutable\('m'\)"),
        (lambda w: numpyro.prng_key(), (), ModelError, "prng_key"),
        (lambda w: cond(w > 0, abs, abs, w), (), ModelError, "cond is not supported"),
        (lambda w: sample("w", dist.Normal()), (), ModelError, "Two sites are named 'w'"),
        (lambda w: jax.vmap(lambda m: sample("v", dist.Normal(m)))(X), (), ModelError, "'v' lies inside a JAX"),
        (lambda w, x: x if w > 0 else -x, (X,), ModelError, "value of a latent variable"),
        (lambda w, y: sample("y", dist.Normal(w * X), obs=y), (Y[:, None],), DataError, r"y has shape \(6, 1\)"),
        (lambda w, y: sample("y", dist.Normal(w * X[:, None]), obs=y), (Y,), DataError, r"y has shape \(6,\)"),
        (lambda w, y: sample("obs", dist.Normal(w), obs=y), (GAPS,), DataError, r"obs\[1\] is nan"),
        (lambda w, y: sample("y", dist.LogNormal(w), obs=y[1:]), (GROUP,), DataError, r"y\[2\] is 0.*support"),
        (lambda w, n: sample("y", dist.Binomial(n, logits=w), obs=GROUP), (GROUP * 0 + 1,), DataError, r"y\[2\] is 2"),
        (lambda w, y: sample("y", dist.Poisson(w**2), obs=y), (GROUP / 2,), DataError, r"y\[1\] is 0.5.*discrete"),
        (masked_covariate, (GAPS,), DataError, r"\[1\] is nan.*parameters of y"),
    ],
)
def test_refusals_name_the_cause(rest, arguments, error, message):
    with pytest.raises(error, match=message):
        jb.from_numpyro(with_slope(rest), *arguments)


def test_bad_names_and_calls():
    with pytest.raises(ModelError, match="Did you mean 'sd'"):
        jb.from_numpyro(line, X, Y).condition(sdd=1.0)
    with pytest.raises(ModelError, match="mean is a derived quantity"):
        jb.from_numpyro(line, X, Y).condition(mean=X)
    with pytest.raises(ModelError, match="missing a required argument: 'x'"):
        jb.from_numpyro(line, y=Y)
    with pytest.raises(ModelError, match="no sample site"):
        jb.from_numpyro(lambda: None)


def test_a_new_model_is_run_twice_and_compiles_nothing(no_compilation):
    runs = []

    def model(x, y):
        runs.append(1)
        sample("y", dist.Poisson(jnp.exp(sample("w", dist.Normal(0.0, 1.37)) * x)), obs=y)

    jb.from_numpyro(line, X, Y).log_density(VALUES)
    with no_compilation():
        np.testing.assert_array_equal(jb.from_numpyro(model, X, GROUP).observations["y"], GROUP)
        assert len(runs) == 2
        jb.from_numpyro(model, Y, GROUP[::-1])
        assert len(runs) == 3
