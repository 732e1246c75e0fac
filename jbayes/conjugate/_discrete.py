"""Distributions over finite sets and counts. Counts are held as floats, so that a failed problem can be NaN."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import gammaln, logsumexp

from jbayes._core import variates
from jbayes._core.inputs import require
from jbayes._core.precision import array_module
from jbayes._core.records import format_table
from jbayes._core.special import log_rising
from jbayes._linalg.rows import safe_sqrt
from jbayes.conjugate import _tails
from jbayes.conjugate._continuous import Dirichlet, Gamma, dirichlet_evidence, gamma_evidence, others
from jbayes.conjugate._distribution import Distribution
from jbayes.conjugate._observations import is_count

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float

# Quantiles of a beta-binomial variable add up its probabilities, this many at a time and up to this many in all.
_BLOCK = 32
_MOST_TRIALS = 10**7


def log_multinomial(counts: Float[Array, "... k"]) -> Array:
    """log[(Σ counts)! / Π countsₖ!]. The largest factorial is cancelled before it is formed."""
    largest = jnp.arange(counts.shape[-1]) == counts.argmax(-1, keepdims=True)
    rest = jnp.where(largest, 0, counts)
    return log_rising(counts.max(-1) + 1, rest.sum(-1)) - gammaln(rest + 1).sum(-1)


def _lowered(probability: Array) -> Array:
    """A step of a distribution function that lands on the probability counts as reaching it, despite rounding."""
    return probability * (1 - 16 * jnp.finfo(probability.dtype).eps)


class Finite(Distribution):
    """A distribution over a finite set of ``values``."""

    log_probabilities: Float[Array, "*batch k"]
    values: Float[Array, "*batch k"]

    @property
    def probabilities(self) -> Float[Array, "*batch k"]:
        return array_module().exp(self.log_probabilities)

    def _moments(self) -> tuple[Array, Array]:
        mean = self.probabilities @ self.values
        return mean, safe_sqrt(self.probabilities @ (self.values - mean) ** 2)

    def _quantile(self, probability: Array) -> Array:
        order = jnp.argsort(self.values)
        cumulative = jnp.cumsum(self.probabilities[order])
        return self.values[order][jnp.searchsorted(cumulative, _lowered(probability) * cumulative[-1])]

    def _draw(self, key: Array, count: int) -> Array:
        return self._quantile(variates.uniform(key, (count,)))

    def _log_density(self, value: Array) -> Array:
        return logsumexp(self.log_probabilities + jnp.where(self.values == value, 0, -jnp.inf))

    def _table(self) -> str:
        return format_table(["value", "probability"], zip(self.values, self.probabilities, strict=True), limit=12)


def labelled(log_probabilities: Float[Array, " k"]) -> Finite:
    """A distribution over 0, ..., k - 1, which are NaN if the problem has failed."""
    labels = jnp.arange(len(log_probabilities), dtype=log_probabilities.dtype)
    return Finite._of(
        log_probabilities=log_probabilities, values=jnp.where(jnp.isnan(log_probabilities), jnp.nan, labels)
    )


class NegativeBinomial(Distribution):
    """A Poisson count whose mean is Gamma(shape, rate)."""

    shape: Float[Array, " *batch"]
    rate: Float[Array, " *batch"]

    def _moments(self) -> tuple[Array, Array]:
        mean = self.shape / self.rate
        return mean, jnp.sqrt(mean) * jnp.sqrt(1 + 1 / self.rate)

    def _quantile(self, probability: Array) -> Array:
        """Bisection of P(X ≤ k) = Iₚ(shape, k + 1), p = rate / (1 + rate), between Cantelli's bounds."""
        law, probability = lax.stop_gradient((self, probability))

        def middle(ends: tuple[Array, Array]) -> Array:
            return jnp.floor((ends[0] + ends[1]) / 2)

        def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
            k = middle(ends)
            log_cdf = _tails.offset_log_cdf(jnp.log(law.rate * (k + 1) / law.shape), law.shape, k + 1)
            reached = log_cdf >= jnp.log(_lowered(probability))
            return jnp.where(reached, ends[0], k), jnp.where(reached, k, ends[1])

        (mean, std), spread = law._moments(), jnp.sqrt(probability / (1 - probability))
        ends = jnp.maximum(jnp.floor(mean - std / spread), 0) - 1, jnp.ceil(mean + std * spread)
        return lax.while_loop(lambda ends: (ends[0] < middle(ends)) & (middle(ends) < ends[1]), halve, ends)[1]

    def _draw(self, key: Array, count: int) -> Array:
        first, second = variates.split(key)
        return variates.poisson(second, Gamma._of(shape=self.shape, rate=self.rate)._draw(first, count))

    def _log_density(self, value: Array) -> Array:
        return jnp.where(
            is_count(value), gamma_evidence(self.shape, self.rate, value, 1.0) - gammaln(value + 1), -jnp.inf
        )


class Polya(Distribution):
    """The Dirichlet-multinomial distribution: the counts of each category in ``trials`` new trials."""

    concentration: Float[Array, "*batch k"]
    trials: Float[Array, " *batch"]

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"counts": ("k",)}

    def quantile(self, probability: ArrayLike) -> Any:
        problem = f"predictive intervals of counts are exact sums, for up to {_MOST_TRIALS:,} trials. Use draws."
        require("trials", self.trials, ~(self.trials > _MOST_TRIALS), problem)
        return super().quantile(probability)

    def _moments(self) -> tuple[Array, Array]:
        """The variance is n(n + Σ concentration) times that of the probability."""
        mean, std = Dirichlet._of(concentration=self.concentration)._moments()
        return self.trials * mean, std * jnp.sqrt(self.trials) * jnp.sqrt(self.trials + self.concentration.sum())

    def _quantile(self, probability: Array) -> Array:
        margins = jnp.stack([self.concentration, others(self.concentration)], axis=1)
        return jax.vmap(_beta_binomial_quantile, (0, None, None))(
            *lax.stop_gradient((margins, self.trials, probability))
        )

    def _draw(self, key: Array, count: int) -> Array:
        """Each category takes a binomial part of the trials that the earlier ones left."""
        size = len(self.concentration)
        keys = variates.split(key, size + 1)
        logs = variates.log_gamma(keys[-1], self.concentration[:, None], (size, count))
        probabilities = jnp.minimum(jnp.exp(logs - lax.cumlogsumexp(logs, reverse=True)), 1)

        def take(left: Array, category: tuple[Array, Array]) -> tuple[Array, Array]:
            taken = variates.binomial(category[0], left, category[1])
            return left - taken, taken

        last, counts = lax.scan(take, jnp.full(count, self.trials), (keys[: size - 1], probabilities[:-1]))
        return jnp.concatenate([counts, last[None]]).T

    def _log_density(self, value: Array) -> Array:
        possible = is_count(value).all() & ~(abs(value.sum() - self.trials) > 0)
        return jnp.where(possible, log_multinomial(value) + dirichlet_evidence(self.concentration, value), -jnp.inf)


def _beta_binomial_quantile(concentration: Float[Array, " 2"], trials: Array, probability: Array) -> Array:
    """Add up probabilities from the nearer end, so that their rounding errors stay small beside the tail."""
    upper = probability > 0.5
    law = Successes._of(concentration=jnp.where(upper, concentration[::-1], concentration), trials=trials)
    tail = jnp.where(upper, 1 - _lowered(probability), _lowered(probability))

    def add(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        start, passed, mass = state
        cumulative = mass + jnp.cumsum(jnp.exp(jax.vmap(law._log_density)(start + jnp.arange(_BLOCK))))
        return start + _BLOCK, passed + (cumulative < tail).sum(), cumulative[-1]

    zero = 0 * trials
    passed = lax.while_loop(lambda state: (state[2] < tail) & (state[0] <= trials), add, (zero, zero, zero))[1]
    return jnp.where(upper, trials - passed, passed)


class Successes(Polya):
    """The beta-binomial distribution: the count of the first of two categories."""

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"successes": ()}

    def _moments(self) -> tuple[Array, Array]:
        mean, std = super()._moments()
        return mean[0], std[0]

    def _quantile(self, probability: Array) -> Array:
        return _beta_binomial_quantile(*lax.stop_gradient((self.concentration, self.trials, probability)))

    def _draw(self, key: Array, count: int) -> Array:
        return super()._draw(key, count)[:, 0]

    def _log_density(self, value: Array) -> Array:
        return super()._log_density(jnp.stack([value, self.trials - value]))
