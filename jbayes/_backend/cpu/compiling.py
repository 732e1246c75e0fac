"""Options for XLA's CPU compiler. They change the speed of a program, and its results only by rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

# XLA otherwise leaves half of each AVX-512 register empty.
WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
# XLA splits long loops over its threads, and so does YNNPACK, to which it hands sums and products.
_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_experimental_ynn_fusion_type": ""}


@functools.cache
def on_one_core(function: Callable[..., Any], *static_argnums: int) -> Any:
    """``function``, jitted for a time when every core has a program of its own, so that split work would only wait."""
    options = {name: value for name, value in _ONE_CORE.items() if _is_known(name, value)}
    return jax.jit(function, static_argnums=static_argnums, compiler_options=WIDE_VECTORS | options)


@functools.cache
def _is_known(name: str, value: str) -> bool:
    """XLA refuses an option that it has dropped, which should cost speed and no more."""
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
