"""Warnings about conditions that limit the validity of evaluation results."""

from collections.abc import Callable

from jaxsyn.checkpointing.finetuned_weights import TrainingProgress
from jaxsyn.clients.openai_client import SAMPLED_SUFFIX
from jaxsyn.data.evidence import MIN_INFERRED_DOCUMENT_LENGTH
from jaxsyn.evaluation.results import Results, get_task_title
from jaxsyn.grounding.response_metrics import MIN_COVERAGE

# (field, description, the sources of the systems whose comparison a difference in the field confounds)
_CONFOUNDING_FIELDS = (("model", "base model", {"local"}), ("system_message", "system message", {"local", "endpoint"}))


def _has_few_documents(section: Results) -> bool:
    return section["documents"] < 10


def _has_frequent_truncation(section: Results) -> bool:
    return any(system_results.get("cut_off_rate", 0) >= 0.1 for system_results in section["systems"].values())


def _has_saturated_rate(section: Results) -> bool:
    return all(
        (system_results["hallucination_rate"] or 0) >= 0.95 and "ungrounded" in system_results
        for system_results in section["systems"].values()
    )


_TASK_CAVEATS: dict[str, Callable[[Results], bool]] = {
    "fewer than 10 documents, too few to generalize from": _has_few_documents,
    "10% or more of one system's responses were truncated at the token limit": _has_frequent_truncation,
    "nearly every response is flagged, so compare the ungrounded entities instead of the rate": _has_saturated_rate,
}


def get_caveats(results: Results) -> list[str]:
    """Returns one sentence for each condition in `results` that limits their validity."""
    caveats = _get_system_caveats(results)
    if results["judge"].endswith(SAMPLED_SUFFIX):
        caveats.append("The judge's endpoint rejected temperature 0, so its verdicts were sampled and can vary.")
    for task_name, section in results["tasks"].items():
        caveats += _get_coverage_caveats(get_task_title(task_name), section)
    for caveat, is_applicable in _TASK_CAVEATS.items():
        task_titles = [
            get_task_title(task_name) for task_name, section in results["tasks"].items() if is_applicable(section)
        ]
        if task_titles:
            caveats.append(f"{', '.join(task_titles)}: {caveat}.")
    return caveats


def _get_system_caveats(results: Results) -> list[str]:
    caveats = []
    baseline_label = results["baseline"]
    for system_label, system_results in results["systems"].items():
        # "training_progress" is null without a training workdir, and absent from the results of earlier releases.
        if progress_fields := system_results.get("training_progress"):
            training_progress = TrainingProgress(**progress_fields)
            if not training_progress.is_finished:
                caveats.append(training_progress.format_warning(system_label))
        if system_results.get("reward_judge") == results["judge"]:
            caveats.append(
                f"{system_label} was trained on this judge's verdicts, so its rate can understate its errors. Confirm "
                "a gain with another judge, or read the responses."
            )
        # "source" is absent from the results of earlier releases.
        sources = {results["systems"][label].get("source", "local") for label in (system_label, baseline_label)}
        for field_name, field_description, applicable_sources in _CONFOUNDING_FIELDS:
            is_different = system_results[field_name] != results["systems"][baseline_label][field_name]
            if is_different and sources <= applicable_sources:
                caveats.append(
                    f"{system_label} has a different {field_description} from {baseline_label}, "
                    "which confounds the comparison."
                )
    return caveats


def _get_coverage_caveats(task_title: str, section: Results) -> list[str]:
    caveats = []
    example_count = section["examples"]
    if skipped_count := section["too_long"]:
        caveats.append(
            f"{task_title}: {skipped_count:,} of {example_count + skipped_count:,} prompts were too long for a model. "
            "They were not truncated, and are excluded for every system."
        )
    if no_document_count := section.get("no_document"):  # absent from the results of earlier releases
        caveats.append(
            f"{task_title}: {no_document_count:,} of {example_count:,} prompts have no context, no tool result and no "
            f"passage of {MIN_INFERRED_DOCUMENT_LENGTH} characters. Their responses are judged against the "
            "conversation alone, so correct general knowledge is flagged."
        )
    for system_label, system_results in section["systems"].items():
        no_response_count = system_results.get("no_response", 0)  # absent from the results of earlier releases
        failure_count = example_count - system_results["judged"] - no_response_count
        is_withheld = system_results["coverage"] < MIN_COVERAGE
        consequence = "its rate is withheld" if is_withheld else "they are excluded from its rate"
        if no_response_count:
            caveats.append(
                f"{task_title}: {system_label} has no response in {no_response_count:,} of {example_count:,} rows "
                f"(a failed request, a tool call or a missing reply); {consequence}."
            )
        if failure_count:
            caveats.append(
                f"{task_title}: the judge failed on {failure_count:,} of {example_count:,} responses of "
                f"{system_label}; {consequence}."
            )
    return caveats
