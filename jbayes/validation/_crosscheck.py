"""Checking draws against NumPyro's NUTS."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jbayes._core.inputs import as_count, require_finite
from jbayes._core.memory import require_memory
from jbayes._core.precision import entry_point, tracing
from jbayes._core.records import format_table, record, static
from jbayes._core.variates import as_key, fold_in
from jbayes.diagnostics import Components, check
from jbayes.errors import DataError, MemoryLimitError, ModelError
from jbayes.models import Batch, Target, latent_arrays, latent_size, leading_shape
from jbayes.sampling import Draws
from jbayes.validation._compare import SCALE, SHIFT, STATISTICS, Comparison, compare, is_constant
from jbayes.validation._members import sample_of
from jbayes.validation._nuts import Sampler
from jbayes.validation._space import space_of

if TYPE_CHECKING:
    import pandas as pd
    from jaxtyping import Array, ArrayLike

Verdict = Literal["agrees", "disagrees", "inconclusive"]
Restate = Callable[[dict[str, Any]], dict[str, Any]]

_NUM_CHAINS, _NUM_WARMUP, _NUM_DRAWS = 12, 250, 750
# The target acceptance rate and the thinning of each attempt.
_ATTEMPTS = ((0.85, 1), (0.95, 2), (0.99, 3))
# Above this fraction of divergent transitions, NUTS is no reference.
_DIVERGENT = 1e-3
# Chains that are too short to decide go on to about this ESS, which resolves heavy tails too, but only so far.
_AMPLE_ESS, _MOST_GROWTH = 5000, 8
_SHOWN_REASONS, _SHOWN_ROWS = 3, 20
_WORDS = dict(zip(STATISTICS, ("mean", "sd", "5% quantile", "median", "95% quantile"), strict=True))


@record
class Crosscheck:
    """How draws compare with NUTS.

    ``table`` has a row for each component. For each of ``mean``, ``sd``, ``q5``, ``median`` and ``q95`` it has the
    draws' value, NUTS's (``nuts_mean``), and their difference in Monte Carlo errors (``z_mean``). ``heavy_tails`` marks
    rows whose ``z_mean`` and ``z_sd`` come from clipped values. ``threshold`` is about the |z| that counts as a
    difference, and ``divergences`` is the number of divergent transitions in the NUTS run that was used.
    """

    table: pd.DataFrame
    verdict: Verdict = static()
    reasons: tuple[str, ...] = static()
    threshold: float = static()
    divergences: int = static()

    @property
    def agrees(self) -> bool:
        """True only for agreement: false for an inconclusive check too."""
        return self.verdict == "agrees"

    def __bool__(self) -> bool:
        return self.agrees

    def __repr__(self) -> str:
        table = self.table
        largest = table[[f"z_{name}" for name in STATISTICS]].abs().max(axis=1).to_numpy()
        headline = f"Cross-check with NUTS: {self.verdict}."
        if self.agrees:
            headline += (
                f" The largest of {len(table) * len(STATISTICS)} differences is {largest.max():.1f} Monte Carlo errors"
                f" (limit {self.threshold:.1f})."
            )
        order = np.argsort(-largest, kind="stable") if len(table) > _SHOWN_ROWS else range(len(table))
        values = table[["mean", "nuts_mean", "sd", "nuts_sd"]].to_numpy()
        rows = ((table.index[k], *values[k], f"{largest[k]:.1f}") for k in order)
        body = format_table(["", "mean", "NUTS mean", "sd", "NUTS sd", "max |z|"], rows, _SHOWN_ROWS)
        return "\n".join([headline, *(f"- {reason}" for reason in self.reasons), body])


def _latent_draws(target: Target, draws: Mapping[str, ArrayLike]) -> dict[str, Any]:
    if not isinstance(target, Target):
        raise ModelError(f"target must be a Target, not {type(target).__name__}. Call model.condition(...) first.")
    if not latent_size(target):
        raise ModelError("The target has no latent variable, so there is nothing to check.")
    arrays = latent_arrays(target, draws, "draws")
    leading = leading_shape(target, arrays)
    for name, array in arrays.items():
        if len(leading) != 2 or 0 in leading:
            wanted = ", ".join(["chain", "draw", *map(str, target.variables[name].shape)])
            raise DataError(f"{name} has shape {array.shape}, but its draws must have shape ({wanted}). Reshape them.")
        require_finite(name, array)
    return {name: np.asarray(x, int) if target.variables[name].discrete else x for name, x in arrays.items()}


def _faults_of_nuts(reference: Components, size: int) -> list[str]:
    """Why NUTS has not converged. Components that a constraint fixes, or all but fixes, are passed over."""
    x, names = reference.take(0, reference.count), reference.names()
    with np.errstate(invalid="ignore"):
        varying = np.flatnonzero(~is_constant(x) | ~np.isfinite(x).all((1, 2)))
    if np.sum(~reference.discrete[varying]) < size:
        return ["NUTS does not move. Check that the log density has a finite gradient."]
    arrays = {names[k]: x[k].astype(int) if reference.discrete[k] else x[k] for k in varying}
    return [f"NUTS has not converged. {reason}" for reason in check(arrays).reasons[:2]] if arrays else []


def _differences(found: Comparison, names: list[str], excess: np.ndarray) -> list[str]:
    """A sentence for each of the components that differ most."""
    differing = [k for k in np.argsort(-excess.max(1)) if excess[k].max() > 1]
    reasons = []
    for k in differing[:_SHOWN_REASONS]:
        # The mean and the sd say more than a quantile does.
        j = int(np.argmax(excess[k, :2] if excess[k, :2].max() > 1 else excess[k]))
        reasons.append(
            f"The {_WORDS[STATISTICS[j]]} of {names[k]} is {found.ours[k, j]:.5g}, against {found.theirs[k, j]:.5g} "
            f"from NUTS: {abs(found.z[k, j]):.1f} Monte Carlo errors apart (limit {found.limit[k, j]:.1f})."
        )
    if len(differing) > _SHOWN_REASONS:
        reasons.append(f"In all, {len(differing)} of {len(names)} components differ.")
    return reasons


def _lack_of_power(found: Comparison, names: list[str]) -> str:
    k = int(np.argmax(found.unresolved))
    error = f"a shift of {SHIFT} sd" if found.shift[k] > SHIFT else f"a {SCALE:.0%} error in the sd"
    remedy = "Take more draws, or mix them better" if found.ess[k] <= found.their_ess[k] else "Raise num_draws"
    return (
        f"No difference shows, but {error} of {names[k]} cannot be ruled out: the effective sample size is "
        f"{math.floor(found.ess[k]):,} in the draws and {math.floor(found.their_ess[k]):,} in NUTS. {remedy}."
    )


def _judge(found: Comparison, names: list[str], faults: list[str], divergences: int) -> tuple[Verdict, list[str]]:
    if faults:
        return "inconclusive", faults
    excess = np.nan_to_num(np.abs(found.z) / found.limit, nan=0)
    if excess.max() > 1:
        # Even rare divergences can keep NUTS out of a little of the posterior, which may explain a slight difference.
        if divergences and excess.max() < 2:
            doubt = f"NUTS diverged {divergences} times, so the fault may be its own. Reparameterise the model."
            return "inconclusive", [*_differences(found, names, excess), doubt]
        return "disagrees", _differences(found, names, excess)
    if found.unresolved.max() > 1:
        return "inconclusive", [_lack_of_power(found, names)]
    return "agrees", []


def _table(found: Comparison, names: list[str]) -> pd.DataFrame:
    import pandas as pd

    sides = {"": found.ours, "nuts_": found.theirs, "z_": found.z}
    columns = {prefix + name: side[:, j] for j, name in enumerate(STATISTICS) for prefix, side in sides.items()}
    return pd.DataFrame({**columns, "heavy_tails": found.heavy}, index=names)


@entry_point
def crosscheck(
    key: Array,
    target: Target | Batch,
    draws: Mapping[str, ArrayLike],
    *,
    num_worst: int = 3,
    num_random: int = 3,
    num_chains: int = _NUM_CHAINS,
    num_warmup: int = _NUM_WARMUP,
    num_draws: int = _NUM_DRAWS,
) -> Crosscheck:
    """Compare ``draws`` of the latent variables, shaped (chain, draw, ...), with NumPyro's NUTS on the same target.

    The verdict is "disagrees" if a mean, sd or quantile differs by more than Monte Carlo error allows, and "agrees" if
    none does and a shift of 0.2 sd and a 20% error in the sd are ruled out for every component. It is "inconclusive" if
    the draws are too few for that, or if NUTS diverges or does not converge. The keywords size the NUTS run.
    Discrete variables are sampled between its steps by NumPyro's ``DiscreteHMCGibbs``. If a converged result of
    ``jb.sample`` is too short to decide, the check runs its chains on, and says so.

    Of a batch, it checks the ``num_worst`` data sets with the lowest ESS, unconverged ones first, and ``num_random``
    others. The verdict is the worst of theirs, and the table is indexed by data set and component.

    A third of NUTS's chains start around the draws, and the rest at dispersed starts. Chains in modes of comparable
    mass stay apart, which is inconclusive. So is a difference of under twice its limit where NUTS had a few
    divergences. If NUTS falls short it runs again, up to twice, for longer and with smaller steps. Quantiles are
    compared by the share of draws above NUTS's, and angles on the circle. Derived quantities are passed over, and
    ``draws`` is not changed.

    Discrete entries may have 20,000 states in all, and may not be tied together as a multinomial's are. An unbounded
    count is enumerated over twice the range of the draws. The check cannot be traced.

    >>> target = jb.Model(p=dist.Beta(1.0, 1.0), y=lambda p: dist.Binomial(10, p)).condition(y=3)
    >>> exact = np.random.default_rng(0).beta(4, 8, size=(4, 1000))
    >>> jb.crosscheck(jax.random.key(0), target, {"p": exact}).verdict
    'agrees'
    >>> jb.crosscheck(jax.random.key(0), target, {"p": exact + 0.03}).verdict
    'disagrees'
    """
    if tracing():
        raise DataError("crosscheck decides on the host whether to run again, so it cannot be traced. Call it eagerly.")
    key, lengths = as_key(key), (as_count("num_chains", num_chains, 3), as_count("num_warmup", num_warmup, 20))
    num_draws = as_count("num_draws", num_draws, 10)
    if not isinstance(target, Batch):
        return _check(key, target, draws, lengths, num_draws)
    chosen = sample_of(key, target, draws, as_count("num_worst", num_worst), as_count("num_random", num_random))
    checks = {k: _check(fold_in(key, k), member, own, lengths, num_draws) for k, (member, own) in chosen.items()}
    return _together(target, checks)


@entry_point
def crosscheck_restated(key: Array, target: Target, draws: Mapping[str, ArrayLike], restate: Restate) -> Crosscheck:
    """:func:`crosscheck` of one target, on the quantities that ``restate`` makes of each sampler's draws."""
    return _check(as_key(key), target, draws, (_NUM_CHAINS, _NUM_WARMUP), _NUM_DRAWS, restate)


def _together(batch: Batch, checks: dict[int, Crosscheck]) -> Crosscheck:
    import pandas as pd

    order = sorted(checks, key=lambda k: ["disagrees", "inconclusive", "agrees"].index(checks[k].verdict))
    reasons = tuple(f"In {batch._name(k)}: {reason}" for k in order for reason in checks[k].reasons)
    rows = [(batch.labels[k], name) for k, found in checks.items() for name in found.table.index]
    table = pd.concat([found.table for found in checks.values()])
    table.index = pd.MultiIndex.from_tuples(rows, names=["data set", "component"])
    threshold, divergences = max(c.threshold for c in checks.values()), sum(c.divergences for c in checks.values())
    return Crosscheck(table, checks[order[0]].verdict, reasons, threshold, divergences)


def _extended(draws: Any, length: int, found: Comparison) -> Draws | None:
    """The same chains, run on from this length, if they can be and if their ESS leaves some error unresolved."""
    ess = found.ess[found.unresolved > 1].min(initial=np.inf)
    if isinstance(draws, Draws) and draws.converged and ess < _AMPLE_ESS:
        with contextlib.suppress(DataError, MemoryLimitError):
            return draws.extend(length * (min(math.ceil(_AMPLE_ESS / ess), _MOST_GROWTH) - 1), progress=False)
    return None


def _check(
    key: Array, target: Target, draws: Any, lengths: tuple[int, int], num_draws: int, restate: Restate = dict
) -> Crosscheck:
    arrays = _latent_draws(target, draws)
    angles = [name for name in arrays if target.variables[name].circular]
    ours = Components(restate(arrays), angles)
    require_memory(32 * lengths[0] * num_draws * ours.count, "The NUTS run", "Lower num_chains or num_draws.")

    space = space_of(target, arrays)
    sampler, names = Sampler(key, space, arrays, *lengths, num_draws), ours.names()
    notes: list[str] = []
    for acceptance, thin in _ATTEMPTS:
        values, divergences = sampler.sample(acceptance, thin)
        latent = {name: values[name] for name in arrays}
        reference = Components(restate(latent), angles)
        faults = _faults_of_nuts(Components(latent, angles), space.dimension)
        if divergences > _DIVERGENT * reference.length * thin:
            faults.insert(
                0,
                f"NUTS diverged in {divergences / (reference.length * thin):.1%} of its transitions, even at a target "
                f"acceptance rate of {acceptance}. Reparameterise the model, and declare any bound as a support.",
            )
        found = compare(ours, reference)
        undecided = not faults and _judge(found, names, faults, divergences)[0] == "inconclusive"
        if undecided and not notes and (longer := _extended(draws, ours.num_draws, found)) is not None:
            given, ours = ours.num_draws, Components(restate(_latent_draws(target, longer)), angles)
            notes.append(
                f"{given:,} draws of each chain were too few to decide, so they went on to {ours.num_draws:,}."
            )
            found = compare(ours, reference)
        verdict, reasons = _judge(found, names, faults, divergences)
        nuts_too_short = ((found.unresolved > 1) & (found.their_ess < found.ess)).any()
        if not (faults or divergences or (verdict == "inconclusive" and nuts_too_short)):
            break
    return Crosscheck(_table(found, names), verdict, (*reasons, *notes), float(np.median(found.limit)), divergences)
