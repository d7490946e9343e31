"""Tests for context-aware decoding, and for the commands and the training preset that use it."""

import json

import numpy as np
import pytest

from jaxsyn import api, evaluate, generate, train
from jaxsyn.data.prompts import build_passage_prompt
from tests.helpers.forward import compute_hf_logits, load_hf_model
from tests.helpers.jsonl_files import write_jsonl
from tests.helpers.tiny_models import SHORT_RUN_SETTINGS

QUESTION_ROWS = [
    {"context": f"Ferry {row_index} left at nine. " * (1 + 7 * row_index), "query": f"Did ferry {row_index} leave?"}
    for row_index in range(5)
]


def test_context_aware_decoding_matches_two_hf_forward_passes(generator, tiny_model):
    context_aware_generator = api.load(tiny_model, dtype="float32", context_weight=1.5)
    hf_model = load_hf_model(tiny_model)
    sampling = api.Sampling(temperature=0, max_new_tokens=12)

    def compute_reply_logits(prompt_text, reply):
        prompt_ids = generator.chat_format.encode_prompt(api.Prompt.from_text(prompt_text))
        return compute_hf_logits(hf_model, [*prompt_ids, *reply.token_ids])[-13:-1]

    replies = api.generate(context_aware_generator, QUESTION_ROWS, sampling)
    for row, reply in zip(QUESTION_ROWS, replies, strict=True):
        prompt = build_passage_prompt(row["context"], row["query"])
        conditional_logits = compute_reply_logits(prompt.text, reply)
        unconditional_logits = compute_reply_logits(prompt.text.replace(prompt.context, ""), reply)
        expected = tuple((2.5 * conditional_logits - 1.5 * unconditional_logits).argmax(axis=1))
        assert reply.token_ids == expected
    assert api.generate(context_aware_generator, QUESTION_ROWS[3], sampling) == [replies[3]]
    assert api.generate(generator, QUESTION_ROWS, sampling) != replies


def test_evaluate_command_adds_context_aware_variant_of_each_system(tiny_checkpoint, tmp_path):
    data_path = write_jsonl(tmp_path / "rows.jsonl", QUESTION_ROWS)
    flags = [f"--checkpoint={tiny_checkpoint}", "--task=custom", f"--data={data_path}", f"--workdir={tmp_path}/eval"]
    assert evaluate.main([*flags, "--dtype=float32", "--max_new_tokens=3", "--context_weight=2"]) == 0
    systems = json.loads((tmp_path / "eval/results.json").read_text())["systems"]
    actual = {label: system_results["identity"]["context_weight"] for label, system_results in systems.items()}
    assert actual == {"original": 0, "postfix": 0, "original+cad": 2, "postfix+cad": 2}


@pytest.mark.parametrize(
    ("context_weight", "expected_message"), [(0.5, "rows.jsonl:2"), (-1, "context_weight"), ("nan", "context_weight")]
)
def test_generate_command_rejects_missing_context_and_invalid_weight(
    tiny_model, tmp_path, capsys, context_weight, expected_message
):
    input_path = write_jsonl(tmp_path / "rows.jsonl", [QUESTION_ROWS[0], {"prompt": "Hi"}])
    flags = [f"--model={tiny_model}", f"--input={input_path}", f"--output={tmp_path}/output.jsonl"]
    assert generate.main([*flags, f"--context_weight={context_weight}"]) == 1
    assert expected_message in capsys.readouterr().err


@pytest.mark.parametrize(("alpha", "expected_message"), [(1, "train.alpha below 1"), (0.5, "has none")])
def test_plan_run_rejects_context_weight_without_teacher_or_context(tiny_model, tmp_path, alpha, expected_message):
    reference_path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Hi"}])
    settings = {
        "model.name": tiny_model,
        "train.context_weight": 1,
        "train.alpha": alpha,
        "data.reference": reference_path,
    }
    with pytest.raises(api.UserError, match=expected_message):
        api.plan_run("train", settings, None, tmp_path / "run")


def test_grounded_preset_evaluates_on_held_out_documents(tiny_model, tmp_path, capsys):
    rows = [
        {"context": f"Ferry {row_index // 2} left Oslo at nine.", "query": f"Is it question {row_index}?"}
        for row_index in range(20)
    ]
    workdir = tmp_path / "run"
    settings = SHORT_RUN_SETTINGS | {
        "model.name": tiny_model,
        "train.steps": 1,
        "eval.examples": 5,
        "eval.max_new_tokens": 6,
    }
    settings |= {"data.reference": write_jsonl(tmp_path / "rows.jsonl", rows)}
    plan = api.plan_run("train", "distillation", settings, workdir)
    held_out_contexts = [example.prompt.context for example in plan.dataset.held_out_examples]
    training_contexts = [prompt.context for prompt in plan.reference_prompts]
    assert (len(held_out_contexts), len(training_contexts)) == (2, 18)
    assert set(held_out_contexts).isdisjoint(training_contexts)
    dry_run_report = str(api.dry_run("train", "distillation", settings, workdir=workdir))
    assert "left Oslo at nine" in dry_run_report
    assert "Its answer" not in dry_run_report

    flags = [f"--config.{config_key}={config_value}" for config_key, config_value in settings.items()]
    assert train.main(["--config=distillation", *flags, f"--workdir={workdir}"]) == 0
    assert "Words copied" in capsys.readouterr().out
    summary = api.train("distillation", settings, workdir=workdir)
    for field_name in ("before", "after"):
        response_rows = [
            {"context": context, "response": sample[field_name]}
            for context, sample in zip(held_out_contexts, summary.samples, strict=True)
        ]
        expected = np.mean([row["hallucinated"] for row in api.score(response_rows)])
        assert getattr(summary, field_name)["hallucination_rate"] == expected
