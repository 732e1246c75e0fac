"""The verdict on a run."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jbayes._core.precision import array_module, entry_point, tracing
from jbayes._core.records import record, static
from jbayes.diagnostics._components import Components, in_groups, is_batch
from jbayes.diagnostics._ess import MIN_ESS, has_ess
from jbayes.diagnostics._figures import Figures, exact_figures
from jbayes.diagnostics._reasons import Faults, Findings, explain
from jbayes.diagnostics._rhat import MAX_RHAT, Superchains, as_superchains, has_rhat, rhat_shortfall
from jbayes.diagnostics._screen import Screen, screen

if TYPE_CHECKING:
    from jaxtyping import Array, ArrayLike, Bool

# Ranking this many numbers takes a few milliseconds, so a smaller input is never judged by estimates.
_SMALL_INPUT = 1 << 15
# With fewer values of a component than this, its batch means are too short or too few to estimate ESS.
_SMALL_COMPONENT = 2000
# Thinning leaves at least these many draws: few enough to be cheap, and enough for a good run to pass clearly.
_THINNED_CHAIN, _THINNED_SUPERCHAIN, _THINNED_COMPONENT = 32, 800, 1 << 13
# An estimate of bulk ESS is right to this factor, so one that is nearer to a goal gives way to the exact figure.
_NEAR = 1.5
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


def _faults(components: Components, found: Screen, figures: Figures, finite: Any, nested: bool) -> Faults:
    chains, draws = components.num_chains, components.num_draws
    still = components.of_set(components.by_set(found.move_rate == 0 if draws > 1 else ~found.varies).all(1))
    frozen = finite & ((found.frozen.count > 0) | (still & (components.length > 1)))
    judged = finite & found.varies & ~(frozen & (found.move_rate == 0))
    rhat = judged & (figures.rhat > MAX_RHAT)
    return Faults(
        not_finite=~finite,
        frozen=frozen,
        # Split R-hat sees separate regions itself, so there the test only gives the cause.
        regions=judged & (found.separation > 0) & (rhat | nested),
        stragglers=judged & (found.stragglers.count > 0),
        rhat=rhat,
        ess=judged & (figures.ess < MIN_ESS),
        too_short=not has_ess(chains, draws) or not (nested or has_rhat(chains, draws)),
    )


def _converged(components: Components, faults: Faults) -> Any:
    """For each data set."""
    return ~components.by_set(functools.reduce(operator.or_, jax.tree.leaves(faults))).any(1)


def _is_small(components: Components) -> bool:
    return (
        components.length < _SMALL_COMPONENT
        or components.length * components.count <= _SMALL_INPUT * components.num_sets
    )


@jax.jit
def _check_traced(arrays: list[Array], superchains: Superchains | None) -> Convergence:
    components = Components({str(index): array for index, array in enumerate(arrays)})
    small, x = _is_small(components), components.take(0, components.count)
    found = screen(components, superchains, for_ess=not small)

    def exact() -> Figures:
        return exact_figures(x, superchains)[0]

    figures = exact() if small else jax.lax.cond(found.fails.any() | found.passes.all(), lambda: found.estimates, exact)
    finite = array_module().isfinite(x).all((1, 2))
    return Convergence(_converged(components, _faults(components, found, figures, finite, superchains is not None))[0])


def _examine(components: Components, superchains: Superchains | None, exactly: bool, bulk_goal: float = 0) -> Findings:
    """Screen every component, and rank those whose estimates leave the verdict, or the goal, in doubt."""
    exactly, nested = exactly or _is_small(components), superchains is not None
    found = screen(components, superchains, for_ess=not exactly)
    finite = np.array(found.readable)
    if not finite.all():
        # Overflow in the pass looks the same as a value that is not finite.
        finite[~finite] = components.map(lambda x: np.isfinite(x).all((1, 2)), np.flatnonzero(~finite).tolist())

    exact = finite & np.asarray(found.varies) & (exactly | ~(found.passes | found.fails))
    figures = jax.tree.map(lambda figure: np.where(exact, np.nan, figure).astype(float), found.estimates)
    if not exactly:
        # A failure stands whatever the doubtful components would show, and so does an ESS far short of the goal.
        far_short = components.by_set(found.varies & (figures.ess_bulk < bulk_goal / _NEAR)).any(1)
        exact |= finite & found.varies & (figures.ess_bulk < _NEAR * bulk_goal) & ~components.of_set(far_short)
        exact &= components.of_set(_converged(components, _faults(components, found, figures, finite, nested)))
    if exact.any():
        chosen = None if exact.all() else np.flatnonzero(exact).tolist()
        parts = components.map(lambda x: exact_figures(x, superchains)[0], chosen)
        for whole, part in zip(jax.tree.leaves(figures), jax.tree.leaves(parts), strict=True):
            whole[exact] = part
    return Findings(components, nested, _faults(components, found, figures, finite, nested), found, figures, exact)


def _shortfall(findings: Findings) -> np.ndarray:
    """For each data set. ESS grows in proportion to the length, and chains that have settled apart are far short."""
    faults, figures = findings.faults, findings.figures
    with np.errstate(all="ignore"):
        needs = (
            np.where(faults.not_finite | faults.too_short, np.inf, 1.0),
            np.where(faults.regions, 100.0, 1.0),
            np.where(faults.rhat, rhat_shortfall(figures.rhat), 1.0),
            np.where(faults.ess, MIN_ESS / figures.ess, 1.0),
        )
    return findings.components.by_set(np.max(needs, axis=0)).max(1)


def _quick_pass(components: Components, superchains: Superchains | None, exactly: bool, bulk_goal: float) -> np.ndarray:
    """The least ESS of each data set that is shown to have converged without the whole examination, or else NaN."""
    chains, sharing = components.num_chains, 1 if superchains is None else superchains.members.shape[1]
    stride = components.num_draws // max(_THINNED_CHAIN, _THINNED_SUPERCHAIN // sharing, _THINNED_COMPONENT // chains)
    ess: Any = np.full(components.count, np.nan)

    def by_ranks(x: Array) -> np.ndarray:
        figures, ranked = exact_figures(x, None)
        finite = np.isfinite(ranked.ordered[:, [0, -1]]).all(1)
        mixing = ((x[..., :-1] != x[..., 1:]).any(2) & (ranked.folded < 0).any((2, 3))).all(1)
        passes = finite & mixing & (figures.rhat <= MAX_RHAT) & (figures.ess >= MIN_ESS)
        return np.where(passes, figures.ess_bulk if bulk_goal else figures.ess, np.nan)

    if exactly or _is_small(components):
        # All is ranked anyway. Where that passes, and each chain moves and enters the central half, no screen can fail.
        if superchains is None and not components.discrete.any():
            ess = components.map(by_ranks)
    elif stride > 1:
        # Where every so many draws of long chains pass clearly, those in between could only add to the evidence.
        found = screen(components.thinned(stride), superchains)
        doubtful = found.hint | (found.separation > 0) | (found.stragglers.count > 0)
        passes = found.passes & ~doubtful & (found.estimates.ess_bulk > _NEAR * bulk_goal)
        if passes.all() and components.surely_finite():
            ess = (found.estimates.ess_bulk if bulk_goal else found.estimates.ess).astype(float)
    return components.by_set(ess).min(1)


def check_each(
    arrays: Mapping[str, Any], superchains: Any, circular: Iterable[str], exactly: bool = False, bulk_goal: float = 0
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each data set: whether it has converged, its shortfall, and its least ESS, which is exact on request.

    With a ``bulk_goal`` it is the least bulk ESS, and exact where a data set has converged and it is near that goal.
    """

    def judge(components: Components) -> tuple[Any, Any, Any]:
        groups = as_superchains(superchains, components.num_chains)
        ess = _quick_pass(components, groups, exactly, bulk_goal)
        converged, shortfall = np.ones(len(ess), bool), np.ones(len(ess))
        if (doubt := np.isnan(ess)).any():
            rest = components if doubt.all() else components.of_sets(doubt)
            findings = _examine(rest, groups, exactly, bulk_goal)
            converged[doubt], shortfall[doubt] = _converged(rest, findings.faults), _shortfall(findings)
            sizes, rough = (f.ess_bulk if bulk_goal else f.ess for f in (findings.figures, findings.screen.estimates))
            # A data set that has failed has only estimates of its doubtful components.
            known = np.where(np.isnan(sizes), rough, sizes)
            ess[doubt] = rest.by_set(np.where(findings.screen.varies, known, np.inf)).min(1)
        return converged, shortfall, ess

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
    is frozen or keeps to a region of its own. The time is linear in the number of draws, except for components near a
    limit, which get the figures of :func:`summary`.

    ``superchains``, a number of contiguous groups or one integer per chain, selects nested R-hat, which suits many
    short chains. The chains of a superchain must share one start. ``circular`` names angles in radians. Under a trace,
    ``converged`` is traced and there are no reasons. With ``batched``, which is the default for the draws of a batch,
    the arrays have an axis of data sets in front, and so has ``converged``.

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
        converged = check_each(arrays, superchains, circular)[0]
        return explained(converged, lambda k: one({name: np.asarray(x)[k] for name, x in arrays.items()}).reasons)
    components = Components(arrays, circular)
    groups = as_superchains(superchains, components.num_chains)
    if tracing():
        return _check_traced(jax.lax.stop_gradient(list(components.arrays.values())), groups)
    if not np.isnan(_quick_pass(components, groups, False, 0)[0]):
        return Convergence(True)
    findings = _examine(components, groups, False)
    if _converged(components, findings.faults)[0]:
        return Convergence(True)
    return Convergence(False, explain(findings), float(_shortfall(findings)[0]))
