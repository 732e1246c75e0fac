"""Dates and durations as people write them, as numbers of days."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from jbayes._tables.numbers import matches

if TYPE_CHECKING:
    from jaxtyping import Float

_NAMES = "january|february|march|april|may|june|july|august|september|october|november|december"
_MONTHS = [name[:3] for name in _NAMES.split("|")]
_MONTH = rf"(?:{_NAMES}|sept|{'|'.join(_MONTHS)})\.?"
_DAY, _YEAR, _TIME = r"\d\d?(?:st|nd|rd|th|\.)?", r"\d{4}|\d\d", r"(?:,?[ T](?P<time>.*))?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_ISO = re.compile(r"\d{4}-\d\d-\d\d([ T].*)?")
# Each of these has one reading.
_FORMS = [
    re.compile(form + _TIME, re.I)
    for form in (
        rf"(?P<year>\d{{4}})[-/.](?P<month>\d\d?|{_MONTH})[-/.](?P<day>\d\d?)",
        rf"{_WEEKDAY}(?P<day>{_DAY})[-/ ]?(?P<month>{_MONTH}),?[-/ ]?(?P<year>{_YEAR})",
        rf"{_WEEKDAY}(?P<month>{_MONTH})[-/ ](?P<day>{_DAY}),?[-/ ](?P<year>{_YEAR})",
    )
]
# Three numbers, whose order the whole column must settle.
_ORDERS = [
    re.compile(r"[-/.]".join(parts) + _TIME)
    for parts in (
        (r"(?P<day>\d\d?)", r"(?P<month>\d\d?)", rf"(?P<year>{_YEAR})"),
        (r"(?P<month>\d\d?)", r"(?P<day>\d\d?)", rf"(?P<year>{_YEAR})"),
        (r"(?P<year>\d\d)", r"(?P<month>\d\d?)", r"(?P<day>\d\d?)"),
    )
]
_THREE_NUMBERS = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(,?[ T].*)?")
_CLOCK = re.compile(r"\d\d?:\d\d(:\d\d(\.\d+)?)? ?([ap]m|z|utc|[-+]\d\d:?\d\d)?", re.I)
# As in Windows, a year of two digits below this is in the 2000s. The others may lie in either century.
_CENTURY_KNOWN_BELOW = 50

# As pandas writes a timedelta, or as Python does.
_DURATION = re.compile(r"-?\d+ days?( \+?\d\d:\d\d:\d\d(\.\d+)?)?|(\d+ days?, )?\d+:\d\d:\d\d(\.\d+)?")


def looks_like_date(cell: str) -> bool:
    return any(form.fullmatch(cell) for form in (_THREE_NUMBERS, *_FORMS))


def date_readings(cells: np.ndarray) -> list[Float[np.ndarray, " cell"]]:
    """Days since 1970-01-01 under each order of day, month and year that fits best, with NaN for what is no date.

    More than one reading is left only where they differ. A spreadsheet that mistakes the order converts some dates and
    leaves the others as text, so 14/03/2023 is not read in a column that also has dates in another form.
    """
    iso = matches(_ISO, cells)
    days = _days(np.where(iso, cells, ""), "ISO8601")
    if not np.isnan(days).any():
        return [days]
    days[np.isnan(days)] = _read(cells[np.isnan(days)], _FORMS)
    if not np.isnan(days).all():
        return [days]
    readings = [_read(cells, [order]) for order in _ORDERS]
    fewest = min(np.isnan(days).sum() for days in readings)
    return list({days.tobytes(): days for days in readings if np.isnan(days).sum() == fewest}.values())


def _read(cells: np.ndarray, forms: list[re.Pattern[str]]) -> Float[np.ndarray, " cell"]:
    found = (next(filter(None, (form.fullmatch(cell) for form in forms)), None) for cell in cells)
    return _days(np.array([_year_first(parts) if parts else "" for parts in found], object), "mixed")


def _year_first(parts: re.Match[str]) -> str:
    """With the month's name, which leaves pandas no order to guess. Empty if the parts make no date."""
    year, month, day, time = parts["year"], parts["month"], re.sub(r"\D", "", parts["day"]), parts["time"] or "00:00"
    number = int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1
    if not (1 <= number <= 12 and 1 <= int(day) <= 31 and _CLOCK.fullmatch(time)):
        return ""
    if len(year) == 2 and int(year) >= _CENTURY_KNOWN_BELOW:
        return ""
    return f"{'20' * (len(year) == 2)}{year} {_MONTHS[number - 1]} {day} {time}"


def _days(texts: np.ndarray, form: str) -> Float[np.ndarray, " cell"]:
    times = pd.to_datetime(texts, format=form, utc=True, errors="coerce")
    return np.array((times - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1), float)


def as_date(days: float) -> str:
    return str(np.datetime64(int(np.floor(days)), "D"))


def are_durations(cells: np.ndarray) -> bool:
    """With no days, they may be times of day."""
    return any("day" in cell for cell in cells) and not np.isnan(parse_durations(cells)).any()


def parse_durations(cells: np.ndarray) -> Float[np.ndarray, " cell"]:
    """In days, with NaN for what is no duration."""
    spans = pd.to_timedelta(np.where(matches(_DURATION, cells), cells, ""), errors="coerce")
    return np.array(spans / pd.Timedelta(days=1), float)
