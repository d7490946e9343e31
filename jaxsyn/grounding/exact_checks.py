"""Rule-based checks of the names, numbers, quantities, dates and times of a response against a document."""

import bisect
import collections
import contextlib
import dataclasses
import datetime
import functools
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Literal, NamedTuple

from jaxsyn.grounding.entities.builtin import extract_entities
from jaxsyn.grounding.verdicts import Span
from jaxsyn.text.dates import MONTH_NAMES, WEEKDAY_NAMES, Date, DateMention, TimeMention, find_dates, find_times
from jaxsyn.text.document_index import DocumentIndex
from jaxsyn.text.headings import find_headings
from jaxsyn.text.lexicon import has_known_name
from jaxsyn.text.markup import make_source_range_lookup, mask_markup, remove_padding
from jaxsyn.text.name_variants import find_name_variants
from jaxsyn.text.normalization import find_distinct_words
from jaxsyn.text.number_words import is_ambiguous_number_word
from jaxsyn.text.numbers import find_numbers
from jaxsyn.text.plain_text import convert_to_plain_text
from jaxsyn.text.quantities import QuantityIndex, find_quantities
from jaxsyn.text.response_masking import mask_non_content

MismatchKind = Literal["name", "number", "conflict"]

_YEAR_PATTERN = re.compile(r"[12]\d{3}")
_FOOTNOTE_PATTERN = re.compile(r"\[\d{1,3}\]")


@dataclasses.dataclass(frozen=True)
class Mismatch(Span):
    """A span of a response that the document does not support.

    Attributes:
        kind: "name" or "number" if the document lacks the span. "conflict" if the document has the value only with
            another unit, currency or sign, or if the span is a date or time and the document has only others.
    """

    kind: MismatchKind


class _Decision(NamedTuple):
    """The result of a check for `text[start:end]`. `kind` is None if the document supports the range."""

    start: int
    end: int
    kind: MismatchKind | None


class ExactChecker:
    """An index of one document. A check takes time linear in the response.

    The document's times and quantities are indexed when a response first needs them.

    Attributes:
        document_index: The words and numbers of the document, including those that it has only in another form.
    """

    def __init__(self, document: str) -> None:
        self._text = _FOOTNOTE_PATTERN.sub(" ", convert_to_plain_text(document))
        if all(name in self._text for name in WEEKDAY_NAMES):  # supports "open seven days a week"
            self._text += " ; 7 days"
        self._date_mentions = list(find_dates(self._text))
        dates = {date for mention in self._date_mentions for values in mention.dates for date in values}
        self._years_by_month_and_day = collections.defaultdict(set)
        for year, month, day in dates:
            self._years_by_month_and_day[month, day].add(year)
            self._years_by_month_and_day[month, None].add(year)
        self._has_dates = any(not mention.is_ambiguous for mention in self._date_mentions)

        self.document_index = DocumentIndex(" ; ".join([self._text, *_spell_dates(dates)]))
        self.document_index.add_words(list(find_name_variants(self._text, self.document_index.words)))
        if self._text != document:  # the conversion splits keys and drops link targets, whose words are also evidence
            self.document_index.add_words(find_distinct_words(document))

    @functools.cached_property
    def _time_mentions(self) -> list[TimeMention]:
        return list(find_times(self._text))

    @functools.cached_property
    def _times(self) -> set[tuple[int, int]]:
        return {time for mention in self._time_mentions for time in mention.times}

    @functools.cached_property
    def _has_times(self) -> bool:
        return any(not mention.is_ambiguous for mention in self._time_mentions)

    @functools.cached_property
    def _quantity_index(self) -> QuantityIndex:
        # The 5 of "5 March" is not a number with no unit, which would support any quantity of 5.
        mentions: list[DateMention | TimeMention] = [*self._date_mentions, *self._time_mentions]
        return QuantityIndex(_blank_ranges(self._text, [mention for mention in mentions if not mention.is_ambiguous]))

    def find_mismatches(self, response: str) -> list[Mismatch]:
        """Returns the disjoint spans of `response` that the document does not support, sorted by start offset."""
        checked_response = mask_non_content(response)
        masked_response = mask_markup(checked_response)
        get_source_range = make_source_range_lookup(masked_response)
        text = remove_padding(masked_response)

        # Each check blanks the ranges that it decides, so that the later checks skip them. An ambiguous date can
        # overlap a quantity ("3/4 000"), so it is checked after the quantities.
        mentions: list[DateMention | TimeMention] = [*find_dates(text), *find_times(text)]
        decisions = list(self._check_mentions(text, [mention for mention in mentions if not mention.is_ambiguous]))
        decisions += self._check_quantities(_blank_ranges(text, decisions))
        decisions += self._check_mentions(text, [mention for mention in mentions if mention.is_ambiguous])
        unchecked_text = _blank_ranges(text, decisions)

        findings = [_Decision(*get_source_range(start, end), kind) for start, end, kind in decisions if kind]
        # A line that starts with "|" is a masked JSON value, and not a heading.
        headings = (heading for heading in find_headings(checked_response) if not heading.text.startswith("|"))
        heading_offsets = [offset for heading in headings for offset in (heading.start, heading.end)]
        for start, end, kind in self._check_entities(text, unchecked_text):
            finding = _Decision(*get_source_range(start, end), kind)
            is_in_heading = bisect.bisect_right(heading_offsets, finding.start) % 2 == 1
            # Capitalization does not indicate a name in a heading, so only numbers and known names are checked there.
            if not is_in_heading or kind == "number" or has_known_name(text[start:end]):
                findings.append(finding)

        mismatches: list[Mismatch] = []
        for start, end, kind in sorted(findings, key=lambda finding: (finding.start, -finding.end)):
            if kind and (not mismatches or start >= mismatches[-1].end):
                mismatches.append(Mismatch(response[start:end], start, end, kind))
        return mismatches

    def _check_entities(self, text: str, unchecked_text: str) -> Iterator[_Decision]:
        """Yields each entity of `text` whose part in `unchecked_text` has a word or number that the document lacks."""
        for entity in extract_entities(text):
            entity_text = unchecked_text[entity.start : entity.end]
            if entity.label == "NUMBER":
                has_value = any(find_numbers(entity_text)) or any(find_dates(entity_text))
                # "The two leaders" counts what the document names.
                is_pair = entity_text == "two" and text.endswith(("the ", "The "), 0, entity.start)
                if has_value and not is_pair and not self.document_index.supports_text(entity_text):
                    yield _Decision(entity.start, entity.end, "number")
            elif not self.document_index.supports_text(entity_text):
                yield _Decision(entity.start, entity.end, "name")

    def _check_mentions(self, text: str, mentions: list[DateMention | TimeMention]) -> Iterator[_Decision]:
        """Yields each supported or conflicting date and time. The others remain to be checked as names and numbers."""
        for mention in mentions:
            if isinstance(mention, DateMention):
                is_supported = all(any(map(self._supports_date, values)) for values in mention.dates)
                can_conflict = self._has_dates
            else:
                is_supported = any(self._supports_time(*value) for value in mention.times)
                can_conflict = self._has_times
            if is_supported:
                yield _Decision(mention.start, mention.end, None)
                # The supporting date can omit the year, which must then occur elsewhere in the document.
                year_match = _YEAR_PATTERN.search(text, mention.start, mention.end)
                if year_match and not self.document_index.supports_text(year_match[0]):
                    yield _Decision(*year_match.span(), "number")
            elif can_conflict and not mention.is_ambiguous:
                yield _Decision(mention.start, mention.end, "conflict")

    def _supports_date(self, date: Date) -> bool:
        """Returns whether a date of the document has the day and month of `date`, and no different year."""
        years = self._years_by_month_and_day.get((date.month, date.day))
        if not years and (date.month, None) in self._years_by_month_and_day:  # "in March, on the 5th"
            years = self._years_by_month_and_day.get((None, date.day)) if date.day else None
        return bool(years and (date.year is None or date.year in years or None in years))

    def _supports_time(self, hour: int, minute: int) -> bool:
        """Returns whether the document has the time, or a number with no unit that can denote it: 9, 9.30 or 2130."""
        values = [clock_hour + Decimal(minute) / 100 for clock_hour in (hour, hour % 12 or 12)]
        values.append(Decimal(100 * hour + minute))
        return (hour, minute) in self._times or any(map(self._quantity_index.has_unitless_value, values))

    def _check_quantities(self, text: str) -> Iterator[_Decision]:
        """Yields each quantity that is supported or conflicts, and other units. The rest remains to be checked."""
        for quantity in find_quantities(text):
            number = quantity.number
            if self._quantity_index.supports_quantity(quantity):
                yield _Decision(quantity.start, quantity.end, None)
            elif is_ambiguous_number_word(text[number.start : number.end]):
                continue
            elif self._quantity_index.has_magnitude(number):
                yield _Decision(quantity.start, quantity.end, "conflict")
            elif None not in quantity.units:
                # The entity check reports the number. A unit such as "GB" is not a name.
                yield _Decision(number.end, quantity.end, None)


def _blank_ranges(text: str, ranges: Iterable[_Decision | DateMention | TimeMention]) -> str:
    """Returns `text` with NUL in `ranges`. Unlike a space, it does not make a following hyphen a sign."""
    characters = list(text)
    for start, end, *_ in ranges:
        characters[start:end] = "\0" * (end - start)
    return "".join(characters)


def _spell_dates(dates: set[Date]) -> set[str]:
    """Returns the years, month names and weekday names of `dates`, which a numeric date has only implicitly."""
    words = set()
    for year, month, day in dates:
        if month and year:
            words.update([str(year), MONTH_NAMES[month - 1]])
        if year and month and day:
            with contextlib.suppress(ValueError):  # a day that the month does not have
                words.add(WEEKDAY_NAMES[datetime.date(year, month, day).weekday()])
    return words
