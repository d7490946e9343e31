"""Tests of run planning: settings validation, the default system message and the memory-dependent sequence limit."""

import pytest

from jaxsyn.errors import UserError
from jaxsyn.pipelines import run_plan
from jaxsyn.runtime.backend import GB, create_cpu_backend
from jaxsyn.training.memory_planning import InsufficientMemoryError
from tests.helpers.chat_formats import make_assistant_message, make_system_message, make_user_message
from tests.pipelines.planning import initialize_workdir, make_context_rows

BACKEND_CONFIG = create_cpu_backend(1, 64 * GB)


def limit_sequence_memory(monkeypatch, max_token_count):
    """Makes the memory planner reject workloads with a sequence of more than `max_token_count` tokens."""

    def plan_memory(workload, backend):
        if workload.max_sequence_length > max_token_count:
            raise InsufficientMemoryError("out of memory")

    monkeypatch.setattr(run_plan, "plan_memory", plan_memory)


def test_fit_to_backend_decreases_sequence_limit_only_for_new_run(make_plan, monkeypatch):
    rows = make_context_rows([1] * 18 + [50, 200], completion="Tide.")
    overrides = {"eval.examples": 0}
    limit_sequence_memory(monkeypatch, 500)
    original_plan = make_plan(rows, overrides).fit_to_backend(BACKEND_CONFIG)
    assert original_plan.dataset.example_count == 19
    initialize_workdir(original_plan)

    limit_sequence_memory(monkeypatch, 5000)
    resumed_plan = make_plan(rows, overrides).fit_to_backend(BACKEND_CONFIG)
    assert resumed_plan.compute_metadata() == original_plan.compute_metadata()

    limit_sequence_memory(monkeypatch, 200)
    with pytest.raises(InsufficientMemoryError):
        make_plan(rows, overrides).fit_to_backend(BACKEND_CONFIG)


def test_fit_to_backend_rejects_sequence_limit_that_skips_too_many_rows(make_plan, monkeypatch):
    plan = make_plan(make_context_rows([1, 200, 200], completion="Tide."))
    limit_sequence_memory(monkeypatch, 500)
    with pytest.raises(InsufficientMemoryError, match="2 of 3 rows do not fit"):
        plan.fit_to_backend(BACKEND_CONFIG)


def test_create_run_plan_defaults_to_shared_system_message(make_plan):
    rows = [
        {
            "messages": [
                make_system_message("Shared."),
                make_user_message(f"{row_index}?"),
                make_assistant_message("Yes."),
            ]
        }
        for row_index in range(10)
    ]
    assert make_plan(rows, {"system_message": "Override."}).config.system_message == "Override."
    assert "honest" in make_plan([*rows, {"prompt": "a", "completion": "b"}]).config.system_message

    plan = make_plan(rows)
    initialize_workdir(plan)
    assert plan.workdir.read_config().system_message == plan.initial_system.system_message == "Shared."
    assert len(plan.dataset.held_out_examples) == 1
    assert make_plan(rows).compute_metadata() == plan.compute_metadata()
    with pytest.raises(UserError, match="system_message"):
        make_plan(rows, {"system_message": "Override."})


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"train.alpha": 0.5, "train.batch_size": 1}, "train.batch_size must be at least 2, not 1"),
        ({"train.context_weight": 0.5}, "train.context_weight=0.5 applies to the KL teacher"),
        ({"data.train": "names", "train.epochs": 1}, "does not apply to the names task"),
    ],
)
def test_create_run_plan_rejects_inconsistent_settings(make_plan, overrides, expected_message):
    with pytest.raises(UserError, match=expected_message):
        make_plan(make_context_rows([1], completion="A"), overrides)
