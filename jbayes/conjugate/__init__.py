"""Conjugate models: exact posteriors, predictions and evidences, for one problem or a batch."""

from jbayes.conjugate._batched import Batched
from jbayes.conjugate._bayes_factor import BayesFactor, bayes_factor
from jbayes.conjugate._continuous import dirichlet_evidence, gamma_evidence
from jbayes.conjugate._counts import (
    BetaBinomial,
    DirichletCategorical,
    DirichletMultinomial,
    GammaExponential,
    GammaPoisson,
)
from jbayes.conjugate._distribution import Distribution
from jbayes.conjugate._family import ExponentialFamily
from jbayes.conjugate._gaussian import GaussianGamma, GaussianMean, GaussianPrecision
from jbayes.conjugate._hypotheses import Hypotheses
from jbayes.conjugate._multivariate import GaussianWishart, MultivariateGaussianMean, MultivariateGaussianPrecision
from jbayes.conjugate._multivariate_distributions import Wishart
from jbayes.conjugate._pair import Conjugate
from jbayes.conjugate._regression import GaussianGammaRegression
from jbayes.conjugate._saved import SAVED_TYPES
from jbayes.conjugate._statistics import Statistics
from jbayes.conjugate._table import PAIRS, Family, Pair

__all__ = [
    "BayesFactor",
    "BetaBinomial",
    "Conjugate",
    "DirichletCategorical",
    "DirichletMultinomial",
    "Distribution",
    "ExponentialFamily",
    "GammaExponential",
    "GammaPoisson",
    "GaussianGamma",
    "GaussianGammaRegression",
    "GaussianMean",
    "GaussianPrecision",
    "GaussianWishart",
    "Hypotheses",
    "MultivariateGaussianMean",
    "MultivariateGaussianPrecision",
    "Statistics",
    "bayes_factor",
]
