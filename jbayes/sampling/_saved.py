"""The types of this package that a file may hold, under names that never change."""

from jbayes.sampling._draws import Draws
from jbayes.sampling._job import ResumeState

SAVED_TYPES: dict[str, type] = {
    "Draws": Draws,
    "Draws.Sequel": ResumeState,
}
