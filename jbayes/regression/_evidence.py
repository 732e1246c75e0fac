"""The evidence of a regression, and the search for its maximum.

The posterior mean depends on α and β only through the ratio t = β/α. Given t, the best β has a closed form, and a given
α or β fixes the other. So every case is a search over log t alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jbayes._backend import computed_once
from jbayes._core.special import LOG_2PI
from jbayes._linalg.ridge import Terms, terms_by_spectrum
from jbayes._solve.newton import find_mode
from jbayes._solve.optimize import minimize
from jbayes.regression._spectrum import Design, Response

if TYPE_CHECKING:
    from jaxtyping import Array

# A peak is at least about a unit of log t wide, and the scan spans a few dozen.
_GRID_POINTS = 40
_MAX_STEPS = 10_000


def spectral_terms(design: Design, response: Response, ratio: Array) -> Terms:
    """The terms of the evidence, at one ratio or at each of a vector of them."""
    return terms_by_spectrum(design.eigenvalues, response.projection, response.residual, ratio)


def effective_parameters(design: Design, ratio: Array) -> Array:
    """γ = Σ tλ/(1 + tλ)."""
    gain = ratio[..., None] * design.eigenvalues
    return jnp.sum(gain / (1 + gain), axis=-1)


def log_evidence(design: Design, terms: Terms, beta: Array) -> Array:
    """log N(y | 0, (I + tΦΦᵀ)/β). Integrating out a flat intercept takes one observation and a factor 1/√N."""
    value = design.dof * (jnp.log(beta) - LOG_2PI) - terms.log_det - beta * terms.misfit
    return (value - design.intercept * jnp.log(design.weight)) / 2


def noise_precision(design: Design, terms: Terms, ratio: Array, alpha: Array | None, beta: Array | None) -> Array:
    """The β that goes with a ratio: the given one, αt if α is given, or else the best one."""
    if beta is not None:
        return beta
    return design.dof / jnp.where(terms.misfit == 0, 1, terms.misfit) if alpha is None else alpha * ratio


def profile(
    design: Design, response: Response, terms: Callable[[Array], Terms], alpha: Any, beta: Any
) -> Callable[[Array], Array]:
    """The log evidence as a function of log t, up to a constant.

    It is -(N log misfit + log det)/2 at the best β, and (N log β - β misfit - log det)/2 at any other. Here y is in
    units of its own size, since the derivatives hold powers of the misfit, which would overflow.
    """
    unit = lax.stop_gradient(jnp.where(response.total > 0, response.total / design.weight, 1))

    def function(log_ratio: Array) -> Array:
        ratio = jnp.exp(log_ratio)
        log_det, misfit = terms(ratio)
        if beta is not None:
            return -(beta * misfit + log_det) / 2
        if alpha is not None:
            return (design.dof * (log_ratio + jnp.log(alpha * unit)) - alpha * ratio * misfit - log_det) / 2
        return -(design.dof * jnp.log(jnp.where(misfit == 0, 1, misfit * (1 / unit))) + log_det) / 2

    return function


def eigenvalue_range(design: Design) -> tuple[Array, Array]:
    """The logs of the smallest and largest eigenvalue that are not 0; both 0 if there is none."""
    largest = jnp.max(design.eigenvalues, initial=0)
    largest = jnp.where(largest > 0, largest, 1)
    smallest = jnp.min(jnp.where(design.eigenvalues > 0, design.eigenvalues, largest), initial=jnp.inf)
    return jnp.log(jnp.minimum(smallest, largest)), jnp.log(largest)


def squared_norm(design: Design, response: Response) -> Array:
    """‖w‖² for the least-squares weights, which bounds that of every posterior mean."""
    seen = design.eigenvalues > 0
    return jnp.sum(jnp.where(seen, response.projection**2 / jnp.where(seen, design.eigenvalues, 1), 0))


class Optimum(NamedTuple):
    """Where the evidence is highest.

    ``log_ratio`` is -∞ if that is at α = ∞. If it is at β = ∞, ``noiseless`` is set and ``log_ratio`` is so large that
    the posterior has reached its limit; ``unbounded`` says that the evidence has no finite limit there.
    """

    log_ratio: Array
    converged: Array
    noiseless: Array
    unbounded: Array


def maximize(design: Design, response: Response, alpha: Array | None, beta: Array | None, optimizer: Any) -> Optimum:
    """Scan log t for the highest peak, refine it, and compare it with the two ends."""
    if alpha is not None and beta is not None:
        return Optimum(jnp.log(beta) - jnp.log(alpha), jnp.bool(True), jnp.bool(False), jnp.bool(False))
    function = profile(design, response, lambda ratio: spectral_terms(design, response, ratio), alpha, beta)
    eps = jnp.finfo(response.residual.dtype).eps
    low, high = bounds(design, response, alpha)
    far = jnp.maximum(high + 5, -0.75 * jnp.log(eps) - eigenvalue_range(design)[0])
    exact = (response.residual == 0) & (beta is None)

    spacing = (high - low) / (_GRID_POINTS - 1)
    grid = low + spacing * jnp.arange(_GRID_POINTS, dtype=low.dtype)
    values = computed_once(function, jnp.concatenate([jnp.array([-jnp.inf]), grid, far[None]]))
    bottom = values[0] if alpha is None else -jnp.inf
    top = jnp.where(exact, values[-1], -jnp.inf)
    position, height = _highest_peak(values[1:-1])
    start = low + spacing * position
    if alpha is None:
        # Above the grid γ is the rank, and the peak there, if any, has a closed form.
        noise = (design.dof - design.rank) / response.residual if beta is None else beta
        guess = jnp.log(noise * squared_norm(design, response) / design.rank)
        beyond = jnp.where((guess > high - 2 * spacing) & (guess < jnp.inf), function(guess), -jnp.inf)
        start, height = jnp.where(beyond > height, guess, start), jnp.fmax(height, beyond)
    found = height > -jnp.inf
    peak, converged = _nearest_peak(function, start, found, design.dof, optimizer)
    best = jnp.where(found, function(peak), -jnp.inf)

    slack = 64 * eps * (jnp.abs(values[1]) + design.dof)
    unbounded = exact & ((design.rank < design.dof * (1 - 8 * eps)) | (response.total == 0))
    noiseless = unbounded | (exact & (top >= jnp.maximum(best, bottom) - slack))
    empty = (alpha is None) & ~noiseless & (bottom >= best - slack) & (converged | ~found)
    log_ratio = jnp.where(noiseless, far, jnp.where(empty, -jnp.inf, peak))
    return Optimum(log_ratio, empty | (found & converged & ~noiseless), noiseless, unbounded)


def bounds(design: Design, response: Response, alpha: Array | None) -> tuple[Array, Array]:
    """The range of log t to scan.

    Below it the weights are under a millionth of their least-squares size, and above it they are not shrunk. Where α is
    free it depends on the design alone, so problems that share a design share most of the scan. Where α is given it is
    widened to hold β = (N - γ)/‖y - Φm‖² for every posterior mean m.
    """
    smallest, largest = eigenvalue_range(design)
    low, high = -largest - 14, 7 - smallest
    if alpha is None:
        return low, high
    total = jnp.where(response.total > 0, response.total, 1)
    least, most = (
        jnp.log(design.dof / rss) - jnp.log(alpha)
        for rss in (total, jnp.where(response.residual > 0, response.residual, total))
    )
    return jnp.minimum(low, least - 6), jnp.maximum(high, most + 6)


def _highest_peak(values: Array) -> tuple[Array, Array]:
    """The fractional index of the highest inner peak, by a parabola through each, and its height, or -∞ for none.

    XLA may compute a value twice and round it differently. So a peak on a flat stretch may have no curvature, and no
    height need equal the maximum.
    """
    left, middle, right, limits = values[:-2], values[1:-1], values[2:], jnp.finfo(values.dtype)
    is_peak = (middle > left) & (middle >= right)
    shift = jnp.clip((right - left) / (2 * jnp.maximum(2 * middle - left - right, limits.tiny)), -0.5, 0.5)
    height = jnp.where(is_peak, middle + shift * (right - left) / 4, -jnp.inf)
    highest = is_peak & (height + 64 * limits.eps * (1 + jnp.abs(middle) + jnp.abs(height)) >= height.max())
    index = jnp.arange(1, len(values) - 1, dtype=values.dtype)
    return jnp.max(jnp.where(highest, index + shift, 0)), height.max()


def _nearest_peak(
    function: Callable[[Array], Array], start: Array, active: Array, dof: Array, optimizer: Any
) -> tuple[Array, Array]:
    """The peak, and whether it was reached. A problem that is not ``active`` holds up no other.

    An optax optimiser sees log t scaled so that the curvature is at most 1, so one learning rate suits any data.
    """
    eps = jnp.finfo(start.dtype).eps
    if optimizer is None:
        first, rounding = jnp.where(active, start, jnp.nan)[None], 16 * eps * dof
        mode = find_mode(lambda point: function(point[0]), first, tolerance=eps**0.75 + rounding, longest_step=1.0)
        peak = mode.position[0] + jnp.where(mode.found, mode.step[0], 0)
        return jnp.where(active, peak, start), mode.found | (mode.decrement < eps**0.5 + rounding)
    unit = lax.rsqrt(jnp.maximum(jnp.abs(jax.grad(jax.grad(function))(start)), 1))
    rounding = 8 * eps * dof * unit
    tolerance = jnp.where(active, eps**0.6 + rounding, jnp.inf)
    point, slope, _ = minimize(lambda u: -function(start + unit * u), 0 * start, optimizer, tolerance, _MAX_STEPS)
    return start + unit * point, slope <= eps ** (1 / 3) + rounding
