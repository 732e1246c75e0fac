"""From the predictions of many fits to bias², variance and noise, with their Monte Carlo errors."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np

from jbayes._core.records import format_cell, format_table, record, static
from jbayes._linalg.rows import safe_sqrt

if TYPE_CHECKING:
    from jaxtyping import Array, Bool, Float


@record
class Decomposition:
    """What both decompositions hold. The leading axis runs over the settings, if there are any.

    The parts of ``error``, the expected squared error of a prediction, are averages over the test points. Each has a
    Monte Carlo standard error, named with ``_se``. ``mean`` and ``std`` describe the predictions at each test point.
    """

    error: Float[Array, "*setting"]
    error_se: Float[Array, "*setting"]
    variance: Float[Array, "*setting"]
    variance_se: Float[Array, "*setting"]
    mean: Float[Array, "*setting point"]
    std: Float[Array, "*setting point"]
    settings: Any
    labels: tuple[str, ...] | None = static()
    num_draws: int = static()
    vectorized: bool = static()

    _parts: ClassVar[tuple[str, ...]]
    _note: ClassVar[str]

    def __repr__(self) -> str:
        labels = self.labels or ([""] if self.settings is None else self.settings)
        if not isinstance(self.error, np.ndarray | np.floating) or np.size(self.error) != len(labels):
            return f"{type(self).__name__}(shape={np.shape(self.error)})"
        pairs = (np.column_stack([getattr(self, name), getattr(self, f"{name}_se")]) for name in self._parts)
        columns = [[f"{value:.4g} ± {se:.2g}" for value, se in pair] for pair in pairs]
        header = "" if self.labels is None and self.settings is None else "setting"
        table = format_table([header, *self._parts], zip(map(format_cell, labels), *columns, strict=True))
        return f"{table}\n\n{self._note.format(self.num_draws)}"


@record
class BiasVariance(Decomposition):
    """``bias_squared + variance + noise = error``. Each is unbiased, so a bias² near 0 can come out negative."""

    bias_squared: Float[Array, "*setting"]
    bias_squared_se: Float[Array, "*setting"]
    noise: Float[Array, "*setting"]
    noise_se: Float[Array, "*setting"]

    _parts = ("bias_squared", "variance", "noise", "error")
    _note = "From {:,} simulated data sets, ± one Monte Carlo error. bias_squared is unbiased, so it can be negative."


@record
class BootstrapBiasVariance(Decomposition):
    """``bias_squared_plus_noise + variance = error``. Without the true function, the first cannot be split."""

    bias_squared_plus_noise: Float[Array, "*setting"]
    bias_squared_plus_noise_se: Float[Array, "*setting"]

    _parts = ("bias_squared_plus_noise", "variance", "error")
    _note = (
        "From {:,} resamples, ± one Monte Carlo error, which leaves out the luck of this data set.\n"
        "Bias and noise cannot be told apart on real data, because the true function is unknown."
    )


class _Estimate(NamedTuple):
    """An average over the test points, and how much it drops when each data set is left out."""

    value: Float[Array, ""]
    influence: Float[Array, " draw"]

    @property
    def se(self) -> Array:
        """The jackknife's √((S - 1)/S Σₛ influenceₛ²)."""
        return safe_sqrt((1 - 1 / len(self.influence)) * jnp.sum(self.influence**2))


def _center(values: Float[Array, "draw point"], used: Bool[Array, "draw point"]) -> tuple[Array, Array]:
    """The mean at each point over the draws that are used, and their deviations from it."""
    mean = jnp.where(used, values, 0).sum(0) / used.sum(0)
    return mean, jnp.where(used, values - mean, 0)


def _variance(values: Float[Array, "draw point"], used: Bool[Array, "draw point"]) -> _Estimate:
    """s² = Σₛ cₛ²/(n - 1), from the n deviations c at a point."""
    n, (_, deviations) = used.sum(0).astype(values.dtype), _center(values, used)
    mean_square, excess = _center(deviations**2, used)
    return _Estimate(jnp.mean(mean_square * n / (n - 1)), jnp.mean(excess * n / (n - 1) / (n - 2), axis=1))


def _squared_mean(values: Float[Array, "draw point"], used: Bool[Array, "draw point"]) -> _Estimate:
    """mean² - s²/n. The square of a sample mean is too large by that mean's variance."""
    n, (mean, deviations) = used.sum(0).astype(values.dtype), _center(values, used)
    _, pull = _center(deviations * (mean - deviations / (n - 2)), used)
    value = mean**2 - jnp.sum(deviations**2, axis=0) / n / (n - 1)
    return _Estimate(jnp.mean(value), jnp.mean(2 * pull / (n - 1), axis=1))


def _fields(predictions: Array, used: Array, **parts: _Estimate) -> dict[str, Array]:
    parts["variance"] = _variance(predictions, used)
    parts["error"] = _Estimate(*(sum(terms[1:], terms[0]) for terms in zip(*parts.values(), strict=True)))
    mean, deviations = _center(predictions, used)
    fields = {"mean": mean, "std": safe_sqrt(jnp.sum(deviations**2, axis=0) / (used.sum(0) - 1))}
    for name, part in parts.items():
        fields |= {name: part.value, f"{name}_se": part.se}
    return fields


def against_truth(
    predictions: Float[Array, "draw point"], truth: Array | None, noise: Array | None, observed: Array | None
) -> dict[str, Array]:
    """The fields of one setting. Fresh observations at the test points stand in for a truth or noise not given."""
    used = jnp.ones(predictions.shape, bool)
    bias = _squared_mean(predictions - (observed if truth is None else truth), used)  # type: ignore[operator]
    if noise is None:
        spread = _variance(observed, used)  # type: ignore[arg-type]
    else:
        spread = _Estimate(jnp.mean(noise**2), jnp.zeros_like(bias.influence))
    return _fields(predictions, used, bias_squared=bias, noise=spread)


def against_data(predictions: Float[Array, "draw point"], y: Array, used: Array | None) -> dict[str, Array]:
    """The fields of one setting, from the predictions that are ``used``: those whose fit did not see the point."""
    used = jnp.ones(predictions.shape, bool) if used is None else used
    return _fields(predictions, used, bias_squared_plus_noise=_squared_mean(predictions - y, used))
