"""Fixed linear combinations of the input columns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jbayes._core.records import record, static
from jbayes.basis._base import Basis
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array


@record
class Linear(Basis):
    """x times a ``matrix`` with a row for each input. ``labels`` names the features."""

    matrix: Any
    labels: tuple[str, ...] = static()

    def _size(self, num_inputs: int) -> int:
        if num_inputs != len(self.matrix):
            raise DataError(f"The basis combines {len(self.matrix)} input column(s), but gets {num_inputs}.")
        return len(self.labels)

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        return self.labels

    def _evaluate(self, x: Array) -> Array:
        return x @ self.matrix
