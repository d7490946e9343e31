"""Reversible escaping of formulas and control characters in spreadsheet cells."""

import re

# The pattern includes leading apostrophes so that text that starts with an apostrophe also round-trips.
_FORMULA_PATTERN = re.compile(r"'*(\s*[=+\-@＝＋－＠]|[\t\r\n])")
_NUMBER_PATTERN = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?")
_XML_UNSAFE_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
_XML_ESCAPE_PATTERN = re.compile(r"_x((?![dD][89a-fA-F])[0-9A-Fa-f]{4})_")


def to_csv_cell(cell_text: str) -> str:
    """Prefixes `cell_text` with an apostrophe if a spreadsheet program would evaluate the text as a formula."""
    return f"'{cell_text}" if _is_formula(cell_text) else cell_text


def from_csv_cell(escaped_text: str) -> str:
    """Removes the apostrophe that `to_csv_cell` adds."""
    return escaped_text[1:] if escaped_text.startswith("'") and _is_formula(escaped_text[1:]) else escaped_text


def to_xlsx_cell(cell_text: str) -> str:
    """Encodes control characters in Excel's `_x000D_` notation."""
    return _XML_UNSAFE_PATTERN.sub(lambda match: f"_x{ord(match[0]):04X}_", cell_text)


def from_xlsx_cell(escaped_text: str) -> str:
    """Decodes Excel's `_x000D_` notation."""
    return _XML_ESCAPE_PATTERN.sub(lambda match: chr(int(match[1], 16)), escaped_text)


def _is_formula(cell_text: str) -> bool:
    return bool(_FORMULA_PATTERN.match(cell_text)) and not _NUMBER_PATTERN.fullmatch(cell_text)
