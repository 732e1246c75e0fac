"""The route from data to their spectrum: the fastest one that keeps the digits.

1. A design that several y share is decomposed once, and each y is projected on it. If there is one design, a
   CPU reads y in place, and forms a residual row by row only where a difference of sums of squares would lose it.
2. Otherwise the Gram matrix is tried, and the problems for which it is not safe are done again by an SVD.
3. A problem too tall for the cache is summarised in blocks of rows, by Gram matrices or, if need be, by QR.
   Even that is about twice as fast as the SVD, and it never holds a copy of the data.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import Shape, common_batch, map_indices, map_problems, map_slices, prefers_numpy, shard_size
from jbayes._core.inputs import require
from jbayes._core.memory import require_memory
from jbayes._core.precision import to_numpy, tracing
from jbayes._linalg import gram
from jbayes._linalg.rows import RowSummary, center_rows, merge_summaries, triangular_root
from jbayes.regression import _spectrum
from jbayes.regression._problem import Problem
from jbayes.regression._spectrum import Design, Factors, Response

if TYPE_CHECKING:
    from jaxtyping import Array

T = TypeVar("T")
Options = tuple[bool, bool]


@dataclasses.dataclass(frozen=True)
class Reduced:
    """A problem and its spectrum. The design has the batch axes of x and the weights, and the response all of them."""

    problem: Problem
    design: Design
    response: Response
    standardize: bool

    @property
    def arguments(self) -> dict[str, Any]:
        """The spectrum, as ``map_problems`` takes it."""
        return {"design": (self.design, np.shape(self.design.weight)), "response": (self.response, self.problem.batch)}

    def require_observations(self) -> None:
        """Raise an error if a single problem leaves nothing from which to learn the noise."""
        if not self.problem.batch and not tracing():
            weight, least = np.asarray(self.design.weight), self.design.intercept * (1 + 1e-9)
            why = "the intercept uses one up, which leaves none to tell the noise. A weight of 2 means two such rows."
            require("The number of rows (the sum of the weights)", weight, weight > least, why)


def reduce(problem: Problem, intercept: bool, standardize: bool) -> Reduced:
    return Reduced(problem, *_by_fastest_route(problem, (bool(intercept), bool(standardize))), bool(standardize))


def _by_fastest_route(problem: Problem, options: Options) -> tuple[Design, Response]:
    arguments = problem.arguments
    rows, columns = problem.design.shape[-2:]
    designs = math.prod(common_batch(x=arguments["x"][1], weights=arguments["weights"][1]))
    count = math.prod(problem.batch)
    require_memory(
        problem.y.dtype.itemsize * (designs * columns * min(rows, columns) + 4 * count * columns),
        f"The fits of {count:,} problem(s) with {columns:,} columns",
        "Fit fewer problems at a time, or use fewer columns.",
    )
    if tracing() or designs < count or not 0 < columns < rows - 1 or count == 0:
        return _by_svd(problem, options)
    if _block_size(problem) < rows:
        return _in_blocks(problem, options)
    size = rows * _row_bytes(problem)
    design, response, safe = map_problems(_by_gram, *options, item_bytes=size, batching="numpy", **arguments)
    if not (problem.batch or safe):
        return _by_svd(problem, options)
    return _redone((design, response), safe, lambda index: _by_svd(_select(problem, index), options))


def _redone(results: T, safe: Any, redo: Callable[[tuple[Any, ...]], T]) -> T:
    """The results, with ``redo(index)`` in place of those that are not safe."""
    if len(unsafe := np.flatnonzero(~np.asarray(safe))):
        # A power of two of them, with repeats, so that few shapes are ever compiled.
        index = np.unravel_index(np.resize(unsafe, 1 << (len(unsafe) - 1).bit_length()), safe.shape)
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(redo(index)), strict=True):
            whole[index] = part
    return results


def _row_bytes(problem: Problem) -> int:
    return (problem.design.shape[-1] + 1) * problem.y.dtype.itemsize


def _block_size(problem: Problem) -> int:
    rows, columns = problem.design.shape[-2:]
    # A block and its centred copy share the cache.
    return max(shard_size(rows, 2 * _row_bytes(problem), least=rows), 8 * columns)


def _select(problem: Problem, index: tuple[Any, ...]) -> Problem:
    def pick(array: Any, axes: int) -> Any:
        return None if array is None else np.broadcast_to(array, problem.batch + array.shape[-axes:])[index]

    return dataclasses.replace(
        problem, design=pick(problem.design, 2), y=pick(problem.y, 1), weights=pick(problem.weights, 1)
    )


def _by_gram(x: Array, y: Array, weights: Array | None, *options: bool) -> tuple[Design, Response, Array]:
    return _spectrum.from_scatter(gram.scatter_of(x, y, weights), *options)


def _by_svd(problem: Problem, options: Options) -> tuple[Design, Response]:
    x, y, weights = problem.arguments.values()
    batch, rows = common_batch(x=x[1], weights=weights[1]), problem.y.shape[-1]
    if batch == problem.batch:
        return map_problems(_each_by_svd, *options, item_bytes=rows * _row_bytes(problem), **problem.arguments)
    factors = map_problems(_decompose, *options, x=x, weights=weights)

    def row_by_row(y: Any, own: Shape) -> Response:
        # A projection holds y, its centred form, its fit and its residual.
        size = 4 * rows * y.dtype.itemsize
        return map_problems(_project, item_bytes=size, factors=(factors, batch), y=(y, own), weights=weights)

    if batch or not prefers_numpy():
        return factors.design, row_by_row(*y)
    response, safe = _by_products(to_numpy(factors), problem)
    return factors.design, _redone(response, safe, lambda index: row_by_row(problem.y[index], index[0].shape))


def _by_products(factors: Factors, problem: Problem) -> tuple[Response, Array]:
    """The responses on one design, in two passes over y, and whether each can be trusted."""
    targets, weights = problem.y.reshape(-1, problem.y.shape[-1]), problem.weights
    repeats = np.ones(targets.shape[1], targets.dtype) if weights is None else weights
    with np.errstate(all="ignore"):
        matrix = _spectrum.response_map(factors, repeats)

    def shard(part: slice) -> tuple[Response, Array]:
        y = targets[part]
        squares = np.einsum("bn,bn->b", y, y if weights is None else weights * y)
        return _spectrum.from_products(factors.design, y @ matrix, squares)

    found = map_slices(shard, len(targets), shard_size(len(targets), targets[:1].nbytes, least=len(targets)))
    return jax.tree.map(lambda leaf: leaf.reshape(problem.batch + leaf.shape[1:]), found)


def _decompose(x: Array, weights: Array | None, *options: bool) -> Factors:
    num_rows = len(x) if weights is None else jnp.sum(weights > 0)
    return _spectrum.decompose(center_rows(x, weights), num_rows, *options)


def _project(factors: Factors, y: Array, weights: Array | None) -> Response:
    return _spectrum.project(factors, center_rows(y[:, None], weights))


def _each_by_svd(x: Array, y: Array, weights: Array | None, *options: bool) -> tuple[Design, Response]:
    factors = _decompose(x, weights, *options)
    return factors.design, _project(factors, y, weights)


def _in_blocks(problem: Problem, options: Options) -> tuple[Design, Response]:
    results = []
    for index in np.ndindex(problem.batch):
        one = _select(problem, index)
        *result, safe = _on_one(_spectrum.from_scatter, *options, scatter=scatter_in_blocks(one))
        if not safe:
            num_rows = len(one.y) if one.weights is None else np.count_nonzero(one.weights)
            result = _from_roots(_summarize(_block_root, one), num_rows, *options)
        results.append(tuple(result))
    return jax.tree.map(lambda *leaves: np.stack(leaves).reshape(problem.batch + leaves[0].shape), *results)


def scatter_in_blocks(problem: Problem) -> gram.Scatter:
    """The scatter of a single, concrete problem."""
    parts = _summarize(lambda x, y, weights: _on_one(gram.scatter_of, x=x, y=y, weights=weights), problem)
    return _on_one(gram.merge_scatters, parts=parts)


def _on_one(function: Callable[..., Any], *options: bool, **arguments: Any) -> Any:
    return map_problems(
        function, *options, batching="numpy", **{name: (value, ()) for name, value in arguments.items()}
    )


def _summarize(summarize: Callable[..., Any], problem: Problem) -> Any:
    """The summaries of the blocks of rows, stacked."""
    block, weights = _block_size(problem), problem.weights

    def task(index: int) -> Any:
        span = slice(index * block, (index + 1) * block)
        return summarize(problem.design[span], problem.y[span], None if weights is None else weights[span])

    return map_indices(task, -(-len(problem.y) // block))


@jax.jit
def _block_root(x: Array, y: Array, weights: Array | None) -> RowSummary:
    summary = center_rows(jnp.column_stack([x, y]), weights)
    return summary._replace(root=triangular_root(summary.root))


@jax.jit(static_argnums=(2, 3))
def _from_roots(parts: RowSummary, num_rows: int, intercept: bool, standardize: bool) -> tuple[Design, Response]:
    whole = merge_summaries(parts.weight, parts.mean, parts.root.reshape(-1, parts.root.shape[-1]))
    return _spectrum.from_root(whole, num_rows, 0, intercept, standardize)
