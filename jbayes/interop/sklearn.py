"""Regressions, Gaussian processes and bases as scikit-learn estimators."""

from __future__ import annotations

from typing import Any, Self

import jax
import numpy as np

from jbayes import basis as bases
from jbayes import gp, regression
from jbayes._core.extras import optional
from jbayes.errors import DataError
from jbayes.regression import sampled

optional("sklearn", "sklearn", "jbayes.interop.sklearn")

from sklearn.base import BaseEstimator, RegressorMixin, TransformerMixin  # noqa: E402
from sklearn.utils.validation import check_array, check_is_fitted, check_random_state, validate_data  # noqa: E402

__all__ = ["BasisTransformer", "BayesianRegressor", "GPRegressor"]

# Predictions are made for this many rows at a time.
_ROWS = 4096


def _weights(sample_weight: Any, x: np.ndarray) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = np.full(len(x), sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (len(x),) or not weights.any():
        raise DataError(f"sample_weight needs a weight for each of the {len(x)} rows, and not all may be zero.")
    return weights


class _Regressor(RegressorMixin, BaseEstimator):
    def _training_data(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        x, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, ensure_min_samples=2)
        return x, y.astype(np.float64)

    def _predict(self, x: np.ndarray) -> Any:
        return self.result_.predict(x)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The predictive mean at each row. With ``return_std``, also the sd of a new observation there."""
        check_is_fitted(self)
        x = validate_data(self, X, dtype=np.float64, reset=False)
        parts = (self._predict(x[start : start + _ROWS]) for start in range(0, len(x), _ROWS))
        if not return_std:
            return np.concatenate([part.mean for part in parts])
        mean, std = np.concatenate([[part.mean, part.std] for part in parts], axis=1)
        return mean, std


class BayesianRegressor(_Regressor):
    """Bayesian linear regression on the columns of X, or on a basis.

    Args:
        basis: From ``jb.basis``.
        method: ``"optimize"`` sets α and β by the evidence, as ``jb.regression.fit``. ``"integrate"`` integrates them
            out. It counts only for Gaussian noise and weights; any other pairing is sampled.
        ard: Whether each weight gets its own α, which prunes columns.
        noise: ``"gaussian"``, ``"student_t"``, ``"laplace"`` or ``"cauchy"``.
        prior: One of those, or ``"horseshoe"``.
        noise_df: The degrees of freedom of Student-t noise. By default 4.
        fit_intercept: Whether there is an intercept, which is integrated out.
        standardize: Whether the prior sees each column divided by its sd.
        random_state: Decides the draws of a model that is sampled.

    Attributes:
        coef_: The posterior mean of the weights.
        intercept_: That of the intercept.
        sigma_: The posterior covariance of the weights.
        log_evidence_: NaN for a model that is sampled.
        result_: The jbayes fit. For a model that is sampled, it predicts from rows of the basis.

    >>> from jbayes.interop.sklearn import BayesianRegressor
    >>> model = BayesianRegressor().fit(np.arange(6)[:, None], [1.1, 2.9, 5.2, 6.8, 9.1, 10.9])
    >>> np.round(model.predict([[2.5]], return_std=True), 2)
    array([[6.  ],
           [0.33]])
    """

    def __init__(
        self,
        basis: bases.Basis | None = None,
        *,
        method: str = "optimize",
        ard: Any = False,
        noise: Any = "gaussian",
        prior: Any = "gaussian",
        noise_df: float | None = None,
        fit_intercept: bool = True,
        standardize: bool = True,
        random_state: Any = None,
    ) -> None:
        self.basis, self.method, self.ard = basis, method, ard
        self.noise, self.prior, self.noise_df = noise, prior, noise_df
        self.fit_intercept, self.standardize, self.random_state = fit_intercept, standardize, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A weight is the number of times that its row counts."""
        x, y = self._training_data(X, y)
        weights = _weights(sample_weight, x)
        exact = (self.noise, self.prior, self.noise_df) == ("gaussian", "gaussian", None)
        options: Any = dict(intercept=self.fit_intercept, standardize=self.standardize, weights=weights)
        if self.method not in ("optimize", "integrate"):
            raise DataError(f"method must be 'optimize' or 'integrate', not {self.method!r:.60}.")
        if self.ard is not False and not (exact and self.method == "optimize"):
            raise DataError("ard needs method='optimize', with Gaussian noise and weights. Try prior='horseshoe'.")
        result: Any
        self._features = None
        if not exact:
            self._features = None if self.basis is None else self.basis.learn(x, weights)
            key = jax.random.key(check_random_state(self.random_state).randint(2**31))
            options |= dict(noise=self.noise, prior=self.prior, noise_df=self.noise_df, distributed=False)
            draws = regression.sample(key, x, y, basis=self._features, **options)
            result = sampled(draws, draws.converged, self.noise, self.noise_df)
        elif self.method == "optimize":
            result = regression.fit(x, y, basis=self.basis, ard=self.ard, **options)
        else:
            result = regression.integrate(x, y, basis=self.basis, **options)
        self.result_, self.coef_, self.intercept_ = result, result.coef, float(result.intercept)
        self.log_evidence_ = float(getattr(result, "log_evidence", np.nan))
        return self

    @property
    def sigma_(self) -> np.ndarray:
        return self.result_.covariance

    def _predict(self, x: np.ndarray) -> Any:
        return self.result_.predict(x if self._features is None else self._features(x))


class GPRegressor(_Regressor):
    """Gaussian process regression, with the arguments of ``jb.gp.fit``. Its rows cannot be weighted.

    Attributes:
        kernel_: The kernel with its fitted hyperparameters.
        log_evidence_: The evidence there.
        result_: The ``jb.gp.Fit``.
    """

    def __init__(
        self,
        kernel: gp.Kernel | None = None,
        *,
        noise_variance: float | None = None,
        fit_intercept: bool = True,
        tune: Any = (),
        num_starts: int = 5,
    ) -> None:
        self.kernel, self.noise_variance, self.fit_intercept = kernel, noise_variance, fit_intercept
        self.tune, self.num_starts = tune, num_starts

    def fit(self, X: Any, y: Any) -> Self:
        options: Any = dict(noise_variance=self.noise_variance, tune=self.tune, num_starts=self.num_starts)
        self.result_ = gp.fit(*self._training_data(X, y), self.kernel, intercept=self.fit_intercept, **options)
        self.kernel_, self.log_evidence_ = self.result_.kernel, float(self.result_.log_evidence)
        return self


class BasisTransformer(TransformerMixin, BaseEstimator):
    """The features of a ``jb.basis``, by default a quadratic. ``basis_`` is the basis as it has learned."""

    def __init__(self, basis: bases.Basis | None = None) -> None:
        self.basis = basis

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        x, basis = validate_data(self, X, dtype=np.float64), bases.polynomial(2) if self.basis is None else self.basis
        if not isinstance(basis, bases.Basis):
            raise DataError(f"basis must come from jb.basis, such as jb.basis.bspline(8), not {basis!r:.60}.")
        self.basis_ = basis.learn(x, _weights(sample_weight, x))
        return self

    def transform(self, X: Any) -> Any:
        check_is_fitted(self)
        return self.basis_(validate_data(self, X, dtype=np.float64, reset=False))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        check_is_fitted(self)
        seen = getattr(self, "feature_names_in_", None)
        if input_features is not None and seen is not None and list(input_features) != list(seen):
            raise DataError("input_features is not equal to feature_names_in_.")
        if input_features is not None and len(input_features) != self.n_features_in_:
            raise DataError(f"input_features should have length equal to the {self.n_features_in_} features of X.")
        names = next(
            own for own in (input_features, seen, [f"x{k}" for k in range(self.n_features_in_)]) if own is not None
        )
        return np.array(self.basis_.names(list(names)), dtype=object)
