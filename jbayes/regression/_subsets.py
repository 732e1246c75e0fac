"""The posterior over subsets of columns under Zellner's g-prior, by enumeration and by Gibbs chains.

Both work on the Gram matrix of the columns and y, each centred and of norm 1. A subset counts only through the number
of its columns and the fraction r of y that it leaves unexplained.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logsumexp

from jbayes._core import variates
from jbayes._linalg.sweep import leverages, reweigh
from jbayes.regression._g_prior import FixedG, ZellnerSiow, least_unexplained

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float

# Sweeps between rebuilds of a chain's tableau, which shed its rounding errors.
BLOCK = 25


class Prior(NamedTuple):
    """``log_odds`` are those of each column's being in."""

    g: FixedG | ZellnerSiow
    log_odds: Any

    def multipliers(self, unexplained: Array, columns: Array) -> tuple[Array, Array, Array]:
        """The posterior means of s, s² and sσ², where a subset's weights are N(s b, sσ²(ΦᵀΦ)⁻¹) and s = g/(1 + g)."""
        u, square = self.g.shrinkage(unexplained, columns)
        r = jnp.maximum(unexplained, least_unexplained(unexplained.dtype))
        return 1 - u, 1 - 2 * u + square, (r * (1 - u) + (1 - r) * (u - square)) / (self.g.dof - 2)


class Moments(NamedTuple):
    """Posterior means: of being in, of the weights w, and of wwᵀ."""

    inclusion: Float[Array, " m"]
    first: Float[Array, " m"]
    second: Float[Array, "m m"]


def _is_new(pivot: Array) -> Array:
    """Whether a column is no combination of those that are in. If it is one, the g-prior does not exist."""
    return pivot > jnp.finfo(pivot.dtype).eps ** 0.65


def _all_subsets(gram: Float[Array, "m+1 m+1"], costs: Array) -> tuple[tuple[Array, Array], Array]:
    """r and log |ΦᵀΦ| of every subset, and its log cost. Bit j of its number says whether it holds column j.

    Each column doubles the subsets and shrinks their Schur complements, so all 2ᴹ take O(2ᴹ) work.
    """
    tables, log_dets, totals = gram[..., None], jnp.zeros(1), jnp.zeros(1)
    for cost in costs:
        new = _is_new(tables[0, 0])
        pivot, rest = jnp.where(new, tables[0, 0], 1), tables[1:, 1:]
        tables = jnp.concatenate([rest, rest - tables[1:, :1] * (jnp.where(new, tables[:1, 1:], 0) / pivot)], -1)
        log_dets = jnp.concatenate([log_dets, log_dets + jnp.log(pivot)])
        totals = jnp.concatenate([totals, jnp.where(new, totals + cost, -jnp.inf)])
    return (tables[0, 0], log_dets), totals


@jax.jit
def enumerate_subsets(gram: Float[Array, "m+1 m+1"], prior: Prior) -> tuple[Moments, Float[Array, " subset"], Array]:
    """The moments, each subset's probability, and the log of the mean Bayes factor.

    The moments are derivatives. With the least-squares weights b, ∂r/∂(ΦᵀΦ) = bbᵀ, ∂r/∂(Φᵀy) = -2b and
    ∂ log |ΦᵀΦ|/∂(ΦᵀΦ) = (ΦᵀΦ)⁻¹.
    """
    function: Any = functools.partial(_all_subsets, costs=prior.log_odds)
    (unexplained, _), pull, costs = jax.vjp(function, gram, has_aux=True)
    columns = lax.population_count(jnp.arange(len(costs)))
    logs = costs + prior.g.log_factor(unexplained, columns)
    total, size = logsumexp(logs), len(gram) - 1
    weights = jnp.exp(logs - total)
    shrink, square, spread = (weights * mean for mean in prior.multipliers(unexplained, columns))
    cotangents = jnp.stack([shrink, square]), jnp.stack([jnp.zeros_like(spread), spread])
    first, second = lax.map(lambda pair: pull(pair)[0], cotangents)
    inclusion, rest = [], weights
    for _ in range(size):
        without, within = jnp.split(rest, 2)
        inclusion.append(within.sum())
        rest = without + within
    moments = Moments(jnp.array(inclusion[::-1]), -first[-1, :-1], second[:-1, :-1])
    return moments, weights, total - jax.nn.softplus(prior.log_odds).sum()


def _inclusion(tableau: Array, inside: Array, prior: Prior) -> Float[Array, " m"]:
    """The probability of each column's being in, given the others."""
    s, q = leverages(tableau, jnp.where(inside, jnp.inf, 0))
    possible = inside | _is_new(s)
    explained = jnp.where(possible, q * q / s, 0)
    without = tableau[-1, -1] + jnp.where(inside, explained, 0)
    others = inside.sum() - inside
    log_odds = (
        prior.log_odds + prior.g.log_factor(without - explained, others + 1) - prior.g.log_factor(without, others)
    )
    return jnp.where(possible, jax.nn.sigmoid(log_odds), 0)


def _sweep(tableau: Array, inside: Array, wanted: Any) -> tuple[Array, Array]:
    """Visit the columns in order. Most stay as they are, so this skips from one change to the next."""
    columns = jnp.arange(len(inside))

    def following(tableau: Array, inside: Array, after: Any) -> Array:
        return jnp.min(jnp.where((wanted(tableau, inside) != inside) & (columns > after), columns, len(inside)))

    def flip(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tableau, inside, column = carry
        old = inside[column]
        tableau = reweigh(tableau, column, jnp.where(old, jnp.inf, 0), jnp.where(old, 0, jnp.inf))
        inside = inside ^ (columns == column)
        return tableau, inside, following(tableau, inside, column)

    return lax.while_loop(lambda c: c[2] < len(inside), flip, (tableau, inside, following(tableau, inside, -1)))[:2]


def advance_chain(index: Array, inside: Bool[Array, " m"], key: Array, gram: Array, prior: Prior) -> tuple[Any, ...]:
    """A block of Gibbs sweeps: the states, their log posteriors up to a constant, and the sums of their moments."""
    given, key = inside, variates.fold_in(key, index)
    tableau, inside = _sweep(gram, jnp.zeros_like(given), lambda t, now: given & (now | _is_new(jnp.diagonal(t)[:-1])))

    def step(carry: tuple[Any, ...], uniforms: Array) -> tuple[tuple[Any, ...], tuple[Array, Array]]:
        tableau, inside = _sweep(carry[0], carry[1], lambda t, now: uniforms < _inclusion(t, now, prior))
        b, unexplained = jnp.where(inside, tableau[-1, :-1], 0), tableau[-1, -1]
        shrink, square, spread = prior.multipliers(unexplained, inside.sum())
        second = square * b * b[:, None] - spread * jnp.where(inside & inside[:, None], tableau[:-1, :-1], 0)
        sums = jax.tree.map(jnp.add, carry[2], Moments(_inclusion(tableau, inside, prior), shrink * b, second))
        log_posterior = prior.g.log_factor(unexplained, inside.sum()) + inside @ prior.log_odds
        return (tableau, inside, sums), (inside, log_posterior)

    vector = jnp.zeros(len(inside))
    carry = tableau, inside, Moments(vector, vector, jnp.zeros((len(inside),) * 2))
    (*_, sums), (states, logs) = lax.scan(step, carry, variates.uniform(key, (BLOCK, len(inside))))
    return states, logs, sums
