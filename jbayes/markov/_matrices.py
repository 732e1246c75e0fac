"""The exact transition matrices of Metropolis-Hastings and Gibbs samplers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import common_batch, map_problems
from jbayes._core.inputs import as_count
from jbayes._core.memory import require_memory
from jbayes._core.precision import entry_point, float_dtype
from jbayes.errors import DataError
from jbayes.markov._inputs import (
    as_stochastic,
    as_weights,
    log_of_weights,
    log_or_minus_inf,
    normalize_rows,
    require_same_states,
)

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@entry_point
def acceptance_matrix(
    weights: ArrayLike, proposal: ArrayLike | None = None, *, log: bool = False
) -> Float[Array, "*batch s s"]:
    """Aᵢⱼ = min(1, wⱼ Qⱼᵢ / (wᵢ Qᵢⱼ)), the probability that Metropolis-Hastings accepts a move from i to j.

    It is 1 where wᵢ Qᵢⱼ = 0. The arguments are those of :func:`metropolis_matrix`.

    >>> jb.markov.acceptance_matrix([4, 1])
    array([[1.  , 0.25],
           [1.  , 1.  ]])
    """
    return _map_proposals(_acceptance, weights, proposal, log)


@entry_point
def metropolis_matrix(
    weights: ArrayLike, proposal: ArrayLike | None = None, *, log: bool = False
) -> Float[Array, "*batch s s"]:
    """The transition matrix of Metropolis-Hastings: Pᵢⱼ = Qᵢⱼ Aᵢⱼ, with every rejected move added to Pᵢᵢ.

    ``weights`` (..., S) are the target's unnormalised probabilities, or their logs if ``log`` is true. Row i of
    ``proposal`` (..., S, S) is the distribution proposed from state i; by default it is uniform over all states.

    >>> jb.markov.metropolis_matrix([3, 1], [[0.5, 0.5], [0.5, 0.5]]).round(4)
    array([[0.8333, 0.1667],
           [0.5   , 0.5   ]])
    """
    return _map_proposals(_metropolis, weights, proposal, log)


@entry_point
def gibbs_matrix(
    weights: ArrayLike, order: str | Sequence[int] = "systematic", *, num_axes: int | None = None, log: bool = False
) -> Float[Array, "*batch s s"]:
    """The transition matrix of a Gibbs sampler on a grid, with the states in the order of ``weights.ravel()``.

    ``weights`` has one axis per coordinate. For a batch, ``num_axes`` says how many of its last axes are the grid.
    ``order`` is ``"systematic"`` (one step updates every coordinate, first to last), ``"random"`` (one step updates
    one coordinate, chosen uniformly), or the coordinates that one step updates in turn.

    In general only the random order is reversible. Along a line of the grid with no weight at all, the update is
    uniform.

    >>> matrix = jb.markov.gibbs_matrix([[1, 1], [1, 3]], order="random")
    >>> matrix[0], jb.markov.stationary(matrix).round(3)
    (array([0.5 , 0.25, 0.25, 0.  ]), array([0.167, 0.167, 0.167, 0.5  ]))
    """
    axes = None if num_axes is None else as_count("num_axes", num_axes, minimum=1)
    grid = as_weights(weights, log, axes)
    axes = axes or grid.ndim
    batch = grid.shape[:-axes]
    item_bytes = _matrix_bytes(batch, math.prod(grid.shape[-axes:]))
    return map_problems(_gibbs, _as_sweeps(order, axes), bool(log), weights=(grid, batch), item_bytes=item_bytes)


def _as_sweeps(order: str | Sequence[int], num_axes: int) -> tuple[tuple[int, ...], ...]:
    """The sequences of coordinates among which a step chooses uniformly."""
    if not isinstance(order, str) and np.ndim(order) == 1:
        sweep = tuple(as_count("A coordinate in order", axis) for axis in order)
        if sweep and max(sweep) < num_axes:
            return (sweep,)
    elif order == "systematic":
        return (tuple(range(num_axes)),)
    elif order == "random":
        return tuple((axis,) for axis in range(num_axes))
    raise DataError(
        f'order must be "systematic", "random" or a list of coordinates from 0 to {num_axes - 1}, not {order!r}.'
    )


def _matrix_bytes(batch: tuple[int, ...], states: int) -> int:
    size = states**2 * float_dtype().itemsize
    remedy = "Use fewer states, or sample the target with jb.sample."
    require_memory(math.prod(batch) * size, f"Transition matrices on {states:,} states", remedy)
    return size


def _map_proposals(function: Callable[..., Array], weights: ArrayLike, proposal: ArrayLike | None, log: bool) -> Array:
    target, moves = as_weights(weights, log), None if proposal is None else as_stochastic("proposal", proposal)
    if moves is not None:
        require_same_states(target, "proposal", moves)
    batch = () if moves is None else moves.shape[:-2]
    item_bytes = _matrix_bytes(common_batch(weights=target.shape[:-1], proposal=batch), target.shape[-1])
    return map_problems(
        function, bool(log), weights=(target, target.shape[:-1]), proposal=(moves, batch), item_bytes=item_bytes
    )


def _propose(weights: Float[Array, " s"], proposal: Array | None, log: bool) -> tuple[Array, Array]:
    """Q, and the log of the acceptance probability: min(0, log wⱼ Qⱼᵢ - log wᵢ Qᵢⱼ)."""
    states = len(weights)
    moves = jnp.full((states, states), 1 / states, weights.dtype) if proposal is None else normalize_rows(proposal)
    flux = log_of_weights(weights, log)[:, None] + log_or_minus_inf(moves)
    return moves, jnp.where(flux == -jnp.inf, 0, jnp.minimum(0, flux.T - jnp.where(flux == -jnp.inf, 0, flux)))


def _acceptance(weights: Array, proposal: Array | None, log: bool) -> Array:
    return jnp.exp(_propose(weights, proposal, log)[1])


def _metropolis(weights: Array, proposal: Array | None, log: bool) -> Array:
    moves, log_accept = _propose(weights, proposal, log)
    return moves * jnp.exp(log_accept) - jnp.diag((moves * jnp.expm1(log_accept)).sum(1))


def _conditional(log_weights: Array, axis: int) -> Array:
    """The law of one coordinate given the others. It is uniform along a line of the grid that has no weight."""
    empty = (log_weights == -jnp.inf).all(axis, keepdims=True)
    return jax.nn.softmax(jnp.where(empty, 0, log_weights), axis)


def _gibbs(weights: Array, sweeps: tuple[tuple[int, ...], ...], log: bool) -> Float[Array, "s s"]:
    """An update sums each row's distribution over one coordinate, and spreads that sum by the conditional."""
    log_weights, states = log_of_weights(weights, log), weights.size
    total = jnp.zeros((states, states), weights.dtype)
    for sweep in sweeps:
        rows = jnp.eye(states, dtype=weights.dtype).reshape(states, *weights.shape)
        for axis in sweep:
            rows = rows.sum(axis + 1, keepdims=True) * _conditional(log_weights, axis)
        total += rows.reshape(states, states)
    return total / len(sweeps)
