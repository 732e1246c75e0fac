"""Running chains: a host loop over one compiled chunk, or under a caller's trace, loops inside the program.

A step's key depends on the piece and the step's number alone, so how a run is cut into chunks changes no draw.
"""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._numerics import variates
from jbayes._numerics.lapack import unblocked
from jbayes._numerics.pieces import Workers, on_cpu, piece_size
from jbayes._numerics.precision import float_dtype
from jbayes.mcmc._kernel import Info, Kernel, Targets
from jbayes.models import Target
from jbayes.models._program import Values

if TYPE_CHECKING:
    from jaxtyping import Array

# A chunk grows until it takes about this long, which keeps progress and Ctrl-C prompt.
_CHUNK_SECONDS = 0.1


@dataclasses.dataclass(frozen=True)
class Lengths:
    num_warmup: int
    num_draws: int
    thin: int

    @property
    def total(self) -> int:
        return self.num_warmup + self.num_draws * self.thin

    @property
    def windows(self) -> list[int]:
        """The adaptation windows, short at first and ever longer. They fill four fifths of warm-up.

        In the last fifth the tuning is frozen, so that the chains forget that it ever changed.
        """
        left, length, windows = self.num_warmup * 4 // 5, 5.0, []
        while left > 0:
            windows.append(int(length) if left > 2 * length else left)
            left, length = left - windows[-1], 1.25 * length
        return windows


class Carry(NamedTuple):
    """All that a piece of chains needs to go on."""

    key: Array
    steps: Array
    states: Any
    tuning: Any
    statistics: Any
    totals: Totals


class Totals(NamedTuple):
    """For each chain, sums over the steps after warm-up."""

    steps: Any
    accepted: Any
    undefined: Any
    divergent: Any


def _zeros_like(tree: Any, dtype: Any = None) -> Any:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, dtype or leaf.dtype), tree)


def _step(kernel: Kernel, target: Target, carry: Carry) -> tuple[Carry, Info]:
    states, info = kernel.step_all(
        variates.fold_in(carry.key, carry.steps), Targets(target), carry.states, carry.tuning
    )
    return carry._replace(states=states, steps=carry.steps + 1), jax.tree.map(
        lambda leaf: jnp.asarray(leaf, float), info
    )


@jax.jit
@unblocked
def _begin(key: Array, index: Array, kernel: Kernel, target: Target, starts: Values, first: Values) -> Carry:
    """The carry of one piece. Every piece tunes from the same ``first`` start, so that their statistics add up."""
    states = Targets(target).map(kernel.init, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), starts))
    count = len(jax.tree.leaves(starts)[0])
    tuning = kernel.adaptation.init(target, kernel.init(target, first), count)
    carry = Carry(variates.fold_in(key, index), jnp.uint32(0), states, tuning, None, Totals(*jnp.zeros((4, count))))
    statistics = jax.eval_shape(
        lambda: kernel.adaptation.update(tuning, states, _step(kernel, target, carry)[1], jnp.zeros(()))[1]
    )
    # A weakly typed leaf would come back from the first chunk strongly typed, and compile it again.
    strong = jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), (states, tuning))
    return carry._replace(states=strong[0], tuning=strong[1], statistics=_zeros_like(statistics))


def _advance(
    kernel: Kernel, target: Target, carry: Carry, count: Any, thin: Any, adapt_until: Any, keep: Any, rows: int
) -> tuple[Carry, Values]:
    """Take ``count`` times ``thin`` steps, and record every ``thin``-th in the first ``count`` of ``rows`` rows."""
    blank = _zeros_like(jax.eval_shape(_step, kernel, target, carry)[1])

    def values(carry: Carry) -> Values:
        return jax.vmap(kernel.values, (None, -1))(target, carry.states)

    def step(_: Any, state: tuple[Carry, Info]) -> tuple[Carry, Info]:
        carry, info = _step(kernel, target, state[0])
        return carry, jax.tree.map(jnp.add, state[1], info)

    def row(index: Array, state: tuple[Carry, Values]) -> tuple[Carry, Values]:
        carry, sums = lax.fori_loop(0, thin, step, (state[0], blank))

        def adapt() -> tuple[Any, Any]:
            info, progress = jax.tree.map(lambda leaf: leaf / thin, sums), carry.steps.astype(float) / adapt_until
            tuning, statistics = kernel.adaptation.update(carry.tuning, carry.states, info, progress)
            return tuning, jax.tree.map(jnp.add, carry.statistics, statistics)

        tuning, statistics = lax.cond(carry.steps <= adapt_until, adapt, lambda: (carry.tuning, carry.statistics))
        added = Totals(thin, sums.accepted, sums.undefined, sums.divergent)
        totals = jax.tree.map(lambda total, part: total + keep * part, carry.totals, added)
        carry = carry._replace(tuning=tuning, statistics=statistics, totals=totals)
        return carry, jax.tree.map(
            lambda buffer, new: lax.dynamic_update_index_in_dim(buffer, new, index, 1), state[1], values(carry)
        )

    shapes = jax.eval_shape(values, carry)
    buffers = jax.tree.map(lambda leaf: jnp.zeros((leaf.shape[0], rows, *leaf.shape[1:]), leaf.dtype), shapes)
    return lax.fori_loop(0, count, row, (carry, buffers))


_chunk = jax.jit(unblocked(_advance), static_argnums=7)


@jax.jit
def _retune(kernel: Kernel, carry: Carry, statistics: Any, last: Array) -> Carry:
    return carry._replace(
        tuning=kernel.adaptation.retune(carry.tuning, statistics, last), statistics=_zeros_like(statistics)
    )


@functools.partial(jax.jit, static_argnums=4)
@unblocked
def run_traced(key: Array, kernel: Kernel, target: Target, starts: Values, lengths: Lengths) -> tuple[Values, Totals]:
    carry = _begin(key, 0, kernel, target, starts, jax.tree.map(lambda leaf: leaf[0], starts))
    windows, adapt_until = lengths.windows, sum(lengths.windows)

    def window(carry: Carry, index: Array) -> tuple[Carry, None]:
        length = jnp.array([*windows, lengths.num_warmup - adapt_until])[index]
        carry = _advance(kernel, target, carry, length, 1, adapt_until, 0.0, 1)[0]
        retuned = functools.partial(_retune, kernel, carry, carry.statistics, index == len(windows) - 1)
        return lax.cond(index < len(windows), retuned, lambda: carry), None

    carry = lax.scan(window, carry, jnp.arange(len(windows) + 1))[0]
    carry, draws = _advance(kernel, target, carry, lengths.num_draws, lengths.thin, 0, 1.0, lengths.num_draws)
    return draws, carry.totals


class Run:
    """Chains in equal pieces on all cores and devices. Spare chains fill the last piece, and their draws are dropped.

    ``chain_bytes`` is the working memory of one chain, and ``report`` is called with each chunk's number of steps.
    """

    def __init__(
        self,
        workers: Workers,
        key: Array,
        kernel: Kernel,
        target: Target,
        starts: Values,
        chain_bytes: int,
        report: Callable[[int], Any],
    ) -> None:
        self.count = count = len(jax.tree.leaves(starts)[0])
        self.workers, self.report, self.starts, self.adapt_until = workers, report, starts, np.uint32(0)
        # A step makes a few arrays of the size of its input.
        self.size = piece_size(count, 8 * chain_bytes)
        row_bytes = self.size * sum(value[0].nbytes for value in starts.values())
        self.rows = int(np.clip((1 << (21 if on_cpu() else 27)) // max(row_bytes, 1), 1, 1024))
        self.copies = {device: jax.device_put((kernel, target), device) for device in set(workers.devices)}
        self.steps_per_chunk = 16.0

        def begin(index: int) -> Carry:
            chains = np.arange(index * self.size, (index + 1) * self.size) % count
            piece, first = ({name: value[rows] for name, value in starts.items()} for rows in (chains, 0))
            return _begin(jax.device_put(key, workers.device(index)), index, *self._arguments(index), piece, first)

        self.carries = workers.map(begin, -(-count // self.size))

    def warm_up(self, lengths: Lengths) -> None:
        windows = lengths.windows if jax.tree.leaves(self.carries[0].tuning) else []
        self.adapt_until = np.uint32(sum(windows))
        for number, length in enumerate(windows, 1):
            self._advance(length, 1, {})
            self._retune(last=number == len(windows))
        self._advance(lengths.num_warmup - sum(windows), 1, {})

    def draw(self, count: int, thin: int) -> dict[str, np.ndarray]:
        """The next ``count`` draws, shaped (chain, draw, ...)."""
        draws = {name: np.empty((self.count, count, *v.shape[1:]), v.dtype) for name, v in self.starts.items()}
        self._advance(count, thin, draws)
        return draws

    @property
    def totals(self) -> Totals:
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: self.count], *(c.totals for c in self.carries))

    def _arguments(self, index: int) -> tuple[Kernel, Target]:
        return self.copies[self.workers.device(index)]

    def _advance(self, count: int, thin: int, draws: Values) -> None:
        done = 0
        while done < count:
            rows = min(count - done, max(1, int(self.steps_per_chunk / thin)), self.rows if draws else count)
            began = time.perf_counter()
            self.carries = self.workers.map(functools.partial(self._chunk, done, rows, thin, draws), len(self.carries))
            self.steps_per_chunk = max(rows * thin * _CHUNK_SECONDS / (time.perf_counter() - began + 1e-5), 1)
            self.report(rows * thin)
            done += rows

    def _chunk(self, done: int, rows: int, thin: int, draws: Values, index: int) -> Carry:
        numbers = np.int32(rows), np.int32(thin), self.adapt_until, float_dtype().type(bool(draws))
        carry, buffers = _chunk(*self._arguments(index), self.carries[index], *numbers, self.rows)
        for name, whole in draws.items():
            part = whole[index * self.size : (index + 1) * self.size, done : done + rows]
            part[...] = np.asarray(buffers[name])[: len(part), :rows]
        return carry

    def _retune(self, last: bool) -> None:
        total = jax.tree.map(lambda *parts: np.sum(parts, axis=0), *(carry.statistics for carry in self.carries))
        if jax.tree.leaves(total):
            self.carries = [_retune(self._arguments(i)[0], c, total, np.bool(last)) for i, c in enumerate(self.carries)]
