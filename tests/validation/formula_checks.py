"""``make validate``: simulation-based calibration of every family, link and term of a formula, and its slower oracles.

The name keeps it out of ``make test-all``. Each check raises a false alarm about once in 1,000 runs with a new seed.
"""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jbayes as jb
from jbayes.interop import formula
from tests.interop.multilevel import test_terms
from tests.interop.multilevel.test_input import written
from tests.interop.multilevel.test_subsets import KEPT

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.uniform(1, 3, 12), "a": list("pqr") * 4, "b": np.repeat(list("uv"), 6), "n": 4})
DATA = DATA.assign(t=np.delete(np.arange(13), 5), y=RNG.normal(size=12), k=np.arange(12) % 4, p=RNG.uniform(size=12))
# The default priors of these would simulate responses that round to the edge of the support.
MODEST = {"intercept": dist.Normal(0.0, 0.5), "x": dist.Normal(0.0, 0.3)}
FAMILIES = {
    "gaussian": ("y ~ x", {}),
    "gaussian, log": ("p ~ x", {"link": "log", "priors": MODEST}),
    "binomial": ("I(k > 1) ~ x", {}),
    "binomial, probit": ("cbind(k, n - k) ~ x", {"link": "probit"}),
    "binomial, cloglog": ("cbind(k, n - k) ~ x", {"link": "cloglog", "priors": MODEST}),
    "poisson": ("k ~ x + offset(log(p))", {}),
    "negative_binomial": ("k ~ x", {}),
    "zero_inflated_poisson": ("k ~ x", {}),
    "gamma": ("p ~ x", {"priors": {"shape": dist.LogNormal(1.0, 0.7)}}),
    "beta": ("p ~ x", {"priors": MODEST | {"precision": dist.LogNormal(2.5, 0.4)}}),
    "ordinal": ("k ~ x", {}),
    "ordinal, probit": ("k ~ x", {"link": "probit"}),
    "categorical": ("a ~ x", {}),
}
TERMS = {
    "(1 | a)": "y",
    "(x | a)": "y",
    "(x || a)": "y",
    "(1 | a/b)": "y",
    "(1 | a) + (1 | b)": "cbind(k, n - k)",
    "s(x, k=5)": "y",
    "bspline(x, 4)": "cbind(k, n - k)",
    "rw(t)": "y",
    "ar(t)": "y",
}


@pytest.fixture(autouse=True)
def _drop_compiled_programs_after_each():
    yield
    jax.clear_caches()


def assert_calibrated(text, **options):
    result = jb.validation.calibrate(jax.random.key(0), written(text, DATA, **options).sketch.target())
    assert result.calibrated, result


@pytest.mark.parametrize("name", FAMILIES)
def test_family(name):
    text, options = FAMILIES[name]
    assert_calibrated(text, family=name.partition(",")[0], **options)


@pytest.mark.parametrize("term", TERMS)
def test_term(term):
    assert_calibrated(f"{TERMS[term]} ~ {term}", family="gaussian" if TERMS[term] == "y" else "binomial")


@pytest.mark.parametrize("term", test_terms.LEFT_TO_VALIDATE)
def test_more_terms_against_their_gaussian_process(term):
    test_terms.test_the_posterior_and_predictions(term)


@pytest.mark.parametrize("term", test_terms.CASES)
def test_every_terms_evidence(term):
    test_terms.test_the_evidence_is_normalised(term)


def test_series_of_unequal_length_share_their_times():
    rows = KEPT[KEPT.t < KEPT.region.map({"north": 12, "south": 9, "west": 0})]
    fits, later = formula.fit("count ~ rw(t)", rows, family="poisson", by="region"), {"t": [8, 10]}
    alone = formula.fit("count ~ rw(t)", rows[rows.region == "south"], family="poisson").predict(later)
    found = fits.predict(later | {"region": ["south"] * 2})
    np.testing.assert_allclose(found.interval(0.5, latent=True), alone.interval(0.5, latent=True), rtol=0.12)
