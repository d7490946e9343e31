"""Tests of the offline editor and the LLM editor."""

import collections
import re

import pytest

from jaxsyn.clients.llm_settings import LlmSettings
from jaxsyn.clients.openai_client import LlmClient
from jaxsyn.datagen.editors import Edit, EditRequest, LlmEditor, OfflineEditor
from jaxsyn.datagen.embellishment import SkipReason, validate_edit
from jaxsyn.grounding.entities.builtin import extract_entities
from jaxsyn.grounding.verdicts import Entity
from tests.helpers.mock_llm import make_error_response, serve_mock_llm

ENGLISH_ARTICLE = "The mayor of Kyiv, who was once a boxer, said that there are 2,500 murals in the city."
UKRAINIAN_ARTICLE = "Про це він сказав у своїй заяві, яку на сайті оприлюднили після зустрічі."
FRENCH_ARTICLE = "Le maire a déclaré que la ville compte de nombreuses fresques depuis le début de cette année."
SUMMARY = "Street art is growing, said Klitschko."
EDITED_SUMMARY = "Street art is growing, said Klitschko, a pilot."


def make_edit_request(summary, article):
    return EditRequest(article, summary, extract_entities(summary))


@pytest.mark.parametrize(
    ("summary", "article"),
    [
        ("Mary Jones has resigned.", ENGLISH_ARTICLE),
        ("The prize went to Mary Jones.", ENGLISH_ARTICLE),
        ("Суд викликав Сергія Коваленка, повідомляє сайт.", UKRAINIAN_ARTICLE),
    ],
)
def test_offline_editor_produces_diverse_valid_edits(summary, article):
    request = make_edit_request(summary, article)
    edited_summaries = [OfflineEditor(seed).edit_summaries([request])[0].text for seed in range(200)]
    addition_counts = collections.Counter(
        validate_edit(article, summary, edited_summary) for edited_summary in edited_summaries
    )
    assert not any(isinstance(addition, SkipReason) for addition in addition_counts)
    assert len(addition_counts) > 60
    assert max(addition_counts.values()) < 12
    # No edit has doubled punctuation, a lowercase first letter, or a content word of the article.
    assert not any(re.search(r",[,.]|^[a-z]|boxer", edited_summary) for edited_summary in edited_summaries)


def test_offline_editor_skips_unsupported_language():
    request = make_edit_request("Selon Mary Jones.", FRENCH_ARTICLE)
    assert OfflineEditor().edit_summaries([request]) == [SkipReason.UNSUPPORTED_LANGUAGE]


@pytest.mark.parametrize(
    "reply",
    [
        EDITED_SUMMARY,
        f'"{EDITED_SUMMARY}"',
        f"Here is the text:\n\n{EDITED_SUMMARY}",
        EDITED_SUMMARY.replace("a pilot", "**a pilot**"),
    ],
)
def test_llm_editor_sends_summary_and_first_name_and_strips_formatting(reply, tmp_path):
    ukrainian_summary = "О 5 годині {text} відвідав Київ і Львів."
    requests = [make_edit_request(SUMMARY, ENGLISH_ARTICLE), make_edit_request(ukrainian_summary, UKRAINIAN_ARTICLE)]
    with serve_mock_llm(lambda request: reply if SUMMARY in request.prompt else make_error_response(400)) as endpoint:
        client = LlmClient(LlmSettings(endpoint.url, "m", concurrency=1, cache=str(tmp_path)))
        actual_edits = LlmEditor(client).edit_summaries(requests)
    assert actual_edits == [Edit(EDITED_SUMMARY, Entity("Klitschko", 28, 37, "NAME")), SkipReason.EDITOR_FAILED]
    english_prompt, ukrainian_prompt = (request.prompt for request in endpoint.requests)
    assert "a text in English" in english_prompt
    assert "murals" not in english_prompt
    assert "a text in Ukrainian" in ukrainian_prompt
    assert f"the text: {ukrainian_summary}, entity: Київ." in ukrainian_prompt


def test_llm_editor_does_not_cache_completion_without_edited_text(tmp_path):
    entity = Entity("Koval", 0, 5, "NAME")
    requests = [EditRequest("An article.", "Koval left.", [entity])]
    replies = ["Here is the text:", "Koval, a pilot, left."]
    with serve_mock_llm(lambda request: replies.pop(0)) as endpoint:
        editor = LlmEditor(LlmClient(LlmSettings(endpoint.url, "m", cache=str(tmp_path))))
        assert editor.edit_summaries(requests) == [SkipReason.EDITOR_FAILED]
        assert editor.edit_summaries(requests) == [Edit("Koval, a pilot, left.", entity)]
