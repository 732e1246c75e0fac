"""The types of this package that a file may hold, under names that never change."""

from jbayes.results._evidence import Evidence, Fingerprint
from jbayes.results._prediction import Prediction

SAVED_TYPES: dict[str, type] = {
    "Prediction": Prediction,
    "evidence.Evidence": Evidence,
    "evidence.Fingerprint": Fingerprint,
}
