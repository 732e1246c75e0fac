import arviz as az
import numpy as np
import pytest
import scipy.stats

import jbayes as jb


def test_rows_equal_numpy_and_arviz(ar1):
    w, k = np.exp(ar1(0, (3, 201, 2, 2), 0.6)), np.round(ar1(1, (3, 201))).astype(int)
    table = jb.diagnostics.summary({"w": w, "k": k})
    assert list(table.index) == ["w[0, 0]", "w[0, 1]", "w[1, 0]", "w[1, 1]", "k"]
    for row, x in (("w[1, 0]", w[..., 1, 0]), ("k", k)):
        expected = {
            "mean": x.mean(),
            "sd": x.std(ddof=1),
            "q5": np.quantile(x, 0.05),
            "median": np.median(x),
            "q95": np.quantile(x, 0.95),
            "mcse_mean": az.mcse(x, method="mean"),
            "mcse_sd": az.mcse(x, method="sd"),
            "ess_bulk": az.ess(x, method="bulk"),
            "ess_tail": az.ess(x, method="tail", prob=(0.05, 0.95)),
            "rhat": az.rhat(x),
        }
        assert list(table.columns) == list(expected)
        np.testing.assert_allclose(table.loc[row], [float(np.squeeze(v)) for v in expected.values()], rtol=1e-9)


def test_one_chain(ar1):
    x = ar1(0, (1, 2000), 0.5)
    row = jb.diagnostics.summary({"x": x}).loc["x"]
    assert row.ess_bulk == pytest.approx(float(az.ess(x)))
    assert row.rhat < 1.01 < jb.diagnostics.summary({"x": x + np.linspace(0, 2, 2000)}).rhat["x"]


@pytest.mark.parametrize("draws", [1, 2, 3, 6])
def test_many_short_chains(ar1, draws):
    chains, lags = 100_000, np.arange(draws)
    row = jb.diagnostics.summary({"x": ar1(draws, (chains, draws), 0.8)}, 64).loc["x"]
    variance_of_mean = (0.8 ** abs(lags - lags[:, None])).mean() / chains
    assert row.mcse_mean**2 == pytest.approx(variance_of_mean, rel=4 * np.sqrt(2 / chains))
    # Splitting three draws drops the middle one from the ranks, which changes this ESS by 3%.
    assert row.ess_bulk == pytest.approx(1 / variance_of_mean, rel=0.04 if draws == 3 else 4 * np.sqrt(2 / chains))
    assert row.rhat < 1.01
    assert row.notna().all()


@pytest.mark.slow
def test_an_angle_is_summarised_on_the_circle():
    theta = np.random.default_rng(0).vonmises(np.pi, 20, (4, 1000))
    row = jb.diagnostics.summary({"theta": theta}, circular=["theta"]).loc["theta"]
    exact = scipy.stats.vonmises(20)
    assert abs(row["mean"]) == pytest.approx(np.pi, abs=4 * row.mcse_mean)
    assert row["mean"] == pytest.approx(scipy.stats.circmean(theta, np.pi, -np.pi))
    assert row.sd == pytest.approx(0.224, abs=4 * row.mcse_sd)
    assert row.mcse_mean == pytest.approx(exact.std() / np.sqrt(4000), rel=0.1)
    assert row.q5 < row["mean"] < row.q95 < row.q5 + 1


def test_constants_and_values_that_are_not_finite(ar1):
    x = ar1(0, (4, 100, 2))
    x[0, 0, 1] = np.nan
    with pytest.warns(jb.errors.ConvergenceWarning, match=r"x\[1\]"):
        table = jb.diagnostics.summary({"x": x, "c": np.full((4, 100), 0.1)})
    assert table.loc["x[0]"].notna().all()
    assert table.loc["x[1]"].isna().all()
    assert table.loc["c", ["sd", "mcse_mean", "mcse_sd", "median"]].tolist() == [0, 0, 0, 0.1]
