"""Parsing of numbers written as digits or as English or Ukrainian words."""

import bisect
import dataclasses
import re
from collections.abc import Iterator
from decimal import Decimal

from jaxsyn.text.normalization import normalize_word
from jaxsyn.text.number_words import NUMERAL_VALUES, SCALE_VALUES, is_number_word

_SCALE_BY_SUFFIX = {"k": 10**3, "m": 10**6, "b": 10**9}
_CONNECTOR_WORDS = ("and", "point", "oh")
_MAX_WORDS_PER_NUMBER = 16

_TOKEN_PATTERN = re.compile(
    r"""[^\W\d_]+(?:['’ʼ][^\W\d_]+)*
    | (?P<time>\d{1,2}:\d\d(?!\d))
    | (?P<digits>\d{1,3}(?:,\d{3}){1,6}(?:\.\d{1,20})?(?!\d)
        | \d{1,3}(?:[ \u00a0\u202f]\d{3}){1,6}(?:[.,]\d{1,20})?(?!\d)
        | \d{1,2}\.\d\d(?=\.\d{4}) | \d{1,24}(?:[.,]\d{1,20})? | (?<![\w.])\.\d{1,20})""",
    re.VERBOSE,
)
_NEXT_WORD_PATTERN = re.compile(r"[ \u00a0-]?([^\W\d_]+(?:['’ʼ][^\W\d_]+)*)")
UNIT_PATTERN = re.compile(
    r"\s?%|(?:st|nd|rd|th|s|-го|-му|-й|-х|-ти)\b"
    r"| ?(?:[ap]m|per ?cent|dollars?|euros?|відсот\w+|грн|грив\w+|долар\w*|євро|рок(?:у|и|ів)|році|рік)\b"
)
_AND_A_HALF_PATTERN = re.compile(r"[ -]and[ -]a[ -]half\b")
_PM_SUFFIX_PATTERN = re.compile(r" ?p\.?m\b", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Number:
    """A number at `text[start:end]`.

    Attributes:
        start: The offset of the first character.
        end: The offset after the last character.
        values: The possible values. "1,250" has two values, because the comma can be a decimal separator.
        component_values: Further values that a document with this number supports: the 5 of "5 million", or the 17
            and the 30 of "17:30".
        tolerance: The maximum absolute rounding error, which is nonzero for a number such as "1.2 million".
    """

    start: int
    end: int
    values: tuple[Decimal, ...]
    component_values: tuple[Decimal, ...] = ()
    tolerance: Decimal = Decimal(0)


def find_numbers(text: str) -> Iterator[Number]:
    """Yields the numbers of `text` in order. Their character ranges do not overlap."""
    previous_end_offset = 0
    for token_match in _TOKEN_PATTERN.finditer(text):
        if token_match.start() < previous_end_offset:
            continue
        if token_match.lastgroup == "time":
            number = _parse_time(text, token_match)
        elif token_match.lastgroup == "digits":
            number = _parse_digits(text, token_match)
        elif is_number_word(token_match[0]):
            number = _parse_spelled_number(text, token_match)
        else:
            continue
        previous_end_offset = number.end
        yield number


def remove_numbers(text: str) -> str:
    """Returns `text` with a space instead of each number and its unit, such as the "th" of "4th" or "per cent"."""
    text_segments = []
    segment_start = 0
    for number in find_numbers(text):
        text_segments.append(text[segment_start : number.start])
        unit_match = UNIT_PATTERN.match(text, number.end)
        segment_start = unit_match.end() if unit_match else number.end
    return " ".join([*text_segments, text[segment_start:]])


def has_value_within(sorted_values: list[Decimal], value: Decimal, tolerance: Decimal = Decimal(0)) -> bool:
    """Returns whether an element of `sorted_values` differs from `value` by at most `tolerance`."""
    return bisect.bisect_left(sorted_values, value - tolerance) < bisect.bisect_right(sorted_values, value + tolerance)


def _parse_time(text: str, token_match: re.Match[str]) -> Number:
    """Parses HH:MM as HH.MM in 12-hour and 24-hour notation, so that 17:30 matches 5:30, and 17:00 matches 5."""
    hour, minute = map(Decimal, token_match[0].split(":"))
    candidate_hours = {hour, hour % 12 or Decimal(12)}
    if _PM_SUFFIX_PATTERN.match(text, token_match.end()):
        candidate_hours.add(hour % 12 + 12)
    candidate_values = tuple(candidate_hour + minute / 100 for candidate_hour in sorted(candidate_hours))
    return Number(*token_match.span(), candidate_values, (hour, minute))


def _parse_digits(text: str, token_match: re.Match[str]) -> Number:
    """Parses the digits in `token_match`, together with a following scale word or scale suffix."""
    candidate_values = _parse_decimal_values(token_match[0])
    if scaled_number := _parse_scaled_number(text, token_match, candidate_values):
        return scaled_number
    if _PM_SUFFIX_PATTERN.match(text, token_match.end()):
        candidate_values.append(candidate_values[0] + 12)
    # A space or a comma can also separate two numbers, as in "on May 5 300 people came".
    digit_groups = re.split(r"[,\s]", token_match[0])
    is_separable = len(digit_groups) > 1 and digit_groups[1] != "000"
    component_values = tuple(map(Decimal, digit_groups)) if is_separable else ()
    return Number(*token_match.span(), tuple(candidate_values), component_values)


def _parse_decimal_values(digit_text: str) -> list[Decimal]:
    """Returns the valid values of `digit_text` with the comma as a thousands separator and as a decimal separator."""
    digit_text = "".join(digit_text.split())
    candidate_values = []
    if re.fullmatch(r"\d+(?:,\d{3})*(?:\.\d+)?|\.\d+", digit_text):
        candidate_values.append(Decimal(digit_text.replace(",", "")))
    if digit_text.count(",") == 1 and "." not in digit_text:
        candidate_values.append(Decimal(digit_text.replace(",", ".")))
    return candidate_values


def _parse_scaled_number(text: str, token_match: re.Match[str], coefficients: list[Decimal]) -> Number | None:
    """Returns `coefficients` multiplied by the scale that follows `token_match`, or None if no scale follows."""
    word_match = _NEXT_WORD_PATTERN.match(text, token_match.end())
    if not word_match:
        return None
    word = normalize_word(word_match[1])
    is_suffix = word_match.start(1) == token_match.end()
    if word in SCALE_VALUES:
        candidate_values = [coefficient * SCALE_VALUES[word] for coefficient in coefficients]
        # The tolerance is half a unit of the last digit, and at most 5% of the value.
        last_digit_unit = Decimal(1).scaleb(int(coefficients[-1].as_tuple().exponent))
        tolerance = min(last_digit_unit / 2, coefficients[-1] / 20) * SCALE_VALUES[word]
    elif is_suffix and word in _SCALE_BY_SUFFIX:
        # The unscaled values are included because a suffix can be a unit: "5m" can be five meters.
        candidate_values = [coefficient * _SCALE_BY_SUFFIX[word] for coefficient in coefficients] + coefficients
        tolerance = Decimal(0)
    else:
        return None
    return Number(token_match.start(), word_match.end(), tuple(candidate_values), tuple(coefficients), tolerance)


def _parse_spelled_number(text: str, token_match: re.Match[str]) -> Number:
    """Parses the longest word sequence that forms one number, such as "two hundred and six" or "nine point six"."""
    words = [normalize_word(token_match[0])]
    end_offsets = [token_match.end()]
    while len(words) < _MAX_WORDS_PER_NUMBER and (word_match := _NEXT_WORD_PATTERN.match(text, end_offsets[-1])):
        word = normalize_word(word_match[1])
        if not is_number_word(word_match[1]) and word not in _CONNECTOR_WORDS:
            break
        words.append(word)
        end_offsets.append(word_match.end())
    numeric_value, word_count = _parse_number_words(words)
    component_values = [Decimal(NUMERAL_VALUES[word]) for word in words[:word_count] if word in NUMERAL_VALUES]
    if numeric_value < 100 and word_count < len(words):  # spoken forms: "one twenty" for 120, "twelve fifty" for 12.50
        has_leading_zero = words[word_count] == "oh"
        next_value, next_word_count = _parse_number_words(words[word_count + has_leading_zero :])
        if next_word_count and next_value < 100 and (next_value >= 10 or has_leading_zero):
            component_values += [numeric_value * 100 + next_value, numeric_value + next_value / 100]
    end_offset = end_offsets[word_count - 1]
    if half_match := _AND_A_HALF_PATTERN.match(text, end_offset):
        return Number(
            token_match.start(), half_match.end(), (numeric_value + Decimal("0.5"),), (numeric_value, *component_values)
        )
    return Number(token_match.start(), end_offset, (numeric_value,), tuple(component_values))


def _parse_number_words(words: list[str]) -> tuple[Decimal, int]:
    """Returns the value and the word count of the longest prefix of `words` that is a number."""
    total_value = Decimal(0)
    group_value = Decimal(0)  # the value since the last scale word
    numeral_limit = 1000  # the exclusive upper bound on the next numeral: 10 after "twenty"
    decimal_weight = Decimal(0)  # the positional weight of the last decimal digit; 0 before "point"
    word_count = 0
    for word_index, word in enumerate(words):
        if decimal_weight and (word == "oh" or NUMERAL_VALUES.get(word, 10) < 10):
            decimal_weight /= 10
            group_value += NUMERAL_VALUES.get(word, 0) * decimal_weight
        elif word in NUMERAL_VALUES and NUMERAL_VALUES[word] < numeral_limit and not decimal_weight:
            numeral_value = NUMERAL_VALUES[word]
            group_value += numeral_value
            numeral_limit = 100 if numeral_value >= 100 else 10 if numeral_value >= 20 else 0
        elif word == "hundred":
            group_value = (group_value or 1) * Decimal(100)
            numeral_limit = 100
        elif word in SCALE_VALUES:
            total_value += (group_value or 1) * Decimal(SCALE_VALUES[word])
            group_value = decimal_weight = Decimal(0)
            numeral_limit = 1000
        elif word == "point" and word_count and not decimal_weight:
            decimal_weight = Decimal(1)
            continue
        elif word == "and" and word_count and numeral_limit >= 100:
            continue
        else:
            break
        word_count = word_index + 1
    return total_value + group_value, word_count
