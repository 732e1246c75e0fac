import functools

import arviz as az
import jax
import numpy as np
import pytest
import scipy.stats

import jbayes as jb
from jbayes.diagnostics import _mcse

STATISTICS = {
    "rhat": (jb.diagnostics.rhat, az.rhat),
    "ess_bulk": (jb.diagnostics.ess_bulk, functools.partial(az.ess, method="bulk")),
    "ess_tail": (jb.diagnostics.ess_tail, functools.partial(az.ess, method="tail", prob=(0.05, 0.95))),
    "mcse_mean": (jb.diagnostics.mcse_mean, functools.partial(az.mcse, method="mean")),
    "mcse_sd": (jb.diagnostics.mcse_sd, functools.partial(az.mcse, method="sd")),
    "mcse_quantile": (
        functools.partial(jb.diagnostics.mcse_quantile, probability=0.3),
        functools.partial(az.mcse, method="quantile", prob=0.3),
    ),
}


@pytest.fixture(scope="module")
def varied(ar1):
    def make(chains, draws):
        z = ar1(0, (chains, draws, 8), 0.5)
        offsets = np.arange(chains)[:, None]
        columns = [
            z[..., 0],
            ar1(1, (chains, draws), 0.98),
            ar1(2, (chains, draws), -0.7),
            z[..., 1] / z[..., 2],
            np.round(2 * z[..., 3]),
            z[..., 4] > 0.5,
            z[..., 5] + 3 * offsets,
            z[..., 6] * (1 + offsets),
        ]
        return np.stack(columns, axis=-1)

    return make


def by_arviz(function, draws):
    return np.array([float(np.squeeze(function(draws[..., k]))) for k in range(draws.shape[-1])])


@pytest.mark.quick
@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize("shape", [(4, 301), (5, 12)])
def test_equals_arviz(varied, name, shape):
    ours, theirs = STATISTICS[name]
    draws = varied(*shape)
    np.testing.assert_allclose(ours(draws), by_arviz(theirs, draws), rtol=1e-9)


@pytest.mark.slow
def test_traced_and_batched_equal_eager(varied):
    batch = np.stack([varied(4, 301), -varied(4, 301)])
    functions = [ours for ours, _ in STATISTICS.values()] + [
        functools.partial(jb.diagnostics.nested_rhat, superchains=2)
    ]
    with jax.enable_x64(True):
        traced = jax.jit(jax.vmap(lambda x: [function(x) for function in functions]))(batch)
    for function, found in zip(functions, traced, strict=True):
        np.testing.assert_allclose(found, [function(x) for x in batch], rtol=1e-9)


@pytest.mark.slow
def test_lowers_for_cuda(varied, lowers_for_cuda):
    def everything(x):
        return [ours(x) for ours, _ in STATISTICS.values()], jb.diagnostics.nested_rhat(x, 2)

    lowers_for_cuda(everything, varied(4, 20))


@pytest.mark.parametrize("name", STATISTICS)
def test_units_integers_and_new_data_compile_nothing(varied, no_compilation, name):
    function, draws = STATISTICS[name][0], np.round(64 * varied(4, 301))
    expected = function(draws)
    with no_compilation():
        np.testing.assert_array_equal(function(draws.astype(int)), expected)
        for unit in (2.0**-400, 2.0**400):
            found = function((draws + 2**30) * unit)
            np.testing.assert_allclose(found / (unit if name.startswith("mcse") else 1), expected, rtol=1e-9)


def test_shards_keep_the_order_and_shape(ar1):
    draws = ar1(3, (4, 1000, 7, 11), 0.5)
    expected = by_arviz(az.rhat, draws.reshape(4, 1000, -1)).reshape(7, 11)
    np.testing.assert_allclose(jb.diagnostics.rhat(draws), expected, rtol=1e-10)


def nested_by_definition(x, ids, drift):
    n = x.shape[1] // 2
    if x.shape[1] >= (2 if drift else 4):
        x, ids = np.concatenate([x[:, :n], x[:, -n:]]), np.concatenate([ids, ids + drift * 1000])

    def one(x):
        z = scipy.stats.norm.ppf((scipy.stats.rankdata(x).reshape(x.shape) - 3 / 8) / (x.size + 1 / 4))
        groups = [z[ids == k] for k in np.unique(ids)]
        within = [g.mean(1).var(ddof=1) + (g.var(1, ddof=1).mean() if x.shape[1] > 1 else 0) for g in groups]
        return np.sqrt(1 + np.var([g.mean() for g in groups], ddof=1) / np.mean(within))

    return max(one(x), one(abs(x - np.median(x))))


@pytest.mark.slow
@pytest.mark.parametrize(("draws", "drift"), [(1, False), (3, True), (9, False)])
def test_nested_rhat_with_uneven_shuffled_superchains(varied, draws, drift):
    x, ids = varied(50, draws), np.random.default_rng(0).permutation(np.arange(50) % 7 * 3)
    expected = [nested_by_definition(x[..., k], ids, drift) for k in range(x.shape[-1])]
    np.testing.assert_allclose(jb.diagnostics.nested_rhat(x, ids, drift=drift), expected, rtol=1e-10)


@pytest.mark.quick
def test_nested_rhat_equals_arviz(varied):
    stats = pytest.importorskip("arviz_stats.base", reason="nested R-hat is in ArviZ 1 and later").array_stats
    x = varied(12, 21)
    expected = by_arviz(lambda x: stats.rhat_nested(x, np.arange(12) // 4), x)
    np.testing.assert_allclose(jb.diagnostics.nested_rhat(x, 3), expected, rtol=1e-10)


def test_beta_quantile_at_any_size():
    a, b = np.array([1.0, 1.0, 1.5, 20, 1e6, 3, 5e7]), np.array([1.0, 50, 10, 380, 2e7, 1e5, 1.2])
    for level in (0.1586553, 0.8413447):
        np.testing.assert_allclose(scipy.stats.beta.cdf(_mcse._beta_quantile(a, b, level), a, b), level, rtol=1e-6)


def test_a_bad_component_spoils_no_other(varied):
    draws = varied(4, 301)
    expected = jb.diagnostics.ess_bulk(draws)
    draws[1, 150, 2], expected[2] = np.inf, np.nan
    with pytest.warns(jb.errors.ConvergenceWarning, match="Components 2 "):
        np.testing.assert_array_equal(jb.diagnostics.ess_bulk(draws), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jb.diagnostics.rhat(np.zeros(10)), "chain, draw"),
        (lambda: jb.diagnostics.rhat(np.zeros((10, 1))), "nested_rhat"),
        (lambda: jb.diagnostics.mcse_mean([[0, 1, np.nan, 3]]), r"draws\[0, 2\] is nan"),
        (lambda: jb.diagnostics.ess_bulk(np.zeros((1, 3))), "4 draws or 2 chains"),
        (lambda: jb.diagnostics.mcse_quantile(np.zeros((2, 8)), 1.0), "between 0 and 1"),
        (lambda: jb.diagnostics.nested_rhat(np.zeros((4, 8)), 5), "one per chain"),
        (lambda: jb.diagnostics.nested_rhat(np.zeros((4, 8)), [0, 1]), "each of the 4 chains"),
        (lambda: jb.diagnostics.nested_rhat(np.zeros((4, 8)), [0, 0, 0, 1]), "differ only by one"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(jb.errors.DataError, match=message):
        call()
