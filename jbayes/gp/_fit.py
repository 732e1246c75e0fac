"""``jb.gp.fit``, and what follows from it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes._core import variates
from jbayes._core.inputs import as_count, as_float, require, require_finite, warn
from jbayes._core.lazy import in_scope, remembered
from jbayes._core.memory import require_memory
from jbayes._core.precision import array_module, entry_point, tracing
from jbayes._core.records import format_table, record, static
from jbayes._linalg import Dense
from jbayes._linalg.rows import safe_sqrt
from jbayes._solve.multistart import search_from
from jbayes._solve.optimize import LBFGS, as_optimizer, without_derivative
from jbayes.errors import ConvergenceWarning, DataError, FitWarning
from jbayes.gp._algebra import Solved, covariance_of, curve_given, solve
from jbayes.gp._bands import Explored, Learned, curve_scales, explore_hyperparameters
from jbayes.gp._kernels import Kernel, as_inputs, for_inputs, map_parts, parts, rbf
from jbayes.gp._search import Found, free_slots, search
from jbayes.models import suggest
from jbayes.regression import draw_curves, labels_of, new_design
from jbayes.results import (
    CHECKED_ROWS,
    FAR,
    Evidence,
    Fingerprint,
    Prediction,
    fingerprint,
    warn_if_correlated,
    warn_if_far,
)

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

# The cost grows as the cube of the rows. Predictions are made for so many points at a time, which bounds their memory.
_MOST_ROWS, _POINTS = 10_000, 1024
_NO_DERIVATIVE = "gp.fit has derivatives only where every hyperparameter is given."


@record
class Fit:
    """A Gaussian process at the hyperparameters that were given or that maximise the evidence.

    ``kernel`` holds their values. ``jitter`` is what had to be added to ``noise_variance`` to factorise the covariance.
    ``start_evidences`` is the log evidence that each start reached. The bands and the draws are centred on the fitted
    curve, and allow for the uncertainty of every hyperparameter that was learned.

    The prior of each learned sd is half-Cauchy with the scale of y's sd. A length scale is inverse-gamma of shape 1,
    with a scale between the spacing of the data and their range. A period is log-normal, within about 10% of the
    optimum. A Metropolis chain with a fixed key draws them when a band or a curve is first asked for; a predictive mean
    does not need it. The chain factorises the covariance 672 times for each hyperparameter, and each call for bands 256
    times. Above 256 rows those numbers are 160 and 32.

    An optimised noise variance stays above about 10⁻¹⁰ of the signal's. If it ends there, ``noise_identified`` is
    false.
    """

    kernel: Kernel
    noise_variance: Array
    intercept: Array
    log_evidence: Array
    converged: Array
    noise_identified: Array
    jitter: Array
    start_evidences: Float[Array, " start"]
    _x: Float[Array, "n d"]
    _solved: Solved
    _data: Fingerprint
    _has_intercept: bool = static()
    _optimized: tuple[str, ...] = static()
    _labels: tuple[str, ...] = static()
    _learned: Learned | None

    @property
    def evidence(self) -> Evidence:
        """The evidence with its labels, as ``jb.evidence.compare`` reads it."""
        reasons = () if tracing() or np.all(self.noise_identified) else ("The noise is not identified.",)
        improper = ("intercept",) * self._has_intercept
        return Evidence(self.log_evidence, np.float64(0), self._data, "exact", (), self._optimized, improper, reasons)

    def _rows(self, x: ArrayLike) -> Array:
        rows = new_design(x, None, self._x.shape[-1], self._labels)[0]
        if rows.ndim != 2 or self._x.ndim != 2:
            raise DataError("A GP predicts for one fit, at x shaped (P,) or (P, D). For a batch, use jax.vmap.")
        return rows

    def predict(self, x: ArrayLike) -> Prediction:
        """The predictive distribution at each row of ``x``. ``extrapolated`` flags those beyond the training range."""
        rows, found = self._textbook(x)
        return found if self._learned is None else found._with_scales(functools.partial(self._scales, rows, found.mean))

    @entry_point
    def _textbook(self, x: ArrayLike) -> tuple[Array, Prediction]:
        """A copy of the rows, and the prediction there if the hyperparameters were known."""
        rows, xp = self._rows(x), array_module()
        chunks = [_curve(self, rows[span], False) for span in _spans(len(rows))]
        mean, std = (xp.concatenate(column) for column in zip(*chunks, strict=True))
        low, high = self._x.min(0), self._x.max(0)
        beyond = xp.maximum(low - rows, rows - high)
        if not tracing():
            warn_if_far((beyond > FAR * (high - low)).any(1))
        found = Prediction._single(mean, std, xp.sqrt(self.noise_variance)[None], xp.full(1, np.inf))
        return rows.copy(), dataclasses.replace(found, weight=found.weight[None], extrapolated=(beyond > 0).any(1))

    def _explore(self) -> Explored:
        def run() -> Explored:
            arrays = in_scope((self.kernel, self.noise_variance, self._x, self._learned))
            return explore_hyperparameters(*arrays, self._has_intercept)

        return in_scope(remembered(self, "_explored", run))

    def _curve_scales(self, explored: Explored, rows: Array, center: Array, pairs: bool) -> Array:
        arrays = in_scope((self.kernel, self._x, cast(Learned, self._learned).y))
        return curve_scales(*arrays, explored, rows, center, self._has_intercept, pairs)

    def _scales(self, rows: Array, center: Array) -> tuple[Array, Array, Array]:
        explored, xp = self._explore(), array_module()
        squares = [self._curve_scales(explored, rows[span], center[span], False) for span in _spans(len(rows))]
        noise = explored.noise_variances.mean() * (1 - 2 / explored.dof)
        return safe_sqrt(xp.concatenate(squares))[:, None], xp.sqrt(noise)[None, None], explored.dof[None, None]

    @entry_point
    def sample_curves(self, key: Array, x: ArrayLike, num_draws: int = 100) -> Float[Array, "draw point"]:
        """Draws of the whole curve at the rows of ``x``, without the noise."""
        rows, count = self._rows(x), as_count("num_draws", num_draws, 1)
        require_memory(8 * len(rows) * (4 * len(rows) + 2 * count), "The curves", "Ask for fewer points.")
        center, matrix = _curve(self, rows, self._learned is None)
        dof: Any = np.inf
        if self._learned is not None:
            explored = self._explore()
            matrix, dof = self._curve_scales(explored, rows, center, True), explored.dof
        return center + draw_curves(variates.as_key(key), matrix, dof, count)

    def __repr__(self) -> str:
        if not isinstance(self.log_evidence, np.floating):
            return f"gp.Fit(rows={np.shape(self._x)[-2:-1]})"
        names = ["noise_variance", *["jitter"] * bool(self.jitter), *["intercept"] * self._has_intercept]
        rows = [(name, getattr(self, name)) for name in (*names, "log_evidence", "converged")]
        return f"{self.kernel!r}\n{format_table(['gp.Fit', ''], rows)}"


def _spans(count: int) -> list[slice]:
    return [slice(start, start + _POINTS) for start in range(0, max(count, 1), _POINTS)]


@jax.jit(static_argnums=2)
def _curve(fit: Fit, rows: Array, pairs: bool) -> tuple[Array, Array]:
    """The mean, and the sd or for all ``pairs`` the covariance, if the hyperparameters were known."""
    mean, variance = curve_given(fit.kernel, fit._solved, fit._x, rows, pairs)
    return mean, variance if pairs else safe_sqrt(variance)


@entry_point
def fit(
    x: ArrayLike,
    y: ArrayLike,
    kernel: Kernel | None = None,
    *,
    noise_variance: ArrayLike | None = None,
    intercept: bool = True,
    tune: str | Sequence[str] = (),
    num_starts: int = 5,
    optimizer: Any = None,
    dtype: Any = None,
) -> Fit:
    """Fit y = intercept + f(x) + noise, with f ~ GP(0, kernel). What is not given is set to maximise the evidence.

    Args:
        x: Inputs, (N,) or (N, D), with up to 10,000 rows.
        y: Targets, (N,).
        kernel: From ``jb.gp``. By default ``rbf()``.
        noise_variance: In y's units squared. 0 interpolates.
        intercept: Whether to add an intercept, which has a flat prior and is integrated out.
        tune: Names of given parameters to optimise too, such as ``"period"``. The first start is at their values.
        num_starts: The starts span the length scales, from the range of the data down to their spacing.
        optimizer: Any optax optimiser. By default L-BFGS.
        dtype: ``np.float32`` to compute in single precision.

    >>> fit = jb.gp.fit([0.0], [1.0], jb.gp.rbf(1.0, 1.0), noise_variance=0.25, intercept=False)
    >>> fit.predict([0.0])
    point  mean      std  latent_std
    0       0.8  0.67082     0.44721
    """
    rows, targets, intercept = as_inputs(x), as_float("y", y), bool(intercept)
    kernel = rbf() if kernel is None else kernel
    noise = None if noise_variance is None else as_float("noise_variance", noise_variance)
    names = (tune,) if isinstance(tune, str) else tuple(tune)
    _check(rows, targets, kernel, noise, names)
    kernel = for_inputs(kernel, rows.shape[1])
    slots, optimizer = free_slots(kernel, noise, names), as_optimizer(optimizer) or LBFGS
    count = as_count("num_starts", num_starts, 1)
    if slots and len(targets) < 2 + intercept:
        raise DataError(f"{len(targets)} row(s) cannot tell the hyperparameters. Give more rows, or give those.")
    kernel = _learn_parts(jax.tree.map(lambda leaf: as_float("kernel", leaf), kernel), rows)
    if slots:
        arrays = kernel, noise, rows, targets
        arrays = without_derivative(arrays, _NO_DERIVATIVE) if tracing() else jax.device_get(arrays)
        from_start = functools.partial(search, count, arrays, slots, intercept, optimizer)
        found = search_from(from_start, range(count), parallel=True)
        heights = array_module().nan_to_num(found.log_evidence, nan=-np.inf, neginf=-np.inf)
        best = jax.tree.map(lambda leaf: leaf[heights.argmax()], found)
    else:
        best = Found(kernel, noise, None, np.True_, np.False_)
    solved, jitter, residuals = _finish(best.kernel, best.noise_variance, rows, targets, intercept)
    result = Fit(
        best.kernel,
        best.noise_variance,
        solved.intercept,
        solved.log_evidence,
        best.converged & ~best.noiseless,
        ~best.noiseless,
        jitter,
        heights if slots else solved.log_evidence[None],
        rows if tracing() else rows.copy(),
        solved,
        fingerprint(targets, array_module().ones_like(targets)),
        intercept,
        tuple(dict.fromkeys(name for _, name in slots)),
        labels_of(x),
        Learned(targets.copy(), slots) if slots else None,
    )
    if not tracing():
        _report(result, np.asarray(residuals))
    return result


def _check(x: Array, y: Array, kernel: Any, noise: Any, tune: tuple[str, ...]) -> None:
    if not isinstance(kernel, Kernel):
        raise DataError(f"kernel must come from jb.gp, such as jb.gp.rbf(), not {kernel!r:.60}.")
    if y.shape != x.shape[:1] or not x.size:
        raise DataError(f"y has shape {y.shape} and x {x.shape}. x needs a row for each y, and y must be flat.")
    if len(y) > _MOST_ROWS:
        raise DataError(f"An exact GP takes {_MOST_ROWS:,} rows, not {len(y):,}. Use jb.regression.fit with a basis.")
    require_memory(6 * y.dtype.itemsize * len(y) ** 2, "The covariance and its derivatives", "Use fewer rows.")
    require_finite("y", y)
    if noise is not None:
        if noise.ndim:
            raise DataError(f"noise_variance must be one number, not an array of shape {noise.shape}.")
        require("noise_variance", noise, (noise >= 0) & (noise < np.inf), "it must be finite and not negative.")
    known = {"noise_variance", *(name for part in parts(kernel) for name in part.parameters)}
    for name in (name for name in tune if name not in known):
        raise DataError(f"tune names {name!r}, which is no hyperparameter here. {suggest(str(name), sorted(known))}")


@jax.jit
def _learn_parts(kernel: Kernel, x: Array) -> Kernel:
    return map_parts(lambda part: part.learn(part.select(x)), kernel)


@functools.partial(jax.jit, static_argnums=4)
def _finish(kernel: Kernel, noise: Array, x: Array, y: Array, intercept: bool) -> tuple[Any, Array, Array]:
    """The solution with the least jitter that it needs, that jitter, and the residuals."""
    matrix, eye = covariance_of(kernel, x, noise), jnp.eye(len(y), dtype=y.dtype)
    fixed = lax.stop_gradient(matrix)
    least = 8 * jnp.finfo(y.dtype).eps * len(y) ** 0.5 * jnp.diagonal(fixed).max()

    def fails(jitter: Array) -> Array:
        """A pivot that is mere rounding is as bad as a negative one."""
        pivots = Dense.of(fixed + jitter * eye, symmetrize=False).pivots
        return ~(pivots.min() > 4 * least) & (jitter < 1e6 * least)

    jitter = lax.cond(
        noise > 64 * least * len(y) ** 0.5,
        lambda: jnp.zeros_like(least),
        lambda: lax.while_loop(fails, lambda jitter: jnp.maximum(10 * jitter, 10 * least), jnp.zeros_like(least)),
    )
    solved = solve(matrix + jitter * eye, y, intercept)
    return solved, jitter, noise * Dense(solved.factor).unwhiten(solved.white)


def _report(fit: Fit, residuals: np.ndarray) -> None:
    if not np.isfinite(fit.log_evidence):
        raise DataError("The covariance is zero or too extreme to factorise. Check the kernel, and rescale x and y.")
    if not fit.noise_identified:
        warn("The noise is not identified: the curve fits y exactly. Give noise_variance.", FitWarning)
    elif not fit.converged:
        warn("The optimiser did not converge. Use the default one, or give some hyperparameters.", ConvergenceWarning)
    elif fit.jitter:
        warn(
            f"The covariance is singular to rounding, so a jitter of {fit.jitter:.3g} was added to noise_variance. The "
            "evidence depends on it. Give a larger noise_variance.",
            FitWarning,
        )
    else:
        warn_if_correlated(residuals[:CHECKED_ROWS], float(fit.noise_variance))
