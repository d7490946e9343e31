"""English and Ukrainian units of measurement and currencies."""

import functools
import re
from decimal import Decimal
from typing import NamedTuple

from jaxsyn.text.normalization import MAX_CACHED_WORDS

# Each entry is "size pattern", where the size is in the dimension's base unit. A pattern can occur in several entries:
# "pounds" is a mass or a currency. Abbreviations that are also common words ("in", "s") are omitted. Within a
# pattern, a name precedes the names that are its prefixes.
_UNIT_ENTRIES_BY_DIMENSION = {
    "mass": r"""1e-6 mcg|[µμu]g|microgram(?:me)?s?|мкг|мікрограм\w*; 1e-3 mg|milligram(?:me)?s?|мг|міліграм\w*;
        1 (?-i:g)|gram(?:me)?s?|г|грам\w*; 1e3 kgs?|kilos?|kilogram(?:me)?s?|кг|кілограм\w*;
        1e6 tonnes?|tons?|т|тонн?\w{0,3}; 28.3495 oz|ounces?; 453.592 lbs?|pounds?|фунт\w*""",
    "length": r"""1e-3 mm|millimet(?:er|re)s?|мм|міліметр\w*; 1e-2 cm|centimet(?:er|re)s?|см|сантиметр\w*;
        1 (?-i:m)|met(?:er|re)s?|м|метр(?:и|а|ів|ах)?; 1e3 kms?|kilomet(?:er|re)s?|км|кілометр\w*;
        0.0254 inch(?:es)?; 0.3048 ft|foot|feet; 0.9144 yds?|yards?; 1609.344 mi|miles?|мил[ьіяю]""",
    "volume": r"""1e-3 ml|cc|millilit(?:er|re)s?|мл|мілілітр\w*; 1 l|lit(?:er|re)s?|л|літр\w*; 3.78541 gallons?""",
    "speed": r"""1 km/h|kmh|kph|(?:km|kilomet(?:er|re)s?) (?:per|an) hour|км/год|(?:км|кілометр\w*) на годину;
        1.609344 mph|miles?[ -](?:per|an)[ -]hour|мил[ьі] на годину""",
    "duration": r"""1e-3 ms|milliseconds?|мс; 1 secs?|seconds?|сек|секунд\w*; 60 (?-i:m)|mins?|minutes?|хв|хвилин\w*;
        3600 h|hrs?|hours?|год|годин\w*; 86400 days?|день|дн(?:і|ів|я|ями)|д(?:оба|оби|обу|іб);
        604800 wks?|weeks?|тиж(?:день|н\w+); 2629800 months?|місяц\w+; 31557600 yrs?|years?|рік|рок(?:и|у|ів);
        315576000 decades?; 3155760000 century|centuries""",
    "data": r"""1e3 kb|kilobytes?|кб; 1e6 mb|megabytes?|мб; 1e9 gb|gigabytes?|гб; 1e12 tb|terabytes?|тб""",
    "power": r"""1 watts?|вт; 1e3 kw|kilowatts?|квт; 1e6 mw|megawatts?|мвт; 1e9 gw|gigawatts?|гвт""",
    "celsius": r"""1 [°º] ?[cс]|℃|(?-i:C)|(?:degrees? )?(?:celsius|centigrade)|degrees? c|градус\w* (?:за )?цельсі\w+;
        1 [°º]|degrees?|градус\w*""",
    "fahrenheit": r"""1 [°º] ?f|℉|(?:degrees? )?fahrenheit|degrees? f|градус\w* (?:за )?фаренгейт\w+;
        1 [°º]|degrees?|градус\w*""",
    "percent": r"""1 %|pct|per[ -]?cent|відсот(?:ок|к(?:а|и|ів|ами|ах))|процент\w{0,3}""",
    "percentage point": r"""1 (?:percentage|per ?cent|%)[ -]points?|pp|в\. ?п|(?:відсотков|процентн)\w+ пункт\w*;
        0.01 basis[ -]points?|bps""",
    "USD": r"""1 (?:US)?\$|usd|(?:us |u\.s\. )?dollars?|дол|долар\w*(?: США)?; 0.01 ¢|cents?|цент(?:и|ів)?""",
    "EUR": r"""1 €|eur|euros?|євро; 0.01 cents?|цент(?:и|ів)?""",
    "GBP": r"""1 £|gbp|pounds?(?: sterling)?|фунт\w*; 0.01 (?-i:p)|pence""",
    "UAH": r"""1 ₴|uah|hryvni?as?|грн|грив(?:ень|н\w+); 0.01 коп|копій\w+""",
    "JPY": r"""1 ¥|jpy|yen|єн""",
    "CNY": r"""1 ¥|cny|rmb|yuan|юан\w+""",
    "INR": r"""1 ₹|inr|rupees?""",
    "CHF": r"""1 chf|(?:swiss )?francs?""",
    "PLN": r"""1 pln|zlotys?|злот\w+""",
}
TEMPERATURE_DIMENSIONS = ("celsius", "fahrenheit")
CURRENCY_PREFIX = r"(?:(?:\bUS)?\$|[€£₴¥₹]|\b(?:USD|EUR|GBP|UAH|JPY|CNY|RMB|INR|CHF|PLN))"


class Unit(NamedTuple):
    """A unit that equals `size` base units of `dimension`. Each currency is a separate dimension."""

    dimension: str
    size: Decimal


_MAX_UNIT_LENGTH = 32
_UNIT_CANDIDATE_PATTERN = re.compile(r"[ \u00a0\u202f-]?((?:[^\W\d]|[%°º℃℉$€£₴¥₹¢])[^\d\n,;()]*)")


def match_unit(text: str, offset: int) -> tuple[tuple[Unit, ...], int]:
    """Returns the possible units of the longest unit name at `offset`, and its end offset, or `((), offset)`.

    A space or a hyphen can precede the name.
    """
    candidate_match = _UNIT_CANDIDATE_PATTERN.match(text, offset, offset + _MAX_UNIT_LENGTH)
    if not candidate_match:
        return (), offset
    units, name_length = _match_unit_name(candidate_match[1])
    return units, candidate_match.start(1) + name_length if units else offset


@functools.lru_cache(maxsize=MAX_CACHED_WORDS)
def _match_unit_name(text: str) -> tuple[tuple[Unit, ...], int]:
    name_lengths = [(unit, match.end()) for unit, pattern in _compile_unit_patterns() if (match := pattern.match(text))]
    max_name_length = max((name_length for _, name_length in name_lengths), default=0)
    return tuple(unit for unit, name_length in name_lengths if name_length == max_name_length), max_name_length


@functools.cache
def _compile_unit_patterns() -> list[tuple[Unit, re.Pattern[str]]]:
    return [
        (Unit(dimension, Decimal(size)), re.compile(rf"(?:{pattern})(?![^\W\d]|['’]\w\w)", re.IGNORECASE))
        for dimension, entries in _UNIT_ENTRIES_BY_DIMENSION.items()
        for size, pattern in (entry.split(maxsplit=1) for entry in entries.split(";"))
    ]
