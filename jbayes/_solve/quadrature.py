"""Integrals of smooth densities in a few dimensions.

| Rule | For |
|---|---|
| :func:`trapezoid` | A density that dies away at the ends of a grid, where the rule converges geometrically |
| :func:`hermite_rule` | One that is close to normal, and too costly for more than a few nodes |
| :func:`tabulate` | One on a line whose quantiles are wanted many at a time, or that does not die away |

:func:`find_bulk` finds the range for the first and the last.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from numpy.polynomial import hermite_e, legendre, polynomial

from jbayes._core import elementary
from jbayes._core.precision import array_module
from jbayes._core.records import record
from jbayes._solve.roots import find_root

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# So many panels of this order give a smooth density's quantiles to about eight digits.
_PANELS, _ORDER = 48, 8
TABLE_SIZE = _PANELS * _ORDER

_NODES, _WEIGHTS = legendre.leggauss(_ORDER)
# These take the masses of a panel's nodes to the polynomial through its density, and to its last two Legendre terms.
_TO_POWERS = np.linalg.inv(polynomial.polyvander(_NODES, _ORDER - 1)) / _WEIGHTS
_TO_LAST_TERMS = (np.linalg.inv(legendre.legvander(_NODES, _ORDER - 1)) / _WEIGHTS)[-2:]


def find_bulk(
    log_density: Callable[[Array], Array], low: Array, high: Array, depth: float, nodes: int, zooms: int | None = None
) -> tuple[Array, Array]:
    """The part of [low, high] outside which the density is ``depth`` nats below its peak, by zooming in on a grid.

    It zooms so many times, or by default for as long as that halves the range. The result has no derivative.
    """

    def zoom(state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, high, _ = state
        grid, step = even_nodes(low, high, nodes), (high - low) / (nodes - 1)
        logs = log_density(grid)
        kept = logs >= jnp.nanmax(logs) - depth
        first = jnp.maximum(low, jnp.where(kept, grid, high).min() - step)
        return first, jnp.minimum(high, jnp.where(kept, grid, first).max() + step), high - low

    def shrinking(state: tuple[Array, ...]) -> Array:
        low, high, last_width = state
        return (high > low) & (high - low < last_width / 2)

    state: Any = low, high, 4 * (high - low)
    if zooms is None:
        return lax.stop_gradient(lax.while_loop(shrinking, zoom, state)[:2])
    return lax.stop_gradient(lax.fori_loop(0, zooms, lambda _, state: zoom(state), state)[:2])


def even_nodes(low: Array, high: Array, count: int) -> Float[Array, " count"]:
    return low + (high - low) / (count - 1) * jnp.arange(count, dtype=low.dtype)


class Trapezoid(NamedTuple):
    """The log of an integral, the probability at each node, and two checks.

    ``error`` is the relative change from the rule on every other node. The whole rule's own is about its square.
    ``rim`` is the probability on the boundary of the grid, which stands for what lies beyond.
    """

    log_integral: Any
    mass: Any
    error: Any
    rim: Any


def trapezoid(logs: Any, spacing: Any) -> Trapezoid:
    """The rule for log densities on an even grid, with an axis for each dimension. It is in NumPy unless traced."""
    xp, size = array_module(), logs.ndim
    top = lax.stop_gradient(logs.max()) if xp is jnp else logs.max()
    weights = xp.exp(logs - top)
    mass = weights / (total := weights.sum())
    even, odd = (2**size * mass[(slice(first, None, 2),) * size].sum() for first in (0, 1))
    faces = (mass[(*[slice(1, -1)] * axis, end)].sum() for axis in range(size) for end in (0, -1))
    error = xp.maximum(abs(even - 1), abs(odd - 1))
    return Trapezoid(top + xp.log(total) + size * xp.log(spacing), mass, error, sum(faces))


@functools.lru_cache(maxsize=64)
def hermite_rule(order: int, size: int) -> tuple[Float[np.ndarray, "node size"], Float[np.ndarray, " node"]]:
    """Points z and log weights w with ∫ f ≈ Σ exp(w) f(z), for an f that is close to the standard normal density."""
    nodes, weights = hermite_e.hermegauss(order)
    picks = np.array(list(itertools.product(range(order), repeat=size)), int)
    return nodes[picks], (np.log(weights) + nodes**2 / 2)[picks].sum(1)


@record
class Table:
    """A density on a line: the probability at each Gauss-Legendre node, in equal panels from ``low`` to ``high``."""

    low: Float[Array, ""]
    high: Float[Array, ""]
    mass: Float[Array, "panel node"]
    log_normalizer: Float[Array, ""]

    @property
    def nodes(self) -> Float[Array, "panel node"]:
        return _nodes(self.low, self.high)

    @property
    def error(self) -> Float[Array, ""]:
        """A cautious estimate of the error in a probability: the last terms of the series, and the mass at the ends."""
        terms = (self.mass[:, None, :] * _TO_LAST_TERMS.astype(self.mass.dtype)).sum(-1)
        return jnp.abs(terms).sum() / _ORDER + self.mass[0].sum() + self.mass[-1].sum()

    def quantile(self, probability: Float[Array, " m"]) -> Float[Array, " m"]:
        """Find the panel, then invert the integral of the polynomial through its nodes."""
        totals = self.mass.sum(1)
        ends = totals.cumsum()
        panel = jnp.minimum(jnp.searchsorted(ends, probability * ends[-1], method="compare_all"), _PANELS - 1)
        fraction = jnp.clip((probability * ends[-1] - (ends - totals)[panel]) / totals[panel], 0, 1)
        powers = (self.mass[:, None, :] * _TO_POWERS.astype(totals.dtype)).sum(-1)[panel] / totals[panel, None]
        integral = powers / jnp.arange(1, _ORDER + 1, dtype=totals.dtype)

        def horner(coefficients: Array, x: Array) -> Array:
            return elementary.polynomial(coefficients.T[::-1], x)

        def cdf(x: Array) -> Array:
            inside = jnp.clip(x, -1, 1)
            return inside * horner(integral, inside) + horner(integral, -jnp.ones_like(x)) + (x - inside)

        def density(x: Array) -> Array:
            return jnp.where(jnp.abs(x) > 1, 1, horner(powers, x))

        x = find_root(cdf, density, fraction, 2 * fraction - 1, jnp.ones_like(fraction))
        return self.low + (self.high - self.low) * (panel.astype(x.dtype) + (x + 1) / 2) / _PANELS


def _nodes(low: Array, high: Array) -> Array:
    return low + (high - low) * ((np.arange(_PANELS)[:, None] + (_NODES + 1) / 2) / _PANELS).astype(low.dtype)


def tabulate(log_density: Callable[[Array], Array], low: Array, high: Array) -> Table:
    logs = log_density(_nodes(low, high)) + np.log(_WEIGHTS).astype(low.dtype)
    total = logsumexp(logs)
    return Table(low, high, jnp.exp(logs - total), total + jnp.log((high - low) / (2 * _PANELS)))
