"""NumPyro's NUTS as a peer, and the measures that compare samplers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import constrain_fn

import jbayes as jb
from bench.harness import Side

_WARMUP, _DRAWS = 1000, 5000


def smallest_ess(draws: Mapping[str, Any]) -> float:
    """The smallest bulk ESS, by ArviZ or, where that is missing, by jbayes, whose tests hold it equal."""
    try:
        from arviz import ess
    except ModuleNotFoundError:
        ess = jb.diagnostics.ess_bulk
    columns = (np.moveaxis(value.reshape(*value.shape[:2], -1), -1, 0) for value in draws.values())
    return min(float(ess(column)) for group in columns for column in group)


def check_moments(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
    """Means and sds agree within 5 combined Monte Carlo errors."""
    for name, value in theirs.items():
        for statistic, error in ((np.mean, jb.diagnostics.mcse_mean), (np.std, jb.diagnostics.mcse_sd)):
            gap = statistic(ours[name], (0, 1)) - statistic(value, (0, 1))
            assert np.all(np.abs(gap) < 5 * np.hypot(error(ours[name]), error(value))), f"{name} differs by {gap}"


def best_nuts(model: Callable[..., None], *data: Any) -> list[Side]:
    """NUTS with each kind of mass matrix: float64, one compiled program, and one chain on each core.

    Warm-up cannot estimate a dense matrix with more rows than its last window has draws. Such a model is timed
    once, without.
    """
    large = jb.from_numpyro(model, *data).unconstrained.size > _WARMUP // 2

    def side(dense: bool) -> Side:
        kernel = NUTS(model, dense_mass=dense)
        with jax.enable_x64():
            starts = [
                kernel.init(key, _WARMUP, model_args=data)
                for key in jax.random.split(jax.random.PRNGKey(0), os.cpu_count())
            ]

        @jax.jit
        def chain(state: Any) -> Any:
            def step(state: Any, _: None) -> Any:
                state = kernel.sample(state, data, {})
                return state, state.z

            free = jax.lax.scan(step, state, length=_WARMUP + _DRAWS)[1]
            # The kernel's own postprocess_fn misses a flat prior whose support moves, and so returns wrong values.
            constrain = functools.partial(constrain_fn, model, data, {}, return_deterministic=True)
            return jax.vmap(constrain)(jax.tree.map(lambda z: z[_WARMUP:], free))

        with jax.enable_x64():
            compiled = chain.lower(starts[0]).compile()

        def one(state: Any) -> Any:
            with jax.enable_x64():
                return jax.device_get(compiled(state))

        def run() -> Any:
            with ThreadPoolExecutor(len(starts)) as pool:
                return jax.tree.map(lambda *chains: np.stack(chains), *pool.map(one, starts))

        return Side(run, smallest_ess, f"NUTS, {'dense' if dense else 'diagonal'} mass", once=large)

    return [side(False)] if large else [side(True), side(False)]


def vectorized_nuts(model: Callable[..., None], data: Sequence[Any], num_chains: int) -> Callable[[], Any]:
    """A compiled run of chains under ``vmap``, with a dense mass matrix and 1,000 draws of each."""
    kernel = NUTS(model, dense_mass=True)

    def run(states: Any) -> Any:
        def step(states: Any, _: None) -> Any:
            states = kernel.sample(states, data, {})
            return states, states.z

        warm = jax.lax.scan(lambda states, _: (step(states, _)[0], None), states, length=_WARMUP)[0]
        constrain = jax.vmap(functools.partial(constrain_fn, model, data, {}))
        return jax.vmap(constrain, 1)(jax.lax.scan(step, warm, length=1000)[1])

    with jax.enable_x64():
        # Given a key for each chain, the kernel maps itself over them.
        starts = kernel.init(jax.random.split(jax.random.PRNGKey(0), num_chains), _WARMUP, model_args=data)
        compiled = jax.jit(run).lower(starts).compile()

    def timed() -> Any:
        with jax.enable_x64():
            return jax.device_get(compiled(starts))

    return timed


def default_nuts(model: Callable[..., None], *data: Any) -> list[Side]:
    """One ``MCMC.run`` as it comes, compilation included."""

    def run() -> Any:
        mcmc = MCMC(NUTS(model), num_warmup=_WARMUP, num_samples=_DRAWS, progress_bar=False)
        mcmc.run(jax.random.PRNGKey(0), *data)
        return jax.device_get(mcmc.get_samples(group_by_chain=True))

    return [Side(run, smallest_ess, "default MCMC.run", once=True)]
