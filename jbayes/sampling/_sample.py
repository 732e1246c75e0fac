"""``jb.sample``."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import jax

from jbayes import mcmc
from jbayes._core import variates
from jbayes._core.precision import entry_point, tracing
from jbayes.errors import DataError, ModelError
from jbayes.models import Batch, Target, Values, member_of, observe
from jbayes.planner import is_multilevel, kernels_for, ready, require_latent, tentative_plan
from jbayes.sampling._draws import Draws, counts, draws_of, naming
from jbayes.sampling._job import Job, tries_shortcut
from jbayes.sampling._programs import run_traced
from jbayes.sampling._settings import MANY_DRAWS, Settings, affordable_chains
from jbayes.sampling._starts import chains_in, default_starts, given_starts, starts_of_batch, superchains_for
from jbayes.sampling._verdict import verdict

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

    The run goes on until it has converged with an effective sample size (ESS) of 1,000, or 400 if you set
    ``num_draws`` and for each data set of a batch. What you set is obeyed. Chains move to any mode that a search finds
    beside theirs, and take smaller steps if they diverge. In a batch, each data set is tuned, judged and lengthened on
    its own. Ctrl-C ends the run with what was drawn.

    Args:
        key: A JAX random key. The same key and settings give the same draws on the same hardware.
        target: From ``model.condition``, ``jb.from_numpyro`` or ``jb.from_log_density``; or a batch.
        kernel: From ``jb.mcmc``. By default ``jb.plan(target)``.
        num_chains: By default as many as ``init`` has starts, or 16; 8 for a costly model, and 4 for each data set of a
            batch.
        num_warmup: Steps that tune the kernel and are thrown away. By default as many as suit the kernel.
        num_draws: Draws kept from each chain. By default 4,000 in all, or 1,000 in a batch, but at least 250.
            A data set of a batch with many unknowns gets more, which R-hat needs.
        thin: Steps for each kept draw. By default as many as suit the kernel, doubled until the run is long enough.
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
    ((16, 250), True, 0.7)
    """
    require_latent(member_of(target), "sample")
    if kernel is not None and not isinstance(kernel, mcmc.Kernel):
        raise ModelError(f"kernel must be a kernel, such as jb.mcmc.random_walk(), not {kernel!r:.60}.")
    if num_chains is None and init is not None:
        num_chains = chains_in(target, init)
    sizes = num_chains, num_warmup, num_draws, thin, min_ess, max_draws
    settings = Settings(*sizes, keep, max_memory, checkpoint, distributed, progress)
    return sample_with(key, target, tentative_plan(target) if kernel is None else ready(kernel, target), settings, init)


def sample_quietly(key: Array, target: Target) -> Draws:
    """A long run as a step of other work: on this host, with no progress bar and no warning.

    It has the default number of chains, and so shares the programs of a default run.
    """
    schedule = (kernel := tentative_plan(target)).schedule(target)
    count = affordable_chains(target, schedule) * MANY_DRAWS // Settings().shape(target, schedule)[0]
    settings = Settings(num_draws=max(count // 2, MANY_DRAWS), distributed=False, progress=False)
    return sample_with(key, target, kernel, settings, quiet=True)


def sample_with(
    key: Array,
    target: Target | Batch,
    kernel: mcmc.Kernel,
    settings: Settings,
    init: Values | None = None,
    *,
    disperse: Callable[[Array, Target, int, Any], Values] = default_starts,
    quiet: bool = False,
) -> Draws:
    """:func:`sample` with checked arguments. ``disperse`` may take the place of :func:`default_starts`."""
    member, num_sets = member_of(target), len(target) if isinstance(target, Batch) else None
    shortcut, planned = kernels_for(kernel, member, target._buckets[0].each if isinstance(target, Batch) else ())
    count, num_draws = settings.shape(member, planned.schedule(member), num_sets is not None)
    if (
        num_sets is None
        and shortcut
        and is_multilevel(shortcut)
        and tries_shortcut(shortcut, settings, count, num_draws)
    ):
        count, num_draws = settings.shape(member, shortcut.schedule(member))
    settings.require_room(member, count, num_draws, num_sets)
    superchains = superchains_for(count) if init is None else None
    start_key, key = (variates.fold_in(variates.as_key(key), index) for index in range(2))

    starts: Any
    if isinstance(target, Batch):
        starts = None if init is None else starts_of_batch(target, init, count)
    elif settings.min_ess and not {*target.latent} <= {*settings.kept(target)}:
        raise DataError("min_ess needs the draws of every latent variable. Leave keep out, or set num_draws instead.")
    elif init is None:
        starts = functools.cache(lambda: _as_one_data_set(disperse(start_key, target, count, superchains)))
    else:
        starts = _as_one_data_set(given_starts(target, init, count))
    job = Job(key, target, kernel, settings, count, num_draws, superchains, starts, init is None, quiet=quiet)
    return _traced(job) if tracing() else draws_of(job)


def _as_one_data_set(starts: Values) -> Values:
    return {name: value[None] for name, value in starts.items()}


def _traced(job: Job) -> Draws:
    """Under the caller's trace no host can step in, so the runner's programs make one attempt as one shard."""

    def one(key: Array, target: Target, kernel: mcmc.Kernel, starts: Values | None) -> Any:
        if starts is None:
            start_key, key = variates.split(key)
            starts = default_starts(start_key, target, job.num_chains, job.superchains)
        lengths = job.settings.lengths(kernel.schedule(target), job.num_draws)
        values, totals = run_traced(key, kernel.prepare(target), kernel._sees(target), starts, lengths)
        return dict(values), totals, verdict(target, values, {}, job.superchains, totals)

    if isinstance(job.target, Batch):
        bucket, keys = job.target._only_bucket(), variates.split(job.key, len(job.target))
        kernel = kernels_for(job.kernel, bucket.member(0), bucket.each)[1]
        each = jax.vmap(lambda key, own, starts: one(key, observe(bucket.shared, own), kernel, starts))
        values, totals, convergence = each(keys, bucket.each, job.starts)
    else:
        starts = jax.tree.map(lambda x: x[0], job.starts() if callable(job.starts) else job.starts)
        values, totals, convergence = one(job.key, job.target, job.kernel, starts)
    fields = counts(totals) | naming(job.target, values)
    return Draws(values, {}, convergence=convergence, superchains=job.superchains, _sequel=None, **fields)
