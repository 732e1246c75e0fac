"""A plain NumPyro model with its data and, where they are known, its posterior's moments."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jbayes as jb


class MissingReference(ModuleNotFoundError):
    """The reference folder lacks a file. Like a missing peer, that skips the work by name."""


@dataclasses.dataclass(frozen=True)
class Problem:
    """``reference`` maps variables to their ``mean`` and ``sd``, and ``mcse_mean`` unless the mean is exact."""

    model: Callable[..., None]
    args: tuple[Any, ...]
    reference: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)

    def target(self) -> jb.Target:
        return jb.from_numpyro(self.model, *self.args)

    def faults(self, draws: Mapping[str, Any]) -> list[str]:
        """Where a mean is over 4 combined Monte Carlo errors from the reference, or an sd over 10%."""
        found = []
        for name, known in self.reference.items():
            x = np.asarray(draws[name])
            error = np.hypot(jb.diagnostics.mcse_mean(x), known.get("mcse_mean", 0.0))
            z = np.abs(x.mean((0, 1)) - known["mean"]) / error
            gap = np.abs(x.std((0, 1)) / known["sd"] - 1)
            if not np.all(z < 4):
                found.append(f"the mean of {name} is {np.max(z):.1f} Monte Carlo errors off")
            if not np.all(gap < 0.1):
                found.append(f"the sd of {name} is {np.max(gap):.0%} off")
        return found

    def check(self, draws: Mapping[str, Any]) -> None:
        faults = self.faults(draws)
        assert not faults, "; ".join(faults)


def read_reference(name: str) -> Any:
    """A JSON file from the folder that ``JBAYES_REFERENCE_DIR`` names."""
    folder = os.environ.get("JBAYES_REFERENCE_DIR")
    if not folder or not Path(folder, name).exists():
        raise MissingReference(f"{name} is not in JBAYES_REFERENCE_DIR", name=f"the reference file {name}")
    return json.loads(Path(folder, name).read_text(encoding="utf-8"))
