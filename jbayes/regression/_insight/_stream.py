"""A regression that takes its rows as they come."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._numerics.inputs import as_count, as_float, as_positive, require
from jbayes._numerics.lapack import in_small_batches
from jbayes._numerics.optimize import as_optimizer
from jbayes._numerics.pieces import require_memory
from jbayes._numerics.precision import array_module, entry_point, float_dtype, tracing
from jbayes._numerics.problems import Shape, common_batch, map_problems
from jbayes._numerics.records import record, static
from jbayes._numerics.rows import RowSummary, center_rows
from jbayes.basis import Basis
from jbayes.errors import DataError, ModelError
from jbayes.regression import _fit, _spectrum
from jbayes.regression._fit import Fit
from jbayes.regression._insight._fitted import with_slope
from jbayes.regression._problem import Problem, as_problem
from jbayes.regression._spectrum import Design, Factors, Response

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@record
class _Seen:
    """The rows [φ(x), y] so far, measured from one of them so that a running mean loses no digits to their position.

    ``num_rows`` counts those of positive weight, and ``num_merges`` the times that rounding has touched the root.
    """

    origin: Float[Array, " m"]
    summary: RowSummary
    num_rows: Float[Array, ""]
    num_merges: Float[Array, ""]


@record
class Stream:
    """All that a regression needs to know of the rows so far, in a fixed size. Start one with :func:`stream`."""

    _seen: _Seen
    basis: Basis | None
    num_inputs: int = static()

    @property
    def weight(self) -> Float[Array, "*batch"]:
        """The number of rows so far, each counted by its weight."""
        return self._seen.summary.weight

    @property
    def _argument(self) -> tuple[_Seen, Shape]:
        return jax.tree.map(functools.partial(as_float, "stream"), self._seen), np.shape(self.weight)

    def _item_bytes(self, batch: Shape, rows: int = 0) -> int:
        columns = self._seen.origin.shape[-1]
        _require_room(common_batch(stream=np.shape(self.weight), data=batch), columns)
        return 24 * columns * (2 * columns + rows)

    @entry_point
    def update(self, x: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None) -> Stream:
        """The stream with these rows added.

        Where y is a single number, x is one row: a number, or (D,). Otherwise the shapes are those of ``fit``.

        >>> jb.regression.stream(2).update([0.0, 1.0], 3.0).update(np.eye(2), [4.0, 5.0], weights=[1, 2])
        Stream(columns=2, weight=4)
        """
        problem = self._as_problem(x, y, weights)
        if problem is None:
            return self
        size = self._item_bytes(problem.batch, problem.y.shape[-1])
        seen, spoilt = map_problems(_update, item_bytes=size, stream=self._argument, **problem.arguments)
        problem.report_failures(spoilt)
        return dataclasses.replace(self, _seen=seen)

    def _as_problem(self, x: Any, y: Any, weights: Any) -> Problem | None:
        inputs, targets = as_float("x", x), as_float("y", y)
        weights = None if weights is None else as_float("weights", weights)
        if targets.ndim == 0 and inputs.ndim < 2:
            inputs, targets = inputs.reshape(1, inputs.size), targets.reshape(1)
            weights = weights if weights is None or weights.ndim else weights.reshape(1)
        if (inputs.shape[-1] if inputs.ndim > 1 else 1) != self.num_inputs:
            raise DataError(
                f"x has shape {np.shape(x)}, but the stream has {self.num_inputs} input(s). Give one such row "
                f"with a single y, or rows shaped (N, {self.num_inputs}); or start with stream(num_inputs=...)."
            )
        if targets.shape[-1:] == (0,) and inputs.size == 0:
            return None
        if weights is None or tracing() or weights.shape[-1:] != targets.shape[-1:] or weights.any():
            return as_problem(inputs, targets, weights, self.basis)
        # A whole data set with no weight is a mistake, but a chunk with none is padding.
        return dataclasses.replace(as_problem(inputs, targets, None, self.basis), weights=weights)

    @entry_point
    def merge(self, other: Stream) -> Stream:
        """The stream of the rows of both, which must have the same basis.

        >>> empty = jb.regression.stream()
        >>> empty.update([0, 1], [1, 3]).merge(empty.update(2, 5))
        Stream(columns=1, weight=3)
        """
        if not isinstance(other, Stream):
            raise DataError(
                f"A stream merges with another stream, not with {type(other).__name__}. Use update for rows."
            )
        mine, theirs = jax.tree.leaves(self.basis), jax.tree.leaves(other.basis)
        same = jax.tree.structure(self) == jax.tree.structure(other)  # type: ignore[operator]
        same = same and all(np.shape(a) == np.shape(b) for a, b in zip(mine, theirs, strict=True))
        xp = array_module()
        equal = same and xp.all(xp.array([xp.array_equal(a, b) for a, b in zip(mine, theirs, strict=True)]))
        if not same or not (tracing() or equal):
            raise ModelError(
                f"These streams have different columns: {self.num_inputs} input(s) with basis {self.basis!r}, and "
                f"{other.num_inputs} with {other.basis!r}. Learn one basis, and start both streams from it."
            )
        size = self._item_bytes(np.shape(other.weight))
        seen = map_problems(_merge, item_bytes=size, stream=self._argument, other=other._argument)
        if tracing():
            seen = jax.tree.map(lambda leaf: jnp.where(equal, leaf, jnp.nan), seen)
        return dataclasses.replace(self, _seen=seen)

    @entry_point
    def fit(
        self,
        *,
        alpha: ArrayLike | None = None,
        beta: ArrayLike | None = None,
        intercept: bool = True,
        standardize: bool = True,
        optimizer: Any = None,
    ) -> Fit:
        """What ``jb.regression.fit`` gives on all the rows so far, with the same arguments.

        With no rows yet, the textbook model (α and β given, no intercept, no standardising) gives its prior.

        >>> jb.regression.stream().fit(alpha=4.0, beta=1.0, intercept=False, standardize=False).covariance
        array([[0.25]])
        """
        as_optimizer(optimizer)
        given: dict[str, Any] = {
            n: None if v is None else as_positive(n, v) for n, v in (("alpha", alpha), ("beta", beta))
        }
        precisions: dict[str, Any] = {name: (value, np.shape(value)) for name, value in given.items()}
        has_prior = not (intercept or standardize or alpha is None or beta is None)
        options, (seen, batch) = (bool(intercept), bool(standardize), has_prior), self._argument
        if tracing():
            result, design = map_problems(
                _solve_differentiably, optimizer, *options, stream=(seen, batch), **precisions
            )
        else:
            if not batch:
                _require_rows(seen, has_prior)
            design, response = map_problems(_reduce, *options, item_bytes=self._item_bytes(()), stream=(seen, batch))
            root = seen.summary.root
            problem = Problem(root[..., :-1], root[..., -1], None, self.basis, self.num_inputs)
            if beta is None:
                _fit.require_observations(problem, design)
            spectrum = {"design": (design, batch), "response": (response, batch), **precisions}
            result = map_problems(_fit._solve, optimizer, item_bytes=1024 + 32 * root.shape[-1], **spectrum)
            _fit.report(problem, result, _fit._NOISELESS, "The optimiser", "Use the default one, or another rate.")
        optimized = tuple(name for name, value in given.items() if value is None)
        return dataclasses.replace(
            result, _design=design, basis=self.basis, _num_inputs=self.num_inputs, _optimized=optimized
        )

    def __repr__(self) -> str:
        size = (
            f"weight={self.weight:.15g}" if isinstance(self.weight, np.floating) else f"batch={np.shape(self.weight)}"
        )
        return f"Stream(columns={np.shape(self._seen.origin)[-1] - 1}, {size})"


@entry_point
def stream(num_inputs: int = 1, *, basis: Basis | None = None, batch_shape: tuple[int, ...] = ()) -> Stream:
    """A regression with no rows yet. Add them with ``update`` or ``merge``, and call ``fit`` at any time.

    Args:
        num_inputs: The number of columns of x.
        basis: Features of x. It must have learned already, because rows that have passed cannot be expanded again.
        batch_shape: Leading axes for separate problems. Updates broadcast anyway, but a ``lax.scan`` needs them first.

    >>> state = jb.regression.stream()
    >>> for x, y in enumerate([1.1, 2.9, 5.2, 6.8, 9.1, 10.9]):
    ...     state = state.update(x, y)
    >>> state.fit().coef.round(2)
    array([1.98])
    """
    columns = num_inputs = as_count("num_inputs", num_inputs)
    batch = tuple(as_count("batch_shape", size) for size in np.atleast_1d(batch_shape))
    if basis is not None:
        if not (isinstance(basis, Basis) and basis.learned):
            raise ModelError(
                "A stream needs a basis that has learned already, because its range, centres or knots cannot change "
                "once rows have passed. Give basis.learn(x), where x is a first chunk or a grid over the expected "
                "range. For a plain function, give jb.basis.from_function(function).learn(x)."
            )
        columns, batch = basis.size(num_inputs), common_batch(batch_shape=batch, basis=basis.batch_shape)
    _require_room(batch, columns + 1)

    def zeros(axes: int) -> Any:
        return np.zeros(batch + (columns + 1,) * axes, float_dtype())

    return Stream(_Seen(zeros(1), RowSummary(zeros(0), zeros(1), zeros(2)), zeros(0), zeros(0)), basis, num_inputs)


def _require_room(batch: Shape, columns: int) -> None:
    what = f"A stream of {math.prod(batch):,} problem(s) with {columns - 1:,} columns"
    require_memory(8 * math.prod(batch) * columns**2, what, "Use fewer columns, or fewer problems at a time.")


def _require_rows(seen: _Seen, has_prior: bool) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(seen)):
        raise DataError(
            "The stream holds NaN. Under a trace it was given NaN, infinite or overflowing data or a negative weight, "
            "or was merged with a stream of another basis. Mend that, and start again."
        )
    remedy = "add rows with update. Only a fit with alpha, beta, intercept=False and standardize=False needs none."
    require("The stream's weight", seen.summary.weight, (seen.summary.weight > 0) | has_prior, remedy)


def _compress(rows: Float[Array, "n m"]) -> Float[Array, "m m"]:
    """R from rows = QR. Only RᵀR matters, so Qᵀd(rows) serves as its first derivative, and exists at any rank."""
    q, r = in_small_batches(jnp.linalg.qr)(lax.stop_gradient(rows))
    return with_slope(r, q.T @ rows)


def _merge(first: _Seen, second: _Seen) -> _Seen:
    """Both sets of rows. The second's root may have any number of rows."""
    origin = jnp.where(first.summary.weight > 0, first.origin, second.origin)
    means = jnp.stack([part.summary.mean + (part.origin - origin) for part in (first, second)])
    weight, mean, between = center_rows(means, jnp.stack([first.summary.weight, second.summary.weight]))
    root = _compress(jnp.concatenate([first.summary.root, second.summary.root, between]))
    counts = first.num_rows + second.num_rows, first.num_merges + second.num_merges + 1
    return _Seen(origin, RowSummary(weight, mean, root), *counts)


def _update(seen: _Seen, x: Array, y: Array, weights: Array | None) -> tuple[_Seen, Array]:
    """The rows added, and whether they have spoilt a sound stream."""
    rows = jnp.column_stack([x, y])
    origin = rows[0 if weights is None else jnp.argmax(weights)]
    count = jnp.asarray(len(y) if weights is None else jnp.sum(weights > 0), y.dtype)
    merged = _merge(seen, _Seen(origin, RowSummary(*center_rows(rows - origin, weights)), count, jnp.zeros_like(count)))
    return merged, jnp.isfinite(seen.summary.root).all() & ~jnp.isfinite(merged.summary.root).all()


def _moments(seen: _Seen, has_prior: bool) -> tuple[Array, Array, Array]:
    """The weight, mean and root. For the prior, a row of zeros with a negligible weight stands in for no rows."""
    weight, mean = seen.summary.weight, seen.origin + seen.summary.mean
    empty = has_prior & (weight == 0)
    return jnp.where(empty, jnp.finfo(mean.dtype).eps ** 2, weight), jnp.where(empty, 0, mean), seen.summary.root


def _spectrum_of(
    weight: Array, mean: Array, root: Array, num_rows: Array, num_merges: Array, intercept: bool, standardize: bool
) -> tuple[Design, Response]:
    factors = _spectrum.decompose((weight, mean[:-1], root[:, :-1]), num_rows, intercept, standardize)
    # Each merge rounds the root anew. That gives dependent columns an eigenvalue, and an exact fit a residual.
    rounding = num_merges * (4 * jnp.finfo(root.dtype).eps) ** 2
    factors = _without_rounding(factors, rounding)
    response = _spectrum.project(factors, (weight, mean[-1:], root[:, -1:]))
    exact = response.residual <= rounding * response.total
    return factors.design, dataclasses.replace(response, residual=jnp.where(exact, 0, response.residual))


def _without_rounding(factors: Factors, rounding: Array) -> Factors:
    """Drop each direction that errors of this relative variance in the columns could have made."""
    design, shares = factors.design, factors.design.rotation**2
    lost = design.eigenvalues <= rounding * (shares @ design.eigenvalues) @ shares
    saturated = factors.saturated & ~(lost & (design.eigenvalues > 0)).any()
    design = dataclasses.replace(design, eigenvalues=jnp.where(lost, 0, design.eigenvalues))
    return dataclasses.replace(factors, design=design, left=jnp.where(lost, 0, factors.left), saturated=saturated)


def _reduce(seen: _Seen, intercept: bool, standardize: bool, has_prior: bool) -> tuple[Design, Response]:
    solve = in_small_batches(functools.partial(_spectrum_of, intercept=intercept, standardize=standardize))
    return solve(*_moments(seen, has_prior), seen.num_rows, seen.num_merges)


def _solve_differentiably(
    seen: _Seen, alpha: Any, beta: Any, optimizer: Any, intercept: bool, standardize: bool, has_prior: bool
) -> tuple[Fit, Design]:
    """The fit to stand-in rows, in pairs about the mean, that have the weight and the scatter of the real ones."""
    weight, mean, root = _moments(seen, has_prior)
    design, response = _spectrum_of(weight, mean, root, seen.num_rows, seen.num_merges, intercept, standardize)
    rows = mean + jnp.sqrt(len(root) / weight) * jnp.concatenate([root, -root])
    data = rows[:, :-1], rows[:, -1], jnp.full(len(rows), weight / len(rows))
    return _fit._solve_differentiably(design, response, alpha, beta, *data, optimizer, standardize)
