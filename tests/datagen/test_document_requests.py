"""Tests of question prompts, question parsing and request creation for document chunks."""

import re
from pathlib import Path

import pytest

from jaxsyn.data.documents import DocumentChunk
from jaxsyn.datagen import document_requests

BRIDGE_TEXT = "The council closed the bridge in May because its cables had rusted. Dr. Koval led the repairs."
CHUNKS = [DocumentChunk(BRIDGE_TEXT, Path("a.txt"), 1), DocumentChunk("The {ferry} is at the pier.", Path("b.txt"), 1)]


@pytest.mark.parametrize(
    "template",
    [
        "{}",
        "1. {}\n2. Who led the",
        "- **Question 1:** {}\n**Answer:** Was it the rusted cables?",
        'Sure! Here is a quiz question about the text: "{}"',
        "Here you go.\n\n### Q: {} Because of rust.\nA) Rust\nB) Snow",
        "<think>Is the bridge the topic?</think>\n{}",
    ],
)
def test_parse_questions_extracts_question_from_chat_reply(template):
    question = "Why did Dr. Koval close the bridge?"
    assert document_requests.parse_questions(template.format(question)) == [question]


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "The bridge was closed.",
        "Why was the bridge",
        "Bridge?",
        "<think>Why was the bridge closed?",
        "What is the main idea of the text?",
        "What is the capital of France?",
        "What is the bridge of the bridge of the bridge?",
        "Why was the bridge closed?",
    ],
)
def test_select_questions_drops_invalid_or_duplicate_question(reply):
    first_question = "Why is the bridge closed?"
    assert document_requests.select_questions([first_question, reply], f"Main text: {BRIDGE_TEXT}") == [first_question]


@pytest.mark.parametrize(
    ("chunk_text", "question"),
    [("Рада закрила міст у травні, і це не новина.", "Коли закрили міст?"), ("桥在五月关闭。", "桥是什么时候关闭的？")],
)
def test_question_prompt_and_selection_support_other_languages(chunk_text, question):
    assert "same language as the text" in document_requests.format_question_prompt(chunk_text, 0)
    assert document_requests.select_questions([question], chunk_text) == [question]


def test_make_requests_returns_summary_and_questions_for_each_chunk():
    def generate_replies(messages):
        assert len(set(messages)) == 4
        assert [CHUNKS[1].text in message for message in messages] == [False, False, True, True]
        question_words = [re.search(r'Start with "(\w+)"', message)[1] for message in messages]
        reply_templates = ["{} rusted?", "{} did it close?", "I cannot.", "{} take the ferry?"]
        return [template.format(word) for template, word in zip(reply_templates, question_words, strict=True)]

    requests = document_requests.make_requests(CHUNKS, generate_replies)
    assert [(request.chunk.path.stem, request.request_type, request.query) for request in requests] == [
        ("a", "summary", document_requests.SUMMARY_QUERY),
        ("a", "question", "What rusted?"),
        ("a", "question", "Why did it close?"),
        ("b", "summary", document_requests.SUMMARY_QUERY),
        ("b", "question", "Why take the ferry?"),
    ]


def test_make_requests_skips_generation_for_zero_questions():
    requests = document_requests.make_requests(CHUNKS, pytest.fail, questions_per_chunk=0)
    assert [request.request_type for request in requests] == ["summary", "summary"]
