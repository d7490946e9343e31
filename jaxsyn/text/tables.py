"""Extraction of Markdown and HTML tables, with the character offsets of their cells."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxsyn.text.normalization import TextRange

_PIPE_LINES_PATTERN = re.compile(r"(?:^[^|\n]*+\|.*+\n?)++", re.MULTILINE)
_DELIMITER_ROW_PATTERN = re.compile(r"[\s|:]*+-[\s|:-]*+")
_PIPE_CELL_PATTERN = re.compile(r"((?:\\.|[^|])*+)(?:\||$)")
_HTML_TABLE_PATTERN = re.compile(r"<table\b(?:(?!</?table\b).)*+</table>", re.IGNORECASE | re.DOTALL)
_HTML_ROW_PATTERN = re.compile(r"<tr\b(?:(?!</?tr\b).)*+", re.IGNORECASE | re.DOTALL)
_HTML_CELL_PATTERN = re.compile(r"<t[dh]\b[^<>]*+>((?:(?!</?t[dh]\b).)*+)", re.IGNORECASE | re.DOTALL)
_ROW_NUMBER_HEADERS = ("#", "№", "no.", "step")


class Table(NamedTuple):
    """A table at `text[start:end]`. Each row is a list of (header, cell) pairs; a missing header is ""."""

    start: int
    end: int
    rows: list[list[tuple[str, TextRange]]]


def find_tables(text: str) -> Iterator[Table]:
    """Yields the Markdown tables of `text`, then its HTML tables. Empty cells and row numbers are omitted."""
    for table_match in _PIPE_LINES_PATTERN.finditer(text) if "|" in text else ():
        line_matches = list(re.compile(".+").finditer(text, *table_match.span()))
        # Lines before the header row are prose that contains a "|".
        for header_index, line_match in enumerate(line_matches[1:]):
            if _DELIMITER_ROW_PATTERN.fullmatch(line_match[0]):
                header_match = line_matches[header_index]
                row_matches = [header_match, *line_matches[header_index + 2 :]]
                headers, *rows = (_split_pipe_row(text, row_match) for row_match in row_matches)
                yield Table(header_match.start(), line_matches[-1].end(), _attach_headers(headers, rows))
                break
    for table_match in _HTML_TABLE_PATTERN.finditer(text):
        row_matches = list(_HTML_ROW_PATTERN.finditer(text, *table_match.span()))
        rows = [_find_cells(_HTML_CELL_PATTERN, text, *row_match.span()) for row_match in row_matches]
        if rows:
            headers = rows.pop(0) if "<td" not in row_matches[0][0].lower() else []
            yield Table(row_matches[0].start(), table_match.end(), _attach_headers(headers, rows))


def _split_pipe_row(text: str, row_match: re.Match[str]) -> list[TextRange]:
    start_offset = row_match.end() - len(row_match[0].lstrip().removeprefix("|"))
    return _find_cells(_PIPE_CELL_PATTERN, text, start_offset, row_match.end())


def _find_cells(cell_pattern: re.Pattern[str], text: str, start_offset: int, end_offset: int) -> list[TextRange]:
    cells = []
    for cell_match in cell_pattern.finditer(text, start_offset, end_offset):
        cell_text = cell_match[1].strip()
        cell_start = cell_match.end(1) - len(cell_match[1].lstrip())
        cells.append(TextRange(cell_text, cell_start, cell_start + len(cell_text)))
    return cells


def _attach_headers(headers: list[TextRange], rows: list[list[TextRange]]) -> list[list[tuple[str, TextRange]]]:
    header_by_column = {column_index: header.text for column_index, header in enumerate(headers)}
    labeled_rows = []
    for row in rows:
        labeled_cells = [
            (header_by_column.get(column_index, ""), cell)
            for column_index, cell in enumerate(row)
            if cell.text.strip("-–—:")
        ]
        if labeled_cells and labeled_cells[0][1].text.isdigit() and labeled_cells[0][0].lower() in _ROW_NUMBER_HEADERS:
            del labeled_cells[0]
        if labeled_cells:
            labeled_rows.append(labeled_cells)
    return labeled_rows
