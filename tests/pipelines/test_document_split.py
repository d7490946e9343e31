"""Tests of the selection of document chunks for training."""

import pytest

from jaxsyn import api
from jaxsyn.datagen.document_requests import SUMMARY_QUERY
from jaxsyn.errors import UserError
from jaxsyn.pipelines.document_split import PLACEHOLDER_QUERY
from tests.pipelines.fake_questions import get_document_ids, modify_documents


def test_split_documents_samples_only_required_chunks_and_detects_changes(
    prepare_document_run, document_directory, model_usage
):
    overrides = {"train.steps": 3, "eval.examples": 0}
    plan = prepare_document_run(overrides)
    assert len(plan.reference_prompts) == 6
    assert len(get_document_ids(plan.reference_prompts)) == 2
    assert model_usage.question_count == 4

    modify_documents(document_directory)
    with pytest.raises(UserError, match="not the same reference data"):
        prepare_document_run(overrides)
    assert model_usage.question_count == 4


def test_dry_run_uses_placeholder_rows_without_loading_weights(tiny_model, document_directory, tmp_path, model_usage):
    overrides = {"model.name": tiny_model, "data.reference": document_directory}
    report = api.dry_run("train", "distillation", overrides, workdir=tmp_path / "run", devices=1)
    queries = {prompt.text.rpartition("\n")[2] for prompt in report.plan.reference_prompts}
    assert queries == {SUMMARY_QUERY, PLACEHOLDER_QUERY}
    assert any(query in str(report) for query in queries)
    assert not (tmp_path / "run").exists()
    assert not model_usage.loaded_systems
