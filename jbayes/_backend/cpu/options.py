"""Options for XLA's CPU compiler. They change the speed of a program, and its results only by rounding."""

from __future__ import annotations

import functools
from typing import Any

import jax

# XLA otherwise leaves half of each AVX-512 register empty.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
# XLA splits long loops over its threads, and so does YNNPACK, to which it hands sums and products.
_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_experimental_ynn_fusion_type": ""}


def for_loop(one_core: bool) -> dict[str, Any]:
    """The options of a program that runs for long."""
    return _WIDE_VECTORS | {name: value for name, value in _ONE_CORE.items() if one_core and _is_known(name, value)}


@functools.cache
def _is_known(name: str, value: str) -> bool:
    """XLA refuses an option that it has dropped, which should cost speed and no more."""
    try:
        jax.jit(lambda: None, compiler_options={name: value}).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
