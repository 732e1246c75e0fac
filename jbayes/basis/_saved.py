"""The types of this package that a file may hold, under names that never change."""

from jbayes.basis._base import Product, Restricted, Sum
from jbayes.basis._fourier import Fourier
from jbayes.basis._function import Function, Identity
from jbayes.basis._linear import Linear
from jbayes.basis._local import Local
from jbayes.basis._polynomial import Polynomial
from jbayes.basis._spline import Spline
from jbayes.basis._wavelet import Wavelet

SAVED_TYPES: dict[str, type] = {
    "basis.Fourier": Fourier,
    "basis.Function": Function,
    "basis.Identity": Identity,
    "basis.Linear": Linear,
    "basis.Local": Local,
    "basis.Polynomial": Polynomial,
    "basis.Product": Product,
    "basis.Restricted": Restricted,
    "basis.Spline": Spline,
    "basis.Sum": Sum,
    "basis.Wavelet": Wavelet,
}
