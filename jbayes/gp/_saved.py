"""The types of this package that a file may hold, under names that never change."""

from jbayes.gp._algebra import Solved
from jbayes.gp._bands import Learned
from jbayes.gp._fit import Fit
from jbayes.gp._kernels import _Features, _Periodic, _Product, _Stationary, _Sum

SAVED_TYPES: dict[str, type] = {
    "gp.Features": _Features,
    "gp.Fit": Fit,
    "gp.Learned": Learned,
    "gp.Periodic": _Periodic,
    "gp.Product": _Product,
    "gp.Solved": Solved,
    "gp.Stationary": _Stationary,
    "gp.Sum": _Sum,
}
