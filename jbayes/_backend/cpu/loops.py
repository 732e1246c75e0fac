"""Loops whose steps are tiny."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)`` as one piece of machine code. Otherwise each step of a loop costs microseconds."""
    return set_xla_metadata(jax.jit(function)(*arguments), xla_cpu_small_call="true", inlineable="false")
