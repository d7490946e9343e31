"""Tests of document reading and splitting."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsyn.data.documents import DocumentChunk, read_document_chunks, split_text
from jaxsyn.errors import UserError


def count_words(text):
    return len(text.split())


def split_text_into_chunks(text, max_tokens, count_tokens=count_words):
    return [
        text[start_offset:end_offset]
        for start_offset, end_offset in split_text(text, max_tokens=max_tokens, count_tokens=count_tokens)
    ]


def read_chunks(document_source):
    return list(read_document_chunks(document_source, max_tokens=6, count_tokens=count_words))


@pytest.mark.parametrize(
    ("separator", "max_tokens", "expected_chunks"),
    [
        ("\n\n", 14, ["# A\n\none two three\n\n## B\n\nfour five", "# C\n\nsix\n\n## D\n\nseven eight nine"]),
        ("\n", 9, ["Title\n=====\none two", "Other\n-----\nthree\n\nfour five six"]),
        ("\n\n", 9, ["a b c\n```\n# d\n```", "e f g"]),
        ("\n\n", 5, ["one two\nthree", "four\nfive six"]),
        ("\n", 6, ["One two. Three four.", "Five. Six seven."]),
        (" ", 7, ["It was shut today.", "Then Dr. Koval came back."]),
        (" ", 3, ["one two three", "four five"]),
        (" ", 7, ["# Title\n\nOne two three.", "Four five six."]),
    ],
    ids=["heading", "setext-heading", "code", "paragraph", "line", "sentence", "word", "heading-with-text"],
)
def test_split_text_selects_highest_priority_boundary(separator, max_tokens, expected_chunks):
    assert split_text_into_chunks(separator.join(expected_chunks), max_tokens) == expected_chunks


def test_split_text_without_spaces_splits_at_sentences_then_characters():
    assert split_text_into_chunks("桥在五月关闭。钢缆已经生锈。", 10, len) == ["桥在五月关闭。", "钢缆已经生锈。"]
    assert split_text_into_chunks("x" * 25, 10, len) == ["x" * 10, "x" * 10, "x" * 5]
    with pytest.raises(UserError, match="max_tokens=2 is too small"):
        split_text_into_chunks("桥", 2, lambda text: len(text.encode()))


TEXT_FRAGMENTS = [
    "word",
    "Long" * 9,
    ". ",
    " ",
    "\n",
    "\n\n",
    "\n# ",
    "\n### ",
    "\n---\n",
    "\n```\n",
    "\t",
    "。",
    "\u2028",
]


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(TEXT_FRAGMENTS), min_size=10, max_size=80).map("".join), st.integers(4, 30))
def test_split_text_respects_max_tokens_and_preserves_text(document_text, max_tokens):
    def count_tokens(chunk_text):  # not monotonic, like a subword tokenizer
        return len(chunk_text) // 3 + 3 * chunk_text.endswith(("d", "."))

    chunks = split_text_into_chunks(document_text, max_tokens, count_tokens)
    assert all(
        chunk_text and chunk_text == chunk_text.strip() and count_tokens(chunk_text) <= max_tokens
        for chunk_text in chunks
    )
    assert "".join("".join(chunks).split()) == "".join(document_text.split())


@pytest.mark.parametrize("repeated_text", ["x", "word ", "A sentence. ", "# Heading\n", "line\n\n", "x" + " " * 5000])
def test_split_text_tokenization_cost_is_linear(repeated_text):
    document_text = repeated_text * (100_000 // len(repeated_text))
    tokenized_lengths = []

    def count_tokens(chunk_text):
        tokenized_lengths.append(len(chunk_text))
        return len(chunk_text) // 4

    split_text_into_chunks(document_text, 100, count_tokens)
    assert sum(tokenized_lengths) < 40 * len(document_text)


def test_read_document_chunks_normalizes_newlines_and_skips_non_documents(tmp_path):
    content_by_path = {
        "b/NOTES.TXT": "\ufeff\r\nFirst line\r\nsecond line\r\n\r\nThird paragraph here\r\n",
        "a.md": "# Title\rText",
        "empty.txt": "\ufeff \n",
        ".hidden.txt": "no",
        ".git/notes.md": "no",
        "~$lock.txt": "no",
        "rows.csv": "no",
    }
    for relative_path, file_content in content_by_path.items():
        (tmp_path / relative_path).parent.mkdir(exist_ok=True)
        (tmp_path / relative_path).write_bytes(file_content.encode())
    assert read_chunks(tmp_path) == [
        DocumentChunk("# Title\nText", tmp_path / "a.md", 1),
        DocumentChunk("First line\nsecond line", tmp_path / "b/NOTES.TXT", 2),
        DocumentChunk("Third paragraph here", tmp_path / "b/NOTES.TXT", 5),
    ]
    assert [chunk.source_location for chunk in read_chunks(tmp_path / "a.md")] == [f"{tmp_path}/a.md:1"]


@pytest.mark.parametrize(
    ("file_name", "file_content", "error_pattern"),
    [
        ("a.pdf", b"text", "no document found"),
        ("a.txt", b"\n", "every document is empty"),
        ("a.txt", "ok\ncafé".encode("cp1252"), "a.txt:2: not UTF-8"),
    ],
)
def test_read_document_chunks_rejects_invalid_directory(tmp_path, file_name, file_content, error_pattern):
    (tmp_path / file_name).write_bytes(file_content)
    with pytest.raises(UserError, match=error_pattern):
        read_chunks(tmp_path)
