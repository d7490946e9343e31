"""Conversion of JSON, tables and markup to plain text, with one line per record."""

import itertools
import re
from collections.abc import Iterable, Iterator

from jaxsyn.text.json_fields import JsonBlock, JsonField, find_json_blocks
from jaxsyn.text.markup import mask_markup, mask_string_escapes, remove_padding
from jaxsyn.text.tables import Table, find_tables

MAX_LABEL_LENGTH = 200  # a label is repeated for each of its values, so this limit keeps the output linear
_MAX_SUBJECT_LENGTH = 100
_MAX_LINE_LENGTH = 300  # a longer record continues on a new line
_TEXT_BY_LITERAL = {"true": "yes", "false": "no", "null": "unknown", "none": "unknown"}
_CAMEL_CASE_PATTERN = re.compile(r"(?<=[a-z]{2})[A-Z](?=[a-z])")
_NAME_KEY_PATTERN = re.compile(r"(?:name|title|назва|ім'я)$", re.IGNORECASE)


def convert_to_plain_text(context: str) -> str:
    """Returns `context` without markup, and with "key: value; key: value" lines instead of JSON and table rows.

    Text that has no markup is returned unchanged.
    """
    # The second pass converts JSON that was serialized into a string of other JSON.
    for _ in range(2):
        blocks = find_json_blocks(context)
        context = _replace_blocks(context, [(block, _format_json_block(context, block)) for block in blocks])
    context = _replace_blocks(context, [(table, _format_table(table)) for table in find_tables(context)])
    return remove_padding(mask_markup(context))


def format_labeled_value(label: str, value: str) -> str:
    """Returns "label: value", or `value` if `label` is empty."""
    return f"{label[:MAX_LABEL_LENGTH]}: {value}" if label else value


def format_keys(field: JsonField) -> str:
    """Returns the keys of `field` as words: ("patient", "birth_date") becomes "patient birth date"."""
    keys = remove_padding(mask_string_escapes(" ".join(field.keys)))
    return _CAMEL_CASE_PATTERN.sub(lambda letter_match: f" {letter_match[0].lower()}", keys.replace("_", " "))


def format_field(text: str, field: JsonField) -> str:
    """Returns the "keys: value" form of `field`, which is a field of `text`."""
    return format_labeled_value(format_keys(field), _format_value(text, field))


def find_subject_fields(block: JsonBlock) -> list[list[JsonField]]:
    """Returns for each field of `block` the fields that identify its enclosing records, outermost first.

    A record is identified by its first field with a key such as "name", or by its first field if it is in an array.
    """
    candidates = [
        field
        for field in reversed(block.fields)
        if not field.is_metadata and field.start < field.value_start and field.end - field.start <= _MAX_SUBJECT_LENGTH
    ]
    first_fields = {field.record_starts[-1]: field for field in candidates if len(field.record_starts) > 1}
    name_fields = {field.record_starts[-1]: field for field in candidates if _NAME_KEY_PATTERN.search(field.keys[-1])}
    subject_by_record = first_fields | name_fields
    return [list(filter(None, map(subject_by_record.get, field.record_starts))) for field in block.fields]


def _format_value(text: str, field: JsonField) -> str:
    value = text[field.value_start : field.end]
    if value[0] in "\"'":
        return remove_padding(mask_string_escapes(value[1:-1]))
    return _TEXT_BY_LITERAL.get(value.lower(), value)


def _format_json_block(text: str, block: JsonBlock) -> Iterator[str]:
    fields_and_subjects = zip(block.fields, find_subject_fields(block), strict=True)
    for (_, subjects), record in itertools.groupby(fields_and_subjects, lambda pair: (pair[0].record_starts, pair[1])):
        entries = []
        for label, fields in itertools.groupby((field for field, _ in record if field not in subjects), format_keys):
            values = [_format_value(text, field) for field in fields]
            if sum(map(len, values)) <= _MAX_LINE_LENGTH:
                values = [", ".join(values)]
            entries += [format_labeled_value(label, value) for value in values]
        yield from _join_entries("; ".join(format_field(text, subject) for subject in subjects), entries)


def _format_table(table: Table) -> Iterator[str]:
    for row in table.rows:
        subject, *entries = (format_labeled_value(header, cell.text) for header, cell in row)
        yield from _join_entries(subject, entries)


def _join_entries(subject: str, entries: list[str]) -> Iterator[str]:
    """Yields the `entries` of one record, joined into lines that each start with `subject`."""
    line = subject
    for entry_index, entry in enumerate(entries):
        if entry_index and (line.endswith(".") or len(line) + len(entry) > _MAX_LINE_LENGTH):
            yield line
            line = subject[:MAX_LABEL_LENGTH]
        line = f"{line}; {entry}" if line else entry
    yield line


def _replace_blocks(text: str, replacements: list[tuple[JsonBlock | Table, Iterable[str]]]) -> str:
    """Returns `text` with each block replaced by its lines. A block that starts inside another is ignored."""
    segments = []
    end_offset = 0
    for block, lines in sorted(replacements, key=lambda replacement: replacement[0].start):
        if block.start >= end_offset:
            segments += [text[end_offset : block.start].strip(), *lines]
            end_offset = block.end
    if not segments:
        return text
    return "\n".join(filter(None, [*segments, text[end_offset:].strip()]))
