"""Evaluation and paired comparison of one or more systems on the same prompts."""

import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxsyn.data.types import Prompt
from jaxsyn.errors import UserError
from jaxsyn.evaluation import cache, task_replies
from jaxsyn.evaluation import systems as evaluated_systems
from jaxsyn.evaluation.gate import Gate
from jaxsyn.evaluation.reporting import report, training_curves
from jaxsyn.evaluation.results import (
    EXACT_CHECK_NAME,
    FORMAT_VERSION,
    NAMES_TASK,
    Results,
    aggregate_groups,
    aggregate_results,
)
from jaxsyn.evaluation.systems import EvaluatedSystem
from jaxsyn.evaluation.task_replies import Examples
from jaxsyn.evaluation.task_scoring import TaskScorer, get_example_fields
from jaxsyn.grounding import entities, judges
from jaxsyn.grounding.entities.interface import EntityRecognizer
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.records import writers
from jaxsyn.storage import atomic_write, file_lock
from jaxsyn.system import System
from jaxsyn.tokenization import template_support

PAPER_SAMPLING = Sampling(temperature=0.7, max_new_tokens=1024)
_OUTPUT_FILE_NAMES = ("responses.jsonl", "results.json", "report.html")

ExamplesByTask = Mapping[str, Examples]


def evaluate(
    systems: Sequence[EvaluatedSystem],
    tasks: ExamplesByTask,
    workdir: str | Path,
    *,
    sampling: Sampling = PAPER_SAMPLING,
    judge: Judge | None = None,
    recogniser: EntityRecognizer | None = None,
    baseline: str | None = None,
    max_hallucination_rate: float | None = None,
    fail_if_worse: bool = False,
) -> Results:
    """Measures each system, compares it with the baseline, and returns the contents of results.json.

    Args:
        systems: Any mix of local models, endpoints and logged replies. Each system must have a distinct label.
        tasks: The examples of each task, by task name. The task "names" is checked exactly, without `judge`.
        workdir: The output directory for results.json, report.html and responses.jsonl, and for cached responses and
            verdicts, which are reused for the same weights, prompts and settings.
        sampling: The sampling parameters of every system that generates replies.
        judge: The hallucination judge. The default is `judges.DEFAULT_JUDGE`, which is loaded once per process.
        recogniser: The entity recognizer. The default is the built-in recognizer.
        baseline: The label of the baseline. The default is `systems[0].label`.
        max_hallucination_rate: A condition of `Gate`. With any condition, the results have `["gate"]["passed"]`.
        fail_if_worse: A condition of `Gate`.
    """
    baseline_label = evaluated_systems.resolve_baseline_label(systems, baseline)
    gate = Gate(max_hallucination_rate, fail_if_worse)
    gate.check_system_count(len(systems))
    judge = judge or judges.get_default_judge()
    recognizer = recogniser or entities.load_recogniser("builtin")
    metadata_by_system = {system.label: evaluated_systems.get_system_metadata(system) for system in systems}
    selected_tasks = [
        task_replies.select_examples(task_name, examples, systems) for task_name, examples in tasks.items()
    ]
    if not selected_tasks:
        raise UserError("tasks is empty; specify at least one task")
    workdir = Path(workdir).expanduser()
    with file_lock.hold_lock(workdir / ".evaluate.lock", busy_message=f"another evaluation is running in {workdir}"):
        _remove_temporary_files(workdir)
        required_judge = judge if tasks.keys() - {NAMES_TASK} else None
        reply_getters = {
            system.label: task_replies.collect_replies(
                system, selected_tasks, sampling, workdir=workdir, judge=required_judge
            )
            for system in systems
        }
        judge = cache.add_verdict_cache(judge, workdir)
        recognizer = cache.add_entity_cache(recognizer, workdir)
        scorers = [TaskScorer(task, reply_getters, judge, recognizer) for task in selected_tasks]
        scored_rows = itertools.chain.from_iterable(scorer.score_replies() for scorer in scorers)
        writers.write_records(workdir / "responses.jsonl", scored_rows)

        results: Results = {
            "format_version": FORMAT_VERSION,
            "baseline": baseline_label,
            "judge": judge.name if required_judge else EXACT_CHECK_NAME,
            "recogniser": recognizer.name,
            "sampling": dataclasses.asdict(sampling),
        }
        results |= _aggregate_tasks(scorers, baseline_label)
        for system_label, system_metadata in metadata_by_system.items():
            results["systems"][system_label] |= system_metadata
        rows_by_task = {scorer.task.name: scorer.rows_by_system for scorer in scorers}
        candidate_labels = evaluated_systems.get_candidate_labels(systems, baseline_label)
        if gate.is_enabled:
            results["gate"] = gate.evaluate_results(results, rows_by_task, candidate_labels)
        atomic_write.write_json(workdir / "results.json", results)

        curves_by_system = {
            system.label: curves
            for system in evaluated_systems.get_local_systems(systems)
            if not system.context_weight and (curves := training_curves.read_training_curves(system.checkpoint))
        }
        report.write_report(
            workdir, results, rows_by_task, candidate_labels=candidate_labels, curves_by_system=curves_by_system
        )
    return results


def write_prompts(system: System, tasks: ExamplesByTask, workdir: str | Path) -> dict[str, int]:
    """Writes prompts.jsonl in a layout that `score` reads, and returns each task's count of over-length prompts."""
    rows = []
    over_length_counts = dict.fromkeys(tasks, 0)
    for task_name, examples in tasks.items():
        for example_index, example in enumerate(examples):
            token_count = len(system.chat.encode_prompt(example.prompt))
            is_too_long = token_count >= system.max_length
            over_length_counts[task_name] += is_too_long
            rows.append(
                {
                    "task": task_name,
                    "example": example_index,
                    **_get_prompt_fields(example.prompt),
                    **get_example_fields(example),
                    "rendered": system.chat.render_prompt(example.prompt),
                    "prompt_tokens": token_count,
                    "too_long": is_too_long,
                }
            )
    writers.write_records(Path(workdir) / "prompts.jsonl", rows)
    return over_length_counts


def _remove_temporary_files(workdir: Path) -> None:
    """Deletes the incomplete outputs of a killed run, which can be as large as the data."""
    for file_name in _OUTPUT_FILE_NAMES:
        for temporary_path in workdir.glob(f".{file_name}.*.tmp"):
            temporary_path.unlink()


def _aggregate_tasks(scorers: Sequence[TaskScorer], baseline_label: str) -> Results:
    """Returns the sections of results.json that are computed from the rows of `scorers`."""
    bleu_by_task = {
        scorer.task.name: {
            system_label: accumulator.compute_score() for system_label, accumulator in scorer.bleu_by_system.items()
        }
        for scorer in scorers
    }
    rows_by_task = {scorer.task.name: scorer.rows_by_system for scorer in scorers}
    results = aggregate_results(rows_by_task, baseline_label, bleu_by_task)
    for scorer in scorers:
        task_results = results["tasks"][scorer.task.name]
        task_results["too_long"] = len(scorer.task.skipped_indices)
        task_results["no_document"] = scorer.no_document_count
        task_results["documents"] = len({row["document"] for row in scorer.rows_by_system[baseline_label]})
        if group_sections := aggregate_groups(scorer.rows_by_system, baseline_label):
            task_results["group_by"] = getattr(scorer.task.examples, "group_by", "group")
            task_results["groups"] = group_sections
    return results | {"too_long": sum(task_results["too_long"] for task_results in results["tasks"].values())}


def _get_prompt_fields(prompt: Prompt) -> dict[str, Any]:
    messages = [template_support.to_template_message(message) for message in prompt.messages]
    if prompt.prefill:
        messages.append({"role": "assistant", "content": prompt.prefill})
    tool_fields = {"tools": json.loads(prompt.tools_json)} if prompt.tools_json else {}
    return {"prompt": messages if len(messages) > 1 or tool_fields else prompt.text} | tool_fields
