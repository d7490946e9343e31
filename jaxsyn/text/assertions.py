"""Splitting of a response into assertions: plain sentences that a document must support."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxsyn.text.clauses import find_factual_clauses, remove_attributions
from jaxsyn.text.headings import compute_heading_length
from jaxsyn.text.json_fields import JsonBlock, find_json_blocks
from jaxsyn.text.lexicon import has_known_name
from jaxsyn.text.markup import (
    CONTINUATION,
    PADDING,
    SOURCE_NOUN,
    mask_citations,
    mask_markup,
    mask_string_escapes,
    remove_padding,
)
from jaxsyn.text.normalization import TextRange, split_sentences
from jaxsyn.text.plain_text import (
    MAX_LABEL_LENGTH,
    find_subject_fields,
    format_field,
    format_keys,
    format_labeled_value,
)
from jaxsyn.text.refusals import is_refusal_clause
from jaxsyn.text.tables import Table, find_tables

_MAX_FRAGMENT_WORDS = 5  # a sentence of at most this many words needs its label
_MAX_LABEL_COUNT = 3
_MAX_ROW_LENGTH = 600  # a longer table row is split into sentences, because an encoder would truncate it
_HEADING_DEPTH = 0
_PARAGRAPH_DEPTH = 1
_LIST_DEPTH = 2  # the depth of an unindented list item
_HEADING_PATTERN = re.compile(r"#{1,6} |<h[1-6]>[^<>]*+</h[1-6]>[ \r]*+$", re.MULTILINE)
_LIST_ITEM_PATTERN = re.compile(r"([ \t]*+)(?:[-*+•–] |\(?\d{1,3}[.)]\**\s|[a-z]\) |<li>)")
# Three or more lines of capitalized words, which are a list without bullets and not a sequence of headings.
_NAME_LIST_PATTERN = re.compile(
    r"(?:^(?![A-ZА-ЯІЇЄҐ]{2})(?:[A-ZА-ЯІЇЄҐ][\w'’-]*+ *+){1,4}+\r?(?:\n|\Z)){3,}+", re.MULTILINE
)
# The periods and the sign that `split_sentences` would treat as a sentence end and as a bullet.
_NON_BOUNDARY_PATTERN = re.compile(
    r"\b(?:approx|no|inc|ltd|corp|co|jr|sr|etc|al|fig|mar|apr|ju[nl]|sep|грн|млн|млрд)\.(?= (?-i:[a-zа-яіїє\d($]))"
    r"|(?:\b(?:tb?sp|oz|lbs?|ft|sq|min|hrs?)\.|[?!](?=[\"”»)]))(?=[\"”»)]? (?-i:[a-zа-яіїє]))"
    r"|\A-(?=\d)(?!.*\n-)",
    re.IGNORECASE,
)
_GENERIC_LABEL_PATTERN = re.compile(
    r"(?:(?:the|a|final|short|brief|key|main) )*"
    rf"(?:answer|summary|response|overview|conclusion|note|points?|takeaways?|details|results?|explanation|claims?|facts"
    rf"|step \d+|tl;dr|{SOURCE_NOUN}(?: \d+)?|відповідь|підсумок|висновок)",
    re.IGNORECASE,
)
_ANNOUNCEMENT_PATTERN = re.compile(r"^[Hh]ere(?: is| are|['’]s) | (?:can be summari[sz]ed|is|are) as follows$")
_DEPENDENT_START_PATTERN = re.compile(r"[\"“«]|(?:I|We|He|She|It|They|Has|Is|Was|Will|\w+ed)\b")
_CITATION_RESIDUE_PATTERN = re.compile(r" \([ ,;]*+\)|(?: ,)* (?=[.,;:!?](?: |\Z))")
_INTRODUCTION_END_PATTERN = re.compile(r",? (?:which includes?d?|including|such as|as follows):\Z")
_FORWARD_REFERENCE_PATTERN = re.compile(
    r"\b(?:following|these|below|here|наступн\w+|такі)\b|\b(?:includes?d?|are|is|was|were|to|that|will|would|as):\Z"
    r"|\b(?:are|is|be (?:summari[sz]ed|described))\Z",  # before a removed "as follows:"
    re.IGNORECASE,
)


class Assertion(NamedTuple):
    """A statement of a response.

    Attributes:
        text: The statement as plain text, without markup, citations and attribution, and with the labels that it needs.
        start: The offset in the response of the first character of the statement.
        end: The offset after its last character.
    """

    text: str
    start: int
    end: int


class _Label(NamedTuple):
    """A heading or a list introduction, which applies to the following lines that have a greater `depth`."""

    text: str
    depth: int


def find_assertions(response: str) -> list[Assertion]:
    """Returns the assertions of the prose, lists, tables and JSON of `response`, in order and with disjoint ranges.

    Headings, questions, courtesies and refusals are excluded. Pronouns are not resolved.
    """
    assertions: list[Assertion] = []
    prose_start = 0
    blocks: list[JsonBlock | Table] = [*find_json_blocks(response), *find_tables(response)]
    for block in sorted(blocks, key=lambda block: block.start):
        if block.start >= prose_start:
            assertions += _find_prose_assertions(response[prose_start : block.start], prose_start)
            if isinstance(block, Table):
                assertions += _find_row_assertions(block)
            else:
                assertions += _find_json_assertions(response, block)
            prose_start = block.end
    return [*assertions, *_find_prose_assertions(response[prose_start:], prose_start)]


def _find_row_assertions(table: Table) -> Iterator[Assertion]:
    for row in table.rows:
        entries = [
            format_labeled_value(_clean_markup(header), value)
            for header, cell in row
            if (value := _clean_markup(cell.text)) and not is_refusal_clause(value)
        ]
        row_text = "; ".join(entries)
        if len(row_text) > _MAX_ROW_LENGTH:
            for column_index, (header, cell) in enumerate(row):
                prefix = f"{entries[0][:MAX_LABEL_LENGTH]}; " if column_index else ""
                for text, start, end in _find_prose_assertions(cell.text, cell.start):
                    yield Assertion(prefix + format_labeled_value(_clean_markup(header), text), start, end)
        elif row_text:
            yield Assertion(row_text, row[0][1].start, row[-1][1].end)


def _find_json_assertions(response: str, block: JsonBlock) -> Iterator[Assertion]:
    """Yields an assertion for each value, or for each sentence of a string, with its keys and its record's subject."""
    for field, subjects in zip(block.fields, find_subject_fields(block), strict=True):
        value = response[field.value_start : field.end]
        if field.is_metadata or value in ("null", "None"):
            continue
        prefix = "".join(f"{_clean_markup(format_field(response, other))}; " for other in subjects if other != field)
        if value[0] not in "\"'":
            yield Assertion(prefix + format_field(response, field), field.start, field.end)
            continue
        keys = format_keys(field)
        label = "" if _GENERIC_LABEL_PATTERN.fullmatch(keys) else keys
        sentences = list(_find_prose_assertions(mask_string_escapes(value[1:-1]), field.value_start + 1))
        for text, start, end in sentences:
            is_whole_value = end - start == len(value) - 2
            span = (field.start, field.end) if is_whole_value else (start, end)
            yield Assertion(prefix + format_labeled_value(label, text), *span)


def _find_prose_assertions(prose: str, base_offset: int) -> Iterator[Assertion]:
    """Yields the assertions of sentences and list items. `base_offset` is the offset of `prose` in the response."""
    marked_text = mask_citations(prose)
    masked_text = mask_markup(marked_text)
    for statement, labels in _find_labeled_statements(prose, marked_text, masked_text):
        for start, end in find_factual_clauses(masked_text, statement.start, statement.end):
            clause = _INTRODUCTION_END_PATTERN.sub("", remove_attributions(_clean_text(masked_text[start:end])))
            if start > statement.start and clause.partition(" ")[0].islower():
                clause = clause[0].upper() + clause[1:]
            if clause := clause.rstrip(":"):
                yield Assertion(": ".join([*labels, clause]), base_offset + start, base_offset + end)


def _find_labeled_statements(prose: str, marked_text: str, masked_text: str) -> Iterator[tuple[TextRange, list[str]]]:
    """Yields each sentence that is not a heading, with the headings and list introductions that it needs.

    Args:
        prose: Text without JSON and tables.
        marked_text: `prose` with its citations masked.
        masked_text: `marked_text` with its markup masked.
    """
    labels: list[_Label] = []
    line_start = line_end = depth = 0
    sentences = _split_prose(marked_text, masked_text)
    answer_offsets = {offset for match in _NAME_LIST_PATTERN.finditer(prose) for offset in range(*match.span())}
    content_offsets = (start for _, start, end in reversed(sentences) if _has_content(masked_text, start, end))
    answer_offsets.update(itertools.islice(content_offsets, 1))  # a title that only courtesies follow is an answer
    for sentence in sentences:
        if sentence.start >= line_end:
            line_start = prose.rfind("\n", 0, sentence.start) + 1
            newline_offset = prose.find("\n", sentence.start)
            line_end = newline_offset if newline_offset >= 0 else len(prose)
            item_match = _LIST_ITEM_PATTERN.match(prose, line_start)
            if depth >= _LIST_DEPTH and not item_match and not prose[line_start].isspace():  # the end of a list
                labels = []
            depth = _LIST_DEPTH + len(item_match[1]) if item_match else _PARAGRAPH_DEPTH

        text = _clean_text(masked_text[sentence.start : sentence.end])
        body_start = sentence.start + compute_heading_length(marked_text, sentence)
        has_body = any(map(str.isalnum, masked_text[body_start : sentence.end]))
        is_answer = sentence.start in answer_offsets or text.lower() in ("yes", "no", "так", "ні")
        is_title = not has_body and not is_answer and depth == _PARAGRAPH_DEPTH
        is_heading = is_title or bool(_HEADING_PATTERN.match(prose, line_start))
        sentence_depth = _HEADING_DEPTH if is_heading else depth
        labels = [label for label in labels if label.depth < sentence_depth][-_MAX_LABEL_COUNT:]

        is_introduction = text.endswith(":")
        if not is_heading and (not is_introduction or _is_factual_introduction(text)):
            statement = TextRange(text, sentence.start, sentence.end)
            if has_body and body_start > sentence.start:
                statement = _remove_redundant_label(masked_text, statement, body_start)
            is_list_item = depth >= _LIST_DEPTH
            needs_labels = not _is_complete_sentence(statement.text) if is_list_item else _is_fragment(text)
            yield statement, [label.text for label in labels if label.text and needs_labels]
        is_parent_item = depth >= _LIST_DEPTH and _is_fragment(text)
        if is_heading or is_introduction or is_parent_item:
            labels.append(_Label(_make_label(text), sentence_depth))


def _has_content(masked_text: str, start: int, end: int) -> bool:
    """Returns whether the sentence `masked_text[start:end]` has a fact or a refusal, unlike a courtesy."""
    has_fact = any(find_factual_clauses(masked_text, start, end))
    return has_fact or is_refusal_clause(_clean_text(masked_text[start:end]))


def _remove_redundant_label(masked_text: str, statement: TextRange, body_start: int) -> TextRange:
    """Returns `statement` without its label if that is generic ("Answer:"), or precedes a sentence or a refusal."""
    label = _clean_text(masked_text[statement.start : body_start])
    masked_body = masked_text[body_start : statement.end].lstrip(f": {PADDING}")
    body = _clean_text(masked_body)
    is_topic = not any(map(str.isdigit, label)) and not has_known_name(label)
    if (is_topic and _is_complete_sentence(body)) or is_refusal_clause(body) or not _make_label(label):
        return TextRange(body, statement.end - len(masked_body), statement.end)
    return statement


def _split_prose(marked_text: str, masked_text: str) -> list[TextRange]:
    """Returns the sentences of `masked_text` as ranges of `marked_text`, whose emphasis identifies headings."""
    split_text = masked_text
    if remove_padding(masked_text) != masked_text:
        split_text = "".join(
            "*" if marked == "*" else " " if masked == PADDING else masked
            for marked, masked in zip(marked_text, masked_text, strict=True)
        )
        split_text = re.sub(f"(?<=[\n ]){CONTINUATION}+", lambda match: " " * len(match[0]), split_text)
    split_text = _NON_BOUNDARY_PATTERN.sub(lambda match: "_" * len(match[0]), split_text)
    return [
        TextRange(marked_text[start:end], start, end)
        for text, start, end in split_sentences(split_text)
        if any(map(str.isalnum, text))
    ]


def _make_label(heading: str) -> str:
    """Returns the factual part of `heading`, or "" if it only announces the response, as "Here is a summary" does."""
    clauses = [heading[start:end] for start, end in find_factual_clauses(heading, 0, len(heading))]
    label = _ANNOUNCEMENT_PATTERN.sub("", remove_attributions(clauses[-1]).rstrip(":. ")) if clauses else ""
    return "" if len(label) > MAX_LABEL_LENGTH or _GENERIC_LABEL_PATTERN.fullmatch(label) else label


def _is_factual_introduction(text: str) -> bool:
    """Returns whether the list introduction `text` is a statement without its list."""
    return not _is_fragment(text) and not _FORWARD_REFERENCE_PATTERN.search(_INTRODUCTION_END_PATTERN.sub("", text))


def _is_fragment(text: str) -> bool:
    return len(text.split()) <= _MAX_FRAGMENT_WORDS


def _is_complete_sentence(text: str) -> bool:
    """Returns whether `text` has its own subject, so that it needs no label."""
    has_sentence_form = text[:1].isupper() and text.endswith((".", "!")) and not _is_fragment(text)
    return has_sentence_form and not _DEPENDENT_START_PATTERN.match(text)


def _clean_markup(text: str) -> str:
    return _clean_text(mask_markup(mask_citations(text)))


def _clean_text(masked_text: str) -> str:
    """Returns `masked_text` without padding, and without the spaces and commas that remain of removed citations."""
    text = " ".join(remove_padding(masked_text).replace("**", "").split())
    return _CITATION_RESIDUE_PATTERN.sub("", text)
