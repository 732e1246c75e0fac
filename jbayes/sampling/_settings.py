"""The size of a run: what the user asked for, and defaults that suit the kernel, the model and the device."""

from __future__ import annotations

import dataclasses
import math
import numbers
import os
from collections.abc import Iterable
from typing import Any

from jbayes._backend import worker_devices
from jbayes._core.inputs import as_count
from jbayes._core.memory import require_memory, working_limit
from jbayes._core.precision import float_dtype, tracing
from jbayes.diagnostics import POWERS, draws_to_pass, num_blocks
from jbayes.errors import DataError, MemoryLimitError
from jbayes.mcmc import Schedule
from jbayes.models import Target, latent_size, suggest, working_bytes
from jbayes.planner import graph_of, is_linear
from jbayes.sampling._programs import Lengths

# R-hat ≤ 1.01 takes about 100 effective draws in each chain, so with more chains a run would go far past its ESS.
# A large or costly model gets 8, since every chain has its own warm-up to pay for, and a data set of a batch gets 4.
_CHAINS, _FEWEST_CHAINS, _BATCH_CHAINS = 16, 8, 4
# Among more components than this, one nearly always fails R-hat in so many short chains.
_MANY_COMPONENTS = 50
# The draws of all chains, for one target and for each data set of a batch; and the fewest of each chain.
_ALL_DRAWS, _ALL_BATCH_DRAWS, _FEWEST_DRAWS = 4000, 1000, 250
# A batch's draws cannot grow, so it starts with this many for each effective one that min_ess asks for.
_DRAWS_PER_ESS = 2.5
# No thinning helps where even independent draws fail R-hat in one of many components. So there are enough that at most
# this share of a batch does, in multiples of the second figure.
_FALSE_ALARMS, _ROUND_DRAWS = 0.15, 50
# A run that is large from the start has up to this many chains, of this many draws.
_MANY_CHAINS, MANY_DRAWS = 128, 500
# The most numbers that one step of all default chains works through, and the most that their draws hold.
_MOST_WORK, _MOST_KEPT = 1 << 19, 1 << 26
# A model with a solver in it is taken to work through its numbers this many times.
_SOLVER_STEPS = 64
# Steps are numbered with 32 bits.
_MAX_STEPS = 2**31 - 1
# A step makes a few arrays of the size of its input, and a chain's state is worth a few draws.
_ARRAYS_IN_A_STEP, _DRAWS_IN_A_STATE = 8, 16


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of ``jb.sample``, with None for each default."""

    num_chains: int | None = None
    num_warmup: int | None = None
    num_draws: int | None = None
    thin: int | None = None
    min_ess: float | None = None
    max_draws: int | None = None
    keep: Any = None
    max_memory: float | None = None
    checkpoint: Any = None
    distributed: bool = True
    progress: bool | None = None

    def __post_init__(self) -> None:
        for name, least in (("num_chains", 1), ("num_warmup", 0), ("num_draws", 1), ("thin", 1), ("max_draws", 1)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_count(name, getattr(self, name), least))
        for name in ("min_ess", "max_memory"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
                raise DataError(f"{name} must be a positive number, not {value!r:.60}.")
        if self.keep is not None:
            single = isinstance(self.keep, str) or not isinstance(self.keep, Iterable)
            object.__setattr__(self, "keep", (self.keep,) if single else tuple(self.keep))
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise DataError(f"checkpoint must be the path of a folder, not {self.checkpoint!r:.60}.")
        if self.min_ess is None and self.max_draws is not None:
            raise DataError("max_draws only caps min_ess. Pass that too, or set num_draws.")
        if self.max_draws and self.num_draws and self.max_draws < self.num_draws:
            raise DataError(f"max_draws is {self.max_draws:,}, which is less than num_draws. Raise it.")
        if tracing() and self.min_ess is not None:
            raise DataError("min_ess decides the shape of the draws, so it cannot be traced. Set num_draws instead.")
        for name in ("keep", "max_memory", "checkpoint") if tracing() else ():
            if getattr(self, name) is not None:
                raise DataError(f"{name} needs the host between steps, so it cannot be traced. Leave it out.")

    def kept(self, target: Target) -> tuple[str, ...]:
        """The variables whose draws are stored. Sums of powers say nothing of an angle, so angles always are."""
        if self.keep is None:
            return target.latent
        known = [name for name, variable in target.variables.items() if variable.role in ("latent", "derived")]
        for name in self.keep:
            if name not in known:
                raise DataError(f"keep names {name!r}, which has no draws. {suggest(str(name), known)}")
        return tuple(name for name in known if name in self.keep or target.variables[name].circular)

    def shape(self, target: Target, schedule: Schedule, batched: bool = False) -> tuple[int, int]:
        """The numbers of chains and of first draws, for one target or for each data set of a batch."""
        if batched:
            chains = self.num_chains or _BATCH_CHAINS
            draws = max(_ALL_BATCH_DRAWS, _DRAWS_PER_ESS * (self.min_ess or 0)) / chains
            least = draws_to_pass(chains, latent_size(target), _FALSE_ALARMS)
            draws = max(draws, _ROUND_DRAWS * math.ceil(least / _ROUND_DRAWS))
        elif tracing():
            # A traced run cannot go on, so it is large from the start.
            chains, draws = self.num_chains or affordable_chains(target, schedule), MANY_DRAWS
        else:
            # Short chains are too few draws unless there are many.
            if (self.num_draws or self.max_draws or _FEWEST_DRAWS) < _FEWEST_DRAWS:
                most = _MANY_CHAINS
            else:
                most = _FEWEST_CHAINS if _needs_long_chains(target, schedule) else _CHAINS
            chains = self.num_chains or min(affordable_chains(target, schedule), most)
            draws = _ALL_DRAWS / chains
        count = max(_FEWEST_DRAWS, math.ceil(draws))
        return chains, self.num_draws or min(count, self.max_draws or count)

    def lengths(self, schedule: Schedule, num_draws: int, warmup: int = 1, thin: int = 1, taken: int = 0) -> Lengths:
        """With so many times the ``warmup`` and the ``thin``. Chains that have ``taken`` steps need no warm-up."""
        num_warmup = 0 if taken else schedule.num_warmup if self.num_warmup is None else self.num_warmup
        lengths = Lengths(warmup * num_warmup, num_draws, thin * (self.thin or schedule.thin))
        if (total := taken + lengths.total) > _MAX_STEPS:
            raise DataError(f"A chain may take {_MAX_STEPS:,} steps, not {total:,}. Use more chains instead.")
        return lengths

    def result_bytes(self, target: Target, chains: int, draws: int) -> int:
        """The size of one target's draws, running sums and states."""
        kept, variables = self.kept(target), target.variables
        stored, dropped = (
            sum(variables[name].size for name in names) for names in (kept, set(target.latent) - {*kept})
        )
        numbers = stored * draws + (stored + dropped) * _DRAWS_IN_A_STATE
        return chains * (
            max(numbers, draws) * float_dtype().itemsize + dropped * 8 * POWERS * num_blocks(chains, draws)
        )

    def require_room(self, target: Target, chains: int, draws: int, num_sets: int | None = None) -> None:
        size = sum(target.variables[name].size for name in {*target.latent, *self.kept(target)})
        sets = "" if num_sets is None else f"{num_sets:,} data sets × "
        require_memory(
            (num_sets or 1) * self.result_bytes(target, chains, draws),
            f"{sets}{chains:,} chains × {draws:,} draws × {size:,} parameters",
            "Name only the variables that you need in keep=, or keep=() for running summaries alone. Or use fewer "
            "chains, keep fewer draws and raise thin to take as many steps, or pass dtype=np.float32.",
        )

    def budget(self, least: int, what: str) -> float:
        """The bytes that work in progress may take, of which each worker needs ``least`` for ``what``."""
        budget = self.max_memory or working_limit()
        if (needed := least * len(worker_devices())) > budget:
            raise MemoryLimitError(
                f"{what} on each of {len(worker_devices())} core(s) or device(s) needs about {needed:,} bytes, over "
                f"the budget of {budget:,.0f}. Raise max_memory, pass dtype=np.float32, or use fewer rows."
            )
        return budget


def step_bytes(target: Target, schedule: Schedule) -> int:
    """The working memory of one step of one chain."""
    return _ARRAYS_IN_A_STEP * (schedule.work * float_dtype().itemsize if schedule.work else working_bytes(target))


def _needs_long_chains(target: Target, schedule: Schedule) -> bool:
    """Whether more chains would have to run as long as the fewest do. A linear model's exact updates mix at once."""
    return latent_size(target) > _MANY_COMPONENTS and not (schedule.work and is_linear(target))


def affordable_chains(target: Target, schedule: Schedule, most_work: int = _MOST_WORK) -> int:
    """How many chains cost little more than a few do: a power of two, from 8 to 128."""
    size, graph = latent_size(target), graph_of(target)
    work = (schedule.work or graph.work) * (_SOLVER_STEPS if graph.has_solver else 1)
    affordable = min(_MANY_CHAINS, most_work // work, _MOST_KEPT // (MANY_DRAWS * max(size, 1)))
    return 1 << (max(affordable, _FEWEST_CHAINS).bit_length() - 1)
