"""Options for XLA's CPU compiler. They trade compiling against running, and change results only by rounding."""

from __future__ import annotations

import enum
from typing import Any

# The older code generator compiles in half the time. Its code is as fast on few chains, and slower on many.
_OLDER_EMITTERS = {"xla_cpu_use_fusion_emitters": False}
# XLA otherwise leaves half of each AVX-512 register empty.
_WIDE_VECTORS = {"xla_cpu_prefer_vector_width": 512}
# XLA splits long loops over its threads, and so does YNNPACK, to which it hands sums and products.
_OWN_THREAD = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_experimental_ynn_fusion_type": ""}
# XLA works out operations on constants in a slow interpreter, which takes seconds on long data and then prints alarms.
_NO_FOLDING = {"xla_disable_hlo_passes": "constant_folding"}
# The options that this version of XLA has refused.
_unknown: set[str] = set()


class Effort(enum.Enum):
    """How much work a program will do, and so how much compiling it is worth.

    Without LLVM's optimiser, one that runs ``ONCE`` compiles in half the time again and runs at about half the speed.
    ``ONE_CORE`` is ``LONG`` where every core has a program of its own, so that work which XLA split up would only wait.
    """

    ONCE = _OLDER_EMITTERS | _NO_FOLDING | {"xla_backend_optimization_level": 0}
    SHORT = _OLDER_EMITTERS | _WIDE_VECTORS
    LONG = _WIDE_VECTORS
    ONE_CORE = _WIDE_VECTORS | _OWN_THREAD


def for_effort(effort: Effort) -> tuple[tuple[str, Any], ...]:
    return tuple((name, value) for name, value in effort.value.items() if name not in _unknown)


def drop_refused(options: tuple[tuple[str, Any], ...], error: Exception) -> bool:
    """Whether XLA refused one of these. An option that it has dropped should cost speed and no more."""
    refused = {name for name, _ in options if f"'{name}'" in str(error)}
    _unknown.update(refused)
    return bool(refused)
