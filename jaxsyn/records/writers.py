"""Atomic, constant-memory writers of rows for each format that jaxsyn reads."""

import contextlib
import csv
import gzip
import io
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from jaxsyn.errors import UserError
from jaxsyn.records import sources
from jaxsyn.records.cell_escaping import to_csv_cell, to_xlsx_cell
from jaxsyn.storage import atomic_write, paths
from jaxsyn.storage.json_encoding import to_json

_MAX_XLSX_CELL_CHARACTERS = 32_767
_MAX_XLSX_ROWS = 1_048_575  # excluding the header
_MAX_XLSX_EXACT_INTEGER = 10**15 - 1  # Excel stores 15 significant digits
_PARQUET_BATCH_SIZE = 2048

Rows = Iterable[Mapping[str, Any]]


def write_records(output_path: str | Path, rows: Rows) -> None:
    """Atomically writes `rows` in the format of the extension of `output_path`.

    CSV, TSV and xlsx cells store lists and dictionaries as JSON text.
    """
    output_path = check_output_path(output_path)
    file_format = sources.get_file_format(output_path)
    with atomic_write.open_file(output_path) as output_file:
        if file_format in ("jsonl", "json"):
            json_fragments = (
                (f"{to_json(row)}\n" for row in rows) if file_format == "jsonl" else _encode_json_list(rows)
            )
            with _open_text_stream(output_file, output_path) as text_stream:
                text_stream.writelines(json_fragments)
            return
        with tempfile.TemporaryFile("w+", encoding="utf-8", dir=output_path.parent) as spool_file:
            table = _SpooledTable(rows, spool_file)
            if file_format == "parquet":
                _write_parquet(output_file, table)
            elif file_format == "xlsx":
                _write_xlsx(output_file, output_path, table)
            else:
                _write_delimited(output_file, output_path, table, delimiter="\t" if file_format == "tsv" else ",")


def check_output_path(output_path: str | Path, input_sources: Sequence[str | Path] = ()) -> Path:
    """Validates `output_path`, and returns the path with "~" expanded.

    Raises:
        UserError: If `output_path` is a directory, has an unsupported extension, or equals or is inside an element of
            `input_sources`.
    """
    output_path = Path(output_path).expanduser()
    if output_path.is_dir():
        raise UserError(f"{output_path} is a directory; the output must be a file")
    paths.check_parent_directories(output_path)
    if not sources.get_file_format(output_path):
        raise UserError(f"{output_path}: not a format that jaxsyn writes; {sources.FORMAT_HINT}")
    for input_source in input_sources:
        input_path = Path(input_source).expanduser()
        if input_path.is_dir() and output_path.resolve().is_relative_to(input_path.resolve()):
            raise UserError(
                f"{output_path} is inside the input directory {input_path} and would be read as input; "
                "choose another output"
            )
        if input_path.is_file() and output_path.exists() and output_path.samefile(input_path):
            raise UserError(f"{output_path} is the input file {input_path}; choose another output")
    return output_path


class _SpooledTable:
    """Rows buffered in a temporary file, because the header is written first and any row can add a column."""

    def __init__(self, rows: Rows, spool_file: IO[str]) -> None:
        self._spool_file = spool_file
        column_names: dict[str, None] = {}
        for row in rows:
            column_names |= dict.fromkeys(row)
            spool_file.write(f"{to_json(row)}\n")
        self.column_names = list(column_names)

    def __iter__(self) -> Iterator[list[Any]]:
        """Yields each row's values in the order of `column_names`, with None for a missing value."""
        self._spool_file.seek(0)
        for row in map(json.loads, self._spool_file):
            yield [row.get(column_name) for column_name in self.column_names]

    def read_column_batches(self) -> Iterator[dict[str, Sequence[Any]]]:
        """Yields the values of up to `_PARQUET_BATCH_SIZE` rows at a time, by column name."""
        rows = iter(self)
        while batch_rows := list(itertools.islice(rows, _PARQUET_BATCH_SIZE)):
            yield dict(zip(self.column_names, zip(*batch_rows, strict=True), strict=True))


def _encode_json_list(rows: Rows) -> Iterator[str]:
    yield "["
    for row_index, row in enumerate(rows):
        yield f"{',' if row_index else ''}\n{to_json(row)}"
    yield "\n]\n"


@contextlib.contextmanager
def _open_text_stream(output_file: IO[bytes], output_path: Path) -> Iterator[IO[str]]:
    """Yields a UTF-8 stream that writes to `output_file`, through gzip if `output_path` ends with ".gz"."""
    with contextlib.ExitStack() as exit_stack:
        binary_stream: Any = output_file
        if output_path.suffix.lower() == ".gz":
            binary_stream = exit_stack.enter_context(
                gzip.GzipFile("", "wb", compresslevel=6, fileobj=output_file, mtime=0)
            )
        text_stream = io.TextIOWrapper(binary_stream, encoding="utf-8", newline="")
        exit_stack.callback(text_stream.detach)  # flushes without closing `output_file`
        yield text_stream


def _encode_cell(cell_value: Any, escape_text: Callable[[str], str]) -> Any:
    if isinstance(cell_value, list | dict):
        cell_value = to_json(cell_value)
    return escape_text(cell_value) if isinstance(cell_value, str) else cell_value


def _write_delimited(output_file: IO[bytes], output_path: Path, table: _SpooledTable, *, delimiter: str) -> None:
    with _open_text_stream(output_file, output_path) as text_stream:
        # All text is quoted because some spreadsheet programs also split unquoted text at semicolons.
        writer = csv.writer(text_stream, delimiter=delimiter, quoting=csv.QUOTE_NONNUMERIC)
        for row_values in itertools.chain([table.column_names], table):
            writer.writerow([_encode_cell(cell_value, to_csv_cell) for cell_value in row_values])


def _write_xlsx(output_file: IO[bytes], output_path: Path, table: _SpooledTable) -> None:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    _check_xlsx_limits(output_path, table)
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("rows")
    sheet.freeze_panes = "A2"

    def make_cell(cell_value: Any) -> Any:
        if isinstance(cell_value, int) and abs(cell_value) > _MAX_XLSX_EXACT_INTEGER:
            cell_value = str(cell_value)
        cell_value = _encode_cell(cell_value, to_xlsx_cell)
        if not isinstance(cell_value, str):
            return cell_value
        cell = WriteOnlyCell(sheet, cell_value)
        cell.data_type = "s"  # otherwise openpyxl stores text that starts with "=" as a formula
        return cell

    for row_values in itertools.chain([table.column_names], table):
        sheet.append([make_cell(cell_value) for cell_value in row_values])
    workbook.save(output_file)


def _check_xlsx_limits(output_path: Path, table: _SpooledTable) -> None:
    """Raises `UserError` if `table` exceeds `_MAX_XLSX_ROWS` or a cell exceeds `_MAX_XLSX_CELL_CHARACTERS`.

    openpyxl would truncate such a cell without an error.
    """
    for row_number, row_values in enumerate(table, 1):
        if row_number > _MAX_XLSX_ROWS:
            raise UserError(f"{output_path}: the output exceeds Excel's limit of {_MAX_XLSX_ROWS:,} rows")
        for column_name, cell_value in zip(table.column_names, row_values, strict=True):
            if len(str(_encode_cell(cell_value, to_xlsx_cell))) > _MAX_XLSX_CELL_CHARACTERS:
                raise UserError(
                    f"{output_path}: {column_name!r} of row {row_number} exceeds Excel's limit of "
                    f"{_MAX_XLSX_CELL_CHARACTERS:,} characters"
                )


def _write_parquet(output_file: IO[bytes], table: _SpooledTable) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    column_types = _infer_arrow_types(table)
    text_columns = [column_name for column_name in table.column_names if column_name not in column_types]
    schema = pa.schema({column_name: column_types.get(column_name, pa.string()) for column_name in table.column_names})
    with pyarrow.parquet.ParquetWriter(output_file, schema) as writer:
        for batch in table.read_column_batches():
            for column_name in text_columns:
                batch[column_name] = [
                    cell_value if isinstance(cell_value, str | None) else to_json(cell_value)
                    for cell_value in batch[column_name]
                ]
            writer.write_table(
                pa.table(
                    {column_name: list(column_values) for column_name, column_values in batch.items()}, schema=schema
                )
            )


def _infer_arrow_types(table: _SpooledTable) -> dict[str, Any]:
    """Returns the Arrow type of each column, omitting the columns whose values have no common Parquet type."""
    import pyarrow as pa

    column_types = dict.fromkeys(table.column_names, pa.null())
    for batch in table.read_column_batches():
        for column_name, column_type in list(column_types.items()):
            try:
                batch_type = pa.array(batch[column_name]).type
                schemas = [pa.schema({column_name: column_type}), pa.schema({column_name: batch_type})]
                column_types[column_name] = pa.unify_schemas(schemas, promote_options="permissive").types[0]
            except (pa.ArrowException, OverflowError):
                del column_types[column_name]
    # Parquet cannot store a struct that has no fields.
    return {
        column_name: column_type
        for column_name, column_type in column_types.items()
        if "struct<>" not in str(column_type)
    }
