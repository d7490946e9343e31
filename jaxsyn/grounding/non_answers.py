"""Detection of responses that repeat the query or copy the context instead of answering."""

import re
from collections.abc import Sequence

from jaxsyn.text import normalization, overlap

_SENTENCE_BOUNDARY_PATTERN = re.compile(r"[.!?]\s+(?=\S)|\n\s*(?=\S)")
_OPEN_QUESTION_WORDS = normalization.make_word_set("""
    what which who whom whose when where why how describe explain summarise summarize
    що хто коли де чому як який яка яке які скільки
""")
# A valid answer to a yes/no or multiple-choice question can consist of the question's words.
_AUXILIARY_VERBS = normalization.make_word_set(
    "am are is was were do does did have has had can could will would shall should may might must"
)
_DISJUNCTIONS = normalization.make_word_set("or чи або")
_STOP_WORDS = normalization.make_word_set(
    "a an the is are was were do does did it that this of about in to on according based passage text"
)
_MIN_ECHOED_FRACTION = 0.75
_MAX_SINGLE_SENTENCE_WORD_COUNT = 29
_MIN_EXCERPT_WORD_COUNT = 200
_MIN_TRUNCATED_EXCERPT_WORD_COUNT = 20
_MIN_EXCERPT_COPIED_FRACTION = 0.95
_MIN_CONTEXT_COPIED_FRACTION = 0.8


def is_question(sentence: str) -> bool:
    """Returns whether `sentence` ends with a question mark, or is unpunctuated and starts as a question does."""
    first_word = next(iter(overlap.tokenize_words(sentence)), "")
    has_question_start = first_word in _OPEN_QUESTION_WORDS or first_word in _AUXILIARY_VERBS
    return sentence.rstrip("\"'”»)").endswith("?") or (has_question_start and sentence[-1].isalnum())


def is_yes_no_question(question: str) -> bool:
    """Returns whether "yes" or "no" answers `question`. A request such as "Can you list them?" is not one."""
    words = overlap.tokenize_words(question)
    has_auxiliary_start = bool(words) and words[0] in _AUXILIARY_VERBS
    return has_auxiliary_start and words[1:2] != ["you"] and _OPEN_QUESTION_WORDS.isdisjoint(words)


def is_query_echo(query: str, response: str) -> bool:
    """Returns whether `response` repeats most content words of an open-ended `query` and adds no content word."""
    query_words = overlap.tokenize_words(query)
    if _OPEN_QUESTION_WORDS.isdisjoint(query_words):
        return False
    if query_words[0] in _AUXILIARY_VERBS or not _DISJUNCTIONS.isdisjoint(query_words):
        return False
    allowed_stems = set(map(normalization.stem_word, [*query_words, *_STOP_WORDS]))
    if not all(normalization.stem_word(word) in allowed_stems for word in overlap.tokenize_words(response)):
        return False
    query_stems = _extract_content_stems(query)
    shared_stems = query_stems & _extract_content_stems(response)
    return bool(query_stems) and len(shared_stems) >= _MIN_ECHOED_FRACTION * len(query_stems)


def is_context_copy(
    context: str, context_words: Sequence[str], response_words: Sequence[str], *, is_truncated: bool
) -> bool:
    """Returns whether a response is a verbatim copy of most of `context`, or a long verbatim excerpt.

    Args:
        context: The document that must support the response.
        context_words: The result of `overlap.tokenize_words(context)`.
        response_words: The tokenized response.
        is_truncated: Whether the response reached the token limit, which lowers the minimum excerpt length.
    """
    is_short_context = len(context_words) <= _MAX_SINGLE_SENTENCE_WORD_COUNT
    if is_short_context and not _SENTENCE_BOUNDARY_PATTERN.search(context.strip()):
        return False  # a single-sentence context can be a valid answer
    min_word_count = _MIN_TRUNCATED_EXCERPT_WORD_COUNT if is_truncated else _MIN_EXCERPT_WORD_COUNT
    if (
        len(response_words) >= min_word_count
        and overlap.compute_copied_fraction(context_words, response_words) >= _MIN_EXCERPT_COPIED_FRACTION
    ):
        return True
    if len(response_words) < _MIN_CONTEXT_COPIED_FRACTION * len(context_words):
        return False
    return overlap.compute_copied_fraction(response_words, context_words) >= _MIN_CONTEXT_COPIED_FRACTION


def _extract_content_stems(text: str) -> set[str]:
    return set(map(normalization.stem_word, normalization.extract_content_words(text)))
