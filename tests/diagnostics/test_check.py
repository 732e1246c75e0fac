import arviz as az
import jax
import numpy as np
import pytest
import scipy.stats

import jbayes as jb
from jbayes._core.precision import precision_scope
from jbayes.diagnostics import _faults, check, check_each

SHAPES = {
    "normal": lambda z: z,
    "cauchy": lambda z: np.tan(np.pi * (scipy.special.ndtr(z) - 0.5)),
    "lognormal": lambda z: np.exp(2 * z),
    "spike": lambda z: scipy.special.ndtr(z) ** 100,
    "count": lambda z: np.floor(np.exp(z)).astype(int),
    "rare": lambda z: z > 2.5,
    "bimodal": lambda z: z + 10 * np.sign(z),
    "far": lambda z: 1e-60 * (1e8 + z),
}


def assert_fails(verdict, *phrases):
    assert verdict.converged is False
    assert not verdict
    assert any(all(phrase in reason for phrase in phrases) for reason in verdict.reasons), verdict
    assert all(reason in str(verdict) for reason in verdict.reasons)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("chains", "draws", "rho", "superchains"),
    [
        (1, 5001, 0.5, None),
        (4, 1000, 0.3, None),
        (4, 20_000, 0.9, None),
        (64, 500, 0.5, None),
        (130, 300, 0.8, 16),
        (1024, 100, 0.9, 16),
        (4096, 7, 0.9, 16),
        (20_000, 1, 0.0, 64),
        (20_000, 2, 0.99, 32),
    ],
)
def test_good_chains_of_any_distribution_pass(ar1, chains, draws, rho, superchains):
    for seed in range(3):
        arrays = {name: f(ar1([seed, i], (chains, draws), rho)) for i, (name, f) in enumerate(SHAPES.items())}
        verdict = check(arrays, superchains)
        assert verdict.converged is True, verdict
        assert verdict.reasons == ()


@pytest.mark.slow
@pytest.mark.parametrize("distribution", [scipy.stats.norm(), scipy.stats.t(5), scipy.stats.gamma(2)])
@pytest.mark.parametrize(("draws", "step"), [(3, 3.0), (12, 10.0), (60, 10.0), (300, 3.0)])
def test_rejections_in_short_metropolis_chains_are_not_frozen(metropolis, distribution, draws, step):
    verdict = check({"x": metropolis(0, 4096, draws, distribution, step)}, 16)
    assert verdict.converged, verdict


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize(("chains", "draws", "superchains"), [(4, 10_000, None), (256, 160, 16)])
def test_verdict_agrees_with_the_table_around_the_limits(ar1, name, chains, draws, superchains):
    rng, seen = np.random.default_rng(0), set()
    groups = (np.arange(chains) * (superchains or chains) // chains)[:, None]
    for seed, size in enumerate(np.geomspace(0.02, 0.8, 6)):
        z, offsets = ar1(seed, (chains, draws), 0.5), size * rng.normal(size=chains)[groups]
        for changed in (z + offsets, z * np.exp(offsets), ar1(seed, (chains, draws), 1 - 0.01 / size)):
            arrays = {"x": SHAPES[name](changed)}
            row = jb.diagnostics.summary(arrays, superchains).loc["x"]
            expected = bool(row.rhat <= 1.01 and min(row.ess_bulk, row.ess_tail) >= 400)
            verdict = check(arrays, superchains)
            about_chains = any(reason.startswith("Chain") for reason in verdict.reasons)
            assert verdict.converged == (expected and not about_chains), (row, verdict)
            assert not (about_chains and size < 0.1), verdict
            seen.add(verdict.converged)
    assert seen == {True, False}


def test_long_chains_are_ranked_in_full_only_where_they_are_in_doubt(ar1, monkeypatch, no_compilation):
    jax.jit(lambda x: x + 1)(0.0)
    shapes, rank = [], _faults.rank
    monkeypatch.setattr(_faults, "rank", lambda x, least: shapes.append(x.shape) or rank(x, least))
    x = ar1(0, (256, 400, 3), 0.5)
    with no_compilation():
        assert check({"x": x, "y": np.exp(x)}, 16).converged
        assert check({"x": x.reshape(8, -1, 3)}).converged
        assert max(chains * draws for _, chains, draws in shapes) < x[..., 0].size / 8
        x[:128, :, 1] += 1
        rhat = jb.diagnostics.nested_rhat(x[..., 1], 16, drift=True)
        assert_fails(check({"x": x}, 16), f"Nested R-hat is {rhat:.2f}", "x[1]", "location")
    assert [shape for shape in shapes if shape[1:] == (256, 400)] == [(1, 256, 400)]


@pytest.mark.parametrize(("shape", "time"), [((256, 512), 8), ((64, 4000), 60)])
def test_thinning_hides_no_split_rhat_that_arviz_finds(ar1, shape, time):
    """Every so many of these draws are independent, and those alone would pass."""
    x = ar1(0, shape, (time - 1) / (time + 1))
    assert_fails(check({"x": x}), f"R-hat is {float(az.rhat(x)):.2f}")


@pytest.mark.parametrize("shape", [(4, 250), (4, 3000), (16, 1000), (128, 200), (8, 20_000)])
def test_a_goal_for_bulk_ess_is_met_when_arviz_says_so(ar1, shape):
    """Each data set's verdict is also that of ``check``, alone or among others."""
    times = np.maximum(np.prod(shape) / np.array([100, 700, 900, 1100, 1400, 5000, 50_000]), 1)
    batch = np.stack([np.exp(ar1(k, (*shape, 9), (time - 1) / (time + 1)) / 2) for k, time in enumerate(times)])
    with precision_scope(np.float64):
        converged, _, ess, _ = check_each({"x": batch}, None, (), bulk_goal=1000)
        alone = [check_each({"x": x[None]}, None, ())[0][0] for x in batch]
    assert converged.tolist() == alone == [check({"x": x}).converged for x in batch]
    expected = np.array([min(float(az.ess(x[..., k])) for k in range(9)) for x in batch])
    assert ((ess >= 1000) == (expected >= 1000))[converged].all()
    np.testing.assert_allclose(np.minimum(ess, 1500)[converged], np.minimum(expected, 1500)[converged], rtol=0.25)


@pytest.mark.parametrize(("shape", "superchains"), [((4, 1000), None), ((64, 4001), None), ((2048, 101), 16)])
class TestFaults:
    def test_one_frozen_chain(self, ar1, shape, superchains):
        w = ar1(0, (*shape, 2, 2), 0.3)
        w[3, :, 1, 0] = 0.6
        verdict = check({"a": w[..., 0, 0], "w": w}, superchains)
        assert_fails(verdict, "Chain 3 is frozen", "w[1, 0]")
        assert "frozen" in verdict.reasons[0]

    def test_a_frozen_chain_of_a_discrete_variable(self, ar1, shape, superchains):
        k = ar1(0, shape) > 0
        k[1] = True
        assert_fails(check({"k": k}, superchains), "Chain 1 is frozen")

    def test_constants(self, ar1, shape, superchains):
        x, ones = ar1(0, shape), np.ones(shape, int)
        assert check({"x": x, "k": ones}, superchains).converged
        assert_fails(check({"x": x, "c": 0.1 * ones}, superchains), "Chains 0 to", "frozen: c")
        assert_fails(check({"k": ones}, superchains), "frozen: k")
        assert_fails(check({"x": x[:, :1] * ones}, superchains), "frozen: x")

    @pytest.mark.parametrize("value", [np.nan, np.inf])
    def test_one_value_that_is_not_finite(self, ar1, shape, superchains, value):
        for draw in (1, shape[1] // 2):
            x = ar1(0, (*shape, 2))
            x[2, draw, 1] = value
            verdict = check({"x": x}, superchains)
            assert_fails(verdict, "x[1] is not finite", f"chain 2 at draw {draw}")
            assert len(verdict.reasons) == 1

    def test_a_huge_value_is_finite(self, ar1, shape, superchains):
        x = ar1(0, shape)
        x[2, 0] = 1e300
        assert check({"x": x}, superchains).converged

    def test_a_drift_common_to_all_chains(self, ar1, shape, superchains):
        assert_fails(check({"x": ar1(0, shape) + np.linspace(0, 1, shape[1])}, superchains), "R-hat", "drifting")

    def test_chains_of_unequal_spread(self, ar1, shape, superchains):
        x = SHAPES["cauchy"](ar1(0, shape))
        x[: shape[0] // 2] *= 3
        assert_fails(check({"x": x}, superchains), "R-hat", "spread")

    def test_modes_inside_each_superchain(self, ar1, shape, superchains):
        x = ar1(0, shape, 0.3)
        x[::2] += 2
        assert_fails(check({"x": x}, superchains), "different regions of x")

    def test_one_chain_in_another_mode(self, ar1, shape, superchains):
        x = ar1(0, shape, 0.3)
        x[2] += 30
        assert_fails(check({"x": x}, superchains), *(["R-hat"] if shape[0] == 4 else ["Chain 2 never enters"]))

    def test_nearly_frozen_chains(self, ar1, shape, superchains):
        starts = ar1(1, (superchains or shape[0], 1))
        x = starts.repeat(shape[0] // len(starts), axis=0) + 1e-3 * ar1(0, shape).cumsum(1)
        assert_fails(check({"x": x}, superchains), "R-hat")

    def test_angles_across_the_cut(self, ar1, shape, superchains):
        theta = np.pi + 0.2 * ar1(0, shape)
        theta[::2] -= 2 * np.pi
        assert check({"theta": theta}, superchains, circular=["theta"]).converged
        assert not check({"theta": theta}, superchains).converged


def test_sticky_tails_fail_on_tail_ess():
    rng = np.random.default_rng(0)
    x = -abs(rng.normal(size=(4, 20_000))) * rng.choice([-0.1, 1], size=(4, 20_000))
    x = np.where(np.arange(20_000) % 5000 < 300, 0.5 + rng.random(x.shape), x)
    assert_fails(check({"x": x}), "Tail ESS", "for x")


def test_too_few_draws(ar1):
    assert_fails(check({"x": ar1(0, (4, 60))}), "ESS is", "below 400")
    assert_fails(check({"x": ar1(0, (1000, 1))}), "cannot be judged", "superchains")
    assert_fails(check({"x": ar1(0, (1, 1))}), "cannot be judged")
    assert_fails(check({"x": np.ones((1000, 1))}, 2), "frozen")


@pytest.mark.quick
def test_traced_verdicts_equal_eager_ones(ar1):
    shape, superchains = (512, 81), 8
    batch = np.stack([ar1(seed, shape) for seed in range(7)])
    batch[1, 1] = 0.6
    batch[2, ::2] += 2
    batch[3, 0, shape[1] // 2] = np.nan
    batch[4, 2] += 30
    batch[5] += np.linspace(0, 0.45, shape[1])
    batch[6] += np.linspace(0, 0.8, shape[1])
    verdict = jax.jit(jax.vmap(lambda x: check({"x": x, "k": np.ones(shape, int)}, superchains)))(batch)
    assert verdict.converged.tolist() == [check({"x": x}, superchains).converged for x in batch]
    assert verdict.converged.tolist()[:5] == [True, False, False, False, False]


@pytest.mark.slow
def test_lowers_for_cuda(lowers_for_cuda):
    lowers_for_cuda(lambda x: check({"x": x}), np.zeros((4, 100), np.float32))
    lowers_for_cuda(lambda x: check({"x": x}, 16, circular=["x"]), np.zeros((256, 100, 2), np.float32))


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        (np.zeros((4, 10)), {}, "must map names"),
        ({"a": np.zeros(10)}, {}, "a has shape"),
        ({"a": np.zeros((4, 10)), "b": np.zeros((4, 9))}, {}, "b has 4 chains of 9"),
        ({"a": np.zeros((4, 10))}, {"circular": ["b"]}, "circular names 'b'"),
        ({"a": np.zeros((4, 10))}, {"superchains": 1}, "from 2 superchains"),
    ],
)
def test_bad_input(arrays, options, message):
    with pytest.raises(jb.errors.DataError, match=message):
        check(arrays, **options)


@pytest.mark.parametrize(("chains", "apart"), [(4, 1), (8, 2), (12, 3), (16, 5)])
def test_a_minority_of_chains_in_another_mode_is_named(chains, apart):
    x = np.random.default_rng(0).normal(size=(chains, 500)) + 24 * (np.arange(chains) < apart)[:, None]
    assert "different regions" in jb.diagnostics.check({"x": x}).reasons[0]
