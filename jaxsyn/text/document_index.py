"""Lookup of words and numbers in a document, independent of inflection and number format."""

import functools
import re
from collections.abc import Collection
from decimal import Decimal

from jaxsyn.text.lexicon import get_canonical_stem
from jaxsyn.text.normalization import WORD_PATTERN, extract_content_words, find_distinct_words, normalize_word
from jaxsyn.text.numbers import Number, find_numbers, has_value_within, remove_numbers

_MAX_ACRONYM_LENGTH = 6
_SPELLED_ACRONYM_PATTERN = re.compile(r"(?<![^\W_])[A-Z](?:[_ ][A-Z](?![^\W_]))+")
_CAPITALIZED_PHRASE_PATTERN = re.compile(r"\b[A-ZА-ЯІЇЄҐ]\w+(?:(?: of| and| for| the){0,2}[ -][A-ZА-ЯІЇЄҐ]\w+)+")


class DocumentIndex:
    """An index of the stems, acronyms and numbers of a document. A lookup does not scan the document."""

    def __init__(self, document: str) -> None:
        self._document = document
        self.words = find_distinct_words(document)
        self._stems: set[str] = set()
        self._acronyms: set[str] = set()
        self.add_words(self.words)

    def add_words(self, words: Collection[str]) -> None:
        """Makes the lookups treat `words` as words of the document. The attribute `words` does not change."""
        self._stems.update(map(get_canonical_stem, words))
        self._acronyms.update(normalize_word(word) for word in words if word.isupper() and len(word) > 1)

    def supports_text(self, text: str) -> bool:
        """Returns whether the document contains every number and content word of `text`, in any order."""
        if not all(map(self.has_number, find_numbers(text))):
            return False
        content_words = extract_content_words(remove_numbers(text))
        initials = normalize_word("".join(word[0] for word in content_words))
        is_acronym_expansion = all(map(str.istitle, content_words)) and initials in self._acronyms
        return is_acronym_expansion or all(map(self.has_word, content_words))

    def has_word(self, word: str) -> bool:
        """Returns whether the document contains a form of `word`, or its expansion if `word` is an acronym."""
        if get_canonical_stem(word) in self._stems:
            return True
        acronym = word.removesuffix("s")
        return acronym.isupper() and normalize_word(acronym) in self._derived_acronyms

    def has_number(self, number: Number) -> bool:
        """Returns whether the document contains a value within `number.tolerance` of one of `number.values`."""
        return any(has_value_within(self._sorted_numeric_values, value, number.tolerance) for value in number.values)

    @functools.cached_property
    def _sorted_numeric_values(self) -> list[Decimal]:
        numbers = find_numbers(self._document)
        return sorted(
            {numeric_value for number in numbers for numeric_value in number.values + number.component_values}
        )

    @functools.cached_property
    def _derived_acronyms(self) -> set[str]:
        """The acronyms of the document's phrases: "eu" for "European Union", "lcd" for a transcript's "L_C_D_"."""
        phrases = _CAPITALIZED_PHRASE_PATTERN.findall(self._document)
        phrases += _SPELLED_ACRONYM_PATTERN.findall(self._document.upper())
        return {
            initials[start_index : start_index + acronym_length]
            for initials in map(_extract_initials, phrases)
            for start_index in range(len(initials) - 1)
            for acronym_length in range(2, _MAX_ACRONYM_LENGTH + 1)
        }


def _extract_initials(phrase: str) -> str:
    """Returns the first letters of the capitalized words of `phrase`, in lowercase."""
    return "".join(word[0] for word in WORD_PATTERN.findall(phrase) if word[0].isupper()).lower()
