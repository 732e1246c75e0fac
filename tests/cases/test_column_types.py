"""A column means the same in pandas, Polars, a dict and a file, at the fit and at prediction."""

import datetime
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jbayes as jb
from jbayes._tables import read_table, table_of
from jbayes.errors import DataError
from jbayes.interop import formula
from jbayes.interop._design.designs import build_designs
from jbayes.interop._design.new_rows import NewRows

Y = [1.0, 2.5, 2.0, 4.0, 3.5, 6.0]
FLAGS = [True, False, True, True, False, False]
FRAMES = pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame], ids=["dict", "pandas", "polars"])


def design(text, data):
    return build_designs(table_of(data), [text]).designs[0]


def at(found, data):
    return NewRows(found.encoding, table_of(data)).design.tolist()


@pytest.mark.parametrize("base", [10**17, -(10**18), 2**63 + 2])
@pytest.mark.parametrize("source", ["dict", "pandas", "polars", "csv", "parquet"])
def test_long_integers_keep_their_digits(tmp_path, source, base):
    levels, signed = [base + 1, base + 2, base + 1000], base < 2**63
    g, y = [*levels, *levels, None], [*Y, 0.0]
    (file := tmp_path / "a.csv").write_text("g,y\n" + "".join(f"{a or ''},{b}\n" for a, b in zip(g, y, strict=True)))
    if source == "parquet":
        with duckdb.connect() as db:
            rows = db.read_csv(str(file), dtype={"g": "bigint" if signed else "ubigint"})
            rows.write_parquet(str(file := tmp_path / "a.parquet"))
    data = {
        "dict": {"g": g, "y": y},
        "pandas": pd.DataFrame({"g": pd.array(g, "Int64" if signed else "UInt64"), "y": y}),
        "polars": pl.DataFrame({"g": pl.Series(g, dtype=pl.Int64 if signed else pl.UInt64), "y": y}),
    }.get(source, read_table(file))
    found = design("y ~ C(g)", data)
    assert found.names == [f"C(g)[T.{level}]" for level in levels[1:]]
    assert found.x.tolist() == [[0, 0], [1, 0], [0, 1]] * 2
    assert at(found, {"g": levels[::-1]}) == [[0, 1], [1, 0], [0, 0]]
    with pytest.raises(DataError, match="has not seen"):
        at(found, {"g": [base + 3]})
    assert build_designs(table_of(data), ["y ~ 1"], by="g").groups.tolist() == levels * 2
    assert "more digits than a number holds" in build_designs(table_of(data), ["y ~ g"]).notes[0]


def test_a_dict_of_polars_series_keeps_its_digits():
    data = {"g": pl.Series([10**17 + 1, 10**17 + 2] * 3 + [None]), "y": [*Y, 0.0]}
    assert design("y ~ C(g)", data).names == [f"C(g)[T.{10**17 + 2}]"]


def test_a_long_integer_is_not_rounded_to_a_level():
    with pytest.raises(DataError, match="has not seen"):
        at(design("y ~ C(g)", {"g": [1, 2**53] * 3, "y": Y}), {"g": [2**53 + 1]})
    found = design("y ~ C(g)", {"g": [0.5, 10**17 + 1, 10**17 + 2] * 2, "y": Y})
    assert at(found, {"g": [10**17 + 2, 0.5]}) == [[0, 1], [0, 0]]


@FRAMES
def test_a_duration_is_one_slope(frame, tmp_path):
    hours = [-6, 0, 12, 36, 48, 240]
    data = {"wait": [datetime.timedelta(hours=h) for h in hours] + [None], "y": [*Y, 0.0]}
    found = design("y ~ wait", frame(data))
    assert (found.names, found.x.ravel().tolist()) == (["wait"], [h / 24 for h in hours])
    assert at(found, frame({"wait": np.array([90 * 60_000], "timedelta64[ms]")})) == [[1.5 / 24]]
    assert build_designs(table_of(frame(data)), ["wait ~ y"]).y.tolist() == [h / 24 for h in hours]
    pd.DataFrame(data).to_csv(tmp_path / "a.csv")
    assert design("y ~ wait", read_table(tmp_path / "a.csv")).x.tolist() == found.x.tolist()
    with pytest.raises(DataError, match="'wait' held durations"):
        at(found, {"wait": [3]})


@FRAMES
@pytest.mark.parametrize("flags", [FLAGS, [str(flag).upper() for flag in FLAGS]], ids=["bool", "text"])
def test_a_boolean_response(frame, flags):
    assert build_designs(table_of(frame({"ok": [*flags, None], "x": [*Y, 0.0]})), ["ok ~ x"]).y.tolist() == FLAGS


@FRAMES
@pytest.mark.parametrize("term", ["ok", "C(ok)"])
def test_booleans_and_zero_or_one_stand_for_each_other(frame, term):
    spellings = [[False, True], [0, 1], [0.0, 1.0], ["FALSE", "TRUE"], ["false", "true"]]
    for fitted in spellings:
        found = design(f"y ~ {term}", frame({"ok": [fitted[flag] for flag in FLAGS], "y": Y}))
        assert [at(found, frame({"ok": given[::-1]})) for given in spellings] == [[[1], [0]]] * len(spellings)
    with pytest.raises(DataError, match="'2' on row 0, a level that the fit has not seen"):
        at(design(f"y ~ {term}", frame({"ok": FLAGS, "y": Y})), {"ok": [2]})


@FRAMES
@pytest.mark.parametrize("doses", [[0.1, 0.2, 0.7], [1 / 3, 2 / 3, 5.0]])
def test_levels_in_single_precision(frame, doses):
    for fitted, given in (("f4", "f8"), ("f8", "f4"), ("f4", "f4")):
        found = design("y ~ C(dose)", frame({"dose": np.array(doses * 2, fitted), "y": Y}))
        assert at(found, frame({"dose": np.array(doses, given)})) == [[0, 0], [1, 0], [0, 1]]
        assert doses[1] != 0.2 or found.names == ["C(dose)[T.0.2]", "C(dose)[T.0.7]"]
        with pytest.raises(DataError, match="has not seen"):
            at(found, {"dose": [doses[0] + 1e-5]})


def test_declared_categories_of_numbers_match_by_value():
    found = design("y ~ dose", {"dose": pd.Categorical(np.array([0.1, 2, 0.7] * 2, "f4")), "y": Y})
    assert at(found, {"dose": [2, 0.7, 0.1]}) == [[0, 1], [1, 0], [0, 0]]


def columns_of_every_type():
    rng = np.random.default_rng(0)
    choices = {
        "g": np.array([10**17 + 1, 10**17 + 2, 10**17 + 1000]),
        "dose": np.array([0.1, 0.2], "f4"),
        "wait": np.array([6, 36], "timedelta64[h]").astype("timedelta64[s]"),
        "sex": np.array(["male", "female", "na"]),
        "ok": np.array([True, False]),
    }
    return pd.DataFrame({name: rng.choice(own, 40) for name, own in choices.items()} | {"y": np.arange(40.0)})


@pytest.mark.slow
def test_a_fit_that_read_its_columns_otherwise_predicts_as_it_did():
    """It has two levels of g, a category of durations, the level na, and doses of 0.10000000149."""
    saved = jb.load(Path(__file__).parents[1] / "storage" / "fixtures" / "column_types.npz")
    np.testing.assert_allclose(saved["fit"].predict(columns_of_every_type()).mean, saved["mean"], rtol=1e-12)


@pytest.mark.slow
def test_a_saved_fit_keeps_its_long_levels(tmp_path):
    data = columns_of_every_type().assign(y=lambda d: 10.0 * (d.g - 10**17 == 2) + 0.01 * np.sin(d.y))
    jb.save(tmp_path / "fit", formula.fit("y ~ C(g) + wait + ok", data))
    np.testing.assert_allclose(jb.load(tmp_path / "fit").predict(data).mean, data.y, atol=0.02)
