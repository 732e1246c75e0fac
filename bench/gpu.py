"""G1, M1 and E1 at the sizes that suit a GPU. They run on a CPU too, slowly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax

import jbayes as jb
from bench import chains, nuts, plain_models, regression
from bench.harness import Contest, Side, Workload

# Ranking every draw on the host would take minutes. Chains are independent, so ESS is in proportion to their number.
_RANKED_CHAINS = 1024


def _some(draws: Mapping[str, Any]) -> tuple[dict[str, Any], float]:
    """Chains from all over the run, and how many each stands for."""
    count = len(next(iter(draws.values())))
    some = {name: value[:: -(-count // _RANKED_CHAINS)] for name, value in draws.items()}
    return some, count / len(next(iter(some.values())))


def _ess(draws: Mapping[str, Any]) -> float:
    some, factor = _some(draws)
    return factor * nuts.smallest_ess(some)


def gibbs(count: int = 16_384, peer_counts: Sequence[int] = (256, 2048, 16_384)) -> Contest:
    problem = plain_models.load("G1")

    def peers() -> list[Side]:
        runs = {n: nuts.vectorized_nuts(problem.model, problem.args, n) for n in peer_counts}
        return [Side(run, _ess, f"NUTS, {n:,} chains", once=True) for n, run in runs.items()]

    def check(ours: Any, theirs: Any) -> None:
        assert ours.converged
        nuts.check_moments(_some(ours)[0], _some(theirs)[0])

    return Contest(
        Side(lambda: jb.sample(jax.random.key(0), problem.target(), num_chains=count, num_draws=500), _ess),
        peers,
        check,
    )


WORKLOADS = [
    Workload("H1", "G1 with 16,384 chains", "ESS/s", (100,), gibbs),
    Workload("H2", "M1 with 65,536 chains", "steps/s", (2,), lambda: chains.random_walk(65_536)),
    Workload(
        "H3",
        "E1 with 100,000 regressions",
        "fits/s",
        (1000,),
        lambda: regression.contest((100_000,), (100_000,), 200, 10),
    ),
]
