"""The entry point for reading records from a file, a directory or a Hugging Face hub dataset."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.records import column_mapping, delimited_files, json_files, sources, tables
from jaxsyn.records.column_names import FIELD_NAMES, HEADER_NAMES, IGNORE_FIELD, FieldPredicate, normalize_name
from jaxsyn.records.record import Record, truncate_repr


def read_records(
    source: str | Path,
    *,
    columns: Mapping[str, str] | None = None,
    required: Sequence[str] = (),
    split: str = "train",
) -> Iterator[Record]:
    """Returns a lazy iterator over the rows of `source`.

    Columns that match `FIELD_NAMES` or `required`, ignoring case and whitespace, are renamed to the field's name. Other
    columns keep their names.

    Args:
        source: A file, a directory of files, or a hub dataset ID.
        columns: The column to copy to each field, such as `{"context": "Body"}`. "Title+Body" joins two columns.
        required: The fields that every row must have.
        split: The split of a hub dataset, or of a directory whose files are named by split.

    Raises:
        UserError: Immediately if a local source does not exist, and during iteration if a row is invalid.
    """
    columns = dict(columns or {})
    field_names = [field_name for field_name in (*FIELD_NAMES, *required, *columns) if field_name != IGNORE_FIELD]
    fields_by_normalized_name = {normalize_name(field_name): field_name for field_name in field_names}
    header_names = {normalize_name(column_name) for column_name in (*field_names, *HEADER_NAMES, *columns.values())}

    def is_field(column_name: str) -> bool:
        return normalize_name(column_name) in header_names

    if hub_dataset := sources.parse_hub_dataset(source):
        rows = hub_dataset.read_rows(split)
    else:
        file_paths = sources.list_data_files(source, split)
        rows = (row for file_path in file_paths for row in _read_file_rows(file_path, is_field))

    def generate_records() -> Iterator[Record]:
        is_first_row = True
        for source_location, row in rows:
            record = _make_record(row, source_location, fields_by_normalized_name)
            if columns:
                column_mapping.apply_column_mapping(record, columns, require_columns=is_first_row)
            for field_name in required:
                if field_name not in record:
                    raise record.make_missing_column_error(repr(field_name), field_name)
            is_first_row = False
            yield record
        if is_first_row:
            raise UserError(f"{source}: no rows to read")

    return generate_records()


def _read_file_rows(file_path: Path, is_field: FieldPredicate) -> Iterator[tuple[str, Any]]:
    match sources.get_file_format(file_path):
        case "jsonl":
            return json_files.read_jsonl_rows(file_path)
        case "json":
            return json_files.read_json_rows(file_path, is_field)
        case "parquet":
            return tables.read_parquet_rows(file_path)
        case "xlsx":
            return tables.read_xlsx_rows(file_path, is_field)
        case "tsv":
            return delimited_files.read_delimited_rows(file_path, is_field, "\t")
        case _:
            return delimited_files.read_delimited_rows(file_path, is_field, ",")


def _make_record(row: Any, source_location: str, fields_by_normalized_name: Mapping[str, str]) -> Record:
    """Returns `row` as a record, with each key that matches a field renamed to that field."""
    if not isinstance(row, dict):
        raise UserError(
            f'{source_location}: a row must be an object such as {{"prompt": "..."}}, not {truncate_repr(row)}'
        )
    record = Record(source_location=source_location)
    for column_name, cell_value in row.items():
        # A leading or trailing underscore marks a private column: `_context` is not the field `context`.
        is_private = column_name.startswith("_") or column_name.endswith("_")
        field_name = (
            column_name if is_private else fields_by_normalized_name.get(normalize_name(column_name), column_name)
        )
        if field_name in record:
            raise UserError(f"{source_location}: two columns match the field {field_name!r}; rename one column")
        record[field_name] = cell_value
    return record
