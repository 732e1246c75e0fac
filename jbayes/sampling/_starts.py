"""The start of each chain, and the error for one that cannot move."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from jbayes._core.inputs import describe_indices, require_finite
from jbayes._core.precision import array_module, to_numpy, tracing
from jbayes.errors import DataError, InitializationError
from jbayes.mcmc import FEW_CHAINS
from jbayes.models import (
    USUAL_COUNT,
    Batch,
    Target,
    Values,
    dispersed_starts,
    evaluate,
    latent_arrays,
    member_of,
    shared_count,
)
from jbayes.models.distributions import bijection
from jbayes.sampling._record import Record

if TYPE_CHECKING:
    from jaxtyping import Array

# Fewer chains than this are judged one by one. More form superchains, of this many chains where there are enough.
_FEWEST_NESTED, _SUPERCHAIN, _MOST_SUPERCHAINS = 128, 256, 64


def superchains_for(num_chains: int) -> np.ndarray | None:
    """The superchain of each chain, or None where there are too few chains to form them.

    More superchains find more modes, but nested R-hat then needs an ESS of about 100 for each in order to pass.
    """
    if num_chains < _FEWEST_NESTED:
        return None
    return np.arange(num_chains) * int(np.clip(num_chains // _SUPERCHAIN, USUAL_COUNT, _MOST_SUPERCHAINS)) // num_chains


def superchain_of(num_chains: int, superchains: np.ndarray | None) -> np.ndarray:
    """Which start each chain has."""
    return np.arange(num_chains) if superchains is None else superchains


def restarts(record: Record) -> dict[str, np.ndarray]:
    """Where the chains of a run that fell short start again: at their last draws, unless they are few.

    Few chains that cross between modes now and then can end in one by chance, and would then seem to converge. So each
    takes its first draw if that is the farther from the first chain's last.
    """
    leading, first, last = (record.num_sets, record.num_chains), record.first, record.last
    if leading[-1] >= FEW_CHAINS:
        return {name: value.copy() for name, value in last.items()}
    early, late = (
        np.concatenate([own[name].reshape(*leading, -1) for name in last], -1, dtype=float) for own in (first, last)
    )
    with np.errstate(all="ignore"):
        # Most chains end in the mode that they began in, so a short move measures a mode's width.
        width = np.quantile(np.abs(late - early), 0.25, axis=-2, keepdims=True)
        away = [np.sum(np.abs(own - late[..., :1, :]) / np.where(width > 0, width, 1), -1) for own in (early, late)]
    back = (away[0] > away[1]) & (np.arange(leading[-1]) > 0)
    return {
        name: np.where(back.reshape(*leading, *[1] * (value.ndim - len(leading))), first[name], value)
        for name, value in last.items()
    }


def spread_starts(key: Array, target: Target, count: int, search: Any = False) -> tuple[dict[str, Array], Array]:
    """Dispersed starts, and whether any has a finite density. Those that have none borrow another's."""
    xp, (values, found) = array_module(), dispersed_starts(key, target, count, search)
    if not tracing():
        values, found = to_numpy((values, found))
    own = xp.arange(count)
    rows = xp.where(found, own, xp.argsort(~found, stable=True)[own % xp.maximum(found.sum(), 1)])
    return {name: value[rows] for name, value in values.items()}, found.any()


def default_starts(key: Array, target: Target, num_chains: int, superchains: np.ndarray | None) -> dict[str, Any]:
    """Dispersed starts, one for each superchain if there are any."""
    groups = superchain_of(num_chains, superchains)
    values, found = spread_starts(key, target, shared_count(target, int(groups[-1]) + 1))
    if not tracing() and not found:
        raise InitializationError(
            f"No start with a finite density was found: at the last one tried, {_culprit(target, values, 0)}. "
            "Check the data and that distribution's parameters, or pass init=."
        )
    return {name: value[groups] for name, value in values.items()}


def given_starts(target: Target, init: Values, num_chains: int) -> dict[str, Any]:
    """``init`` for each chain, exactly as given."""
    starts = {}
    for name, value in latent_arrays(target, init, "init").items():
        variable = target.variables[name]
        if value.shape not in (variable.shape, (num_chains, *variable.shape)):
            raise DataError(
                f"init gives {name} the shape {value.shape}. It must be {variable.shape} for all chains, "
                f"or {(num_chains, *variable.shape)} for each of the {num_chains}."
            )
        require_finite(f"init[{name!r}]", value)
        value = value.astype(jax.dtypes.canonicalize_dtype(int)) if variable.discrete else value
        starts[name] = array_module().broadcast_to(value, (num_chains, *variable.shape))
    if not tracing():
        usable = evaluate.over_leading(is_usable, target, starts, (num_chains,))
        if not usable.all():
            first = int(np.argmin(usable))
            others = f" Chains {describe_indices(~usable)} are affected." if np.count_nonzero(~usable) > 1 else ""
            raise InitializationError(
                f"The start of chain {first} has no finite density: {_culprit(target, starts, first)}.{others} "
                "Give init values inside the support, or leave init out."
            )
    return starts


def starts_of_batch(batch: Batch, init: Values, num_chains: int) -> dict[str, Any]:
    """``init`` for each data set and chain."""
    member, starts = member_of(batch), {}
    for name, value in latent_arrays(member, init, "init").items():
        variable = member.variables[name]
        leading, own = value.shape[: value.ndim - len(variable.shape)], value.shape[value.ndim - len(variable.shape) :]
        largest = tuple(map(max, zip(*(b.member(0).variables[name].shape for b in batch._buckets), strict=True)))
        if own != largest or leading not in ((), (num_chains,), (len(batch), 1), (len(batch), num_chains)):
            raise DataError(
                f"init gives {name} the shape {value.shape}. It must be {largest} for all chains, "
                f"{(num_chains, *largest)} for each chain, or {(len(batch), num_chains, *largest)} for each data set "
                "and chain, where the chains' axis may have length 1."
            )
        value = value.astype(jax.dtypes.canonicalize_dtype(int)) if variable.discrete else value
        starts[name] = array_module().broadcast_to(value, (len(batch), num_chains, *largest))
    return starts


def chains_in(target: Target | Batch, init: Values) -> int | None:
    """The number of chains, if ``init`` has a start for each."""
    member = member_of(target)
    for name, value in latent_arrays(member, init, "init").items():
        leading = value.shape[: max(value.ndim - len(member.variables[name].shape), 0)]
        if len(leading) == 1 or (member is not target and len(leading) == 2 and leading[1] > 1):
            return leading[-1]
    return None


def is_usable(target: Target, values: Values) -> Array:
    """Whether the density is finite, and no value lies on the edge of its support, where a walk could not leave it."""
    return jnp.isfinite(evaluate.joint(target, values) + sum(_terms(target, values)[1].values()))


def _terms(target: Target, values: Values) -> tuple[dict[str, Array], dict[str, Array]]:
    edges = {}

    def choose(name: str, distribution: Any) -> Array:
        if target.variables[name].unconstrained_size is not None:
            edges[name] = 0 * bijection(distribution).inv(values[name]).sum()
        return values[name]

    return {name: term.sum() for name, term in evaluate.run(target, choose).log_probs.items()}, edges


def _culprit(target: Target, starts: Values, chain: int) -> str:
    values = {name: value[chain] for name, value in starts.items()}
    terms, edges = to_numpy(evaluate.over_leading(_terms, target, values, ()))
    where = ", ".join(
        f"{name} = {np.array2string(np.asarray(v), precision=4, threshold=4)}" for name, v in values.items()
    )
    for name in dict.fromkeys([*target.variables, *terms]):
        if not np.isfinite(terms.get(name, 0)):
            what = f"the log density of {name}" if name in target.variables else name
            return f"{what} is {terms[name]} at {where:.200}"
    return (
        f"{next(name for name, edge in edges.items() if np.isnan(edge))} is on the edge of its support at {where:.200}"
    )
