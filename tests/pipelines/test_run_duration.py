"""Tests that `--config=grounded` selects GRPO, and sizes a new run to the hardware."""

import dataclasses

import pytest

from jaxsyn import api
from jaxsyn.config.constants import BRIEF_SYSTEM_MESSAGE
from jaxsyn.errors import UserError
from jaxsyn.pipelines.run_duration import estimate_step_seconds
from jaxsyn.runtime.backend import GB, create_cpu_backend
from tests.helpers.grpo_runs import QUESTION_ROWS
from tests.helpers.jsonl_files import write_jsonl

pytestmark = pytest.mark.usefixtures("cached_tokenizer")


def make_backend(flops_per_second, *, has_bfloat16=False):
    backend = create_cpu_backend(1, 64 * GB, has_bfloat16=has_bfloat16)
    return dataclasses.replace(backend, float32_flops_per_second=flops_per_second)


@pytest.fixture
def plan_recipe(long_context_model, tmp_path):
    def create_plan(overrides=None, *, command="train", row_count=400):
        rows = [QUESTION_ROWS[0] | {"query": f"When was ferry {index} built?"} for index in range(row_count)]
        settings = {
            "model.name": long_context_model,
            "data.reference": write_jsonl(tmp_path / "rows.jsonl", rows),
            "eval.examples": 0,
        }
        return api.plan_run(command, "grounded", settings | (overrides or {}), tmp_path / "run")

    return create_plan


def store_run(plan):
    with plan.workdir.lock_workdir(plan.config, plan.compute_metadata(), plan.max_length):
        pass


def test_train_and_grpo_run_the_recipe_and_dpo_rejects_it(plan_recipe):
    assert plan_recipe().algorithm == "grpo"
    assert plan_recipe().config == plan_recipe(command="grpo").config
    with pytest.raises(UserError, match="algorithm=grpo"):
        plan_recipe(command="dpo")


def test_system_message_is_the_brief_default_unless_the_rows_have_one(plan_recipe, tmp_path):
    assert plan_recipe().config.system_message == BRIEF_SYSTEM_MESSAGE
    rows_path = write_jsonl(tmp_path / "system.jsonl", [QUESTION_ROWS[0] | {"system": "Reply in English."}])
    assert plan_recipe({"data.reference": rows_path}).config.system_message == "Reply in English."


def test_step_count_grows_with_the_speed_of_the_hardware_up_to_train_steps(plan_recipe):
    plan = plan_recipe()
    step_counts = [plan.fit_to_backend(make_backend(rate)).step_count for rate in (1e6, 2e10, 4e10, 1e15)]
    assert step_counts[0] == 8
    assert step_counts[2] == pytest.approx(2 * step_counts[1], abs=1)
    assert step_counts[3] == plan.config.train.steps
    assert plan.fit_to_backend(make_backend(2e10, has_bfloat16=True)).step_count > step_counts[2]


def test_estimate_includes_the_quadratic_cost_of_attention(plan_recipe):
    plan = plan_recipe()
    architecture = plan.initial_system.files.architecture
    durations = [
        estimate_step_seconds(plan.config, make_backend(1e9), architecture=architecture, mean_prompt_length=length)
        for length in (10_000, 20_000, 30_000)
    ]
    assert durations[2] - durations[1] > 1.1 * (durations[1] - durations[0])


def test_container_quota_lowers_the_estimated_speed(tmp_path, monkeypatch):
    rates = []
    for cpu_limit in ("100000 100000", "50000 100000"):
        (tmp_path / "cpu.max").write_text(cpu_limit)
        monkeypatch.setattr("jaxsyn.runtime.backend._CPU_QUOTA_PATH", tmp_path / "cpu.max")
        rates.append(create_cpu_backend(1, GB).float32_flops_per_second)
    assert rates[0] == 2 * rates[1]


def test_few_prompts_are_passed_over_twice(plan_recipe):
    assert plan_recipe(row_count=6).fit_to_backend(make_backend(1e15)).step_count == 3


@pytest.mark.parametrize(("overrides", "expected"), [({"train.steps": 500}, 500), ({"train.epochs": 3}, 300)])
def test_explicit_length_is_not_sized(plan_recipe, overrides, expected):
    assert plan_recipe(overrides).fit_to_backend(make_backend(1e6)).step_count == expected


@pytest.mark.parametrize("uses_documents", [False, True])
def test_run_resumes_unchanged_on_other_hardware(plan_recipe, document_directory, uses_documents):
    overrides = {"data.reference": document_directory, "train.batch_size": 1, "train.max_length": 512}
    overrides = overrides if uses_documents else {}
    unsized_plan = plan_recipe(overrides)
    plan = unsized_plan.fit_to_backend(make_backend(1e6))
    assert (len(plan.reference_prompts) < len(unsized_plan.reference_prompts)) == uses_documents
    store_run(plan)
    resumed_plan = plan_recipe(overrides).fit_to_backend(make_backend(1e15))
    assert resumed_plan.step_count == 8
    assert resumed_plan.config == plan.config
    assert resumed_plan.compute_metadata() == plan.compute_metadata()
