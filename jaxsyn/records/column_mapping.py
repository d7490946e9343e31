"""Parsing and application of `--columns`, which maps jaxsyn's fields to the user's columns."""

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.records.column_names import FIELD_NAMES, IGNORE_FIELD
from jaxsyn.records.record import Record, preserve_conflicting_column


def parse_columns(mapping_specs: Sequence[str]) -> dict[str, str]:
    """Parses the items of `--columns=context=Body,query=Question` into a mapping from field to column."""
    column_mapping: dict[str, str] = {}
    for mapping_spec in mapping_specs:
        field_name, _, column_name = (spec_part.strip() for spec_part in mapping_spec.partition("="))
        field_name = field_name.lower()
        if not field_name or not column_name:
            raise UserError(f"--columns: {mapping_spec!r} is not FIELD=YOUR_COLUMN, as in --columns=context=Body")
        if field_name in column_mapping:
            raise UserError(f"--columns: {field_name!r} is mapped twice; remove the duplicate mapping")
        if field_name not in FIELD_NAMES and (
            similar_fields := difflib.get_close_matches(field_name, FIELD_NAMES, n=1, cutoff=0.8)
        ):
            raise UserError(f"--columns: there is no field {field_name!r}; did you mean {similar_fields[0]!r}?")
        column_mapping[field_name] = column_name
    return column_mapping


def apply_column_mapping(record: Record, column_mapping: Mapping[str, str], *, require_columns: bool) -> None:
    """Copies columns of `record` to fields, in place. An overwritten value is preserved as FIELD_original.

    Args:
        record: The record to modify.
        column_mapping: The column of each field. "Title+Body" joins two columns.
        require_columns: Whether a missing column raises `UserError` instead of being skipped.
    """
    record.column_mapping = column_mapping
    field_values = {}
    for field_name, column_expression in column_mapping.items():
        column_keys = _resolve_keys(record, column_expression, require_columns=require_columns)
        record.mapped_columns |= dict.fromkeys(column_keys, field_name)
        if column_keys and field_name != IGNORE_FIELD:
            field_values[field_name] = (
                record[column_keys[0]] if len(column_keys) == 1 else _join_columns(record, column_keys)
            )
    for field_name, field_value in field_values.items():
        if record.get(field_name, field_value) != field_value:
            original_key = preserve_conflicting_column(record, field_name, record[field_name])
            record.mapped_columns[original_key] = record.mapped_columns.get(field_name, IGNORE_FIELD)
        record[field_name] = field_value
        record.mapped_columns.pop(field_name, None)


def _resolve_keys(record: Record, column_expression: str, *, require_columns: bool) -> list[str]:
    """Returns the keys of `record` that `column_expression` references."""
    is_single_column = record.find_column(column_expression)  # a column name can contain "+"
    column_names = [column_expression] if is_single_column else column_expression.split("+")
    column_keys = []
    for column_name in column_names:
        column_key = column_name if column_name in record else record.find_column(column_name)
        if column_key:
            column_keys.append(column_key)
        elif require_columns:
            raise UserError(
                f"{record.source_location}: --columns names {column_name!r}, "
                f"but the columns are {record.format_column_names()}"
            )
    return column_keys


def _join_columns(record: Record, column_keys: Sequence[str]) -> Any:
    """Returns the non-empty values joined by a blank line, or as one list if any value is not a string."""
    cell_values = [record[column_key] for column_key in column_keys if record.has_value(column_key)]
    if all(isinstance(cell_value, str) for cell_value in cell_values):
        return "\n\n".join(cell_values)
    return [
        list_element
        for cell_value in cell_values
        for list_element in (cell_value if isinstance(cell_value, list) else [cell_value])
    ]
