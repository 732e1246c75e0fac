"""Check jbayes's answers on a GPU and measure its marks there, in under ten minutes and with no network.

Each stage has a process and a time limit of its own, and reports as it goes. So one that fails or overruns costs only
what it has not yet reported. The status is 1 if an answer is wrong or was not checked. A missed mark leaves it 0.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import time
import traceback
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

import jbayes as jb
from bench.gpu_checks import CHECKS
from bench.gpu_marks import workloads
from bench.harness import Workload, measure

WORKLOADS = workloads(small=False)
# The seconds that are held for each stage. What one leaves unused goes to the next, and the longest is last.
_SECONDS = {"checks": 200, "H3": 70, "H2": 90, "H1": 210}

Report = dict[str, Any]


def _say(**report: Any) -> None:
    print(json.dumps(report), flush=True)


def _cause(error: Exception) -> str:
    traceback.print_exception(error)
    return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def _check() -> None:
    for name, check in CHECKS.items():
        try:
            check()
            _say(check=name, error=None)
        except Exception as error:
            _say(check=name, error=_cause(error))


def _race(workload: Workload, small: bool) -> None:
    """A peer is reported only once its answer agrees with that of jbayes. A ``small`` run times one call of each."""
    try:
        contest = workload.build()
        figures, ours = measure(dataclasses.replace(contest.ours, once=small))
        _say(jbayes=figures)
        for side in contest.peers():
            figures, theirs = measure(dataclasses.replace(side, once=side.once or small))
            contest.check(ours, theirs)
            _say(peer=figures)
            del theirs
    except Exception as error:
        _say(error=_cause(error))


def run_stage(stage: str, small: bool, seconds: float) -> tuple[list[Report], str | None]:
    """What a stage reported, and why it ended early if it did."""
    command = [sys.executable, "-m", "bench.gpu", stage, "--child", *["--small"] * small]
    try:
        child = subprocess.run(command, stdout=subprocess.PIPE, timeout=seconds, cwd=Path(__file__).parents[1])
        output, ending = child.stdout, f"ended with status {child.returncode}" if child.returncode else None
    except subprocess.TimeoutExpired as stopped:
        output, ending = stopped.stdout or b"", f"stopped after {seconds:.0f} s"
    lines = output.decode(errors="replace").splitlines()
    return [json.loads(line) for line in lines if line.startswith('{"') and line.endswith("}")], ending


def checks_text(reports: list[Report], ending: str | None) -> tuple[str, bool]:
    """The lines to print, and whether every answer is right."""
    errors = dict.fromkeys(CHECKS, f"not checked, {ending}") | {own["check"]: own["error"] for own in reports}
    lines = [f"FAILED  {name}: {error}" if error else f"right   {name}" for name, error in errors.items()]
    return "\n".join(lines), not any(errors.values())


def mark_text(workload: Workload, reports: list[Report], ending: str | None, judged: bool) -> tuple[str, bool]:
    """The lines to print, and whether the answer agrees with a peer's and with no peer's disagrees."""
    ours, peers, errors = ([own[key] for own in reports if key in own] for key in ("jbayes", "peer", "error"))
    head, (mark,) = f"{workload.name}  {workload.title}", workload.marks
    lines = [
        f"    jbayes: {own['rate']:,.0f} {workload.unit}; warm {own['warm_s']:.3g} s, cold {own['cold_s']:.3g} s"
        for own in ours
    ]
    lines += [f"    {own['label']}: {own['rate']:,.0f} {workload.unit}" for own in peers]
    if errors or not peers:
        return "\n".join([f"{head}: FAILED, {errors[0] if errors else ending}", *lines]), False
    ratio = ours[0]["rate"] / max(own["rate"] for own in peers)
    verdict = "not judged" if not judged or (ending and ratio >= mark) else "met" if ratio >= mark else "missed"
    lines += [f"    The next peer {ending}, and may be faster."] * bool(ending)
    return "\n".join([f"{head}: {ratio:,.1f}× the peer. The mark of {mark:,}× on one H100 is {verdict}.", *lines]), True


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"any of {', '.join(_SECONDS)}; by default all")
    parser.add_argument(
        "--small", action="store_true", help="run at small sizes, which needs no GPU and judges no mark"
    )
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [stage for stage in options.stages if stage not in _SECONDS]:
        parser.error(f"there is no stage named {unknown[0]}")
    known = {workload.name: workload for workload in workloads(options.small)}
    if options.child:
        warnings.simplefilter("error", jb.errors.JbayesWarning)
        _race(known[stage], options.small) if (stage := options.stages[0]) in known else _check()
        return 0
    # Each process takes a GPU's memory as it needs it, so that this one leaves room for its children.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    deadline, right = time.monotonic(), True
    if jax.default_backend() != "gpu" and not options.small:
        parser.error("JAX has found no GPU. Install its CUDA plugin, or pass --small to try this command on a CPU")
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", "numpyro"))
    print(f"{jax.device_count()} × {jax.devices()[0].device_kind}, {versions}", flush=True)
    for stage in (stage for stage in _SECONDS if stage in (options.stages or _SECONDS)):
        deadline += _SECONDS[stage]
        found = run_stage(stage, options.small, deadline - time.monotonic())
        text, passed = mark_text(known[stage], *found, not options.small) if stage in known else checks_text(*found)
        print(f"\n{text}", flush=True)
        right &= passed
    return int(not right)


if __name__ == "__main__":
    sys.exit(main())
