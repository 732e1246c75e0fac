"""Kernels made of a user's function: a Metropolis-Hastings proposal, or an exact conditional."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
from numpyro.distributions import Distribution

from jbayes._core import variates
from jbayes._core.angles import wrap
from jbayes._core.conversions import on_fresh_views
from jbayes.errors import ModelError
from jbayes.mcmc._acceptance import accept_finite, metropolis
from jbayes.mcmc._kernel import Info, Kernel, Schedule
from jbayes.models import Target, Values, arguments, inputs_of, joint, suggest
from jbayes.models.distributions import draw, log_prob, repeats

if TYPE_CHECKING:
    from jaxtyping import Array


def metropolis_hastings(proposal: Callable[..., Any]) -> Kernel:
    """Metropolis-Hastings with your own proposal, on the variables' own scale.

    The arguments of ``proposal`` are matched by name to the current values and the data. It returns the distribution of
    the next value, or a dict of them by name, and jbayes works out the Hastings correction. If it has an argument
    ``key`` it draws for itself, and returns the new value (or dict) and log q(old | new) - log q(new | old).

    >>> target = jb.Model(x=dist.Gamma(3.0, 1.0)).condition()
    >>> kernel = jb.mcmc.metropolis_hastings(lambda x: dist.LogNormal(jnp.log(x), 1.0))
    >>> round(float(jb.sample(jax.random.key(0), target, kernel=kernel)["x"].mean()))
    3
    """
    return _MetropolisHastings(_as_function("proposal", proposal))


def conditional(function: Callable[..., Any]) -> Kernel:
    """A Gibbs block that is drawn from its exact distribution given everything else.

    The arguments of ``function`` are matched by name to the other variables and the data. It returns that
    distribution, or a dict of independent ones by name. If it has an argument ``key`` it returns a draw (or a dict).
    :func:`gibbs` applies this to any plain function.

    >>> target = jb.Model(p=dist.Beta(1.0, 1.0), y=lambda p: dist.Binomial(8, p)).condition(y=6)
    >>> kernel = jb.mcmc.conditional(lambda y: dist.Beta(1.0 + y, 9.0 - y))
    >>> round(float(jb.sample(jax.random.key(0), target, kernel=kernel)["p"].mean()), 1)
    0.7
    """
    return _Conditional(_as_function("conditional", function))


def _as_function(what: str, function: Any) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, Distribution):
        raise ModelError(f"A {what} must be a function, such as lambda x: dist.Normal(x, 1.0), not {function!r:.60}.")
    return function


def _draws_itself(function: Callable[..., Any]) -> bool:
    return "key" in arguments("a kernel", function)


def _call(function: Callable[..., Any], key: Array, target: Target, values: Values) -> Any:
    known, owner = {**inputs_of(target), **values, "key": key}, ", ".join(target.latent)
    needs = arguments(owner, function)
    for name, required in needs.items():
        if required and name not in known:
            own = "An exact conditional cannot depend on its own block." if name in target.latent else ""
            raise ModelError(
                f"The update of {owner} asks for {name!r}, which it cannot have. {own or suggest(name, known)}"
            )
    return on_fresh_views(function)(**{name: known[name] for name in needs if name in known})


def _by_name(target: Target, result: Any) -> Values:
    if not isinstance(result, Mapping) and len(target.latent) == 1:
        return {target.latent[0]: result}
    if not isinstance(result, Mapping) or set(result) != set(target.latent):
        raise ModelError(
            f"The update must return a dict with exactly these names: {', '.join(target.latent)}. "
            "To update only some of them, make it a block of jb.mcmc.gibbs."
        )
    return result


def _laws(target: Target, result: Any) -> Values:
    laws = _by_name(target, result)
    for name, law in laws.items():
        variable = target.variables[name]
        if not isinstance(law, Distribution):
            raise ModelError(f"The update of {name} must return a distribution, or take `key` and return a draw.")
        if not repeats(variable.shape, law.shape(), law.event_dim):
            raise ModelError(f"The update of {name} has shape {law.shape()}, but {name} has shape {variable.shape}.")
        if bool(law.support.is_discrete) != variable.discrete:
            raise ModelError(f"{name} and the distribution of its update must be both discrete or both continuous.")
    return laws


def _draw(key: Array, target: Target, laws: Values) -> Values:
    keys = variates.split(key, len(laws))
    return {name: draw(keys[i], laws[name], target.variables[name].shape) for i, name in enumerate(target.latent)}


def _like(target: Target, new: Values, old: Values) -> Values:
    """The new values, checked against the old ones and given their types."""
    for name, value in new.items():
        if isinstance(value, Distribution) or jnp.shape(value) != old[name].shape:
            raise ModelError(f"The update of {name} takes `key`, so it must draw an array of shape {old[name].shape}.")
    wrapped = {name: wrap(value) if target.variables[name].circular else value for name, value in new.items()}
    return {name: jnp.asarray(value).astype(old[name].dtype) for name, value in wrapped.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class _MetropolisHastings(Kernel):
    proposal: Callable[..., Any]

    def init(self, target: Target, values: Values) -> tuple[Values, Array]:
        return values, joint(target, values)

    def values(self, target: Target, state: tuple[Values, Array]) -> Values:
        return state[0]

    def step(self, key: Array, target: Target, state: tuple[Values, Array], tuning: None) -> tuple[Any, Info]:
        (old, old_density), (proposal_key, accept_key) = state, variates.split(key)
        result = _call(self.proposal, proposal_key, target, old)
        if _draws_itself(self.proposal):
            if not isinstance(result, tuple) or len(result) != 2 or jnp.shape(result[1]) != ():
                raise ModelError(
                    "A proposal that takes `key` must return the new value and one number, "
                    "log q(old | new) - log q(new | old), which is 0.0 if it is symmetric."
                )
            new, correction = _like(target, _by_name(target, result[0]), old), result[1]
        else:
            forward = _laws(target, result)
            drawn = _draw(proposal_key, target, forward)
            new = _like(target, drawn, old)
            backward = _laws(target, _call(self.proposal, proposal_key, target, new))
            correction = sum(_correction(target, name, old, drawn, new, forward, backward) for name in new)
        density = joint(target, new)
        log_ratio = jnp.where(density == -jnp.inf, density, density - old_density + correction)
        return metropolis(accept_key, state, (new, density), log_ratio)


def _correction(
    target: Target, name: str, old: Values, drawn: Values, new: Values, forward: Any, backward: Any
) -> Array:
    """log q(old | new) - log q(new | old). A step that was wrapped around a circle is reversed by the same turn."""
    back = old[name] + (new[name] - drawn[name]) if target.variables[name].circular else old[name]
    return log_prob(backward[name], back).sum() - log_prob(forward[name], drawn[name].astype(back.dtype)).sum()


@dataclasses.dataclass(frozen=True, eq=False)
class _Conditional(Kernel):
    function: Callable[..., Any]

    def step(self, key: Array, target: Target, state: Values, tuning: None) -> tuple[Values, Info]:
        result = _call(self.function, key, target, {})
        drawn = _by_name(target, result) if _draws_itself(self.function) else _draw(key, target, _laws(target, result))
        return accept_finite(state, _like(target, drawn, state), one_chain=True)

    def schedule(self, target: Target) -> Schedule:
        return Schedule(num_warmup=500)
