"""Each term against the Gaussian process that the manual says it is.

Given the sds, y is Gaussian with a dense covariance. The oracle integrates over their priors by quasi-Monte Carlo.
"""

import dataclasses
import functools

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import special, stats

import jbayes as jb
from jbayes.errors import DataError
from jbayes.interop import formula

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
SIZE = 24
TIMES = 1990 + np.delete(np.arange(SIZE + 3), [4, 11, 12])
DATA = pd.DataFrame({"x": RNG.uniform(5, 9, SIZE), "a": list("pqrs") * 6, "b": np.repeat(list("uvw"), 8), "t": TIMES})
DATA["f"] = RNG.permutation(list("klm") * 8)
DATA["y"] = (
    50 + 2 * DATA.x + 3 * RNG.normal(size=4)[np.arange(SIZE) % 4] + 4 * np.sin(TIMES / 3) + RNG.normal(0, 2, SIZE)
)
# Seen and new groups. The times are one that was seen, two in a gap, two forecasts and one before the start.
NEW = pd.DataFrame({"x": [5.5, 6, 7, 8, 8.5, 6.5], "a": list("pqzzsr"), "b": list("uvuzzw"), "f": list("klmklm")})
NEW["t"] = [1992, 2001, 2002, 2017, 2021, 1987]
ALL, UNIT = pd.concat([DATA, NEW]), DATA.y.std(ddof=0)
CENTERED = ((ALL.x - DATA.x.mean()) / DATA.x.std(ddof=0)).to_numpy()
LAGS = np.abs(np.subtract.outer(ALL.t.to_numpy(), ALL.t.to_numpy()))


def same(*columns):
    return np.prod([np.equal.outer(*[ALL[name].to_numpy(object)] * 2) for name in columns], axis=0)


def half_normal(u, scale=UNIT):
    return scale * special.ndtri((1 + u) / 2)


def intercepts(u):
    sd = half_normal(u[0])
    return sd**2 * same("a"), {"sd(1|a)": sd}


def nested_and_crossed(u):
    sds = dict(zip(["sd(1|a)", "sd(1|a:b)", "sd(1|f)"], half_normal(u), strict=False))
    return sum(sd**2 * same(*own) for sd, own in zip(sds.values(), ["a", "ab", "f"], strict=True)), sds


def independent(u):
    level, slope = half_normal(u[0]), half_normal(u[1], UNIT / np.sqrt(np.mean(DATA.x**2)))
    return (level**2 + slope**2 * np.outer(ALL.x, ALL.x)) * same("a"), {"sd(1|a)": level, "sd(x|a)": slope}


def correlated(u):
    level, slope, rho = half_normal(u[0]), half_normal(u[1]), 2 * u[2] - 1

    def covariance(first, second):
        return level**2 + rho * level * slope * (first + second) + slope**2 * first * second

    zero, scale = -DATA.x.mean() / DATA.x.std(ddof=0), DATA.x.std(ddof=0)
    at_zero = np.sqrt(covariance(zero, zero))
    found = {"sd(1|a)": at_zero, "sd(x|a)": slope / scale, "cor(1,x|a)": (rho * level + slope * zero) / at_zero}
    return covariance(CENTERED[:, None], CENTERED) * same("a"), found


def correlated_as_set(u):
    level, slope, rho = -3 * np.log(u[0]), half_normal(u[1], 0.5), 2 * stats.beta.ppf(u[2], 3, 3) - 1
    x = ALL.x.to_numpy()
    covariance = level**2 + rho * level * slope * np.add.outer(x, x) + slope**2 * np.outer(x, x)
    return covariance * same("a"), {"sd(1|a)": level, "sd(x|a)": slope, "cor(1,x|a)": rho}


def walk(u):
    sd, since = half_normal(u[0]), np.abs(ALL.t.to_numpy() - TIMES[0])
    return sd**2 * (np.add.outer(since, since) - LAGS) / 2, {"sd(rw(t))": sd}


def autoregression(u):
    sd, rho = half_normal(u[0]), 2 * u[1] - 1
    return sd**2 * rho**LAGS, {"sd(ar(t))": sd, "rho(ar(t))": rho}


def smooth(u):
    """With a knot at every x, the spline is integrated Brownian motion (Wahba, 1978), less its straight line."""
    x = ALL.x.to_numpy() - 5
    low, high, line = np.minimum.outer(x, x), np.maximum.outer(x, x), np.vander(x, 2)
    bend = np.eye(len(x)) - np.pad(line @ np.linalg.pinv(line[:SIZE]), [(0, 0), (0, len(NEW))])
    covariance, sd = bend @ (low**2 * (3 * high - low)) @ bend.T, half_normal(u[0])
    return sd**2 * covariance / np.diag(covariance)[:SIZE].mean(), {"sd(s(x))": sd}


SET = {"sd(1|a)": dist.Exponential(1 / 3), "sd(x|a)": dist.HalfNormal(0.5), "cor(1,x|a)": dist.LKJ(2, 3.0)}
CASES = {
    "(1 | a)": (intercepts, None),
    "(1 | a/b) + (1 | f)": (nested_and_crossed, None),
    "(x || a)": (independent, None),
    "(x | a)": (correlated, None),
    "(1 + x | a)": (correlated_as_set, SET),
    "rw(t)": (walk, None),
    "ar(t)": (autoregression, None),
    "s(x, k=24)": (smooth, {"s(x)": dist.HalfNormal(UNIT)}),
}
LEFT_TO_VALIDATE = "(x || a)", "(1 + x | a)"


@dataclasses.dataclass
class Oracle:
    log_evidence: float
    means: dict
    mean: np.ndarray
    sd: np.ndarray
    weights: np.ndarray
    solved: np.ndarray


@functools.cache
def oracle(kernel, widen=1.0):
    """``widen`` multiplies every prior's scale, which for this Gaussian model multiplies its covariance."""
    u = stats.qmc.Sobol(4, seed=0).random(2**14).T[..., None, None]
    latent, named = kernel(u[:3])
    sigma = half_normal(u[3])
    covariance = widen**2 * (latent + UNIT**2 * (4 + np.outer(CENTERED, CENTERED)) + sigma**2 * np.eye(len(ALL)))
    own, cross, y = covariance[:, :SIZE, :SIZE], covariance[:, :SIZE, SIZE:], (DATA.y - DATA.y.mean()).to_numpy()
    solved = np.linalg.solve(own, np.concatenate([np.broadcast_to(y[:, None], (len(own), SIZE, 1)), cross], axis=2))
    logs = -(solved[..., 0] @ y + np.linalg.slogdet(2 * np.pi * own)[1]) / 2
    weights, means = special.softmax(logs), np.einsum("sij,si->sj", cross, solved[..., 0])
    variances = np.diagonal(covariance, axis1=1, axis2=2)[:, SIZE:] - (cross * solved[..., 1:]).sum(1)
    assert 1 / (weights @ weights) > 300
    slope = UNIT**2 * solved[..., 0] @ CENTERED[:SIZE] / DATA.x.std(ddof=0)
    named = {name: weights @ np.ravel(x) for name, x in (named | {"sigma": sigma, "x": slope}).items()}
    sd = np.sqrt(weights @ (variances + means**2) - (weights @ means) ** 2)
    evidence = special.logsumexp(logs) - np.log(len(logs))
    return Oracle(evidence, named, DATA.y.mean() + weights @ means, sd, weights, solved[..., 0])


@functools.cache
def fitted(term):
    return formula.fit(f"y ~ x + {term}", DATA, priors=CASES[term][1])


@pytest.mark.parametrize("term", [term for term in CASES if term not in LEFT_TO_VALIDATE])
def test_the_posterior_and_predictions(term):
    fit, expected = fitted(term), oracle(CASES[term][0])
    table = fit.summary()
    assert fit.converged
    assert set(table.index) == {"intercept", *expected.means} == set(fit.priors)
    for name, mean in expected.means.items():
        # The second part is the oracle's own error.
        assert abs(table.loc[name, "mean"] - mean) < 4 * table.loc[name, "mcse_mean"] + 0.04 * table.loc[name, "sd"], (
            name
        )
    found = fit.predict(NEW)
    np.testing.assert_array_less(np.abs(found.mean - expected.mean), 0.15 * found.latent_std)
    np.testing.assert_allclose(found.std, expected.sd, rtol=0.05)


@pytest.mark.parametrize("term", ["(x | a)"])
def test_the_evidence_is_normalised(term):
    found = fitted(term).evidence
    assert not found.improper
    assert abs(found.log_evidence - oracle(CASES[term][0]).log_evidence) < 4 * found.se + 0.03


def test_group_effects_have_their_labels():
    expected, u = oracle(intercepts), stats.qmc.Sobol(4, seed=0).random(2**14).T
    members = np.equal.outer(DATA.a.to_numpy(object), np.array(list("pqrs"), object))
    means = expected.weights @ (half_normal(u[0])[:, None] ** 2 * (expected.solved @ members))
    found = fitted("(1 | a)").group_effects("a")
    assert (list(found.index), found.index.name, set(found["term"])) == (list("pqrs"), "a", {"intercept"})
    np.testing.assert_array_less(np.abs(found["mean"] - means), 4 * found["mcse_mean"] + 0.02 * found["sd"])
    nested = fitted("(1 | a/b) + (1 | f)")
    assert list(nested.group_effects("a:b").index[:4]) == ["p:u", "p:v", "p:w", "q:u"]
    with pytest.raises(DataError, match=r"several groups\. Name one of 'a', 'a:b', 'f'"):
        nested.group_effects()
    assert nested.group_effects("b:a").equals(nested.group_effects("b"))


def test_a_bayes_factor_comes_with_its_sensitivity():
    def none(u):
        return 0 * u[0] * same("a"), {}

    found = formula.compare({"groups": fitted("(1 | a)"), "line": formula.fit("y ~ x", DATA)})
    assert jb.evidence.compare(found.results).probabilities == pytest.approx(found.probabilities)
    predicted = found.results["groups"].predict(DATA)
    expected = [predicted.mean, predicted.latent_std, *predicted.interval(0.8, latent=True)]
    np.testing.assert_array_equal(predicted.summary(0.8, latent=True).iloc[:, :4].T, expected)
    table, sign = found.summary(), 1 if found.best == "line" else -1
    other = table.iloc[1]
    for column, widen in {"log_bayes_factor": 1.0, "halved": 0.5, "doubled": 2.0}.items():
        expected = oracle(intercepts, widen).log_evidence - oracle(none, widen).log_evidence
        assert other[column] == pytest.approx(sign * expected, abs=0.08), column
    assert table.loc["line", "log_evidence"] == pytest.approx(oracle(none).log_evidence, abs=0.03)
    assert "priors halved" in repr(found)


def test_a_new_group_of_counts_is_drawn_from_the_population():
    """Its mean is that of a log-normal, and its interval that of simulated counts."""
    data = DATA.assign(y=np.round(DATA.y / 5))
    fit = formula.fit("y ~ (1 | a)", data, family="poisson", priors={"(1 | a)": dist.Uniform(0.49, 0.51)})
    level, sd = (fit.draws[name].ravel() for name in ("intercept", "sd_a"))
    found, rng = fit.predict({"a": ["new"]}), np.random.default_rng(1)
    assert found.mean[0] == pytest.approx(np.mean(np.exp(level + sd**2 / 2)), rel=0.01)
    counts = rng.poisson(np.exp(level + sd * rng.normal(size=(100, len(sd)))))
    np.testing.assert_allclose(np.ravel(found.interval(0.8)), np.quantile(counts, [0.1, 0.9]), atol=1)
    assert found.std[0] == pytest.approx(counts.std(), rel=0.04)
