"""Basis functions, which turn input columns into the features of a linear model."""

from jbayes.basis._base import Basis
from jbayes.basis._fourier import fourier
from jbayes.basis._function import from_function, identity
from jbayes.basis._local import gaussian, sigmoid, tanh
from jbayes.basis._polynomial import polynomial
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
