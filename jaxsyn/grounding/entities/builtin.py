"""Rule-based recognition of names and numbers in English and Ukrainian, from capitalization and digits."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxsyn.grounding.verdicts import Entity
from jaxsyn.text.lexicon import MONTHS_AND_WEEKDAYS, is_common_word, is_known_name, is_ukrainian_first_name
from jaxsyn.text.normalization import (
    HONORIFICS,
    WORD_PATTERN,
    TextRange,
    is_function_word,
    make_word_set,
    normalize_word,
    split_sentences,
    stem_word,
)
from jaxsyn.text.number_words import is_ambiguous_number_word, is_number_word
from jaxsyn.text.numbers import UNIT_PATTERN, find_numbers

_CURRENCY_SYMBOLS = tuple("$£€₴")
_POSSESSIVE_SUFFIXES = ("'s", "’s")
_NAME_CONNECTOR_PATTERN = re.compile(r" |\u00a0|-| & | (?:of|of the|de|da|del|van|von|der|bin|al) | (?:al|el)-")
_INITIAL_SEPARATOR_PATTERN = re.compile(r"\. ?")
_CLAUSE_START_PATTERN = re.compile(r"(?:[:|] ?\**|\d[.)] ) ?[\"“‘']?$|[\"“‘]$")
# The cue patterns match the text after a clause-initial word. A weak cue applies only to an uncommon word.
_STRONG_NAME_CUE_PATTERN = re.compile(
    r", (?:who|\d\d,)| (?:said|says|told|wrote|was born)\b| (?:заявив|заявила|сказав|сказала)\b"
)
_WEAK_NAME_CUE_PATTERN = re.compile(
    r" (?:and )?[A-Z]| (?:[a-z]{3,}ed|is|was|has|had|will|won|thought)\b|, (?:the|an?) [a-z ]{1,25},"
)
_COMMON_WORD_SUFFIX_PATTERN = re.compile(
    r"(?:ly|ing|ed|[^u]s|ate|i[sz]e|ion|ment|ive|ous|al|ity|ness|[ae]nce|ure|ism|ory|ogy|ic)$"
)
_UKRAINIAN_SURNAME_SUFFIX_PATTERN = re.compile(r"(?:енк(?:о|а|ом)|[чщ]ук|[єео]вич)$")
_CAPITALIZED_NON_NAMES = make_word_set("i ok am pm fahrenheit celsius dl ml mmhg hg iu")
_QUOTED_NAME_CONTINUATION_PATTERN = re.compile(r"[^«»\n.,!?]{0,40}(?=»)")
_UKRAINIAN_NAME_CONTINUATION_PATTERN = re.compile(
    r" «[^»\n]{1,70}»|-[а-яіїєґ]+"
    r"|(?<=[йоїаеюуімх])(?: \w+(?:ий|ій|ого|ому|ої|на|ка|ну|ку|не|ке|их)){0,3} (?:област[ьі]|район[уі]?|суд[уі]?"
    r"|рад[аиіу]|завод[уі]?|поліці[яїю]|прокуратур[аиіу]|служб[аиіу]|комітет[уі]?|університет[уі]?|\w*адміністраці[яїю])\b"
)
_UKRAINIAN_MONTH_AND_YEAR_PATTERN = re.compile(
    r" (?:(?:січ|берез|квіт|трав|черв|лип|серп|верес|жовт|груд)ня|лютого|листопада)(?: \d{4}(?: року)?)?"
)


class _CapitalizedPhrase(NamedTuple):
    """A sequence of capitalized words that can form one name.

    Attributes:
        word_matches: The matches of `WORD_PATTERN` in the text.
        is_clause_initial: Whether the first word starts a sentence or clause, where any word is capitalized.
    """

    word_matches: list[re.Match[str]]
    is_clause_initial: bool


class BuiltinRecognizer:
    """A rule-based recognizer that applies `extract_entities` and requires no model."""

    name = "builtin"

    def extract_entities(self, texts: Sequence[str]) -> list[list[Entity]]:
        """Returns the entities of each element of `texts`, sorted by start offset."""
        return [extract_entities(text) for text in texts]


def extract_entities(text: str) -> list[Entity]:
    """Returns the non-overlapping entities of `text`, sorted by start offset.

    The labels are NAME, DATE (an English month or weekday) and NUMBER (including its currency, unit or month).
    """
    entities: list[Entity] = []
    candidate_entities = [*_find_name_entities(text), *_find_number_entities(text)]
    for entity in sorted(candidate_entities, key=lambda entity: entity.start):
        if not entities or entity.start >= entities[-1].end:  # excludes an entity inside a quoted name
            entities.append(entity)
    return entities


def _find_number_entities(text: str) -> Iterator[Entity]:
    for sentence in split_sentences(text):
        end_offset = 0
        for number in find_numbers(sentence.text):
            if number.start < end_offset or is_ambiguous_number_word(sentence.text[number.start : number.end]):
                continue
            has_currency_symbol = sentence.text.endswith(_CURRENCY_SYMBOLS, 0, number.start)
            start_offset = number.start - 1 if has_currency_symbol else number.start
            suffix_match = UNIT_PATTERN.match(sentence.text, number.end)
            suffix_match = suffix_match or _UKRAINIAN_MONTH_AND_YEAR_PATTERN.match(sentence.text, number.end)
            end_offset = suffix_match.end() if suffix_match else number.end
            yield Entity(
                sentence.text[start_offset:end_offset],
                sentence.start + start_offset,
                sentence.start + end_offset,
                "NUMBER",
            )


def _find_name_entities(text: str) -> Iterator[Entity]:
    """Yields the capitalized phrases of `text`. A clause-initial word is included only with further evidence."""
    phrases = [phrase for sentence in split_sentences(text) for phrase in _find_capitalized_phrases(text, sentence)]
    mid_clause_stems = {
        stem_word(match[0]) for phrase in phrases if not phrase.is_clause_initial for match in phrase.word_matches
    }
    for word_matches, is_clause_initial in phrases:
        if is_clause_initial and not _is_first_word_name(text, word_matches, mid_clause_stems):
            word_matches = word_matches[1:]
        word_matches = list(
            itertools.dropwhile(lambda match: _is_invalid_name_start(match[0]) and match[0] != "Will", word_matches)
        )
        if any(len(match[0]) > 1 for match in word_matches):
            start_offset = word_matches[0].start()
            end_offset = _find_name_end(text, start_offset, word_matches[-1].end())
            name_text = text[start_offset:end_offset]
            yield Entity(
                name_text,
                start_offset,
                end_offset,
                "DATE" if normalize_word(name_text) in MONTHS_AND_WEEKDAYS else "NAME",
            )


def _is_invalid_name_start(word: str) -> bool:
    """Returns whether `word` is an honorific or a function word. Most single letters are treated as initials."""
    return normalize_word(word) in HONORIFICS or (is_function_word(word) and (len(word) > 1 or word in "AУЯ"))


def _find_name_end(text: str, start_offset: int, end_offset: int) -> int:
    """Returns the end offset of the name whose capitalized words are `text[start_offset:end_offset]`.

    A possessive suffix is excluded. A Ukrainian name is extended, because usually only its first word is capitalized.
    """
    if text.endswith(_POSSESSIVE_SUFFIXES, start_offset, end_offset):
        return end_offset - 2
    if text[start_offset:end_offset].isascii():
        return end_offset
    is_quoted = text.endswith("«", 0, start_offset)
    continuation_match = _QUOTED_NAME_CONTINUATION_PATTERN.match(text, end_offset) if is_quoted else None
    continuation_match = continuation_match or _UKRAINIAN_NAME_CONTINUATION_PATTERN.match(text, end_offset)
    return continuation_match.end() if continuation_match else end_offset


def _find_capitalized_phrases(text: str, sentence: TextRange) -> list[_CapitalizedPhrase]:
    phrases: list[_CapitalizedPhrase] = []
    for word_index, word_match in enumerate(WORD_PATTERN.finditer(text, sentence.start, sentence.end)):
        word = word_match[0]
        if word == word.lower() or normalize_word(word) in _CAPITALIZED_NON_NAMES:
            continue
        word_start = word_match.start()
        if text[word_start - 1 : word_start].isdigit():  # a unit, as in "5GB"
            continue
        if phrases and _is_name_continuation(text, phrases[-1].word_matches[-1], word_match):
            phrases[-1].word_matches.append(word_match)
            continue
        preceding_text = text[max(sentence.start, word_start - 6) : word_start]
        is_clause_initial = word_index == 0 or bool(_CLAUSE_START_PATTERN.search(preceding_text))
        phrases.append(_CapitalizedPhrase([word_match], is_clause_initial))
    return phrases


def _is_name_continuation(text: str, previous_match: re.Match[str], word_match: re.Match[str]) -> bool:
    """Returns whether the word at `word_match` belongs to the same name as the word at `previous_match`."""
    previous_word, word = previous_match[0], word_match[0]
    if previous_word.endswith(_POSSESSIVE_SUFFIXES):
        return False
    if not word.isascii() and is_ukrainian_first_name(word) and not is_ukrainian_first_name(previous_word):
        return False  # a first name starts a new name, as in "міністр України Олексій Петренко"
    is_after_abbreviation = len(previous_word) == 1 or normalize_word(previous_word) in HONORIFICS
    if is_after_abbreviation and len(word) > 1 and is_function_word(word):
        return False  # the start of a new sentence, as in "vitamin D. She"
    separator = text[previous_match.end() : word_match.start()]
    if _NAME_CONNECTOR_PATTERN.fullmatch(separator):
        return True
    return is_after_abbreviation and bool(_INITIAL_SEPARATOR_PATTERN.fullmatch(separator))


def _is_first_word_name(text: str, word_matches: list[re.Match[str]], mid_clause_stems: set[str]) -> bool:
    """Returns whether the first word of a clause-initial phrase is part of a name.

    Args:
        text: The full text.
        word_matches: The words of the phrase.
        mid_clause_stems: The stems of the words that are capitalized in a phrase of `text` that is not clause-initial.
    """
    word = word_matches[0][0]
    word_end = word_matches[0].end()
    if _is_invalid_name_start(word):
        return False
    if stem_word(word) in mid_clause_stems:
        return True
    if is_number_word(word):
        return False
    is_initial = len(word) == 1 and len(word_matches) > 1
    if is_initial or any(map(str.isupper, word[1:])) or is_known_name(word):
        return True
    if _UKRAINIAN_SURNAME_SUFFIX_PATTERN.search(word) or _STRONG_NAME_CUE_PATTERN.match(text, word_end):
        return True
    has_weak_cue = word.endswith(_POSSESSIVE_SUFFIXES) or bool(_WEAK_NAME_CUE_PATTERN.match(text, word_end))
    return has_weak_cue and _is_uncommon_english_word(word)


def _is_uncommon_english_word(word: str) -> bool:
    normalized_word = normalize_word(word)
    return (
        normalized_word.isascii()
        and not is_common_word(word)
        and not is_common_word(stem_word(word))
        and not _COMMON_WORD_SUFFIX_PATTERN.search(normalized_word)
    )
