"""The wait for a first answer that can be trusted, beside NumPyro's and nutpie's. Each is timed in a new process."""

from __future__ import annotations

import argparse
import compileall
import functools
import importlib.util
import inspect
import os
import pickle
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Arrays = dict[str, np.ndarray]
# By default a run is stopped after this long, and a peer then counts as having taken it.
_MOST_SECONDS = 170
# What jbayes's answer must reach: an ESS of about 1,000, this R-hat, and means within so many errors of NUTS's.
_LEAST_ESS, _MOST_RHAT, _MOST_ERRORS = 900, 1.02, 5


def by_jbayes(
    model: Callable[..., None], arguments: tuple[Any, ...], seed: int, plan: bool = True
) -> tuple[Arrays, bool]:
    import jax

    import jbayes as jb

    target = jb.from_numpyro(model, *arguments)
    draws = jb.sample(jax.random.key(seed), target, kernel=None if plan else jb.mcmc.hmc())
    return {name: draws[name] for name in target.latent}, draws.converged


def by_numpyro(model: Callable[..., None], arguments: tuple[Any, ...], seed: int) -> tuple[Arrays, bool]:
    import jax
    from numpyro.infer import MCMC, NUTS

    run = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
    run.run(jax.random.key(seed), *arguments)
    return {name: np.asarray(value) for name, value in run.get_samples(group_by_chain=True).items()}, True


def by_nutpie(model: Callable[..., None], arguments: tuple[Any, ...], seed: int) -> tuple[Arrays, bool]:
    """It gets NumPyro's compiled gradient and starts. Its draws stay on the unconstrained scale."""
    import jax
    import nutpie
    from jax.flatten_util import ravel_pytree
    from numpyro.infer.util import initialize_model
    from nutpie.compiled_pyfunc import from_pyfunc

    found = initialize_model(jax.random.key(seed), model, model_args=arguments)
    start, unravel = ravel_pytree(found.param_info.z)
    gradient = jax.jit(jax.value_and_grad(lambda x: -found.potential_fn(unravel(x)))).lower(start).compile()

    def density(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = gradient(x)
        return float(value), np.asarray(slope)

    layout = [np.dtype(float)], [start.shape], ["x"]
    compiled = from_pyfunc(len(start), lambda: density, lambda *_: lambda x: {"x": x}, *layout)
    trace = nutpie.sample(compiled, chains=4, draws=1000, seed=seed + 1, progress_bar=False)
    return {"x": trace.posterior["x"].to_numpy()}, True


SAMPLERS: dict[str, Callable[..., tuple[Arrays, bool]]] = {
    "jbayes": by_jbayes,
    "HMC": functools.partial(by_jbayes, plan=False),
    "NumPyro": by_numpyro,
    "nutpie": by_nutpie,
}


class Answer(NamedTuple):
    seconds: float
    table: Any = None
    converged: bool = False

    def __str__(self) -> str:
        if self.table is None:
            return f"over {self.seconds:g}"
        return f"{self.seconds:.1f} ({self.table.ess_bulk.min():,.0f})"


def _child(options: argparse.Namespace) -> None:
    """The data are loaded, and JAX and NumPyro imported, before the clock starts."""
    import numpyro

    if options.child in ("NumPyro", "nutpie"):
        numpyro.enable_x64()
        numpyro.set_host_device_count(4 if options.child == "NumPyro" else 1)
    model, arguments = runpy.run_path(options.models)[options.names[0]]()
    start = time.perf_counter()
    result = SAMPLERS[options.child](model, arguments, options.seed)
    options.out.write_bytes(pickle.dumps((time.perf_counter() - start, *result)))


def _answer(sampler: str, name: str, seed: int, options: argparse.Namespace) -> Answer:
    import arviz

    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "answer")
        flags = ["--models", options.models, "--seed", str(seed), "--child", sampler, "--out", str(out)]
        try:
            command = [sys.executable, "-m", "bench.first_answers", name, *flags]
            subprocess.run(command, env=environment, timeout=options.limit + 5, check=True)
        except subprocess.TimeoutExpired:
            return Answer(options.limit)
        seconds, draws, converged = pickle.loads(out.read_bytes())
    with np.errstate(all="ignore"):
        table = arviz.summary(draws, round_to="none")
    # The entries that a support fixes have no ESS.
    return Answer(seconds, table[table.sd > 1e-12], converged)


def _median(answers: list[Answer]) -> Answer:
    """It has converged only if they all have."""
    middle = sorted(answers, key=lambda answer: answer.seconds)[len(answers) // 2]
    return middle._replace(converged=all(answer.converged for answer in answers))


def _fault(ours: Answer, theirs: Answer) -> str:
    """Why jbayes's answer does not count, if it does not."""
    if not ours.converged or ours.table.ess_bulk.min() < _LEAST_ESS or ours.table.r_hat.max() > _MOST_RHAT:
        return "not converged"
    if theirs.table is None or theirs.table.r_hat.max() > 1.05:
        return ""
    errors = (ours.table["mean"] - theirs.table["mean"]) / np.hypot(ours.table.mcse_mean, theirs.table.mcse_mean)
    return "differs from the peer" if errors.abs().max() > _MOST_ERRORS else ""


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.first_answers", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help="by default, every public function in the file")
    parser.add_argument("--models", default=str(Path(__file__).with_name("applied_models.py")), help="a Python file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=1, help="take the median time of so many seeds")
    parser.add_argument("--limit", type=float, default=_MOST_SECONDS, help="the seconds after which a run is stopped")
    parser.add_argument("--hmc", action="store_true", help="the peer is jbayes's own HMC, with no plan")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "first_answers.md")
    parser.add_argument("--child", choices=SAMPLERS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        _child(options)
        return 0
    # An installed package has its bytecode, as the peers do.
    compileall.compile_dir(Path(__file__).parents[1] / "jbayes", quiet=1)
    functions = {name: f for name, f in runpy.run_path(options.models).items() if inspect.isfunction(f)}
    names = options.names or [n for n, f in functions.items() if f.__module__ == "<run_path>" and n[0] != "_"]
    peers = ["HMC"] if options.hmc else [own for own in ("NumPyro", "nutpie") if importlib.util.find_spec(own.lower())]
    samplers, seeds = ["jbayes", *peers], range(options.seed, options.seed + options.runs)
    lines, ratios = (
        [f"| Model | {' | '.join(samplers)} | Sooner than {peers[0]} |", "|---" * (len(samplers) + 2) + "|"],
        [],
    )
    for name in names:
        runs = [[_answer(sampler, name, seed, options) for sampler in samplers] for seed in seeds]
        answers = [_median(list(own)) for own in zip(*runs, strict=True)]
        if not (fault := _fault(*answers[:2])):
            ratios.append(answers[1].seconds / answers[0].seconds)
        lines.append(f"| {name} | {' | '.join(map(str, answers))} | {fault or f'{ratios[-1]:.1f}×'} |")
        print(lines[-1], file=sys.stderr)
    if ratios:
        lines += ["", f"Geometric mean of the {len(ratios)} that count: {statistics.geometric_mean(ratios):.1f}×"]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, sep="\n")
    return len(ratios) < len(names)


if __name__ == "__main__":
    sys.exit(main())
