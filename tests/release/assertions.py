"""Compares JSON values with the JSON values that release 0.1 wrote."""

import math
from pathlib import Path


def assert_json_compatible(actual, expected, json_path="value"):
    """Checks that `actual` equals `expected` recursively, except that `actual` may have additional keys.

    Floats may differ by float32 rounding. In strings, paths under the working directory are compared as relative paths.
    """
    if isinstance(expected, dict):
        assert isinstance(actual, dict), f"{json_path} is {actual!r}, expected an object"
        for key, expected_value in expected.items():
            assert key in actual, f"{json_path} has no key {key!r}; its keys are {list(actual)}"
            assert_json_compatible(actual[key], expected_value, f"{json_path}[{key!r}]")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), f"{json_path} is {actual!r}, expected {expected!r}"
        for element_index, expected_value in enumerate(expected):
            assert_json_compatible(actual[element_index], expected_value, f"{json_path}[{element_index}]")
    elif isinstance(expected, float) and isinstance(actual, int | float):
        is_close = math.isclose(actual, expected, rel_tol=1e-4, abs_tol=1e-5)
        assert is_close, f"{json_path} is {actual!r}, expected {expected!r}"
    else:
        actual = actual.replace(f"{Path.cwd()}/", "") if isinstance(actual, str) else actual
        assert actual == expected, f"{json_path} is {actual!r}, expected {expected!r}"
