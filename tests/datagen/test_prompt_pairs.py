"""Tests of preference pairs from a user's prompts, with a model whose replies the test specifies."""

import types

import pytest

from jaxsyn import api, sample_pairs
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.types import Reply
from jaxsyn.errors import UserError
from jaxsyn.grounding.rollouts import REFUSAL_DEMONSTRATION
from tests.helpers.fake_systems import FakeSystem, _FakeGenerator
from tests.helpers.jsonl_files import write_jsonl

CONTEXT = (
    "The bridge opened in 1901 after floods. Cyclists use a separate lane on the eastern side, below the old lamps."
)
QUESTION = "When was the bridge opened?"


def reply_with_first_year(prompt, prompt_index):
    """Cycles through a hallucination, a faithful reply and an echo."""
    year = next((word for word in prompt.context.split() if word.isdigit()), "1777")
    return [f"In {year}, by King Olaf.", f"In {year}, after floods.", QUESTION][prompt_index % 3]


@pytest.fixture(autouse=True)
def fake_chat_format(monkeypatch):
    monkeypatch.setattr(_FakeGenerator, "chat_format", types.SimpleNamespace(encode_answer=list), raising=False)


def write_questions(tmp_path, row_count):
    return write_jsonl(tmp_path / "questions.jsonl", [{"context": CONTEXT, "query": QUESTION}] * row_count)


def test_reward_ranking_pairs_each_variant_and_resumes(tmp_path):
    options = {"source": write_questions(tmp_path, 40), "samples": 3, "no_evidence": 0.25}

    def fail_late(prompt, prompt_index):
        if prompt_index == 100:
            raise KeyboardInterrupt
        return reply_with_first_year(prompt, prompt_index)

    with pytest.raises(KeyboardInterrupt):
        api.sample_pairs(FakeSystem("model", fail_late), tmp_path / "resumed.jsonl", **options)
    resumed_system = FakeSystem("model", reply_with_first_year)
    api.sample_pairs(resumed_system, tmp_path / "resumed.jsonl", **options)
    assert resumed_system.prompt_indices[0] > 0
    system = FakeSystem("model", reply_with_first_year)
    pair_counts = api.sample_pairs(system, tmp_path / "pairs.jsonl", **options)
    assert (tmp_path / "resumed.jsonl").read_text() == (tmp_path / "pairs.jsonl").read_text()
    assert pair_counts.keys() == {"original", "changed_fact", "no_evidence"}
    for record in api.read_records(tmp_path / "pairs.jsonl"):
        pair = RowReader("dpo").read_row(record)
        assert ("1901" in pair.prompt.text) == (record["variant"] == "original")
        is_unanswerable = record["variant"] == "no_evidence"
        expected = REFUSAL_DEMONSTRATION if is_unanswerable else reply_with_first_year(pair.prompt, 1)
        assert pair.completions[0].content == expected


def test_context_ranking_keeps_a_tool_conversation_intact(tmp_path):
    tool_call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": '{"topic": "bridge"}'}}
    row = {
        "messages": [
            {"role": "user", "content": QUESTION},
            {"role": "assistant", "content": "", "tool_calls": [tool_call]},
            {"role": "tool", "tool_call_id": "1", "content": CONTEXT},
        ],
        "tools": [{"type": "function", "function": {"name": "search", "parameters": {}}}],
    }
    source_path = write_jsonl(tmp_path / "log.jsonl", [row])
    system = FakeSystem("model", lambda prompt, _: reply_with_first_year(prompt, 1))
    api.sample_pairs(system, tmp_path / "pairs.jsonl", source=source_path, ranking="context")
    [pair] = map(RowReader("dpo").read_row, api.read_records(tmp_path / "pairs.jsonl"))
    [conversation] = map(RowReader("generate").read_row, api.read_records(source_path))
    assert pair.prompt.get_cache_key() == conversation.prompt.get_cache_key()
    assert [turn.content for turn in pair.completions] == ["In 1901, after floods.", "In 1777, after floods."]


def test_truncated_sample_ends_at_its_last_complete_sentence(tmp_path, monkeypatch):
    replies = [Reply("It opened in 1901. Cyclists use a", "length", 0), Reply("In 1777.", "stop", 0)]
    monkeypatch.setattr(_FakeGenerator, "generate", lambda *_, **__: iter(replies))
    source_path = write_questions(tmp_path, 1)
    api.sample_pairs(FakeSystem("model", None), tmp_path / "pairs.jsonl", source=source_path, ranking="context")
    assert next(api.read_records(tmp_path / "pairs.jsonl"))["chosen"] == "It opened in 1901."


def test_row_without_a_document_is_rejected_before_the_model_loads(tmp_path):
    system = FakeSystem("model", None)
    source_path = write_jsonl(tmp_path / "bare.jsonl", [{"prompt": QUESTION}])
    with pytest.raises(UserError, match="no chat log with a document"):
        api.sample_pairs(system, tmp_path / "pairs.jsonl", source=source_path)
    assert not system.load_count


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ranking=context"], "--ranking requires --input"),
        (["--input=rows.csv", "--ranking=context", "--judge=builtin"], "--judge does not apply"),
        (["--input=rows.csv", "--tasks=records"], "specify only one"),
    ],
)
def test_conflicting_flags_are_rejected(tiny_model, tmp_path, capsys, flags, message):
    assert sample_pairs.main([f"--model={tiny_model}", f"--output={tmp_path / 'pairs.jsonl'}", *flags]) != 0
    assert message in capsys.readouterr().err
