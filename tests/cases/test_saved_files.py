"""A file as people save or type it reads as the clean file does, or is refused with the cause."""

import csv
import datetime
import io
import json
import re

import numpy as np
import openpyxl
import pytest

from jbayes._tables import read_column, read_like, read_table
from jbayes.errors import DataError
from tests.cli.conftest import run  # noqa: F401

CLEAN = "tree,x,y\noak,1.5,1200.5\nfrêne,2.25,3400\noak,-3,560\nfrêne,4,2560\noak,0.5,1560\n"
COLUMNS = [["oak", "frêne", "oak", "frêne", "oak"], [1.5, 2.25, -3, 4, 0.5], [1200.5, 3400, 560, 2560, 1560]]
SEMICOLONS = CLEAN.replace(",", ";")
EUROPEAN = SEMICOLONS.replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def call(content, expected=("x", "y"), **options):
        (path := tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(path, expected=expected, **options)

    return call


@pytest.fixture
def column(read):
    """The column x of a file in which x has these cells, beside a column of others."""

    def call(cells, sep=",", beside="1", **options):
        csv.writer(text := io.StringIO(), delimiter=sep).writerows([["x", "y"], *([cell, beside] for cell in cells)])
        return read_column(read(text.getvalue()), 0, **options)

    return call


def with_units(text, units):
    return text.replace("\n", f"\n{units}\n", 1)


# Each file, and what its notes must say.
SAME = {
    "title": ("Trees\n\n" + CLEAN, "header is on line 3. Skipped as a title or notes: line 1, 'Trees'"),
    "padded title": ("Trees,,\n,,\n" + CLEAN, "header is on line 3"),
    "notes as wide as the table": ("Oaks, ashes, elms\n# by Ann, Bo, Cy\n" + CLEAN, "lines 1 to 2"),
    "notes that name the columns": ("x,height in m,\ny,mass in kg,\nYear,2024,\n\n" + CLEAN, "lines 1 to 3"),
    "a long preamble": ("Setting,on\n" * 60 + CLEAN, "lines 1 to 60"),
    "commas above semicolons": ("Oaks, ashes, elms\nAnn, Bo, Cy\n" + EUROPEAN, "lines 1 to 2"),
    "separator line": ("sep=;\n" + SEMICOLONS, None),
    "another separator line": ('\ufeff"sep=:"\r\n' + CLEAN.replace(",", ":"), None),
    "units": (with_units(CLEAN, ",m,kg"), "row of units: line 2, 'm, kg'"),
    "units with digits": (with_units(CLEAN, "(name),1/s,kg/m3"), "row of units"),
    "decimal commas": (EUROPEAN, None),
    "decimal commas and tabs": (EUROPEAN.replace(";", "\t"), None),
    "thousands points": (EUROPEAN.replace("1200", "1.200").replace("3400", "3.400"), "'1.200,5'|'3.400'"),
    "thousands commas": (CLEAN.replace("1200.5", '"1,200.5"').replace("3400", '"3,400"'), "'3,400' on line 3 .* 3400"),
    "thousands spaces": (EUROPEAN.replace("1200", "1\u202f200"), None),
    "dollars": (re.sub(r"(?<=[ke]),(-?)(?!x)", r",\1$", CLEAN), r"without its \$ signs"),
    "percent": (re.sub(r"(?<=\d)\n", "%\n", CLEAN), "'1200.5%' is 1200.5"),
    "utf-16": (CLEAN.replace(",", "\t").encode("utf-16"), None),
    "utf-16, big-endian": (("\ufeff" + CLEAN).encode("utf-16-be"), None),
    "windows-1252": (CLEAN.encode("cp1252"), "Windows-1252"),
    "everything": (
        ("sep=;\nBäume;;\n" + with_units(re.sub(r"(?<=\d)\n", " €\n", EUROPEAN), "-;m;€")).encode("cp1252"),
        "Windows-1252.*Bäume.*units.*€ signs",
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_reads_as_the_clean_file(read, case):
    content, note = SAME[case]
    table = read(content)
    columns = [read_column(table, table.find(name)) for name in ("tree", "x", "y")]
    assert [found.values.tolist() for found in columns] == COLUMNS
    notes = " ".join([*table.notes, *(note for found in columns for note in found.notes)])
    assert re.search(note, notes) if note else not notes


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16"])
def test_one_accent_in_a_short_file(read, encoding):
    for word in ["frêne", "Zürich", "São", "Ærø", "Größe", "µg", "°C", "año", "œuf", "d’eau", "Þór", "É", "€"]:
        assert read(f"x,y\n{word},1\n".encode(encoding)).columns[0].tolist() == [word]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("oak,9,100\n" + CLEAN, "line 1 looks like a row of data.*--skip 1"),
        (with_units(CLEAN, "oak,lost,lost"), "'lost' on line 2"),
        (with_units(CLEAN, "elm,lost,12"), "'lost' on line 2"),
        (with_units(CLEAN, "elm,<0.1,>9000"), "'<0.1' on line 2"),
        (with_units(CLEAN + "oak,lost,1\n", "elm,lost,"), "'lost' on line 2"),
    ],
)
def test_an_observation_is_no_title_and_no_row_of_units(read, content, message):
    with pytest.raises(DataError, match=message):
        read_column(read(content), 1)


def test_rows_that_resemble_a_header_stay(read):
    assert len(read(with_units(CLEAN, "elm,NA,"))) == 6
    table = read(",answer,y\n0,y,1.5\n1,n,2\n2,x,3\n", expected=["y"])
    assert (table.names, len(table), table.notes) == (["", "answer", "y"], 3, ())
    assert read("y,2019,2020\n1,2,3\n4,5,6\n").names == ["y", "2019", "2020"]


@pytest.mark.parametrize(
    ("cells", "options", "numbers"),
    [
        (["1,234,567", "1,200"], {}, [1234567, 1200]),
        (["1,200", "560"], {"beside": "0.5"}, [1200, 560]),
        (["1.200", "560"], {"sep": ";", "beside": "0,5"}, [1200, 560]),
        (["1.200", "560"], {"sep": "\t", "beside": "0,5"}, [1200, 560]),
        (["1,200", "560"], {"sep": ";", "beside": "0,5"}, [1.2, 560]),
        (["1.200", "560"], {}, [1.2, 560]),
        (["1,200", "12,345"], {"sep": ";"}, [1.2, 12.345]),
        (["0,125", "1,200"], {"sep": ";"}, [0.125, 1.2]),
        (["1'200.5", "12,34,567"], {}, [1200.5, 1234567]),
        (["$1,200.50", "($3.00)", "$-2", "NA"], {}, [1200.5, -3, -2, np.nan]),
        (["R$ 1.200,50", "-R$ 3,00"], {"sep": ";"}, [1200.5, -3]),
        (["12,5 %", "-3 %"], {"sep": ";"}, [12.5, -3]),
    ],
)
def test_numbers_that_have_one_reading(column, cells, options, numbers):
    np.testing.assert_array_equal(column(cells, **options).values, numbers)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["560", "1,200"], {}, "'1,200' on line 3.*--decimal , to read it as 1.2, or --decimal . to read it as 1200"),
        (["1.200", "560"], {"sep": ";"}, "'1.200' on line 2.*--decimal"),
        (["1.200", "560"], {"beside": "1,2"}, "--decimal"),
        (["1.5", "2.5", "3,5"], {"sep": ";"}, "'3,5' on line 4.*same decimal mark"),
        (["$1", "$2", "€3"], {}, "'€3' on line 4.*same currency"),
        (["12%", "15%", "0.2"], {}, "'0.2' on line 4"),
        (["$1", "$2", "free"], {}, "'free' on line 4"),
        (["01/02/2024", "03/04/2024"], {}, "'01/02/2024' on line 2.*2024-02-01 or 2024-01-02"),
        (["01.02.2024", "03.04.2024"], {}, "YYYY-MM-DD"),
        (["14/03/2023", "15/03/2023", "03/16/2023"], {}, "'03/16/2023' on line 4"),
        (["2023-01-03", "14/03/2023"], {}, "'14/03/2023' on line 3"),
        (["14/03/23", "15/03/23"], {}, "2023-03-14 or 2014-03-23"),
        (["3-Jan-68", "4-Jan-72"], {}, "'3-Jan-68' on line 2"),
        (["2024/02/30", "2024/02/03"], {}, "'2024/02/30' on line 2"),
    ],
)
def test_a_column_that_has_no_one_reading_is_refused(column, cells, options, message):
    with pytest.raises(DataError, match=message):
        column(cells, **options)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y/%m/%d", "%Y.%m.%d", "%d %b %Y", "%d %B %Y", "%d-%b-%y", "%d%b%Y", "%b %d, %Y", "%A, %B %d, %Y"),
        *("%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%d.%m.%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%Y/%m/%d %H:%M"),
    ],
)
@pytest.mark.parametrize("padded", [True, False])
def test_dates(column, form, padded):
    times = [datetime.datetime(2024, 1, 3, 18), datetime.datetime(2023, 3, 14, 6), datetime.datetime(2023, 12, 5)]
    cells = [time.strftime(form) if padded else re.sub(r"(?<![\d:])0", "", time.strftime(form)) for time in times]
    days = np.array([(time - datetime.datetime(1970, 1, 1)) / datetime.timedelta(1) for time in times])
    np.testing.assert_array_equal(column([*cells, ""]).values, [*(days if "%M" in form else days // 1), np.nan])


def test_a_word_that_starts_like_a_month_is_no_date(column):
    assert column(["marker 1 22", "marker 2 23"]).is_categorical


def test_a_mark_of_a_missing_value_is_never_a_level_without_a_word(column):
    found = column(["male", "na", "female", "n.a."])
    assert found.values.tolist() == ["male", None, "female", None]
    assert "'na' in 'x' was taken for a missing value" in found.notes[0]
    for cells in (["eu", "na", "us"], ["K", "Na", "Mg"], ["male", "?", "female"]):
        assert column(cells).values.tolist() == cells
        assert f"{cells[1]!r} is a level" in column(cells).notes[0]


def test_a_long_line_is_read_or_blamed_for_what_is_wrong_with_it(read):
    limit = csv.field_size_limit()
    assert len(read(CLEAN + "z" * 3_000_000 + ",1,2\n")) == 6
    for line in ("z" * 3_000_000, "1," * 1_500_000):
        with pytest.raises(DataError, match=r"Line 7, .{50,60} does not have the 3 field") as caught:
            read(f"{CLEAN}{line}\n")
        assert "quotation" not in str(caught.value)
    assert csv.field_size_limit() == limit


def test_one_column_of_decimal_commas(read):
    assert read_column(read("New trees\nx\n1,5\n2\n"), 0).values.tolist() == [1.5, 2]


def test_a_workbook(read, tmp_path):
    book, span = openpyxl.Workbook(), datetime.timedelta
    rows = [["Trees"], [], ["x", "y", "share", "wait"], ["m", "€", "%", "h"]]
    for row in [*rows, [1.234, "€1,200.50", 0.25, span(hours=6)], [2.5, "€3", 0.5, span(hours=36)]]:
        book.active.append(row)
    book.active["C5"].number_format = book.active["C6"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    table = read_table(tmp_path / "a.xlsx", expected=["x"])
    found = [read_column(table, k) for k in range(4)]
    assert [own.values.tolist() for own in found] == [[1.234, 2.5], [1200.5, 3], [0.25, 0.5], [0.25, 1.5]]
    assert re.search("header is on row 3.*units: row 4", " ".join(table.notes))

    # Saved as CSV, the same sheet has 25% and 6:00:00. A fit of either predicts the other.
    saved = read("share,wait\n25%,6:00:00\n50%,36:00:00\n")
    assert read_like(saved, "share", found[2].kind).values.tolist() == [0.25, 0.5]
    assert read_like(saved, "wait", found[3].kind).values.tolist() == [0.25, 1.5]
    assert read_like(table, "share", read_column(saved, 0).kind).values.tolist() == [25, 50]
    with pytest.raises(DataError, match="'y' held numbers in €"):
        read_like(read("y\n$3\n"), "y", found[1].kind)


@pytest.mark.slow
def test_both_commands_read_such_a_file_and_say_what_they_skipped(run, tmp_path):  # noqa: F811
    results = []
    for name, content in (("clean.csv", CLEAN.encode()), ("saved.csv", SAME["everything"][0])):
        (file := tmp_path / name).write_bytes(content)
        fit = json.loads(run("fit", file, "x ~ log(y) + tree", "--json", "--save", tmp_path / "fit")[1])
        predicted = json.loads(run("predict", tmp_path / "fit", file, "--json")[1])
        results.append((fit["fits"][0]["posterior"], [row["mean"] for row in predicted["predictions"]]))
    assert results[0] == results[1]
    assert [row["position"] for row in predicted["predictions"]] == [5, 6, 7, 8, 9]
    assert all("row of units: line 4" in " ".join(report["notes"]) for report in (fit, predicted))


def test_a_named_encoding_keeps_no_byte_order_mark(read):
    assert read(CLEAN.encode("utf-8-sig"), encoding="utf-8").names == ["tree", "x", "y"]
