"""NumPyro's censored distributions: which records are possible, and their log probabilities.

They report their base's support, but a censoring limit is no value of the base. It may lie outside that support, on
its edge, or at infinity.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import log_sigmoid
from jax.scipy.special import gammainc, gammaincc, log_ndtr
from numpyro.distributions import constraints

if TYPE_CHECKING:
    from jaxtyping import Array

CENSORED = (dist.LeftCensoredDistribution, dist.RightCensoredDistribution, dist.IntervalCensoredDistribution)

Tails = tuple["Array", "Array"]


class Limits(constraints.Constraint):
    """The censored records that have some probability, where the uncensored value has the support ``base``.

    A record is one number or, if ``paired``, a lower and an upper limit. ``left`` says that the value lies below the
    record, ``right`` that it lies above, and both that it lies outside the pair.
    """

    def __init__(self, base: Any, left: Any, right: Any, paired: bool) -> None:
        self.base, self.left, self.right, self.paired = base, left, right, paired

    is_discrete = property(lambda self: self.base.is_discrete)
    event_dim = property(lambda self: int(self.paired))

    def tree_flatten(self) -> Any:
        return (self.base, self.left, self.right), (("base", "left", "right"), {"paired": self.paired})

    def ends(self, value: Array) -> tuple[Array, Array, Array]:
        """Each record's lower and upper limit, and whether it is exact."""
        first, last = (value[..., 0], value[..., 1]) if self.paired else (value, value)
        left, right = jnp.asarray(self.left), jnp.asarray(self.right)
        exact = ~left & ~right & (jnp.isclose(first, last) if self.paired else True)
        return jnp.where(left & ~right, -jnp.inf, first), jnp.where(right & ~left, jnp.inf, last), exact

    def sides(self, limit: Array) -> tuple[Array, Array]:
        """Whether P(X ≤ limit) is 0, and whether it is 1."""
        lowest, highest = getattr(self.base, "lower_bound", -jnp.inf), getattr(self.base, "upper_bound", jnp.inf)
        return limit < lowest if self.is_discrete else limit <= lowest, limit >= highest

    def __call__(self, value: Array) -> Array:
        low, high, exact = self.ends(value)
        (low_below, low_above), (high_below, high_above) = self.sides(low), self.sides(high)
        some = jnp.where(self.left & self.right, ~(low_below & high_above), ~(low_above | high_below))
        return jnp.where(exact, self.base(low) & jnp.isfinite(low), some & (low <= high))

    def feasible_like(self, prototype: Array) -> Array:
        if not self.paired:
            return self.base.feasible_like(prototype)
        return jnp.stack([self.base.feasible_like(prototype[..., 0])] * 2, -1)

    def unbounded(self) -> Limits:
        """The records that make sense, whatever the base is."""
        return Limits(constraints.real, self.left, self.right, self.paired)

    def __repr__(self) -> str:
        return f"{self.base} or censored so as to overlap it"


def limits_of(distribution: Any) -> Limits:
    support = distribution.base_dist.support
    if type(distribution) is dist.IntervalCensoredDistribution:
        return Limits(support, distribution.left_censored, distribution.right_censored, True)
    left = type(distribution) is dist.LeftCensoredDistribution
    return Limits(support, distribution.censored & left, distribution.censored & (not left), False)


def censored_log_prob(distribution: Any, value: Array, log_prob: Callable[[Any, Array], Array]) -> Array:
    """log f(x) for an exact record, and log (F(high) - F(low)) for a censored one. ``log_prob`` gives log f."""
    base, limits = distribution.base_dist, limits_of(distribution)
    low, high, exact = jnp.broadcast_arrays(*limits.ends(value))
    # What is computed and then discarded must be finite too, or it would make the gradient NaN.
    inner = limits.base.feasible_like(low)
    for limit in (high, low):
        inner = jnp.where(
            limits.base(limit) & jnp.isfinite(limit) & ~jnp.logical_or(*limits.sides(limit)), limit, inner
        )

    def tails(limit: Array) -> Tails:
        below, above = limits.sides(limit)
        log_cdf, log_survival = _TAILS.get(type(base), _from_cdf)(base, jnp.where(below | above, inner, limit))
        return (
            jnp.where(below, -jnp.inf, jnp.where(above, 0.0, log_cdf)),
            jnp.where(below, 0.0, jnp.where(above, -jnp.inf, log_survival)),
        )

    if limits.paired:
        log_mass = _log_mass(tails(low), tails(high), limits.left & limits.right)
    else:
        log_mass = tails(high)[0] if type(distribution) is dist.LeftCensoredDistribution else tails(low)[1]
    log_density = log_prob(base, jnp.where(exact, low, inner))
    # The density is NaN under invalid parameters.
    return jnp.where(exact | jnp.isnan(log_density), log_density, jnp.where(low <= high, log_mass, -jnp.inf))


def _log_mass(low: Tails, high: Tails, outside: Array) -> Array:
    """The log probability between two limits, from the tail in which it does not cancel; or of what is ``outside``."""
    upper = low[1] < low[0]
    larger, smaller = jnp.where(upper, low[1], high[0]), jnp.where(upper, high[1], low[0])
    between = larger + _log(-jnp.expm1(jnp.where(larger > -jnp.inf, smaller - larger, -1.0)))
    return jnp.where(outside, jnp.logaddexp(jnp.where(outside, low[0], 0.0), high[1]), between)


def _log(probability: Array) -> Array:
    """The logarithm, with NumPyro's floor."""
    floor = 100 * jnp.finfo(probability.dtype).tiny
    # The second derivative of the logarithm overflows at the floor.
    return jnp.where(probability < floor, jnp.log(floor), jnp.log(jnp.where(probability < floor, 1.0, probability)))


def _from_cdf(base: Any, x: Array) -> Tails:
    cdf = base.cdf(x)
    return _log(cdf), jnp.log1p(-jnp.clip(cdf, 0.0, 1 - jnp.finfo(cdf.dtype).eps))


def _from_hazard(cumulative: Array) -> Tails:
    return _log(-jnp.expm1(-cumulative)), -cumulative


def _symmetric(log_cdf: Callable[[Array], Array], z: Array) -> Tails:
    return log_cdf(z), log_cdf(-z)


def _gamma(base: Any, x: Array) -> Tails:
    return _log(gammainc(base.concentration, base.rate * x)), _log(gammaincc(base.concentration, base.rate * x))


# log F and log (1 - F) of the usual families. From F alone, the second would level off near -36.
_TAILS: dict[type, Callable[[Any, Array], Tails]] = {
    dist.Normal: lambda base, x: _symmetric(log_ndtr, (x - base.loc) / base.scale),
    dist.LogNormal: lambda base, x: _symmetric(log_ndtr, (jnp.log(x) - base.base_dist.loc) / base.base_dist.scale),
    dist.Logistic: lambda base, x: _symmetric(log_sigmoid, (x - base.loc) / base.scale),
    dist.Exponential: lambda base, x: _from_hazard(base.rate * x),
    dist.Weibull: lambda base, x: _from_hazard((x / base.scale) ** base.concentration),
    dist.Pareto: lambda base, x: _from_hazard(base.alpha * jnp.log(x / base.scale)),
    dist.Gamma: _gamma,
}
