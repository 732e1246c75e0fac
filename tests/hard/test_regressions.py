"""Every way to fit y on x, on hard input: a right answer, or an error or a warning that says why not."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest

import jbayes as jb
from jbayes import regression
from jbayes.errors import JbayesError, JbayesWarning
from jbayes.interop import formula
from jbayes.interop.sklearn import BayesianRegressor, GPRegressor

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
# Whole numbers, which every type holds exactly.
X = np.c_[RNG.integers(-40, 40, 40), RNG.integers(2, size=40)].astype(float)
Y = np.round(100 + X @ [3.0, -80.0] + 4 * RNG.normal(size=40))


def _band(result, x):
    found = result.predict(x)
    return found.mean, found.std


def _line(result, x):
    return (np.asarray(x, float) @ result.coef + result.intercept,)


def _sampled(x, y, noise):
    draws = regression.sample(KEY, x, y, noise=noise, num_chains=64, num_draws=500)
    return (np.asarray(x, float) @ draws["coef"].mean((0, 1)) + draws["intercept"].mean(),)


def _frame(x, y):
    return pd.DataFrame(x).set_axis(["a", "b"], axis=1).assign(y=np.asarray(y))


def _left_out(x, y):
    found = regression.leave_one_out(regression.fit(x, y), x, y)
    return found.mean, found.std


# Each gives the fitted values, and any spread of new ones.
FITS = {
    "fit": lambda x, y: _band(regression.fit(x, y), x),
    "ard": lambda x, y: _band(regression.fit(x, y, ard=True), x),
    "integrate": lambda x, y: _band(regression.integrate(x, y), x),
    "select": lambda x, y: _band(regression.select(x, y), x),
    "stream": lambda x, y: _band(regression.stream(2).update(x, y).fit(), x),
    "sample": lambda x, y: _sampled(x, y, "gaussian"),
    "robust": lambda x, y: _sampled(x, y, "student_t"),
    "least_squares": lambda x, y: _line(regression.least_squares(x, y), x),
    "lad": lambda x, y: _line(regression.lad(x, y), x),
    "map_estimate": lambda x, y: _line(regression.map_estimate(x, y, 1e-9), x),
    "compare_bases": lambda x, y: _band(regression.compare_bases(x, y, {"line": jb.basis.polynomial(1)}), x),
    "leave_one_out": _left_out,
    "gp": lambda x, y: _band(jb.gp.fit(x, y), x),
    "formula": lambda x, y: _band(formula.fit("y ~ a + b", _frame(x, y)), _frame(x, y)),
    "sklearn": lambda x, y: BayesianRegressor().fit(x, y).predict(x, return_std=True),
    "sklearn_gp": lambda x, y: GPRegressor().fit(x, y).predict(x, return_std=True),
}
# Chains part ways over a rounding, so only their Monte Carlo error bounds the gap.
TOLERANCES = {"sample": 0.06, "robust": 0.2}
pytestmark = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.optimized) if name in TOLERANCES else name for name in FITS]
)


def assert_near_least_squares(found, x, y):
    """The signal is 20 times the noise, so every method's line lies within about one noise sd of that one."""
    design = np.c_[np.ones(len(y)), x]
    line = design @ np.linalg.lstsq(design, y)[0]
    noise = np.std(y - line)
    assert np.abs(found[0] - line).max() < 1.5 * noise
    for spread in found[1:]:
        assert np.all((spread > 0.8 * noise) & (spread < 2 * noise))


@pytest.mark.slow
def test_units_change_nothing(name):
    plain = FITS[name](X, Y)
    assert_near_least_squares(plain, X, Y)
    corners = [([1e-12, 1e12], 1e12), ([1e12, 1e12], 1e-12), ([1e-12, 1e-12], 1e12)]
    drawn = [(own[:2], own[2]) for own in 10 ** np.random.default_rng(1).uniform(-12, 12, (2, 3))]
    for x_unit, y_unit in corners + drawn:
        found = np.array(FITS[name](X * x_unit, Y * y_unit)) / y_unit
        np.testing.assert_allclose(found, plain, rtol=0, atol=TOLERANCES.get(name, 1e-3))


@pytest.mark.slow
def test_types_change_nothing(name):
    table = pd.DataFrame({"a": X[:, 0].astype(np.int8), "b": X[:, 1].astype(bool)}, index=np.arange(len(X))[::-1])
    nullable = table.convert_dtypes(), pd.Series(Y, dtype="Int64")
    forms = [(X.astype(kind), Y.astype(kind)) for kind in (np.int16, np.float32)]
    forms += [(X.tolist(), Y.tolist()), (table, pd.Series(Y)), nullable, (np.asfortranarray(X), np.repeat(Y, 2)[::2])]
    plain = FITS[name](X, Y)
    for x, y in forms:
        np.testing.assert_allclose(FITS[name](x, y), plain, rtol=0, atol=TOLERANCES.get(name, 1e-3))


def outcome(name, x, y):
    """The result, or None where an error or a warning says that there is none to trust."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = FITS[name](x, y)
        except ValueError as error:
            # scikit-learn's own checks come first in its estimators.
            if not (isinstance(error, JbayesError) or name.startswith("sklearn")):
                raise
            return None
    assert [str(own.message) for own in caught if not issubclass(own.category, JbayesWarning)] == []
    return None if caught else found


@pytest.mark.slow
@pytest.mark.parametrize("second", [X[:, 0], np.zeros(len(X)), np.full(len(X), 1e9)], ids=["twin", "zero", "constant"])
def test_a_column_that_adds_nothing(name, second):
    y = Y + 80 * X[:, 1]
    found = outcome(name, np.c_[X[:, 0], second], y)
    # Without a prior, the weights are not identified.
    if found is not None or name not in ("least_squares", "lad"):
        assert_near_least_squares(found, X[:, 0], y)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [slice(1), slice(None)], ids=["one row", "constant y"])
def test_a_constant_is_its_own_fit(name, rows):
    if (found := outcome(name, X[rows], np.full(len(X), 7.0)[rows])) is not None:
        np.testing.assert_allclose(found[0], 7, atol=0.05)
        assert not np.isnan(found).any()


@pytest.mark.parametrize("fault", ["no rows", "nan", "inf", "text"])
def test_no_answer_without_numbers(name, fault):
    spoilt = X.astype(object if fault == "text" else float)
    spoilt[3, 0] = {"nan": np.nan, "text": "three"}.get(fault, np.inf)
    assert outcome(name, *((X[:0], Y[:0]) if fault == "no rows" else (spoilt, Y))) is None
