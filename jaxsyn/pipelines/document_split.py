"""The train/held-out split of a directory of documents, and the placeholder rows that a run is planned with."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence

from jaxsyn.config.schema import Config
from jaxsyn.data import document_sources
from jaxsyn.data.documents import Document, DocumentChunk, list_documents
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.types import Conversation
from jaxsyn.datagen import document_rows
from jaxsyn.datagen.document_requests import QUESTION_MAX_NEW_TOKENS, SUMMARY_QUERY
from jaxsyn.pipelines import row_lengths
from jaxsyn.pipelines.held_out_split import HELD_OUT_FRACTION
from jaxsyn.pipelines.row_lengths import MeasuredRow
from jaxsyn.tokenization.chat_format import ChatFormat

logger = logging.getLogger(__name__)

# This text is an input to the stored fingerprint of the reference prompts.
PLACEHOLDER_QUERY = "[a question that the model writes when the run starts]"


@dataclasses.dataclass(frozen=True)
class DocumentSplit:
    """The document chunks that a run uses. No document has chunks in both splits.

    Attributes:
        training_documents: The documents that contain `training_chunks`.
        training_chunks: The chunks to train on, in the order of the reference rows.
        held_out_chunks: The chunks for the final evaluation.
    """

    training_documents: Sequence[Document]
    training_chunks: Sequence[DocumentChunk]
    held_out_chunks: Sequence[DocumentChunk]

    def limit_training_rows(self, row_count: int) -> "DocumentSplit":
        """Returns the split that `split_documents` makes for a shorter run of `row_count` rows."""
        chunks = self.training_chunks[: _count_chunks(row_count)]
        return DocumentSplit(_select_documents(self.training_documents, chunks), chunks, self.held_out_chunks)


def split_documents(
    config: Config, chat_format: ChatFormat, *, model_max_length: int, rows_per_step: int
) -> DocumentSplit:
    """Splits the documents of `data.reference`, tokenizing only enough for `train.steps` × `rows_per_step` rows."""
    document_source = config.data.reference
    max_chunk_tokens = document_rows.compute_max_chunk_tokens(
        chat_format,
        model_max_length,
        max_length=config.train.max_length,
        reply_token_count=config.data.reference_tokens,
    )
    # The split depends only on the documents' content, so runs with different seeds can be evaluated together.
    documents = document_sources.deduplicate_documents(list_documents(document_source))
    held_out_document_count = min(math.ceil(len(documents) * HELD_OUT_FRACTION), len(documents) - 1)
    if not held_out_document_count:
        logger.warning(
            "%s has one document, so no document is held out: evaluate the checkpoint on other documents.",
            document_source,
        )

    def sample_chunks(candidate_documents: Sequence[Document], row_count: int | None) -> list[DocumentChunk]:
        chunks = document_sources.sample_chunks(
            candidate_documents, config.seed, max_tokens=max_chunk_tokens, count_tokens=chat_format.count_tokens
        )
        return list(itertools.islice(chunks, None if row_count is None else _count_chunks(row_count)))

    training_row_count = config.train.steps * rows_per_step if config.train.steps else None
    training_chunks = sample_chunks(documents[held_out_document_count:], training_row_count)
    held_out_row_count = 0 if config.train.alpha else config.eval.examples  # a run with a task holds out task rows
    held_out_chunks = sample_chunks(documents[:held_out_document_count], held_out_row_count)
    training_documents = _select_documents(documents, training_chunks)
    logger.info(
        f"{document_source}: {len(documents)} documents, of which {held_out_document_count} are held out. Selected "
        f"{len(training_chunks)} chunks of up to {max_chunk_tokens} tokens, from {len(training_documents)} documents."
    )
    return DocumentSplit(training_documents, training_chunks, held_out_chunks)


def make_placeholder_rows(chunks: Sequence[DocumentChunk]) -> list[Conversation]:
    """Returns the rows of `chunks` with `PLACEHOLDER_QUERY` for each question, which requires no model weights."""
    row_reader = RowReader("generate")
    queries = [SUMMARY_QUERY] + [PLACEHOLDER_QUERY] * document_rows.QUESTIONS_PER_CHUNK
    return [row_reader.read_row(document_rows.make_record(chunk, query)) for chunk in chunks for query in queries]


def measure_placeholder_rows(
    document_split: DocumentSplit, chat_format: ChatFormat, reply_token_count: int
) -> list[MeasuredRow]:
    """Measures the training rows with questions of the maximum length, so that the memory plan is an upper bound."""
    question_padding_token_count = QUESTION_MAX_NEW_TOKENS - chat_format.count_tokens(PLACEHOLDER_QUERY)
    measured_rows = []
    for row in make_placeholder_rows(document_split.training_chunks):
        padding_token_count = question_padding_token_count if row.query == PLACEHOLDER_QUERY else 0
        measured_rows.append(row_lengths.measure_row(row, chat_format, reply_token_count + padding_token_count))
    return measured_rows


def _count_chunks(row_count: int) -> int:
    return math.ceil(row_count / document_rows.ROWS_PER_CHUNK)


def _select_documents(documents: Sequence[Document], chunks: Sequence[DocumentChunk]) -> list[Document]:
    chunk_paths = {chunk.path for chunk in chunks}
    return [document for document in documents if document.path in chunk_paths]
