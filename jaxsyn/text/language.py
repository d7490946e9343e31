"""Detection of English and Ukrainian from function words and letter frequencies."""

import re

from jaxsyn.text.normalization import FUNCTION_WORDS, WORD_PATTERN

_MAX_PREFIX_LENGTH = 4000  # the number of leading characters that `detect_language` reads
_FUNCTION_WORD_FRACTION_THRESHOLD = 0.12


def detect_language(text: str) -> str | None:
    """Returns the language of `text`: "English", "Ukrainian", or None for any other language."""
    text_prefix = text[:_MAX_PREFIX_LENGTH].lower()
    words = WORD_PATTERN.findall(text_prefix)
    # Single ASCII letters are excluded because they are also words in many other languages.
    function_word_count = sum(word in FUNCTION_WORDS and (len(word) > 1 or not word.isascii()) for word in words)
    if function_word_count <= _FUNCTION_WORD_FRACTION_THRESHOLD * len(words):
        return None
    if not is_mostly_cyrillic(text_prefix):
        return "English"
    ukrainian_letter_count = len(re.findall("[іїєґ]", text_prefix))
    non_ukrainian_letter_count = len(re.findall("[ыэъў]", text_prefix))
    return "Ukrainian" if ukrainian_letter_count > non_ukrainian_letter_count else None


def is_mostly_cyrillic(text: str) -> bool:
    """Returns whether `text` has more lowercase Cyrillic letters than lowercase ASCII letters."""
    return len(re.findall("[а-яіїєґ]", text)) > len(re.findall("[a-z]", text))
