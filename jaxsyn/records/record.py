"""One input row with its source location, and accessors whose error messages include that location."""

from collections.abc import Mapping
from typing import Any

from jaxsyn.errors import UserError
from jaxsyn.records.column_names import normalize_name

_MAX_COLUMN_LIST_LENGTH = 300


class Record(dict[str, Any]):
    """A row's values by column name.

    Attributes:
        source_location: The row's location for error messages, such as "rows.csv:2".
        column_mapping: The `--columns` mapping that was applied, from field to column.
        mapped_columns: The field of each column that `column_mapping` references.
    """

    def __init__(self, values_by_column: Any = (), source_location: str = "row") -> None:
        super().__init__(values_by_column)
        self.source_location = source_location
        self.column_mapping: Mapping[str, str] = {}
        self.mapped_columns: dict[str, str] = {}

    def get_text(self, field_name: str) -> str:
        """Returns the value of `field_name`, and raises `UserError` if the value is missing or not a string."""
        if field_name not in self:
            raise self.make_missing_column_error(repr(field_name), field_name)
        field_value = self[field_name]
        if not isinstance(field_value, str):
            value_description = "null" if field_value is None else truncate_repr(field_value)
            raise UserError(f"{self.source_location}: {field_name!r} must be text, but is {value_description}")
        return field_value

    def get_nonblank_text(self, field_name: str) -> str:
        """Returns `get_text(field_name)`, and raises `UserError` if the text contains only whitespace."""
        field_text = self.get_text(field_name)
        if not field_text.strip():
            raise UserError(f"{self.source_location}: {field_name!r} is empty")
        return field_text

    def has_value(self, field_name: str) -> bool:
        """Returns whether `field_name` is present and non-empty. Table formats store a missing value as empty."""
        field_value = self.get(field_name)
        return bool(field_value.strip()) if isinstance(field_value, str) else field_value not in (None, [])

    def merge_fields(self, field_values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a copy of the row with `field_values` added. An overwritten column is preserved as NAME_original."""
        row = dict(self)
        for field_name in field_values:
            if field_name in self:
                preserve_conflicting_column(row, field_name, self[field_name])
        return row | dict(field_values)

    def find_column(self, *candidate_names: str) -> str | None:
        """Returns the key that matches the earliest of `candidate_names` after normalization, or None."""
        keys_by_normalized_name = {normalize_name(column_key): column_key for column_key in self}
        for normalized_name in map(normalize_name, candidate_names):
            if normalized_name in keys_by_normalized_name:
                return keys_by_normalized_name[normalized_name]
        return None

    def format_column_names(self) -> str:
        """Returns the list of column names, truncated for an error message."""
        return truncate_repr(list(self), _MAX_COLUMN_LIST_LENGTH)

    def make_missing_column_error(self, column_description: str, field_name: str) -> UserError:
        """Returns an error that reports `column_description` as missing and recommends mapping `field_name`."""
        return UserError(
            f"{self.source_location}: no {column_description} among the columns {self.format_column_names()}; "
            f"rename your column, or map it with --columns={field_name}=YOUR_COLUMN"
        )


def preserve_conflicting_column(row: dict[str, Any], column_name: str, original_value: Any) -> str:
    """Stores `original_value` in `row` as NAME_original, repeating the suffix if necessary, and returns the key."""
    original_key = f"{column_name}_original"
    while original_key in row:
        original_key += "_original"
    row[original_key] = original_value
    return original_key


def truncate_repr(value: Any, max_length: int = 60) -> str:
    """Returns `repr(value)`, truncated to `max_length` characters and an ellipsis if the text is longer."""
    value_repr = repr(value)
    return value_repr if len(value_repr) <= max_length else f"{value_repr[:max_length]}..."
