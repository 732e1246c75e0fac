"""NumPyro's NUTS on many data sets: under ``vmap``, and in a precompiled loop."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from numpyro.infer.hmc import hmc
from numpyro.infer.util import constrain_fn, initialize_model

from jbayes._backend import worker_devices


def nuts_on_each(
    model: Callable[..., None], data: tuple[np.ndarray, ...], num_warmup: int, num_draws: int, width: int | None
) -> Callable[[], dict[str, np.ndarray]]:
    """A compiled function that gives one chain for each data set, ``width`` at a time under ``vmap``, on every core."""
    with jax.enable_x64():
        start, potential, *_ = initialize_model(
            jax.random.PRNGKey(0), model, dynamic_args=True, model_args=tuple(array[0] for array in data)
        )
    init, step = hmc(potential_fn_gen=potential, algo="NUTS")

    def chain(key: Any, own: tuple[Any, ...]) -> Any:
        def advance(state: Any, _: None) -> Any:
            state = step(state, own)
            return state, state.z

        state = init(start.z, num_warmup, trajectory_length=None, model_args=own, rng_key=key)
        free = jax.lax.scan(advance, state, length=num_warmup + num_draws)[1]
        return jax.vmap(functools.partial(constrain_fn, model, own, {}))(jax.tree.map(lambda z: z[num_warmup:], free))

    keys = np.asarray(jax.random.split(jax.random.PRNGKey(1), len(data[0])))
    cuts = range(len(keys)) if width is None else [slice(first, first + width) for first in range(0, len(keys), width)]
    parts = [(keys[cut], tuple(array[cut] for array in data)) for cut in cuts]
    with jax.enable_x64():
        compiled = jax.jit(chain if width is None else jax.vmap(chain)).lower(*parts[0]).compile()

    def one(part: Any) -> Any:
        with jax.enable_x64():
            return jax.device_get(compiled(*part))

    def run() -> dict[str, np.ndarray]:
        join = np.stack if width is None else np.concatenate
        with ThreadPoolExecutor(len(worker_devices())) as pool:
            return jax.tree.map(lambda *arrays: join(arrays)[:, None], *pool.map(one, parts))

    return run
