import sys

import jax
import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import BayesianRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator, check_transformer_get_feature_names_out_pandas

import jbayes as jb
from jbayes.interop.sklearn import BasisTransformer, BayesianRegressor, GPRegressor

RNG = np.random.default_rng(0)
X = pd.DataFrame({"dose": RNG.uniform(-2, 2, 60), "age": RNG.normal(size=60)})
Y = X["dose"] ** 3 + X["age"] + 0.3 * RNG.normal(size=60)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jbayes.errors.JbayesWarning")
@pytest.mark.parametrize("estimator", [BayesianRegressor(), GPRegressor(num_starts=1), BasisTransformer()], ids=str)
def test_check_estimator(estimator):
    results = check_estimator(estimator, on_skip=None, on_fail=None)
    assert len(results) > 40
    assert [(found["check_name"], found["exception"]) for found in results if found["status"] == "failed"] == []


@pytest.mark.quick
def test_it_equals_bayesian_ridge_where_the_models_are_the_same():
    ours = BayesianRegressor(fit_intercept=False, standardize=False).fit(X, Y)
    theirs = BayesianRidge(fit_intercept=False, tol=1e-12, alpha_1=0, alpha_2=0, lambda_1=0, lambda_2=0).fit(X, Y)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-6)
    known = jb.regression.fit(X, Y, alpha=theirs.lambda_, beta=theirs.alpha_, intercept=False, standardize=False)
    np.testing.assert_allclose(known.predict(X).std, theirs.predict(X, return_std=True)[1], rtol=1e-6)
    np.testing.assert_allclose(known.covariance, theirs.sigma_, rtol=1e-6)
    assert np.all(ours.predict(X, return_std=True)[1] > known.predict(X).std)
    np.testing.assert_allclose([ours.result_.beta, ours.result_.alpha], [theirs.alpha_, theirs.lambda_], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jbayes.errors.ModelCheckWarning")
def test_pipelines_searches_and_joblib(tmp_path):
    pipeline = make_pipeline(BasisTransformer(), BayesianRegressor(ard=True)).set_output(transform="pandas")
    bases = [jb.basis.polynomial(degree, center=0.0, interactions=False) for degree in (1, 3)]
    search = GridSearchCV(pipeline, {"basistransformer__basis": bases}, cv=2).fit(X, Y)
    assert search.best_index_ == 1
    last = search.best_estimator_[-1]
    assert set(last.feature_names_in_[np.abs(last.coef_) > 0.3]) == {"dose^3", "age"}
    joblib.dump(search.best_estimator_, tmp_path / "model")
    np.testing.assert_array_equal(joblib.load(tmp_path / "model").predict(X), search.predict(X))
    check_transformer_get_feature_names_out_pandas("BasisTransformer", BasisTransformer())


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "variance"), [("student_t", lambda b: 2 / b), ("laplace", lambda b: 2 / b**2)])
def test_robust_noise_ignores_an_outlier_and_predicts_as_its_draws_do(noise, variance):
    x, y = X[["age"]], 2 * X["age"] + 0.3 * RNG.normal(size=60) + 30 * (np.arange(60) == X["age"].argmax())
    model = BayesianRegressor(noise=noise, random_state=0).fit(x, y)
    assert abs(model.coef_[0] - 2) < 0.25
    draws = jb.regression.sample(jax.random.key(1), x, y, noise=noise, num_chains=32, num_draws=500)
    curve = draws["intercept"] + 4 * draws["coef"][..., 0]
    expected = [[curve.mean()], [np.sqrt(curve.var() + variance(draws["beta"]).mean())]]
    np.testing.assert_allclose(model.predict(pd.DataFrame({"age": [4.0]}), return_std=True), expected, rtol=0.03)
    found = model.result_.predict([[4.0]]).interval(0.8, latent=True)
    np.testing.assert_allclose(np.ravel(found), np.quantile(curve, [0.1, 0.9]), atol=0.22 * curve.std())


def test_a_missing_package_names_its_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "jbayes.interop.sklearn")
    for module in ("sklearn", "matplotlib.pyplot"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match='extra "sklearn"'):
        import jbayes.interop.sklearn  # noqa: F401
    with pytest.raises(ImportError, match='extra "plot"'):
        jb.plot.transitions([[1.0]])
