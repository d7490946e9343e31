"""Tests of row selection under a sequence limit."""

import pytest

from jaxsyn import api
from jaxsyn.errors import UserError
from jaxsyn.training.dataset import count_tokens
from tests.pipelines.planning import encode_training_examples, make_context_rows


@pytest.mark.parametrize(
    ("algorithm", "config_name", "target_fields"),
    [
        ("train", None, {"completion": "Tide."}),
        ("dpo", None, {"chosen": "A", "rejected": "B"}),
        ("train", "distillation", {}),
    ],
)
def test_select_rows_skips_long_rows_by_default(make_plan, caplog, algorithm, config_name, target_fields):
    rows = make_context_rows([1] * 8 + [700, 2100], **target_fields)
    plan = make_plan(rows, {"eval.examples": 0}, algorithm=algorithm, config_name=config_name)
    if plan.has_task:
        encoded_prompts = [sequence.prompt_ids for sequence in encode_training_examples(plan)]
    else:
        max_prompt_length = plan.max_length - plan.config.data.reference_tokens
        encoded_prompts = [
            plan.chat_format.truncate_and_encode_prompt(prompt, max_prompt_length)[1]
            for prompt in plan.reference_prompts
        ]
    assert plan.dataset.example_count == 9
    assert all("END" in plan.chat_format.tokenizer.decode_tokens(token_ids) for token_ids in encoded_prompts)
    assert 2800 < max(map(len, encoded_prompts)) < plan.get_workload().max_sequence_length < 3000
    assert "1 of 10 rows do not fit in 8,192 tokens" in caplog.text
    assert "rows.jsonl:10" in caplog.text


def test_select_rows_rejects_excess_long_rows_at_end_of_file(make_plan):
    rows = make_context_rows([0] * 1000 + [20] * 112, completion="Tide.")
    with pytest.raises(UserError, match=r"112 of 1,112 rows do not fit in 128 tokens \(train.max_length\)"):
        make_plan(rows, {"train.max_length": 128})


def test_select_rows_truncates_evidence_if_enabled_and_logs_counts(make_plan, caplog):
    [long_row] = make_context_rows([99], chosen="The tide.", rejected="Bread.")
    rows = [long_row] * 9 + [long_row | {"chosen": "word " * 300}]
    plan = make_plan(rows, {"train.max_length": 128, "train.truncate": "true"}, algorithm="dpo")
    for expected_text in ("9 of 10 rows are truncated", "1 of 10 rows do not fit", "rows.jsonl:10"):
        assert expected_text in caplog.text
    chosen_sequence, rejected_sequence = encode_training_examples(plan)[:2]
    assert chosen_sequence.prompt_ids == rejected_sequence.prompt_ids
    assert count_tokens(chosen_sequence) <= 128
    assert "What rose?" in plan.chat_format.tokenizer.decode_tokens(chosen_sequence.prompt_ids)


def test_select_rows_rejects_limit_below_names_length_bound(tiny_model, tmp_path):
    with pytest.raises(UserError, match=r"the sequence limit is 237\. Decrease data\.names_per_list"):
        api.plan_run("train", {"model.name": tiny_model, "train.max_length": 237}, None, tmp_path)
