"""The three types of evaluated system: a local model, an endpoint, and a column of logged replies."""

import dataclasses
from collections.abc import Sequence

from jaxsyn.checkpointing.finetuned_weights import FinetunedWeights
from jaxsyn.errors import UserError
from jaxsyn.evaluation.endpoint_system import EndpointSystem
from jaxsyn.evaluation.results import Results
from jaxsyn.grounding import judges, rewards
from jaxsyn.system import System


@dataclasses.dataclass(frozen=True)
class LoggedSystem:
    """The system that wrote the replies in one of the `response_columns` of a `CustomTask`.

    Attributes:
        label: The response column, which is also the name in reports.
    """

    label: str


EvaluatedSystem = System | EndpointSystem | LoggedSystem


def get_local_systems(systems: Sequence[EvaluatedSystem]) -> list[System]:
    """Returns the elements of `systems` that have local weights and a tokenizer."""
    return [system for system in systems if not isinstance(system, EndpointSystem | LoggedSystem)]


def resolve_baseline_label(systems: Sequence[EvaluatedSystem], baseline_label: str | None) -> str:
    """Returns `baseline_label`, or else the first system's label.

    Raises:
        UserError: If `systems` is empty, two systems have the same label, or no system has `baseline_label`.
    """
    system_labels = [system.label for system in systems]
    if not system_labels:
        raise UserError("systems is empty; specify at least one system")
    if duplicate_labels := [system_label for system_label in system_labels if system_labels.count(system_label) > 1]:
        raise UserError(
            f"two systems have the label {duplicate_labels[0]!r}, which is the name of a checkpoint directory, a "
            "response column or an endpoint's model; rename or remove one"
        )
    if baseline_label is not None and baseline_label not in system_labels:
        raise UserError(f"the baseline {baseline_label!r} is not one of the systems: {', '.join(system_labels)}")
    return baseline_label or system_labels[0]


def get_candidate_labels(systems: Sequence[EvaluatedSystem], baseline_label: str) -> list[str]:
    """Returns the labels of the systems under test.

    They exclude the baseline and the base model that accompanies a checkpoint, unless no other system remains.
    """
    local_systems = get_local_systems(systems)
    has_checkpoint = any(system.checkpoint for system in local_systems)
    base_model_labels = [system.label for system in local_systems if has_checkpoint and not system.checkpoint]
    other_labels = [system.label for system in systems if system.label != baseline_label]
    candidate_labels = [system_label for system_label in other_labels if system_label not in base_model_labels]
    return candidate_labels or other_labels or [baseline_label]


def get_system_metadata(system: EvaluatedSystem) -> Results:
    """Returns the fields of results.json that identify `system`. Validates a checkpoint against its base model."""
    metadata: Results = dict.fromkeys(
        ("source", "model", "checkpoint", "system_message", "training_progress", "reward_judge")
    )
    if isinstance(system, LoggedSystem):
        return metadata | {"source": "log", "identity": {"weights": "log", "column": system.label}}
    metadata |= {"system_message": system.system_message, "identity": system.fingerprint_fields}
    if isinstance(system, EndpointSystem):
        return metadata | {"source": "endpoint", "model": system.settings.model}
    training_progress = system.finetuned_weights.progress if system.finetuned_weights else None
    return metadata | {
        "source": "local",
        "model": system.model_name,
        "checkpoint": str(system.checkpoint) if system.checkpoint else None,
        "training_progress": dataclasses.asdict(training_progress) if training_progress else None,
        "reward_judge": _get_reward_judge_name(system.finetuned_weights),
    }


def _get_reward_judge_name(finetuned_weights: FinetunedWeights | None) -> str | None:
    """Returns the name of the judge whose verdicts GRPO optimized, or None."""
    if not finetuned_weights or finetuned_weights.algorithm != "grpo":
        return None
    settings = finetuned_weights.settings
    if not rewards.includes_builtin_reward(settings["grpo.rewards"]):
        return None
    judge_spec = settings["grpo.judge"] or judges.DEFAULT_JUDGE
    # A spec with a model is the judge's name. It is not opened, because its directory may no longer exist.
    return judge_spec if judge_spec.partition(":")[2] else judges.open_judge(judge_spec).name
