"""Bridges to other libraries. Each loads its library, so importing jbayes imports none of them."""

from jbayes.interop._encoding import Encoding
from jbayes.interop._fitted import FormulaFit, GroupFits
from jbayes.interop._saved import SAVED_TYPES

__all__: list[str] = []
