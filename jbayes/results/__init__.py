"""Types that several parts of jbayes return."""

from jbayes.results._evidence import Evidence
from jbayes.results._prediction import Prediction

__all__ = ["Evidence", "Prediction"]
