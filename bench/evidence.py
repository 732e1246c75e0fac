"""Relevance determination, Gaussian processes, subset selection and a general evidence, each against its peer."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special

import jbayes as jb
from bench import batches, nuts, plain_models
from bench.harness import Contest, Side, Workload
from bench.problems import MissingReference, read_reference

_GROUPS = 5000


def relevance(count: int = 1000, rows: int = 200, columns: int = 20) -> Contest:
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(count, rows, columns)), rng.normal(size=(count, columns)) * (np.arange(columns) < 5)
    y = (x @ weights[..., None])[..., 0] + rng.normal(size=(count, rows))

    def peers() -> list[Side]:
        from sklearn.linear_model import ARDRegression

        def loop() -> list[Any]:
            return [ARDRegression().fit(*problem) for problem in zip(x, y, strict=True)]

        return [Side(loop, len, "ARDRegression", once=True)]

    def check(ours: Any, theirs: list[Any]) -> None:
        # The peer stops early and prunes at a threshold, so the two differ by a part of a posterior sd.
        assert ours.converged.all()
        assert np.quantile(np.abs(ours.coef - [fit.coef_ for fit in theirs]), 0.999) < 0.3 / rows**0.5

    return Contest(Side(lambda: jb.regression.fit(x, y, ard=True), lambda fit: len(fit.beta)), peers, check)


def gaussian_process(rows: int = 1000) -> Contest:
    """Both sides optimise from one start: every parameter at 1, and a length scale for each of two inputs."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 5, (rows, 2))
    y = np.sin(2 * x[:, 0]) + np.cos(x[:, 1]) + rng.normal(0, 0.3, rows)

    def run() -> Any:
        settings = dict(tune=("length_scale", "variance", "noise_variance"), num_starts=1, intercept=False)
        return jb.gp.fit(x, y, jb.gp.rbf([1.0, 1.0], 1.0), noise_variance=1.0, **settings)

    def peers() -> list[Side]:
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        peer = GaussianProcessRegressor(1.0 * kernels.RBF([1.0, 1.0]) + kernels.WhiteKernel(1.0))
        return [Side(lambda: peer.fit(x, y), lambda _: 1, "GaussianProcessRegressor")]

    def check(ours: Any, theirs: Any) -> None:
        assert ours.converged
        assert ours.log_evidence >= theirs.log_marginal_likelihood_value_ - 1e-6

    return Contest(Side(run, lambda _: 1), peers, check)


def subsets(rows: int = 200, columns: int = 20) -> Contest:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    y = x[:, :5] @ np.linspace(0.1, 0.5, 5) + rng.normal(size=rows)

    def loop() -> np.ndarray:
        gram, flags = np.corrcoef(np.c_[x, y].T), np.arange(2**columns)[:, None] >> np.arange(columns) & 1
        logs = np.empty(len(flags))
        for number, row in enumerate(flags):
            inside = np.flatnonzero(row)
            cross = gram[-1, inside]
            unexplained = 1 - cross @ np.linalg.solve(gram[inside[:, None], inside], cross)
            logs[number] = -len(inside) / 2 * math.log1p(rows) - (rows - 1) / 2 * math.log1p(rows * unexplained)
        return np.average(flags, axis=0, weights=np.exp(logs - logs.max()))

    def check(ours: Any, theirs: np.ndarray) -> None:
        np.testing.assert_allclose(ours.inclusion, theirs, atol=1e-9)

    def work(_: Any) -> int:
        return 2**columns

    peer = Side(loop, work, "NumPy loop", once=True)
    return Contest(Side(lambda: jb.regression.select(x, y, g=rows), work), lambda: [peer], check)


def pima() -> Contest:
    """The time to an evidence with two standard errors under 0.01, against that of one run of best NUTS."""
    problem = plain_models.load("G3")

    def peers() -> list[Side]:
        return [Side(side.run, lambda _: 1, side.label) for side in nuts.best_nuts(problem.model, *problem.args)]

    def check(ours: Any, theirs: Any) -> None:
        assert ours.reliable
        assert ours.se < 0.005
        try:
            known = read_reference("published.json")["pima"]["computed"]["tau=0.01"]["log_evidence"][1]
        except MissingReference:
            known = jb.evidence.compute(jax.random.key(1), problem.target(), draws=theirs).log_evidence
        assert abs(ours.log_evidence - known) < 0.02

    return Contest(Side(lambda: jb.evidence.compute(jax.random.key(0), problem.target()), lambda _: 1), peers, check)


def many_evidences(columns: int, count: int = 1000) -> Contest:
    """The evidences of logistic regressions on 100 rows at the default tolerance, against sampling them."""
    x, y = batches.data_sets(batches.logistic, count)
    x, key = x[..., :columns], jax.random.key(0)

    def batch() -> Any:
        return jb.from_numpyro(batches.logistic, x[0], y[0]).condition_each(x=x, y=y)

    def check(ours: Any, _: Any) -> None:
        assert ours.reliable.all()
        assert np.quantile(ours.se, 0.9) < 0.005
        for index in range(3):
            bridged = jb.evidence.compute(key, batch()[index], method="bridge")
            assert abs(ours.log_evidence[index] - bridged.log_evidence) < 4 * math.hypot(ours.se[index], bridged.se)

    peer = Side(lambda: jb.sample(key, batch()), lambda _: count, "jb.sample")
    return Contest(Side(lambda: jb.evidence.compute(key, batch()), lambda _: count), lambda: [peer], check)


def _poisson_groups(group: Any, y: Any, centred: bool) -> None:
    mean, sd = numpyro.sample("mean", dist.Normal(0.0, 2.0)), numpyro.sample("sd", dist.HalfNormal(1.0))
    with numpyro.plate("groups", _GROUPS):
        effects = numpyro.sample("effects", dist.Normal(mean, sd) if centred else dist.Normal())
    numpyro.sample("y", dist.Poisson(jnp.exp(effects if centred else mean + sd * effects)[group]), obs=y)


def _evidence_of_groups(y: np.ndarray, draws: Any) -> float:
    """By sums over grids: of each group's effect, and of the mean and sd within 7 sds of where their draws lie."""
    (totals, counts), (u, step) = np.unique(y.sum(1), return_counts=True), np.linspace(-4, 6, 501, retstep=True)
    mean, sd = (draws[name].mean() + draws[name].std() * np.linspace(-7, 7, 29) for name in ("mean", "sd"))
    priors = np.exp(-(((u - mean[:, None, None]) / sd[:, None]) ** 2) / 2) / (sd[:, None] * math.tau**0.5) * step
    likelihoods = totals * u[:, None] - y.shape[1] * np.exp(u[:, None])
    logs = (np.log(priors @ np.exp(likelihoods - likelihoods.max(0))) + likelihoods.max(0)) @ counts
    logs += -(mean[:, None] ** 2) / 8 - sd**2 / 2 - math.log(math.tau)
    return special.logsumexp(logs) + math.log((mean[1] - mean[0]) * (sd[1] - sd[0])) - special.gammaln(y + 1).sum()


def many_groups(centred: bool, rows: int = 4) -> Contest:
    """The evidence of a Poisson model with an effect for each group, against sampling it."""
    rng, key = np.random.default_rng(0), jax.random.key(0)
    y = rng.poisson(np.exp(rng.normal(1, 0.5, (_GROUPS, 1))), (_GROUPS, rows))

    def target() -> Any:
        return jb.from_numpyro(_poisson_groups, np.arange(_GROUPS).repeat(rows), y.ravel(), centred)

    def check(ours: Any, theirs: Any) -> None:
        assert ours.reliable
        assert abs(ours.log_evidence - _evidence_of_groups(y, theirs)) < 4 * ours.se

    peer = Side(lambda: jb.sample(key, target()), lambda _: 1, "jb.sample")
    return Contest(Side(lambda: jb.evidence.compute(key, target()), lambda _: 1), lambda: [peer], check)


WORKLOADS = [
    Workload("Z1", "ARD on 1,000 regressions, each 200 × 20", "fits/s", (20,), relevance),
    Workload("Z2", "A Gaussian process on 1,000 rows", "fits/s", (2,), gaussian_process),
    Workload("Z3", "All subsets of 20 columns", "subsets/s", (10,), subsets),
    Workload("Z4", "Pima's evidence to ±0.01, against sampling it", "runs/s", (1,), pima),
    Workload("Z5", "1,000 logistic evidences, each 100 × 5", "data sets/s", (1 / 3,), lambda: many_evidences(5)),
    Workload("Z6", "The same, each 100 × 24", "data sets/s", (1 / 3,), lambda: many_evidences(24)),
    Workload("Z7", "The evidence of 5,000 Poisson groups of 4 rows", "runs/s", (1 / 3,), lambda: many_groups(True)),
    Workload("Z8", "The same, non-centred", "runs/s", (1 / 3,), lambda: many_groups(False)),
]
