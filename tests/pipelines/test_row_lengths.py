"""Tests of the byte-count bounds that replace tokenization for large datasets."""

import random

import pytest

from jaxsyn.pipelines import row_lengths

TEXT_FRAGMENTS = ["ferry", " ", "Київ", "7", "\n", "<|im_end|>", "🙂"]


def make_random_text(rng, max_fragment_count):
    return "a" + "".join(rng.choices(TEXT_FRAGMENTS, k=rng.randint(1, max_fragment_count)))


@pytest.mark.parametrize(("algorithm", "target_columns"), [("train", ["completion"]), ("dpo", ["chosen", "rejected"])])
def test_measure_rows_upper_bounds_select_same_rows_as_exact_lengths(make_plan, monkeypatch, algorithm, target_columns):
    rng = random.Random(0)
    rows = []
    for row_index in range(100):
        padding = "7" * 300 if row_index % 20 == 0 else ""  # five rows exceed train.max_length
        prompt = make_random_text(rng, 40) + padding
        rows.append({"prompt": prompt} | {column: make_random_text(rng, 8) + column for column in target_columns})
    overrides = {"train.max_length": 256, "train.method": "postfix"}
    expected_plan = make_plan(rows, overrides, algorithm=algorithm)
    monkeypatch.setattr(row_lengths, "_MAX_FULLY_TOKENIZED_ROW_COUNT", 0)
    actual_plan = make_plan(rows, overrides, algorithm=algorithm)

    bounded_rows = actual_plan.training_data.task_rows
    for bounded_row, measured_row in zip(bounded_rows, expected_plan.training_data.task_rows, strict=True):
        assert bounded_row.is_upper_bound
        assert bounded_row.length >= measured_row.packed_length
    assert sum(row.length > 256 for row in bounded_rows) > 5
    assert actual_plan.dataset.example_count + len(actual_plan.dataset.held_out_examples) == 95
    assert actual_plan.dataset.fingerprint == expected_plan.dataset.fingerprint
