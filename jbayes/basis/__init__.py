"""Basis functions, which turn input columns into the features of a linear model."""

from jbayes.basis._base import Basis, Sum, as_rows, learned_from
from jbayes.basis._family import Family, brief, nonzero_length
from jbayes.basis._fourier import fourier
from jbayes.basis._function import Function, from_function, identity
from jbayes.basis._linear import Linear
from jbayes.basis._local import gaussian, sigmoid, tanh
from jbayes.basis._polynomial import polynomial
from jbayes.basis._saved import SAVED_TYPES
from jbayes.basis._spline import bspline
from jbayes.basis._wavelet import wavelet

__all__ = [
    "Basis",
    "bspline",
    "fourier",
    "from_function",
    "gaussian",
    "identity",
    "polynomial",
    "sigmoid",
    "tanh",
    "wavelet",
]
