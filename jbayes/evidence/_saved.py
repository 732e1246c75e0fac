"""The types of this package that a file may hold, under names that never change."""

from jbayes.evidence._compare import Comparison
from jbayes.evidence._optimize import Optimum

SAVED_TYPES: dict[str, type] = {
    "evidence.Comparison": Comparison,
    "evidence.Optimum": Optimum,
}
