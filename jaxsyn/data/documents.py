"""A reader for .txt and .md documents, and a splitter that divides them into chunks within a token limit."""

import bisect
import dataclasses
import hashlib
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from jaxsyn.errors import UserError
from jaxsyn.records import sources, text_files
from jaxsyn.storage.paths import list_visible_files
from jaxsyn.text import normalization

logger = logging.getLogger(__name__)

TokenCounter = Callable[[str], int]

_MIN_CHUNK_FRACTION = 0.25  # of the longest text within the token limit; avoids very short chunks
_SEARCH_TOLERANCE = 0.02
_MAX_TRAILING_SPACES = 80
_NON_SPACE_PATTERN = re.compile(r"\S")
_LINE_PATTERN = re.compile(r"^ {0,3}(\S.*)", re.MULTILINE)
_ATX_HEADING_PATTERN = re.compile(r"(#{1,6})[ \t]")
_SETEXT_UNDERLINE_PATTERN = re.compile(r"={3,}|-{3,}")
_CODE_FENCE_PATTERN = re.compile(r"`{3,}+(?!.*`)|~{3,}")
_PARAGRAPH_END_PATTERN = re.compile(r"\S(?=[^\S\n]*\n[^\S\n]*\n)")
_LINE_END_PATTERN = re.compile(r"\S(?=[^\S\n]*\n)")
_FULL_WIDTH_SENTENCE_END_PATTERN = re.compile(r"[。！？][」』”）]*")
_WORD_END_PATTERN = re.compile(r"\S(?=\s)")


@dataclasses.dataclass(frozen=True)
class Document:
    """A non-empty text file. `fingerprint` is a hash of its text, ignoring line endings and a byte-order mark."""

    path: Path
    fingerprint: str


@dataclasses.dataclass(frozen=True)
class DocumentChunk:
    """A contiguous substring of a document.

    Attributes:
        text: The substring, without leading or trailing whitespace.
        path: The document's file. Chunks with the same path must be assigned to the same split.
        line_number: The line of the file on which `text` starts.
    """

    text: str
    path: Path
    line_number: int

    @property
    def source_location(self) -> str:
        """The file and line, for messages."""
        return f"{self.path}:{self.line_number}"


@dataclasses.dataclass(frozen=True)
class _Heading:
    """A Markdown heading, located by character offsets."""

    level: int
    previous_end_offset: int  # the offset after the last non-space character before the heading
    end_offset: int


def list_documents(document_source: str | Path) -> list[Document]:
    """Returns the non-hidden, non-empty documents in `document_source`, a file or a directory, in name order.

    Raises:
        UserError: If a document is not UTF-8, or if `document_source` has no document with any text.
    """
    source_path = sources.get_existing_path(document_source)
    document_paths = list(
        filter(sources.is_document_file, list_visible_files(source_path) if source_path.is_dir() else [source_path])
    )
    if not document_paths:
        suffixes = ", ".join(sources.DOCUMENT_SUFFIXES)
        raise UserError(f"{document_source}: no document found; expected files ending in {suffixes}")
    documents = []
    for document_path in document_paths:
        if document_text := "".join(text_files.read_lines(document_path)).strip():
            documents.append(Document(document_path, hashlib.sha256(document_text.encode()).hexdigest()[:16]))
    if not documents:
        raise UserError(f"{document_source}: every document is empty")
    if empty_count := len(document_paths) - len(documents):
        logger.info("%s: skipped %d empty of %d documents", document_source, empty_count, len(document_paths))
    return documents


def read_document_chunks(
    document_source: str | Path, *, max_tokens: int, count_tokens: TokenCounter
) -> Iterator[DocumentChunk]:
    """Yields the chunks of every document in `document_source`, in order, with one file in memory at a time."""
    for document in list_documents(document_source):
        yield from split_document(document, max_tokens=max_tokens, count_tokens=count_tokens)


def split_document(document: Document, *, max_tokens: int, count_tokens: TokenCounter) -> Iterator[DocumentChunk]:
    """Yields the chunks of `document` in order. See `split_text` for the arguments."""
    document_text = "".join(text_files.read_lines(document.path))
    line_number = 1
    previous_start_offset = 0
    for start_offset, end_offset in split_text(document_text, max_tokens=max_tokens, count_tokens=count_tokens):
        line_number += document_text.count("\n", previous_start_offset, start_offset)
        previous_start_offset = start_offset
        yield DocumentChunk(document_text[start_offset:end_offset], document.path, line_number)


def split_text(text: str, *, max_tokens: int, count_tokens: TokenCounter) -> Iterator[tuple[int, int]]:
    """Yields the start and end offsets of chunks that cover all of `text` except the whitespace between them.

    Each chunk ends at the highest-priority boundary within `max_tokens`: a heading (the highest level first), then a
    paragraph, a line, a sentence, a word, and finally any character. A heading is not separated from the following
    text. The run time is linear in `len(text)`: only windows about as long as a chunk are tokenized, a bounded number
    of times each.

    Args:
        text: A document whose line breaks are newlines.
        max_tokens: The upper bound on `count_tokens(text[start_offset:end_offset])`.
        count_tokens: Returns a text's token count. The count need not be additive or strictly monotonic.

    Raises:
        UserError: If a single character exceeds `max_tokens`.
    """
    text = text.rstrip()
    headings = _find_headings(text)

    def is_within_limit(start_offset: int, end_offset: int) -> bool:
        return count_tokens(text[start_offset:end_offset]) <= max_tokens

    end_offset = 0
    window_length = max(4 * max_tokens, 1)
    while match := _NON_SPACE_PATTERN.search(text, end_offset):
        start_offset = match.start()
        end_offset = _find_window_end(is_within_limit, start_offset, len(text), initial_length=window_length)
        window_length = max(end_offset - start_offset, 1)
        if end_offset < len(text):
            end_offset = _select_boundary(text, headings, start_offset, end_offset)
            # Token counts are not monotonic in `end_offset`.
            while end_offset > start_offset and not is_within_limit(start_offset, end_offset):
                end_offset = _select_boundary(text, headings, start_offset, end_offset - 1)
        if end_offset == start_offset:
            raise UserError(
                f"max_tokens={max_tokens} is too small for a document: the character {text[start_offset]!r} "
                "alone exceeds max_tokens"
            )
        yield start_offset, end_offset


def _find_window_end(
    is_within_limit: Callable[[int, int], bool], start_offset: int, text_length: int, *, initial_length: int
) -> int:
    """Returns the largest end offset that `is_within_limit` accepts for `start_offset`, within `_SEARCH_TOLERANCE`."""
    lower_bound = start_offset
    upper_bound = min(start_offset + initial_length, text_length)
    while is_within_limit(start_offset, upper_bound):
        if upper_bound == text_length:
            return upper_bound
        lower_bound = upper_bound
        upper_bound = min(start_offset + 2 * (upper_bound - start_offset), text_length)
    while upper_bound - lower_bound > max(1, _SEARCH_TOLERANCE * (upper_bound - start_offset)):
        midpoint = (lower_bound + upper_bound) // 2
        if is_within_limit(start_offset, midpoint):
            lower_bound = midpoint
        else:
            upper_bound = midpoint
    return lower_bound


def _select_boundary(text: str, headings: list[_Heading], start_offset: int, max_end_offset: int) -> int:
    """Returns the end offset, at most `max_end_offset`, of the chunk that begins at `start_offset`."""
    min_length = max(int(_MIN_CHUNK_FRACTION * (max_end_offset - start_offset)), 1)
    first_heading_index = bisect.bisect_left(headings, start_offset, key=lambda heading: heading.end_offset)
    end_heading_index = bisect.bisect_right(headings, max_end_offset, key=lambda heading: heading.previous_end_offset)
    window_headings = headings[first_heading_index:end_heading_index]
    heading_ends = {heading.end_offset for heading in window_headings}
    for boundary_offsets in _generate_boundaries(text, window_headings, start_offset, max_end_offset):
        if end_offsets := [
            end_offset
            for end_offset in boundary_offsets
            if start_offset + min_length <= end_offset <= max_end_offset and end_offset not in heading_ends
        ]:
            # Prefer a boundary that also leaves at least `min_length` characters for the last chunk.
            return max(end_offsets, key=lambda end_offset: (len(text) - end_offset >= min_length, end_offset))
    return start_offset + len(text[start_offset:max_end_offset].rstrip())


def _generate_boundaries(
    text: str, headings: list[_Heading], start_offset: int, max_end_offset: int
) -> Iterator[Iterable[int]]:
    """Yields the candidate end offsets of a chunk, grouped by boundary type in descending priority."""
    window_text = text[start_offset : max_end_offset + _MAX_TRAILING_SPACES]

    def find_end_offsets(pattern: re.Pattern[str]) -> list[int]:
        return [start_offset + match.end() for match in pattern.finditer(window_text)]

    for level in sorted({heading.level for heading in headings}):
        yield [heading.previous_end_offset for heading in headings if heading.level == level]
    yield find_end_offsets(_PARAGRAPH_END_PATTERN)
    yield find_end_offsets(_LINE_END_PATTERN)
    sentence_ends = [start_offset + sentence.end for sentence in normalization.split_sentences(window_text)[:-1]]
    yield sentence_ends + find_end_offsets(_FULL_WIDTH_SENTENCE_END_PATTERN)
    yield find_end_offsets(_WORD_END_PATTERN)


def _find_headings(text: str) -> list[_Heading]:
    """Returns the Markdown headings outside fenced code blocks, in order."""
    headings: list[_Heading] = []
    open_fence = ""
    previous_line_match: re.Match[str] | None = None
    for line_match in _LINE_PATTERN.finditer(text):
        line_text = line_match[1].rstrip()
        end_offset = line_match.start(1) + len(line_text)
        title_match = previous_line_match
        previous_line_match = None
        if open_fence:
            if line_text.startswith(open_fence) and not line_text.strip(open_fence[0]):
                open_fence = ""
        elif fence_match := _CODE_FENCE_PATTERN.match(line_text):
            open_fence = fence_match[0]
        elif heading_match := _ATX_HEADING_PATTERN.match(line_text):
            headings.append(
                _Heading(len(heading_match[1]), _skip_spaces_backward(text, line_match.start()), end_offset)
            )
        elif (
            title_match
            and title_match.end() + 1 == line_match.start()
            and _SETEXT_UNDERLINE_PATTERN.fullmatch(line_text)
        ):
            level = 1 if line_text[0] == "=" else 2
            headings.append(_Heading(level, _skip_spaces_backward(text, title_match.start()), end_offset))
        else:
            previous_line_match = line_match
    return headings


def _skip_spaces_backward(text: str, offset: int) -> int:
    while offset and text[offset - 1].isspace():
        offset -= 1
    return offset
