"""Streaming of plain or gzipped UTF-8 files, with line numbers in error messages."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxsyn.errors import UserError

MAX_ROW_CHARACTERS = 16_000_000


def read_lines(file_path: Path) -> Iterator[str]:
    """Yields the lines of `file_path`, with CRLF and CR translated to LF."""
    for line_number, line in enumerate(read_chunks(file_path, MAX_ROW_CHARACTERS + 1, stop_at_newline=True), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(
                f"{file_path}:{line_number}: the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
            )
        yield line


def read_chunks(file_path: Path, max_length: int, *, stop_at_newline: bool = False) -> Iterator[str]:
    """Yields the text of `file_path` in chunks of at most `max_length` characters.

    Raises:
        UserError: If the file is not valid UTF-8 or gzip, or contains a NUL byte.
    """
    open_file: Any = gzip.open if file_path.suffix.lower() == ".gz" else open
    line_number = 1
    try:
        # "surrogateescape" defers a decoding error until its line number can be computed.
        with open_file(file_path, "rt", encoding="utf-8-sig", errors="surrogateescape") as text_file:
            read_chunk = text_file.readline if stop_at_newline else text_file.read
            while chunk := read_chunk(max_length):
                invalid_index = find_invalid_character(chunk)
                if invalid_index >= 0:
                    line_number += chunk.count("\n", 0, invalid_index)
                    error_description = (
                        "a NUL byte, so not UTF-8 text" if chunk[invalid_index] == "\0" else "not UTF-8 text"
                    )
                    raise UserError(f"{file_path}:{line_number}: {error_description}; save the file again as UTF-8")
                yield chunk
                line_number += chunk.count("\n")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{file_path}:{line_number}: corrupt gzip file: {error}") from None


def find_invalid_character(text: str) -> int:
    """Returns the index of the first surrogate in `text`, otherwise of the first NUL, otherwise -1."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return text.find("\0")
