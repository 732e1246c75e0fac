"""Where chains start."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import lax
from numpyro.distributions import constraints

from jbayes._backend import Effort, jit
from jbayes._core import variates
from jbayes.models import _evaluate
from jbayes.models._conditioned import Conditioned
from jbayes.models._program import Values
from jbayes.models.distributions import (
    PseudoPrior,
    base_support,
    bijection,
    constrain,
    core,
    draw,
    is_improper,
    map_parameters,
    unwrap,
)

if TYPE_CHECKING:
    from jaxtyping import Array


# The default run of a small model takes this many starts. Whatever asks for as many shares its compilation.
USUAL_COUNT = 16
# A target of up to this many bytes draws that many starts sooner than it would compile a program for fewer.
_SMALL_BYTES = 1 << 20
# A start that has no finite density after this many draws is given up, as in Stan.
_ATTEMPTS = 100
# The largest spread of a central start. Beyond it, a vague prior on a log rate would overflow the likelihood.
_WIDEST = 2.5
# How many draws of the prior a start may try, for a chain and in a search for modes.
_PRIOR_DRAWS, _SEARCH_DRAWS = 4, 16
# A chain starts at a draw of the prior unless its log likelihood is lower by this much for each observation.
_WORSE_FIT = 2.0
# The largest spread in logs or logits. A vague prior on a scale or a proportion has draws such as 1e-300.
_WIDEST_LOG = 2.5
# The sd of the standard logistic distribution, which is that of a uniform variable's logit.
_LOGISTIC_SD = math.pi / math.sqrt(3)
# Variables with these supports have no units.
_UNITLESS = tuple(map(type, (constraints.simplex, constraints.corr_cholesky, constraints.corr_matrix)))
# Where there is no prior to draw from, a search looks up to this many times as far as the central starts reach.
_BLIND_REACH = 1000.0


class _Starts(NamedTuple):
    """``settled`` starts try no more draws of the prior. ``attempts`` and ``draws`` count the two kinds of round."""

    values: Values
    log_likelihood: Array
    found: Array
    settled: Array
    attempts: Array
    draws: Array


def shared_count(target: Conditioned, needed: int) -> int:
    """How many starts to ask for, so that the planner and the run share one program."""
    return max(needed, USUAL_COUNT) if _evaluate.working_bytes(target) <= _SMALL_BYTES else needed


def dispersed_starts(
    key: Array, target: Conditioned, count: int, search: Any = False
) -> tuple[dict[str, Array], Array]:
    """``count`` starts, along a leading axis, and whether each has a finite density.

    Each is first placed near the centre of the prior, and drawn again, in ever narrower and ever wider ranges by turns,
    until its density is finite. A draw of the prior then takes its place, unless that fits the data far worse.

    The starts of a ``search`` for modes are, by turns, any draw of the prior and the best fit among several.
    """
    return _dispersed_starts(key, target, count, search, True)


def central_starts(key: Array, target: Conditioned, count: int) -> tuple[dict[str, Array], Array]:
    """:func:`dispersed_starts` without the draws of the prior, from the same compiled program."""
    return _dispersed_starts(key, target, count, False, False)


@jit(effort=Effort.ONCE, static_argnums=2)
def _dispersed_starts(
    key: Array, target: Conditioned, count: int, search: Any, widen: Any
) -> tuple[dict[str, Array], Array]:
    variables = target.variables
    slack = _WORSE_FIT * (1 + sum(variable.size for variable in variables.values() if variable.role == "observed"))
    contested = search & (jnp.arange(count) % 2 == 0)

    def placed(starts: _Starts) -> Array:
        return starts.found.all() | (starts.attempts >= _ATTEMPTS)

    def attempt(old: _Starts) -> _Starts:
        widening = placed(old)
        reach = 2.0 ** (jnp.maximum(old.attempts - 10, 0) * jnp.where(old.attempts % 2, 0.125, -0.5))
        # Every other round draws only some variables, since one vague prior can spoil each draw of them all.
        widened = widening * jnp.where(old.draws % 2, 0.5, 1.0)
        keys = variates.split(variates.fold_in(key, old.attempts + old.draws), count)
        # Under jit, vmap meets plain primitives, which it maps several times faster than jax.numpy's functions.
        new, log_density, log_likelihood = jax.vmap(jax.jit(scatter), (0, None, None, None, None))(
            keys, target, jnp.where(widening, 1.0, reach), widened, widening & search
        )
        least = old.log_likelihood - jnp.where(contested, 0.0, jnp.where(search, jnp.inf, slack))
        taken = jnp.isfinite(log_density) & (~old.found | (widening & ~old.settled & (log_likelihood >= least)))
        pick = jax.vmap(lambda flag, new, old: jax.tree.map(functools.partial(jnp.where, flag), new, old))
        return _Starts(
            pick(taken, new, old.values),
            jnp.where(taken, log_likelihood, old.log_likelihood),
            old.found | taken,
            old.settled | (taken & widening & ~contested),
            old.attempts + ~widening,
            old.draws + widening,
        )

    def unfinished(starts: _Starts) -> Array:
        most = widen * jnp.where(search, _SEARCH_DRAWS, _PRIOR_DRAWS)
        return ~placed(starts) | ((starts.draws < most) & ~starts.settled.all())

    empty = {n: jnp.zeros((count, *variables[n].shape), int if variables[n].discrete else float) for n in target.latent}
    no, zero = jnp.zeros(count, bool), jnp.int32(0)
    starts = lax.while_loop(unfinished, attempt, _Starts(empty, jnp.zeros(count), no, no, zero, zero))
    return dict(starts.values), starts.found


def scatter(
    key: Array, target: Conditioned, reach: Array, widened: Any = None, blind: Any = False
) -> tuple[dict[str, Array], Array, Array]:
    """One start, its log density and its log likelihood.

    Parents first, each variable is uniform within two spreads times ``reach`` of a centre, on the unconstrained scale.
    Both are the target's own or else the prior's. With probability ``widened`` it is spread as widely as its
    prior instead. One that has no prior then gets a reach of any magnitude, if the start may be ``blind``.
    """
    sizes = {name: 2 + (target.variables[name].unconstrained_size or 0) for name in target.latent}
    # One copy of the generator serves all variables, since each copy takes longer to compile than a small model.
    numbers = variates.stored_uniform(variates.fold_in(key, len(sizes)), (sum(sizes.values()),))
    uniforms = dict(zip(sizes, lax.split(numbers, list(sizes.values())) if sizes else (), strict=True))

    def key_of(name: str) -> Array:
        return variates.fold_in(key, target.latent.index(name))

    def choose(name: str, distribution: Any) -> Array:
        variable = target.variables[name]
        if variable.unconstrained_size is None:
            if name in target.starts:
                return target.starts[name][0]
            if variable.improper:
                return distribution.support.feasible_like(jnp.zeros(variable.shape))
            return draw(key_of(name), distribution, variable.shape)
        center, spread, width = _placed(target, name, distribution)
        shape, own = bijection(distribution).inverse_shape(variable.shape), uniforms[name]
        coin, magnitude, uniform = own[-1], own[-2], own[:-2].reshape(shape)
        jitter = jnp.where(spread > 0, spread, 1.0) * (4 * uniform - 2)
        central = center + reach * jitter
        if widened is None:
            return constrain(distribution, central)
        if width is not None:
            far = center + width / _LOGISTIC_SD * jnp.log(uniform / (1 - uniform))
        elif name in target.starts or (far := _prior_draw(key_of(name), distribution, variable.shape)) is None:
            far = jnp.where(blind, center + _blind_reach(distribution, center, magnitude) * jitter, central)
        return constrain(distribution, jnp.where((coin < widened) & jnp.isfinite(far), far, central))

    unmapped = (name for name in sizes if target.variables[name].unconstrained_size is None)
    drawn = {name: key_of(name) for name in unmapped if not target.variables[name].improper}
    trace = _evaluate.run(target, choose, drawn)
    fits = [name for name, own in trace.distributions.items() if name not in sizes and type(own) is not PseudoPrior]
    log_likelihood = sum((term.sum() for name, term in trace.log_probs.items() if name in fits), jnp.zeros(()))
    return {name: trace.values[name] for name in target.latent}, trace.log_density(), log_likelihood


def center_of_starts(target: Conditioned) -> dict[str, Array]:
    """The point that :func:`central_starts` lie about, for a target whose latent variables all map to real numbers."""

    def choose(name: str, distribution: Any) -> Array:
        shape = bijection(distribution).inverse_shape(target.variables[name].shape)
        return constrain(distribution, jnp.broadcast_to(_placed(target, name, distribution)[0], shape))

    values = _evaluate.run(target, choose).values
    return {name: values[name] for name in target.latent}


def _placed(target: Conditioned, name: str, distribution: Any) -> tuple[Any, Any, Any]:
    """As :func:`_prior`, but with a finite centre, and with any start that the target has of its own."""
    if name in target.starts:
        center, spread, width = bijection(distribution).inv(target.starts[name][0]), target.starts[name][1], None
    else:
        center, spread, width = _prior(distribution)
    return jnp.where(jnp.isfinite(center), center, 0.0), spread, width


def _prior_draw(key: Array, distribution: Any, shape: tuple[int, ...]) -> Array | None:
    """A draw on the unconstrained scale, if the distribution can make one."""
    if is_improper(distribution) or type(core(distribution)).sample is dist.Distribution.sample:
        return None
    try:
        return bijection(distribution).inv(draw(key, distribution, shape))
    except NotImplementedError:
        return None


def _blind_reach(distribution: Any, center: Array, magnitude: Array) -> Array:
    """Log-uniform for a location, whose own size hints at its units. Any other support is on a log scale already."""
    if base_support(distribution) is constraints.real:
        return (_BLIND_REACH * jnp.maximum(jnp.abs(center), 1)) ** magnitude
    return 1 + magnitude * _WIDEST_LOG


def _moment(distribution: Any, name: str) -> Array | None:
    try:
        return jnp.asarray(getattr(distribution, name), float)
    except NotImplementedError:
        return None


def _prior(distribution: Any) -> tuple[Any, Any, Any]:
    """On the unconstrained scale: the prior's rough centre, the spread of central starts, and the prior's own width.

    A logistic distribution of that width stands in for the prior, whose own sampler can take seconds to compile. The
    width is None where the moments do not tell it, and the others are then NaN or a guess.
    """
    # With Python numbers, a moment that does not exist would raise ZeroDivisionError.
    base, support = map_parameters(jnp.asarray, unwrap(distribution)), base_support(distribution)
    if support.event_dim > 0:
        return 0.0, 1.0, 1.0 if isinstance(support, _UNITLESS) else None
    if type(base) is dist.HalfCauchy:
        return jnp.log(base.scale), 1.0, math.pi / 2
    mean, variance = _moment(base, "mean"), _moment(base, "variance")
    is_real = support is constraints.real
    if mean is None or variance is None:
        center = getattr(base, "loc", 0.0) if is_real else jnp.nan
        return center if mean is None else bijection(distribution).inv(mean), 1.0, None
    sd = jnp.sqrt(variance)
    if is_real:
        # Where the tails are too heavy for a variance, the stand-in shares their central 80% or so.
        width = jnp.where(jnp.isfinite(sd), sd, 3 * getattr(base, "scale", jnp.nan))
        return jnp.where(jnp.isfinite(mean), mean, getattr(base, "loc", 0.0)), jnp.minimum(sd, _WIDEST), width
    if support is constraints.positive or support is constraints.nonnegative:
        # The log-normal distribution with the same mean and variance.
        log_sd = jnp.sqrt(jnp.log1p(variance / mean**2))
        return jnp.log(mean) - log_sd**2 / 2, jnp.minimum(log_sd, 1.0), jnp.fmin(log_sd, _WIDEST_LOG)
    # The delta method, scaled so that it is exact for a uniform distribution.
    mean, sd = (jnp.broadcast_to(x, base.shape()) for x in (mean, sd))
    center, slope = jax.jvp(bijection(distribution).inv, [mean], [sd])
    return center, 1.0, jnp.fmin(math.pi / 2 * jnp.abs(slope), _WIDEST_LOG)
