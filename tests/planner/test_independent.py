"""Independent draws of batches, against dense linear algebra on a grid of precisions."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import integrate, stats

import jbayes as jb
from jbayes._core.precision import precision_scope
from jbayes.errors import ConvergenceWarning, FitWarning
from jbayes.planner._analysis.graph import graph_of
from jbayes.planner._analysis.nodes import Unproved
from jbayes.planner._updates.envelope import Marginal, envelope
from jbayes.planner._updates.independent import semi_conjugate

KEY = jax.random.key(0)
MEAN, SDS = np.array([0.5, -1.0, 0.0]), np.array([2.0, 0.3, 1.0])
REGRESSION = jb.Model(
    tau=lambda a, b: dist.Gamma(a, b),
    w=lambda unit: dist.Normal(unit * MEAN, unit * SDS),
    y=lambda w, tau, x: dist.Normal(x @ w, tau**-0.5),
)


def data(rows, sets=16, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(sets, rows, 3))
    return x, x @ [1.0, -0.5, 0.2] + rng.normal(size=(sets, rows)) * np.geomspace(0.2, 5, sets)[:, None]


def transformed(tau, w, x, y, a, b, mean=MEAN, prior=lambda tau: SDS**-2.0, noise=lambda tau: tau):
    """Numbers that are independent and uniform if the draws are right: the cdf of τ, and those of w given τ."""

    def conditional(tau):
        tau = tau[:, None]
        diagonal, beta = prior(tau) + 0 * tau, noise(tau) + 0 * tau
        precision = diagonal[..., None] * np.eye(len(mean)) + beta[..., None] * (x.T @ x)
        center = np.linalg.solve(precision, (diagonal * mean + beta * (y @ x))[..., None])[..., 0]
        squares = (diagonal * (center - mean) ** 2).sum(1) + (beta * (y - center @ x.T) ** 2).sum(1)
        logs = np.log(np.where(diagonal > 0, diagonal, 1)).sum(1) + len(y) * np.log(beta[:, 0])
        return center, precision, (logs - squares - np.linalg.slogdet(precision)[1]) / 2

    tau, w = tau.ravel(), w.reshape(tau.size, -1)
    grid = np.linspace(np.log(tau.min()) - 12, np.log(tau.max()) + 12, 20001)
    log = conditional(np.exp(grid))[2] + a * grid - b * np.exp(grid)
    cdf = integrate.cumulative_trapezoid(np.exp(log - log.max()), initial=0)
    center, precision, _ = conditional(tau)
    white = np.einsum("nij,ni->nj", np.linalg.cholesky(precision), w - center)
    return np.column_stack([np.interp(np.log(tau), grid, cdf / cdf[-1]), stats.norm.cdf(white)])


def assert_exact(draws, parts):
    """In each data set, and in all together. Nor do they depend on each other, or on the draw before."""
    assert draws._sequel.shortcut.all()
    assert draws.converged.all()
    parts = np.array(parts)
    assert stats.kstest(parts, "uniform", axis=1).pvalue.min() > 1e-4 / parts[:, 0].size
    pooled = parts.reshape(-1, parts.shape[-1])
    assert stats.kstest(pooled, "uniform").pvalue.min() > 1e-5
    for scores in (pooled, np.abs(pooled - 0.5)):
        pairs = np.corrcoef(np.hstack([scores[1:], scores[:-1]]).T)
        assert np.abs(pairs - np.eye(len(pairs))).max() < 5 / len(pooled) ** 0.5


def assert_regressions(x, y, a=2.0, b=2.0, unit=1.0, **options):
    draws = jb.sample(KEY, REGRESSION.condition(a=a, b=b, unit=unit).condition_each(x=x, y=y), **options)
    own = dict(a=a, b=b, mean=unit * MEAN, prior=lambda tau: (unit * SDS) ** -2.0)
    assert_exact(draws, [transformed(*row, **own) for row in zip(draws["tau"], draws["w"], x, y, strict=True)])
    return draws


@pytest.mark.quick
@pytest.mark.slow
def test_the_noise_precision_is_drawn_with_the_weights_integrated_out():
    assert_regressions(*data(12), num_draws=2000)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_units_change_nothing(unit):
    x, y = data(12)
    assert_regressions(x, unit * y, b=2 * unit**2, unit=unit)


@pytest.mark.slow
def test_hard_designs():
    x, y = data(12)
    x[:4, :, 1], x[4:8, :, 2], x[8:12] = x[:4, :, 0], 0, 1e4 * x[8:12]
    x[12:, :, 0], y[12:] = 1, y[12:] + 1e7
    assert_regressions(x, y)
    assert_regressions(x[::-1] * [1, 1e-3, 1], y, a=1e-3, b=1e-3)


@pytest.mark.slow
def test_both_modes_of_a_conflict_between_prior_and_data_get_their_weight():
    """Either the noise is small and the prior wrong, or the reverse. A Gibbs sweep would keep to one."""
    x, y = data(12, seed=1)
    x[..., 0], x[..., 1:] = 1, 0
    y = 0.01 * (y - y.mean(1, keepdims=True)) / y.std(1, keepdims=True) + np.linspace(26.0, 28.0, 16)[:, None]
    draws = assert_regressions(x, y, a=1e-3, b=1e-4, num_draws=2000)
    shares = (draws["tau"] > 1).mean((1, 2))
    assert ((shares > 0.1) & (shares < 0.9)).sum() > 3


@pytest.mark.slow
def test_unequal_lengths_down_to_fewer_rows_than_weights():
    x, y = data(16)
    assert_regressions(*([array[k, : k + 1] for k in range(16)] for array in (x, y)))


@pytest.mark.slow
def test_many_rows():
    assert_regressions(*data(2000, sets=3))


FORMS = {
    "a variance, and flat weights": (
        dict(
            s=dist.InverseGamma(3.0, 2.0),
            w=dist.ImproperUniform(constraints.real, (), (3,)),
            y=lambda w, s, x: dist.Normal(x @ w, jnp.sqrt(s)),
        ),
        -1,
        dict(a=3, b=2, prior=lambda tau: np.zeros(3)),
    ),
    "a flat sd": (
        dict(
            s=dist.ImproperUniform(constraints.positive, (), ()),
            w=lambda: dist.MultivariateNormal(MEAN, np.diag(SDS**2)),
            y=lambda w, s, x: dist.Normal(x @ w, 3 * s),
        ),
        -2,
        dict(a=-0.5, b=0, noise=lambda tau: tau / 9),
    ),
    "the prior's precision": (
        dict(
            s=dist.Gamma(2.0, 1.0), w=lambda s: dist.Normal(MEAN, SDS * s**-0.5), y=lambda w, x: dist.Normal(x @ w, 2.0)
        ),
        1,
        dict(a=2, b=1, prior=lambda tau: tau / SDS**2, noise=lambda tau: 0.25),
    ),
    "a precision of both": (
        dict(
            s=dist.Exponential(0.5),
            w=lambda s: dist.Normal(MEAN, SDS * s**-0.5),
            y=lambda w, s, x: dist.Normal(x @ w, s**-0.5),
        ),
        1,
        dict(a=1, b=0.5, prior=lambda tau: tau / SDS**2),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_other_forms(form):
    (variables, exponent, own), (x, y) = FORMS[form], data(12)
    draws = jb.sample(KEY, jb.Model(**variables).condition_each(x=x, y=y))
    rows = zip(draws["s"] ** exponent, draws["w"], x, y, strict=True)
    assert_exact(draws, [transformed(*row, **own) for row in rows])


@pytest.mark.slow
def test_an_intercept_with_group_effects_and_a_count_that_shares_the_precision():
    group, counts, y = np.arange(12) % 2, np.arange(16), data(12)[1]
    model = jb.Model(
        level=dist.Normal(MEAN[0], SDS[0]),
        tau=dist.Gamma(2.0, 2.0),
        effect=dist.Normal(MEAN[1:], SDS[1:]),
        y=lambda level, effect, tau: dist.Normal(level + effect[group], tau**-0.5),
        count=lambda tau: dist.Poisson(3 * tau),
    )
    draws = jb.sample(KEY, model.condition_each(y=y, count=counts))
    w = np.concatenate([draws["level"][..., None], draws["effect"]], -1)
    x = np.column_stack([np.ones(12), np.eye(2)[group]])
    assert_exact(draws, [transformed(draws["tau"][k], w[k], x, y[k], 2 + counts[k], 5) for k in range(16)])


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(dict(tau=dist.LogNormal(0.0, 1.0)), id="prior"),
        pytest.param(dict(y=lambda w, tau, x: dist.StudentT(4.0, x @ w, tau**-0.5)), id="tails"),
        pytest.param(dict(y=lambda w, tau, x: dist.Normal(x @ w + tau, tau**-0.5)), id="location"),
        pytest.param(dict(y=lambda w, tau, x: dist.Normal(x @ w**3, tau**-0.5)), id="curved"),
        pytest.param(dict(y=lambda w, tau, x: dist.Normal(x @ w, jnp.where(x[:, 0] > 0, tau**-0.5, 1))), id="where"),
        pytest.param(
            dict(y=lambda w, tau, x: dist.Normal(x @ w, jnp.concatenate([jnp.full(6, tau**-0.5), jnp.ones(6)]))),
            id="some rows",
        ),
        pytest.param(dict(w=lambda tau: dist.Normal(MEAN, tau)), id="two powers"),
    ],
)
def test_what_is_not_of_this_form_is_refused(change):
    plain = dict(tau=dist.Gamma(2.0, 2.0), w=dist.Normal(MEAN, SDS), y=lambda w, tau, x: dist.Normal(x @ w, tau**-0.5))
    x, y = data(12)
    with precision_scope(np.float64), pytest.raises(Unproved):
        semi_conjugate(graph_of(jb.Model(**plain | change).condition(x=x[0], y=y[0])))


@pytest.mark.slow
def test_an_improper_posterior_gets_the_plan_and_its_verdict():
    x, y = data(12, sets=4)
    x[1, :, 2] = 0
    with pytest.warns(ConvergenceWarning, match=r"1 of 4 data sets \(1\)"):
        draws = jb.sample(KEY, jb.Model(**FORMS["a variance, and flat weights"][0]).condition_each(x=x, y=y))
    assert draws._sequel.shortcut.tolist() == draws.converged.tolist() == [True, False, True, True]


@pytest.mark.slow
def test_the_verdict_counts_independent_draws():
    x, y = data(12, sets=600)
    batch = REGRESSION.condition(a=2.0, b=2.0, unit=1.0).condition_each(x=x, y=y)
    assert "exact, independent draws: of tau" in repr(jb.plan(batch))
    draws = jb.sample(KEY, batch, num_draws=100)
    longer = draws.extend(20)
    assert not jb.diagnostics.check(longer)
    assert draws.converged.all()
    assert longer.converged.all()
    assert longer.at(0).converged
    assert not np.isin(longer["tau"][:, :, 100:], draws["tau"]).any()
    with pytest.warns(ConvergenceWarning, match="ESS"):
        assert not jb.sample(KEY, batch, num_draws=30).converged.any()


@pytest.mark.slow
def test_a_bad_data_set_a_checkpoint_and_running_summaries_change_no_draw(tmp_path):
    (x, y), shared = data(12), REGRESSION.condition(a=2.0, b=2.0, unit=1.0)
    batch = shared.condition_each(x=x, y=y)
    draws = jb.sample(KEY, batch)
    for _ in range(2):
        np.testing.assert_array_equal(jb.sample(KEY, batch, checkpoint=tmp_path)["w"], draws["w"])
    summed = jb.sample(KEY, batch, keep=())
    assert summed.converged.all()
    np.testing.assert_allclose(summed.summary()[["mean", "sd"]], draws.summary()[["mean", "sd"]], rtol=1e-8)
    good = np.arange(16) > 0
    with pytest.warns(FitWarning, match="1 of 16"):
        spoilt = jb.sample(KEY, shared.condition_each(x=x, y=np.where(good[:, None], y, np.nan)))
    np.testing.assert_array_equal(spoilt.converged, good)
    np.testing.assert_array_equal(spoilt["w"][good], draws["w"][good])


@pytest.mark.slow
def test_the_envelope_lies_above_the_density_and_close_to_it():
    rng, count = np.random.default_rng(0), 500
    share = 1 / (1 + 10 ** rng.uniform(-6, 6, (count, 3)))
    fixed = rng.normal(size=share.shape) * 10 ** rng.uniform(-1, 1.5, (count, 1)) * np.sqrt(share * (1 - share))
    # About a joint mode the shifts cancel, and the rate holds at least what the weights could explain.
    shape = (fixed**2 / share).sum(1) / 2 + 10 ** rng.uniform(0.5, 6, count)
    with precision_scope(np.float64):
        marginals = Marginal(shape, shape, share, fixed, -fixed)
        found = jax.device_get(jax.jit(jax.vmap(envelope, (0, None)))(marginals, 24.0))
    anchor, top, run, drop = np.moveaxis(found.rows, -1, 0)[..., None]
    fall = np.log1p(np.linspace(0.001, 0.999, 41) * drop)
    r = np.exp(u := anchor + fall * run)
    p = 1 + (r[..., None] - 1) * share[:, None, None]
    log = (
        shape[:, None, None] * (u - r) + (((1 - r[..., None]) * fixed[:, None, None]) ** 2 / p - np.log(p)).sum(-1) / 2
    )
    gaps, weights = top + fall - log, np.diff(found.before, append=1)
    assert found.sound.all()
    assert (gaps > -1e-7 * (1 + np.abs(log))).all()
    assert (np.exp(-np.abs(gaps)).mean(2) * weights).sum(1).min() > 0.9
