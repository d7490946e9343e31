"""The validated description of a training run, computed from the config and the data without loading weights."""

import bisect
import dataclasses
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from jaxsyn.checkpointing import fingerprints
from jaxsyn.checkpointing.workdir import RunMetadata, Workdir
from jaxsyn.config import data_usage, resolution
from jaxsyn.config.schema import Algorithm, Config
from jaxsyn.data import document_sources
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.types import Prompt
from jaxsyn.errors import UserError
from jaxsyn.grounding import judges, rewards
from jaxsyn.grounding.rewards import RewardSpec
from jaxsyn.models.adapters import Adapter, create_adapter
from jaxsyn.pipelines import data_sources, document_split, row_selection, run_duration, training_judge
from jaxsyn.pipelines.initial_system import ConfigOverrides, has_override, resolve_initial_system
from jaxsyn.pipelines.legacy_rows import LegacyRowReader
from jaxsyn.pipelines.row_selection import TrainingData
from jaxsyn.records import column_mapping
from jaxsyn.runtime import initialization
from jaxsyn.runtime.backend import BackendConfig
from jaxsyn.runtime.distributed import broadcast_from_primary
from jaxsyn.storage.fingerprint import compute_fingerprint, compute_source_fingerprint
from jaxsyn.system import System
from jaxsyn.tokenization.chat_format import ChatFormat
from jaxsyn.training.dataset import TrainingDataset
from jaxsyn.training.memory_estimate import TrainingWorkload
from jaxsyn.training.memory_planning import InsufficientMemoryError, plan_memory

logger = logging.getLogger(__name__)

_KEYS_WITH_CHANGED_DEFAULTS = ("system_message", "train.max_length", "train.truncate", "eval.judge")  # since 0.1
_PROMPT_LENGTH_SAMPLE_SIZE = 200


class BatchComposition(NamedTuple):
    """The number of examples per step from `data.train` and from `data.reference`."""

    task_count: int
    reference_count: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunPlan:
    """A training run whose config and data have been validated.

    Attributes:
        algorithm: "train" for SynTra or supervised fine-tuning, "dpo" or "grpo".
        config: The resolved configuration.
        workdir: The output directory.
        initial_system: The base model, with the weights of `train.init` if that key is set.
        adapter: The fine-tuning method.
        chat_format: The chat format of the model in training.
        max_length: The sequence limit in tokens.
        dataset: The task's training and held-out examples.
        reference_prompts: The prompts of the KL term or of GRPO.
        training_data: The rows that `dataset` and `reference_prompts` were selected from.
        reward_specs: The terms of GRPO's reward.
    """

    algorithm: Algorithm
    config: Config
    workdir: Workdir
    initial_system: System
    adapter: Adapter
    chat_format: ChatFormat
    max_length: int
    dataset: TrainingDataset
    reference_prompts: Sequence[Prompt]
    training_data: TrainingData
    reward_specs: Sequence[RewardSpec] = ()

    @property
    def batch_composition(self) -> BatchComposition:
        """The split of `train.batch_size` between task examples and reference prompts."""
        return _compute_batch_composition(self.config, self.algorithm)

    @property
    def has_task(self) -> bool:
        """Whether the run trains on `data.train`. If not, the held-out examples are reference prompts."""
        return self.batch_composition.task_count > 0

    @property
    def judge_spec(self) -> str | None:
        """The judge of the final evaluation, or None if that evaluation is skipped or has exact metrics."""
        if self.has_task or not self.dataset.held_out_examples:
            return None
        return self.config.eval.judge or judges.DEFAULT_JUDGE

    @property
    def step_count(self) -> int:
        """The number of optimizer steps, from `train.steps` or `train.epochs`."""
        train_config = self.config.train
        if train_config.epochs is None:
            return train_config.steps or 0
        if self.has_task:
            steps_per_epoch = (self.dataset.example_count or 0) / self.batch_composition.task_count
        else:
            steps_per_epoch = len(self.reference_prompts) / self.batch_composition.reference_count
        return math.ceil(train_config.epochs * steps_per_epoch)

    def compute_mean_prompt_length(self) -> float:
        """Returns the mean token count of the first reference prompts."""
        max_prompt_length = self.max_length - self.config.data.reference_tokens
        return fmean(
            len(self.chat_format.truncate_and_encode_prompt(prompt, max_prompt_length)[1])
            for prompt in self.reference_prompts[:_PROMPT_LENGTH_SAMPLE_SIZE]
        )

    def get_workload(self, max_length: int | None = None) -> TrainingWorkload:
        """Returns the input of the memory planner for the sequence limit `max_length`, by default `self.max_length`."""
        max_packed_length = self.training_data.compute_max_packed_length(max_length or self.max_length)
        sample_count = self.config.grpo.samples if self.algorithm == "grpo" else 1
        if max_packed_length:  # the samples of a prompt share its row
            max_packed_length += (sample_count - 1) * self.config.data.reference_tokens
        return TrainingWorkload(
            architecture=self.initial_system.files.architecture,
            adapter=self.adapter,
            model=self.config.model,
            max_sequence_length=max(max_packed_length, 1),
            has_reference_model=self.algorithm == "dpo" or bool(self.reference_prompts),
            mesh=self.config.mesh,
            batch_size=self.config.train.batch_size,
            micro_batch_tokens=self.config.train.micro_batch_tokens,
            reference_tokens=self.config.data.reference_tokens,
            has_contrastive_teacher=bool(self.config.train.context_weight),
            sample_count=sample_count,
            has_generation_copy=sample_count > 1 and self.config.grpo.beta > 0 and self.adapter.trains_base_weights,
        )

    def fit_to_backend(self, backend: BackendConfig) -> "RunPlan":
        """Returns a plan that fits the memory of `backend`, and `grpo.minutes` at its speed.

        Only a new run is changed, because a resumed run must train on the same rows for the same number of steps.

        Raises:
            InsufficientMemoryError: If no permitted `max_length` fits.
        """
        return self._fit_max_length(backend)._fit_step_count(backend)

    def _select_step_count(self, backend: BackendConfig) -> int | None:
        """Returns the number of steps that fit `grpo.minutes`, or None if the workdir already stores that number."""
        if self.workdir.has_run_metadata():
            return None
        step_seconds = run_duration.estimate_step_seconds(
            self.config,
            backend,
            architecture=self.initial_system.files.architecture,
            mean_prompt_length=self.compute_mean_prompt_length(),
        )
        step_count = run_duration.select_step_count(self.config, step_seconds, len(self.reference_prompts))
        logger.info(
            f"grpo.minutes={self.config.grpo.minutes:g} selects {step_count} steps, an estimated "
            f"{step_count * step_seconds / 60:.0f} minutes. For another length, pass --config.train.steps."
        )
        return step_count

    def _fit_step_count(self, backend: BackendConfig) -> "RunPlan":
        if not self.config.grpo.minutes:
            return self
        step_count = broadcast_from_primary(lambda: self._select_step_count(backend))  # hosts can differ in speed
        if step_count is None:
            return self
        plan = dataclasses.replace(self, config=self.config.replace_step_count(step_count))
        if not self.training_data.document_split:
            return plan
        training_data = self.training_data.limit_document_rows(step_count * self.config.train.batch_size)
        dataset, reference_prompts = training_data.select_rows(self.max_length, "the sequence limit")
        return dataclasses.replace(
            plan, training_data=training_data, dataset=dataset, reference_prompts=reference_prompts
        )

    def _fit_max_length(self, backend: BackendConfig) -> "RunPlan":
        """Decreases `max_length` until the run fits in memory, unless `train.max_length` is set."""
        memory_error = self._find_memory_error(backend, self.max_length)
        if memory_error is None:
            return self
        if self.config.train.max_length or self.workdir.has_run_metadata():
            raise memory_error
        # The range starts at 1, so the index of the first infeasible length equals the greatest feasible length.
        max_length = bisect.bisect_left(
            range(1, self.max_length),
            True,
            key=lambda candidate_length: self._find_memory_error(backend, candidate_length) is not None,
        )
        if not max_length or not self.training_data.compute_max_packed_length(max_length):
            raise memory_error
        try:
            dataset, reference_prompts = self.training_data.select_rows(max_length, "the device memory limit")
        except UserError as selection_error:
            raise InsufficientMemoryError(f"{memory_error}\n{selection_error}") from None
        return dataclasses.replace(self, max_length=max_length, dataset=dataset, reference_prompts=reference_prompts)

    def compute_metadata(self) -> RunMetadata:
        """Returns the fingerprints that a resumed run must match. This downloads the base model's weights."""
        model_files = self.initial_system.files
        initial_weights = self.initial_system.finetuned_weights
        reference_cache_keys = [prompt.get_cache_key() for prompt in self.reference_prompts]
        reward_fingerprint = "".join(spec.fingerprint for spec in self.reward_specs)
        if self.reward_specs and (judge_source := (self.config.grpo.judge or "").partition(":")[2]):
            reward_fingerprint += compute_source_fingerprint(judge_source)
        return RunMetadata(
            algorithm=self.algorithm,
            base_model_fingerprint=model_files.fingerprint,
            revision=model_files.revision,
            chat_format_fingerprint=fingerprints.compute_chat_format_fingerprint(self.chat_format),
            training_data_fingerprint=self.dataset.fingerprint + reward_fingerprint,
            reference_data_fingerprint=compute_fingerprint(reference_cache_keys),
            initial_weights_fingerprint=initial_weights.fingerprint if initial_weights else "",
            total_steps=self.step_count,
        )

    def _find_memory_error(self, backend: BackendConfig, max_length: int) -> InsufficientMemoryError | None:
        try:
            plan_memory(self.get_workload(max_length), backend)
        except InsufficientMemoryError as error:
            return error
        return None


def create_run_plan(command: Algorithm, config_overrides: ConfigOverrides, workdir_path: str | Path) -> RunPlan:
    """Resolves the config, then reads and validates the data. Requires the model's config.json and tokenizer only.

    Args:
        command: "train", "dpo" or "grpo", which is the algorithm unless the config has the key `algorithm`.
        config_overrides: Settings in order of increasing precedence.
        workdir_path: The output directory, which may contain a run to resume. The directory is not modified.
    """
    initialization.limit_malloc_arenas()
    algorithm = resolution.select_algorithm(command, *config_overrides)
    workdir = Workdir(workdir_path)
    is_legacy_run = workdir.has_run_metadata() and workdir.read_max_length() is None
    if is_legacy_run:
        stored_settings = workdir.read_config().to_settings()
        config_overrides = [
            {config_key: stored_settings[config_key] for config_key in _KEYS_WITH_CHANGED_DEFAULTS},
            *config_overrides,
        ]
    config, initial_system = resolve_initial_system(algorithm, config_overrides, workdir)
    if config.eval.judge:
        training_judge.check_judge_spec(config.eval.judge)
    reward_specs = []
    if algorithm == "grpo":
        reward_specs = rewards.parse_reward_specs(config.grpo.rewards)
        training_judge.check_judge_spec(config.grpo.judge or judges.DEFAULT_JUDGE, "grpo.judge")
    uses_reference_rows = data_usage.uses_reference_rows(config, algorithm)
    _check_loss_settings(config, uses_kl_loss=uses_reference_rows and algorithm == "train")
    if not workdir.has_run_metadata():
        data_sources.check_train_source_is_used(config, algorithm)

    uses_documents = uses_reference_rows and not is_legacy_run and _is_document_reference(config)
    reader_class = LegacyRowReader if is_legacy_run else RowReader
    task_rows = data_sources.read_task_rows(config, algorithm, reader_class)
    reference_rows = []
    if uses_reference_rows and not uses_documents:
        reference_rows = data_sources.read_reference_rows(config, algorithm, reader_class)
    batch_composition = _compute_batch_composition(config, algorithm)
    training_rows = task_rows if batch_composition.task_count else reference_rows
    system_message = data_sources.find_shared_system_message(training_rows)
    if system_message is not None and not has_override(config_overrides, "system_message"):
        logger.info("Every training row has the same system message, which becomes the checkpoint's default.")
        config = dataclasses.replace(config, system_message=system_message)
        initial_system = dataclasses.replace(initial_system, system_message=system_message)
    workdir.check_settings(config, algorithm)

    adapter = create_adapter(config.train.method, config.postfix, config.lora)
    model_files = initial_system.files
    chat_format = model_files.load_chat_format(
        config.model.format, config.system_message, postfix_length=adapter.postfix_length
    )
    reference_split = None
    if uses_documents:
        reference_split = document_split.split_documents(
            config,
            chat_format,
            model_max_length=initial_system.max_length,
            rows_per_step=batch_composition.reference_count,
        )
    training_data = row_selection.measure_training_data(
        config,
        algorithm,
        chat_format,
        task_rows=task_rows,
        reference_rows=reference_rows,
        reference_split=reference_split,
        max_skipped_fraction=1 if is_legacy_run else row_selection.MAX_SKIPPED_FRACTION,
    )
    if config.train.epochs and training_data.names_task:
        raise UserError(
            f"train.epochs={config.train.epochs} does not apply to the names task, which is generated on demand and "
            "has no epochs: set train.steps"
        )
    limit_name, max_length = _select_sequence_limit(config, model_files.architecture.max_position_embeddings, workdir)
    dataset, reference_prompts = training_data.select_rows(max_length, limit_name)
    return RunPlan(
        algorithm=algorithm,
        config=config,
        workdir=workdir,
        initial_system=initial_system,
        adapter=adapter,
        chat_format=chat_format,
        max_length=max_length,
        dataset=dataset,
        reference_prompts=reference_prompts,
        training_data=training_data,
        reward_specs=reward_specs,
    )


def _check_loss_settings(config: Config, *, uses_kl_loss: bool) -> None:
    train_config = config.train
    if uses_kl_loss and train_config.alpha > 0 and train_config.batch_size < 2:
        raise UserError(
            f"train.batch_size must be at least 2, not {train_config.batch_size}: with train.alpha="
            f"{train_config.alpha}, each step has a task example and a reference prompt"
        )
    if train_config.context_weight and not uses_kl_loss:
        raise UserError(
            f"train.context_weight={train_config.context_weight} applies to the KL teacher, so it requires "
            "jaxsyn.train and train.alpha below 1"
        )


def _is_document_reference(config: Config) -> bool:
    columns = column_mapping.parse_columns(config.data.reference_columns)
    return document_sources.is_document_source(config.data.reference, columns)


def _select_sequence_limit(config: Config, model_max_length: int, workdir: Workdir) -> tuple[str, int]:
    """Returns the description and the value of the lowest applicable sequence limit."""
    limits_by_name = {
        "train.max_length": config.train.max_length,
        "the model's max_position_embeddings": model_max_length,
        "the limit stored in the workdir": workdir.read_max_length() if workdir.has_run_metadata() else None,
    }
    applicable_limits = {limit_name: token_limit for limit_name, token_limit in limits_by_name.items() if token_limit}
    lowest_limit_name = min(applicable_limits, key=applicable_limits.__getitem__)
    return lowest_limit_name, applicable_limits[lowest_limit_name]


def _compute_batch_composition(config: Config, algorithm: Algorithm) -> BatchComposition:
    batch_size = config.train.batch_size
    if not data_usage.uses_reference_rows(config, algorithm):
        return BatchComposition(batch_size, 0)
    if config.train.alpha == 0:
        return BatchComposition(0, batch_size)
    requested_reference_count = round(batch_size * config.data.reference_share)
    reference_count = min(max(requested_reference_count, 1), batch_size - 1)
    return BatchComposition(batch_size - reference_count, reference_count)
