"""The types of this package that a file may hold, under names that never change."""

from jbayes.circular._angles import Circle, Resultant
from jbayes.circular._fit import Fit
from jbayes.circular._model import Prior
from jbayes.circular._posterior import Posterior

SAVED_TYPES: dict[str, type] = {
    "circular.Circle": Circle,
    "circular.Fit": Fit,
    "circular.Posterior": Posterior,
    "circular.Prior": Prior,
    "circular.Resultant": Resultant,
}
