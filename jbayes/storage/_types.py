"""The types that a file may hold, under names that never change. Nothing else is ever built from a file."""

from __future__ import annotations

import dataclasses
from typing import Any

from jbayes import circular, conjugate, diagnostics, evidence, gp, regression
from jbayes._numerics.rows import RowSummary
from jbayes.basis import _base, _fourier, _function, _linear, _local, _polynomial, _spline, _wavelet
from jbayes.circular import _angles, _model
from jbayes.conjugate import _statistics
from jbayes.conjugate._batched import Batched
from jbayes.conjugate._regression import StudentPrediction
from jbayes.diagnostics._running import Running
from jbayes.gp import _algebra, _bands, _kernels
from jbayes.interop._fitted import Encoding, FormulaFit, GroupFits
from jbayes.interop._priors import Priors
from jbayes.regression import _chain, _hyperpriors, _integrate, _posterior, _quadrature, _select, _spectrum
from jbayes.regression._insight._seen import Seen
from jbayes.regression._point import _results
from jbayes.regression._sampled import Sampled
from jbayes.regression._set_priors import Marginal
from jbayes.results import Prediction
from jbayes.results._evidence import Fingerprint
from jbayes.sampling._draws import Draws, Sequel

TYPES: dict[str, Any] = {
    "Draws": Draws,
    "Draws.Convergence": diagnostics.Convergence,
    "Draws.Running": Running,
    "Draws.Sequel": Sequel,
    "Prediction": Prediction,
    "evidence.Comparison": evidence.Comparison,
    "evidence.Evidence": evidence.Evidence,
    "evidence.Fingerprint": Fingerprint,
    "evidence.Optimum": evidence.Optimum,
    "basis.Fourier": _fourier.Fourier,
    "basis.Function": _function.Function,
    "basis.Identity": _function.Identity,
    "basis.Linear": _linear.Linear,
    "basis.Local": _local.Local,
    "basis.Polynomial": _polynomial.Polynomial,
    "basis.Product": _base.Product,
    "basis.Restricted": _base.Restricted,
    "basis.Spline": _spline.Spline,
    "basis.Sum": _base.Sum,
    "basis.Wavelet": _wavelet.Wavelet,
    "circular.Circle": _angles.Circle,
    "circular.Fit": circular.Fit,
    "circular.Posterior": circular.Posterior,
    "circular.Prior": _model.Prior,
    "circular.Resultant": _angles.Resultant,
    "conjugate.BetaBinomial": conjugate.BetaBinomial,
    "conjugate.DirichletCategorical": conjugate.DirichletCategorical,
    "conjugate.DirichletMultinomial": conjugate.DirichletMultinomial,
    "conjugate.GammaExponential": conjugate.GammaExponential,
    "conjugate.GammaPoisson": conjugate.GammaPoisson,
    "conjugate.GaussianGamma": conjugate.GaussianGamma,
    "conjugate.GaussianGammaRegression": conjugate.GaussianGammaRegression,
    "conjugate.GaussianMean": conjugate.GaussianMean,
    "conjugate.GaussianPrecision": conjugate.GaussianPrecision,
    "conjugate.GaussianWishart": conjugate.GaussianWishart,
    "conjugate.Hypotheses": conjugate.Hypotheses,
    "conjugate.MultivariateGaussianMean": conjugate.MultivariateGaussianMean,
    "conjugate.MultivariateGaussianPrecision": conjugate.MultivariateGaussianPrecision,
    "conjugate.Scatter": _statistics.Scatter,
    "conjugate.StudentPrediction": StudentPrediction,
    "conjugate.Sums": _statistics.Sums,
    "formula.Encoding": Encoding,
    "formula.Fit": FormulaFit,
    "formula.Groups": GroupFits,
    "formula.Marginal": Marginal,
    "formula.Priors": Priors,
    "gp.Features": _kernels._Features,
    "gp.Fit": gp.Fit,
    "gp.Learned": _bands.Learned,
    "gp.Periodic": _kernels._Periodic,
    "gp.Product": _kernels._Product,
    "gp.Solved": _algebra.Solved,
    "gp.Stationary": _kernels._Stationary,
    "gp.Sum": _kernels._Sum,
    "regression.Conditional": _posterior.Conditional,
    "regression.Design": _spectrum.Design,
    "regression.Fit": regression.Fit,
    "regression.Gamma": _hyperpriors.Gamma,
    "regression.Hierarchy": _integrate._Hierarchy,
    "regression.IntegratedFit": regression.IntegratedFit,
    "regression.LadEstimate": _results.LadEstimate,
    "regression.LeastSquaresEstimate": _results.LeastSquaresEstimate,
    "regression.MapEstimate": _results.MapEstimate,
    "regression.Optimized": _quadrature.Optimized,
    "regression.PlugIn": _posterior.PlugIn,
    "regression.Relevant": _chain.Relevant,
    "regression.Response": _spectrum.Response,
    "regression.RowSummary": RowSummary,
    "regression.Sampled": Sampled,
    "regression.Seen": Seen,
    "regression.Selection": regression.Selection,
    "regression.SelectionData": _select._Data,
    "regression.Stream": regression.Stream,
    "regression.Traced": _quadrature.Traced,
    "regression.Tuned": _chain.Tuned,
}
NAMES = {kind: name for name, kind in TYPES.items()}
# Code, data, and states whose layout may change. They have defaults, or None.
_NOT_SAVED = {FormulaFit: ("_source",), Draws: ("target",), Sequel: ("kernel", "carries", "size", "next_step")}
# The fields that a type has gained, each with the value that stands for it in a file that lacks it.
_ADDED: dict[Any, dict[str, Any]] = {
    Encoding: {"exact_levels": False, "logical": True},
    FormulaFit: {"_priors": None},
    gp.Fit: {"_learned": None},
}


def fields_of(kind: Any) -> tuple[str, ...]:
    if issubclass(kind, Batched):
        return (*kind._axes, *kind._static)
    names = kind._fields if issubclass(kind, tuple) else [field.name for field in dataclasses.fields(kind)]
    return tuple(name for name in names if name not in _NOT_SAVED.get(kind, ()))


def build(kind: Any, fields: dict[str, Any]) -> Any:
    fields = _ADDED.get(kind, {}) | fields
    if fields.keys() != {*fields_of(kind)}:
        raise ValueError(f"its {NAMES[kind]} has the fields {', '.join(fields)}")
    if issubclass(kind, Batched):
        return kind._of(**fields)
    return kind(**fields, target=None) if kind is Draws else kind(**fields)
