"""Conversion of document chunks to rows, with cached questions that the original model generates."""

import gc
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jaxsyn.config.constants import DEFAULT_SYSTEM_MESSAGE
from jaxsyn.data.documents import DocumentChunk
from jaxsyn.data.prompts import build_passage_prompt
from jaxsyn.data.types import Message, Prompt
from jaxsyn.datagen import document_requests
from jaxsyn.errors import UserError
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.progress import create_progress_bar
from jaxsyn.records.record import Record
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.storage.result_cache import ResultCache
from jaxsyn.system import System
from jaxsyn.tokenization.chat_format import ChatFormat

if TYPE_CHECKING:
    from jaxsyn.inference.generator import TextGenerator

MAX_CHUNK_TOKENS = 1024
QUESTIONS_PER_CHUNK = 2
ROWS_PER_CHUNK = 1 + QUESTIONS_PER_CHUNK

_MIN_CHUNK_TOKENS = 32
_MAX_QUERY_TOKENS = document_requests.QUESTION_MAX_NEW_TOKENS + 8  # text can tokenize differently inside a prompt
_QUESTION_SAMPLING = Sampling(temperature=0, max_new_tokens=document_requests.QUESTION_MAX_NEW_TOKENS)

# Calls a function on the primary process only, and returns its JSON-serializable result on every process.
Broadcast = Callable[[Callable[[], Any]], Any]


def compute_max_chunk_tokens(
    chat_format: ChatFormat,
    model_max_length: int,
    *,
    max_length: int | None = None,
    reply_token_count: int | None = None,
) -> int:
    """Returns the maximum token count of a document chunk.

    Args:
        chat_format: The format that renders the rows.
        model_max_length: The model's context length, which limits the question prompt plus the generated question.
        max_length: The maximum token count of a row and its reply; by default `model_max_length`.
        reply_token_count: The number of tokens reserved for a row's reply; by default `model_max_length // 4`.

    Raises:
        UserError: If `max_length` or `model_max_length` leaves fewer than `_MIN_CHUNK_TOKENS` tokens for a chunk.
    """
    max_length = min(max_length or model_max_length, model_max_length)
    reply_token_count = reply_token_count or model_max_length // 4
    row_overhead_token_count = (
        len(chat_format.encode_prompt(build_passage_prompt("", ""))) + _MAX_QUERY_TOKENS + reply_token_count
    )
    # An empty text selects the non-English instruction, which is longer than the English instruction.
    question_prompt = _make_prompt(document_requests.format_question_prompt("", 0))
    question_overhead_token_count = len(chat_format.encode_prompt(question_prompt)) + _MAX_QUERY_TOKENS
    for token_limit, overhead_token_count in (
        (max_length, row_overhead_token_count),
        (model_max_length, question_overhead_token_count),
    ):
        if token_limit - overhead_token_count < _MIN_CHUNK_TOKENS:
            raise UserError(
                f"documents need a sequence limit of at least {overhead_token_count + _MIN_CHUNK_TOKENS:,} tokens, "
                f"but the limit is {token_limit:,}: increase train.max_length, or use a model with a longer context"
            )
    return min(
        MAX_CHUNK_TOKENS, max_length - row_overhead_token_count, model_max_length - question_overhead_token_count
    )


def make_record(chunk: DocumentChunk, query: str) -> Record:
    """Returns a record with the text of `chunk` as the context of `query`."""
    record_fields = {"source_group": str(chunk.path), "line": chunk.line_number, "context": chunk.text, "query": query}
    return Record(record_fields, chunk.source_location)


def _call_function_locally(function: Callable[[], Any]) -> Any:
    """Implements `Broadcast` for a single process."""
    return function()


class DocumentRowGenerator:
    """A generator of summary and question rows. As a context manager, it frees the model's weights on exit."""

    def __init__(self, system: System, cache_directory: Path, broadcast: Broadcast = _call_function_locally) -> None:
        """Reads the question cache.

        Args:
            system: The system whose original model, loaded on the first cache miss, generates the questions.
            cache_directory: The directory of the question cache.
            broadcast: Synchronizes cache reads and writes in a multi-process run.
        """
        self._system = system.original().with_context_weight(0)
        self._broadcast = broadcast
        self._cache = ResultCache(cache_directory, "questions", system.files.fingerprint, _QUESTION_SAMPLING)
        self._text_generator: TextGenerator | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._text_generator = None
        gc.collect()  # jitted methods form reference cycles with their model

    def make_records(self, chunks: Iterable[DocumentChunk], max_row_count: int | None = None) -> list[Record]:
        """Returns the summary row and the question rows of each chunk. Stops after `max_row_count` rows."""
        chunks = iter(chunks)
        records: list[Record] = []
        while max_row_count is None or len(records) < max_row_count:
            chunk_count = None if max_row_count is None else math.ceil((max_row_count - len(records)) / ROWS_PER_CHUNK)
            if not (chunk_batch := list(itertools.islice(chunks, chunk_count))):
                break
            requests = document_requests.make_requests(
                chunk_batch, self._generate_replies, questions_per_chunk=QUESTIONS_PER_CHUNK
            )
            records += [make_record(request.chunk, request.query) for request in requests]
        return records[:max_row_count]

    def _generate_replies(self, messages: Sequence[str]) -> list[str]:
        cache_keys = [compute_fingerprint(message) for message in messages]
        # All processes use the primary process's cache entries, so that all generate from the same prompts.
        reply_by_key = self._broadcast(lambda: self._read_cached_replies(cache_keys))
        uncached_messages = {
            cache_key: message
            for cache_key, message in zip(cache_keys, messages, strict=True)
            if cache_key not in reply_by_key
        }
        if uncached_messages:
            from jaxsyn.inference import loading

            self._text_generator = self._text_generator or loading.load_model(self._system)
            replies = self._text_generator.generate(map(_make_prompt, uncached_messages.values()), _QUESTION_SAMPLING)
            with create_progress_bar(
                len(uncached_messages), "question", description="writing questions"
            ) as progress_bar:
                for cache_key, reply in zip(uncached_messages, replies, strict=True):
                    reply_by_key[cache_key] = self._store_reply(cache_key, reply.text)
                    progress_bar.update()
        return [reply_by_key[cache_key] for cache_key in cache_keys]

    def _read_cached_replies(self, cache_keys: Sequence[str]) -> dict[str, str]:
        return {
            cache_key: self._cache.results_by_key[cache_key]
            for cache_key in cache_keys
            if cache_key in self._cache.results_by_key
        }

    def _store_reply(self, cache_key: str, reply_text: str) -> str:
        """Stores the primary process's `reply_text` under `cache_key`, and returns that text on every process."""

        def write_cache_entry() -> str:
            self._cache.add_result(cache_key, reply_text)
            return reply_text

        return self._broadcast(write_cache_entry)


def _make_prompt(user_message: str) -> Prompt:
    # A configured system message is not used, because it can require an output format other than a question.
    return Prompt((Message("system", DEFAULT_SYSTEM_MESSAGE), Message("user", user_message)))
