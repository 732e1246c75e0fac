import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

import jbayes as jb
from jbayes.errors import DataError, FitWarning, ModelError
from jbayes.interop import formula
from tests.storage.test_files import rewritten

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.uniform(1, 5, 90), "z": RNG.normal(size=90), "site": RNG.choice(list("abc"), 90)})
DATA["y"] = 2 * DATA.x * (DATA.site == "b") - DATA.z + 0.05 * RNG.normal(size=90)
DATA["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(90), "D")


@pytest.mark.quick
@pytest.mark.parametrize("frame", [DATA, pl.DataFrame(DATA.to_dict("list"))], ids=["pandas", "polars"])
def test_coefficients_keep_their_names(frame):
    fit, expected = formula.fit("y ~ x * site + z", frame), smf.ols("y ~ x * site + z", DATA).fit()
    assert set(fit.coef.index) == set(expected.params.index) - {"Intercept"}
    np.testing.assert_allclose(fit.coef, expected.params[fit.coef.index], atol=2e-3)
    np.testing.assert_allclose(fit.summary()["sd"], expected.bse[fit.coef.index], rtol=0.03)
    np.testing.assert_allclose(fit.predict(frame[:4]).mean, expected.fittedvalues[:4], atol=2e-3)


@pytest.mark.slow
def test_new_rows_get_the_training_encoding_also_after_saving(tmp_path):
    terms = "bspline(x, 5):site + scale(z) + poly(day, 2) + cr(z, df=3) + bs(x, df=4) + C(z > 0) + C(site, Sum):z"
    fit = formula.fit(f"log(x + y + 9) ~ {terms} + gaussian(x, z, 2)", DATA)
    jb.save(tmp_path / "fit", fit)
    whole, rows = fit.design(DATA), DATA[(DATA.site == "c") & (DATA.z > 0)].drop(columns="y").iloc[:3, ::-1]
    np.testing.assert_allclose(whole.filter(like="bspline").to_numpy().sum(1), 1)
    np.testing.assert_allclose(whole["scale(z)"], (DATA.z - DATA.z.mean()) / DATA.z.std())
    for own in (fit, jb.load(tmp_path / "fit")):
        pd.testing.assert_frame_equal(own.design(rows), whole.loc[rows.index], atol=1e-12)
        np.testing.assert_allclose(own.predict(rows).mean, fit.predict(DATA).mean[rows.index])
    with pytest.raises(ModelError, match="not a function of formulas"):
        jb.load(rewritten(tmp_path / "fit", "scale(z)", "__import__('os')")).predict(rows)


@pytest.mark.slow
def test_declared_categories_keep_their_order_and_new_levels_are_refused():
    data = DATA.assign(dose=pd.Categorical(DATA.site.map({"a": 10, "b": 5, "c": 1}), [10, 5, 1, 99]))
    fit = formula.fit("y ~ dose + log(x)", data)
    assert list(fit.coef.index) == ["dose[T.5]", "dose[T.1]", "log(x)"]
    with pytest.warns(FitWarning, match="Rows 1 and 2|Rows 1, 2"):
        found = fit.predict({"dose": [5, None, 1], "x": [2.0, 2.0, 0.0]}).mean
    np.testing.assert_allclose(found, [fit.intercept + fit.coef @ [1, 0, np.log(2)], np.nan, np.nan])
    with pytest.raises(DataError, match="'dose' has '99' on row 1, a level that the fit has not seen"):
        fit.predict({"dose": [5, 99], "x": [1.0, 1.0]})
    with pytest.raises(DataError, match="'x' held numbers"):
        fit.predict({"dose": [5], "x": ["wide"]})


@pytest.mark.slow
def test_weights_follow_the_rows_that_are_dropped():
    data = DATA.assign(z=DATA.z.mask(DATA.index < 3), n=np.arange(90) % 3)
    with pytest.warns(FitWarning, match="3 of 90 rows were dropped: z is missing in 3"):
        weighted = formula.fit("y ~ z + x", data, weights="n")
    repeated = formula.fit("y ~ z + x", data.loc[data.index.repeat(data.n)].dropna().sample(frac=1, random_state=0))
    np.testing.assert_allclose(weighted.coef, repeated.coef, rtol=1e-8)
