import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest

import jbayes as jb
from jbayes.validation import _chain
from jbayes.validation._space import space_of
from jbayes.validation._whitening import Whitening, fit_whitening

KEY, SHAPE = jax.random.key(0), (4, 1000)
REGRESSION = jb.Model(
    w=lambda: dist.Normal(0.0, 1e9).expand([2]),
    beta=dist.Gamma(1.0, 1.0),
    sigma=lambda beta: beta**-0.5,
    y=lambda w, sigma, X: dist.Normal(X @ w, sigma),
)


def regression(seed):
    """An intercept near -5000, a precision near 1e-5 and a correlation of -0.999, with exact draws."""
    rng = np.random.default_rng(seed)
    X = np.c_[np.ones(100), rng.normal(200, 9, 100)]
    y = X @ [-5000, 46] + 316 * rng.normal(size=100)
    w, (residual,), *_ = np.linalg.lstsq(X, y)
    beta = rng.gamma(1 + 98 / 2, 1 / (1 + residual / 2), SHAPE)
    w = w + rng.multivariate_normal([0, 0], np.linalg.inv(X.T @ X), SHAPE) / np.sqrt(beta)[..., None]
    return REGRESSION.condition(X=X, y=y), {"w": w, "beta": beta, "sigma": beta**-0.5}


def mixture_density(values, weight, gap, wall):
    """Two modes in x, and in v a lower bound that is not declared."""
    x, v = values["x"], values["v"]
    modes = jnp.logaddexp(-((x - gap) ** 2) / 2, weight - (x + gap) ** 2 / 2)
    return modes + jnp.where(v > wall, -(v**2) / 2, -jnp.inf)


def mixture(weight=0.0, gap=0.0, wall=-100.0):
    """The target, and exact draws of its mode at ``gap``."""
    data = {"weight": weight, "gap": gap, "wall": wall}
    x, v = np.random.default_rng(0).normal(size=(2, *SHAPE))
    target = jb.from_log_density(mixture_density, {"x": 0.0, "v": 0.0}, data=data)
    return target, {"x": x + gap, "v": v}


@pytest.mark.quick
def test_a_badly_scaled_posterior_agrees_and_new_data_compile_nothing(no_compilation):
    target, draws = regression(0)
    result = jb.crosscheck(KEY, target, draws)
    assert result.agrees is True
    assert (result.verdict, result.reasons, result.divergences) == ("agrees", (), 0)
    assert list(result.table.index) == ["w[0]", "w[1]", "beta"]
    assert result.table.loc["beta", "mean"] == pytest.approx(draws["beta"].mean())
    assert result.table.loc["w[0]", "q95"] == pytest.approx(np.quantile(draws["w"][..., 0], 0.95))
    assert str(result).startswith("Cross-check with NUTS: agrees.")
    key, (target, draws) = jax.random.key(1), regression(1)
    with no_compilation():
        assert jb.crosscheck(key, target, {name: x[:3, :900] for name, x in draws.items()}).agrees


def test_a_shift_and_a_wrong_sd_are_named():
    target, draws = regression(0)
    w, beta = draws["w"], draws["beta"]
    wrong = {"w": w + np.array([0, 0.2 * w[..., 1].std()]), "beta": beta.mean() + 1.2 * (beta - beta.mean())}
    result = jb.crosscheck(KEY, target, wrong)
    assert (result.verdict, result.agrees, bool(result)) == ("disagrees", False, False)
    assert sorted(reason.split(" is ")[0] for reason in result.reasons) == ["The mean of w[1]", "The sd of beta"]
    assert result.table.z_mean["w[1]"] > result.threshold < result.table.z_sd["beta"]


@pytest.mark.slow
@pytest.mark.parametrize("beta", [1.0, -1.0])
def test_nuts_finds_the_posterior_whatever_the_draws(beta):
    target, draws = regression(0)
    result = jb.crosscheck(KEY, target, {"w": np.zeros((*SHAPE, 2)), "beta": np.full(SHAPE, beta)})
    assert result.verdict == "disagrees"
    # Each side has an ESS of 4,000 or more.
    error = draws["w"].std((0, 1)) * np.sqrt(2 / 4000)
    assert (abs(result.table.nuts_mean[:2] - draws["w"].mean((0, 1))) < 4 * error).all()


def test_too_few_draws_are_inconclusive():
    target, draws = regression(0)
    result = jb.crosscheck(KEY, target, {name: x[:, :15] for name, x in draws.items()})
    assert (result.verdict, result.agrees) == ("inconclusive", False)
    assert "Take more draws" in result.reasons[0]


@pytest.mark.slow
def test_a_converged_run_that_is_too_short_to_decide_goes_on():
    """An ESS of 1,000 cannot resolve the spread of so skewed a variable."""
    model = jb.Model(x=lambda scale: dist.LogNormal(np.zeros(10), scale))
    target = model.condition(scale=1.0)
    found = []
    for key in jax.random.split(KEY, 3):
        draws = jb.sample(key, target, num_chains=4, num_draws=250)
        result = jb.crosscheck(key, target, draws)
        went_on = "".join(result.reasons).startswith("250 draws of each chain were too few")
        found.append((jb.crosscheck(key, target, dict(draws)).verdict, result.verdict, went_on))
    # By design, one check of right draws in a hundred is a false alarm.
    assert found.count(("inconclusive", "agrees", True)) >= 2, found
    wrong = jb.sample(KEY, model.condition(scale=1.2), num_chains=4, num_draws=250)
    assert jb.crosscheck(KEY, target, wrong).verdict == "disagrees"


@pytest.mark.slow
def test_modes_that_the_draws_missed():
    missed = jb.crosscheck(KEY, *mixture(gap=12.0))
    assert missed.verdict == "inconclusive"
    assert "different regions of x" in missed.reasons[0]
    assert jb.crosscheck(KEY, *mixture(gap=24.0, weight=25.0)).verdict == "disagrees"
    assert jb.crosscheck(KEY, *mixture(gap=24.0, weight=-25.0)).agrees


@pytest.mark.slow
def test_divergences_are_inconclusive():
    target, draws = mixture(wall=0.0)
    result = jb.crosscheck(KEY, target, {**draws, "v": abs(draws["v"])})
    assert result.verdict == "inconclusive"
    assert result.reasons[0].startswith("NUTS diverged")
    assert result.divergences > 0


@pytest.mark.slow
def test_angles_and_entries_that_a_constraint_fixes():
    model = jb.Model(tight=dist.VonMises(np.pi, 20.0), loose=dist.VonMises(1.0, 0.1), R=dist.LKJ(2, 2.0))
    rng, R = np.random.default_rng(0), np.ones((*SHAPE, 2, 2))
    R[..., 0, 1] = R[..., 1, 0] = 2 * rng.beta(2, 2, SHAPE) - 1
    draws = {"tight": rng.vonmises(np.pi, 20, SHAPE), "loose": rng.vonmises(1, 0.1, SHAPE), "R": R}
    result = jb.crosscheck(KEY, model.condition(), draws)
    assert result.agrees, result
    assert result.table.nuts_sd["tight"] < 0.25


def test_bad_input():
    target, draws = regression(0)
    w, beta = draws["w"], draws["beta"]
    for wrong, message in [
        ({"w": w}, "lacks beta"),
        ({"w": w[..., 0], "beta": beta}, "w has shape"),
        ({"w": w[0], "beta": beta[0]}, r"\(chain, draw, 2\)"),
        ({"w": w, "beta": beta * np.nan}, r"beta\[0, 0\] is nan"),
    ]:
        with pytest.raises(jb.errors.DataError, match=message):
            jb.crosscheck(KEY, target, wrong)
    with pytest.raises(jb.errors.ModelError, match="condition"):
        jb.crosscheck(KEY, REGRESSION, draws)
    with pytest.raises(jb.errors.DataError, match="traced"):
        jax.jit(lambda key: jb.crosscheck(key, target, draws))(KEY)


def test_a_density_that_is_nowhere_finite():
    target, draws = mixture(gap=1e200)
    with pytest.raises(jb.errors.InitializationError, match="no start"):
        jb.crosscheck(KEY, target, {**draws, "x": draws["v"]})


def test_gradients_give_a_gaussians_covariance_from_any_points():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(4, 4)) * [1e2, 1, 1e-1, 1]
    covariance, points = root.T @ root, 1e-3 * rng.standard_cauchy((50, 4))
    found = fit_whitening(np.zeros(4), points, points @ np.linalg.inv(covariance)).root
    np.testing.assert_allclose(found.T @ found, covariance, rtol=1e-5)


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    def chain(start, root):
        target, whitening = jb.Model(a=dist.VonMises(0.0, 1.0)).condition(), Whitening(start, root)
        space, lengths = space_of(target, {}), {"num_warmup": 20, "num_draws": 10}
        return _chain.run_chain(jax.random.key(0), start, {}, space, whitening, 0.8, 10, 1, **lengths)

    lowers_for_cuda(chain, np.zeros(1), np.eye(1))
