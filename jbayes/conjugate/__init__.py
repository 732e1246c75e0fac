"""Conjugate models: exact posteriors, predictions and evidences, for one problem or a batch.

Priors must be proper. Invalid parameters, and invalid data of a lone problem, raise a ``DataError`` that names the
entry. In a batch, such a problem is NaN and false in ``valid``, with a warning. Under a trace nothing is raised, and
traced parameters are not checked. Counts and labels are returned as floats. A fractional weight raises its row's
likelihood to that power. Statistics can be pickled, and those of Gaussian models are centred, so data far from 0 keep
their digits.

Results are differentiable in the prior's parameters, in real data and in positive weights; draws and quantiles of
counts are not. ``update`` on data has derivatives of every order, also where the data have deficient rank. Through
``statistics`` and ``bayes_factor``, derivatives in such data stop at the first.

- Beta and Gamma quantiles are tested for parameters from 1e-3 to 1e15. One below the smallest float is 0.
- With N events or trials in the data, the log evidence has an absolute error of about 1e-16 · N log N, however sharp
  the prior is.
- Beta-binomial and Dirichlet-multinomial quantiles are exact sums, for up to 10 million trials.
- Rates, precisions and probabilities are drawn in logs. A draw that would underflow is the smallest normal number.
- Each model compiles once for each shape, and data sets of up to 4,096 rows share three shapes.
"""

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
