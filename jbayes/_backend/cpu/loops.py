"""Telling XLA where its loops begin and end."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata


def as_one_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)`` as one piece of machine code. Otherwise each step of a loop costs microseconds."""
    return set_xla_metadata(jax.jit(function)(*arguments), xla_cpu_small_call="true", inlineable="false")


def unfused(function: Callable[..., Any], *arguments: Any) -> Any:
    """``function(*arguments)``, in no loop together with what computes the arguments."""
    return set_xla_metadata(jax.jit(function)(*arguments), inlineable="false")
