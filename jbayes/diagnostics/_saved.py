"""The types of this package that a file may hold, under names that never change."""

from jbayes.diagnostics._check import Convergence
from jbayes.diagnostics._running import Running

SAVED_TYPES: dict[str, type] = {
    "Draws.Convergence": Convergence,
    "Draws.Running": Running,
}
