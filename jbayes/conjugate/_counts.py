"""Pairs for successes, categories, counts and waiting times."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln, xlog1py, xlogy

from jbayes._core.failures import nan_unless
from jbayes._core.inputs import as_float, as_positive, require
from jbayes._core.precision import entry_point
from jbayes.conjugate._batched import Operand, apply
from jbayes.conjugate._continuous import Beta, Dirichlet, Gamma, Lomax, dirichlet_evidence, gamma_evidence, on_simplex
from jbayes.conjugate._discrete import Finite, NegativeBinomial, Polya, Successes, labelled, log_multinomial
from jbayes.conjugate._observations import Rule, alongside, is_count, nonnegative, observed, whole
from jbayes.conjugate._pair import Conjugate
from jbayes.conjugate._parameters import positive
from jbayes.conjugate._statistics import Sums, sums
from jbayes.conjugate._table import Family, statistics_of
from jbayes.errors import DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike


def _trials(trials: ArrayLike) -> Operand:
    array = as_float("trials", trials)
    require(*whole("trials", array))
    return Operand("trials", array)


class BetaBinomial(Conjugate, Beta):
    """probability ~ Beta(a, b) and successes ~ Binomial(trials, probability). One trial each is the Bernoulli model.

    Data: ``update(successes)`` or ``update(successes, trials)``. The posterior is Beta(a + successes, b + failures).

    >>> posterior = jb.conjugate.BetaBinomial(1.0, 1.0).update(3, trials=10)
    >>> np.round(posterior.interval(0.95), 4), float(posterior.predictive(trials=6).mean)
    (array([0.1093, 0.6097]), 2.0)
    """

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"probability": ()}

    @entry_point
    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self._store(**positive(a=a, b=b))

    def _observations(self, successes: ArrayLike, trials: ArrayLike | None = None) -> list[Operand]:
        data = observed("successes", successes)
        return [data] if trials is None else [data, alongside("trials", trials, data)]

    def _rules(self, *data: Any) -> list[Rule]:
        successes, trials = data[0], data[1] if len(data) > 1 else np.ones(())
        within = Rule("successes", successes, successes <= trials, "it exceeds the trials, which are 1 unless given.")
        return [whole("successes", successes), whole("trials", trials), within]

    def _statistics(self, weights: Array, successes: Array, trials: Array | None = None) -> Sums:
        if trials is None:
            # Single trials have no binomial coefficients, which would be nearly all of the work.
            return sums(weights, statistics_of(Family.BETA, dist.BernoulliProbs, "probs", value=successes))
        counts = statistics_of(Family.BETA, dist.BinomialProbs, "probs", value=successes, total_count=trials)
        return sums(weights, counts, log_multinomial(counts))

    def _update(self, statistics: Sums) -> tuple[Self, Array]:
        posterior = self._replace(a=self.a + statistics.total[0], b=self.b + statistics.total[1])
        return posterior, statistics.log_base + dirichlet_evidence(jnp.stack([self.a, self.b]), statistics.total)

    def _log_likelihood(self, value: Array, statistics: Sums) -> Array:
        kernel = xlogy(statistics.total[0], value) + xlog1py(statistics.total[1], -value)
        return nan_unless((value >= 0) & (value <= 1), statistics.log_base + kernel)

    @entry_point
    def predictive(self, trials: ArrayLike = 1) -> Successes:
        """The beta-binomial distribution of the successes in ``trials`` new trials."""
        return apply(BetaBinomial._predictive, self, _trials(trials))

    def _predictive(self, trials: Array) -> Successes:
        return Successes._of(concentration=jnp.stack([self.a, self.b]), trials=trials + 0 * self.a)


class _DirichletPair(Conjugate, Dirichlet):
    """The posterior is Dirichlet(concentration + counts)."""

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"probabilities": ("k",)}

    @entry_point
    def __init__(self, concentration: ArrayLike) -> None:
        array = as_positive("concentration", concentration)
        if array.ndim == 0 or array.shape[-1] < 2:
            raise DataError(f"concentration has shape {array.shape}. Give an entry for each of 2 or more categories.")
        self._store(concentration=array)

    def _update(self, statistics: Sums) -> tuple[Self, Array]:
        posterior = self._replace(concentration=self.concentration + statistics.total)
        return posterior, statistics.log_base + dirichlet_evidence(self.concentration, statistics.total)

    def _log_likelihood(self, value: Array, statistics: Sums) -> Array:
        return nan_unless(on_simplex(value), statistics.log_base + xlogy(statistics.total, value).sum())


class DirichletCategorical(_DirichletPair):
    """probabilities ~ Dirichlet(concentration) and labels ~ Categorical(probabilities).

    Data: ``update(labels)``, each one of 0, ..., k - 1.

    >>> jb.conjugate.DirichletCategorical([1.0, 1.0, 1.0]).update([0, 2, 2, 2, 1]).predictive().probabilities
    array([0.25, 0.25, 0.5 ])
    """

    def _observations(self, labels: ArrayLike) -> list[Operand]:
        return [observed("labels", labels)]

    def _rules(self, *data: Any) -> list[Rule]:
        labels, size = data[0], self._sizes()["k"]
        return [Rule("labels", labels, is_count(labels) & (labels < size), f"a label must be one of 0 to {size - 1}.")]

    def _statistics(self, weights: Array, labels: Array) -> Sums:
        counts = jnp.zeros_like(self.concentration).at[labels.astype(int)].add(weights)
        return Sums._of(count=weights.sum(), total=counts, log_base=jnp.zeros((), counts.dtype))

    @entry_point
    def predictive(self) -> Finite:
        """The distribution of a new label."""
        return apply(DirichletCategorical._predictive, self)

    def _predictive(self) -> Finite:
        return labelled(jnp.log(self._moments()[0]))


class DirichletMultinomial(_DirichletPair):
    """probabilities ~ Dirichlet(concentration) and counts ~ Multinomial(Σ counts, probabilities).

    Data: ``update(counts)``, shaped (k,) or (..., n, k).

    >>> jb.conjugate.DirichletMultinomial([1.0, 1.0, 1.0]).update([1, 1, 3]).predictive(trials=8).mean
    array([2., 2., 4.])
    """

    def _observations(self, counts: ArrayLike) -> list[Operand]:
        return [observed("counts", counts, ("k",), self._sizes())]

    def _rules(self, *data: Any) -> list[Rule]:
        return [whole("counts", data[0])]

    def _statistics(self, weights: Array, counts: Array) -> Sums:
        return sums(weights, counts, log_multinomial(counts))

    @entry_point
    def predictive(self, trials: ArrayLike = 1) -> Polya:
        """The Dirichlet-multinomial distribution of the counts in ``trials`` new trials."""
        return apply(DirichletMultinomial._predictive, self, _trials(trials))

    def _predictive(self, trials: Array) -> Polya:
        return Polya._of(concentration=self.concentration, trials=trials + 0 * self.concentration[0])


class _RatePair(Conjugate, Gamma):
    """The likelihood is ∝ λ^events exp(-λ exposure), so the posterior is Gamma(shape + events, rate + exposure)."""

    _variables: ClassVar[dict[str, tuple[str, ...]]] = {"rate": ()}

    @entry_point
    def __init__(self, shape: ArrayLike, rate: ArrayLike) -> None:
        self._store(**positive(shape=shape, rate=rate))

    def _update(self, statistics: Sums) -> tuple[Self, Array]:
        events, exposure = statistics.total
        posterior = self._replace(shape=self.shape + events, rate=self.rate + exposure)
        return posterior, statistics.log_base + gamma_evidence(self.shape, self.rate, events, exposure)

    def _log_likelihood(self, value: Array, statistics: Sums) -> Array:
        events, exposure = statistics.total
        return nan_unless(value >= 0, statistics.log_base + xlogy(events, value) - value * exposure)


class GammaPoisson(_RatePair):
    """λ ~ Gamma(shape, rate) and counts ~ Poisson(λ exposure).

    Data: ``update(counts, exposure=1)``.

    >>> float(jb.conjugate.GammaPoisson(1.0, 1.0).update([5, 2], exposure=[2.0, 1.0]).mean)
    2.0
    """

    def _observations(self, counts: ArrayLike, exposure: ArrayLike = 1) -> list[Operand]:
        data = observed("counts", counts)
        return [data, alongside("exposure", exposure, data)]

    def _rules(self, *data: Any) -> list[Rule]:
        counts, exposure = data
        possible = Rule("counts", counts, (counts == 0) | (exposure > 0), "with no exposure the count must be 0.")
        return [whole("counts", counts), nonnegative("exposure", exposure), possible]

    def _statistics(self, weights: Array, counts: Array, exposure: Array) -> Sums:
        log_base = counts * jnp.log(jnp.where(counts == 0, 1, exposure)) - gammaln(counts + 1)
        return sums(weights, statistics_of(Family.GAMMA, dist.Poisson, "rate", value=counts, rate=exposure), log_base)

    @entry_point
    def predictive(self, exposure: ArrayLike = 1) -> NegativeBinomial:
        """The negative binomial distribution of a new count over this ``exposure``."""
        return apply(GammaPoisson._predictive, self, Operand("exposure", as_positive("exposure", exposure)))

    def _predictive(self, exposure: Array) -> NegativeBinomial:
        return NegativeBinomial._of(shape=self.shape, rate=self.rate / exposure)


class GammaExponential(_RatePair):
    """λ ~ Gamma(shape, rate) and waiting times x ~ Exponential(λ), whose mean is 1 / λ.

    Data: ``update(x)``.

    >>> float(jb.conjugate.GammaExponential(1.0, 1.0).update([0.5, 2.5]).predictive().mean)
    2.0
    """

    def _observations(self, x: ArrayLike) -> list[Operand]:
        return [observed("x", x)]

    def _rules(self, *data: Any) -> list[Rule]:
        return [nonnegative("x", data[0])]

    def _statistics(self, weights: Array, x: Array) -> Sums:
        return sums(weights, statistics_of(Family.GAMMA, dist.Exponential, "rate", value=x, rate=1.0))

    def predictive(self) -> Lomax:
        """The Lomax distribution of a new waiting time."""
        return Lomax._of(shape=self.shape, scale=self.rate)
