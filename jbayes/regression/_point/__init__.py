"""Point estimates: least squares, least absolute deviations, and MAP estimates."""

from jbayes.regression._point._estimators import lad, least_squares, map_estimate

__all__ = ["lad", "least_squares", "map_estimate"]
