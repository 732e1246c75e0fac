"""A marginal likelihood, with what is needed to tell whether it compares with another."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes._core.precision import array_module
from jbayes._core.records import format_table, record, static

if TYPE_CHECKING:
    from jaxtyping import Array, Float


class Fingerprint(NamedTuple):
    """Which data an evidence is of: Σw, Σ w y r for fixed numbers r, and √Σwy², which sets the rounding of that sum."""

    rows: Any
    checksum: Any
    norm: Any

    def matches(self, other: Fingerprint) -> Any:
        """For each problem, whether the data are the same. A problem that failed matches anything."""
        eps = max(np.finfo(np.asarray(side.checksum).dtype).eps for side in (self, other))
        tolerance = 64 * eps * np.sqrt(self.rows) * self.norm
        differs = np.abs(self.checksum - other.checksum) > tolerance
        return ~(differs | (np.abs(self.rows - other.rows) > eps**0.5 * self.rows))


@functools.lru_cache(maxsize=8)
def _multipliers(count: int, dtype: np.dtype) -> np.ndarray:
    return (np.random.Generator(np.random.PCG64(0)).random(count) - 0.5).astype(dtype)


def checksum(weighted: Float[Array, "*batch n"]) -> Float[Array, "*batch"]:
    """Σ w y r, from w y. A BLAS product would leave its threads spinning on the cores that the next fit needs."""
    with np.errstate(all="ignore"):
        return array_module().einsum("...n,n", weighted, _multipliers(weighted.shape[-1], weighted.dtype))


def fingerprint(y: Float[Array, " n"], weights: Any) -> Fingerprint:
    return Fingerprint(weights.sum(), checksum(weights * y), array_module().sqrt(weights @ y**2))


@record
class Evidence:
    """The log density of the data under a model, normalised and in the data's units.

    ``method`` is ``"exact"``, ``"quadrature"``, an estimate by ``"importance"``, ``"bridge"`` or ``"smc"``, or the
    approximation ``"laplace"``, whose ``se`` is unknown and so NaN. ``integrated`` names the variables that were
    integrated out exactly. ``optimized`` names those that were set to maximise the evidence, which makes it optimistic.
    ``improper`` names those with a flat prior of density 1, each with its shape. ``reasons`` says why it is not
    ``reliable``.

    For a batch, the numbers and ``reliable`` are arrays. ``methods`` has each data set's method, ``method`` lists those
    that were used, and the reasons are those of the first few data sets that have any.
    """

    log_evidence: Any
    se: Any
    _data: Fingerprint | None
    method: str = static()
    integrated: tuple[str, ...] = static(default=())
    optimized: tuple[str, ...] = static(default=())
    improper: tuple[str, ...] = static(default=())
    reasons: tuple[str, ...] = static(default=())
    methods: tuple[str | None, ...] = static(default=())
    _reliable: Any = None

    @property
    def reliable(self) -> Any:
        return not self.reasons if self._reliable is None else self._reliable

    def _rows(self) -> list[tuple[str, Any]]:
        lists = {"integrated exactly": self.integrated, "optimised": self.optimized, "flat priors": self.improper}
        rows = [("log_evidence", f"{self.log_evidence:.4f}"), ("se", f"{self.se:.2g}"), ("method", self.method)]
        return rows + [(label, ", ".join(names)) for label, names in lists.items() if names]

    def __repr__(self) -> str:
        if not isinstance(self.log_evidence, np.floating | float):
            shape = np.shape(self.log_evidence)
            title = f"{type(self).__name__}(method={self.method!r}, problems={math.prod(shape):,})"
            return "\n".join([title, *self.reasons])
        return "\n".join([format_table([type(self).__name__, ""], self._rows()), *self.reasons])
