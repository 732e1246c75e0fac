"""The search for the hyperparameters that maximise the evidence, from several starts."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from jbayes._solve.optimize import minimize
from jbayes.gp._algebra import covariance_of, log_evidence
from jbayes.gp._kernels import Kernel, map_parts, parts

if TYPE_CHECKING:
    from jaxtyping import Array

# L-BFGS needs dozens of steps, and a first-order optimiser hundreds.
_MAX_STEPS = 3000
# A parameter's number in its kernel, and its name. The noise has no kernel.
Slot = tuple[int, str]
NOISE: Slot = (-1, "noise_variance")


class Found(NamedTuple):
    """``noiseless`` says that the noise has reached the floor that keeps the covariance positive definite."""

    kernel: Kernel
    noise_variance: Any
    log_evidence: Any
    converged: Any
    noiseless: Any


def free_slots(kernel: Kernel, noise_variance: Any, tune: tuple[str, ...]) -> tuple[Slot, ...]:
    values = {(k, name): getattr(part, name) for k, part in enumerate(parts(kernel)) for name in part.parameters}
    return tuple(slot for slot, value in (values | {NOISE: noise_variance}).items() if value is None or slot[1] in tune)


def with_values(kernel: Kernel, values: dict[Slot, Any]) -> Kernel:
    changes = iter([{name: v for (k, name), v in values.items() if k == index} for index in range(len(parts(kernel)))])
    return map_parts(lambda part: dataclasses.replace(part, **next(changes)), kernel)


def spread_of(y: Array, intercept: bool) -> Array:
    """The variance that is there to be explained, or failing that a positive number in its units."""
    spread = jnp.var(y) if intercept else jnp.mean(y**2)
    return jnp.where(spread > 0, spread, jnp.where(y[0] == 0, 1, y[0] ** 2))


def model_at(values: dict[Slot, Array], kernel: Kernel, noise: Any, x: Array, spread: Array) -> tuple[Kernel, Any, Any]:
    """The kernel and the noise variance at these values, and its floor, which keeps the covariance definite."""
    kernel = with_values(kernel, values)
    floor = jnp.finfo(spread.dtype).eps ** 0.65 * (kernel._between(x, x, False).mean() + spread)
    return kernel, values[NOISE] + floor if NOISE in values else jnp.maximum(noise, floor), floor


def _starts(kernel: Kernel, noise: Any, x: Array, spread: Array, index: Array, count: Array) -> dict[Slot, Array]:
    """Start 0 takes what was given. The starts span the length scales, each part of the kernel in its own order."""
    values, rough = {}, []
    for k, part in enumerate(parts(kernel)):
        rough.append(((index + count // 2) * (-1) ** k + k) % count / jnp.maximum(count - 1, 1) + (count == 1) / 2)
        guesses = part.guesses(part.select(x), rough[-1])
        guesses["variance"] *= spread / len(parts(kernel))
        for name, guess in guesses.items():
            given = getattr(part, name)
            if given is not None and jnp.shape(given) != guess.shape:
                guess = jnp.broadcast_to(guess.mean(), jnp.shape(given))
            values[k, name] = guess if given is None else jnp.where(index == 0, given, guess)
    guess = spread * 0.3 * 3e-4 ** rough[0]
    return values | {NOISE: guess if noise is None else jnp.where((index == 0) & (noise > 0), noise, guess)}


@jax.jit(static_argnums=(2, 3, 4))
def search(count: Array, given: Any, slots: tuple[Slot, ...], intercept: bool, optimizer: Any, index: Array) -> Found:
    """The optimum from one of ``count`` starts, in the logs of the parameters."""
    kernel, noise, x, y = given
    eps, spread = jnp.finfo(y.dtype).eps, spread_of(y, intercept)
    starts = _starts(kernel, noise, x, spread, index, count)
    # A period moves the phase by the number of cycles times its own relative change.
    units = {
        (k, n): 0.1 * starts[k, n] / jnp.ptp(parts(kernel)[k].select(x), 0).max() for k, n in slots if n == "period"
    }
    zeros, unravel = ravel_pytree({slot: jnp.zeros_like(starts[slot]) for slot in slots})

    def model(logs: Array) -> tuple[Kernel, Array, Array]:
        values = {s: starts[s] * jnp.exp(jnp.minimum(units.get(s, 1), 1) * log) for s, log in unravel(logs).items()}
        return model_at(values, kernel, noise, x, spread)

    def loss(logs: Array) -> Array:
        own, noise_variance, _ = model(logs)
        return -log_evidence(covariance_of(own, x, noise_variance), y, intercept)

    logs, slope, value = minimize(loss, zeros, optimizer, eps**0.3 * len(y) ** 0.5, _MAX_STEPS)
    own, noise_variance, floor = model(logs)
    noiseless = (NOISE in slots) & (noise_variance < 2 * floor)
    return Found(own, noise_variance if NOISE in slots else noise, -value, slope < 0.01 * len(y) ** 0.5, noiseless)
