"""Tests of the replacement of placeholder questions in a run on documents."""

from jaxsyn.datagen.document_requests import SUMMARY_QUERY
from tests.pipelines.fake_questions import get_document_ids


def test_generate_questions_preserves_step_count_and_caches_questions(prepare_document_run, model_usage):
    overrides = {"train.epochs": 1, "train.max_length": 400}
    plan = prepare_document_run(overrides)
    training_ids = get_document_ids(plan.reference_prompts)
    expected_step_count = 4 * 3 * 3 // 2  # documents × chunks per document × rows per chunk / batch size
    assert plan.step_count == plan.workdir.read_metadata().total_steps == expected_step_count
    max_prompt_length = 400 - plan.config.data.reference_tokens
    assert all(len(plan.chat_format.encode_prompt(prompt)) <= max_prompt_length for prompt in plan.reference_prompts)
    actual_queries = {prompt.text.rpartition("\n")[2] for prompt in plan.reference_prompts}
    assert actual_queries == {SUMMARY_QUERY, *(f"What closed bridge{document_id}?" for document_id in training_ids)}

    resumed_plan = prepare_document_run(overrides)
    assert resumed_plan.reference_prompts == plan.reference_prompts
    assert len(model_usage.loaded_systems) == 1
