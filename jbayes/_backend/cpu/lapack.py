"""Batches of factorisations that cannot deadlock.

On a CPU, jaxlib spreads a batched LAPACK call of 200,000 operations or more over XLA's thread pool, and blocks one of
that pool's threads until it is done. As many such calls at once as there are threads leave nobody to do the work. One
shard per core makes that many, and so does one program with a few independent factorisations. Smaller calls stay on
their own thread. :func:`in_small_batches` keeps the calls of one function small, and :func:`unblocked` those of a whole
program, such as one that holds a user's model. The choice is made in lowering: other platforms get the calls whole.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import JaxprEqn

from jbayes._tracing.jaxprs import FACTORIZATIONS

T = TypeVar("T")

# In operations, a little below where jaxlib starts to spread a call.
_LARGEST_CALL = 190_000


def _work(arrays: Sequence[Any]) -> int:
    """A bound on the operations. The costliest factorisation, the SVD, takes about 10 m n min(m, n)."""
    return 10 * sum(array.size for array in arrays) * max(min(array.shape[-2:]) for array in arrays if array.ndim >= 2)


def unblocked(equation: JaxprEqn) -> Callable[..., Any] | None:
    """The rule for ``rewriting`` that cuts a large batched call into small ones.

    Reverse-mode derivatives cannot pass through a call that was cut.
    """
    if equation.primitive.name not in FACTORIZATIONS:
        return None
    arrays: list[Any] = [variable.aval for variable in equation.invars]
    if all(math.prod(array.shape[:-2]) <= 1 for array in arrays) or _work(arrays) <= _LARGEST_CALL:
        return None
    call = in_small_batches(functools.partial(equation.primitive.bind, **equation.params))
    for _ in range(max(array.ndim for array in arrays) - 2):
        call = jax.vmap(call)
    return call


def in_small_batches(function: Callable[..., T]) -> Callable[..., T]:
    """Make ``vmap`` of a function of matrices and vectors loop over small batches on a CPU.

    Reverse-mode derivatives cannot pass through the result, so it belongs inside a solver whose derivative is implicit.
    """

    @functools.wraps(function)
    def wrapper(*arrays: Any) -> T:
        return _limited(function, max(_work(arrays), 1))(*arrays)

    return wrapper


def _limited(function: Callable[..., T], work: int) -> Callable[..., T]:
    limited = custom_vmap(lambda *arrays: function(*arrays))  # it would pass on default arguments as arrays

    @limited.def_vmap
    def rule(count: int, batched: list[bool], *arrays: Any) -> tuple[T, Any]:
        size = max(size for size in range(1, max(1, min(count, _LARGEST_CALL // work)) + 1) if count % size == 0)
        whole = jax.vmap(function, [0 if flag else None for flag in batched])

        def part(parts: list[Any]) -> T:
            mixed = (array if part is None else part for part, array in zip(parts, arrays, strict=True))
            return _limited(whole, work * size)(*mixed)

        def looped() -> T:
            parts = [
                array.reshape(count // size, size, *array.shape[1:]) if flag else None
                for array, flag in zip(arrays, batched, strict=True)
            ]
            return jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[2:]), lax.map(part, parts))

        result = lax.platform_dependent(cpu=looped, default=lambda: whole(*arrays))
        return result, jax.tree.map(lambda _: True, result)

    return limited
