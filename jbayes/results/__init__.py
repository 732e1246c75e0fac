"""Types that several parts of jbayes return."""

from jbayes.results._evidence import Evidence, Fingerprint, checksum, fingerprint
from jbayes.results._prediction import Prediction
from jbayes.results._saved import SAVED_TYPES
from jbayes.results._warnings import CHECKED_ROWS, FAR, warn_if_correlated, warn_if_far

__all__ = ["Evidence", "Prediction"]
