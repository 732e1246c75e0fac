"""Bridges to other libraries. Each loads its library, so importing jbayes imports none of them."""

from jbayes.interop._encoding import Encoding
from jbayes.interop._fitted import FormulaFit
from jbayes.interop._multilevel.families import FAMILIES, checked_link
from jbayes.interop._multilevel.prediction import GaussianPrediction, ResponsePrediction
from jbayes.interop._saved import SAVED_TYPES
from jbayes.interop._subsets import GroupFits

__all__: list[str] = []
