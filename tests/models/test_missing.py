"""Masked arrays as missing values."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import special, stats

import jbayes as jb
from jbayes.errors import DataError, ModelError

KEY = jax.random.key(0)
X = np.array([0.3, -1.2, 0.8, 1.9, -0.4, 1.1, 0.2, -0.9])
Y = np.array([0.9, -2.0, 1.1, 4.2, -0.3, 2.6, 0.1, -2.2])
GONE = np.array([0, 1, 0, 0, 0, 1, 0, 0], bool)


def masked(values, gone=GONE):
    """What lies behind the mask must not matter."""
    return np.ma.array(np.where(gone, np.nan if values.dtype.kind == "f" else -999, values), mask=gone)


def line(x, y=None):
    w = numpyro.sample("w", dist.Normal(0.0, 2.0))
    with numpyro.plate("row", len(x)):
        numpyro.sample("obs", dist.Normal(w * x, 0.5), obs=y)


LINE = jb.Model(w=dist.Normal(0.0, 2.0), obs=lambda w, x: dist.Normal(w * x, 0.5))
PRECISION = 0.25 + 4 * X[~GONE] @ X[~GONE]
MEAN = 4 * X[~GONE] @ Y[~GONE] / PRECISION


@pytest.mark.quick
@pytest.mark.slow
@pytest.mark.parametrize("written", ["functions", "numpyro"])
def test_missing_outcomes_count_for_nothing_and_are_imputed(written, assert_moments):
    target = LINE.condition(x=X, obs=masked(Y)) if written == "functions" else jb.from_numpyro(line, X, masked(Y))
    assert target.latent == ("w",)
    np.testing.assert_array_equal(target.observations["obs"].mask, GONE)
    exact = stats.multivariate_normal(cov=4 * np.outer(X[~GONE], X[~GONE]) + 0.25 * np.eye(6)).logpdf(Y[~GONE])
    np.testing.assert_allclose(jb.evidence.compute(KEY, target).log_evidence, exact, rtol=1e-10)
    draws = jb.sample(KEY, target)
    assert_moments(draws["w"], MEAN, PRECISION**-0.5)
    whole = target.impute(KEY, draws)["obs"]
    assert np.all(whole[..., ~GONE] == Y[~GONE])
    assert_moments(whole[..., GONE], MEAN * X[GONE], np.sqrt(X[GONE] ** 2 / PRECISION + 0.25))
    assert target.predict(KEY, {"w": 1.0}, x=np.ones(3))["obs"].shape == (3,)
    data = draws.to_arviz()
    np.testing.assert_array_equal(np.isnan(data["observed_data"]["obs"]), GONE)
    terms = stats.norm.logpdf(Y[~GONE], draws["w"][..., None] * X[~GONE], 0.5)
    np.testing.assert_allclose(data["log_likelihood"]["obs"], terms)
    exported = log_density(target.to_numpyro(), (), {}, {"w": 1.5})[0]
    np.testing.assert_allclose(exported, target.log_density({"w": 1.5}), rtol=1e-5)


def test_new_data_replace_the_gaps():
    target = jb.from_numpyro(line, X, masked(Y))
    prior, terms = stats.norm.logpdf(1.0, 0, 2), stats.norm.logpdf(Y, X, 0.5)
    for other, kept in ((target.condition(y=Y), True), (target.condition(y=masked(Y, ~GONE)), GONE)):
        np.testing.assert_allclose(other.log_density({"w": 1.0}), prior + np.sum(terms * kept))
    for same in (target.condition(x=X), pickle.loads(pickle.dumps(target))):
        np.testing.assert_allclose(same.log_density({"w": 1.0}), prior + terms[~GONE].sum())
    traced = jax.jit(lambda target, x: target.condition(x=x).log_density({"w": 1.0}))(target, X)
    np.testing.assert_allclose(traced, prior + terms[~GONE].sum(), rtol=1e-5)


def test_repeated_observations_keep_their_shape():
    target = jb.Model(m=dist.Normal(), y=lambda m: dist.Normal(m, 1.0)).condition(y=masked(Y))
    assert len(np.unique(target.predict(KEY, {"m": 0.0})["y"])) == 8


def with_a_predictor(x, y):
    m = numpyro.sample("m", dist.Normal(0.0, 1.0))
    x = numpyro.sample("x", dist.Normal(m, 1.0), obs=x)
    numpyro.sample("y", dist.Normal(2 * x, 0.5), obs=y)


PREDICTOR = jb.Model(m=dist.Normal(0.0, 1.0), x=lambda m: dist.Normal(m, 1.0), y=lambda x: dist.Normal(2 * x, 0.5))


@pytest.mark.slow
@pytest.mark.parametrize("written", ["functions", "numpyro"])
def test_a_predictor_is_imputed(written, assert_moments, tmp_path):
    lost = np.isin(np.arange(8), [0, 5])
    x, y = masked(X), masked(Y, lost)
    target = PREDICTOR.condition(x=x, y=y) if written == "functions" else jb.from_numpyro(with_a_predictor, x, y)
    of_x = 1 + np.eye(8)
    joint, gone = np.block([[of_x, 2 * of_x], [2 * of_x, 4 * of_x + 0.25 * np.eye(8)]]), np.append(GONE, lost)
    known, seen = joint[~gone][:, ~gone], np.append(X, Y)[~gone]
    gain = np.linalg.solve(known, joint[~gone][:, gone]).T
    draws = jb.sample(KEY, target)
    whole = target.impute(KEY, draws)
    found = np.concatenate([whole["x"], whole["y"]], axis=-1)
    assert_moments(found[..., gone], gain @ seen, np.sqrt(np.diag(joint[gone][:, gone] - gain @ joint[~gone][:, gone])))
    np.testing.assert_array_equal(whole["x"][..., GONE], draws["x_missing"])
    assert list(draws.summary().index) == ["m", "x_missing[1]", "x_missing[5]"]
    exact = stats.multivariate_normal(cov=known).logpdf(seen)
    np.testing.assert_allclose(jb.evidence.compute(KEY, target).log_evidence, exact, rtol=1e-9)
    terms = draws.to_arviz()["log_likelihood"]
    assert terms["x"].shape == terms["y"].shape == (16, 250, 6)
    # As many entries are missing from the new rows, and yet they are not the fitted ones.
    new = target.predict(KEY, draws, x=masked(X))
    assert_moments(new["x_missing"] - draws["m"][..., None], 0.0, 1.0)
    jb.save(tmp_path / "draws", draws)
    np.testing.assert_array_equal(target.impute(KEY, jb.load(tmp_path / "draws", target=target))["y"], whole["y"])


@pytest.mark.slow
def test_a_discrete_predictor_that_is_an_index():
    shares, levels, g = np.array([0.5, 0.3, 0.2]), np.array([-2.0, 0.0, 2.0]), np.array([1, 0, 2, 2, 1, 2, 1, 0])
    model = jb.Model(g=dist.Categorical(shares), y=lambda g: dist.Normal(jnp.asarray(levels)[g], 1.5))
    found = jb.sample(KEY, model.condition(g=masked(g), y=Y))["g_missing"][..., None] == np.arange(3)
    exact = special.softmax(np.log(shares) + stats.norm.logpdf(Y[GONE, None], levels, 1.5), axis=1)
    assert np.all(np.abs(found.mean((0, 1)) - exact) < 4 * np.sqrt(exact * (1 - exact) / 4000))


def test_a_predictor_of_any_family_with_bounds_of_its_own():
    low = X - 1
    model = jb.Model(x=lambda low: dist.TruncatedNormal(0.0, 1.0, low=low), y=lambda x: dist.Normal(x, 1.0))
    target = model.condition(low=low, x=masked(X), y=Y)
    exact = stats.truncnorm.logpdf(X, low, np.inf).sum() + stats.norm.logpdf(Y, X).sum()
    np.testing.assert_allclose(target.log_density({"x_missing": X[GONE]}), exact)
    np.testing.assert_allclose(target.unconstrained.to_values(np.zeros(2))["x_missing"], low[GONE] + 1)
    for own, bound in zip(target.sample_prior(KEY, 2000)["x_missing"].T, low[GONE], strict=True):
        assert stats.kstest(own, stats.truncnorm(bound, np.inf).cdf).pvalue > 1e-3


def autoregression(y):
    def step(last, value):
        return numpyro.sample("y", dist.Logistic(0.8 * last, 1.0), obs=value), None

    scan(step, y[0], y[1:])


@pytest.mark.slow
def test_gaps_in_an_autoregression(assert_moments):
    target = jb.from_numpyro(autoregression, masked(Y))
    grid, density = np.linspace(-20, 20, 4001)[:, None], stats.logistic.pdf
    weights = density(grid - 0.8 * Y[[0, 4]]) * density(Y[[2, 6]] - 0.8 * grid) * 0.01
    mean, square = ((weights * grid**power).sum(0) / weights.sum(0) for power in (1, 2))
    assert_moments(jb.sample(KEY, target)["y_missing"], mean, np.sqrt(square - mean**2))
    exact = np.log([*weights.sum(0), *density(Y[[3, 4, 7]] - 0.8 * Y[[2, 3, 6]])]).sum()
    later = target.predict(KEY, {"y_missing": np.array([7.0, 8.0])}, y=np.append(Y, 0.0), lengthen="y")["y"]
    np.testing.assert_array_equal(later[:-1], [7, *Y[2:5], 8, *Y[6:]])
    # SMC draws the missing steps from the model, each given the step before it.
    found = jb.evidence.compute(KEY, target, method="smc")
    assert abs(found.log_evidence - exact) < 4 * found.se < 0.1
    with pytest.raises(DataError, match="y depends on masked entries of the argument y"):
        jb.from_numpyro(autoregression, masked(Y, np.arange(8) == 0))


@pytest.mark.slow
@pytest.mark.parametrize("read", [False, True])
def test_rows_of_a_multivariate_normal_that_are_seen_in_part(read, assert_moments):
    covariance, rows = np.array([[1.0, 1.2], [1.2, 4.0]]), np.c_[X, Y][:3]
    gone = np.array([[0, 1], [0, 0], [1, 1]], bool)
    more = dict(total=lambda z: z.sum()) if read else {}
    target = jb.Model(m=dist.Normal(), z=lambda m: dist.MultivariateNormal(jnp.full(2, m), covariance), **more)
    target = target.condition(z=masked(rows, gone))
    joint, seen = 1 + np.kron(np.eye(3), covariance), ~gone.ravel()
    gain = np.linalg.solve(joint[seen][:, seen], joint[seen][:, ~seen]).T
    draws = jb.sample(KEY, target)
    spread = np.sqrt(np.diag(joint[~seen][:, ~seen] - gain @ joint[seen][:, ~seen]))
    assert_moments(target.impute(KEY, draws)["z"][..., gone], gain @ rows[~gone], spread)
    terms = target.log_likelihood({"m": 0.0} | ({"z_missing": np.ones(3)} if read else {}))["z"]
    exact = [stats.norm.logpdf(rows[0, 0]), stats.multivariate_normal(cov=covariance).logpdf(rows[1]), 0]
    np.testing.assert_allclose(terms, exact)


def test_observations_that_the_model_works_out():
    def signs(y):
        p = numpyro.sample("p", dist.Uniform())
        with numpyro.handlers.scale(scale=0.5):
            numpyro.sample("up", dist.Bernoulli(p).expand([8]).to_event(1), obs=(y > 0).astype(int))

    found = jb.from_numpyro(signs, masked(Y)).log_density({"p": 0.3})
    np.testing.assert_allclose(found, 0.5 * stats.bernoulli.logpmf(Y[~GONE] > 0, 0.3).sum())


@pytest.mark.slow
@pytest.mark.parametrize("form", ["array", "long table", "numpyro"])
def test_each_data_set_of_a_batch_has_its_own_gaps(form):
    gone = np.array([np.zeros(8, bool), GONE, ~GONE])
    y = masked(np.tile(Y, (3, 1)), gone)
    if form == "long table":
        gone[0, 6:], rows = True, np.r_[:6, 8:24]
        batch = LINE.condition_each(rows // 8, x=np.tile(X, 3)[rows], obs=y.ravel()[rows])
    elif form == "array":
        batch = LINE.condition(x=X).condition_each(obs=y)
    else:
        batch = jb.from_numpyro(line, X, Y).condition_each(y=list(y))
    exact = stats.norm.logpdf(1.0, 0, 2) + ~gone @ stats.norm.logpdf(Y, X, 0.5)
    np.testing.assert_allclose(batch.log_density({"w": np.ones(3)}), exact)
    np.testing.assert_array_equal(np.isnan(batch.observations["obs"]), gone)
    whole = batch.impute(KEY, {"w": np.ones((3, 2000))})["obs"][1]
    assert np.all(whole[:, ~GONE] == Y[~GONE])
    assert stats.kstest((whole - X)[:, GONE].ravel(), stats.norm(0, 0.5).cdf).pvalue > 1e-3


def ignores_what_sample_returns(x, y):
    numpyro.sample("x", dist.Normal(0.0, 1.0), obs=x)
    numpyro.sample("y", dist.Normal(x, 1.0), obs=y)


def centres(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("m", dist.Normal()), 1.0), obs=y - y.mean())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: LINE.condition(x=masked(X), obs=Y), DataError, "Give x a distribution"),
        (lambda: LINE.condition(x=X, obs=masked(Y).data), DataError, "np.ma.masked_invalid"),
        (lambda: jb.from_numpyro(line, masked(X), Y), DataError, "obs depends on masked entries of the argument x"),
        (lambda: jb.from_numpyro(ignores_what_sample_returns, masked(X), Y), DataError, "x = numpyro.sample"),
        (lambda: jb.from_numpyro(centres, masked(Y)), DataError, "computed from several entries of y"),
        (lambda: jb.Model(y=dist.GaussianRandomWalk(1.0, 8)).condition(y=masked(Y)), DataError, "Mask whole events"),
        (lambda: PREDICTOR.condition_each(x=[X, masked(X)], y=[Y, Y]), ModelError, "one at a time"),
        (lambda: LINE.condition(x=X, obs=Y).impute(KEY, {"w": 1.0}), DataError, "Nothing is missing"),
    ],
)
def test_what_cannot_be_missing_is_refused(make, error, message):
    with pytest.raises(error, match=message):
        make()
