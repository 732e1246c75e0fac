"""``by=`` gives each subset the fit that it would get alone."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jbayes as jb
from jbayes.errors import DataError, FitWarning
from jbayes.interop import _fit_models, formula

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
SIZES = {"north": 40, "south": 55, "tiny": 2, "west": 31}
DATA = pd.DataFrame({"region": np.repeat(list(SIZES), list(SIZES.values())), "x": RNG.normal(size=128)})
DATA["farm"] = DATA.region + (np.arange(128) % DATA.region.map({"north": 4, "south": 6, "tiny": 2, "west": 3})).astype(
    str
)
DATA["t"] = DATA.groupby("region").cumcount()
DATA["y"] = DATA.x * DATA.region.map({"north": 1, "south": -50, "tiny": 0, "west": 0}) + RNG.normal(size=128)
DATA["count"] = RNG.poisson(np.exp(1.5 + 0.4 * DATA.x + 0.5 * RNG.normal(size=15)[pd.factorize(DATA.farm)[0]]))
DATA = DATA.sample(frac=1, random_state=0)
KEPT = DATA[DATA.region != "tiny"]


def test_multilevel_subsets_are_one_batch(monkeypatch, tmp_path):
    calls = []
    monkeypatch.setattr(_fit_models, "sample", lambda *own, **more: calls.append(own) or jb.sample(*own, **more))
    with pytest.warns(FitWarning, match="region = tiny is left out: it has 2 row"):
        fits = formula.fit("count ~ x + (1 | farm)", DATA, family="poisson", by="region")
    assert (len(calls), fits.converged) == (1, True)
    table, rows = fits.summary(), DATA[DATA.region == "west"]
    assert list(table.columns[:3]) == ["region", "term", "mean"]
    assert list(table.region) == ["north"] * 3 + ["south"] * 3 + ["west"] * 3
    alone, found = formula.fit("count ~ x + (1 | farm)", rows, family="poisson"), table[6:].set_index("term")
    assert repr(fits["west"].priors) == repr(alone.priors)
    errors = np.hypot(found["mcse_mean"], alone.summary()["mcse_mean"])
    np.testing.assert_array_less(np.abs(found["mean"] - alone.summary()["mean"]), 4 * errors)
    assert list(fits.group_effects("farm").farm) == sorted(set(KEPT.farm))
    jb.save(tmp_path / "fits", fits)
    predicted = jb.load(tmp_path / "fits").predict(KEPT).mean[KEPT.region == "west"]
    np.testing.assert_allclose(predicted, alone.predict(rows).mean, rtol=0.03)
    assert fits.predict().summary().equals(fits.predict(KEPT).summary())
    assert fits.predict().summary().index.equals(KEPT.index)
    moved = fits.predict({"region": ["west", "north", "north"], "farm": ["west0", "west0", "north0"], "x": [0, 0, 9]})
    assert (moved.new_groups, moved.extrapolated.tolist()) == ({"farm": {"west0": [1]}}, [False, False, True])
    with pytest.raises(DataError, match=r"'tiny' on row .*, a level that the fit has not seen"):
        fits.predict(DATA)


def test_series_with_the_same_times_are_sampled_by_sparse_algebra(monkeypatch):
    def plan_only(key, batch, **options):
        raise InterruptedError(repr(jb.plan(batch)))

    monkeypatch.setattr(_fit_models, "sample", plan_only)
    with pytest.raises(InterruptedError, match="Each data set first tries a latent Gaussian field"):
        formula.fit("y ~ rw(t)", KEPT.query("region != 'west' and t < 40").sort_values("t"), by="region")


def test_linear_regressions_stay_exact():
    fits = formula.fit("y ~ x", KEPT, by="region")
    slopes = fits.summary().query("term == 'x'").set_index("region")
    for region, rows in KEPT.groupby("region"):
        alone = formula.fit("y ~ x", rows)
        np.testing.assert_allclose(
            slopes.loc[region, ["mean", "sd"]].astype(float), alone.summary().loc["x"], rtol=1e-6
        )
        assert fits[region].evidence.log_evidence == pytest.approx(alone.evidence.log_evidence)
        assert abs(slopes.loc[region, "mean"] - stats.linregress(rows.x, rows.y).slope) < slopes.loc[region, "sd"]
