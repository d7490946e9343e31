"""Alternative spellings and abbreviations of the names of a document."""

import re
from collections.abc import Iterator, Set

from jaxsyn.text.dates import WEEKDAY_NAMES

_POSTAL_CODES_AND_STATES = """
    AL Alabama, AK Alaska, AZ Arizona, AR Arkansas, CA California, CO Colorado, CT Connecticut, DE Delaware,
    FL Florida, GA Georgia, HI Hawaii, ID Idaho, IL Illinois, IN Indiana, IA Iowa, KS Kansas, KY Kentucky,
    LA Louisiana, ME Maine, MD Maryland, MA Massachusetts, MI Michigan, MN Minnesota, MS Mississippi, MO Missouri,
    MT Montana, NE Nebraska, NV Nevada, NH New Hampshire, NJ New Jersey, NM New Mexico, NY New York,
    NC North Carolina, ND North Dakota, OH Ohio, OK Oklahoma, OR Oregon, PA Pennsylvania, RI Rhode Island,
    SC South Carolina, SD South Dakota, TN Tennessee, TX Texas, UT Utah, VT Vermont, VA Virginia, WA Washington,
    WV West Virginia, WI Wisconsin, WY Wyoming
"""
_STATE_BY_POSTAL_CODE = dict(re.findall(r"([A-Z]{2}) ([\w ]+)", _POSTAL_CODES_AND_STATES))
_UTC_TIME_PATTERN = re.compile(r"T\d\d:[\d:.]{2,15}Z")
_CAPITALIZED_PART_PATTERN = re.compile(r"[A-Z][a-z]+")


def find_name_variants(document: str, words: Set[str]) -> Iterator[str]:
    """Yields other forms of the names of `document`, whose distinct words are `words`."""
    yield from (name for name in WEEKDAY_NAMES if words & {name[:3], name[:4], name[:5]})
    if "Z" in words and _UTC_TIME_PATTERN.search(document):
        yield from ("UTC", "GMT")
    for postal_code, state_name in _STATE_BY_POSTAL_CODE.items():
        # Outside an address or a field, "OK" or "ID" is not a state.
        if postal_code in words and (f", {postal_code}" in document or f": {postal_code}" in document):
            yield state_name
        elif state_name.rpartition(" ")[2] in words and state_name in document:
            yield postal_code
    for word in words:
        if not word[1:].islower():
            yield from _CAPITALIZED_PART_PATTERN.findall(word)  # "WiFi" supports "Wi-Fi"
            if word.endswith("s") and word[:-1].isupper():  # "NGOs" supports the expansion of "NGO"
                yield word[:-1]
