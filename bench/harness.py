"""What a workload is, and how it is timed."""

from __future__ import annotations

import dataclasses
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from bench.floors import FLOORS

# Warm calls are repeated for about this long, and at least this often unless they have already taken long.
_REPEAT_SECONDS, _LEAST_REPEATS, _LONG_SECONDS = 1.5, 3, 20


@dataclasses.dataclass(frozen=True)
class Side:
    """One contender. ``run`` is timed, from NumPy input to NumPy output. ``work`` counts what its result achieved."""

    run: Callable[[], Any]
    work: Callable[[Any], float]
    label: str = ""
    # A loop of many fits is long enough to time once, and has nothing to compile.
    once: bool = False
    # From the result, the peak memory that is allowed, in megabytes.
    allowed: Callable[[Any], float] | None = None
    # From the result, the seconds that count, for a program whose own start and files are left out.
    seconds: Callable[[Any], float] | None = None


@dataclasses.dataclass(frozen=True)
class Contest:
    """jbayes against the best of its peers. ``check(ours, theirs)`` raises an error unless the two results agree.

    ``peers`` imports what it needs, so that a missing package skips the peer alone. ``others`` are only reported.
    With ``turns``, the two sides are then timed alternately so many times, which cancels drift in the machine's speed.
    """

    ours: Side
    peers: Callable[[], list[Side]]
    check: Callable[[Any, Any], None]
    others: Callable[[], list[Side]] = list
    turns: int = 0


@dataclasses.dataclass(frozen=True)
class Workload:
    """``marks`` are the ratios to the peer that jbayes should reach: at first, and when tuned."""

    name: str
    title: str
    unit: str
    marks: tuple[float, ...]
    build: Callable[[], Contest]


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result


def measure(side: Side) -> tuple[dict[str, Any], Any]:
    """The first call's time, the median of the later ones, and the rate of work; then the last result."""
    cold, result = timed(side.run)
    times: list[float] = []
    while not side.once and sum(times) < (_LONG_SECONDS if len(times) < _LEAST_REPEATS else _REPEAT_SECONDS):
        del result
        seconds, result = timed(side.run)
        times.append(seconds)
    warm, peak = side.seconds(result) if side.seconds else statistics.median(times or [cold]), peak_megabytes()
    return {
        "label": side.label,
        "cold_s": cold,
        "warm_s": warm,
        "rate": side.work(result) / warm,
        "peak_mb": peak,
        "allowed_mb": side.allowed(result) if side.allowed else None,
    }, result


def _time_in_turns(sides: list[Side], figures: list[dict[str, Any]], turns: int) -> None:
    times = [[timed(side.run)[0] for side in sides] for _ in range(turns)]
    for own, seconds in zip(figures, zip(*times, strict=True), strict=True):
        warm = statistics.median(seconds)
        own.update(warm_s=warm, rate=own["rate"] * own["warm_s"] / warm)


def peak_megabytes() -> float:
    """The most memory that this process has held, its inputs included."""
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def run_workload(workload: Workload, with_peers: bool = True) -> dict[str, Any]:
    """Measure jbayes first, so that its cold time and peak memory are its own, then the peers."""
    row = {key: getattr(workload, key) for key in ("name", "title", "unit", "marks")}
    try:
        contest = workload.build()
    except ModuleNotFoundError as error:
        return row | {"skipped": f"{error.name} is missing"}
    ours, result = measure(contest.ours)
    row["jbayes"] = ours
    if workload.name in FLOORS:
        row["floor_s"] = FLOORS[workload.name](result)
    if not with_peers:
        return row | {"skipped": "peers left out"}
    try:
        sides = contest.peers()
        peers = [measure(side) for side in sides]
        others = [measure(side)[0] for side in contest.others()]
    except ModuleNotFoundError as error:
        return row | {"skipped": f"{error.name} is not installed"}
    if contest.turns:
        _time_in_turns([contest.ours, *sides], [ours, *(peer for peer, _ in peers)], contest.turns)
    best, theirs = max(peers, key=lambda pair: pair[0]["rate"])
    contest.check(result, theirs)
    others += [peer for peer, _ in peers if peer is not best]
    return row | {"peer": best, "others": others, "ratio": ours["rate"] / best["rate"]}
