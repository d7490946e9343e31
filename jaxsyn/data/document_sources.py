"""Detection of document sources, and seeded sampling of chunks from their documents."""

import collections
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from jaxsyn.data.documents import Document, DocumentChunk, TokenCounter, split_document
from jaxsyn.errors import UserError
from jaxsyn.records import sources
from jaxsyn.storage import paths

logger = logging.getLogger(__name__)

_METADATA_STEMS = frozenset(("readme", "license", "licence", "notice", "changelog", "citation"))


def is_document_source(data_source: str | Path, column_mapping: Mapping[str, str] | None = None) -> bool:
    """Returns whether `data_source` is a document, or a directory with more documents than data files.

    Logs a warning that lists the files in `data_source` that are skipped because of this classification.

    Raises:
        UserError: If `data_source` contains documents and `column_mapping` is not empty.
    """
    source_path = Path(data_source).expanduser()
    if not str(data_source) or not source_path.exists():
        return False
    file_paths = paths.list_visible_files(source_path) if source_path.is_dir() else [source_path]
    document_files = [file_path for file_path in file_paths if sources.is_document_file(file_path)]
    data_file_count = sum(bool(sources.get_file_format(file_path)) for file_path in file_paths)
    content_files = [file_path for file_path in document_files if file_path.stem.lower() not in _METADATA_STEMS]
    if not document_files or 0 < data_file_count >= len(content_files):
        if content_files:
            logger.warning(
                "%s: reading the data files; documents not read: %s.", data_source, _format_file_names(content_files)
            )
        return False
    if column_mapping:
        raise UserError(f"{data_source} contains documents, which have no columns to map; remove --columns")
    if other_files := [file_path for file_path in file_paths if not sources.is_document_file(file_path)]:
        logger.warning(
            "%s: reading the documents; other files not read: %s.", data_source, _format_file_names(other_files)
        )
    return True


def deduplicate_documents(documents: Sequence[Document]) -> list[Document]:
    """Returns one document for each distinct text, sorted by fingerprint."""
    documents_by_fingerprint = {document.fingerprint: document for document in reversed(documents)}
    return [documents_by_fingerprint[fingerprint] for fingerprint in sorted(documents_by_fingerprint)]


def sample_chunks(
    documents: Sequence[Document], seed: int, *, max_tokens: int, count_tokens: TokenCounter
) -> Iterator[DocumentChunk]:
    """Yields every chunk in a seeded order, round-robin over `documents`. Each document is split lazily."""
    rng = random.Random(f"documents {seed}")

    def shuffle_chunks(document: Document) -> Iterator[DocumentChunk]:
        chunks = list(split_document(document, max_tokens=max_tokens, count_tokens=count_tokens))
        rng.shuffle(chunks)
        yield from chunks

    chunk_iterators = collections.deque(map(shuffle_chunks, rng.sample(documents, len(documents))))
    while chunk_iterators:
        chunks = chunk_iterators.popleft()
        if chunk := next(chunks, None):
            yield chunk
            chunk_iterators.append(chunks)


def _format_file_names(file_paths: Sequence[Path]) -> str:
    return file_paths[0].name + (f" and {len(file_paths) - 1:,} more" if len(file_paths) > 1 else "")
