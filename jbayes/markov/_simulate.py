"""Paths of many chains at once."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import map_problems
from jbayes._core import variates
from jbayes._core.inputs import as_array, as_count, require
from jbayes._core.memory import require_memory
from jbayes._core.precision import array_module, entry_point
from jbayes.errors import DataError
from jbayes.markov._inputs import as_stochastic, normalize_rows

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float, Int


@entry_point
def simulate(
    key: Array, matrix: ArrayLike, num_draws: int, *, num_chains: int | None = None, init: ArrayLike | None = None
) -> Int[Array, "*batch chain draw"]:
    """The states of independent chains. The first of the ``num_draws`` is the start.

    ``init`` is one state for all chains or one for each; by default each chain starts at a uniformly drawn state.
    There is one chain unless ``num_chains`` or ``init`` says otherwise.

    >>> jb.markov.simulate(jax.random.key(0), [[0, 1], [1, 0]], 4, init=[0, 1])
    array([[0, 1, 0, 1],
           [1, 0, 1, 0]], dtype=int32)
    """
    key, chains = variates.as_key(key), as_stochastic("matrix", matrix)
    num_draws = as_count("num_draws", num_draws, minimum=1)
    starts = None if init is None else _as_starts(init, chains.shape[-1])
    if num_chains is None:
        num_chains = 1 if starts is None or starts.ndim == 0 else starts.shape[-1]
    shape = (*chains.shape[:-2], as_count("num_chains", num_chains, minimum=1))
    require_memory(4 * math.prod(shape) * num_draws, "The paths", "Use fewer chains or draws.")
    if starts is not None:
        try:
            starts = array_module().broadcast_to(starts, shape)
        except ValueError:
            raise DataError(f"init has shape {starts.shape}. Give one state, or one per chain: {shape}.") from None
    index = np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
    own, shared = ((index, index // shape[-1], starts), shape), ((key, _cumulative(chains)), ())
    return map_problems(_walk, num_draws, item_bytes=8 * num_draws, chain=own, shared=shared)


def _as_starts(init: ArrayLike, states: int) -> Any:
    starts = as_array("init", init)
    valid = (starts >= 0) & (starts < states) & (starts == starts.round())
    require("init", starts, valid, f"a state is a whole number from 0 to {states - 1}.")
    return array_module().where(valid, starts, -1).astype(np.int32)


@jax.jit
def _cumulative(matrix: Float[Array, "*batch s s"]) -> Float[Array, "problem s s"]:
    """The distribution function of each row. It ends at exactly 1, and is exactly flat at an impossible move."""
    rows = jax.vmap(normalize_rows)(matrix.reshape(-1, *matrix.shape[-2:]))
    sums = lax.cummax(jnp.where(rows == 0, 0, rows.cumsum(-1)), axis=2)
    return jnp.where(sums == sums[..., -1:], 1, sums)


def _walk(chain: tuple[Array, Array, Array | None], shared: tuple[Array, Array], num_draws: int) -> Array:
    """One chain, whose draws depend on its index alone. It is -1 throughout if traced arguments were invalid."""
    (index, problem, start), (key, cumulative) = chain, shared
    states = cumulative.shape[-1]
    uniforms = variates.uniform(variates.fold_in(key, index), (num_draws,))
    if start is None:
        start = jnp.minimum((uniforms[-1] * states).astype(np.int32), states - 1)

    def step(state: Array, u: Array) -> tuple[Array, Array]:
        # Bisect for the first state whose distribution function reaches u.
        found = jnp.zeros_like(state)
        for bit in reversed(range((states - 1).bit_length())):
            found += jnp.where(cumulative[problem, state, jnp.minimum(found + 2**bit, states) - 1] < u, 2**bit, 0)
        return found, state

    return jnp.where((start >= 0) & (cumulative[problem, 0, -1] == 1), lax.scan(step, start, uniforms)[1], -1)
