"""Tails that draws seldom meet, in models whose evidence is known."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import fft, special, stats

import jbayes as jb
from jbayes.errors import ConvergenceWarning
from jbayes.evidence._defensive import Defended, defended
from jbayes.evidence._importance import Proposal

KEY = jax.random.key(0)


def test_a_defended_proposal_has_the_density_of_its_draws():
    fit = Proposal(np.array([1.0, 2.0]), np.array([[1.0, 0.0], [0.5, 2.0]]))
    proposal = Defended(fit, np.array([[0.0, 3.0, -12.0], [0.0, 1.0, 2.0]]), np.array([0.7, 0.2, 0.1]))
    points = proposal.draw(np.random.default_rng(0), 100_000)
    for center in ([1, 2], [5, 6], [-8, 0]):
        weights = np.exp(stats.norm.logpdf(points, center, 1.5).sum(1) - proposal.log_density(points))
        assert weights.mean() == pytest.approx(1, abs=4 * stats.sem(weights))


@pytest.mark.parametrize(("tail", "least", "most"), [(stats.cauchy(), 0.003, 0.05), (stats.laplace(), 0, 1e-6)])
def test_the_mass_that_rounding_hides_is_told_from_the_last_probes(tail, least, most):
    draws = np.random.default_rng(0).normal(size=(2000, 1))
    assert least < defended(draws, lambda x: np.where(x[:, 0] < -20, np.nan, tail.logpdf(x[:, 0])))[1] < most


@pytest.mark.slow
def test_a_tail_along_no_coordinate_counts_though_the_chains_missed_it():
    """Each row may be an outlier, which frees one combination of the weights. The draws hold no outlier."""
    rng, x = np.random.default_rng(0), fft.dct(np.eye(6), type=4, norm="ortho")
    y, labels = rng.normal(size=6), dist.Categorical(np.array([0.995, 0.005]))
    target = jb.Model(
        w=dist.Normal(np.zeros(6), 300.0),
        y=lambda w: dist.MixtureSameFamily(labels, dist.Normal(jnp.outer(x @ w, np.eye(2)[0]), np.array([1.0, 300.0]))),
    ).condition(y=y)
    exact = np.log(0.995 * stats.norm.pdf(y, 0, np.hypot(300, 1)) + 0.005 * stats.norm.pdf(y, 0, 300)).sum()
    draws = {"w": rng.normal(y, 1, (4, 2000, 6)) @ x}
    found = jb.evidence.compute(KEY, target, draws=draws)
    assert found.reliable
    assert found.se < 0.006
    assert found.log_evidence == pytest.approx(exact, abs=4 * found.se)
    with pytest.warns(ConvergenceWarning, match="seldom meet|too uneven"):
        assert not jb.evidence.compute(KEY, target, method="importance", draws=draws).reliable


@pytest.mark.slow
def test_a_field_counts_the_long_tail_of_its_scale_toward_zero():
    """The data are scaled so that the tail holds 3% of the posterior. The draws hold none of it."""
    size, (grid, step) = 100, np.linspace(-25, 1, 2000, retstep=True)
    values, vectors = np.linalg.eigh(np.minimum.outer(*[np.arange(1.0, size + 1)] * 2))
    rng, variances, far = np.random.default_rng(1), 1 + np.exp(2 * grid)[:, None] * values, grid < -5
    noise, walk = rng.normal(size=size), np.cumsum(rng.normal(size=size))
    for y in noise + np.linspace(0, 0.5, 400)[:, None] * walk:
        logs = (
            stats.norm.logpdf(grid, -2, 4)
            - np.sum((y @ vectors) ** 2 / variances + np.log(2 * np.pi * variances), 1) / 2
        )
        if special.softmax(logs)[far].sum() < 0.03:
            break
    target = jb.Model(
        sd=dist.LogNormal(-2.0, 4.0),
        z=dist.Normal().expand([size]),
        y=lambda sd, z: dist.Normal(jnp.cumsum(sd * z), 1.0),
    ).condition(y=y)
    draws = np.exp(rng.choice(grid[~far], (4, 1000), p=special.softmax(logs[~far])))
    found = jb.evidence.compute(KEY, target, draws={"sd": draws})
    assert (found.method, found.reliable) == ("importance", True)
    assert found.se < 0.006
    assert found.log_evidence == pytest.approx(special.logsumexp(logs) + np.log(step), abs=4 * found.se)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 6])
def test_the_error_of_an_optimised_evidence_allows_for_tails(rows):
    """A row that may be an outlier gives its effect a tail. Six effects are integrated as groups."""
    rng, labels = np.random.default_rng(0), dist.Categorical(np.array([0.995, 0.005]))
    y, wide = rng.normal(size=rows), rng.normal(0, 300, 50)
    target = jb.Model(
        sd=dist.LogNormal(3.0, 2.0),
        wide=lambda sd: dist.Normal(0.0, sd),
        m=lambda sd: dist.Normal(np.zeros(rows), sd),
        y=lambda m: dist.MixtureSameFamily(labels, dist.Normal(m[:, None], np.array([1.0, 300.0]))),
    ).condition(y=y, wide=wide)
    found = jb.evidence.optimize(KEY, target, over=["sd"])
    sd = found.values["sd"]
    exact = np.log(stats.norm.pdf(y[:, None], 0, np.hypot(sd, [1, 300])) @ [0.995, 0.005]).sum()
    assert (found.method, found.converged) == ("quadrature", True)
    assert found.se < 0.01 * rows
    assert found.log_evidence == pytest.approx(exact + stats.norm.logpdf(wide, 0, sd).sum(), abs=2 * found.se)
