"""``jb.sample``."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from jbayes import mcmc
from jbayes._core.precision import entry_point, float_dtype
from jbayes.errors import ModelError
from jbayes.models import Batch, Target, Values, member_of
from jbayes.planner import plan, ready, require_latent
from jbayes.sampling._batch import sample_batch
from jbayes.sampling._draws import Draws
from jbayes.sampling._run import run_chains
from jbayes.sampling._settings import Settings
from jbayes.sampling._starts import chains_in, starter_for

if TYPE_CHECKING:
    from jaxtyping import Array


@entry_point
def sample(
    key: Array,
    target: Target | Batch,
    *,
    kernel: mcmc.Kernel | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    thin: int | None = None,
    min_ess: float | None = None,
    max_draws: int | None = None,
    init: Values | None = None,
    keep: str | Iterable[str] | None = None,
    max_memory: float | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    distributed: bool = True,
    progress: bool | None = None,
    dtype: Any = None,
) -> Draws:
    """Draw from the posterior with many chains on all cores and devices, and warn if they have not converged.

    Chains move to any mode that a search finds beside theirs, and take smaller steps if they diverge. If you set
    neither ``num_warmup`` nor ``thin``, chains that have not converged go on with 4 times as much of both, and then
    with 16 times if that is likely to do. In a batch, each data set is tuned, judged and lengthened on its own. Ctrl-C
    ends the run with what was drawn.

    Args:
        key: A JAX random key. The same key and settings give the same draws on the same hardware.
        target: From ``model.condition``, ``jb.from_numpyro`` or ``jb.from_log_density``; or a batch.
        kernel: From ``jb.mcmc``. By default ``jb.plan(target)``.
        num_chains: By default as many as ``init`` has starts, or as suit the device and the size of the model;
            4 for each data set of a batch.
        num_warmup: Steps that tune the kernel and are thrown away. By default as many as suit the kernel.
        num_draws: Draws kept from each chain. By default 500, and 250 in a batch.
        thin: Steps for each kept draw. By default as many as suit the kernel.
        min_ess: Keep more draws until every component's bulk and tail ESS reach this.
        max_draws: The most draws of each chain that ``min_ess`` may keep. By default 100 times ``num_draws``.
        init: A value for each latent variable, for all chains or with a leading axis of chains. It is used as it is.
            In a batch it may lead with (data set, chain). By default the starts are dispersed.
        keep: The variables whose draws are kept. The other latent ones get running summaries. By default all are.
        max_memory: The bytes that work in progress may take, beside the data and the results. By default a quarter of
            the machine's memory, and at most half of each device's.
        checkpoint: A folder in which the run saves itself. The same call goes on from there.
        distributed: Whether processes that ``jax.distributed`` has joined share this call. All must then make it.
        progress: Whether to show a progress bar on stderr. By default one appears on a terminal after a second.
        dtype: ``np.float32`` to compute in single precision.

    >>> model = jb.Model(p=dist.Beta(1.0, 1.0), y=lambda p: dist.Binomial(8, p))
    >>> draws = jb.sample(jax.random.key(0), model.condition(y=6))
    >>> draws["p"].shape, draws.converged, round(float(draws["p"].mean()), 1)
    ((128, 500), True, 0.7)
    """
    require_latent(member_of(target), "sample")
    if kernel is not None and not isinstance(kernel, mcmc.Kernel):
        raise ModelError(f"kernel must be a kernel, such as jb.mcmc.random_walk(), not {kernel!r:.60}.")
    if num_chains is None and init is not None:
        num_chains = chains_in(target, init)
    sizes = num_chains, num_warmup, num_draws, thin, min_ess, max_draws
    settings = Settings(*sizes, keep, max_memory, checkpoint, distributed, progress)
    kernel = ready(kernel, target)
    if isinstance(target, Batch):
        return sample_batch(key, target, kernel, init, settings)
    return run_chains(key, target, kernel, starter_for(target, init), settings, nested=init is None)


def sample_quietly(key: Array, target: Target) -> Draws:
    """The default run as a step of other work: on this host, with no progress bar and no warning."""
    settings, kernel = Settings(distributed=False, progress=False), plan(target, dtype=float_dtype())
    return run_chains(key, target, kernel, starter_for(target, None), settings, nested=True, quiet=True)
