"""Word normalization, stemming and sentence splitting for English and Ukrainian."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# Matches dotted initials (U.S.), or letters with word-internal apostrophes and accents. A hyphen separates words.
WORD_PATTERN = re.compile(r"(?:[A-Z]\.){2,}|[^\W\d_]+(?:['’ʼ\u0300-\u036f][^\W\d_]+)*")
MAX_CACHED_WORDS = 2**17

_CYRILLIC_PATTERN = re.compile("[а-яіїєґ]")
_CLITIC_PATTERN = re.compile(r"'(?:s|d|m|ll|re|ve)$")
_LIST_MARKER_PATTERN = re.compile(r"[\s>#*•–—-]*(?:\(?(?:\d{1,3}|[a-z])[.)]\**\s+)?[\s*]*")
_SENTENCE_TERMINATOR_PATTERN = re.compile(r"[.!?…][\"'”’»)*]{0,3}\s+|[。！？][”」』）]?\s*")
_LAST_WORD_PATTERN = re.compile(r"\w+$")
_MAX_ABBREVIATION_LENGTH = 8


class TextRange(NamedTuple):
    """A substring and its character offsets: `text` equals `source_text[start:end]`."""

    text: str
    start: int
    end: int


def make_word_set(text: str) -> frozenset[str]:
    """Returns the set of whitespace-separated words in `text`."""
    return frozenset(text.split())


def make_prefix_lookahead(words: Iterable[str]) -> str:
    """Returns a pattern that quickly rejects most positions where none of `words` starts, ignoring case."""
    letter_columns = itertools.islice(zip(*words, strict=False), 3)
    character_classes = "".join(f"[{''.join(sorted(set(column)))}]" for column in letter_columns)
    return f"(?=(?i:{character_classes}))"


HONORIFICS = make_word_set("mr mrs ms miss dr prof sir dame пан пані")
_ABBREVIATIONS = make_word_set("""
    mr mrs ms dr prof st mt gen sen rep gov lt col sgt rev vs вул ім проф тис jan feb aug sept oct nov dec
""")

FUNCTION_WORDS = make_word_set("""
    a about above across after again against all almost along already also although always am among an and another any
    anyone anything are aren't around as at be because been before being below besides between both but by can can't
    cannot could couldn't despite did didn't do does doesn't doing don't down due during each either else etc even ever
    every everyone few for from further had hadn't has hasn't have haven't having he her here hers herself him himself
    his how however i if in instead into is isn't it its itself just least less let many may me meanwhile might more
    moreover most much must my myself neither never nevertheless next no none nor not nothing now of off often ok okay
    on once only onto or other others otherwise our ours out over own per quite rather same several shall she should
    shouldn't since so some someone something still such than that the their theirs them themselves then there
    therefore these they this those though through throughout thus to too toward towards under unless unlike until up
    upon us very via was wasn't we well were weren't what whatever when whenever where whereas whether which while who
    whom whose why will with within without won't would wouldn't yes yet you your yours yourself
    а аби або адже але б без би біля бо був буде будуть була були було бути в вам вас ваш вже ви від відтак він вона
    вони воно все всі всіх втім де для до є ж же з за завдяки зараз зі згідно зокрема і із її їй їм їх їхній й його йому
    коли крім лише має мають мене мені ми між мій мов може можна на навіть над нам нас наш наша наше наші не неї нею
    ним ними них ні ніж нього о однак от отже перед під після по поки понад попри при про проте проти саме свій свого
    своє своєї свої своїх свою себе серед та так така таке такий також такі там те теж ти тим тих тільки то тобто того
    тоді тож той тому тут у уже усе усі хоча хто це цей цим цих ці цієї цій цього цьому цю ця через чи чим чого чому ще
    що щоб щодо я як яка яке який яким яких якій які якого якої якому яку якщо
""")

# Irregular inflections and abbreviations, which no suffix rule maps to their base form.
_IRREGULAR_BASE_FORMS = dict(
    inflection_and_base.split(":")
    for inflection_and_base in make_word_set("""
        ate:eat became:become began:begin begun:begin bought:buy broke:break broken:break brought:bring built:build
        came:come caught:catch children:child chose:choose chosen:choose died:die drove:drive driven:drive eaten:eat
        fallen:fall feet:foot fell:fall felt:feel fled:flee flew:fly fought:fight found:find gave:give given:give
        gone:go got:get grew:grow grown:grow heard:hear held:hold kept:keep knew:know known:know led:lead lost:lose
        made:make meant:mean men:man met:meet paid:pay ran:run risen:rise said:say saw:see seen:see sent:send
        shot:shoot shown:show sold:sell sought:seek spent:spend spoke:speak spoken:speak stole:steal stolen:steal
        stood:stand struck:strike taken:take taught:teach teeth:tooth thought:think threw:throw thrown:throw told:tell
        took:take went:go women:woman won:win wore:wear written:write wrote:write
        jan:january feb:february aug:august sept:september oct:october nov:november dec:december
        gov:governor sen:senator gen:general lt:lieutenant sgt:sergeant dr:doctor prof:professor
    """)
)


@functools.lru_cache(maxsize=MAX_CACHED_WORDS)
def normalize_word(word: str) -> str:
    """Returns `word` case-folded, without Latin accents, stress marks, periods or a clitic such as 's."""
    word = word.casefold().replace("’", "'").replace("ʼ", "'").replace(".", "")
    if _CYRILLIC_PATTERN.search(word):
        return unicodedata.normalize("NFC", word.replace("\u0301", ""))
    letters = (letter for letter in unicodedata.normalize("NFKD", word) if not unicodedata.combining(letter))
    return _CLITIC_PATTERN.sub("", "".join(letters))


@functools.lru_cache(maxsize=MAX_CACHED_WORDS)
def stem_word(word: str) -> str:
    """Returns the Snowball stem of `word`: Ukrainian if it has a Cyrillic letter, otherwise English."""
    import snowballstemmer

    is_plural_acronym = word.endswith("s") and word[:-1].isupper() and len(word) > 2  # for example "TVs"
    word = normalize_word(word[:-1] if is_plural_acronym else word)
    language = "ukrainian" if _CYRILLIC_PATTERN.search(word) else "english"
    stemmer = snowballstemmer.stemmer(language)  # stemmers are not thread-safe, so each call creates a stemmer
    return stemmer.stemWord(_IRREGULAR_BASE_FORMS.get(word, word))


@functools.lru_cache(maxsize=MAX_CACHED_WORDS)
def is_function_word(word: str) -> bool:
    """Returns whether `word` is a single letter or in `FUNCTION_WORDS`, excluding acronyms and the month "May"."""
    is_acronym = len(word) > 1 and word.isupper()  # for example "US" or "WHO"
    return len(word) == 1 or (normalize_word(word) in FUNCTION_WORDS and not is_acronym and word != "May")


def find_distinct_words(text: str) -> set[str]:
    """Returns the set of matches of `WORD_PATTERN` in `text`."""
    return set(WORD_PATTERN.findall(" ".join(set(text.split()))))


def extract_content_words(text: str) -> list[str]:
    """Returns the words of `text` that are neither function words nor honorifics, in order."""
    words = WORD_PATTERN.findall(text)
    return [word for word in words if not is_function_word(word) and normalize_word(word) not in HONORIFICS]


@functools.lru_cache(maxsize=2)  # the built-in judge splits the same response several times
def split_sentences(text: str) -> tuple[TextRange, ...]:
    """Returns the sentences of `text`, without list numbering or bullets. A line break also ends a sentence."""
    return tuple(_iterate_sentences(text))


def _iterate_sentences(text: str) -> Iterator[TextRange]:
    for line_match in re.finditer(r"[^\n]+", text):
        marker_match = _LIST_MARKER_PATTERN.match(text, line_match.start(), line_match.end())
        start_offset = marker_match.end() if marker_match else line_match.start()
        terminator_matches = _SENTENCE_TERMINATOR_PATTERN.finditer(text, start_offset, line_match.end())
        end_offsets = [
            terminator_match.end()
            for terminator_match in terminator_matches
            if _is_sentence_boundary(text, terminator_match)
        ]
        for end_offset in [*end_offsets, line_match.end()]:
            if sentence := text[start_offset:end_offset].rstrip():
                yield TextRange(sentence, start_offset, start_offset + len(sentence))
            start_offset = end_offset


def _is_sentence_boundary(text: str, terminator_match: re.Match[str]) -> bool:
    """Returns False for a period that follows an initial or an abbreviation, and True for any other terminator."""
    terminator_offset = terminator_match.start()
    preceding_text = text[max(0, terminator_offset - _MAX_ABBREVIATION_LENGTH) : terminator_offset]
    word_match = _LAST_WORD_PATTERN.search(preceding_text)
    if not word_match or text[terminator_offset] != ".":
        return True
    previous_word = word_match[0]
    is_initial = len(previous_word) == 1 and previous_word.isalpha()
    return not is_initial and previous_word.casefold() not in _ABBREVIATIONS
