"""``jb.sample``."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm.auto import tqdm

from jbayes import diagnostics, mcmc
from jbayes._numerics import variates
from jbayes._numerics.inputs import as_count, warn
from jbayes._numerics.pieces import require_memory
from jbayes._numerics.precision import entry_point, float_dtype, tracing
from jbayes.errors import ConvergenceWarning, DataError, ModelError
from jbayes.mcmc._runner import Lengths, run_eagerly, run_traced
from jbayes.models import Target
from jbayes.models._evaluate import working_bytes
from jbayes.models._program import Values
from jbayes.planner._plan import plan, require_latent
from jbayes.sampling._draws import Draws, free_entries
from jbayes.sampling._starts import chains_in, default_starts, given_starts, superchains_for

if TYPE_CHECKING:
    from jaxtyping import Array

DEFAULT_CHAINS = 128
DEFAULT_DRAWS = 500
# Steps are numbered with 32 bits.
_MAX_STEPS = 2**31 - 1

# From a key, the number of chains and each chain's superchain, the start of each chain.
Starter = Callable[["Array", int, np.ndarray | None], dict[str, Any]]


@entry_point
def sample(
    key: Array,
    target: Target,
    *,
    kernel: mcmc.Kernel | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int = DEFAULT_DRAWS,
    thin: int | None = None,
    init: Values | None = None,
    progress: bool | None = None,
    dtype: Any = None,
) -> Draws:
    """Draw from the posterior with many chains on all cores and devices, and warn if they have not converged.

    Args:
        key: A JAX random key. The same key and settings give the same draws on the same hardware.
        target: From ``model.condition``, ``jb.from_numpyro`` or ``jb.from_log_density``.
        kernel: From ``jb.mcmc``. By default ``jb.plan(target)``.
        num_chains: By default 128, or as many as ``init`` has starts.
        num_warmup: Steps that tune the kernel and are thrown away. By default as many as suit the kernel.
        num_draws: Draws kept from each chain.
        thin: Steps for each kept draw. By default as many as suit the kernel.
        init: A value for each latent variable, for all chains or with a leading axis of chains. It is used as it is.
            By default the starts are dispersed.
        progress: Whether to show a progress bar on stderr. By default one appears on a terminal after a second.
        dtype: ``np.float32`` to compute in single precision.

    >>> model = jb.Model(p=dist.Beta(1.0, 1.0), y=lambda p: dist.Binomial(8, p))
    >>> draws = jb.sample(jax.random.key(0), model.condition(y=6))
    >>> draws["p"].shape, draws.converged, round(float(draws["p"].mean()), 1)
    ((128, 500), True, 0.7)
    """
    require_latent(target, "sample")
    if kernel is not None and not isinstance(kernel, mcmc.Kernel):
        raise ModelError(f"kernel must be a kernel, such as jb.mcmc.random_walk(), not {kernel!r:.60}.")
    if num_chains is None:
        num_chains = (None if init is None else chains_in(target, init)) or DEFAULT_CHAINS

    def starter(key: Array, count: int, superchains: np.ndarray | None) -> dict[str, Any]:
        return default_starts(key, target, count, superchains) if init is None else given_starts(target, init, count)

    counts: dict[str, Any] = dict(num_chains=num_chains, num_warmup=num_warmup, num_draws=num_draws, thin=thin)
    kernel = plan(target, dtype=dtype) if kernel is None else kernel
    return run_chains(key, target, kernel, starter, **counts, progress=progress, nested=init is None)


def run_chains(
    key: Array,
    target: Target,
    kernel: mcmc.Kernel,
    starter: Starter,
    *,
    num_chains: int,
    num_warmup: int | None,
    num_draws: int,
    thin: int | None,
    progress: bool | None,
    nested: bool = True,
    reads_target: bool = True,
) -> Draws:
    """Check the settings, run the chains and judge them.

    ``nested`` says that ``starter`` honours superchains. A kernel that holds its own statistics in place of the data
    has ``reads_target=False``, and the data then stay where they are.
    """
    schedule, num_chains = kernel.schedule(target), as_count("num_chains", num_chains, 1)
    lengths = Lengths(
        as_count("num_warmup", schedule.num_warmup if num_warmup is None else num_warmup),
        as_count("num_draws", num_draws, 1),
        as_count("thin", schedule.thin if thin is None else thin, 1),
    )
    size = sum(target.variables[name].size for name in target.latent)
    require_memory(
        num_chains * (lengths.num_draws + 16) * max(size, 1) * float_dtype().itemsize,
        f"{num_chains:,} chains × {lengths.num_draws:,} draws × {size:,} parameters",
        "Use fewer chains, keep fewer draws and raise thin to take as many steps, or pass dtype=np.float32.",
    )
    if lengths.total > _MAX_STEPS:
        raise DataError(f"A chain may take {_MAX_STEPS:,} steps, not {lengths.total:,}. Use more chains instead.")
    superchains = superchains_for(num_chains) if nested else None
    start_key, run_key = variates.split(variates.as_key(key))
    starts = starter(start_key, num_chains, superchains)
    kernel = kernel.prepare(target)
    seen = target if reads_target else Target(target.program)
    if tracing():
        result = run_traced(run_key, kernel, seen, starts, lengths)
    else:
        chain_bytes = schedule.work * float_dtype().itemsize if schedule.work else working_bytes(target)
        hidden = not sys.stderr.isatty() if progress is None else not progress
        with tqdm(total=lengths.total, unit="step", desc="Sampling", disable=hidden, delay=progress is None) as bar:
            result = run_eagerly(run_key, kernel, seen, starts, lengths, chain_bytes, bar.update)

    free = free_entries(target, result.draws)
    circular = tuple(name for name in free if target.variables[name].circular)
    convergence = diagnostics.check(free, superchains, circular=circular)
    if not tracing() and not convergence.converged:
        warn(" ".join(["The chains have not converged.", *convergence.reasons]), ConvergenceWarning)
    names = tuple(name for name, variable in target.variables.items() if variable.role in ("latent", "derived"))
    return Draws(result.draws, target, convergence, *result[1:], superchains, names, circular)
