"""A smooth density on a line, tabulated at Gauss-Legendre nodes: its normaliser, expectations and quantiles."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp
from numpy.polynomial import legendre, polynomial

from jbayes._core.records import record
from jbayes._solve.roots import find_root

if TYPE_CHECKING:
    from jaxtyping import Array, Float

_PANELS, _ORDER, _SEARCH_POINTS = 48, 8, 32
TABLE_SIZE = _PANELS * _ORDER

_NODES, _WEIGHTS = legendre.leggauss(_ORDER)
# These take the masses of a panel's nodes to the polynomial through its density, and to its last two Legendre terms.
_TO_POWERS = np.linalg.inv(polynomial.polyvander(_NODES, _ORDER - 1)) / _WEIGHTS
_TO_LAST_TERMS = (np.linalg.inv(legendre.legvander(_NODES, _ORDER - 1)) / _WEIGHTS)[-2:]


@record
class Table:
    """The probability that each node carries, in equal panels from ``low`` to ``high``."""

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
        share = jnp.clip((probability * ends[-1] - (ends - totals)[panel]) / totals[panel], 0, 1)
        powers = (self.mass[:, None, :] * _TO_POWERS.astype(totals.dtype)).sum(-1)[panel] / totals[panel, None]
        integral = powers / jnp.arange(1, _ORDER + 1, dtype=totals.dtype)

        def horner(coefficients: Array, x: Array) -> Array:
            return functools.reduce(lambda value, k: value * x + coefficients[:, k], range(_ORDER - 1, -1, -1), 0 * x)

        def cdf(x: Array) -> Array:
            inside = jnp.clip(x, -1, 1)
            return inside * horner(integral, inside) + horner(integral, -jnp.ones_like(x)) + (x - inside)

        def density(x: Array) -> Array:
            return jnp.where(jnp.abs(x) > 1, 1, horner(powers, x))

        x = find_root(cdf, density, share, 2 * share - 1, jnp.ones_like(share))
        return self.low + (self.high - self.low) * (panel.astype(x.dtype) + (x + 1) / 2) / _PANELS


def _nodes(low: Array, high: Array) -> Array:
    return low + (high - low) * ((np.arange(_PANELS)[:, None] + (_NODES + 1) / 2) / _PANELS).astype(low.dtype)


def tabulate(log_density: Callable[[Array], Array], low: Array, high: Array) -> Table:
    logs = log_density(_nodes(low, high)) + np.log(_WEIGHTS).astype(low.dtype)
    total = logsumexp(logs)
    return Table(low, high, jnp.exp(logs - total), total + jnp.log((high - low) / (2 * _PANELS)))


def find_bulk(log_density: Callable[[Array], Array], lowest: Array, highest: Array) -> tuple[Array, Array]:
    """The part of [lowest, highest] outside which the density is lost in the rounding of its peak, by zooming in."""
    drop = -math.log(jnp.finfo(lowest.dtype).eps)

    def zoom(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, _ = state
        grid = jnp.linspace(low, high, _SEARCH_POINTS)
        logs = log_density(grid)
        above = jnp.pad(logs >= logs.max() - drop, 1)
        kept = above[:-2] | above[1:-1] | above[2:]
        return jnp.where(kept, grid, high).min(), jnp.where(kept, grid, low).max(), high - low

    def shrinking(state: tuple[Array, Array, Array]) -> Array:
        low, high, last_width = state
        return (high > low) & (high - low < last_width / 2)

    return lax.stop_gradient(lax.while_loop(shrinking, zoom, (lowest, highest, 4 * (highest - lowest)))[:2])
