"""The compiled parts of a run: its beginning, a chunk of steps, and the end of an adaptation window.

A step's key depends on the piece and the step's number alone, so how a run is cut into chunks changes no draw.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._backend import vmap_last as map_last
from jbayes._backend.cpu.compiling import WIDE_VECTORS, on_one_core
from jbayes._backend.cpu.lapack import unblocked
from jbayes._core import variates
from jbayes._core.platform import on_cpu
from jbayes.mcmc import Info, Kernel, Targets
from jbayes.models import Target, Values, evaluate, observe

if TYPE_CHECKING:
    from jaxtyping import Array

T = TypeVar("T")

# A CPU vectorises across this many data sets at a time. Pieces are this wide only if every core has one of its own.
_BLOCK = 16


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


class Piece(NamedTuple):
    """What some chains run on. For a batch, ``each`` and the kernel's arrays have a leading axis of data sets.

    If only the first ``live`` are wanted, the others keep the piece's shape, and their results may be anything.
    """

    kernel: Kernel
    target: Target
    each: Values | None = None
    live: Any = None

    @property
    def width(self) -> int:
        return 1 if self.each is None else len(jax.tree.leaves(self.each)[0])

    @property
    def wide(self) -> bool:
        return on_cpu() and self.width >= _BLOCK

    def map(self, function: Callable[..., T], *mapped: Any, last: bool = False) -> T:
        """``function(kernel, target, *mapped)``, for each data set if there are several. Their axis may be ``last``."""
        if self.each is None:
            return function(self.kernel, self.target, *mapped)

        def one(kernel: Kernel, own: Values, *rest: Any) -> T:
            return function(kernel, observe(self.target, own), *rest)

        arguments: Any = self.kernel, self.each, *mapped
        return map_last(one, *arguments) if last else jax.vmap(one)(*arguments)

    def in_blocks(self, function: Callable[..., T], *mapped: Any, axes: Any = 0) -> T:
        """``function(piece, *mapped)``, whose results have their data sets on ``axes``, for one block after another.

        A loop waits only for the slowest data set of its block. Blocks of spare data sets are left out, so that a few
        data sets run cheaply with no compilation of their own.
        """
        if self.live is None or not self.wide or self.width == _BLOCK or self.width % _BLOCK:
            return function(self, *mapped)

        @jax.jit
        def block(first: Array) -> T:
            cut = functools.partial(lax.dynamic_slice_in_dim, start_index=first, slice_size=_BLOCK)
            kernel, each, *rest = jax.tree.map(cut, (self.kernel, self.each, *mapped))
            return function(Piece(kernel, self.target, each), *rest)

        def blank(part: Any, axis: int) -> Array:
            shape = list(part.shape)
            shape[axis] = self.width
            return jnp.zeros(shape, part.dtype)

        def store(first: Array, whole: Array, part: Array, axis: int) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, first, axis % part.ndim)

        def add(index: Array, whole: T) -> T:
            return jax.tree.map(functools.partial(store, index * _BLOCK), whole, block(index * _BLOCK), axes)

        shapes = block.eval_shape(self.live)
        axes = jax.tree.broadcast(axes, shapes)
        return lax.fori_loop(np.int32(0), -(-self.live // _BLOCK), add, jax.tree.map(blank, shapes, axes))


class Carry(NamedTuple):
    """All that a piece needs to go on, but for the number of its next step. ``key`` holds a key's two words."""

    key: Array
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


def _move(tree: T, source: int, destination: int) -> T:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)


def _step(kernel: Kernel, target: Target, carry: Carry, number: Any) -> tuple[Carry, Info]:
    key = variates.fold_in(variates.as_key(carry.key), number)
    states, info = kernel.step_all(key, Targets(target), carry.states, carry.tuning)
    return carry._replace(states=states), jax.tree.map(lambda leaf: jnp.asarray(leaf, float), info)


def _begin(kernel: Kernel, target: Target, key: Array, index: Array, starts: Values, first: Values | None) -> Carry:
    """Every piece of one target tunes from the same ``first`` start, so that their statistics add up."""
    states = Targets(target).map(kernel.init, _move(starts, 0, -1))
    count = len(jax.tree.leaves(starts)[0])
    state = jax.tree.map(lambda leaf: leaf[..., 0], states) if first is None else kernel.init(target, first)
    tuning, words = kernel.adaptation.init(target, state, count), jax.random.key_data(variates.fold_in(key, index))
    carry = Carry(words, states, tuning, None, Totals(*jnp.zeros((4, count))))
    statistics = jax.eval_shape(
        lambda: kernel.adaptation.update(tuning, states, _step(kernel, target, carry, 0)[1], jnp.zeros(()))[1]
    )
    # A weakly typed leaf would come back from the first chunk strongly typed, and compile it again.
    strong = jax.tree.map(lambda leaf: lax.convert_element_type(leaf, leaf.dtype), (states, tuning))
    return carry._replace(states=strong[0], tuning=strong[1], statistics=_zeros_like(statistics))


class Stretch(NamedTuple):
    """``count`` times ``thin`` steps from the number ``first`` on. They add to the totals if ``kept`` is 1."""

    first: Any
    count: Any
    thin: Any
    adapt_until: Any
    kept: Any


def _advance(
    piece: Piece, carry: Carry, stretch: Stretch, rows: int, derived: tuple[str, ...] = (), last: bool = False
) -> tuple[Carry, Values]:
    """Record every ``thin``-th step's latent and ``derived`` values, in the first ``count`` of ``rows`` rows."""
    first, count, thin, adapt_until, kept = stretch
    each = functools.partial(piece.map, last=last)
    take_step = jax.jit(lambda carry, number: each(functools.partial(_step, number=number), carry))

    @jax.jit
    def record(states: Any) -> Values:
        found = each(lambda kernel, target, own: jax.vmap(functools.partial(values, kernel, target), -1)(own), states)
        return found if last or piece.each is None else _move(found, 0, -1)

    def values(kernel: Kernel, target: Target, state: Any) -> Values:
        latent = kernel.values(target, state)
        return {**latent, **(evaluate.derived(target, latent, derived) if derived else {})}

    def step(number: Array, state: tuple[Carry, Info]) -> tuple[Carry, Info]:
        carry, info = take_step(state[0], number)
        return carry, jax.tree.map(jnp.add, state[1], info)

    def row(index: Array, state: tuple[Carry, Values]) -> tuple[Carry, Values]:
        steps = first + (index + 1) * thin
        carry, sums = lax.fori_loop(steps - thin, steps, step, (state[0], blank))

        def adapt(kernel: Kernel, target: Target, carry: Carry, sums: Info) -> tuple[Any, Any]:
            info, progress = jax.tree.map(lambda leaf: leaf / thin, sums), steps.astype(float) / adapt_until
            tuning, statistics = kernel.adaptation.update(carry.tuning, carry.states, info, progress)
            return tuning, jax.tree.map(jnp.add, carry.statistics, statistics)

        def add(kernel: Kernel, target: Target, totals: Totals, sums: Info) -> Totals:
            added = Totals(thin, sums.accepted, sums.undefined, sums.divergent)
            return jax.tree.map(lambda total, part: total + kept * part, totals, added)

        tuning, statistics = lax.cond(
            steps <= adapt_until, lambda: each(adapt, carry, sums), lambda: (carry.tuning, carry.statistics)
        )
        carry = carry._replace(tuning=tuning, statistics=statistics, totals=each(add, carry.totals, sums))
        return carry, jax.tree.map(
            lambda old, new: lax.dynamic_update_index_in_dim(old, new, index, 1), state[1], record(carry.states)
        )

    def buffer(leaf: Any) -> Array:
        return jnp.zeros((leaf.shape[0], rows, *leaf.shape[1:]), leaf.dtype)

    blank = _zeros_like(take_step.eval_shape(carry, first)[1])
    return lax.fori_loop(0, count, row, (carry, jax.tree.map(buffer, record.eval_shape(carry.states))))


def _retune(kernel: Kernel, target: Target, carry: Carry, statistics: Any, last: Array) -> Carry:
    return carry._replace(
        tuning=kernel.adaptation.retune(carry.tuning, statistics, last), statistics=_zeros_like(statistics)
    )


def begin(piece: Piece, key: Array, index: Any, starts: Values, first: Values | None) -> Carry:
    return (on_one_core(_begin_each) if piece.wide else _plain_begin)(piece, key, index, starts, first)


@unblocked
def _begin_each(piece: Piece, key: Array, index: Array, starts: Values, first: Values | None) -> Carry:
    def block(piece: Piece, index: Array, starts: Values) -> Carry:
        return piece.map(lambda kernel, target, k, own: _begin(kernel, target, key, k, own, first), index, starts)

    return piece.in_blocks(block, index, starts)


def chunk(piece: Piece, carry: Carry, stretch: Stretch, rows: int, derived: tuple[str, ...]) -> tuple[Carry, Values]:
    """The buffers of a batch have their axis of data sets last, since the host has to copy them anyway."""
    return (on_one_core(_sidelong_chunk, 3, 4) if piece.wide else _plain_chunk)(piece, carry, stretch, rows, derived)


_plain_begin = jax.jit(_begin_each)
_plain_chunk = jax.jit(unblocked(_advance), static_argnums=(3, 4), compiler_options=WIDE_VECTORS)


@unblocked
def _sidelong_chunk(
    piece: Piece, carry: Carry, stretch: Stretch, rows: int, derived: tuple[str, ...]
) -> tuple[Carry, Values]:
    def block(piece: Piece, carry: Carry) -> tuple[Carry, Values]:
        kernel, each, carry = _move((piece.kernel, piece.each, carry), 0, -1)
        carry, buffers = _advance(Piece(kernel, piece.target, each), carry, stretch, rows, derived, last=True)
        return _move(carry, -1, 0), buffers

    return piece.in_blocks(block, carry, axes=(0, -1))


@jax.jit
@unblocked
def retune(piece: Piece, carry: Carry, statistics: Any, last: Array) -> Carry:
    return piece.map(functools.partial(_retune, last=last), carry, statistics)


@functools.partial(jax.jit, static_argnums=4)
@unblocked
def warm_up(key: Array, kernel: Kernel, target: Target, starts: Values, lengths: Lengths) -> Carry:
    """All of warm-up as loops inside one program."""
    carry = begin(Piece(kernel, target), key, 0, starts, jax.tree.map(lambda leaf: leaf[0], starts))
    windows = lengths.windows
    ends = jnp.array([0, *np.cumsum(windows), lengths.num_warmup], int)

    def window(carry: Carry, index: Array) -> tuple[Carry, None]:
        stretch = Stretch(ends[index], ends[index + 1] - ends[index], 1, sum(windows), 0.0)
        carry = _advance(Piece(kernel, target), carry, stretch, 1)[0]
        retuned = functools.partial(_retune, kernel, target, carry, carry.statistics, index == len(windows) - 1)
        return lax.cond(index < len(windows), retuned, lambda: carry), None

    return lax.scan(window, carry, jnp.arange(len(windows) + 1))[0]


@functools.partial(jax.jit, static_argnums=4)
@unblocked
def run_traced(key: Array, kernel: Kernel, target: Target, starts: Values, lengths: Lengths) -> tuple[Values, Totals]:
    carry = warm_up(key, kernel, target, starts, lengths)
    stretch = Stretch(lengths.num_warmup, lengths.num_draws, lengths.thin, 0, 1.0)
    carry, draws = _advance(Piece(kernel, target), carry, stretch, lengths.num_draws)
    return draws, carry.totals
