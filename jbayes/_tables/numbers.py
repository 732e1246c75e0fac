"""Numbers as people write them: with either decimal mark, thousands marks, and a currency or percent sign."""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

# float64 holds every whole number below this, and skips some above.
EXACT_BELOW = 2**53
# The last range is Unicode's block of currency symbols, which has € and ₹.
CURRENCY = "$¢£¥฿\u20a0-\u20c0"

_GROUP_MARKS = {".": ", '’", ",": ". '’"}
_SIGN = rf"(?P<sign>[A-Z]{{0,2}}[{CURRENCY}]|%)"
_SIGN_FIRST = re.compile(rf"(?P<before>[-+−(]?) ?{_SIGN} ?(?P<after>[-+−(]?[\d.,].*)")
_SIGN_LAST = re.compile(rf"(?P<before>[-+−(]?[\d.,].*?) ?{_SIGN}(?P<after>\)?)")


def _pattern(decimal: str | None) -> re.Pattern[str]:
    point, wholes = re.escape(decimal or "."), [r"\d+"]
    if decimal:
        wholes.append(rf"[1-9]\d{{0,2}}(?P<mark>[{_GROUP_MARKS[decimal]}])\d{{3}}((?P=mark)\d{{3}})*")
    if decimal == ".":
        # Lakhs and crores: 12,34,567.
        wholes.append(r"[1-9]\d?(,\d\d)+,\d{3}")
    return re.compile(rf"[-+−]?((({'|'.join(wholes)})({point}\d*)?|{point}\d+)(e[-+]?\d+)?|inf|infinity)", re.I)


_PATTERNS = {decimal: _pattern(decimal) for decimal in (None, ".", ",")}
_PLAIN = {mark: str.maketrans(f"−{mark or '.'}", "-.", _GROUP_MARKS[mark] if mark else "") for mark in _PATTERNS}


def matches(pattern: re.Pattern[str], cells: Iterable[str]) -> Bool[np.ndarray, " cell"]:
    return np.array([pattern.fullmatch(cell) is not None for cell in cells], dtype=bool)


def parse_numbers(cells: np.ndarray, decimal: str | None) -> Float[np.ndarray, " cell"]:
    """NaN for what is not a number. Where ``decimal`` is None, the mark is a point and digits are not grouped."""
    valid, numbers = matches(_PATTERNS[decimal], cells), np.full(len(cells), np.nan)
    numbers[valid] = [float(cell.translate(_PLAIN[decimal])) for cell in cells[valid]]
    return numbers


def as_label(number: float) -> int | float | None:
    """A number as a level: 3.0 is the level 3, and NaN is none."""
    return None if np.isnan(number) else int(number) if number.is_integer() else number


def parse_labels(cells: np.ndarray, decimal: str | None) -> np.ndarray:
    """Each number as a level, with every digit of a whole number. None for what is not a number."""
    numbers = parse_numbers(cells, decimal)
    labels = np.array([as_label(number) for number in numbers.tolist()], object)
    for k in np.flatnonzero(np.isfinite(numbers) & (np.abs(numbers) >= EXACT_BELOW)):
        # A number with an exponent was written from a float, so it has no more digits than that.
        if "e" not in cells[k].lower():
            labels[k] = int(Decimal(cells[k].translate(_PLAIN[decimal])))
    return labels


def fitting_marks(cells: np.ndarray) -> list[str]:
    """The decimal marks under which every cell is a number."""
    return [mark for mark in ".," if all(map(_PATTERNS[mark].fullmatch, cells))]


def split_sign(cell: str) -> tuple[str, str]:
    """The cell without its currency or percent sign, and that sign. Accounts put a negative amount in brackets."""
    if not (found := _SIGN_FIRST.fullmatch(cell) or _SIGN_LAST.fullmatch(cell)):
        return cell, ""
    bare = found["before"] + found["after"]
    return f"-{bare[1:-1].strip()}" if bare.startswith("(") and bare.endswith(")") else bare, found["sign"]


def without_sign(cells: np.ndarray) -> tuple[np.ndarray, str]:
    """The cells without the one sign that they all have, and that sign. Otherwise the cells as they are, and ""."""
    if not (len(cells) and (sign := split_sign(cells[0])[1])):
        return cells, ""
    bare, signs = zip(*map(split_sign, cells), strict=True)
    return (np.array(bare, object), sign) if set(signs) == {sign} else (cells, "")
