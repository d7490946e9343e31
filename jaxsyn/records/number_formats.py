"""Rendering of a spreadsheet value with its number format (ECMA-376 part 1, section 18.8.31), as in Excel."""

import datetime
import decimal
import fractions
import operator
import re
from decimal import Decimal

Temporal = datetime.date | datetime.time | datetime.timedelta

_TOKEN_PATTERN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|(?:(?<=s)|(?<=s\]))\.0+|.', re.I | re.S
)
_CONDITION_PATTERN = re.compile(r"\[(<=|>=|<>|<|>|=)(-?\d*\.?\d+)\]")
_COMPARISON_OPERATORS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_DIGIT_PLACEHOLDERS = ("0", "#", "?")
_ACCOUNTING_SECTIONS = ('_("$"* #,##0.00_)', r'_("$"* \(#,##0.00\)', '_("$"* "-"??_)', "_(@_)")
_BUILT_IN_REPLACEMENTS = {
    # Excel displays these two formats in the viewer's regional date order, which the file does not store.
    "mm-dd-yy": "yyyy-mm-dd",
    "m/d/yy h:mm": "yyyy-mm-dd h:mm",
    "".join(_ACCOUNTING_SECTIONS): ";".join(_ACCOUNTING_SECTIONS),  # openpyxl 3.1 omits format 44's semicolons
}
_LOCALE_PATTERN = re.compile(r"\[\$[^\]-]*-([\w-]+)[^\]]*\]")
_ENGLISH_LOCALE_PATTERN = re.compile(r"[\da-f]*09|f[48]00|en\b.*|x-sys\w+", re.I)
_SPREADSHEET_EPOCH = datetime.datetime(1899, 12, 30)
_SECONDS_PER_UNIT = {"h": 3600, "m": 60, "s": 1}
_STRFTIME_DIRECTIVES = {
    "mmm": "%b",
    "mmmm": "%B",
    "ddd": "%a",
    "dddd": "%A",
    "y": "%y",
    "yy": "%y",
    "yyy": "%Y",
    "yyyy": "%Y",
}


def format_value(cell_value: float | Temporal, number_format: str) -> str:
    """Returns the displayed text of `cell_value`, with a decimal point and English month names, and without padding."""
    sections: list[list[str]] = [[]]
    for token in _TOKEN_PATTERN.findall(_BUILT_IN_REPLACEMENTS.get(number_format, number_format)):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if isinstance(cell_value, Temporal):
        locale_match = _LOCALE_PATTERN.search(number_format)
        if (
            locale_match
            and not _ENGLISH_LOCALE_PATTERN.fullmatch(locale_match[1])
            and re.search("mmm|ddd", number_format, re.I)
        ):
            # A non-English locale uses ISO 8601 instead of English names.
            return str(cell_value).removesuffix(" 00:00:00")
        return _format_temporal(cell_value, sections[0]).strip()
    number = Decimal(cell_value if isinstance(cell_value, int) else f"{cell_value:.15g}")  # Excel's precision
    tokens, has_minus_sign = _select_section(number, sections)
    with decimal.localcontext(prec=400, rounding=decimal.ROUND_HALF_UP):
        magnitude_text = " ".join(_format_magnitude(abs(number), tokens).split())
    return f"-{magnitude_text}" if has_minus_sign and re.search("[1-9]", magnitude_text) else magnitude_text


def _select_section(number: Decimal, sections: list[list[str]]) -> tuple[list[str], bool]:
    """Returns the section that applies to `number`, and whether a minus sign must precede the number."""
    sections = [tokens for tokens in sections[:3] if "@" not in tokens] or [["General"]]
    conditions = [next(filter(None, map(_CONDITION_PATTERN.fullmatch, tokens)), None) for tokens in sections]
    if any(conditions):
        for tokens, condition in zip(sections, conditions, strict=True):
            if not condition or _COMPARISON_OPERATORS[condition[1]](number, Decimal(condition[2])):
                return tokens, number < 0 and not {"-", "\\-", "(", "\\("} & set(tokens)
        return ["General"], number < 0
    if number < 0 and len(sections) > 1:
        return sections[1], False
    return sections[2 if number == 0 and len(sections) > 2 else 0], number < 0


def _format_magnitude(number: Decimal, tokens: list[str]) -> str:
    placeholder_indices = [token_index for token_index, token in enumerate(tokens) if token in _DIGIT_PLACEHOLDERS]
    if not placeholder_indices:
        return "".join(f"{number:f}" if token.lower() == "general" else _get_literal_text(token) for token in tokens)
    number *= 100 ** tokens.count("%")
    if "/" in tokens and tokens.index("/") - 1 in placeholder_indices:
        return _format_fraction(number, tokens, placeholder_indices[0])
    marker_index = next(
        (token_index for token_index, token in enumerate(tokens) if token.lower() in ("e+", "e-")), None
    )
    if marker_index is None:
        return _format_decimal(number, tokens)
    mantissa_tokens = tokens[:marker_index]
    exponent_marker = tokens[marker_index]
    integer_tokens, fraction_tokens = _split_at_decimal_point(mantissa_tokens)
    exponent_step = max(_count_placeholders(integer_tokens), 1)  # 3 in engineering notation
    rounded_number = round(number, exponent_step - 1 + _count_placeholders(fraction_tokens) - number.adjusted())
    exponent = rounded_number.adjusted() // exponent_step * exponent_step if number else 0
    exponent_sign = "-" if exponent < 0 else exponent_marker[1].strip("-")
    exponent_text = _format_decimal(Decimal(abs(exponent)), tokens[marker_index + 1 :])
    mantissa_text = _format_decimal(number.scaleb(-exponent), mantissa_tokens)
    return f"{mantissa_text}{exponent_marker[0]}{exponent_sign}{exponent_text}"


def _format_decimal(number: Decimal, tokens: list[str]) -> str:
    # A comma between placeholders groups thousands, and a comma after the last placeholder divides by 1,000.
    placeholder_pattern = "".join(
        "0" if token in _DIGIT_PLACEHOLDERS else token if token in ",." else " " for token in tokens
    )
    number /= 1000 ** sum(map(len, re.findall(r"(?<=0),+(?![0,])", placeholder_pattern)))
    tokens = [
        token
        for token_index, token in enumerate(tokens)
        if token != "," or not re.search("0,*$", placeholder_pattern[:token_index])
    ]
    integer_tokens, fraction_tokens = _split_at_decimal_point(tokens)
    integer_digits, _, fraction_digits = f"{number:.{_count_placeholders(fraction_tokens)}f}".partition(".")

    digits = list(integer_digits.lstrip("0").zfill(integer_tokens.count("0")))
    if "0,0" in placeholder_pattern:
        for digit_index in range(len(digits) - 4, -1, -3):
            digits[digit_index] += ","
    remaining_placeholder_count = _count_placeholders(integer_tokens)
    text_fragments = [] if remaining_placeholder_count else ["".join(digits)]
    for token in reversed(integer_tokens):
        if token not in _DIGIT_PLACEHOLDERS:
            text_fragments.append(_get_literal_text(token))
            continue
        remaining_placeholder_count -= 1
        start_index = -1 if remaining_placeholder_count else 0  # the leftmost placeholder consumes all remaining digits
        text_fragments.append("".join(digits[start_index:]))
        del digits[start_index:]
    text_fragments.reverse()

    text_fragments.append("." if "." in tokens else "")
    significant_digits = iter(fraction_digits.rstrip("0"))
    for token in fraction_tokens:
        padding = "0" if token == "0" else ""
        text_fragments.append(
            next(significant_digits, padding) if token in _DIGIT_PLACEHOLDERS else _get_literal_text(token)
        )
    return "".join(text_fragments)


def _format_fraction(number: Decimal, tokens: list[str], start_index: int) -> str:
    slash_index = tokens.index("/")
    end_index = slash_index + 1
    while end_index < len(tokens) and (tokens[end_index].isdigit() or tokens[end_index] in _DIGIT_PLACEHOLDERS):
        end_index += 1
    denominator_pattern = "".join(tokens[slash_index + 1 : end_index])
    if denominator_pattern.isdigit() and int(denominator_pattern):
        denominator = int(denominator_pattern)
    else:
        max_denominator = max(10 ** len(denominator_pattern) - 1, 1)
        denominator = fractions.Fraction(number).limit_denominator(max_denominator).denominator
    numerator = int((number * denominator).to_integral_value())
    integer_part = 0
    # A literal between the placeholders indicates a mixed number, as in `# ?/?`.
    if _count_placeholders(tokens[start_index:slash_index]) < slash_index - start_index:
        integer_part, numerator = divmod(numerator, denominator)
    fraction_text = f"{integer_part or ''} {numerator}/{denominator}".strip() if numerator else str(integer_part)
    return "".join(
        [*map(_get_literal_text, tokens[:start_index]), fraction_text, *map(_get_literal_text, tokens[end_index:])]
    )


def _format_temporal(temporal_value: Temporal, tokens: list[str]) -> str:
    if isinstance(temporal_value, datetime.timedelta):
        if temporal_value < datetime.timedelta():
            return f"-{_format_temporal(-temporal_value, tokens)}"
        timestamp = _SPREADSHEET_EPOCH + temporal_value
    elif isinstance(temporal_value, datetime.time):
        timestamp = datetime.datetime.combine(_SPREADSHEET_EPOCH, temporal_value)
    else:
        timestamp = (
            temporal_value
            if isinstance(temporal_value, datetime.datetime)
            else datetime.datetime.combine(temporal_value, datetime.time())
        )
    format_codes = [token.lower() for token in tokens]
    subsecond_digit_count = max(
        (len(format_code) - 1 for format_code in format_codes if format_code.startswith(".0")), default=0
    )
    timestamp += datetime.timedelta(seconds=0.5 / 10**subsecond_digit_count)  # rounds the last displayed digit
    hour = (timestamp.hour % 12 or 12) if {"am/pm", "a/p"} & set(format_codes) else timestamp.hour
    values_by_unit = {"m": timestamp.month, "d": timestamp.day, "h": hour, "s": timestamp.second}
    time_units = [
        format_code.lstrip("[")[0] if re.fullmatch(r"[ymdhs]+|\[(h+|m+|s+)\]", format_code) else ""
        for format_code in format_codes
    ]

    text_fragments = []
    for token_index, (format_code, time_unit) in enumerate(zip(format_codes, time_units, strict=True)):
        if time_unit and format_code.startswith("["):
            elapsed_unit_count = int((timestamp - _SPREADSHEET_EPOCH).total_seconds()) // _SECONDS_PER_UNIT[time_unit]
            text_fragments.append(str(elapsed_unit_count).zfill(len(format_code) - 2))
        elif format_code[:4] in _STRFTIME_DIRECTIVES:
            unit_text = timestamp.strftime(_STRFTIME_DIRECTIVES[format_code[:4]])
            text_fragments.append(unit_text[0] if format_code == "mmmmm" else unit_text)
        elif time_unit:
            # `m` is the minute after an hour or before a second, and otherwise the month.
            is_after_hour = "".join(time_units[:token_index]).endswith("h")
            is_before_second = "".join(time_units[token_index + 1 :]).startswith("s")
            is_minute = time_unit == "m" and (is_after_hour or is_before_second)
            unit_value = timestamp.minute if is_minute else values_by_unit[time_unit]
            text_fragments.append(str(unit_value).zfill(len(format_code)))
        elif format_code in ("am/pm", "a/p"):
            text_fragments.append(format_code.upper().split("/")[timestamp.hour >= 12])
        elif format_code.startswith(".0"):
            text_fragments.append(f".{timestamp.microsecond:06d}"[: len(format_code)])
        else:
            text_fragments.append(_get_literal_text(tokens[token_index]))
    return "".join(text_fragments)


def _split_at_decimal_point(tokens: list[str]) -> tuple[list[str], list[str]]:
    decimal_point_index = tokens.index(".") if "." in tokens else len(tokens)
    return tokens[:decimal_point_index], tokens[decimal_point_index + 1 :]


def _count_placeholders(tokens: list[str]) -> int:
    return sum(token in _DIGIT_PLACEHOLDERS for token in tokens)


def _get_literal_text(token: str) -> str:
    """Returns the text that `token` displays. Colors, conditions and alignment padding display no text."""
    if token.startswith("[$"):  # a currency symbol with its locale, as in [$€-407]
        return token[2:-1].partition("-")[0]
    if token.startswith('"'):
        return token[1:-1]
    if token.startswith("\\"):
        return token[1:]
    return "" if token[0] in "[_*" else token
