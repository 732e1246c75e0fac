"""The error of any fitting function, split into bias², variance and noise."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._backend import map_problems, map_slices, shard_size
from jbayes._core import variates
from jbayes._core.inputs import as_count, as_float, describe_indices, require, require_finite, warn
from jbayes._core.memory import require_memory
from jbayes._core.precision import entry_point, float_dtype, tracing
from jbayes.errors import DataError, FitWarning, ModelError
from jbayes.regression._insight._decomposition import BiasVariance, BootstrapBiasVariance, against_data, against_truth
from jbayes.regression._insight._user_functions import Axes, Estimator, one_per_row, require_function, simulate_each

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

# The jackknife of a variance needs this many values.
_FEWEST_DRAWS = 3


class _DataSets(NamedTuple):
    """Some data sets, and what else each contributes at the test points."""

    x: Any
    y: Float[Array, "draw n"]
    extra: Any


@entry_point
def bias_variance(
    key: Array,
    estimator: Callable[..., Any],
    x: ArrayLike | Callable[[Array], ArrayLike],
    *,
    truth: Callable[[Any], ArrayLike] | None = None,
    noise_std: ArrayLike | Callable[[Any], ArrayLike] | None = None,
    simulate: Callable[[Array, Any], ArrayLike] | None = None,
    x_test: ArrayLike | None = None,
    settings: Sequence[Any] | ArrayLike | None = None,
    num_draws: int = 500,
    vectorize: bool | None = None,
) -> BiasVariance:
    """Fit many simulated data sets, and split the expected squared error: E(f - y)² = (Ef - h)² + Var f + Var y.

    The Monte Carlo errors come from the jackknife over data sets. Where the bias is too small to detect, that of bias²
    is too large by up to √2. A setting whose predictions are not all finite gets NaN and a warning; with no settings
    that is an error. All predictions are kept, at 8 bytes for each setting, data set and test point.

    An estimator also runs in a loop if its settings change shapes or are not numbers, and so does a simulator that
    never uses its key.

    Args:
        key: A JAX random key.
        estimator: ``estimator(x, y, x_test)``, with a fourth argument if there are settings. It fits (x, y) and returns
            one number for each row of ``x_test``, or a ``Prediction``.
        x: The inputs of every data set, (N,) or (N, D), or a function that draws them from a key.
        truth: The true function h(x). With ``simulate`` it is optional, and sharpens the bias.
        noise_std: The sd of Gaussian noise about ``truth``: a number, or a function of x.
        simulate: ``simulate(key, x)``, which draws y, in place of ``noise_std``.
        x_test: Where the error is measured. By default, at a fixed ``x``.
        settings: Values of a complexity setting. Each sees the same data sets.
        num_draws: The number of data sets.
        vectorize: Whether to ``vmap`` the estimator, or call it in a plain loop. By default, ``vmap`` if it traces.

    >>> def shrunk_mean(x, y, x_test, factor):
    ...     return jnp.full(len(x_test), factor * y.mean())
    >>> parts = jb.regression.bias_variance(
    ...     jax.random.key(0), shrunk_mean, np.zeros(4), truth=lambda x: x + 2, noise_std=1.0, settings=[0.0, 0.5]
    ... )
    >>> parts.bias_squared.round(), parts.variance.round(1), parts.noise
    (array([4., 1.]), array([0. , 0.1]), array([1., 1.]))
    """
    key, fits = variates.as_key(key), Estimator(estimator, settings, vectorize)
    if (simulate is None) == (noise_std is None) or (simulate is None and truth is None):
        raise DataError("Say how y arises: give truth and noise_std, or give simulate (with truth if it is known).")
    for name, function, call in (("truth", truth, "truth(x)"), ("simulate", simulate, "simulate(key, x)")):
        if function is not None:
            require_function(name, function, call)
    if callable(x) and x_test is None:
        raise DataError("x is drawn anew for each data set, so give x_test: the points at which to measure the error.")
    fixed = None if callable(x) else _as_inputs("x", x)
    points = fixed if x_test is None else _as_inputs("x_test", x_test)
    if fixed is not None:
        _require_like(points, fixed.shape)

    def gaussian(inputs: Any, each: bool) -> tuple[Any, Any]:
        return _evaluate("truth", truth, inputs, each), _noise_at(noise_std, inputs, each)

    test_truth, test_noise = gaussian(points, False)
    at_fixed = None if fixed is None or simulate else gaussian(fixed, False)

    def draw(index: np.ndarray) -> _DataSets:
        x_keys, y_keys, test_keys = _keys(key, index)
        inputs: Any = simulate_each("x(key)", x, (0,), x_keys) if callable(x) else fixed
        require_finite("x(key)", inputs)
        _require_like(points, inputs.shape[callable(x) :])
        if simulate is None:
            return _DataSets(inputs, _add_noise(y_keys, *(at_fixed or gaussian(inputs, True))), None)
        y = _simulate(simulate, y_keys, inputs, callable(x))
        return _DataSets(inputs, y, _simulate(simulate, test_keys, points, False))

    predictions, observed = _predict_all(fits, draw, (0 if callable(x) else None, 0, None), points, num_draws)
    return BiasVariance(**_summarize(against_truth, fits, predictions, test_truth, test_noise, observed))


@entry_point
def bootstrap_bias_variance(
    key: Array,
    estimator: Callable[..., Any],
    x: ArrayLike,
    y: ArrayLike,
    *,
    x_test: ArrayLike | None = None,
    y_test: ArrayLike | None = None,
    settings: Sequence[Any] | ArrayLike | None = None,
    num_draws: int = 500,
    vectorize: bool | None = None,
) -> BootstrapBiasVariance:
    """Fit resamples of real rows, and split the squared error into variance and the rest, which is bias² plus noise.

    Bias and noise cannot be told apart without the true function. Each row is scored by the resamples that left it
    out, unless ``x_test`` and ``y_test`` give held-out rows. The other arguments are those of :func:`bias_variance`.

    The rows are taken to be independent, and the Monte Carlo errors cover the resampling only.

    >>> def line(x, y, x_test):
    ...     return np.polyval(np.polyfit(x, y, 1), x_test)
    >>> x = np.linspace(-1, 1, 30)
    >>> jb.regression.bootstrap_bias_variance(jax.random.key(0), line, x, x**2, num_draws=100)
      bias_squared_plus_noise   variance   error
      0.1... ± ...   0.01... ± ...   0.1... ± ...
    <BLANKLINE>
    From 100 resamples, ± one Monte Carlo error, which leaves out the luck of this data set.
    Bias and noise cannot be told apart on real data, because the true function is unknown.
    """
    key, fits = variates.as_key(key), Estimator(estimator, settings, vectorize)
    inputs = _as_inputs("x", x)
    targets = _as_targets("y", y, len(inputs))
    if len(inputs) < 2:
        raise DataError("x has one row, so every resample is the same. Give at least two.")
    if (x_test is None) != (y_test is None):
        raise DataError("x_test and y_test go together. Give both, or neither to score each row out of bag.")
    points = inputs if x_test is None else _as_inputs("x_test", x_test)
    observed = targets if y_test is None else _as_targets("y_test", y_test, len(points))
    _require_like(points, inputs.shape)

    def draw(index: np.ndarray) -> _DataSets:
        sets = _resample(key, index, inputs, targets)
        return sets if x_test is None else sets._replace(extra=None)

    predictions, unseen = _predict_all(fits, draw, (0, 0, None), points, num_draws)
    if unseen is not None and not tracing() and np.any(rare := unseen.sum(0) < _FEWEST_DRAWS):
        raise DataError(
            f"Rows {describe_indices(rare)} were left out of fewer than {_FEWEST_DRAWS} of the {num_draws} resamples, "
            "too few for a variance. Raise num_draws to 100 or more."
        )
    return BootstrapBiasVariance(**_summarize(against_data, fits, predictions, observed, unseen))


def _as_inputs(name: str, value: Any) -> Any:
    array = as_float(name, value)
    if array.ndim not in (1, 2) or len(array) == 0:
        raise DataError(f"{name} must be shaped (N,) or (N, D), with at least one row, not {array.shape}.")
    require_finite(name, array)
    return array


def _as_targets(name: str, value: Any, count: int) -> Any:
    array = as_float(name, value)
    if array.shape != (count,):
        raise DataError(f"{name} has shape {array.shape}, but must hold one number per row, shaped ({count},).")
    require_finite(name, array)
    return array


def _require_like(points: Any, shape: tuple[int, ...]) -> None:
    if not shape or points.shape[1:] != shape[1:]:
        raise DataError(f"x_test has shape {points.shape}, but x has shape {shape}. Give them the same columns.")


def _evaluate(name: str, function: Any, inputs: Any, each: bool) -> Any:
    """A function of x at one set of inputs, or at those of ``each`` data set."""
    if function is None:
        return None
    values = simulate_each(name, function, (0,), inputs) if each else function(inputs.copy())
    values = one_per_row(name, values, inputs.shape[: 1 + each])
    require_finite(f"{name}(x)", values)
    return values


def _noise_at(noise_std: Any, inputs: Any, each: bool) -> Any:
    if noise_std is None:
        return None
    sd = _evaluate("noise_std", noise_std, inputs, each) if callable(noise_std) else as_float("noise_std", noise_std)
    if sd.ndim and not callable(noise_std):
        raise DataError(f"noise_std must be one number or a function of x, not an array of shape {sd.shape}.")
    require("noise_std", sd, (sd >= 0) & (sd < np.inf), "it must be finite and not negative.")
    return sd


def _simulate(simulate: Callable[..., Any], keys: Array, inputs: Any, each: bool) -> Any:
    y = simulate_each("simulate", simulate, (0, 0 if each else None), keys, inputs)
    y = one_per_row("simulate", y, (len(keys), inputs.shape[int(each)]))
    require_finite("simulate(key, x)", y)
    return y


@jax.jit
def _keys(key: Array, index: Array) -> tuple[Array, ...]:
    """Three keys for each data set. They depend on its index alone, so the size of a shard changes nothing."""
    return tuple(variates.fold_in(variates.fold_in(key, purpose), index) for purpose in range(3))


@jax.jit
def _add_noise(keys: Array, mean: Float[Array, "*#draw n"], sd: Array) -> Float[Array, "draw n"]:
    return mean + sd * jax.vmap(functools.partial(variates.normal, shape=mean.shape[-1:]))(keys)


@jax.jit
def _resample(key: Array, index: Array, x: Array, y: Array) -> _DataSets:
    def one(key: Array) -> _DataSets:
        rows = jax.random.randint(key, y.shape, 0, len(y), jnp.int32)
        return _DataSets(x[rows], y[rows], jnp.ones(len(y), bool).at[rows].set(False))

    return jax.vmap(one)(variates.fold_in(key, index))


def _predict_all(
    fits: Estimator, draw: Callable[[np.ndarray], _DataSets], axes: Axes, points: Any, num_draws: int
) -> tuple[Float[Array, "setting draw point"], Any]:
    """The predictions from every data set, and the data sets' extras.

    Shards run one after another: the user's function may call batched LAPACK routines, which deadlock side by side.
    """
    count = as_count("num_draws", num_draws, _FEWEST_DRAWS)
    remedy = "Use fewer test points, settings or draws."
    require_memory(8 * (fits.count + 4) * count * len(points), f"The predictions from {count:,} data sets", remedy)
    index = np.arange(count, dtype=np.uint32)
    sets = draw(index if tracing() else index[:1])
    size = shard_size(count, fits.working_bytes(axes, sets.x, sets.y, points), least=count)
    if tracing():
        return fits.predict(axes, sets.x, sets.y, points), sets.extra

    def predict(rows: slice) -> tuple[Any, Any]:
        sets = draw(index[rows])
        return np.asarray(fits.predict(axes, sets.x, sets.y, points), float_dtype()).swapaxes(0, 1), sets.extra

    predictions, extras = map_slices(predict, count, size, equal=True, alone=True)
    return predictions.swapaxes(0, 1), extras


def _summarize(split: Callable[..., Any], fits: Estimator, predictions: Any, *shared: Any) -> dict[str, Any]:
    """The fields of the result, with a report on the settings that have none."""
    own = (predictions[0], ()) if fits.settings is None else (predictions, (fits.count,))
    others = {f"shared{i}": (value, ()) for i, value in enumerate(shared)}
    fields = map_problems(split, item_bytes=32 * predictions[0].size, predictions=own, **others)
    if not tracing() and np.any(failed := ~np.isfinite(fields["error"])):
        draws = describe_indices(~np.isfinite(predictions).all((0, 2))) or "that overflow when squared"
        fault = f"The estimator gave NaN or infinite predictions, on data sets {draws}"
        if fits.settings is None:
            raise ModelError(f"{fault}. Make it cope with every data set, for example by regularising it.")
        warn(f"{fault}. The results are NaN for settings {describe_indices(failed)}, counted from 0.", FitWarning)
    labels = None if fits.settings is None or fits.values is not None else tuple(f"{s!r:.40}" for s in fits.settings)
    about = {"labels": labels, "num_draws": predictions.shape[1], "vectorized": bool(fits.vectorize)}
    return {**fields, "settings": fits.values, **about}
