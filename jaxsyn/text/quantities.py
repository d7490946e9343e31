"""Parsing of numbers together with their units and signs, and lookup of equal quantities in a document."""

import collections
import dataclasses
import re
from collections.abc import Iterator
from decimal import Decimal

from jaxsyn.text.numbers import Number, find_numbers, has_value_within
from jaxsyn.text.units import CURRENCY_PREFIX, TEMPERATURE_DIMENSIONS, Unit, match_unit

_MAX_PREFIX_LENGTH = 16
_CUE_WINDOW_LENGTH = 60  # the number of characters on each side of a number that can indicate its sign
_MAX_CONVERSION_ERROR = Decimal("0.05")
_PERCENT = Unit("percent", Decimal(1))
_CELSIUS, _FAHRENHEIT = (Unit(dimension, Decimal(1)) for dimension in TEMPERATURE_DIMENSIONS)

# A hyphen or "minus" after a number or a word is a range, an operator or a part of an identifier, and not a sign.
_SIGN = r"(?<![^\s(\[|:=~≈\"])(?<![\d%] )(?<!\bor )(?:[-−–+]|(?i:minus|negative|plus|мінус|плюс) )"
_PREFIX_PATTERN = re.compile(rf"(?P<sign>{_SIGN})?(?:(?P<currency>{CURRENCY_PREFIX}) ?(?P<inner_sign>[-−+])?)?\Z")
_BELOW_ZERO_PATTERN = re.compile(r" (?:below zero|нижче нуля|морозу)\b")
_RANGE_CONNECTOR_PATTERN = re.compile(r" ?[-–—] ?|-? (?:to|and|or|до|і|та|або|чи) ")
_SUM_CONNECTOR_PATTERN = re.compile(r",? (?:and |і |та )?")
_IMPLICIT_NUMBER_PATTERN = re.compile(r"\b(?:(?P<half>half an?\b|пів)|an?\b)", re.IGNORECASE)
_HALF_PATTERN = re.compile(r"[Hh]alf of |[Пп]оловин")
_POSITIVE_CUE_PATTERN = re.compile(
    r"\b(?:is|are|was|were|rose|grew|gained|increased|up|станови\w+|зр[іо]с\w*)(?: by| на)? \Z", re.IGNORECASE
)
_NEGATIVE_CUE_PATTERN = re.compile(
    r"\b(?:f[ae]ll|drop|declin|decreas|reduc|los[st]|down|below|under|low|less|minus|negative|deficit|shr[aiu]nk"
    r"|contract|cut|cold|cool|freezing|sub|debt|debit|owe|overdra|withdra|charge|pa(?:id|y)|refund|discount|cost"
    r"|в?пад|[ву]пал|зни[жз]|змен|скоро|нижч|мороз|збит|втрат|мінус|дефіцит|борг)"
    r"(?!\w* (?:to|до) )",  # "fell to 5" states a value
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Quantity:
    """A number with its sign and unit at `text[start:end]`.

    Attributes:
        start: The offset of the first character, including a sign or a currency.
        end: The offset after the last character, including a unit.
        number: The magnitude.
        units: The possible units, where None denotes no unit. The 3 of "3-5 kg" has None and kilograms.
        sign: 1 or -1, or 0 if the text does not determine the sign, as in "fell 5%".
    """

    start: int
    end: int
    number: Number
    units: tuple[Unit | None, ...]
    sign: int


def find_quantities(text: str) -> list[Quantity]:
    """Returns one quantity for each number of `text`, in order."""
    quantities = [_parse_quantity(text, number) for number in find_numbers(text)]
    for index in range(len(quantities) - 1):
        first, second = quantities[index : index + 2]
        if first.end == first.number.end and _RANGE_CONNECTOR_PATTERN.fullmatch(text, first.end, second.start):
            quantities[index] = _extend_range_start(first, second)
            if text[first.end : second.start] in ("-", "–") and second.units == (None,):  # "$3-5"
                quantities[index + 1] = dataclasses.replace(second, units=first.units)
        elif _SUM_CONNECTOR_PATTERN.fullmatch(text, first.end, second.start):
            quantities[index : index + 2] = _add_totals(first, second)
    return quantities


class QuantityIndex:
    """An index of the quantities of a document by unit and sign. A lookup does not scan the document."""

    def __init__(self, document: str) -> None:
        values_by_key: dict[tuple[Unit | None, int], set[Decimal]] = collections.defaultdict(set)
        for quantity in [*find_quantities(document), *_find_implicit_quantities(document)]:
            for unit in quantity.units:
                values_by_key[unit, quantity.sign].update(quantity.number.values, quantity.number.component_values)
        self._sorted_values_by_key = {key: sorted(values) for key, values in values_by_key.items()}

    def supports_quantity(self, quantity: Quantity) -> bool:
        """Returns whether the document has `quantity` in any convertible unit or with no unit, and no opposite sign."""
        return any(
            has_value_within(sorted_values, *converted_value)
            for (document_unit, sign), sorted_values in self._sorted_values_by_key.items()
            if sign * quantity.sign >= 0
            for unit in quantity.units
            for converted_value in _convert_values(quantity.number, unit, document_unit)
        ) or self._supports_temperature(quantity)

    def _supports_temperature(self, quantity: Quantity) -> bool:
        """Returns whether the document has `quantity` on the other temperature scale, after rounding either one."""
        if quantity.units[-1] not in (_CELSIUS, _FAHRENHEIT) or {_CELSIUS, _FAHRENHEIT} <= set(quantity.units):
            return False
        value = quantity.number.values[0] * (quantity.sign or 1)
        if quantity.units[-1] == _CELSIUS:
            unit, converted_value, tolerance = _FAHRENHEIT, value * 9 / 5 + 32, Decimal("0.9")
        else:
            unit, converted_value, tolerance = _CELSIUS, (value - 32) * 5 / 9, Decimal("0.5")
        return any(
            has_value_within(self._sorted_values_by_key.get((unit, sign), []), abs(converted_value), tolerance)
            for sign in (0, -1 if converted_value < 0 else 1)
        )

    def has_magnitude(self, number: Number) -> bool:
        """Returns whether the document has `number` with any unit and sign."""
        return self.supports_quantity(Quantity(number.start, number.end, number, (None,), 0))

    def has_unitless_value(self, value: Decimal) -> bool:
        """Returns whether the document has `value` with no unit."""
        return any(has_value_within(self._sorted_values_by_key.get((None, sign), []), value) for sign in (0, 1))


def _convert_values(number: Number, unit: Unit | None, target_unit: Unit | None) -> Iterator[tuple[Decimal, Decimal]]:
    """Yields each value of `number` in `target_unit` with its tolerance, or nothing if the dimensions differ."""
    for value in number.values:
        if unit is None or target_unit is None or unit == target_unit:
            yield value, number.tolerance
            if unit == _PERCENT and target_unit is None and value < 100:  # a fraction, as in "rate: 0.05"
                yield value / 100, Decimal(0)
        elif unit.dimension == target_unit.dimension:
            # A converted value is rounded to its last digit: 5 miles is "8 km".
            rounding_error = min(Decimal("0.5").scaleb(int(value.as_tuple().exponent)), value * _MAX_CONVERSION_ERROR)
            tolerance = max(number.tolerance, rounding_error)
            yield value * unit.size / target_unit.size, tolerance * unit.size / target_unit.size


def _parse_quantity(text: str, number: Number) -> Quantity:
    prefix_match = _PREFIX_PATTERN.search(text, max(0, number.start - _MAX_PREFIX_LENGTH), number.start)
    assert prefix_match is not None  # every part of the pattern is optional
    units: tuple[Unit | None, ...]
    has_abbreviated_scale = text.endswith(("тис.", "млн.", "млрд."), 0, number.end + 1)
    units, end_offset = match_unit(text, number.end + has_abbreviated_scale)
    if prefix_match["currency"]:
        suffix_units = units
        units, _ = match_unit(prefix_match["currency"], 0)
        end_offset = end_offset if set(units) & set(suffix_units) else number.end
    elif not units and re.fullmatch(r"[\d.,]+m", text[number.start : number.end]):  # millions, meters or minutes
        units = (None, *match_unit("m", 0)[0])
    quantity = Quantity(prefix_match.start(), end_offset, number, units or (None,), 0)
    if below_zero_match := _BELOW_ZERO_PATTERN.match(text, end_offset):
        return dataclasses.replace(quantity, end=below_zero_match.end(), sign=-1)
    sign_text = (prefix_match["sign"] or prefix_match["inner_sign"] or "").strip().lower()
    if not sign_text:
        return dataclasses.replace(quantity, sign=int(_is_positive(text, quantity)))
    if sign_text in "-–" and _is_bullet(text, quantity.start):
        return quantity
    return dataclasses.replace(quantity, sign=1 if sign_text in ("+", "plus", "плюс") else -1)


def _is_bullet(text: str, offset: int) -> bool:
    """Returns whether the hyphen at `offset` starts a line next to another line, where it can be a list marker."""
    return text.endswith("\n", 0, offset) or (offset == 0 and "\n-" in text)


def _is_positive(text: str, quantity: Quantity) -> bool:
    """Returns whether the unsigned `quantity` is a temperature, a stated value or an increase, and not a decrease."""
    is_temperature = any(unit and unit.dimension in TEMPERATURE_DIMENSIONS for unit in quantity.units)
    cue_start = max(0, quantity.start - _MAX_PREFIX_LENGTH)
    if not is_temperature and not _POSITIVE_CUE_PATTERN.search(text, cue_start, quantity.start):
        return False
    window_start = max(0, quantity.start - _CUE_WINDOW_LENGTH)
    return not _NEGATIVE_CUE_PATTERN.search(text, window_start, quantity.end + _CUE_WINDOW_LENGTH)


def _extend_range_start(first: Quantity, second: Quantity) -> Quantity:
    """Returns `first` with the units and the scale of `second` as alternatives: "3-5 million euros"."""
    if second.number.tolerance and not first.number.tolerance:  # only a number with a scale word has a tolerance
        scale = second.number.values[0] / second.number.component_values[0]
        first = _add_value(first, first.number.values[0] * scale)
    return dataclasses.replace(first, units=(None, *second.units)) if None in first.units else first


def _add_totals(first: Quantity, second: Quantity) -> list[Quantity]:
    """Returns both parts of a sum such as "1 hour 30 minutes", each with the total as an alternative value."""
    major_unit, minor_unit = first.units[0], second.units[0]
    if major_unit and minor_unit and major_unit.dimension == minor_unit.dimension:
        minor_size = second.number.values[0] * minor_unit.size
        if minor_unit.size <= minor_size < major_unit.size:
            total_size = first.number.values[0] * major_unit.size + minor_size
            return [_add_value(first, total_size / major_unit.size), _add_value(second, total_size / minor_unit.size)]
    return [first, second]


def _add_value(quantity: Quantity, value: Decimal) -> Quantity:
    number = dataclasses.replace(quantity.number, values=(*quantity.number.values, value))
    return dataclasses.replace(quantity, number=number)


def _find_implicit_quantities(text: str) -> Iterator[Quantity]:
    """Yields the quantities that have no number: "a week", "half an hour", "half of"."""
    for half_match in _HALF_PATTERN.finditer(text):
        yield Quantity(*half_match.span(), Number(*half_match.span(), (Decimal(50),)), (_PERCENT,), 0)
    for article_match in _IMPLICIT_NUMBER_PATTERN.finditer(text):
        units, end_offset = match_unit(text, article_match.end())
        if units:
            number = Number(*article_match.span(), (Decimal("0.5" if article_match["half"] else 1),))
            yield Quantity(number.start, end_offset, number, units, 0)
