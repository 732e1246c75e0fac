"""Latent Gaussian fields: effective draws a second beside NUTS, and how time and memory grow with their size."""

from __future__ import annotations

import functools
import tracemalloc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import jbayes as jb
from bench import nuts
from bench.harness import Contest, Side, Workload

# Ten times the work may take twelve times as long.
_TENFOLD = (round(10 / 12, 2),)


def against_nuts(name: str) -> Contest:
    """Building the target is timed too."""
    from bench import field_models

    model, arguments = getattr(field_models, name)()

    def run() -> jb.Draws:
        return jb.sample(jax.random.key(0), jb.from_numpyro(model, *arguments), min_ess=4000)

    def check(ours: jb.Draws, theirs: Any) -> None:
        assert ours.converged
        if nuts.smallest_ess(theirs) > 400:
            nuts.check_moments(ours, theirs)

    return Contest(Side(run, nuts.smallest_ess), lambda: nuts.best_nuts(model, *arguments), check)


def _path(steps: int) -> jb.Target:
    rng = np.random.default_rng(0)
    return jb.Model(
        sd=dist.HalfNormal(1.0),
        z=dist.Normal().expand([steps]),
        y=lambda sd, z: dist.Normal(jnp.cumsum(sd * z), 1.0),
    ).condition(y=np.cumsum(0.5 * rng.normal(size=steps)) + rng.normal(size=steps))


def _groups(levels: int, rows: int, counts: bool) -> jb.Target:
    rng, group = np.random.default_rng(0), np.arange(rows) % levels
    mean = 0.5 * rng.normal(size=levels)[group] + 0.3 * (x := rng.normal(size=rows))
    family = (lambda mean: dist.Poisson(jnp.exp(1 + mean))) if counts else (lambda mean: dist.Normal(mean, 1.0))
    return jb.Model(
        sd=dist.HalfNormal(1.0),
        slope=dist.Normal(),
        effects=lambda sd: dist.Normal(0.0, sd).expand([levels]),
        y=lambda slope, effects, x, group: family(slope * x + effects[group]),
    ).condition(x=x, group=group, y=rng.poisson(np.exp(1 + mean)) if counts else mean + rng.normal(size=rows))


def tenfold(target_of: Callable[[int], jb.Target], size: int) -> Contest:
    """Each side is a default run of 8 chains. What NumPy holds at its peak, draws included, may grow 12 times."""

    def side(size: int, label: str = "") -> Side:
        return Side(lambda: jb.sample(jax.random.key(0), target_of(size), num_chains=8), lambda _: size, label)

    def peak(own: Side) -> int:
        tracemalloc.start()
        own.run()
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    def check(*results: jb.Draws) -> None:
        for draws in results:
            assert draws.converged
            np.testing.assert_allclose(draws["sd"].mean(), 0.5, atol=5 * draws["sd"].std())
        assert peak(side(size)) < 12 * peak(side(size // 10))

    return Contest(side(size), lambda: [side(size // 10, "a tenth")], check)


WORKLOADS = [
    Workload(
        "F1", "Negative binomial, 59 patients", "ESS/s", (10, 50), functools.partial(against_nuts, "centred_counts")
    ),
    Workload(
        "F2",
        "Level and season, 108 quarters",
        "ESS/s",
        (100, 1000),
        functools.partial(against_nuts, "level_and_season"),
    ),
    Workload("F3", "A walk of 10,000 steps", "steps/s", _TENFOLD, lambda: tenfold(_path, 10_000)),
    Workload(
        "F4",
        "100 Gaussian groups, 100,000 rows",
        "rows/s",
        _TENFOLD,
        lambda: tenfold(lambda rows: _groups(100, rows, False), 100_000),
    ),
    Workload(
        "F5",
        "5,000 Poisson groups of 4 rows",
        "groups/s",
        _TENFOLD,
        lambda: tenfold(lambda levels: _groups(levels, 4 * levels, True), 5000),
    ),
]
