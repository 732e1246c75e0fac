"""JAGS with its glm module as a peer. Only its updates are timed, not its start, compilation or files."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench import nuts
from bench.harness import Side

_REGRESSION = "beta ~ dgamma(1, 1)  for (i in 1:length(y)) { y[i] ~ dnorm(inprod(x[i, ], coef), beta) }"
# Of each model, the ways to write it. The glm module draws weights as a block only if their prior is Gaussian.
_MODELS = {
    "G1": {"": f"alpha ~ dgamma(1, 1)  for (j in 1:length(x[1, ])) {{ coef[j] ~ dnorm(0, alpha) }}  {_REGRESSION}"},
    "G2": {
        ", Laplace prior": f"for (j in 1:length(x[1, ])) {{ coef[j] ~ ddexp(0, 1 / 0.15) }}  {_REGRESSION}",
        ", scale mixture": f"""for (j in 1:length(x[1, ])) {{
            variance[j] ~ dexp(0.5 / 0.15^2)  coef[j] ~ dnorm(0, 1 / variance[j]) }}  {_REGRESSION}""",
    },
    "varying_intercepts": {
        "": """mu ~ dnorm(0, 0.01)  slope ~ dnorm(0, 0.01)  tau ~ dnorm(0, 0.25) T(0, )  sigma ~ dnorm(0, 0.25) T(0, )
        for (g in 1:groups) { intercept[g] ~ dnorm(mu, 1 / tau^2) }
        for (i in 1:length(y)) { y[i] ~ dnorm(intercept[group[i] + 1] + slope * x[i], 1 / sigma^2) }"""
    },
}
_SCRIPT = """load glm
model in model.bug
data in data.R
compile
parameters in seed{chain}.R
initialize
system date +clock%s.%N
update {warmup}
{monitors}
update {draws}
system date +clock%s.%N
coda *, stem(chain{chain})
"""


class Timed(dict[str, np.ndarray]):
    seconds: float


def _assignment(name: str, value: Any) -> str:
    numbers = f"c({', '.join(map(repr, np.ravel(value, 'F').tolist()))})"
    return f"{name} <- " + (f"structure({numbers}, .Dim = c{value.shape})" if np.ndim(value) > 1 else numbers)


def sides(name: str, data: dict[str, Any], shapes: dict[str, tuple[int, ...]], draws: int) -> list[Side]:
    """One process on each core, with a fifth as many warm-up steps as draws."""
    if not shutil.which("jags"):
        raise ModuleNotFoundError(name="jags")
    monitors = "\n".join(f"monitor {variable}" for variable in shapes)

    def chain(folder: Path, number: int) -> tuple[float, dict[str, np.ndarray]]:
        (folder / f"seed{number}.R").write_text(f'.RNG.name <- "base::Mersenne-Twister"\n.RNG.seed <- {number + 1}\n')
        script = folder / f"run{number}"
        script.write_text(_SCRIPT.format(chain=number, warmup=draws // 5, monitors=monitors, draws=draws))
        output = subprocess.run(["jags", script.name], cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
        began, ended = map(float, re.findall(r"clock([\d.]+)", output))
        index, values = (
            pd.read_csv(folder / f"chain{number}{k}.txt", sep=r"\s+", header=None) for k in ("index", "chain1")
        )
        owners, rows = index[0].str.partition("[")[0], values[1].to_numpy().reshape(-1, draws)
        return ended - began, {key: rows[owners == key].T.reshape(draws, *shape) for key, shape in shapes.items()}

    def run(model: str) -> Timed:
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores := os.cpu_count() or 1) as pool:
            Path(folder, "model.bug").write_text(f"model {{ {model} }}")
            Path(folder, "data.R").write_text("".join(f"{_assignment(*item)}\n" for item in data.items()))
            times, chains = zip(*pool.map(chain, [Path(folder)] * cores, range(cores)), strict=True)
        found = Timed({key: np.stack([own[key] for own in chains]) for key in shapes})
        found.seconds = max(times)
        return found

    return [
        Side(lambda m=model: run(m), nuts.smallest_ess, f"JAGS{label}", once=True, seconds=lambda found: found.seconds)
        for label, model in _MODELS[name].items()
    ]
