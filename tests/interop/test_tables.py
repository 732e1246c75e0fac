"""A file as people save it gives the clean file's result, or a message that names the cause."""

import re
from pathlib import Path

import duckdb
import numpy as np
import pytest

from jbayes._tables import read_table
from jbayes.errors import DataError
from jbayes.interop._design.designs import build_designs

CLEAN = "tree,x,y\noak,1.5,1200.5\nfrêne,2.25,3400\noak,-3,560\nfrêne,4,2560\noak,0.5,1560\n"
SEMICOLONS = CLEAN.replace(",", ";")
EUROPEAN = SEMICOLONS.replace(".", ",")
Y = [1200.5, 3400, 560, 2560, 1560]


def assert_clean(data):
    assert data.y.tolist() == Y
    assert data.designs[0].x.tolist() == [[1.5, 1], [2.25, 0], [-3, 1], [4, 0], [0.5, 1]]
    assert [name.lower() for name in data.designs[0].names] == ["x", "tree[t.oak]"]
    assert (data.dropped, data.notes) == ({}, [])


SAME = {
    "clean": (CLEAN, {}),
    "byte-order mark": ("\ufeff" + CLEAN, {}),
    "crlf": (CLEAN.replace("\n", "\r\n"), {}),
    "cr": (CLEAN.replace("\n", "\r"), {}),
    "mixed line ends": (CLEAN.replace("\n", "\r\n", 2), {}),
    "no final line end": (CLEAN.strip(), {}),
    "empty rows": ("\n" + CLEAN.replace("560\n", "560\n\n  \n,,\n"), {}),
    "semicolons": (SEMICOLONS, {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "tsv": (
        CLEAN.replace(",", "\t").replace("\n", "\ta, b, c, d, e\n", 1).replace("0\n", "0\t\n").replace("5\n", "5\t\n"),
        {"name": "a.TSV"},
    ),
    "given separator": (CLEAN.replace(",", ":"), {"sep": ":"}),
    "the word tab": (CLEAN.replace(",", "\t"), {"sep": "tab"}),
    "padding": (CLEAN.replace(",", " , "), {}),
    "quoted": (re.sub(r"[^,\n]+", r'"\g<0>"', CLEAN), {}),
    "trailing separator": (CLEAN.replace("\n", ",\n"), {}),
    "row names": (re.sub(r"(?m)^(?=[of])", "1,", "," + CLEAN), {}),
    "capitals": (CLEAN.replace("tree,x,y", "Tree,X,Y"), {}),
    "one decomposed accent": (CLEAN.replace("ê", "e\u0302", 1), {}),
    "minus sign": (CLEAN.replace("-", "−"), {}),
    "exponent": (CLEAN.replace("3400", "3.4E+03"), {}),
    "an inch mark": (CLEAN.replace("\n", ',5" nail\n'), {}),
    "title": ('Trees, "2024\n\n' + CLEAN, {"skip": 2}),
    "decimal comma": (EUROPEAN, {"decimal": ","}),
    "thousands": (EUROPEAN.replace("1200", "1.200").replace("3400", "3\xa0400"), {"decimal": ","}),
    "thousands commas": (CLEAN.replace("1200.5", '"1,200.5"'), {"decimal": "."}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.replace(",", "\t").encode("utf-16"), {"encoding": "utf-16"}),
}

REFUSED = {
    "long footer": (CLEAN + "Source: " + "us " * 30, {}, r"Line 7, 'Source: [us ]+\.\.\.', does not"),
    "footer": (CLEAN + "Source: us\n", {}, "Line 7, 'Source: us'"),
    "long row": (CLEAN.replace("2.25", "2,25"), {}, "Line 3, 'frêne,2,25,3400'"),
    "after a cell of two lines": (CLEAN.replace("oak", '"o\nak"', 1).replace("-3", "3,3"), {}, "Line 5,"),
    "open quote": (CLEAN.replace("oak,-3", '"oak,-3'), {}, "quotation marks pair up. Line 4 is"),
    "totals": (CLEAN + "Total,5.25,9280.5\n", {}, "line 7 is the sum of the rows above"),
    "wrong decimal mark": (CLEAN, {"decimal": ","}, "Give --decimal . to read it as 1200.5"),
    "two thousands marks": (SEMICOLONS.replace("3400", "3 400,125"), {"decimal": "."}, "--decimal , .* 3400.125"),
    "wrong separator": (CLEAN, {"sep": ";"}, "one column 'tree,x,y'.*--sep"),
    "stray word": (CLEAN.replace("-3", "broken"), {}, r"'x' looks numeric, but has 'broken' on line 4.*C\(x\)"),
    "common stray word": (
        re.sub("-3|,4,|0.5,", lambda m: re.sub("[^,]+", "none", m[0]), CLEAN),
        {},
        "'none' on line 4",
    ),
    "wrong encoding": (CLEAN.encode("cp1252"), {"encoding": "utf-8"}, "not utf-8 text. Give its --encoding"),
    "unknown encoding": (CLEAN, {"encoding": "klingon"}, "'klingon' is unknown"),
    "bad separator": (CLEAN, {"sep": "comma"}, "--sep must be"),
    "bad decimal mark": (CLEAN, {"decimal": "comma"}, "--decimal must be"),
    "repeated name": (CLEAN.replace("tree", "x"), {}, "Columns 1 and 2 are both named 'x'"),
    "empty": ("", {}, "is empty"),
    "all skipped": (CLEAN, {"skip": 9}, "empty after the 9 lines"),
    "only separators": (",,\n,,\n", {}, "only separators"),
    "only a header": ("tree,x,y\n", {}, "no rows"),
    "workbook": (b"PK", {"name": "a.xls"}, "Save it as CSV"),
    "damaged workbook": (b"PK", {"name": "a.xlsx"}, "as a workbook"),
    "false parquet": (CLEAN, {"name": "a.parquet"}, r"Cannot read \S+a.parquet as a table"),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", SAME)
def test_gives_the_clean_result(build, case):
    assert_clean(build(SAME[case][0], **SAME[case][1]))


@pytest.mark.slow
@pytest.mark.parametrize("case", REFUSED)
def test_names_the_cause(build, case):
    content, options, message = REFUSED[case]
    with pytest.raises(DataError, match=message):
        build(content, **options)


def test_a_stray_word_far_down_is_found(build):
    with pytest.raises(DataError, match="'oops' on line 30002"):
        build("x,y\n" + "1,2\n2,1\n" * 15_000 + "oops,3\n", "y ~ x")


def test_a_column_that_no_formula_uses_may_hold_anything(build):
    assert build(CLEAN.replace("-3", "broken"), "y ~ tree").y.tolist() == Y


@pytest.mark.parametrize("mark", ["", "NA", "n/a", "NaN", "#N/A"])
def test_missing_values(build, mark):
    data = build(CLEAN.replace("-3", mark))
    assert {reason: rows.tolist() for reason, rows in data.dropped.items()} == {"x is missing": [2]}


def test_doubtful_labels_and_totals_are_noted(build):
    assert "'Oak' and 'oak' are separate levels" in build(CLEAN.replace("oak", "Oak", 1)).notes[0]
    assert "row of totals" in build(CLEAN + "Summe,5.25,9280.5\n").notes[0]
    assert "NA in 'tree'" in build(CLEAN.replace("oak", "EU").replace("frêne", "AS") + "NA,1,1\n").notes[0]
    assert build(CLEAN.replace("oak", "None")).dropped == {}


def test_dates(build):
    content = "day,y\n1970-01-02,1\n1971-01-01,5\n1970-01-03 12:00,2\n1970-01-02,3\n"
    data = build(content, "y ~ day")
    assert data.designs[0].x.ravel().tolist() == [1, 365, 2.5, 1]
    assert "days since 1970-01-01" in data.notes[0]
    for written in ("02/01/1970", "31 Feb 1970"):
        with pytest.raises(DataError, match=f"'{written}' on line 2 is not a date in the form YYYY-MM-DD"):
            build(content.replace("1970-01-02", written), "y ~ day")


def test_parquet(tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN + "oak,,7\n", encoding="utf-8")
    path = tmp_path / "tree=elm" / "a[1].parquet"
    path.parent.mkdir()
    with duckdb.connect() as db:
        query = "tree, x::decimal(9, 2) as x, y, date '1970-01-01' + floor(y)::int as day, [1] as list"
        db.read_csv(str(tmp_path / "a.csv")).select(query).write_parquet(str(tmp_path / "b.parquet"))
    (tmp_path / "b.parquet").rename(path)
    table = read_table(path, decimal=",")
    data = build_designs(table, ["y ~ x + tree", "y ~ day"])
    assert data.y.tolist() == Y
    assert data.designs[0].x[:, 0].tolist() == [1.5, 2.25, -3, 4, 0.5]
    assert data.designs[1].x[:, 0].tolist() == np.floor(Y).tolist()
    assert table.where(data.dropped["x is missing"][0]) == "row 6"


def test_the_path_is_literal(build, tmp_path):
    (tmp_path / "a1.csv").write_text("tree,x,y\nelm,0,0\n")
    for name in ("a[1].csv", "a?.csv", "it's é.csv"):
        assert_clean(build(CLEAN, name=name))
    for path in (tmp_path / "*.csv", Path(f"file://{tmp_path}/a1.csv"), tmp_path):
        with pytest.raises(DataError, match="one local file"):
            read_table(path)


def test_duckdb_may_not_fetch_extensions(build, monkeypatch):
    connect, settings = duckdb.connect, []

    def spy(**options):
        db = connect(**options)
        settings.extend(db.execute("select value from duckdb_settings() where name like 'auto%known_ext%'").fetchall())
        return db

    monkeypatch.setattr(duckdb, "connect", spy)
    with pytest.raises(DataError, match="as a table"):
        build(CLEAN, name="a.parquet")
    assert settings == [("false",), ("false",)]
