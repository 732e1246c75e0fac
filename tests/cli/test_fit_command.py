import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import special, stats

from jbayes.cli._output import _figures

PENGUINS = Path(__file__).parents[2] / "notebooks" / "data" / "penguins.csv"
BEST = "body_mass_g ~ flipper_length_mm + species + sex"


@pytest.mark.quick
def test_penguins(report, complete):
    fit = report(PENGUINS, "body_mass_g ~ 1", BEST)
    assert (fit["rows"]["read"], fit["rows"]["used"], fit["rows"]["dropped"]) == (344, 333, 11)
    reasons = [(cause["reason"], cause["count"], cause["positions"][0]) for cause in fit["rows"]["reasons"]]
    assert reasons == [("body_mass_g is missing", 2, 5), ("sex is missing", 9, 10)]
    assert [(entry["formula"], entry["columns"]) for entry in fit["ranking"]] == [(BEST, 4), ("body_mass_g ~ 1", 0)]
    assert fit["convergence"] == {"converged": True, "reasons": []}
    assert (fit["crosscheck"], fit["notes"]) == (None, [])

    # With no columns both evidences have closed forms. The prior on beta is Gamma(c, d).
    n, variance = len(complete), complete.body_mass_g.var(ddof=0)
    half, c, d = (n - 1) / 2, 0.001, 1e-20 * variance
    optimized = -half * (np.log(2 * np.pi * n * variance / (n - 1)) + 1) - np.log(n) / 2
    gammas = special.gammaln(half + c) - special.gammaln(c) + c * np.log(d) - (half + c) * np.log(n * variance / 2)
    assert fit["ranking"][1]["optimized_log_evidence"] == pytest.approx(optimized, abs=1e-6)
    integrated = gammas - half * np.log(2 * np.pi) - np.log(n) / 2
    assert fit["ranking"][1]["integrated_log_evidence"] == pytest.approx(integrated, abs=1e-6)

    # The data are strong, so the prior moves no coefficient far from least squares.
    posterior, ols = fit["posterior"], smf.ols(BEST, complete).fit()
    rows = {"Intercept": posterior["intercept"], **{row["name"]: row for row in posterior["coefficients"]}}
    assert set(rows) == set(ols.params.index)
    for name, row in rows.items():
        assert row["mean"] == pytest.approx(ols.params[name], abs=0.25 * ols.bse[name])
        assert row["sd"] == pytest.approx(ols.bse[name], rel=0.05)
    assert posterior["noise_sd"]["median"] == pytest.approx(np.sqrt(ols.scale), rel=0.01)


@pytest.mark.slow
def test_tables_and_crosscheck(run, report):
    status, out, err = run("fit", PENGUINS, BEST, "--crosscheck")
    assert (status, err) == (0, "")
    for text in ("333 used, 11 dropped", "2 where body_mass_g is missing (lines 5, 273)", "noise sd", "Converged"):
        assert text in out
    assert "Cross-check with NUTS: agrees" in out
    assert out.count("species[T.Gentoo]") == 2
    fit = report(PENGUINS, BEST, "--crosscheck")
    checked = {row["name"]: row["mean"] for row in fit["crosscheck"]["parameters"]}
    assert all(checked[row["name"]] == pytest.approx(row["mean"]) for row in fit["posterior"]["coefficients"])


def test_the_seed_sets_the_draws_and_new_data_compile_nothing(report, complete, tmp_path, no_compilation):
    first = report(PENGUINS, BEST)
    complete.to_csv(tmp_path / "a.csv", sep=":", decimal=",", encoding="utf-16")
    options = ["--sep", ":", "--decimal", ",", "--encoding", "utf-16", "--skip", 0]
    with no_compilation():
        same, other = report(tmp_path / "a.csv", BEST, *options), report(PENGUINS, BEST, "--seed", 1)
    assert same["posterior"] == first["posterior"] != other["posterior"]
    assert same["ranking"] == first["ranking"] == other["ranking"]


def test_narrower_formulas_compile_nothing_and_keep_their_evidence(report, complete, no_compilation):
    report(PENGUINS, BEST)
    with no_compilation():
        ranking = report(PENGUINS, "body_mass_g ~ sex", "body_mass_g ~ flipper_length_mm + sex", BEST)["ranking"]
    assert [entry["columns"] for entry in ranking] == [4, 2, 1]

    # The model of one column, with w and the intercept integrated out by hand and log α and log β on a grid.
    x, y = stats.zscore((complete.sex == "male").to_numpy(float)), complete.body_mass_g.to_numpy(float)
    n, variance, y = len(y), y.var(), y - y.mean()
    u, v = np.meshgrid(np.linspace(-25, 8, 331), np.linspace(-1, 1.5, 251))
    alpha, beta = np.exp(u) / variance, np.exp(v) / variance
    misfit = beta * (y @ y) - (beta * (x @ y)) ** 2 / (alpha + beta * n)
    evidence = ((n - 1) * np.log(beta / (2 * np.pi)) - np.log(n) - np.log1p(beta * n / alpha) - misfit) / 2
    prior = stats.gamma.logpdf(alpha, 0.5, scale=2 / variance) + stats.gamma.logpdf(beta, 0.001, scale=1e20 / variance)
    integrated = special.logsumexp(evidence + prior + np.log(alpha * beta * 0.1 * 0.01))
    assert ranking[2]["integrated_log_evidence"] == pytest.approx(integrated, abs=1e-5)
    assert ranking[2]["optimized_log_evidence"] == pytest.approx(evidence.max(), abs=0.01)


@pytest.mark.slow
def test_on_noise_the_empty_model_usually_wins(report, tmp_path):
    wins = 0
    for seed in range(10):
        noise = np.random.default_rng(seed).normal(size=(333, 5))
        pd.DataFrame(noise, columns=list("yabcd")).to_csv(tmp_path / "a.csv", index=False)
        fit = report(tmp_path / "a.csv", "y ~ .", "y ~ 1")
        first, second = fit["ranking"]
        odds = np.exp(first["integrated_log_evidence"] - second["integrated_log_evidence"])
        assert (first["probability"], second["probability"]) == pytest.approx((odds / (1 + odds), 1 / (1 + odds)))
        assert len(fit["posterior"]["coefficients"]) == first["columns"]
        wins += fit["posterior"]["formula"] == "y ~ 1"
    assert wins >= 8


def test_an_exact_fit_is_noted_and_its_json_is_strict(run, complete, tmp_path):
    complete.assign(body_mass_g=2 * complete.flipper_length_mm).to_csv(tmp_path / "a.csv")
    status, out, _ = run("fit", tmp_path / "a.csv", BEST, "--json")
    (fit,) = json.loads(out, parse_constant=pytest.fail)["fits"]
    assert status == 3
    assert fit["ranking"][0]["optimized_log_evidence"] is None
    assert any("noise is not identified" in note for note in fit["notes"])
    assert "Note: Do not trust" in run("fit", tmp_path / "a.csv", BEST)[1]


def test_text_stays_text(run, report, complete, tmp_path):
    labels = {"Chinstrap": "[bold]x[/i] :smile: coef[0]", "Gentoo": "b\x1b[31m"}
    complete.replace({"species": labels}).to_csv(tmp_path / "a.csv")
    out = run("fit", tmp_path / "a.csv", BEST)[1]
    assert "species[T.[bold]x[/i] :smile: coef[0]]" in out
    assert r"species[T.b\x1b[31m]" in out
    names = [row["name"] for row in report(tmp_path / "a.csv", BEST)["posterior"]["coefficients"]]
    assert names[1:3] == [f"species[T.{label}]" for label in labels.values()]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["[red]no\nfile", BEST], 1, r"Cannot read [red]no\nfile"),
        ([PENGUINS, "body_mass ~ sex", "--json"], 1, "Did you mean 'body_mass_g'?"),
        ([PENGUINS, BEST, "log(body_mass_g) ~ sex"], 1, "different responses"),
        ([PENGUINS, "body_mass_g", "~", "sex"], 2, "in quotes"),
        ([PENGUINS], 2, "FORMULA"),
        ([PENGUINS, BEST, "--seed", "-1"], 2, "--seed"),
        ([PENGUINS, BEST, "--crosschek"], 2, "--crosscheck"),
    ],
)
def test_bad_input_gives_one_plain_line(run, arguments, status, message):
    found, out, err = run("fit", *arguments)
    assert (found, out, err.count("\n")) == (status, "", 1)
    assert err.startswith("jbayes: ")
    assert message in err


def test_figures_show_the_spread_at_any_offset_or_scale():
    assert _figures(0.0123, 1e6 + 0.5, 0.0123) == ["1000000.5000", "0.0123"]
    assert _figures(1.23e-12, 4.5678e-11, 1.23e-12) == ["4.568e-11", "1.23e-12"]
    assert _figures(np.nan, 1.0, np.nan) == ["1", "nan"]


@pytest.mark.quick
def test_help_loads_no_table_library():
    command = [sys.executable, "-X", "importtime", "-m", "jbayes", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=PENGUINS.parents[2])
    assert "--crosscheck" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert imported & {"typer", "duckdb", "formulaic", "pandas"} == {"typer"}
