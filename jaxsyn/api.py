"""The public Python API, with the same functionality as the commands. JAX is imported when weights are loaded."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from jaxsyn import config_files
from jaxsyn.clients.llm_settings import LlmSettings
from jaxsyn.config.schema import Algorithm
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.tasks import load_task
from jaxsyn.data.tasks.custom import CustomTask
from jaxsyn.data.tasks.synthetic.problems import Problem
from jaxsyn.data.types import Example, Prompt, Reply
from jaxsyn.datagen.embellishment_pairs import corrupt
from jaxsyn.datagen.sampled_pairs import sample_pairs
from jaxsyn.errors import UserError
from jaxsyn.evaluation.calibration import calibrate, load_labelled
from jaxsyn.evaluation.comparison import evaluate
from jaxsyn.evaluation.endpoint_system import EndpointSystem, describe_endpoint
from jaxsyn.evaluation.scoring import score, score_file
from jaxsyn.evaluation.systems import LoggedSystem
from jaxsyn.exporting.exporter import export
from jaxsyn.grounding.entities import load_recogniser
from jaxsyn.grounding.judges import load_judge, load_judge_model
from jaxsyn.grounding.rewards import RewardFunction, parse_reward_specs
from jaxsyn.grounding.rollouts import Rollout
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.grounding.verification import VerifiedReply
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.pipelines import verified_generation
from jaxsyn.pipelines.batch_generation import generate_file
from jaxsyn.pipelines.document_tasks import load_document_task
from jaxsyn.pipelines.dry_run import DryRunReport, build_dry_run_report
from jaxsyn.pipelines.run_plan import RunPlan, create_run_plan
from jaxsyn.records.reader import read_records
from jaxsyn.records.record import Record
from jaxsyn.system import System, describe

if TYPE_CHECKING:
    from jaxsyn.inference.generator import TextGenerator
    from jaxsyn.pipelines.final_evaluation import FinalEvaluationResult

__all__ = [
    "CustomTask",
    "EndpointSystem",
    "LlmSettings",
    "LoggedSystem",
    "Problem",
    "Prompt",
    "Reply",
    "Rollout",
    "Sampling",
    "System",
    "UserError",
    "VerifiedReply",
    "calibrate",
    "corrupt",
    "describe",
    "describe_endpoint",
    "dpo",
    "dry_run",
    "evaluate",
    "export",
    "generate",
    "generate_file",
    "grpo",
    "load",
    "load_document_task",
    "load_judge",
    "load_labelled",
    "load_recogniser",
    "load_task",
    "read_records",
    "sample_pairs",
    "score",
    "score_file",
    "train",
]

ConfigSource = str | Path | Mapping[str, Any] | None  # a file, a shipped config's name, or settings
PromptInput = str | Sequence[Mapping[str, str]] | Mapping[str, Any] | Prompt  # a user message, messages, or a row
_Questions = Iterable[PromptInput] | PromptInput


def load(model: str | Path | None = None, checkpoint: str | Path | None = None, **options: Any) -> "TextGenerator":
    """Loads a model for `generate`. The arguments are those of `describe`, such as `dtype` and `quantization`."""
    system = describe(model, checkpoint, **options)

    from jaxsyn.inference import loading

    return loading.load_model(system)


@overload
def generate(
    model: "TextGenerator | EndpointSystem",
    questions: _Questions,
    sampling: Sampling | None = None,
    *,
    verify: None = None,
) -> list[Reply]: ...


@overload
def generate(
    model: "TextGenerator | EndpointSystem",
    questions: _Questions,
    sampling: Sampling | None = None,
    *,
    verify: int,
    judge: Judge | None = None,
) -> list[VerifiedReply]: ...


def generate(
    model: "TextGenerator | EndpointSystem",
    questions: _Questions,
    sampling: Sampling | None = None,
    *,
    verify: int | None = None,
    judge: Judge | None = None,
) -> list[Reply] | list[VerifiedReply]:
    """Returns one reply per question, in order.

    Args:
        model: The result of `load` or `describe_endpoint`.
        questions: User messages, message lists or rows in any layout; or a single question.
        sampling: The sampling parameters. The default is `Sampling()`.
        verify: The maximum number of samples per question, each of which must then have a document. The reply is a
            `VerifiedReply`: the first sample that passes, or else the best sample, whose `verified` is False.
        judge: The judge for `verify`. The default is `judges.DEFAULT_JUDGE`, which is loaded once per process.
    """
    verifier = verified_generation.create_verifier(verify, judge)
    sampling = sampling or Sampling()
    questions = [questions] if isinstance(questions, str | Mapping | Prompt) else questions
    examples = [
        _convert_to_example(question, f"question {question_number}")
        for question_number, question in enumerate(questions, 1)
    ]
    if verifier is None:
        return list(model.generate([example.prompt for example in examples], sampling))
    for example in examples:
        verified_generation.check_evidence(example.prompt, example.source_location)
    load_judge_model(verifier.judge)
    return list(verified_generation.generate_verified_replies(model, examples, sampling, verifier=verifier))


def train(
    config: ConfigSource = None, overrides: Mapping[str, Any] | None = None, *, workdir: str | Path
) -> "FinalEvaluationResult | None":
    """Runs or resumes SynTra, supervised fine-tuning if `train.alpha` is 1, or GRPO if `algorithm` is "grpo".

    Args:
        config: A config file, a shipped config's name, or a mapping of settings. None selects the default run.
        overrides: Settings by dotted key, which take precedence over `config`.
        workdir: The output directory for checkpoints and metrics.

    Returns:
        The held-out metrics before and after training, or None if `eval.examples` is 0.
    """
    return _execute_plan(plan_run("train", config, overrides, workdir))


def dpo(
    config: ConfigSource = None, overrides: Mapping[str, Any] | None = None, *, workdir: str | Path
) -> "FinalEvaluationResult | None":
    """Runs or resumes DPO. The arguments and the result are those of `train`."""
    return _execute_plan(plan_run("dpo", config, overrides, workdir))


def grpo(
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    workdir: str | Path,
    rewards: Sequence[RewardFunction] = (),
) -> "FinalEvaluationResult | None":
    """Runs or resumes GRPO. `rewards` are added to `grpo.rewards`; the rest is as for `train`."""
    plan = plan_run("grpo", config, overrides, workdir)
    return _execute_plan(dataclasses.replace(plan, reward_specs=[*plan.reward_specs, *parse_reward_specs(rewards)]))


def dry_run(
    stage: Algorithm,
    config: ConfigSource = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    workdir: str | Path,
    devices: int | None = None,
    device_memory: float | None = None,
) -> DryRunReport:
    """Validates a run and estimates its memory without loading weights. `str()` of the result is the report.

    Args:
        stage: "train", "dpo" or "grpo".
        config: As for `train`.
        overrides: As for `train`.
        workdir: As for `train`. No file is written to `workdir`.
        devices: The number of GPUs to plan for. The default is the visible devices.
        device_memory: The memory of each GPU to plan for, in GB.
    """
    config_overrides = _read_config_overrides(config, overrides)
    return build_dry_run_report(stage, config_overrides, workdir, device_count=devices, device_memory_gb=device_memory)


def plan_run(
    algorithm: Algorithm, config: ConfigSource, overrides: Mapping[str, Any] | None, workdir: str | Path
) -> RunPlan:
    """Returns the validated plan that `train` or `dpo` would execute. It is not part of the stable API."""
    return create_run_plan(algorithm, _read_config_overrides(config, overrides), workdir)


def _read_config_overrides(config: ConfigSource, overrides: Mapping[str, Any] | None) -> list[Mapping[str, Any]]:
    settings = config_files.read_config(config) if isinstance(config, str | Path) else config
    return [settings or {}, overrides or {}]


def _execute_plan(plan: RunPlan) -> "FinalEvaluationResult | None":
    from jaxsyn.pipelines import launch

    return launch.execute_run_plan(plan)


def _convert_to_example(question: PromptInput, source_location: str) -> Example:
    if isinstance(question, Prompt):
        return Example(question, source_location=source_location)
    record = Record(question if isinstance(question, Mapping) else {"prompt": question}, source_location)
    return RowReader("generate").read_row(record).to_example()
