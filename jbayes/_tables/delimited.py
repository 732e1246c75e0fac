"""The records of a CSV or TSV file, each with its line, from the header down."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from jbayes._tables.layout import HEAD_ROWS, count_names, excerpt, find_header, tidy
from jbayes.errors import DataError

# Where two fit equally, the comma loses: it is also a decimal mark, and common in text.
_SEPARATORS = "\t;|,"
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n?', re.I)
_LONGEST_FIELD = 2**31 - 1

# What it would log about an empty or damaged file is in the errors and notes here.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


class Records(NamedTuple):
    """The rows that hold something, and the line where each starts. From ``header`` on, they have one length."""

    rows: list[list[str]]
    lines: list[int]
    header: int
    sep: str


def decode(path: Path, encoding: str | None) -> tuple[str, list[str]]:
    """The file's text, and a note on an encoding that was not named and is not Unicode."""
    from bs4 import UnicodeDammit

    if encoding:
        return path.read_bytes().decode(encoding), []
    found = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "Windows-1252"])
    name = (found.original_encoding or "utf-8").title()
    note = f"The file is not UTF-8, so it was read as {name}. If accents look wrong, give --encoding."
    return found.unicode_markup or "", [] if name.startswith("Utf") else [note]


def read_records(path: Path, text: str, skip: int, sep: str | None, wanted: set[str]) -> Records:
    lines = list(io.StringIO(text.removeprefix("\ufeff"), newline=None))
    if lines and (declared := _SEPARATOR_LINE.fullmatch(lines[0])):
        sep, skip = sep or declared[1], max(skip, 1)
    if not any(line.strip() for line in lines[skip:]):
        raise DataError(f"{path} is empty" + f" after the {skip} lines that are passed over" * bool(skip) + ".")
    with _long_fields():
        heads = [_head(lines, skip, candidate, wanted) for candidate in sep or _SEPARATORS]
        if not all(head.rows for head in heads):
            raise DataError("The file holds only separators, and no column names or data.")
        head = max(heads, key=lambda head: _merit(head, wanted))
        rows, numbers = head.rows[: head.header], head.lines[: head.header]
        for number, row in _records(lines, head.lines[head.header] - 1, head.sep, strict=True):
            rows.append(row)
            numbers.append(number)
            if len(row) != (width := len(rows[head.header])):
                raise DataError(
                    f"Line {number}, {excerpt(lines[number - 1].strip())}, does not have the {width} field(s) of line "
                    f"{numbers[head.header]}, which was taken for the header, but {len(row):,}. Mend or delete it, or "
                    f"give --skip for lines above the header, or --sep if the separator is not {head.sep!r}."
                )
    return Records(rows, numbers, head.header, head.sep)


@contextlib.contextmanager
def _long_fields() -> Iterator[None]:
    """The csv module has one limit for the whole process."""
    before = csv.field_size_limit(_LONGEST_FIELD)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _records(lines: list[str], start: int, sep: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Those after ``start`` lines that hold something. A quoted field may span lines, and be padded with spaces."""
    padding = re.compile(rf'" +(?={re.escape(sep)}|$)')
    source = (padding.sub('"', line) if sep != " " and '" ' in line else line for line in lines[start:])
    reader, number = csv.reader(source, delimiter=sep, skipinitialspace=sep != " ", strict=strict), start + 1
    try:
        for fields in reader:
            if any(row := [tidy(field) for field in fields]):
                yield number, row
            number = start + reader.line_num + 1
    except csv.Error:
        raise DataError(
            f"The file is not valid CSV. Check that its quotation marks pair up. Line {number} is the first where they "
            f"do not: {excerpt(lines[number - 1].strip())}."
        ) from None


def _head(lines: list[str], skip: int, sep: str, wanted: set[str]) -> Records:
    """The top of the file, if this is its separator."""
    found = list(itertools.islice(_records(lines, skip, sep, strict=False), HEAD_ROWS))
    rows = [row for _, row in found]
    return Records(rows, [number for number, _ in found], find_header(rows, wanted) if rows else 0, sep)


def _merit(head: Records, wanted: set[str]) -> tuple[int, bool, int]:
    """A separator should reveal the wanted names, split the header, and split the rows below it alike."""
    header, *below = head.rows[head.header :]
    return count_names(header, wanted), len(header) > 1, sum(len(row) == len(header) for row in below)
