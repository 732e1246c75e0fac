"""The types of this package that a file may hold, under names that never change."""

from jbayes.conjugate._counts import (
    BetaBinomial,
    DirichletCategorical,
    DirichletMultinomial,
    GammaExponential,
    GammaPoisson,
)
from jbayes.conjugate._gaussian import GaussianGamma, GaussianMean, GaussianPrecision
from jbayes.conjugate._hypotheses import Hypotheses
from jbayes.conjugate._multivariate import GaussianWishart, MultivariateGaussianMean, MultivariateGaussianPrecision
from jbayes.conjugate._regression import GaussianGammaRegression, StudentPrediction
from jbayes.conjugate._statistics import Scatter, Sums

SAVED_TYPES: dict[str, type] = {
    "conjugate.BetaBinomial": BetaBinomial,
    "conjugate.DirichletCategorical": DirichletCategorical,
    "conjugate.DirichletMultinomial": DirichletMultinomial,
    "conjugate.GammaExponential": GammaExponential,
    "conjugate.GammaPoisson": GammaPoisson,
    "conjugate.GaussianGamma": GaussianGamma,
    "conjugate.GaussianGammaRegression": GaussianGammaRegression,
    "conjugate.GaussianMean": GaussianMean,
    "conjugate.GaussianPrecision": GaussianPrecision,
    "conjugate.GaussianWishart": GaussianWishart,
    "conjugate.Hypotheses": Hypotheses,
    "conjugate.MultivariateGaussianMean": MultivariateGaussianMean,
    "conjugate.MultivariateGaussianPrecision": MultivariateGaussianPrecision,
    "conjugate.Scatter": Scatter,
    "conjugate.StudentPrediction": StudentPrediction,
    "conjugate.Sums": Sums,
}
