"""How much memory there is, and the refusal of what does not fit."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import platform
from pathlib import Path

import jax

from jbayes.errors import MemoryLimitError


@functools.cache
def memory_limit() -> float:
    """The most bytes that one result may take: half of the machine's memory, which leaves room to work with it.

    A container or a batch job has only what its control group allows.
    """
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf
    return min(total, _group_limit(Path("/"))) / 2


def _group_limit(root: Path) -> float:
    """The lowest limit on this process's control group or on one that holds it, in either version of their layout."""
    limits, membership = [math.inf], root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        mount, file = ("memory", "memory.limit_in_bytes") if controllers == "memory" else ("", "memory.max")
        for folder in (path := Path(group.lstrip("/")), *path.parents):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((root / "sys/fs/cgroup" / mount / folder / file).read_text()))
    return min(limits)


def working_limit() -> float:
    """The most bytes that work in progress may take: a quarter of the machine's memory, and half of each device's."""
    sizes = [(device.memory_stats() or {}).get("bytes_limit", math.inf) for device in jax.local_devices()]
    return min(memory_limit() / 2, len(sizes) * min(sizes) / 2)


def require_memory(size: float, what: str, remedy: str) -> None:
    """Refuse a result of ``size`` bytes if it is over :func:`memory_limit`."""
    if size > memory_limit():
        raise MemoryLimitError(
            f"{what} would take {size / 1e9:,.1f} GB, over the limit of {memory_limit() / 1e9:,.1f} GB "
            f"(half of this machine's memory). {remedy}"
        )


def release_memory() -> None:
    """Hand freed memory back. glibc keeps XLA's aligned buffers and seldom reuses them, which adds up over runs."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
