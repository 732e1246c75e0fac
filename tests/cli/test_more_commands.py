"""Groups, robust models, workbooks, pictures and predictions."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import jbayes as jb
from tests.cli.test_fit_command import PENGUINS

LINE = "body_mass_g ~ flipper_length_mm"


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.mark.slow
def test_a_saved_fit_predicts_a_new_file(run, complete, tmp_path):
    formula, new = f"{LINE} + species + sex", tmp_path / "new.csv"
    assert run("fit", PENGUINS, formula, "--save", tmp_path / "fit", "--plot", tmp_path / "a.svg")[::2] == (0, "")
    assert "species[T.Gentoo]" in (tmp_path / "a.svg").read_text()
    new.write_text("sex;=id;species;flipper_length_mm\nmale;=1+1;Gentoo;220,5\nNA;-3,5;Gentoo;200\n")
    status, out, err = run("predict", tmp_path / "fit", new, "--decimal", ",")
    first, second = rows_of(out)
    at = pd.DataFrame({"sex": ["male"], "species": "Gentoo", "flipper_length_mm": 220.5})
    expected = smf.ols(formula, complete).fit().get_prediction(at).summary_frame(0.1).iloc[0]
    found = [float(first[f"predicted_{name}"]) for name in ("mean", "lower", "upper")]
    np.testing.assert_allclose(found, expected[["mean", "obs_ci_lower", "obs_ci_upper"]], atol=8)
    assert (status, first["'=id"], second["'=id"], second["predicted_mean"]) == (0, "'=1+1", "-3,5", "")
    assert "sex is missing. The first is on line 3" in err
    new.write_text("sex,species,flipper_length_mm\nmale,Emperor,300\n")
    for arguments, expected_status, message in (
        ((tmp_path / "fit", new), 1, "'Emperor' on line 2, a level that the fit has not seen"),
        ((new, new), 1, "is no jbayes result"),
        ((tmp_path / "none", new), 1, "No such file"),
        ((tmp_path / "fit", new, "--out", new), 2, "would overwrite"),
    ):
        status, out, err = run("predict", *arguments)
        assert (status, out, err.count("\n")) == (expected_status, "", 1)
        assert message in err


@pytest.mark.slow
def test_each_group_gets_the_fit_that_it_would_get_alone(run, complete, tmp_path):
    data = complete.assign(kind=complete.species.replace("Gentoo", "$G_{$"))
    data.iloc[:2, -1] = "rare"
    data.to_csv(file := tmp_path / "a.csv", index=False)
    outputs = "--save", tmp_path / "fit", "--plot", tmp_path / "a.png"
    status, out, _ = run("fit", file, LINE, "body_mass_g ~ 1", "--by", "kind", "--json", *outputs)
    found = json.loads(out)
    assert (status, [fit["group"] for fit in found["fits"]]) == (0, ["$G_{$", "Adelie", "Chinstrap"])
    assert "kind = rare is left out" in found["notes"][0]
    data[data.kind != "rare"].to_csv(file, index=False)
    predicted = pd.read_csv(io.StringIO(run("predict", tmp_path / "fit", file)[1]))
    for fit in found["fits"]:
        rows = predicted[predicted.kind == fit["group"]]
        alone = jb.regression.integrate(rows.flipper_length_mm, rows.body_mass_g)
        assert fit["ranking"][0]["integrated_log_evidence"] == pytest.approx(alone.log_evidence, abs=1e-6)
        slope = fit["posterior"]["coefficients"][0]
        assert abs(slope["mean"] - alone.coef[0]) < 4 * slope["mcse_mean"]
        np.testing.assert_allclose(rows.predicted_mean, alone.predict(rows.flipper_length_mm).mean, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("options", [("y ~ 1",), ("--by", "g")], ids=str)
def test_robust_noise(run, tmp_path, options):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=60), "g": np.arange(60) // 35})
    data["y"] = 2 * data.x + 0.2 * rng.normal(size=60) + 40 * np.isin(data.index, data.groupby("g").x.idxmax())
    data.to_csv(file := tmp_path / "a.csv", index=False)
    outputs = "--save", tmp_path / "fit", "--plot", tmp_path / "a.pdf"
    status, out, err = run("fit", file, "y ~ x", *options, "--noise", "student_t", "--json", "--progress", *outputs)
    assert (status, "Sampling y ~ x" in err) == (0, True)
    for fit in json.loads(out)["fits"]:
        assert fit["convergence"]["converged"]
        assert (fit["ranking"][0]["formula"], fit["ranking"][0]["probability"] > 0.99) == ("y ~ x", True)
        assert abs(fit["posterior"]["coefficients"][0]["mean"] - 2) < 0.2
    predicted = json.loads(run("predict", tmp_path / "fit", file, "--json")[1])["predictions"]
    np.testing.assert_allclose([row["mean"] for row in predicted], 2 * data.x, atol=0.4)


def test_a_workbook_reads_as_its_csv_does(run, report, complete, tmp_path):
    book = openpyxl.Workbook()
    for row in [["Penguins"], [], list(complete), *complete.itertuples(index=False)]:
        book.active.append(list(row))
    book.create_sheet("notes").append(["From Palmer Station"])
    book.save(file := tmp_path / "a.xlsx")
    complete.to_csv(tmp_path / "a.csv", index=False)
    assert "Name one with --sheet" in run("fit", file, LINE)[2]
    formula = f"{LINE} + C(year) + bill_depth_mm"
    assert (
        report(file, formula, "--sheet", "Sheet", "--skip", 2)["ranking"]
        == report(tmp_path / "a.csv", formula)["ranking"]
    )
    book.active["F5"] = "=1+1"
    book.save(file)
    assert "never computed" in run("fit", file, LINE, "--sheet", "Sheet", "--skip", 2)[2]


@pytest.mark.slow
def test_a_second_run_finds_its_programs_in_the_cache(tmp_path):
    command, environment = (
        [sys.executable, "-m", "jbayes", "fit", PENGUINS, LINE],
        {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"} | {"XDG_CACHE_HOME": str(tmp_path)},
    )
    runs = []
    for _ in range(2):
        done = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=Path(__file__).parents[2])
        runs.append((done.returncode, done.stderr, done.stdout, sorted((tmp_path / "jbayes").glob("*-cache"))))
    assert runs[0] == runs[1]
    assert runs[0][:2] == (0, "")
    assert runs[0][3]


@pytest.mark.slow
def test_predictions_beyond_the_range_of_a_curve_are_flagged(run, tmp_path):
    (new := tmp_path / "new.csv").write_text("flipper_length_mm\n200\n232\n300\nNA\n")
    run("fit", PENGUINS, "body_mass_g ~ bspline(flipper_length_mm, 4)", "--save", tmp_path / "fit")
    status, out, err = run("predict", tmp_path / "fit", new)
    assert (status, [row["predicted_extrapolated"] for row in rows_of(out)]) == (0, ["false", "true", "true", ""])
    assert "1 of 4 points lie beyond the training range" in err
