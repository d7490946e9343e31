"""Extraction of person names from a free-form reply to the names task."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

_WORD_PATTERN = re.compile(r"[^\W\d_]+(?:['-][^\W\d_]+)*")
# The end of a list item or a clause. Includes quotes and emphasis markers, so that a quoted name is its own segment.
_DELIMITER_PATTERN = re.compile(r"""[\n,;:.!?()\[\]{}<>|"“”«»*`•=/&–—]|\d+|\s-\s|(?<!\w)'|'(?!\w)|\b(?:and|or)\b""")
_INITIALS_PATTERN = re.compile(r"\b(?:[A-Z]\.){2,}")
_POSSESSIVE_PATTERN = re.compile(r"'s\b")
# Words that are often capitalized in replies but are not names: prompt words, sentence-initial words and headings.
_STOP_WORD_TEXT = """
    a according additionally after all also alphabetical alphabetically although an and another answer answers any
    apologies appear appearance appears are as assistant at based because before begin beginning begins below both but
    by can certainly code conclusion context correct could do does dr each eg end english entry etc example examples
    explanation false fifth final finally find first five following follows for found four fourth from full given
    hello hence here hi hope however i i'd i'll i'm i've ie if in include included includes including input instead is
    it item its last let letter letters list listed lists match matches matching miss mr mrs ms n na name named names
    next nil no none not note nothing now null number of ok okay on once one only or order ordered original otherwise
    our output please provided python question remaining remember response result results return returns second see
    since so solution some sorry sorted start starting starts step steps sure surname system thank thanks that the
    their then there therefore these they third this those three thus to total true two understood unfortunately
    unknown use user using we well what when where which while with yes you your
"""
_STOP_WORDS = frozenset(_STOP_WORD_TEXT.split())

_NameKey = tuple[str, ...]  # the case-folded words of a name


class NameMention(NamedTuple):
    """A name in a reply.

    Attributes:
        text: The name. A full name from the list has the list's spelling.
        is_listed: Whether `text` is a name from the list, or a part of such a name.
    """

    text: str
    is_listed: bool


def parse_name_list(name_list_text: str) -> list[str]:
    """Returns the normalized names of `name_list_text`, which has one name per line."""
    return [_normalize_text(line) for line in name_list_text.split("\n")]


def extract_names(
    reply_text: str, listed_names: Sequence[str], first_names: Collection[str], *, is_truncated: bool
) -> list[NameMention]:
    """Returns the names in `reply_text`, in order.

    Args:
        reply_text: The model's reply.
        listed_names: The full names in the prompt.
        first_names: Common first names, used where capitalization is ambiguous, such as at the start of a sentence.
        is_truncated: Whether the last word of `reply_text` may be incomplete.
    """
    reply_text = _POSSESSIVE_PATTERN.sub("", _normalize_text(reply_text))
    names_by_key = {_make_name_key(listed_name): listed_name for listed_name in listed_names}
    name_words = {word for name_key in names_by_key for word in name_key}
    mentions: list[NameMention] = []
    segment_offset = 0
    # The final empty match processes the text after the last full name.
    for start_offset, end_offset, full_name in [
        *_find_full_names(reply_text, names_by_key),
        (len(reply_text), len(reply_text), ""),
    ]:
        segments = _DELIMITER_PATTERN.split(reply_text[segment_offset:start_offset])
        for segment_index, segment in enumerate(segments):
            is_last_segment = not full_name and segment_index == len(segments) - 1
            for candidate_name in _find_name_candidates(_WORD_PATTERN.findall(segment), name_words, first_names):
                is_incomplete = is_truncated and is_last_segment and reply_text.endswith(candidate_name)
                is_name_prefix = is_incomplete and _is_prefix_of_any(candidate_name, map(" ".join, names_by_key))
                if is_name_prefix or _is_partial_name(_make_name_key(candidate_name), names_by_key):
                    mentions.append(NameMention(candidate_name, is_listed=True))
                elif candidate_name in first_names or not (
                    is_incomplete and _is_prefix_of_any(candidate_name, _STOP_WORDS)
                ):
                    mentions.append(NameMention(candidate_name, is_listed=False))
        if full_name:
            mentions.append(NameMention(full_name, is_listed=True))
        segment_offset = end_offset
    return mentions


def _normalize_text(text: str) -> str:
    text = _INITIALS_PATTERN.sub(lambda match: match[0].replace(".", ""), text)
    return unicodedata.normalize("NFC", text).replace("’", "'").replace("ʼ", "'").strip()


def _make_name_key(person_name: str) -> _NameKey:
    return tuple(word.casefold() for word in _WORD_PATTERN.findall(person_name))


def _find_full_names(reply_text: str, names_by_key: dict[_NameKey, str]) -> Iterator[tuple[int, int, str]]:
    """Yields the start offset, end offset and listed name of each case-insensitive full name match in `reply_text`."""
    word_matches = list(_WORD_PATTERN.finditer(reply_text))
    words = [match[0].casefold() for match in word_matches]
    word_counts = sorted({len(name_key) for name_key in names_by_key if name_key}, reverse=True)
    word_index = 0
    while word_index < len(words):
        for word_count in word_counts:
            name_key = tuple(words[word_index : word_index + word_count])
            if len(name_key) != word_count or name_key not in names_by_key:
                continue
            start_offset = word_matches[word_index].start()
            end_offset = word_matches[word_index + word_count - 1].end()
            if not re.search(r"[\n,;\d]", reply_text[start_offset:end_offset]):  # a name does not span list items
                yield start_offset, end_offset, names_by_key[name_key]
                word_index += word_count - 1
                break
        word_index += 1


def _is_prefix_of_any(prefix: str, casefolded_texts: Iterable[str]) -> bool:
    return any(text.startswith(prefix.casefold()) for text in casefolded_texts)


def _is_partial_name(candidate_words: _NameKey, name_keys: Collection[_NameKey]) -> bool:
    """Returns whether `candidate_words` is a prefix, a suffix or the last-name-first order of a listed name."""
    return any(
        candidate_words
        in (name_key[: len(candidate_words)], name_key[-len(candidate_words) :], (*name_key[1:], *name_key[:1]))
        for name_key in name_keys
    )


def _find_name_candidates(words: list[str], name_words: Collection[str], first_names: Collection[str]) -> Iterator[str]:
    """Yields the probable names in `words`, the words of one list item or clause without a full listed name."""

    def is_stop_word(word: str) -> bool:
        is_list_marker = len(word) == 1 or set(word) <= set("IVX")  # a letter or a Roman numeral
        return is_list_marker or (word.casefold() in _STOP_WORDS and word.casefold() not in name_words)

    def is_known_name(word: str) -> bool:
        return word.casefold() in name_words or word.capitalize() in first_names

    if 1 <= len(words) <= 2 and words[0].islower() and is_known_name(words[0]) and not any(map(is_stop_word, words)):
        yield " ".join(words)
        return
    capitalized_words: list[str] = []
    for word_index, word in enumerate([*words, "end"]):  # the lowercase sentinel terminates the last candidate
        if not word[0].islower() and not is_stop_word(word):
            capitalized_words.append(word)
        elif capitalized_words:
            # The first word of a sentence is always capitalized, so its capitalization does not indicate a name.
            is_sentence_start = len(capitalized_words) == word_index == 1 and len(words) > 1 and word.islower()
            if not is_sentence_start or is_known_name(capitalized_words[0]):
                yield " ".join(capitalized_words)
            capitalized_words = []
