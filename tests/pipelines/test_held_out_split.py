"""Tests that the training split and the held-out split share no row, context or source group."""

import pytest

from jaxsyn.checkpointing.model_files import ModelFiles
from tests.helpers.chat_formats import load_chat_format, make_assistant_message, make_user_message
from tests.pipelines.planning import encode_training_examples, get_training_examples, make_context_rows


def test_split_assigns_all_sequences_of_a_row_to_one_split(make_plan, monkeypatch):
    # Qwen3's template renders earlier assistant messages differently, so each row has two training sequences.
    monkeypatch.setattr(ModelFiles, "load_chat_format", lambda *args, **kwargs: load_chat_format("qwen3"))
    rows = []
    for row_index in range(10):
        first_turn = [make_user_message(f"{row_index}?"), make_assistant_message(f"a{row_index}")]
        second_turn = [make_user_message("More?"), make_assistant_message(f"b{row_index}")]
        rows.append({"messages": first_turn + second_turn})
    plan = make_plan(rows)
    [held_out_index] = {int(example.prompt.messages[0].content[0]) for example in plan.dataset.held_out_examples}
    actual = sorted(
        plan.chat_format.tokenizer.decode_tokens(sequence.completion_ids) for sequence in encode_training_examples(plan)
    )
    expected = [
        f"{answer_prefix}{row_index}"
        for answer_prefix in "ab"
        for row_index in range(10)
        if row_index != held_out_index
    ]
    assert actual == expected


@pytest.mark.parametrize("config_name", [None, "distillation"])
def test_split_groups_rows_by_source_group(make_plan, config_name):
    context_rows = make_context_rows([1] * 30, answer="A")
    rows = [row | {"source_group": f"file{row_index % 10}"} for row_index, row in enumerate(context_rows)]
    plan = make_plan(rows, config_name=config_name)
    [held_out_group] = {example.source_group for example in plan.dataset.held_out_examples}
    assert held_out_group not in {example.source_group for example in get_training_examples(plan)}


def test_split_groups_rows_by_context(make_plan):
    rows = [
        {"context": f"Text {row_index % 30}.", "query": f"Q{row_index}?", "completion": "A"} for row_index in range(90)
    ]
    plan = make_plan(rows)
    training_contexts = {example.prompt.context for example in get_training_examples(plan)}
    held_out_contexts = [example.prompt.context for example in plan.dataset.held_out_examples]
    assert (len(held_out_contexts), len(training_contexts)) == (9, 27)
    assert training_contexts.isdisjoint(held_out_contexts)
