"""Tests of the accessors of `Record`."""

import pytest

from jaxsyn.errors import UserError
from jaxsyn.records.record import Record


def test_get_text_rejects_non_string_value():
    with pytest.raises(UserError, match="a:3: 'query' must be text, but is null"):
        Record({"query": None}, "a:3").get_text("query")


def test_merge_fields_preserves_overwritten_values():
    merged_fields = Record({"response": "b", "response_original": "a"}).merge_fields({"response": "c"})
    assert merged_fields == {"response": "c", "response_original": "a", "response_original_original": "b"}
