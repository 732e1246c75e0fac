"""``jb.sample``."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from jbayes import mcmc
from jbayes._numerics.precision import entry_point
from jbayes.errors import ModelError
from jbayes.models import Target
from jbayes.models._program import Values
from jbayes.planner._plan import plan, require_latent
from jbayes.sampling._draws import Draws
from jbayes.sampling._run import run_chains
from jbayes.sampling._settings import Settings
from jbayes.sampling._starts import chains_in, default_starts, given_starts

if TYPE_CHECKING:
    from jaxtyping import Array


@entry_point
def sample(
    key: Array,
    target: Target,
    *,
    kernel: mcmc.Kernel | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int | None = None,
    thin: int | None = None,
    min_ess: float | None = None,
    max_draws: int | None = None,
    init: Values | None = None,
    progress: bool | None = None,
    dtype: Any = None,
) -> Draws:
    """Draw from the posterior with many chains on all cores and devices, and warn if they have not converged.

    If you set neither ``num_warmup`` nor ``thin``, chains that have not converged go on with 4 times as much of both,
    and then with 16 times if that is likely to do.

    Args:
        key: A JAX random key. The same key and settings give the same draws on the same hardware.
        target: From ``model.condition``, ``jb.from_numpyro`` or ``jb.from_log_density``.
        kernel: From ``jb.mcmc``. By default ``jb.plan(target)``.
        num_chains: By default as many as ``init`` has starts, or as suit the device and the size of the model.
        num_warmup: Steps that tune the kernel and are thrown away. By default as many as suit the kernel.
        num_draws: Draws kept from each chain. By default 500.
        thin: Steps for each kept draw. By default as many as suit the kernel.
        min_ess: Keep more draws until every component's bulk and tail ESS reach this.
        max_draws: The most draws of each chain that ``min_ess`` may keep. By default 100 times ``num_draws``.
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
    if num_chains is None and init is not None:
        num_chains = chains_in(target, init)
    settings = Settings(num_chains, num_warmup, num_draws, thin, min_ess, max_draws, progress)

    def starter(key: Array, count: int, superchains: np.ndarray | None) -> dict[str, Any]:
        return default_starts(key, target, count, superchains) if init is None else given_starts(target, init, count)

    kernel = plan(target, dtype=dtype) if kernel is None else kernel
    return run_chains(key, target, kernel, starter, settings, nested=init is None)
