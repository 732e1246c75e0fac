"""What the runner is asked to do. One target is a batch of one."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jbayes._core import variates
from jbayes._core.memory import memory_limit
from jbayes._core.records import record, static
from jbayes.diagnostics import MIN_ESS
from jbayes.mcmc import Kernel
from jbayes.models import Batch, Bucket, Target, Values, member_of
from jbayes.planner import MANY_CHAINS, field_kernels, has_fixed_trajectories, kernels_for, only_saves_compiling, ready
from jbayes.sampling import _stopping
from jbayes.sampling._programs import Totals
from jbayes.sampling._settings import Settings
from jbayes.sampling._stopping import Stage, StoppingRule

if TYPE_CHECKING:
    from jaxtyping import Array

# Without max_draws, min_ess may keep this many times the first draws.
_MOST_DRAWS_FOR_ESS = 100
# A field's kernel starts the field afresh, so a shorter warm-up would not use given starts as they are.
_LEAST_WARMUP = 100


@record
class ResumeState:
    """How the chains of a finished run go on. ``key`` holds a key's two words, and a ``kernel`` of None is the plan.

    ``thin`` and ``num_warmup`` are None for the kernel's own, and are multiplied by ``factor`` and ``warmup``. Those,
    whether the ``shortcut`` or ``nuts`` served, and the ``retries`` with smaller steps are per data set in a batch. If
    any has missed a mode, ``missed`` holds a flag for each, and starts in those modes. ``carries`` are the states of
    shards of ``size`` chains before the step ``next_step``. They and the kernel are not saved.
    """

    key: Any
    factor: Any
    shortcut: Any
    retries: Any
    warmup: Any
    nuts: Any
    num_warmup: int | None = static()
    thin: int | None = static()
    dtype: str = static()
    missed: tuple[Any, Values] | None = None
    kernel: Kernel | None = None
    carries: list[Any] | None = None
    size: int = static(default=0)
    next_step: int = static(default=0)


# The fields of a resume state that say how each data set was served.
SERVED_BY = "factor", "shortcut", "retries", "warmup", "nuts"


class Earlier(NamedTuple):
    """The run that a job extends."""

    draws: Values
    totals: Totals
    converged: np.ndarray
    state: ResumeState


def tries_shortcut(shortcut: Kernel | None, settings: Settings, num_chains: int, num_draws: int) -> bool:
    """Whether one target does. A shortcut is wasted on a run that is too short to converge."""
    if only_saves_compiling(shortcut):
        suits = settings.num_warmup is None and num_chains < MANY_CHAINS
    else:
        suits = settings.num_warmup is None or settings.num_warmup >= _LEAST_WARMUP
    return suits and num_chains * num_draws >= _stopping.DEFAULT_ESS


@dataclasses.dataclass(frozen=True)
class Job:
    """All arrays lead with (data set, chain). The data sets of a batch find their own ``starts`` if there are none.
    Those of one target may be put off as a function, so that its programs compile meanwhile.

    ``dispersed`` says that jbayes chose the first starts, and so may move the chains. ``num_draws`` includes any
    ``earlier`` ones. A ``quiet`` job is a step of other work, so Ctrl-C raises. Its results may take ``memory`` bytes.
    """

    key: Array
    target: Target | Batch
    kernel: Kernel
    settings: Settings
    num_chains: int
    num_draws: int
    superchains: Any
    starts: Values | Callable[[], Values] | None
    dispersed: bool
    earlier: Earlier | None = None
    quiet: bool = False
    memory: float = dataclasses.field(default_factory=memory_limit)

    @property
    def lone(self) -> bool:
        """Whether there is one target, which has all cores to itself and whose draws may grow."""
        return not isinstance(self.target, Batch)

    @functools.cached_property
    def buckets(self) -> tuple[Bucket, ...]:
        return self.target._buckets if isinstance(self.target, Batch) else (Bucket(self.target, {}, np.arange(1)),)

    @functools.cached_property
    def skipped(self) -> np.ndarray:
        """For each data set, whether it is bad."""
        if self.earlier:
            return self.earlier.totals.steps[:, 0] == 0
        batch: Any = self.target
        return np.zeros(1, bool) if self.lone else np.isin(np.arange(len(batch)), list(batch.faults))

    @property
    def num_earlier(self) -> int:
        return next(iter(self.earlier.draws.values())).shape[2] if self.earlier else 0

    def tries(self, shortcut: Kernel | None) -> bool:
        """Those of a batch go straight to a mode, and so would not use given starts as they are."""
        if self.earlier or not self.lone:
            return bool(self.earlier) or self.dispersed
        return tries_shortcut(shortcut, self.settings, self.num_chains, self.num_draws)

    @functools.cached_property
    def shortcut(self) -> Kernel | None:
        last = self.buckets[-1]
        return kernels_for(self.kernel, last.member(0), last.each)[0]

    @property
    def samples_field(self) -> bool:
        """Whether its shortcut is a latent Gaussian field's, which few plans could replace."""
        return bool(field_kernels(self.shortcut))

    @functools.cached_property
    def affordable_draws(self) -> int:
        """The most draws of each chain, if old and new ones are both to be held for a moment."""
        each = self.settings.result_bytes(member_of(self.target), self.num_chains, self.num_draws) / self.num_draws
        return int(self.memory / 2 // (len(self.skipped) * each))

    @functools.cached_property
    def rule(self) -> StoppingRule:
        """What the user has set is obeyed, and what is left to jbayes may grow."""
        settings, first = self.settings, Stage(True, 1, 1, self.num_draws, self.num_earlier)
        if self.earlier:
            return StoppingRule(first, final=True)
        warmup, draws, thin = (given is None for given in (settings.num_warmup, settings.num_draws, settings.thin))
        total, member = self.num_chains * self.num_draws, member_of(self.target)
        # Running sums cannot grow, and no thinning makes too few draws converge.
        grows, thins = self.lone and {*member.latent} <= {*settings.kept(member)}, thin and total >= MIN_ESS
        ess, most_draws = settings.min_ess or (_stopping.DEFAULT_ESS if self.lone and draws else 0), 0
        if grows and settings.min_ess:
            most_draws = settings.max_draws or _MOST_DRAWS_FOR_ESS * self.num_draws
        elif grows and draws and not thin:
            most_draws = _stopping.LONGEST_BATCH_RUN * self.num_draws
        longest = _stopping.LONGEST_RUN if self.lone and not self.quiet else _stopping.LONGEST_BATCH_RUN
        return StoppingRule(
            first,
            ess,
            most_draws=min(most_draws, self.affordable_draws),
            grow_to_converge=not settings.min_ess,
            most_thin=longest if thins and (warmup or draws) else 1,
            least_thinning=_stopping.LEAST_THINNING if grows else _stopping.MOST_THINNING,
            most_warmup=_stopping.LONGEST_WARMUP if warmup and total >= MIN_ESS else 1,
            may_retry=settings.num_warmup != 0,
            may_move=self.dispersed,
            may_use_nuts=self.lone and not self.quiet and has_fixed_trajectories(self.kernel),
            thin_for_ess=ess < total and not most_draws,
            # The plan of one target has yet to compile, which takes longer than many runs of a small model.
            patience=_stopping.FAILED_WARMUP if self.lone else _stopping.BY_CHANCE,
            persists=self.samples_field,
        )


def extension(target: Target | Batch, settings: Settings, superchains: Any, earlier: Earlier, more: int) -> Job:
    """The job that adds ``more`` draws to each chain of an earlier run."""
    member, state = member_of(target), earlier.state
    num_sets, count, made = next(iter(earlier.draws.values())).shape[:3]
    # The old draws are held twice.
    settings.require_room(member, count, 2 * made + more, None if member is target else num_sets)
    key = variates.fold_in(variates.as_key(state.key), 2**32 - made)
    last, kernel = {name: earlier.draws[name][:, :, -1] for name in member.latent}, ready(state.kernel, target)
    return Job(key, target, kernel, settings, count, made + more, superchains, last, False, earlier)
