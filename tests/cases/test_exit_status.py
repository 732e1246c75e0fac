"""A result that cannot be trusted is printed, and the command exits with 3."""

import dataclasses
import json
import warnings

import numpy as np
import pandas as pd
import pytest

from jbayes import diagnostics
from jbayes.cli import _entries
from jbayes.errors import ConvergenceWarning, ModelCheckWarning
from jbayes.interop._design.regression import Regression
from tests.cli.conftest import run  # noqa: F401

# ruff: noqa: F811


@pytest.fixture
def file(tmp_path):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=40), "g": ["a", "b"] * 20})
    data["y"] = data.x + rng.normal(size=40)
    data["exact_in_b"] = data.y.where(data.g == "a", 2 * data.x)
    data.to_csv(tmp_path / "a.csv", index=False)
    return tmp_path / "a.csv"


@pytest.mark.slow
def test_chains_that_have_not_converged(run, file, tmp_path, monkeypatch):
    status, out, _ = run("fit", file, "y ~ x", "--json")
    assert (status, json.loads(out)["trustworthy"]) == (0, True)
    monkeypatch.setattr(Regression, "restated_reasons", lambda *_: diagnostics.Convergence(False, ("R-hat.",)))
    status, out, err = run("fit", file, "y ~ x", "--save", tmp_path / "fit")
    assert (status, err) == (3, "jbayes: Do not trust the result: the chains have not converged.\n")
    assert "Not converged" in out
    status, out, err = run("predict", tmp_path / "fit", file)
    assert (status, out.count("\n"), "not reliable" in err) == (3, 41, True)


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("--by", "g")], ids=str)
def test_a_crosscheck_that_disagrees(run, file, monkeypatch, options):
    @dataclasses.dataclass
    class Check:
        verdict: str
        table = pd.DataFrame()
        reasons, threshold, divergences = (), 4.0, 0

    for verdict, expected in (("agrees", 0), ("inconclusive", 0), ("disagrees", 3)):
        monkeypatch.setattr(Regression, "crosscheck", lambda *_, verdict=verdict: Check(verdict))
        status, out, _ = run("fit", file, "y ~ x", "--crosscheck", "--json", *options)
        assert (status, json.loads(out)["fits"][0]["crosscheck"]["verdict"]) == (expected, verdict)


@pytest.mark.slow
def test_one_bad_group_is_enough(run, file, tmp_path):
    status, out, err = run("fit", file, "exact_in_b ~ x", "--by", "g", "--json", "--save", tmp_path / "fit")
    report = json.loads(out)
    assert (status, report["trustworthy"], [fit["trustworthy"] for fit in report["fits"]]) == (3, False, [True, False])
    assert "for g = b" in err
    for group, expected in (("a", 0), ("b", 3)):
        (new := tmp_path / "new.csv").write_text(f"g,x\n{group},0.5\n")
        status, out, _ = run("predict", tmp_path / "fit", new, "--json")
        assert (status, json.loads(out)["trustworthy"]) == (expected, not expected)


@pytest.mark.parametrize(("category", "doubted"), [(ConvergenceWarning, True), (ModelCheckWarning, False)])
def test_a_computation_that_fails_is_a_doubt_and_a_remark_on_the_model_is_none(category, doubted):
    with _entries.noting(notes := []):
        warnings.warn("The evidence is not reliable.", category, stacklevel=1)
    assert bool(_entries.doubts({"convergence": {"converged": True}, "crosscheck": None, "notes": notes})) == doubted
