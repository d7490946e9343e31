"""Execution of a run plan: locks the workdir, trains or resumes, and stores the final evaluation."""

import contextlib
import dataclasses
import logging
from typing import Any

import jax
from jax.experimental import multihost_utils

from jaxsyn.checkpointing import document_history
from jaxsyn.checkpointing.workdir import Workdir
from jaxsyn.grounding import judges
from jaxsyn.inference import loading
from jaxsyn.pipelines import document_questions, training_judge
from jaxsyn.pipelines.final_evaluation import FinalEvaluationResult
from jaxsyn.pipelines.run_plan import RunPlan
from jaxsyn.pipelines.training_run import TrainingRun
from jaxsyn.runtime.backend import BackendConfig
from jaxsyn.runtime.distributed import broadcast_from_primary
from jaxsyn.storage import atomic_write

logger = logging.getLogger(__name__)

_SUMMARY_FILE_NAME = "summary.json"
_SUMMARY_FORMAT_VERSION = 1


def execute_run_plan(plan: RunPlan) -> FinalEvaluationResult | None:
    """Trains or resumes `plan`, and returns the final evaluation, or None without held-out examples."""
    backend = loading.get_backend()
    plan = plan.fit_to_backend(backend)  # fails before `compute_metadata` downloads the weights
    checked_judge_spec = broadcast_from_primary(lambda: _check_reward_judge(plan))
    workdir = plan.workdir
    run_metadata = plan.compute_metadata()
    workdir.check_metadata(run_metadata)
    if initial_weights := plan.initial_system.finetuned_weights:
        initial_weights.check_base_model(plan.initial_system.files)
    with contextlib.ExitStack() as exit_stack:
        if jax.process_index() == 0:
            exit_stack.enter_context(workdir.lock_workdir(plan.config, run_metadata, plan.max_length))
        if jax.process_count() > 1:
            multihost_utils.sync_global_devices("workdir locked")
            workdir.check_shared_file_system(plan.config, run_metadata)
        return _train_and_evaluate_model(plan, backend, checked_judge_spec)


def _check_reward_judge(plan: RunPlan) -> str | None:
    """Loads the judge of a new run's reward and returns its spec. A stored `grpo.judge` cannot be corrected."""
    if all(spec.function for spec in plan.reward_specs) or plan.workdir.has_run_metadata():
        return None
    judge_spec = plan.config.grpo.judge or judges.DEFAULT_JUDGE
    training_judge.check_judge_model(judge_spec, "grpo.judge")
    return judge_spec


def _train_and_evaluate_model(
    plan: RunPlan, backend: BackendConfig, checked_judge_spec: str | None
) -> FinalEvaluationResult | None:
    workdir = plan.workdir
    is_primary_process = jax.process_index() == 0
    summary_path = workdir.path / _SUMMARY_FILE_NAME
    eval_settings = dataclasses.asdict(plan.config.eval) | {"judge": plan.judge_spec}
    summary_header = {"format_version": _SUMMARY_FORMAT_VERSION, "eval": eval_settings}
    stored_summary = broadcast_from_primary(lambda: _read_summary(workdir) if summary_path.exists() else {})
    is_trained = plan.step_count in broadcast_from_primary(workdir.list_checkpoint_steps)
    is_summary_current = summary_header.items() <= stored_summary.items()
    if is_trained and (is_summary_current or not plan.dataset.held_out_examples):
        logger.info("This run is already finished.")
        return FinalEvaluationResult(**stored_summary["check"]) if plan.dataset.held_out_examples else None

    if (judge_spec := plan.judge_spec) and judge_spec != checked_judge_spec:
        broadcast_from_primary(lambda: training_judge.check_judge_model(judge_spec))
    if is_primary_process:
        _write_document_history(plan)
    plan = document_questions.generate_questions(plan, broadcast_from_primary)
    training_run = TrainingRun(plan, backend)
    logger.info(
        f"Fine-tuning {plan.config.model.name} ({plan.adapter.method}) for {plan.step_count} steps in "
        f"{training_run.memory_plan.dtype}, on {training_run.mesh.size} {backend.device_name} device(s)."
    )
    trained_params = training_run.train_model()
    if not plan.dataset.held_out_examples:
        return None
    logger.info("Evaluating %d held-out examples, before and after training.", len(plan.dataset.held_out_examples))
    evaluation_result = training_run.evaluate_model(trained_params)
    if is_primary_process:
        atomic_write.write_json(summary_path, summary_header | {"check": dataclasses.asdict(evaluation_result)})
    return evaluation_result


def _read_summary(workdir: Workdir) -> dict[str, Any]:
    """Returns the content of summary.json. Release 0.1 stored no judge, and had only the built-in judge."""
    summary = workdir.read_json(_SUMMARY_FILE_NAME)
    if "eval" in summary and "judge" not in summary["eval"]:
        is_judged = "hallucination_rate" in summary["check"]["before"]
        summary["eval"]["judge"] = summary["check"]["judge"] = "builtin" if is_judged else None
    return summary


def _write_document_history(plan: RunPlan) -> None:
    """Stores the keys of the documents that this run and its initial weights were trained on."""
    initial_system = plan.initial_system
    document_keys = document_history.read_trained_keys(initial_system.files.directory, initial_system.checkpoint)
    if document_split := plan.training_data.document_split:
        for document in document_split.training_documents:
            document_keys |= document_history.get_document_keys(document)
    document_history.write_trained_keys(plan.workdir.path, document_keys)
