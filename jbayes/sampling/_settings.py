"""The size of a run: what the user asked for, and defaults that suit the kernel, the model and the device."""

from __future__ import annotations

import dataclasses
import math
import numbers

from jbayes._numerics.inputs import as_count
from jbayes._numerics.pieces import lanes, on_cpu, require_memory
from jbayes._numerics.precision import float_dtype, tracing
from jbayes.errors import DataError
from jbayes.mcmc._kernel import Schedule
from jbayes.mcmc._runner import Lengths

_DRAWS, _FEWEST_CHAINS = 500, 8
# The most chains, and the most numbers that one step of all of them works through, for a CPU and for an accelerator.
_CPU, _ACCELERATOR = (128, 1 << 19), (1024, 1 << 27)
# The default draws hold no more numbers than this, unless the fewest chains need more.
_MOST_KEPT = 1 << 26
# Steps are numbered with 32 bits.
_MAX_STEPS = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Settings:
    """The arguments of ``jb.sample``, with None for each default."""

    num_chains: int | None
    num_warmup: int | None
    num_draws: int | None
    thin: int | None
    min_ess: float | None
    max_draws: int | None
    progress: bool | None

    def __post_init__(self) -> None:
        for name, least in (("num_chains", 1), ("num_warmup", 0), ("num_draws", 1), ("thin", 1), ("max_draws", 1)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, as_count(name, getattr(self, name), least))
        if self.min_ess is None:
            if self.max_draws is not None:
                raise DataError("max_draws only caps min_ess. Pass that too, or set num_draws.")
        elif not isinstance(self.min_ess, numbers.Real) or not 0 < float(self.min_ess) < math.inf:
            raise DataError(f"min_ess must be a positive number, not {self.min_ess!r:.60}.")
        elif tracing():
            raise DataError("min_ess decides the shape of the draws, so it cannot be traced. Set num_draws instead.")
        elif self.max_draws and self.num_draws and self.max_draws < self.num_draws:
            raise DataError(f"max_draws is {self.max_draws:,}, which is less than num_draws. Raise it.")

    @property
    def may_lengthen(self) -> bool:
        return self.num_warmup is None and self.thin is None

    def resolve(self, schedule: Schedule, size: int, work: int) -> tuple[int, Lengths]:
        """The number of chains and their lengths, for ``size`` latent numbers and this ``work`` in a chain's step."""
        lengths = Lengths(
            schedule.num_warmup if self.num_warmup is None else self.num_warmup,
            self.num_draws or min(_DRAWS, self.max_draws or _DRAWS),
            self.thin or schedule.thin,
        )
        chains = self.num_chains or _default_chains(size, work)
        require_memory(
            chains * (lengths.num_draws + 16) * max(size, 1) * float_dtype().itemsize,
            f"{chains:,} chains × {lengths.num_draws:,} draws × {size:,} parameters",
            "Use fewer chains, keep fewer draws and raise thin to take as many steps, or pass dtype=np.float32.",
        )
        if lengths.total > _MAX_STEPS:
            raise DataError(f"A chain may take {_MAX_STEPS:,} steps, not {lengths.total:,}. Use more chains instead.")
        return chains, lengths


def _default_chains(size: int, work: int) -> int:
    """A power of two. Every chain has its own warm-up to pay for, so a costly model gets few."""
    most, budget = _CPU if on_cpu() else (limit * len(lanes()) for limit in _ACCELERATOR)
    affordable = min(most, budget // max(work, 1), _MOST_KEPT // (_DRAWS * max(size, 1)))
    return 1 << (max(affordable, _FEWEST_CHAINS).bit_length() - 1)
