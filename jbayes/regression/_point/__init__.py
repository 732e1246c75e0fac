"""Point estimates: least squares, least absolute deviations, and MAP estimates."""

from jbayes.regression._point._estimators import lad, least_squares, map_estimate
from jbayes.regression._point._results import LadEstimate, LeastSquaresEstimate, MapEstimate
