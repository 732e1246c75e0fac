"""Sparse arithmetic as data: a list of sums of products, which one small compiled loop works through.

The host writes a tape for a pattern of nonzeros. The loop is the same for every pattern, so it compiles in a moment,
and it only gathers and appends, which vectorises across the chains on the last axis.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jbayes._backend import tight_loop
from jbayes._core.platform import on_cpu
from jbayes._core.ragged import padded
from jbayes._core.records import record

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float, UInt

# Every memory starts with these two numbers. A sum is filled up with products of zeros.
ZERO, ONE = 0, 1
# A sum has this many products, and a longer one is a tree of them.
_TERMS = 4
# A step does this many sums. Its fixed cost is that of a few on a CPU, and of very many on an accelerator.
_CPU_SUMS, _ACCELERATOR_SUMS = 16, 1024


def take(array: Any, index: Any) -> Array:
    """Rows of an array, by indices that are known to be in range."""
    return jnp.asarray(array).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


@record
class Tape:
    """Each of ``num_steps`` steps appends sums Σ left · right to a memory, or -1 / sum where it is ``inverted``."""

    operands: UInt[Any, "step 2 term sum"]
    inverted: Bool[Any, "step sum"] | None
    num_steps: Any

    def run(self, inputs: Float[Array, "input chain"], left: Array | None = None) -> Float[Array, "slot chain"]:
        """The whole memory. The left operands are read from ``left`` if it is given, which also starts with 0 and 1."""
        return _run(self, inputs, left)


def _filled(tape: Tape, memory: Array, left: Array | None) -> Array:
    capacity, *_, sums = tape.operands.shape
    first = len(memory) - capacity * sums

    def step(index: Array, memory: Array) -> Array:
        places = take(tape.operands, index)
        products = take(memory if left is None else left, places[0]) * take(memory, places[1])
        total = sum(products[1:], products[0])
        if tape.inverted is not None:
            total = jnp.where(take(tape.inverted, index)[:, None], -1 / total, total)
        return lax.dynamic_update_slice_in_dim(memory, total, first + index * sums, 0, allow_negative_indices=False)

    return lax.fori_loop(0, tape.num_steps, step, memory)


def _memory(tape: Tape, inputs: Array) -> Array:
    (capacity, *_, sums), chains = tape.operands.shape, inputs.shape[1]
    start = jnp.broadcast_to(jnp.array([[0.0], [1.0]], inputs.dtype), (2, chains))
    return jnp.concatenate([start, inputs, jnp.zeros((capacity * sums, chains))])


@custom_vmap
def _run(tape: Tape, inputs: Array, left: Array | None) -> Array:
    return tight_loop(_filled, tape, _memory(tape, inputs), left)


@_run.def_vmap
def _run_for_many(count: int, mapped: Any, tape: Tape, *arrays: Array | None) -> tuple[Array, bool]:
    """Problems that share a tape are just more chains, so many that a step's fixed cost does not matter."""
    if any(jax.tree.leaves(mapped[0])):
        raise NotImplementedError("The problems of a batch must share their tapes.")

    def joined(array: Array, own: bool) -> Array:
        many = array if own else jnp.broadcast_to(array, (count, *array.shape))
        return many.transpose(1, 2, 0).reshape(many.shape[1], -1)

    inputs, left = jax.tree.map(joined, arrays, tuple(mapped[1:]))
    memory = _filled(tape, _memory(tape, inputs), left)
    return memory.reshape(len(memory), -1, count).transpose(2, 0, 1), True


class TapeWriter:
    """Writes a tape for so many inputs, which lie in the slots ``inputs``."""

    def __init__(self, num_inputs: int) -> None:
        self.inputs, self._next = 2 + np.arange(num_inputs), 2 + num_inputs
        self._sums = _CPU_SUMS if on_cpu() else _ACCELERATOR_SUMS
        self._operands, self._inverted = [np.zeros((0, 2, _TERMS), np.uint32)], [np.zeros(0, bool)]

    def sums(self, count: int, owners: np.ndarray, left: Any, right: Any, inverted: Any = False) -> np.ndarray:
        """The slots of ``count`` sums, which read only earlier ones. Each product belongs to one of the ``owners``."""
        order = np.argsort(owners, kind="stable")
        owners, left, right = (np.broadcast_to(array, order.shape)[order] for array in (owners, left, right))
        slots, inverted = np.full(count, ZERO), np.broadcast_to(inverted, count)
        while len(owners):
            lengths = np.bincount(owners, minlength=count)
            parts = -(-lengths // _TERMS)
            rank = np.arange(len(owners)) - (np.cumsum(lengths) - lengths)[owners]
            part, of_part = (np.cumsum(parts) - parts)[owners] + rank // _TERMS, np.repeat(np.arange(count), parts)
            size, last = len(of_part) + -len(of_part) % self._sums, parts[of_part] == 1
            operands, flags = np.zeros((size, 2, _TERMS), np.uint32), np.zeros(size, bool)
            operands[part, 0, rank % _TERMS], operands[part, 1, rank % _TERMS] = left, right
            flags[: len(last)], written = last & inverted[of_part], self._next + np.arange(len(last))
            self._operands.append(operands)
            self._inverted.append(flags)
            slots[of_part[last]], self._next = written[last], self._next + size
            owners, left, right = of_part[~last], np.full(np.sum(~last), ONE), written[~last]
        return slots

    def tape(self) -> Tape:
        operands = np.concatenate(self._operands).reshape(-1, self._sums, 2, _TERMS).transpose(0, 2, 3, 1)
        inverted = np.concatenate(self._inverted).reshape(-1, self._sums)
        return Tape(padded(operands), padded(inverted) if inverted.any() else None, np.int32(len(operands)))
