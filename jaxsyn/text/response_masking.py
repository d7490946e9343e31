"""Masking of the parts of a response whose words and numbers a document does not have to contain."""

import functools
import re

from jaxsyn.text.json_fields import find_json_blocks
from jaxsyn.text.markup import mask_citations, mask_string_escapes
from jaxsyn.text.tables import find_tables

# Matches references to the prompt or to the response ("passage 2", "100 words", "JSON format"), to the model itself,
# and to the conventional scale of a star rating.
_META_REFERENCE_PATTERN = re.compile(
    r"\b(?:passage|document|source|context|paragraph|step|option|method|question|крок|уривок)s? ?#?\d{1,2}\b"
    r"(?:(?:,? and |, | ?& ?| or |-)\d{1,2}\b){0,10}"
    r"|\[\d{1,2}\]|\b\d{1,3}[ -]words?\b|\bword count: \d+"
    r"|\b(?:two|three|four|five|\d)(?: \w+)? (?:passages|paragraphs)\b"
    r"|\b(?:following|these|here are)(?: the)? (?:two|three|four|five|\d)(?: \w+)? (?:steps|points|sections)\b"
    r"|\b(?:json|csv|xml|yaml|markdown)(?= (?:format|data|object)\b)|(?<= out of )(?:5|five)(?= stars\b)"
    r"|\bas an AI(?: language model| assistant)?\b",
    re.IGNORECASE,
)
_LIST_NUMBER_PATTERN = re.compile(
    r"(?<!\S)\((\d{1,2})\)|(?<!\S)(\d{1,2})\)|(?:^|(?<=[:.;] ))(\d{1,2})\.(?= )", re.MULTILINE
)


@functools.lru_cache(maxsize=1)  # the built-in judge and its exact checks mask the same response
def mask_non_content(response: str) -> str:
    """Returns `response` without JSON keys, table headers, citations, list numbers and references such as "passage 2".

    Offsets are preserved.
    """
    return _mask_meta_references(mask_citations(_mask_structure(response)))


def _mask_structure(response: str) -> str:
    """Returns `response` with "|" instead of JSON keys and syntax and of table headers, preserving offsets."""
    characters = list(response)
    for table in find_tables(response):
        characters[table.start : table.end] = "|" * (table.end - table.start)
        for _, cell in (labeled_cell for row in table.rows for labeled_cell in row):
            characters[cell.start : cell.end] = cell.text
    for block in find_json_blocks(response):
        characters[block.start : block.end] = "|" * (block.end - block.start)
        for field in block.fields:
            value = response[field.value_start : field.end]
            if field.is_metadata or value.isalpha():  # true, false or null
                continue
            is_string = value[0] in "\"'"
            characters[field.value_start : field.end] = f"|{mask_string_escapes(value[1:-1])}\n" if is_string else value
    return "".join(characters)


def _mask_meta_references(response: str) -> str:
    """Returns `response` with spaces instead of list numbers and references ("passage 2"), preserving offsets."""
    previous_list_number = 0

    def mask_list_number(number_match: re.Match[str]) -> str:
        nonlocal previous_list_number
        list_number = int(number_match[number_match.lastindex or 0])
        if list_number not in (1, previous_list_number + 1):  # not a list item, as in "Age: 59. ..."
            return number_match[0]
        previous_list_number = list_number
        return " " * len(number_match[0])

    masked_response = _META_REFERENCE_PATTERN.sub(lambda reference_match: " " * len(reference_match[0]), response)
    return _LIST_NUMBER_PATTERN.sub(mask_list_number, masked_response)
