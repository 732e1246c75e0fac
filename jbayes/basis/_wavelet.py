"""Haar and Daubechies wavelets, periodised on the range."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_count
from jbayes._core.precision import entry_point
from jbayes._core.records import record, static
from jbayes.basis._base import Basis
from jbayes.basis._family import Family, as_bounds, side_by_side
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

MAX_LEVELS = 16
MAX_ORDER = 20
# The table of a Daubechies wavelet has 2 to this power entries per unit.
_REFINEMENTS = 12


@entry_point
def wavelet(levels: int, family: str = "haar", *, bounds: ArrayLike | None = None) -> Basis:
    """The 2^levels - 1 wavelets 2^(j/2) ψ(2ʲu - k), j < levels, for each input column, with its range as 0 ≤ u ≤ 1.

    ``family`` is ``"haar"`` or ``"db1"`` to ``"db20"``. A wavelet that runs over one end of the range comes back in at
    the other, which makes them orthonormal on it, and orthogonal to the constant. Beyond an end they keep their value.

    Daubechies wavelets are exact at 4,096 points per unit of their argument, and linear between them.

    >>> jb.basis.wavelet(2)([0.0, 1.0, 2.0, 3.0]).round(2) + 0
    array([[ 1.  ,  1.41,  0.  ],
           [ 1.  , -1.41,  0.  ],
           [-1.  ,  0.  ,  1.41],
           [-1.  ,  0.  , -1.41]])
    """
    levels = as_count("levels", levels, minimum=1)
    if levels > MAX_LEVELS:
        raise DataError(f"levels must be at most {MAX_LEVELS}, not {levels}: there are 2^levels - 1 wavelets.")
    match = re.fullmatch(r"haar|db([1-9]\d?)", str(family))
    if match is None or int(match[1] or 1) > MAX_ORDER:
        raise DataError(f'family must be "haar" or one of "db1" to "db{MAX_ORDER}", not {family!r}.')
    return Wavelet(*as_bounds(bounds), num_inputs=None, levels=levels, order=int(match[1] or 1))


@record
class Wavelet(Family):
    levels: int = static()
    order: int = static()

    @property
    def family(self) -> str:
        return "haar" if self.order == 1 else f"db{self.order}"

    def _count(self, num_inputs: int) -> int:
        return (2**self.levels - 1) * num_inputs

    def _names(self, columns: tuple[str, ...]) -> Iterable[str]:
        return [f"{self.family}({c})[{j},{k}]" for c in columns for j in range(self.levels) for k in range(2**j)]

    def _evaluate(self, x: Array) -> Array:
        u = jnp.clip((x - self.low) / self._span(), 0, 1)[:, :, None]
        levels = [
            2 ** (j / 2) * (_haar(u, 2**j) if self.order == 1 else _daubechies(u, 2**j, self.order))
            for j in range(self.levels)
        ]
        return side_by_side(jnp.concatenate(levels, axis=-1))

    def __repr__(self) -> str:
        return self._describe("wavelet", self.levels, family=self.family)


def _haar(u: Float[Array, "n d 1"], count: int) -> Float[Array, "n d k"]:
    """ψ(count u - k), where ψ is 1 on [0, ½) and -1 on [½, 1)."""
    # The nudge puts a point on a jump to the right of it, however a change of units rounded it.
    half = jnp.minimum(jnp.floor((u + jnp.finfo(u.dtype).eps ** 0.75) * 2 * count), 2 * count - 1)
    first = 2 * jnp.arange(count, dtype=u.dtype)
    return (half == first).astype(u.dtype) - (half == first + 1).astype(u.dtype)


def _daubechies(u: Float[Array, "n d 1"], count: int, order: int) -> Float[Array, "n d k"]:
    """Σₘ ψ(count (u + m) - k), by linear interpolation in a table."""
    steps, psi = 2**_REFINEMENTS, _wavelet_table(order)
    period = count * steps
    wrapped = np.pad(psi, (0, -len(psi) % period)).reshape(-1, period).sum(0) if period < len(psi) else psi
    table = jnp.asarray(np.append(wrapped, wrapped[0]), u.dtype)
    position = jnp.mod(count * u - jnp.arange(count, dtype=u.dtype), count) * steps
    index = jnp.minimum(position, len(table) - 2).astype(np.int32)
    value = table[index] + (position - index) * (table[index + 1] - table[index])
    return jnp.where(position < len(table), value, 0)


@functools.cache
def _wavelet_table(order: int) -> np.ndarray:
    """ψ on its support [0, 2 order - 1], exact at the dyadic points.

    The scaling function obeys φ(t) = √2 Σₖ hₖ φ(2t - k), which at the integers is an eigenvalue problem and then
    doubles the resolution at each use. Last, ψ(t) = √2 Σₖ gₖ φ(2t - k).
    """
    import pywt

    filters = pywt.Wavelet(f"db{order}")
    low, high, taps = np.sqrt(2) * np.array(filters.rec_lo), np.sqrt(2) * np.array(filters.rec_hi), 2 * order
    i = np.arange(taps)
    refinement = np.pad(low, taps)[2 * i[:, None] - i + taps]
    values = np.linalg.lstsq(np.vstack([refinement - np.eye(taps), np.ones(taps)]), np.eye(taps + 1)[-1])[0]
    values[[0, -1]] = 0
    for level in range(_REFINEMENTS):
        finer = np.zeros(2 * len(values) - 1)
        for k, tap in enumerate(low if level < _REFINEMENTS - 1 else high):
            finer[k * 2**level :][: len(values)] += tap * values
        values = finer
    return values
