"""Creation of an evaluation task from documents that none of the compared systems was trained on."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

from jaxsyn.checkpointing import document_history
from jaxsyn.data import document_sources
from jaxsyn.data.documents import Document, list_documents
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.types import Example
from jaxsyn.datagen import document_rows
from jaxsyn.datagen.document_requests import SUMMARY_QUERY
from jaxsyn.errors import UserError
from jaxsyn.grounding import judges
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.system import System

logger = logging.getLogger(__name__)


def load_document_task(
    source: str | Path,
    systems: Sequence[System],
    workdir: str | Path,
    *,
    seed: int = 0,
    limit: int | None = None,
    with_questions: bool = True,
    judge: Judge | None = None,
) -> list[Example]:
    """Returns summary requests and questions for chunks of the documents in `source`.

    Args:
        source: A .txt or .md file, or a directory of such files.
        systems: The systems to compare. The base model of `systems[0]` generates the questions.
        workdir: The evaluation's workdir, which caches the questions.
        seed: The seed of the order of the chunks, which are sampled round-robin from the documents.
        limit: The number of examples. The examples for a smaller `limit` are a prefix of those for a larger `limit`.
        with_questions: If false, each chunk has only a summary request, and no weights are loaded.
        judge: The evaluation's judge, whose model is loaded before the questions are generated.
    """
    documents = _select_held_out_documents(source, systems)
    max_chunk_tokens = min(document_rows.compute_max_chunk_tokens(system.chat, system.max_length) for system in systems)
    chunks = document_sources.sample_chunks(
        documents, seed, max_tokens=max_chunk_tokens, count_tokens=systems[0].chat.count_tokens
    )
    if with_questions:
        if judge:
            judges.load_judge_model(judge)
        with document_rows.DocumentRowGenerator(systems[0], Path(workdir).expanduser()) as row_generator:
            records = row_generator.make_records(chunks, limit)
    else:
        records = [document_rows.make_record(chunk, SUMMARY_QUERY) for chunk in itertools.islice(chunks, limit)]
    row_reader = RowReader("evaluate")
    return [row_reader.read_row(record).to_example() for record in records]


def _select_held_out_documents(document_source: str | Path, systems: Sequence[System]) -> list[Document]:
    training_keys = {
        document_key
        for system in systems
        for document_key in document_history.read_trained_keys(system.files.directory, system.checkpoint)
    }
    documents = document_sources.deduplicate_documents(list_documents(document_source))
    held_out_documents = [
        document for document in documents if not document_history.get_document_keys(document) & training_keys
    ]
    if not held_out_documents:
        raise UserError(
            f"{document_source}: every document was used in training; specify other documents to evaluate on"
        )
    log_message = f"{document_source}: sampling chunks from {len(held_out_documents)} documents"
    if excluded_count := len(documents) - len(held_out_documents):
        log_message += f"; {excluded_count:,} documents that were used in training are excluded"
    logger.info("%s.", log_message)
    return held_out_documents
