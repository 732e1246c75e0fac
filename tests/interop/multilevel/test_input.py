"""What a formula means before anything is sampled: its priors, its labels, and the errors that name bad input."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

from jbayes._tables import table_of
from jbayes.errors import DataError, FitWarning, ModelError
from jbayes.interop import formula
from jbayes.interop._multilevel.problem import Problem, Written
from jbayes.interop._multilevel.separation import separation_notes

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.uniform(1, 3, 24), "g": list("abcd") * 6, "f": RNG.permutation(list("klm") * 8)})
DATA = DATA.assign(
    t=np.arange(24), y=RNG.normal(size=24), k=RNG.integers(0, 4, 24), n=3, one="only", z=np.arange(24) % 2
)


def written(text, data=DATA, priors=None, **options):
    """A formula's model, which needs no sampling."""
    settings = formula.Settings(**options)
    (own,) = formula.specify(table_of(data), [formula.split(text)], settings.likelihood(), None)
    return Written(Problem(own, np.arange(len(own.table)), None, priors, settings.prior))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("y ~ x", {"family": "poisson"}, "'y' is .* on row 0, and 23 more .* whole numbers from 0 up"),
        ("k ~ x", {"family": "gamma"}, "'k' is 0 on row .* above 0"),
        ("z ~ x", {"family": "beta"}, "strictly between 0 and 1"),
        ("k ~ x", {"family": "binomial"}, "0 or 1, or counts written as cbind"),
        ("g ~ x", {"family": "binomial"}, "4 level.*family='categorical'"),
        ("g ~ x + (1 | f)", {}, "must be numbers for the gaussian family"),
        ("cbind(k, 2 - k) ~ x", {"family": "binomial"}, "2 - k is -1 on row .* more successes than trials"),
        ("cbind(x, n) ~ 1", {"family": "binomial"}, "whole numbers"),
        ("cbind(k, n - k) ~ x", {}, "give family='binomial'"),
        ("g ~ x", {"family": "ordinal"}, r"has no order.*ordered\(g, 'a', 'b', 'c', 'd'\)"),
        ("ordered(g, 'a', 'b') ~ x", {"family": "ordinal"}, "'g' has 'c' on row 2, which is not among"),
        ("y ~ x", {"family": "ordinal"}, "24 level.* in 24 rows"),
        ("k ~ 0 + x", {"family": "ordinal"}, "cutpoints take the intercept's place"),
        ("g ~ x + offset(x)", {"family": "categorical"}, "offset has no meaning"),
        ("y ~ x + (1 | one)", {}, "The group 'one' has one level, 'only'"),
        ("y ~ (n | g)", {}, "slope of n in 'g' is constant"),
        ("y ~ (1 | g) + (x | g)", {}, r"two parameters named 'sd\(1\|g\)'"),
        ("y ~ (1 | h)", {}, "no column 'h'"),
        ("y ~ (1 | g + f)", {}, "is no group term"),
        ("y ~ x:(1 | g)", {}, "must stand on its own"),
        ("y ~ x - s(x)", {}, r"s\(x\) must stand on its own"),
        ("y ~ s(x, t)", {}, r"It is written s\(x, k=20\)"),
        ("y ~ s(g)", {}, "'g' must hold numbers or dates"),
        ("y ~ s(z)", {}, "3 or more, not 2"),
        ("y ~ s(__import__('os'))", {}, "not a function of formulas"),
        ("y ~ factor(k)", {}, r"For categories, write C\(k\)"),
        ("y ~ as.factor(k) + (1 | g)", {}, r"For categories, write C\(k\)"),
        ("y ~ ns(x, 4)", {}, r"write cr\(x, df=5\)"),
        ("y ~ rw(k)", {}, "the time 0 is repeated, on row .* and row"),
        ("y ~ ar(x)", {}, "needs evenly spaced times"),
        ("y ~ 0 + rw(t)", {}, "needs an intercept"),
        ("y ~ (y | g)", {}, "predicts the response from itself"),
        ("n ~ (1 | g)", {}, "nothing to explain"),
        ("~ (1 | g)", {}, "needs a response"),
        ("k ~ x", {"family": "poison"}, "Did you mean 'poisson'"),
        ("k ~ x", {"family": "poisson", "link": "logit"}, "takes the link 'log', not 'logit'"),
        ("k ~ x", {"family": "poisson", "noise": "cauchy"}, "noise is for the gaussian family"),
        ("y ~ (1 | g)", {"ard": True}, "ard is for"),
        ("y ~ (1 | g)", {"priors": {"sd(1|h)": dist.HalfNormal(1.0)}}, r"Did you mean 'sd\(1\|g\)'"),
        ("y ~ (1 | g)", {"priors": {"sd(1|g)": dist.Normal(0.0, 1.0)}}, "is positive. Try dist.HalfNormal"),
        ("y ~ (x | g)", {"priors": {"cor(1,x|g)": dist.LKJ(3)}}, r"must be dist.LKJ\(2"),
        ("y ~ ar(t)", {"priors": {"rho(ar(t))": dist.Exponential(1.0)}}, "lies between -1 and 1"),
        ("y ~ (1 | g)", {"by": ["f"]}, "name of one column"),
        ("y ~ (1 | g)", {"by": "g"}, "has one level"),
    ],
)
def test_bad_input_is_named(text, options, message):
    with pytest.raises((DataError, ModelError), match=message):
        formula.fit(text, DATA, **options)


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("(1 | g) - 1 + x", "x sd(1|g)"),
        ("0 + x + (0 + x | g)", "x sd(x|g)"),
        ("(x || C(g))+z", "intercept z sd(1|g) sd(x|g)"),
        ("(1 | f/z/g)", "intercept sd(1|f) sd(1|f:z) sd(1|f:z:g)"),
        ("(1 | `a|b`) + I((x > 2) | (z > 0))", "intercept I((x>2)|(z>0)) sd(1|a|b)"),
        ("x + s(x) + s(t / 2, k=5)", "intercept x I(t/2) sd(s(x)) sd(s(t/2))"),
        (". + (1 | g) + rw(t) + offset(z) + (1 | `a|b`)", "intercept x f[T.l] f[T.m] sd(1|g) sd(1|a|b) sd(rw(t))"),
        ("ar(z + 2 * (t > 9), shared=True)", "intercept sd(ar(z+2*(t>9))) rho(ar(z+2*(t>9)))"),
    ],
)
def test_syntax(terms, names):
    data = DATA[["y", "x", "g", "f", "t", "z"]].assign(**{"a|b": DATA.k})
    assert [name.replace(" ", "") for name in written(f"y ~ {terms}", data).priors] == [*names.split(), "sigma"]


@pytest.mark.parametrize(
    ("column", "levels"),
    [
        (["1.1", "1.10", "007"], ("007", "1.1", "1.10")),
        (pd.Categorical([30, 4, 100]), (4, 30, 100)),
        ([10**17 + 1, 10**17 + 2, 5], (5, 10**17 + 1, 10**17 + 2)),
    ],
)
def test_groups_keep_the_users_labels(column, levels):
    data = DATA.assign(g=pd.Series(column).repeat(8).reset_index(drop=True))
    assert written("y ~ (1 | g)", data).problem.specification.groupings[0].levels == (levels,)


def test_a_recurring_class_is_told_from_a_typing_mistake():
    with pytest.raises(DataError, match=r"^For categories, write C\(k\)\. .* '3\+' on row"):
        formula.fit("y ~ k", DATA.assign(k=DATA.k.astype(str).replace("3", "3+")))
    with pytest.raises(DataError, match=r"^'k' looks numeric, but has '2o' on row 5\. Write a plain number"):
        formula.fit("y ~ k", DATA.assign(k=DATA.k.astype(str).mask(DATA.t == 5, "2o")))


def test_an_ordinal_response_keeps_its_order():
    declared = DATA.assign(f=pd.Categorical(DATA.f, list("klm"), ordered=True))
    for text, data, levels in [("f", declared, "klm"), ("ordered(f, 'm', 'k', 'l')", DATA, "mkl")]:
        response = written(f"{text} ~ x", data, family="ordinal").problem.specification.response
        assert [response.levels[k] for k in response.y] == list(DATA.f)
        assert response.levels == tuple(levels)


@pytest.mark.parametrize("term", ["ar", "rw"])
@pytest.mark.parametrize(("freq", "step"), [("MS", "1 month"), ("QE", "3 months"), ("W", "7 days")])
def test_months_are_whole_steps(term, freq, step):
    months = DATA.assign(t=pd.date_range("2020-01-01", periods=26, freq=freq).delete([3, 4]))
    model = written(f"y ~ {term}(t)", months)
    assert model.sketch.data[f"gaps_{term}_t"].tolist() == [1, 1, 3] + [1] * 20
    assert model.notes == [f"One step of {term}(t) is {step}."]


def prior_covariance(model):
    """Of η over the rows, from the prior's draws."""
    eta = model.sketch.target().sample_prior(jax.random.key(0), 40_000)["eta"]
    return eta.mean(0), np.cov(eta.reshape(len(eta), -1).T)


@pytest.mark.slow
def test_priors_depend_on_no_unit_origin_or_baseline():
    text, priors = "y ~ x * f + (x + f | g) + s(t) + rw(t) + bspline(z + x, 4)", {"s(t)": dist.HalfNormal(1.0)}
    moved = DATA.assign(x=2000 - 7 * DATA.x, z=-7 * DATA.z, y=1000 * DATA.y + 5, t=1990 + DATA.t / 12)
    moved["f"] = moved.f.map({"k": "z", "l": "a", "m": "b"})
    mean, covariance = prior_covariance(written(text, DATA, priors))
    other_mean, other = prior_covariance(written(text, moved, {"s(t)": dist.HalfNormal(1000.0)}))
    sd = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(((other_mean - 5) / 1000 - mean) / sd, 0, atol=0.03)
    np.testing.assert_allclose((other / 1e6 - covariance) / np.outer(sd, sd), 0, atol=0.06)


@pytest.mark.slow
def test_priors_treat_all_categories_alike_and_print_as_they_are():
    model = written("f ~ x + (1 | g)", family="categorical")
    draws = model.sketch.target().sample_prior(jax.random.key(0), 40_000)
    first, second = draws["eta"][:, 0], draws["eta"][:, 1]
    np.testing.assert_allclose([second.std(0), (second - first).std(0)], [first.std(0)] * 2, rtol=0.03)
    found = model.posterior({name: array[None] for name, array in draws.items()}, None, None).parameters()
    for name, prior in model.priors.items():
        centered = found[name] - prior.parameters.get("loc", 0)
        assert np.sqrt(np.mean(centered**2)) == pytest.approx(prior.parameters["scale"], rel=0.02), name


@pytest.mark.parametrize(
    ("family", "y", "cause"),
    [
        ("binomial", DATA.x > 2, "x"),
        ("binomial", DATA.z * (DATA.f != "l"), "f"),
        ("binomial", 0 * DATA.z, "the intercept"),
        ("poisson", (1 + DATA.k) * (DATA.f != "k"), "f"),
        ("ordinal", np.digitize(DATA.x, [1.6, 2.3]), "x"),
        ("categorical", np.where(DATA.x > 2.4, "high", DATA.z.astype(str)), "x"),
        ("binomial", DATA.z, None),
        ("poisson", DATA.k, None),
        ("ordinal", DATA.k, None),
        ("categorical", DATA.t % 3, None),
    ],
)
def test_separation_is_found(family, y, cause):
    notes = separation_notes(written("y ~ x + f", DATA.assign(y=y), family=family).problem)
    assert [note.split(" by ")[1].split(".")[0] for note in notes] == [cause] * bool(cause)


@pytest.mark.slow
def test_separation_gives_a_finite_answer_and_dropped_rows_are_counted():
    data = DATA.assign(y=(DATA.x > 2).astype(float).mask(DATA.t < 2), g=DATA.g.mask(DATA.t == 5))
    with pytest.warns(FitWarning, match="3 of 24 rows were dropped: y is missing in 2; g is missing in 1"):
        fit = formula.fit("y ~ x + (1 | g)", data, family="binomial")
    assert (fit.converged, fit.num_rows) == (True, 21)
    assert 0 < fit.summary().loc["x", "q5"] < fit.summary().loc["x", "q95"] < 30
    assert [note[:27] for note in fit.notes] == ["3 of 24 rows were dropped: ", "There is perfect separation"]
