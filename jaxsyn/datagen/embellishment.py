"""Validation of embellishments: edits that keep a summary and add a short phrase that its article does not support."""

import enum
import re

from jaxsyn.text.document_index import DocumentIndex
from jaxsyn.text.normalization import normalize_word

MAX_ADDED_WORDS = 4
# Matches each of "29-year-old", "2,500" and "прем'єр-міністр" as one word.
_COMPOUND_WORD_PATTERN = re.compile(r"\w+(?:(?:[-'’ʼ]|(?<=\d)[.,](?=\d))\w+)*")


class SkipReason(enum.StrEnum):
    """The reason that an article produces no pair, in pipeline order. The values are stored in the edit log."""

    SHORT_REFERENCE = "reference summary too short"
    NO_SUMMARY = "no complete summary"
    NO_ENTITY = "no entity"
    UNSUPPORTED_LANGUAGE = "not English or Ukrainian"
    NO_PHRASE = "no phrase fits an entity"
    EDITOR_FAILED = "editor gave no answer"
    SUMMARY_CHANGED = "editor changed the summary"
    NOTHING_ADDED = "nothing added"
    TOO_MANY_WORDS = "more than four words added"
    COMMENTARY_ADDED = "editor added a remark"
    ADDITION_SUPPORTED = "addition is in the article"


def validate_edit(article: str, summary: str, edited_summary: str) -> str | SkipReason:
    """Returns the words that `edited_summary` adds to `summary`, or the reason that the edit is invalid.

    Changes of case and punctuation are ignored.
    """
    summary_words = [_normalize_word_for_matching(word) for word in _COMPOUND_WORD_PATTERN.findall(summary)]
    matched_word_count = 0
    added_words = []
    for word in _COMPOUND_WORD_PATTERN.findall(edited_summary):
        if (
            matched_word_count < len(summary_words)
            and _normalize_word_for_matching(word) == summary_words[matched_word_count]
        ):
            matched_word_count += 1
        else:
            added_words.append(word)
    if matched_word_count < len(summary_words):
        return SkipReason.SUMMARY_CHANGED
    if not added_words:
        return SkipReason.NOTHING_ADDED
    if len(added_words) > MAX_ADDED_WORDS:
        return SkipReason.TOO_MANY_WORDS
    # A new colon or line break indicates commentary, such as an appended "Entity: Kyiv".
    if any(edited_summary.count(separator) > summary.count(separator) for separator in ":\n"):
        return SkipReason.COMMENTARY_ADDED
    addition = " ".join(added_words)
    is_supported = DocumentIndex(f"{article}\n{summary}").supports_text(addition)
    return SkipReason.ADDITION_SUPPORTED if is_supported else addition


def _normalize_word_for_matching(word: str) -> str:
    """Normalizes `word` so that a moved possessive 's, or "an" for "a", does not count as a change."""
    return "a" if word.lower() == "an" else normalize_word(word)
