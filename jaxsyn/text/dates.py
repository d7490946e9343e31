"""Parsing of English and Ukrainian dates and times of day."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxsyn.text.normalization import make_prefix_lookahead
from jaxsyn.text.number_words import ORDINAL_VALUES, SCALE_VALUES
from jaxsyn.text.numbers import find_numbers

MONTH_NAMES = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
WEEKDAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_UKRAINIAN_MONTHS = (
    *("січ(?:ень|н[яі])", "лют(?:ий|ого|ому)", "берез(?:ень|н[яі])", "квіт(?:ень|н[яі])", "трав(?:ень|н[яі])"),
    *("черв(?:ень|н[яі])", "лип(?:ень|н[яі])", "серп(?:ень|н[яі])", "верес(?:ень|н[яі])", "жовт(?:ень|н[яі])"),
    *("листопад[аі]?", "груд(?:ень|н[яі])"),
)
_MONTH_PATTERNS = [
    rf"{name}|{name[:3]}{'t?' if name == 'September' else ''}|{ukrainian_pattern}"
    for name, ukrainian_pattern in zip(MONTH_NAMES, _UKRAINIAN_MONTHS, strict=True)
]
_MONTH_PATTERN = re.compile(
    rf"\b{make_prefix_lookahead(MONTH_NAMES + _UKRAINIAN_MONTHS)}"
    rf"(?:{'|'.join(f'({pattern})' for pattern in _MONTH_PATTERNS)})\b",
    re.IGNORECASE,
)
_MONTHS_THAT_ARE_WORDS = ("may", "march", "mar", "august")
_ORDINAL_SUFFIX = r"(?:st|nd|rd|th|-?го|-е)"
_DAY = (
    rf"(?:(?:3[01]|[12]\d|0?[1-9]){_ORDINAL_SUFFIX}?"
    rf"|(?:(?:twenty|thirty|двадцять|тридцять)[ -])?(?:{'|'.join(ORDINAL_VALUES)}))\b"
)
_DAYS = rf"(?P<days>{_DAY}(?:(?: ?[-–—&] ?|,? (?:to|and|or|until|through|по|до|і|та) (?:the )?){_DAY}){{0,3}})"
_SCALE = "|".join(SCALE_VALUES)
_NUMBER_END = rf"(?![\w%]|[.,:]\d| (?:[ap]\.?m|per ?cent|{_SCALE})\b)"
_DAYS_BEFORE_PATTERN = re.compile(rf"(?<![\w$£€])(?<!\d[.,:]){_DAYS}(?:(?: day)? of |[ \u00a0-])\Z", re.IGNORECASE)
_DAYS_AFTER_PATTERN = re.compile(rf"\.?[ \u00a0](?:the )?{_DAYS}{_NUMBER_END}", re.IGNORECASE)
_YEAR_PATTERN = re.compile(rf"(?:\.?,?[ \u00a0]| of |-)([12]\d{{3}}){_NUMBER_END}")
_MAX_DAYS_LENGTH = 40
_NUMERIC_DATE_PATTERN = re.compile(
    rf"""(?=\d)(?<![\w.,/])(?:
        (?P<iso_year>[12]\d{{3}})[-/.](?P<iso_month>\d\d?)(?:[-/.](?P<iso_day>\d\d?))?
        | (?P<first>\d\d?)(?P<separator>[-/.])(?P<second>\d\d?)(?:(?P=separator)(?P<year>[12]\d{{3}}|\d\d))?
        | (?P<month>\d\d?)[/.](?P<month_year>[12]\d{{3}})
        | (?P<day>\d\d?){_ORDINAL_SUFFIX}
    )(?![\d/]|[.,]\d|\ (?:{_SCALE})\b)""",
    re.VERBOSE,
)
_TIME_PATTERN = re.compile(
    r"""(?=[\dnmо])(?:(?:(?<![\w.:$£€])|(?<=\d(?P<iso>T))|(?<=[^\d]:))(?P<hour>2[0-4]|[01]?\d)
        (?:(?P<separator>[:.])(?P<minute>[0-5]\d)(?::00(?:\.0+)?)?(?!\d))?
        (?:[ \u00a0\u202f]?(?:(?P<am>a\.m\b\.?|am\b|ранку\b)|(?P<pm>p\.m\b\.?|pm\b|вечора\b))
            | (?(minute)(?:\ (?:(?P<morning>in\ the\ morning)|(?P<evening>in\ the\ (?:afternoon|evening)|дня))\b)?
                |(?!)))
        (?(iso)(?:Z|[+-]\d\d:\d\d)?)
    | \b(?:(?P<noon>noon|midday|опівдні)|midnight|опівночі)\b)""",
    re.IGNORECASE | re.VERBOSE,
)


class Date(NamedTuple):
    """A calendar date. A field that the text omits is None."""

    year: int | None
    month: int | None
    day: int | None


class DateMention(NamedTuple):
    """A date expression at `text[start:end]`.

    Attributes:
        start: The offset of the first character.
        end: The offset after the last character.
        dates: For each date of the expression ("3-5 May" has two), its possible values ("03/05/2024" has two).
        is_ambiguous: Whether the expression can be something other than a date, such as "3/5" or "May".
    """

    start: int
    end: int
    dates: list[list[Date]]
    is_ambiguous: bool


class TimeMention(NamedTuple):
    """A time of day at `text[start:end]`, with its possible (hour, minute) values in 24-hour notation."""

    start: int
    end: int
    times: list[tuple[int, int]]
    is_ambiguous: bool


def find_dates(text: str) -> Iterator[DateMention]:
    """Yields the dates of `text` that have a month name, then the numeric dates. Their ranges can overlap."""
    for month_match in _MONTH_PATTERN.finditer(text):
        yield _parse_named_date(text, month_match)
    for date_match in _NUMERIC_DATE_PATTERN.finditer(text):
        dates = [
            date
            for date in _parse_numeric_date(date_match)
            if (date.month is None or 1 <= date.month <= 12) and (date.day is None or 1 <= date.day <= 31)
        ]
        if dates:
            has_full_date = date_match["iso_day"] or len(date_match["year"] or "") == 4
            has_short_year = date_match["year"] and date_match["separator"] == "/"
            yield DateMention(*date_match.span(), [dates], not (has_full_date or has_short_year))


def find_times(text: str) -> Iterator[TimeMention]:
    """Yields the times of day of `text` in order. "2:30" has two values, and "02:30" and "2:30 am" have one."""
    for time_match in _TIME_PATTERN.finditer(text):
        if not time_match["hour"]:
            yield TimeMention(*time_match.span(), [(12 if time_match["noon"] else 0, 0)], True)
            continue
        hour = int(time_match["hour"])
        is_am = time_match["am"] or time_match["morning"]
        is_pm = time_match["pm"] or time_match["evening"]
        if hour <= 12 and (is_am or is_pm):
            hours = [hour % 12 + (12 if is_pm else 0)]
        elif hour > 12 or time_match["hour"].startswith("0") or time_match["iso"]:
            hours = [hour % 24]
        else:
            hours = [hour % 12, hour % 12 + 12]
        if is_am or is_pm or time_match["separator"] == ":":
            yield TimeMention(*time_match.span(), [(hour, int(time_match["minute"] or 0)) for hour in hours], False)


def _parse_named_date(text: str, month_match: re.Match[str]) -> DateMention:
    start_offset, end_offset = month_match.span()
    before_match = _DAYS_BEFORE_PATTERN.search(text, max(0, start_offset - _MAX_DAYS_LENGTH), start_offset)
    # The number in "in March 20 people died" is not a day.
    is_after_in = text[max(0, start_offset - 4) : start_offset].lower() in ("in ", " in ", "\nin ")
    after_match = None if is_after_in or not month_match[0].isascii() else _DAYS_AFTER_PATTERN.match(text, end_offset)
    days_matches = [days_match for days_match in (before_match, after_match) if days_match]
    start_offset = before_match.start() if before_match else start_offset
    end_offset = after_match.end() if after_match else end_offset
    year_match = _YEAR_PATTERN.match(text, end_offset)
    year = int(year_match[1]) if year_match else None
    days = [int(number.values[0]) for days_match in days_matches for number in find_numbers(days_match["days"])]
    dates = [Date(year, month_match.lastindex, day) for day in days] or [Date(year, month_match.lastindex, None)]
    has_spelled_day = any(
        not days_match["days"][0].isdigit() and "of" not in days_match[0] for days_match in days_matches
    )
    is_ambiguous = not year and (not days or month_match[0] in _MONTHS_THAT_ARE_WORDS or has_spelled_day)
    # With a number on each side of the month, either can be the day.
    date_values = [dates] if before_match and after_match else [[date] for date in dates]
    return DateMention(start_offset, year_match.end() if year_match else end_offset, date_values, is_ambiguous)


def _parse_numeric_date(date_match: re.Match[str]) -> list[Date]:
    fields = {name: int(digits) for name, digits in date_match.groupdict("").items() if digits.isdigit()}
    if "iso_year" in fields:
        return [Date(fields["iso_year"], fields["iso_month"], fields.get("iso_day"))]
    if "first" not in fields:
        return [Date(fields.get("month_year"), fields.get("month"), fields.get("day"))]
    year = fields.get("year")
    if year is None and date_match["separator"] != "/":  # a decimal number or a range
        return []
    years = [year] if year is None or year >= 100 else [2000 + year, 1900 + year]
    day_first_dates = [Date(year, fields["second"], fields["first"]) for year in years]
    month_first_dates = [Date(year, fields["first"], fields["second"]) for year in years]
    return (
        day_first_dates
        if date_match["separator"] == "." and fields["second"] <= 12
        else day_first_dates + month_first_dates
    )
