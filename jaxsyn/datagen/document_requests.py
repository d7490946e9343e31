"""Creation of a summary request and model-generated questions for each chunk of a document."""

import dataclasses
import logging
import re
from collections.abc import Callable, Sequence
from typing import Literal

from jaxsyn.data.documents import DocumentChunk
from jaxsyn.text.language import detect_language
from jaxsyn.text.normalization import WORD_PATTERN, is_function_word, split_sentences

logger = logging.getLogger(__name__)

SUMMARY_QUERY = "Summarize the passage in a few sentences."
QUESTION_MAX_NEW_TOKENS = 64  # sufficient for one question
ReplyGenerator = Callable[[list[str]], Sequence[str]]

# The prompt requests one question and has no example, because small models repeat list items and copy examples.
_QUESTION_PROMPT_TEMPLATE = (
    "Read the text, then write a quiz question about it.\n\nText:\n{text}\n\n"
    "Write one question about this text. {instruction}, and end with a question mark."
)
# Each question index has a different prompt, so that greedy decoding produces different questions.
_ENGLISH_QUESTION_WORDS = ("What", "Why", "How", "Who", "When")
_QUESTION_TOPICS = ("a fact", "a reason", "a method", "a person", "a time")
MAX_QUESTIONS_PER_CHUNK = len(_ENGLISH_QUESTION_WORDS)

_MIN_QUESTION_LENGTH = 8  # in characters
_MAX_QUESTION_LENGTH = 300
_REASONING_PATTERN = re.compile(r"^.*</think>|<think>.*", re.DOTALL)
_MARKUP_PATTERN = re.compile(r"\*+|`+")
_QUESTION_LABEL_PATTERN = re.compile(r"^[^:?？]{0,60}\b(?:questions?|q) ?\d{0,2}(?:\b[^:?？]{0,40})?:", re.IGNORECASE)
_ANSWER_LINE_PATTERN = re.compile(r"\W*(?:answer|a) ?\d{0,2}:", re.IGNORECASE)
_QUESTION_PATTERN = re.compile(r"[^?？؟]*[?？؟]")
_UNCLOSED_QUOTE_PATTERN = re.compile(r'^["“«](?!.*["”»])')  # the closing quote follows the "?"
_UNSPACED_BIGRAM_PATTERN = re.compile(r"(?=([\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]{2}))")
_MAX_TERM_LENGTH = 5  # a prefix of this length matches inflected forms in any language
# A question that shares only these words with a chunk is not specific to that chunk.
_GENERIC_WORDS = "text passage document question quiz answer main idea point purpose topic source name person"


@dataclasses.dataclass(frozen=True)
class DocumentRequest:
    """A query whose evidence is `chunk.text`."""

    chunk: DocumentChunk
    query: str
    request_type: Literal["summary", "question"]


def make_requests(
    chunks: Sequence[DocumentChunk], generate_replies: ReplyGenerator, *, questions_per_chunk: int = 2
) -> list[DocumentRequest]:
    """Returns each chunk's summary request followed by its questions, in the order of `chunks`.

    Args:
        chunks: The chunks to create requests for.
        generate_replies: A function, called at most once, that returns one reply for each user message, in order.
        questions_per_chunk: The maximum question count of a chunk. A reply without a new, valid question is ignored.

    Raises:
        ValueError: If `questions_per_chunk` is out of range, or `generate_replies` returns the wrong reply count.
    """
    if not 0 <= questions_per_chunk <= MAX_QUESTIONS_PER_CHUNK:
        raise ValueError(f"questions_per_chunk must be from 0 to {MAX_QUESTIONS_PER_CHUNK}, not {questions_per_chunk}")
    prompts = [
        format_question_prompt(chunk.text, question_index)
        for chunk in chunks
        for question_index in range(questions_per_chunk)
    ]
    replies = generate_replies(prompts) if prompts else []
    if len(replies) != len(prompts):
        raise ValueError(f"generate_replies returned {len(replies)} replies for {len(prompts)} messages")
    requests = []
    for chunk_index, chunk in enumerate(chunks):
        chunk_replies = replies[chunk_index * questions_per_chunk : (chunk_index + 1) * questions_per_chunk]
        requests.append(DocumentRequest(chunk, SUMMARY_QUERY, "summary"))
        requests += [DocumentRequest(chunk, query, "question") for query in select_questions(chunk_replies, chunk.text)]
    if prompts:
        question_count = len(requests) - len(chunks)
        logger.info("%d of %d generated questions are usable, for %d chunks", question_count, len(prompts), len(chunks))
    return requests


def format_question_prompt(chunk_text: str, question_index: int) -> str:
    """Returns the user message that requests question `question_index` about `chunk_text`."""
    if detect_language(chunk_text) == "English":
        instruction = f'Start with "{_ENGLISH_QUESTION_WORDS[question_index]}"'
    else:
        instruction = f"Ask about {_QUESTION_TOPICS[question_index]}, in the same language as the text"
    return _QUESTION_PROMPT_TEMPLATE.format(text=chunk_text, instruction=instruction)


def select_questions(replies: Sequence[str], chunk_text: str) -> list[str]:
    """Returns each reply's first question that is about `chunk_text` and differs from the selected questions."""
    chunk_terms = _extract_terms(chunk_text) - _extract_terms(_GENERIC_WORDS)
    question_by_terms: dict[frozenset[str], str] = {}
    for reply in replies:
        for question in parse_questions(reply):
            question_terms = _extract_terms(question)
            if (
                question_terms & chunk_terms
                and question_terms not in question_by_terms
                and not _is_repetitive(question)
            ):
                question_by_terms[question_terms] = question
                break
    return list(question_by_terms.values())


def parse_questions(reply: str) -> list[str]:
    """Returns the complete questions in `reply`, without reasoning, labels, numbering, markup or answers."""
    questions = []
    for line in _MARKUP_PATTERN.sub("", _REASONING_PATTERN.sub("", reply)).splitlines():
        if _ANSWER_LINE_PATTERN.match(line):
            continue
        search_end_offset = max(map(line.rfind, "?？؟")) + 1  # avoids quadratic matching after the last question
        for match in _QUESTION_PATTERN.finditer(line, 0, search_end_offset):
            # The last sentence is the question. Earlier sentences are an introduction or the previous answer.
            sentences = split_sentences(_QUESTION_LABEL_PATTERN.sub("", match[0]))
            question = " ".join(sentences[-1].text.split()) if sentences else ""
            question = _UNCLOSED_QUOTE_PATTERN.sub("", question)
            if _MIN_QUESTION_LENGTH <= len(question) <= _MAX_QUESTION_LENGTH:
                questions.append(question)
    return questions


def _extract_terms(text: str) -> frozenset[str]:
    """Returns the prefixes of the content words, and the character bigrams of scripts that have no spaces."""
    content_words = (word for word in WORD_PATTERN.findall(text) if len(word) > 2 and not is_function_word(word))
    prefixes = [word.casefold()[:_MAX_TERM_LENGTH] for word in content_words]
    return frozenset(prefixes + _UNSPACED_BIGRAM_PATTERN.findall(text))


def _is_repetitive(question: str) -> bool:
    """Returns whether `question` has a repeated word trigram, which indicates a degenerate generation."""
    tokens = re.findall(r"\w+", question.casefold())
    trigrams = list(zip(tokens, tokens[1:], tokens[2:], strict=False))
    return len(set(trigrams)) < len(trigrams)
