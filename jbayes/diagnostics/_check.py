"""The verdict on a run."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import record, static
from jbayes.diagnostics._components import Components, in_groups, is_batch
from jbayes.diagnostics._ess import MIN_ESS
from jbayes.diagnostics._faults import examine
from jbayes.diagnostics._reasons import explain
from jbayes.diagnostics._rhat import MAX_RHAT, Superchains, as_superchains

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool

# A batch's verdict has the reasons of this many data sets.
_EXPLAINED = 3


@record
class Convergence:
    """Whether chains have converged, and if not, why: sentences with the worst fault first.

    For a batch, ``converged`` has a flag for each data set, and the reasons are those of the first few that failed.
    """

    converged: Bool[Array, "*batch"] | bool
    reasons: tuple[str, ...] = static(default=())
    # About how many times longer a run would have to be. It is ∞ where length is not the fault.
    _shortfall: float | None = None

    def __bool__(self) -> bool:
        return bool(np.all(self.converged))

    def __repr__(self) -> str:
        if isinstance(self.converged, np.ndarray) and self.converged.ndim == 1:
            count = f"{np.count_nonzero(self.converged):,} of {len(self.converged):,} data sets have converged."
            return "\n".join([count, *(f"- {reason}" for reason in self.reasons)])
        if not isinstance(self.converged, bool | np.bool_):
            return f"Convergence(converged={self.converged!r})"
        if self.converged:
            return f"Converged: R-hat ≤ {MAX_RHAT}, ESS ≥ {MIN_ESS}, and no chain is frozen or apart from the rest."
        return "\n".join(["Not converged.", *(f"- {reason}" for reason in self.reasons)])


class Mixing(NamedTuple):
    """For each data set: whether its chains have ``mixed``, and if not, how many times as long they must run.

    ``ess`` is the least of any component. They are ``apart`` if they have settled in separate regions.
    """

    mixed: Any
    shortfall: Any
    ess: Any
    apart: Any


@jax.jit
def _check_traced(arrays: list[Array], superchains: Superchains | None) -> Convergence:
    components = Components({str(index): array for index, array in enumerate(arrays)})
    return Convergence(examine(components, superchains, thin=False).converged[0])


def check_each(
    arrays: Mapping[str, Any], superchains: Any, circular: Iterable[str], exactly: bool = False, bulk_goal: float = 0
) -> Mixing:
    """With a ``bulk_goal``, the ESS is the bulk one.

    Unless it is wanted ``exactly``, an ESS that is clearly above its limit and that goal may be of thinned draws.
    """

    def judge(components: Components) -> Mixing:
        found = examine(components, as_superchains(superchains, components.num_chains), not exactly, bulk_goal)
        finite, varies, figures, _ = found.findings
        ess = np.select([~finite, ~varies], [np.nan, np.inf], figures.ess_bulk if bulk_goal else figures.ess)
        apart = components.by_set(found.faults.regions).any(1)
        return Mixing(found.converged, found.shortfall, components.by_set(ess).min(1), apart)

    return in_groups(arrays, circular, judge)


def explained(converged: Any, reasons_of: Callable[[int], Sequence[str]]) -> Convergence:
    """The verdict on a batch, with the reasons of the first few data sets that have not converged."""
    failed = np.flatnonzero(~converged)[:_EXPLAINED].tolist()
    return Convergence(converged, tuple(f"Data set {k}: {' '.join(reasons_of(k)[:2])}" for k in failed))


@entry_point
def check(
    arrays: Mapping[str, ArrayLike],
    superchains: int | ArrayLike | None = None,
    *,
    circular: Iterable[str] = (),
    batched: bool | None = None,
) -> Convergence:
    """Whether the chains behind a mapping of (chain, draw, ...) arrays have converged, and the reasons if not.

    They have if every value is finite, R-hat ≤ 1.01 for both location and spread, bulk and tail ESS ≥ 400, and no chain
    is frozen or keeps to a region of its own. The figures are those of :func:`summary`.

    ``superchains``, a number of contiguous groups or one integer per chain, selects nested R-hat, which suits many
    short chains. The chains of a superchain must share one start. ``circular`` names angles in radians. Under a trace,
    ``converged`` is traced and there are no reasons. With ``batched``, which is the default for the draws of a batch,
    the arrays have an axis of data sets in front, and so has ``converged``.

    A float component that never moves is frozen. An integer one is not, unless nothing moves at all. A single chain
    counts as frozen or as a straggler only if the others make that implausible, with a chance below 0.001 over all
    chains and components. So short Metropolis chains and rare discrete states raise no alarm. Regions, stragglers and a
    frozen chain of a discrete variable need 10 or more draws in a chain. Each kind of fault gets one reason, about the
    component where it is worst.

    >>> x = np.random.default_rng(0).normal(size=(4, 1000))
    >>> jb.diagnostics.check({"x": x}).converged
    True
    >>> x[2] = 0.1
    >>> jb.diagnostics.check({"x": x})
    Not converged.
    - Chain 2 is frozen: it never moves in x, ...
    """
    if is_batch(arrays, batched):
        arrays, circular = dict(arrays), [circular] if isinstance(circular, str) else list(circular)
        one = functools.partial(check, superchains=superchains, circular=circular)
        if tracing():
            return jax.vmap(one)(arrays)
        converged = check_each(arrays, superchains, circular).mixed
        return explained(converged, lambda k: one({name: np.asarray(x)[k] for name, x in arrays.items()}).reasons)
    components = Components(arrays, circular)
    groups = as_superchains(superchains, components.num_chains)
    if tracing():
        return _check_traced(jax.lax.stop_gradient(list(components.arrays.values())), groups)
    found = examine(components, groups, thin=True)
    return Convergence(True) if found.converged[0] else Convergence(False, explain(found), float(found.shortfall[0]))
