"""Tests of the example and the statistics in a dry run's report."""

import re

import pytest

from jaxsyn import api, train
from jaxsyn.runtime.backend import GB
from tests.helpers.chat_formats import make_assistant_message, make_user_message
from tests.helpers.jsonl_files import write_jsonl

HIDDEN_SIZE = 5120  # of `large_model`
POSTFIX_LENGTH = 10
# Two embedding matrices, 40 layers (attention, MLP and two norms) and the final norm.
PARAMETER_COUNT = HIDDEN_SIZE * (2 * 49152 + 40 * (4 * HIDDEN_SIZE + 3 * 13824 + 2) + 1)


def parse_numbers(pattern_template, report_text):
    """Returns the numbers in `report_text` at the `{}` fields of `pattern_template`."""
    match = re.search(pattern_template.replace("{}", r"([\d,.]+)"), report_text)
    assert match, report_text
    return [float(number_text.replace(",", "")) for number_text in match.groups()]


def test_format_report_shows_postfix_and_workload_statistics(run_dry_run, large_model):
    exit_code, report_text = run_dry_run(train, "--devices=2", "--config.train.alpha=1", "--config.train.epochs=2")
    assert exit_code == 0
    assert "provided context.[POSTFIX: 10 vectors]<|im_end|>" in report_text
    assert "  | Yes.<|im_end|>" in report_text
    assert "data=2 fsdp=1 tensor=1" in report_text
    assert parse_numbers("Model .*: {} parameters", report_text) == [PARAMETER_COUNT]
    assert parse_numbers("postfix: {} trainable", report_text) == [POSTFIX_LENGTH * HIDDEN_SIZE]
    assert parse_numbers("Checkpoint +{} MB", report_text) == [round(12 * POSTFIX_LENGTH * HIDDEN_SIZE / 10**6, 1)]
    assert parse_numbers("Steps +{} of {} examples", report_text) == [18, 4]  # 2 epochs of 36 rows; 4 rows are held out

    chat_format = api.describe(large_model).chat
    prompt_length = len(chat_format.encode_prompt(api.Prompt.from_text("Question 10?")))
    max_example_length = prompt_length + POSTFIX_LENGTH + len(chat_format.encode_answer("Yes."))
    assert parse_numbers("maximum {}, sample size {}", report_text) == [max_example_length, 36]
    assert parse_numbers("{} in total", report_text) == [pytest.approx(72 * max_example_length, abs=36)]

    total_gb, usable_gb = parse_numbers("{} GB per device, of {} GB usable", report_text)
    weight_gb = 2 * PARAMETER_COUNT / GB  # bfloat16, replicated on both devices
    assert weight_gb < total_gb <= usable_gb <= 80


def test_format_report_separates_target_and_masked_tokens(tiny_model, tmp_path):
    first_turn = [make_user_message("When?"), make_assistant_message("At 5.")]
    second_turn = [make_user_message("Thanks."), make_assistant_message("Welcome.")]
    source_path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": first_turn + second_turn}])
    settings = {"model.name": tiny_model, "data.train": source_path, "train.alpha": 1}
    report = api.dry_run("train", settings, workdir=tmp_path / "run", devices=1)

    actual = re.findall(r"(\d+) tokens, included in the loss\):\n  \| (.*)", str(report))
    expected = [
        (str(len(report.plan.chat_format.encode_answer(answer_text))), f"{answer_text}<|im_end|>")
        for answer_text in ("At 5.", "Welcome.")
    ]
    assert actual == expected
    assert re.search(r"excluded from the loss\):\n(  \|.*\n)*  \| Thanks\.", str(report))
