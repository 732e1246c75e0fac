"""The marginal density of a precision whose Gaussian block is integrated out, and exact draws of it by rejection.

The envelope is piecewise exponential, as in concave-convex adaptive rejection sampling (Görür and Teh, 2011), but it is
refined once, before any draw.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core import variates
from jbayes._core.elementary import log, log1p

if TYPE_CHECKING:
    from jaxtyping import Array, Float

# A draw compares one number with every cell, so they are few. Those beyond the first go where proposals are rejected.
_FIRST_CELLS, _CELLS = 24, 40
# No envelope is used if more than this much of the mass may lie beyond it, or if its acceptance rate is below this.
_MOST_BEYOND, _LEAST_ACCEPTED = 1e-7, 0.5
# At that rate, a draw is left over after so many rounds with a probability of 1e-30.
_MOST_ROUNDS = 100


class Marginal(NamedTuple):
    """The joint density of u = log r and z, whose log is A u - β r + Σᵢ (aᵢ + r cᵢ) zᵢ - ½ pᵢ zᵢ², pᵢ = 1 - λᵢ + r λᵢ.

    Without z, that is C(u) + K(r): C = A u - ½ Σ log pᵢ is concave, and K = ½ Σ (aᵢ + r cᵢ)² / pᵢ - β r is convex.
    """

    shape: Float[Array, ""]
    rate: Float[Array, ""]
    eigenvalues: Float[Array, " d"]
    fixed: Float[Array, " d"]
    scaled: Float[Array, " d"]

    def given(self, r: Float[Array, " n"]) -> tuple[Float[Array, "d n"], Float[Array, "d n"]]:
        """pᵢ and aᵢ + r cᵢ."""
        eigenvalues = self.eigenvalues[:, None]
        return 1 - eigenvalues + r * eigenvalues, self.fixed[:, None] + r * self.scaled[:, None]

    def parts(self, u: Float[Array, " n"]) -> tuple[Array, Array, Array]:
        """C, dC/du and K."""
        r = jnp.exp(u)
        precision, shift = self.given(r)
        slope = self.shape - r * jnp.sum(self.eigenvalues[:, None] / precision, 0) / 2
        return self.shape * u - log(precision.prod(0)) / 2, slope, jnp.sum(shift**2 / precision, 0) / 2 - self.rate * r

    def log_density(self, u: Float[Array, " n"]) -> Float[Array, " n"]:
        concave, _, convex = self.parts(u)
        return concave + convex


class _Cell(NamedTuple):
    """A line that lies above the log density from ``low`` to ``high``, and is at ``top`` at its higher end."""

    low: Any
    high: Any
    top: Any
    slope: Any
    log_mass: Any
    log_waste: Any


def _cell(marginal: Marginal, low: Array, high: Array) -> _Cell:
    """With K raised to its chord, which falls, the log density is concave in u, so any tangent lies above it."""
    u = jnp.stack([low, (low + high) / 2, high])
    r, (concave, slope, convex) = jnp.exp(u), marginal.parts(u)
    # Rounding could make the chord rise, and then its higher end serves throughout.
    chord = jnp.minimum((convex[2] - convex[0]) / (r[2] - r[0]), 0)
    value, slope = concave + jnp.maximum(convex[0], convex[2]) + chord * (r - r[0]), slope + chord * r
    slope = jnp.where(jnp.abs(slope) < 1e-12, 1e-12, slope)
    anchor = jnp.where(slope > 0, high, low)
    top = value + slope * (anchor - u)
    log_mass = top + log(-jnp.expm1(-jnp.abs(slope) * (high - low)) / jnp.abs(slope))
    top, slope, anchor, log_mass = jnp.stack([top, slope, anchor, log_mass])[:, log_mass.argmin()]
    # About the fraction of its proposals that are rejected, from the gaps at the three points.
    gaps, weights = top + slope * (u - anchor) - concave - convex, jnp.exp(slope * (u - anchor)) * np.array([1, 4, 1])
    rejected = jnp.maximum(-jnp.expm1(-gaps) @ weights / weights.sum(), jnp.minimum(gaps.max(), 1) / 10)
    return _Cell(low, high, top, slope, log_mass, log_mass + log(jnp.maximum(rejected, 1e-12)))


class Envelope(NamedTuple):
    """Exponential segments above a marginal density, with the fraction of their mass that comes ``before`` each.

    A row holds a segment's higher end, its log height there, 1 / its slope, and its other end's relative height less 1.
    """

    marginal: Marginal
    before: Float[Array, " cell"]
    rows: Float[Array, "cell 4"]
    sound: Any

    def draw(self, key: Array, count: int) -> tuple[Float[Array, " count"], Array]:
        """Draws of u, and for each whether it is one. Each round proposes for all, and first successes are kept."""

        def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            number, found = carry
            # XLA stores a quotient, whereas a bare uniform would be generated again for each cell.
            pick, place, height = 1 / variates.uniform(variates.fold_in(key, number), (3, count))
            index = sum((self.before[cell] * pick <= 1).astype(np.int32) for cell in range(1, _CELLS))
            anchor, top, run, drop = self.rows.at[index].get(mode="promise_in_bounds").T
            fall = log1p(drop / place)
            u = anchor + fall * run
            accept = height * jnp.exp(self.marginal.log_density(u) - top - fall) > 1
            return number + 1, jnp.where(jnp.isnan(found) & accept, u, found)

        def pending(carry: tuple[Array, Array]) -> Array:
            return self.sound & (carry[0] < _MOST_ROUNDS) & jnp.isnan(carry[1]).any()

        u = lax.while_loop(pending, attempt, (jnp.uint32(0), jnp.full(count, jnp.nan)))[1]
        return u, ~jnp.isnan(u)


def envelope(marginal: Marginal, reach: Array) -> Envelope:
    """Over |u| ≤ ``reach``. Cells start narrow about 0, and the most wasteful is halved in turn."""
    unit, cells_of = lax.rsqrt(jnp.maximum(marginal.shape, 1)), jax.vmap(_cell, (None, 0, 0))
    knots = unit * jnp.sinh(jnp.arcsinh(reach / unit) * np.linspace(-1, 1, _FIRST_CELLS + 1))
    first = cells_of(marginal, knots[:-1], knots[1:])

    def halve(count: Array, cells: _Cell) -> _Cell:
        worst, slots = cells.log_waste.argmax(), np.arange(_CELLS)
        low, high = cells.low[worst], cells.high[worst]
        ends = jnp.stack([low, (low + high) / 2, high])
        halves = cells_of(marginal, ends[:2], ends[1:])
        return jax.tree.map(
            lambda old, new: jnp.where(slots == worst, new[0], jnp.where(slots == count, new[1], old)), cells, halves
        )

    padded = jax.tree.map(lambda part: jnp.pad(part, (0, _CELLS - _FIRST_CELLS), constant_values=-jnp.inf), first)
    cells = lax.fori_loop(_FIRST_CELLS, _CELLS, halve, padded)
    log_total = jax.nn.logsumexp(cells.log_mass)
    masses, waste = jnp.exp(cells.log_mass - log_total), jnp.exp(cells.log_waste - log_total).sum()
    # Beyond each end, the density is taken to go on falling as it does there.
    ends, slopes = jax.jvp(marginal.log_density, (knots[::_FIRST_CELLS],), (jnp.array([1.0, -1.0]),))
    contained = jnp.all((slopes > 0) & (jnp.exp(ends - log_total) <= _MOST_BEYOND * slopes))
    anchor, drop = jnp.where(cells.slope > 0, cells.high, cells.low), -jnp.abs(cells.slope) * (cells.high - cells.low)
    rows = jnp.stack([anchor, cells.top, 1 / cells.slope, jnp.expm1(drop)], axis=1)
    sound = (reach > 0) & contained & (waste < 1 - _LEAST_ACCEPTED)
    return Envelope(marginal, jnp.cumsum(masses) - masses, rows, sound)
