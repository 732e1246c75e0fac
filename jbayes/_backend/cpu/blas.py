"""Keeping small factorisations and products on their own thread.

OpenBLAS spreads a matrix of about 100 rows over threads that spin while they wait. Where the cores are busy, as they
are with a shard on each, it then takes up to ten times as long. They spin on for a tenth of a second after the call,
which halves the speed of whatever runs next.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

# The limit holds for the whole process, and only the thread that set it can lift it.
_holder = threading.Lock()


@functools.cache
def _libraries() -> ThreadpoolController:
    # jaxlib calls SciPy's LAPACK, which must be loaded to be found.
    importlib.import_module("scipy.linalg")
    return ThreadpoolController()


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if _holder.acquire(blocking=False):
            stack.callback(_holder.release)
            stack.enter_context(_libraries().limit(limits=1, user_api="blas"))
        yield
