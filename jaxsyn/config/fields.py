"""Dataclass fields with constraints, and the parsing and validation of their values."""

import dataclasses
import math
import typing
from collections.abc import Callable
from typing import Any

from jaxsyn.errors import UserError

_BOOLEAN_LITERALS = {"true": True, "1": True, "false": False, "0": False}
_TYPE_DESCRIPTIONS = {
    int: "an integer",
    float: "a finite number",
    str: "a string",
    bool: "true or false",
    tuple: "a comma-separated list",
}


def define_constrained_field(default_value: Any, is_valid: Callable[[Any], bool], constraint_description: str) -> Any:
    """Returns a field whose values must satisfy `is_valid`. `constraint_description` follows "must be" in errors."""
    return dataclasses.field(
        default=default_value, metadata={"is_valid": is_valid, "description": constraint_description}
    )


def define_choice_field(*choices: str) -> Any:
    """Returns a field that accepts one of `choices` and defaults to `choices[0]`."""
    return define_constrained_field(
        choices[0], lambda field_value: field_value in choices, f"one of {', '.join(choices)}"
    )


def define_bounded_field(default_value: float | None, minimum: float, maximum: float = math.inf) -> Any:
    """Returns a field that accepts a number in [minimum, maximum]."""
    constraint_description = f"{minimum:,} or more" if maximum == math.inf else f"from {minimum:,} to {maximum:,}"
    return define_constrained_field(
        default_value, lambda field_value: minimum <= field_value <= maximum, constraint_description
    )


def define_positive_field(default_value: float | None) -> Any:
    """Returns a field that accepts a number above 0."""
    return define_constrained_field(default_value, lambda field_value: field_value > 0, "above 0")


def define_fraction_field(default_value: float, upper_bound: float = 1) -> Any:
    """Returns a field that accepts a number in [0, upper_bound)."""
    return define_constrained_field(
        default_value, lambda field_value: 0 <= field_value < upper_bound, f"at least 0 and below {upper_bound}"
    )


def parse_value(config_key: str, field: dataclasses.Field, raw_value: Any) -> Any:
    """Converts `raw_value` to the type of `field`, and checks the field's constraint.

    Args:
        config_key: The dotted config key, for error messages.
        field: A field of type bool, int, float or str, optionally `| None`, or of type `tuple[str, ...]`.
        raw_value: A Python value or a command-line string. For an optional field, "auto" is equivalent to None.

    Raises:
        UserError: If `raw_value` has the wrong type or violates the constraint.
    """
    member_types = typing.get_args(field.type) or (field.type,)
    if type(None) in member_types and raw_value in (None, "auto"):
        return None
    value_type: Any = tuple if typing.get_origin(field.type) is tuple else member_types[0]
    try:
        parsed_value = _convert_value(raw_value, value_type)
    except (ValueError, TypeError, AttributeError, KeyError, OverflowError):
        raise UserError(f"{config_key} must be {_TYPE_DESCRIPTIONS[value_type]}, not {raw_value!r}") from None
    if field.metadata and not field.metadata["is_valid"](parsed_value):
        raise UserError(f"{config_key} must be {field.metadata['description']}, not {raw_value!r}")
    return parsed_value


def _convert_value(raw_value: Any, value_type: type) -> Any:
    if value_type is tuple:
        list_elements = raw_value.split(",") if isinstance(raw_value, str) else raw_value
        return tuple(filter(None, map(str.strip, list_elements)))
    if value_type is bool:
        return _BOOLEAN_LITERALS[str(raw_value).lower()]
    if value_type is str:
        return raw_value if isinstance(raw_value, str) else raw_value.__fspath__()
    number = float(raw_value)  # so that "1e3" is a valid integer
    if not math.isfinite(number) or value_type(number) != number:
        raise ValueError(f"raw_value={raw_value!r} is not a finite {value_type.__name__}")
    return value_type(number)
