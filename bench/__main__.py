"""Run each workload in a process of its own, and write the table and its JSON. A GPU gets the H workloads alone."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from bench import batches, chains, evidence, fields, gpu, other_peers, point_estimates, regression, scale
from bench.harness import run_workload

WORKLOADS = {
    workload.name: workload
    for module in (regression, point_estimates, chains, other_peers, evidence, batches, fields, scale, gpu)
    for workload in module.WORKLOADS
}


def hardware() -> dict[str, Any]:
    import jax

    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    wanted = {"jax", "numpyro", "optax", "numpy", "scikit-learn", "blackjax", "arviz", "pymc", "nutpie"}
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": os.cpu_count(),
        "backend": jax.default_backend(),
        "devices": [device.device_kind for device in jax.devices()],
        "python": platform.python_version(),
        "versions": {
            d.name: d.version for d in sorted(metadata.distributions(), key=lambda d: d.name) if d.name in wanted
        },
    }


def figure(value: float) -> str:
    """Three digits, without an exponent."""
    return f"{float(f'{value:.3g}'):,.10g}"


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| | Work | jbayes | Peer | Ratio | Marks | Floor | Warm | Cold | Peak memory |", "|---" * 10 + "|"]
    for row in rows:
        if "jbayes" not in row:
            lines.append(f"| {row['name']} | {row['title']} | skipped: {row['skipped']} {'| ' * 7}|")
            continue
        ours, unit = row["jbayes"], row["unit"]
        if "skipped" in row:
            peer, ratio = f"skipped: {row['skipped']}", ""
        else:
            peer = "; ".join(f"{side['label']}: {figure(side['rate'])}" for side in (row["peer"], *row["others"]))
            ratio = f"{figure(row['ratio'])}×"
        marks = ", ".join(f"{m:g}×" + " (missed)" * (row.get("ratio", m) < m) for m in row["marks"])
        times = [f"{figure(1e3 * ours['warm_s'])} ms", f"{ours['cold_s']:.1f} s", f"{figure(ours['peak_mb'])} MB"]
        if allowed := ours["allowed_mb"]:
            times[-1] += f" of {figure(allowed)} allowed" + " (missed)" * (ours["peak_mb"] > allowed)
        floor = f"{row['floor_s'] / ours['warm_s']:.0%}" if "floor_s" in row else ""
        cells = [row["name"], row["title"], f"{figure(ours['rate'])} {unit}", peer, ratio, marks, floor, *times]
        lines.append(f"| {' | '.join(cells)} |")
    if ratios := [row["ratio"] for row in rows if row["name"].startswith("P") and "ratio" in row]:
        mean = figure(statistics.geometric_mean(ratios))
        lines.append(f"| P | Geometric mean of these {len(ratios)} | | | {mean}× | 5×, 10× | | | | |")
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(WORKLOADS)}, or a letter for its kind"
    )
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results", help="folder for the results")
    parser.add_argument("--no-peers", action="store_true", help="time jbayes alone, and check no answer")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    kinds = {name: name if name in options.names else name[0] for name in WORKLOADS}
    if unknown := [name for name in options.names if name not in {*WORKLOADS, *(name[0] for name in WORKLOADS)}]:
        parser.error(f"there is no workload named {unknown[0]}")
    if options.child:
        print(json.dumps(run_workload(WORKLOADS[options.names[0]], not options.no_peers)))
        return 0
    # Each process takes a GPU's memory as it needs it, so that this one leaves room for its children.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    machine, rows, failed = hardware(), [], []
    usual = [name for name in WORKLOADS if name.startswith("H") == (machine["backend"] == "gpu")]
    for name in [name for name, kind in kinds.items() if kind in options.names] or usual:
        print(f"{name}: {WORKLOADS[name].title}", file=sys.stderr)
        command = [sys.executable, "-m", "bench", name, "--child", *["--no-peers"] * options.no_peers]
        child = subprocess.run(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[1])
        if child.returncode:
            failed.append(name)
        else:
            rows.append(json.loads(child.stdout.splitlines()[-1]))
            print(table(rows[-1:]).splitlines()[2], file=sys.stderr)
    text = f"{table(rows)}\n\n{json.dumps(machine)}\n" + "".join(f"{name} failed.\n" for name in failed)
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "speed.md").write_text(text, encoding="utf-8")
    (options.out / "speed.json").write_text(
        json.dumps({"hardware": machine, "workloads": rows, "failed": failed}, indent=1)
    )
    print(text)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
