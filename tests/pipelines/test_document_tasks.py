"""Tests of evaluation tasks that are created from documents."""

import dataclasses
import json
import shutil
import types

import pytest

from jaxsyn import api, evaluate
from jaxsyn.checkpointing import document_history
from jaxsyn.datagen.document_requests import SUMMARY_QUERY
from jaxsyn.errors import UserError
from tests.helpers.jsonl_files import read_jsonl
from tests.pipelines.fake_questions import get_document_ids, modify_documents


@pytest.fixture
def evaluate_flags(tiny_model, document_directory, tmp_path):
    """The flags that evaluate `tiny_model` on `document_directory` in the workdir `tmp_path / "eval"`."""
    return [f"--model={tiny_model}", "--task=custom", f"--data={document_directory}", f"--workdir={tmp_path / 'eval'}"]


def test_load_document_task_excludes_training_documents_after_move_or_edit(
    prepare_document_run, document_directory, tmp_path
):
    plan = prepare_document_run({"train.epochs": 1, "train.max_length": 400})
    training_ids = get_document_ids(plan.reference_prompts)
    held_out_ids = get_document_ids(example.prompt for example in plan.dataset.held_out_examples)
    assert (len(training_ids), len(held_out_ids)) == (4, 1)
    assert training_ids.isdisjoint(held_out_ids)

    fake_weights = types.SimpleNamespace(path=plan.workdir.path, adapter=plan.adapter)
    systems = [plan.initial_system, dataclasses.replace(plan.initial_system, finetuned_weights=fake_weights)]
    moved_directory = shutil.copytree(document_directory, tmp_path / "moved")
    modify_documents(document_directory)
    (document_directory / "copy.txt").unlink()
    for source_directory in (moved_directory, document_directory):
        examples = api.load_document_task(source_directory, systems, tmp_path / "eval")
        assert get_document_ids(example.prompt for example in examples) == held_out_ids
    training_document_path = next(moved_directory.glob(f"{min(training_ids)}.*"))
    with pytest.raises(UserError, match="every document was used in training"):
        api.load_document_task(training_document_path, systems, tmp_path / "eval")


def test_export_preserves_training_document_keys(tiny_checkpoint, tmp_path):
    checkpoint_directory = shutil.copytree(tiny_checkpoint, tmp_path / "run")
    document_history.write_trained_keys(checkpoint_directory, {"abc"})
    exported_system = api.describe(api.export(checkpoint_directory, tmp_path / "export"))
    assert document_history.read_trained_keys(exported_system.files.directory) == {"abc"}


def test_evaluate_with_prompts_only_loads_no_weights(evaluate_flags, tmp_path, model_usage):
    assert evaluate.main([*evaluate_flags, "--prompts_only"]) == 0
    assert [row["query"] for row in read_jsonl(tmp_path / "eval" / "prompts.jsonl")] == [SUMMARY_QUERY] * 5
    assert not model_usage.loaded_systems


def test_evaluate_rejects_unknown_baseline_before_loading_weights(evaluate_flags, model_usage):
    assert evaluate.main([*evaluate_flags, "--baseline=missing"]) == 1
    assert not model_usage.loaded_systems


def test_evaluate_clusters_by_document_and_extends_rows_for_larger_limit(evaluate_flags, tmp_path, model_usage):
    workdir = tmp_path / "eval"
    assert evaluate.main([*evaluate_flags, "--limit=2"]) == 0
    expected_rows = read_jsonl(workdir / "responses.jsonl")
    assert evaluate.main([*evaluate_flags, "--limit=6"]) == 0
    assert read_jsonl(workdir / "responses.jsonl")[:2] == expected_rows
    task_results = json.loads((workdir / "results.json").read_text())["tasks"]["custom"]
    assert (task_results["examples"], task_results["documents"]) == (6, 3)
    assert model_usage.question_count == 6
