"""Telling the header and the data from what people put round them: titles, notes and a row of units."""

from __future__ import annotations

import re
import unicodedata

from jbayes._tables.numbers import CURRENCY

# "None", "Na" and "Nan" are not here: they are a treatment, an element and a name.
MISSING = frozenset(
    ("", "NA", "na", "N/A", "n/a", "N/a", "N.A.", "n.a.", "#N/A", "<NA>", "NaN", "nan", "NAN", "NaT", "NULL", "null")
)
# The header is looked for in this many rows that hold something, and the kind of each column is judged from as many.
HEAD_ROWS = 200

# The start of a number, a bound or a date. The units 1/s and 10^3 are none.
_FIGURE = re.compile(rf"(?!1/[^\d]|10\^)[-+−<>≤≥~ ]*(\(?[A-Z]{{0,2}}[{CURRENCY}][-−( ]*)?[.,]?\d")


def tidy(text: str) -> str:
    """One spelling for texts that look alike: composed accents, single spaces, and no padding."""
    return unicodedata.normalize("NFC", " ".join(text.replace("\0", " ").split()))


def excerpt(text: str) -> str:
    """The start of ``text``, in quotes."""
    return repr(text if len(text) <= 50 else f"{text[:47]}...")


def count_names(row: list[str], wanted: set[str]) -> int:
    return len(wanted.intersection(cell.casefold() for cell in row))


def find_header(rows: list[list[str]], wanted: set[str]) -> int:
    """The row with the most ``wanted`` names. Among equals, the first with no figures and as wide as the data."""
    extents = [max((k + 1 for k, cell in enumerate(row) if cell), default=0) for row in rows]
    usual = sorted(extents[len(rows) // 2 :])[len(rows) // 4]

    def merit(k: int) -> tuple[int, bool, bool]:
        return count_names(rows[k], wanted), not any(map(_FIGURE.match, rows[k])), extents[k] >= usual

    return max(range(len(rows)), key=merit)


def _numeric_columns(rows: list[list[str]]) -> list[int]:
    present = ([cell for cell in column if cell not in MISSING] for column in zip(*rows, strict=True))
    return [k for k, cells in enumerate(present) if 2 * sum(bool(_FIGURE.match(c)) for c in cells) > len(cells)]


def is_data(row: list[str], body: list[list[str]]) -> bool:
    """Whether ``row`` is as long as those of ``body``, and has figures in most of the columns where they do."""
    numeric = _numeric_columns(body)
    if not numeric or len(row) != len(body[0]):
        return False
    return 2 * sum(bool(_FIGURE.match(row[k])) for k in numeric) > len(numeric)


def is_units(row: list[str], body: list[list[str]]) -> bool:
    """Whether ``row`` has words over columns of figures, and nothing that an observation would have.

    An observation has a figure, or a label that recurs in its column.
    """
    if any(map(_FIGURE.match, row)) or all(row[k] in MISSING for k in _numeric_columns(body)):
        return False
    return not any(cell not in MISSING and any(cell == other[k] for other in body) for k, cell in enumerate(row))
