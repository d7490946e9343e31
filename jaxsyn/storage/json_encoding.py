"""JSON serialization of dataclasses, sets, NumPy values and non-finite floats."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any


def to_json(value: Any, indent: int | None = None) -> str:
    """Serializes `value` as standard JSON: NaN and infinity become null, and non-ASCII characters are not escaped."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, indent=indent, default=_to_serializable)
    except ValueError:
        nonstandard_json = json.dumps(value, default=_to_serializable)
        finite_value = json.loads(nonstandard_json, parse_constant=lambda _: None)
        return json.dumps(finite_value, ensure_ascii=False, indent=indent)


def _to_serializable(value: Any) -> Any:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    if hasattr(value, "tolist"):  # NumPy arrays and scalars
        return value.tolist()
    return str(value)  # dates, decimals and paths
