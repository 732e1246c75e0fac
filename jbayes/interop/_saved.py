"""The types of this package that a file may hold, under names that never change."""

from jbayes.interop._comparison import FormulaComparison
from jbayes.interop._encoding import Encoding
from jbayes.interop._fitted import FormulaFit
from jbayes.interop._multilevel.effects import Coefficients, GroupEffects, Offset, Series, Smooth
from jbayes.interop._multilevel.families import Likelihood
from jbayes.interop._multilevel.posterior import Points, Posterior
from jbayes.interop._multilevel.prediction import GaussianPrediction, ResponsePrediction
from jbayes.interop._priors import Priors
from jbayes.interop._subsets import GroupFits

SAVED_TYPES: dict[str, type] = {
    "formula.Coefficients": Coefficients,
    "formula.Comparison": FormulaComparison,
    "formula.Encoding": Encoding,
    "formula.Fit": FormulaFit,
    "formula.GaussianPrediction": GaussianPrediction,
    "formula.GroupEffects": GroupEffects,
    "formula.Groups": GroupFits,
    "formula.Likelihood": Likelihood,
    "formula.Offset": Offset,
    "formula.Points": Points,
    "formula.Posterior": Posterior,
    "formula.Prediction": ResponsePrediction,
    "formula.Priors": Priors,
    "formula.Series": Series,
    "formula.Smooth": Smooth,
}
