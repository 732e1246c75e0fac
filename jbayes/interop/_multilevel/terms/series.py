"""Latent series in time, written non-centred: a random walk that starts at 0, and a stationary AR(1)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jbayes.errors import DataError, ModelError
from jbayes.interop._multilevel.effects import OFF_GRID, Series, holds_dates, shown_time
from jbayes.interop._multilevel.predictor import Predictor, Restate
from jbayes.interop._multilevel.priors import CORRELATION, half_normal
from jbayes.interop._multilevel.sketch import Flat
from jbayes.interop._multilevel.specification import Call
from jbayes.regression import Marginal

if TYPE_CHECKING:
    from jaxtyping import Float, Int

_LEAST_TIMES = 3
# In days. It allows for a change to summer time.
_SAME_DAY = 0.1
_STATIONARY = Marginal("Uniform", {"low": -1.0, "high": 1.0})


def write_walk(predictor: Predictor, call: Call) -> Restate:
    """x(t + d) ~ N(x(t), d sd²), where d counts in the median gap between times. Months count as equally long."""
    sketch, name = predictor.sketch, call.term.name
    if not predictor.has_level:
        raise ModelError(f"{name} starts at 0, so it needs an intercept for its first level. Leave out the 0 or -1.")
    times, index = _times(predictor, call)
    clock = times if (months := _months(times, call)) is None else months
    steps = (clock - clock[0]) / np.median(np.diff(clock))
    sd, gaps = _sd(predictor, call, times, steps), _padded(predictor, name, np.diff(steps))
    z = sketch.standard(f"z_{name}", (*predictor.outcomes, len(gaps)))
    predictor.terms.append(sketch.add(f"term_{name}", _walk, index, z, sd, sketch.given(f"gaps_{name}", gaps)))

    def restate(draws: Flat) -> Series:
        moves = draws[sd][:, None, None] * np.sqrt(gaps) * predictor.restated(draws[z])
        states = np.pad(moves.cumsum(-1), [(0, 0), (0, 0), (1, 0)])[..., : len(times)]
        return Series(name, call.encoding, times, steps, states, draws[sd], None)

    return restate


def write_autoregression(predictor: Predictor, call: Call) -> Restate:
    """x(t + d) ~ N(ρᵈ x(t), (1 - ρ²ᵈ) sd²), where d is a whole number of steps, and x ~ N(0, sd²) at any one time."""
    sketch, name = predictor.sketch, call.term.name
    times, index = _times(predictor, call)
    steps = _whole_steps(times, call)
    sd, gaps = _sd(predictor, call, times, steps), _padded(predictor, name, np.diff(steps))
    rho = sketch.alike(
        f"rho_{name}", predictor.book.choose(f"rho({name})", _STATIONARY, within=CORRELATION), unitless=True
    )
    z = sketch.standard(f"z_{name}", (*predictor.outcomes, len(gaps) + 1))
    uneven = [sketch.given(f"gaps_{name}", gaps)] if (gaps > 1).any() or sketch.room else []
    predictor.terms.append(sketch.add(f"term_{name}", _autoregression, index, z, sd, rho, *uneven))

    def restate(draws: Flat) -> Series:
        states = draws[sd][:, None, None] * predictor.restated(draws[z])
        for k, gap in enumerate(gaps):
            kept = draws[rho][:, None] ** gap
            states[..., k + 1] = kept * states[..., k] + np.sqrt(1 - kept**2) * states[..., k + 1]
        return Series(name, call.encoding, times, steps.astype(float), states[..., : len(times)], draws[sd], draws[rho])

    return restate


def _times(predictor: Predictor, call: Call) -> tuple[Float[np.ndarray, " time"], str]:
    """The distinct times, and the input that has each row's position among them."""
    name, values = call.term.name, call.values[predictor.index]
    times, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    if counts.max() > 1 and not call.term.options["shared"]:
        time, table = times[np.argmax(counts > 1)], predictor.specification.table
        first, second = (table.where(row) for row in predictor.index[values == time][:2])
        raise DataError(
            f"In {name}, the time {shown_time(time, call.encoding)} is repeated, on {first} and {second}. For separate "
            f"series, give by=. If such rows share one latent value, write {name[:-1]}, shared=True)."
        )
    if len(times) < _LEAST_TIMES:
        raise DataError(f"{name} has {len(times)} distinct time(s), and needs {_LEAST_TIMES}.")
    return times, predictor.sketch.given(f"index_{name}", index, per_row=True)


def _whole_steps(times: np.ndarray, call: Call) -> Int[np.ndarray, " time"]:
    """The step is the mean of the shortest gaps, since months differ in length."""
    gaps = np.diff(times)
    gaps = gaps / gaps[gaps < (1 + OFF_GRID) * gaps.min()].mean()
    if (off := np.abs(gaps - np.round(gaps)) > OFF_GRID).any():
        first, second = (shown_time(time, call.encoding) for time in times[np.argmax(off) :][:2])
        raise DataError(
            f"{call.term.name} needs evenly spaced times, some of which may be absent. From {first} to {second} is "
            f"{gaps[np.argmax(off)]:.3g} times the shortest gap. For uneven times, use rw or s."
        )
    return np.r_[0, np.round(gaps).astype(int).cumsum()]


def _months(times: np.ndarray, call: Call) -> Float[np.ndarray, " time"] | None:
    """The number of each time's month, if they are dates on one day of their months, which may be the last."""
    if holds_dates(call.encoding):
        for shift in (0, 1):
            months = (np.floor(times) + shift).astype("datetime64[D]").astype("datetime64[M]")
            if np.ptp(times + shift - months.astype("datetime64[D]").astype(float)) < _SAME_DAY:
                return months.astype(float)
    return None


def _sd(predictor: Predictor, call: Call, times: np.ndarray, steps: np.ndarray) -> str:
    name, step = call.term.name, (times[-1] - times[0]) / steps[-1]
    if (months := _months(times, call)) is not None:
        count = np.ptp(months) / steps[-1]
        predictor.notes.append(f"One step of {name} is {count:.4g} month{'s' * bool(count != 1)}.")
    elif not np.isclose(step, 1):
        days = " days" * ("dates" in call.encoding.kinds.values())
        predictor.notes.append(f"One step of {name} is {step:.4g}{days}.")
    return predictor.sketch.alike(f"sd_{name}", predictor.book.choose(f"sd({name})", half_normal(predictor.unit), name))


def _padded(predictor: Predictor, name: str, gaps: np.ndarray) -> np.ndarray:
    return np.pad(gaps, (0, predictor.sketch.size(name, len(gaps)) - len(gaps)), constant_values=1)


def _walk(index: Any, z: Any, sd: Any, gaps: Any) -> Any:
    states = jnp.cumsum(sd * jnp.sqrt(gaps) * z, axis=-1)
    return jnp.concatenate([jnp.zeros_like(z[..., :1]), states], axis=-1)[..., index]


def _autoregression(index: Any, z: Any, sd: Any, rho: Any, gaps: Any = None) -> Any:
    def step(state: Any, inputs: Any) -> tuple[Any, Any]:
        kept, innovation = inputs
        state = kept * state + sd * jnp.sqrt(1 - kept**2) * innovation
        return state, state

    first, kept = sd * z[..., 0], jnp.full(z.shape[-1] - 1, rho) if gaps is None else rho**gaps
    later = lax.scan(step, first, (kept, z[..., 1:].T))[1]
    return jnp.concatenate([first[None], later]).T[..., index]
