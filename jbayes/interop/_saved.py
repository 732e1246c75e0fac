"""The types of this package that a file may hold, under names that never change."""

from jbayes.interop._encoding import Encoding
from jbayes.interop._fitted import FormulaFit, GroupFits
from jbayes.interop._priors import Priors

SAVED_TYPES: dict[str, type] = {
    "formula.Encoding": Encoding,
    "formula.Fit": FormulaFit,
    "formula.Groups": GroupFits,
    "formula.Priors": Priors,
}
