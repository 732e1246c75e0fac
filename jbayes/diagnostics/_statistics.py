"""One diagnostic of one array of draws."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes._backend import prefers_numpy
from jbayes._core.inputs import as_probability, describe_indices, require_finite, warn
from jbayes._core.precision import array_module, entry_point, tracing
from jbayes.diagnostics._components import Components, as_draws
from jbayes.diagnostics._ess import ess_of_halves, ess_of_tails
from jbayes.diagnostics._figures import rank_based_rhats
from jbayes.diagnostics._mcse import mcse_of_mean, mcse_of_quantile, mcse_of_sd
from jbayes.diagnostics._ranks import halves, normal_scores, rank, sort
from jbayes.diagnostics._rhat import Superchains, as_superchains, has_rhat
from jbayes.errors import ConvergenceWarning, DataError

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Float


def _evaluate(formula: Callable[..., Array], option: bool, x: Array, *arguments: Any) -> tuple[Array, Array]:
    xp = array_module()
    finite = xp.isfinite(x).all((1, 2))
    return xp.where(finite, formula(x, *arguments, option), xp.nan).astype(x.dtype), finite


_compiled = jax.jit(_evaluate, static_argnums=(0, 1))


def _per_component(formula: Callable[..., Array], x: Any, *arguments: Any, option: bool) -> Array:
    if 0 in x.shape:
        return np.empty(x.shape[2:])  # type: ignore[return-value]
    evaluate = _evaluate if prefers_numpy() else _compiled
    figure, finite = Components({"draws": x}).map(lambda shard: evaluate(formula, option, shard, *arguments))
    if not tracing() and not finite.all():
        if x.ndim == 2:
            require_finite("draws", x)
        where = describe_indices(~np.asarray(finite).reshape(x.shape[2:]))
        warn(f"Components {where} of draws hold values that are not finite, so they get NaN.", ConvergenceWarning)
    return figure.reshape(x.shape[2:])


def _with_ess(formula: Callable[..., Array], draws: Any, *arguments: Any) -> Array:
    x = as_draws("draws", draws)
    short = x.shape[1] < 4
    if short and x.shape[0] < 2:
        raise DataError(f"draws has shape {x.shape}, but an effective sample size needs 4 draws or 2 chains.")
    return _per_component(formula, x, *arguments, option=short)


def _rhat(x: Array, superchains: Superchains | None, drift: bool) -> Array:
    return array_module().fmax(*rank_based_rhats(rank(x, 2 if drift else 4), superchains, drift))


def _ess_bulk(x: Array, short: bool) -> Array:
    return ess_of_halves(normal_scores(halves(x))[0], short)


def _ess_tail(x: Array, short: bool) -> Array:
    return ess_of_tails(x, sort(x), short)


@entry_point
def rhat(draws: Float[ArrayLike, "chain draw *shape"]) -> Float[Array, "*shape"]:
    """Rank-normalised split R-hat: the larger of its values for location and for spread. Above 1.01 is a failure.

    One chain is compared with itself, half against half. Chains of 2 or 3 draws are not split. A constant has no R-hat
    and gets NaN.

    >>> draws = np.random.default_rng(0).normal(size=(4, 1000))
    >>> jb.diagnostics.rhat(draws) < 1.01, jb.diagnostics.rhat(draws + [[0], [0], [0], [1]]) < 1.01
    (np.True_, np.False_)
    """
    x = as_draws("draws", draws)
    if not has_rhat(*x.shape[:2]):
        raise DataError(
            f"draws has shape {x.shape}, but R-hat needs 4 draws of one chain or 2 of several. "
            "For many very short chains use nested_rhat."
        )
    return _per_component(_rhat, x, None, option=False)


@entry_point
def nested_rhat(
    draws: Float[ArrayLike, "chain draw *shape"], superchains: int | ArrayLike, *, drift: bool = False
) -> Float[Array, "*shape"]:
    """Rank-normalised nested R-hat, for many chains of any length: the larger of its values for location and spread.

    ``superchains`` is a number of contiguous groups, or one integer per chain. The figure means something only if the
    chains of a superchain share one start and the superchains' starts are dispersed. With ``drift``, the first and the
    second half of each superchain count as two, so that a trend common to all chains shows; :func:`check` and
    :func:`summary` use that form.

    Groups may differ in size by one. For converged chains, R-hat² - 1 is about 1 / (ESS of half a superchain). That ESS
    has to be 100 or more for a safe pass, so with a few hundred chains use few superchains.

    >>> draws = np.random.default_rng(0).normal(size=(4096, 1))
    >>> jb.diagnostics.nested_rhat(draws, 16) < 1.01
    np.True_
    """
    x = as_draws("draws", draws)
    if superchains is None:
        raise DataError("superchains must be a count or one integer for each chain. With no groups, use rhat.")
    return _per_component(_rhat, x, as_superchains(superchains, x.shape[0]), option=bool(drift))


@entry_point
def ess_bulk(draws: Float[ArrayLike, "chain draw *shape"]) -> Float[Array, "*shape"]:
    """The effective sample size of the rank-normalised draws: how well the centre of the distribution is known.

    With fewer than 4 draws in a chain, this and every other effective sample size comes from the variance between the
    chains' means.

    With 4 to 9 draws in a chain, the effective sample sizes follow ArviZ, which then ignores autocorrelation, so use
    :func:`summary` there.

    >>> twice = np.random.default_rng(0).normal(size=(4, 500)).repeat(2, axis=1)
    >>> jb.diagnostics.ess_bulk(twice).round(-3)
    np.float64(2000.0)
    """
    return _with_ess(_ess_bulk, draws)


@entry_point
def ess_tail(draws: Float[ArrayLike, "chain draw *shape"]) -> Float[Array, "*shape"]:
    """The smaller of the effective sample sizes of the 5% and the 95% quantile.

    >>> jb.diagnostics.ess_tail(np.random.default_rng(0).normal(size=(4, 1000))).round(-3)
    np.float64(4000.0)
    """
    return _with_ess(_ess_tail, draws)


@entry_point
def mcse_mean(draws: Float[ArrayLike, "chain draw *shape"]) -> Float[Array, "*shape"]:
    """The Monte Carlo standard error of the mean.

    >>> jb.diagnostics.mcse_mean(np.random.default_rng(0).normal(size=(4, 2500))).round(3)
    np.float64(0.01)
    """
    return _with_ess(mcse_of_mean, draws)


@entry_point
def mcse_sd(draws: Float[ArrayLike, "chain draw *shape"]) -> Float[Array, "*shape"]:
    """The Monte Carlo standard error of the standard deviation.

    >>> jb.diagnostics.mcse_sd(np.random.default_rng(0).normal(size=(4, 2500))).round(3)
    np.float64(0.007)
    """
    return _with_ess(mcse_of_sd, draws)


@entry_point
def mcse_quantile(draws: Float[ArrayLike, "chain draw *shape"], probability: float) -> Float[Array, "*shape"]:
    """The Monte Carlo standard error of the quantile at one ``probability``.

    >>> jb.diagnostics.mcse_quantile(np.random.default_rng(0).normal(size=(4, 2500)), 0.5).round(2)
    np.float64(0.01)
    """
    p = as_probability("probability", probability)
    if p.ndim:
        raise DataError(f"probability must be one number, but it has shape {p.shape}.")
    return _with_ess(mcse_of_quantile, draws, p)
