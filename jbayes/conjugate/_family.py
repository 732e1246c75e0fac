"""An exponential family that the user defines."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import as_positive
from jbayes._core.precision import entry_point, tracing
from jbayes.conjugate._batched import Operand, apply, report
from jbayes.conjugate._family_pair import FamilyPrior
from jbayes.conjugate._natural_form import NaturalForm
from jbayes.conjugate._statistics import Statistics

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


@dataclasses.dataclass(frozen=True, eq=False)
class ExponentialFamily(NaturalForm):
    """p(x | η) = h(x) exp(η · T(x) - A(η)), for a natural parameter η of length k.

    ``statistic`` is T and ``log_base_measure`` is log h (by default 0; -∞ or NaN outside the support), each a JAX
    function of one observation shaped ``event_shape``. ``log_normalizer`` is A. ``init`` is any valid η, and ``lower``
    and ``upper`` bound its entries. ``sampler(key, η)``, which draws one observation, is needed only for predictive
    draws. The entries of T must be linearly independent. Build a family once: programs are compiled for each.
    If a global that its functions read changes, build it again.

    >>> poisson = jb.conjugate.ExponentialFamily(
    ...     statistic=lambda x: x,
    ...     log_normalizer=lambda eta: jnp.exp(eta[0]),
    ...     log_base_measure=lambda x: -jax.scipy.special.gammaln(x + 1),
    ...     init=[0.0],
    ... )
    >>> np.exp(poisson.maximum_likelihood([2, 4, 3])), poisson.fisher_information([0.0])
    (array([3.]), array([[1.]]))
    """

    def _at(self, function: Callable[..., Array], natural: ArrayLike, *more: Operand) -> Array:
        valid, result = apply(_evaluate, self._vector("natural", natural), *more, options=(function, self))
        if not tracing():
            report(~np.asarray(valid), "natural is outside the bounds, or log_normalizer is not finite there.")
        return result

    @entry_point
    def mean(self, natural: ArrayLike) -> Float[Array, "*batch k"]:
        """E[T(x)] = ∇A(η)."""
        return self._at(NaturalForm._mean, natural)

    @entry_point
    def fisher_information(self, natural: ArrayLike) -> Float[Array, "*batch k k"]:
        """∇²A(η): the information about η in one observation, and also the covariance of T(x)."""
        return self._at(NaturalForm._information, natural)

    @entry_point
    def log_density(self, natural: ArrayLike, x: ArrayLike) -> Float[Array, " *batch"]:
        """log p(x | η), for each observation in ``x``."""
        return self._at(NaturalForm._log_density, natural, self._observation(x))

    @entry_point
    def statistics(self, x: Any, *, weights: ArrayLike | None = None) -> Statistics:
        """The sufficient statistics of ``x``, shaped (..., n, *event_shape). ``total`` is Σ T(x)."""
        return self.prior(self.init, 1.0).statistics(x, weights=weights)

    @entry_point
    def maximum_likelihood(self, x: Any, *, weights: ArrayLike | None = None) -> Float[Array, "*batch k"]:
        """The η that makes the data most likely. ``x`` is the data, or their :meth:`statistics`."""
        statistics: Any = self.statistics(x, weights=weights)
        with np.errstate(invalid="ignore"):
            return self._natural(statistics.total / statistics.count[..., None], statistics.valid)

    @entry_point
    def natural(self, mean: ArrayLike) -> Float[Array, "*batch k"]:
        """The η with E[T(x)] = ``mean``: the maximum-likelihood estimate, if ``mean`` is the average of T."""
        return self._natural(self._vector("mean", mean).array, True)

    @entry_point
    def prior(self, total: ArrayLike, count: ArrayLike) -> FamilyPrior:
        """The conjugate prior ∝ exp(η · total - count A(η)): ``count`` observations whose T sum to ``total``.

        The prior must have a mode: total / count must be a possible mean of T. ``update`` and ``target`` work in any
        dimension. The evidence, summaries, draws and predictions need the normaliser, which quadrature gives for up to
        three natural parameters. If that fails its own check, it is reported as invalid data are. The ``mean`` and
        ``std`` of the predictive are those of T(x), and it has no quantiles.

        >>> exponential = jb.conjugate.ExponentialFamily(lambda x: x, lambda eta: -jnp.log(-eta), init=[-1.0], upper=0)
        >>> exponential.prior(total=[1.0], count=1.0).update([0.5, 2.5]).mean.round(6)
        array([-1.])
        """
        return FamilyPrior(self, self._vector("total", total).array, as_positive("count", count))

    def __repr__(self) -> str:
        return f"ExponentialFamily(k={self.init.size}, at {id(self):#x})"


def _evaluate(natural: Array, *rest: Any) -> tuple[Array, Array]:
    *more, function, family = rest
    valid = family._within(natural)
    return valid, jnp.where(valid, function(family, natural, *more), jnp.nan)
