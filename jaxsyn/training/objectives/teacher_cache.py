"""The teacher's completions of the reference prompts, and its final hidden states along those completions.

The teacher is the base model. Its logits are the product of its hidden states and its output embedding, so the loss
needs only the hidden states. Completions are cached on disk, and hidden states on the device. Both are computed
lazily, one batch at a time, so the first step waits only for the first batch.
"""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxsyn.data import packing
from jaxsyn.data.packing import TokenIds, TokenizedExample
from jaxsyn.data.types import Prompt
from jaxsyn.inference import sampling_params
from jaxsyn.inference.generator import TextGenerator
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.kernels.cross_entropy import TeacherTargets
from jaxsyn.runtime import compilation, distributed, sharding
from jaxsyn.runtime.backend import BackendConfig
from jaxsyn.storage import fingerprint, versioned_json
from jaxsyn.tokenization.chat_format import ChatFormat
from jaxsyn.training.memory_estimate import MAX_CACHED_TEACHER_BATCHES
from jaxsyn.training.objectives import logprobs
from jaxsyn.training.objectives.teacher_schedule import PromptIndices, TeacherSchedule

_FORMAT_VERSION = 1
_COMPLETIONS_KEY = "answers"
_MIN_TABLE_LENGTH = 1024  # tokens; tables are padded to a power of two, to limit the compiled shapes


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeacherConfig:
    """The settings of a `TeacherCache`.

    Attributes:
        sampling: The teacher's sampling parameters. `sampling.seed` also determines the order of the prompts.
        student_chat_format: The chat format of the model in training, which may include a postfix.
        max_length: The maximum number of tokens in a student sequence.
        prompts_per_step: The number of reference prompts in a step.
        step_count: The total number of steps.
        model_fingerprint: The fingerprint of the teacher's weights, for the cache keys.
        cache_directory: The directory of the stored completions.
    """

    sampling: Sampling
    student_chat_format: ChatFormat
    max_length: int
    prompts_per_step: int
    step_count: int
    model_fingerprint: str
    cache_directory: Path


class _EncodedPrompt(NamedTuple):
    """A truncated reference prompt with the student's token ids, and the teacher's token ids for each variant."""

    prompt: Prompt
    student_ids: TokenIds
    teacher_variant_ids: list[TokenIds]


class _CompletedPrompt(NamedTuple):
    """The student's sequence and the teacher's sequence for each prompt variant, with a shared completion."""

    student_sequence: TokenizedExample
    teacher_sequences: list[TokenizedExample]


class _StateTable(NamedTuple):
    """The hidden states of a batch's completions, and the range of each prompt index on their token axis."""

    hidden_states: Float[Array, "variants tokens hidden"]
    token_ranges: dict[int, range]


class TeacherCache:
    """Reference sequences and teacher hidden states, indexed by position (see `teacher_schedule`).

    With context-aware decoding, each prompt has a second variant without its context.
    """

    def __init__(
        self, generator: TextGenerator, prompts: Sequence[Prompt], config: TeacherConfig, backend: BackendConfig
    ) -> None:
        """Creates an empty cache. `generator` is the base model, with a chat format that has no postfix."""
        self._generator = generator
        self._prompts = prompts
        self._config = config
        self._model = generator.engine.model
        self._packer = generator.engine.packer
        self._variant_count = 2 if generator.context_aware_config else 1
        self._is_resumed_run = config.cache_directory.exists()
        batch_size = backend.get_teacher_batch_size(config.sampling.max_new_tokens)
        self._schedule = TeacherSchedule(
            len(prompts),
            seed=config.sampling.seed,
            batch_size=batch_size,
            first_batch_size=config.prompts_per_step if backend.uses_short_first_teacher_batch else batch_size,
            position_count=config.step_count * config.prompts_per_step,
        )
        self._batch_sharding = sharding.get_batch_sharding(self._model.mesh)
        self._table_sharding = sharding.get_replicated_sharding(self._model.mesh)
        self._forward_program = compilation.Program(
            functools.partial(logprobs.compute_target_hidden_states, self._model), out_shardings=self._batch_sharding
        )
        self._write_program = compilation.jit(
            _write_states, donate_argnames="state_table", out_shardings=self._table_sharding
        )
        self._read_program = compilation.jit(self._read_states, out_shardings=self._batch_sharding)
        self._get_completed_prompts = functools.lru_cache(MAX_CACHED_TEACHER_BATCHES)(self._complete_prompts)
        self._get_state_table = functools.lru_cache(MAX_CACHED_TEACHER_BATCHES)(self._compute_state_table)

    def get_student_sequence(self, position: int) -> TokenizedExample:
        """Returns the prompt at `position` in the student's format, with the teacher's completion."""
        prompt_index = self._schedule.get_prompt_index(position)
        return self._get_completed_prompts(self._schedule.get_batch(prompt_index))[prompt_index].student_sequence

    def get_approximate_sequence(self, position: int) -> TokenizedExample:
        """Returns the prompt at `position` with a completion from the first batch, to estimate the sequence length."""
        _, student_ids = self._truncate_prompt(self._schedule.get_prompt_index(position))
        first_batch_sequence = self.get_student_sequence(position % self._schedule.first_batch_size)
        return TokenizedExample(student_ids, first_batch_sequence.completion_ids)

    def gather_states(self, positions: Int[np.ndarray, "rows length"]) -> TeacherTargets:
        """Gathers the teacher's hidden states for a micro-batch.

        Args:
            positions: For each target, the position of its reference sequence, or -1 for any other target.

        Returns:
            States of shape (rows, length, hidden), which are 0 where `positions` is -1.
        """
        tables_by_batch: dict[PromptIndices, tuple[_StateTable, np.ndarray]] = {}
        for position in np.unique(positions[positions >= 0]).tolist():
            prompt_index = self._schedule.get_prompt_index(position)
            batch_prompt_indices = self._schedule.get_batch(prompt_index)
            if batch_prompt_indices not in tables_by_batch:
                tables_by_batch[batch_prompt_indices] = (
                    self._get_state_table(batch_prompt_indices),
                    np.full(positions.shape, -1, np.int32),
                )
            state_table, token_indices = tables_by_batch[batch_prompt_indices]
            token_indices[positions == position] = state_table.token_ranges[prompt_index]
        state_shape = (*positions.shape, self._model.config.hidden_size)
        hidden_states = [jnp.zeros(state_shape, self._model.dtype, device=self._batch_sharding)] * self._variant_count
        for state_table, token_indices in tables_by_batch.values():
            hidden_states = self._read_program(hidden_states, state_table.hidden_states, token_indices)
        return TeacherTargets(
            hidden_states[0], sharding.shard_batch(positions >= 0, self._model.mesh), *hidden_states[1:]
        )

    def get_state_specs(self, batch_shape: tuple[int, ...]) -> TeacherTargets:
        """Returns the specs of the result of `gather_states` for a micro-batch of shape (rows, length)."""
        state_shape = (*batch_shape, self._model.config.hidden_size)
        state_spec: Any = jax.ShapeDtypeStruct(state_shape, self._model.dtype, sharding=self._batch_sharding)
        mask_spec: Any = jax.ShapeDtypeStruct(batch_shape, bool, sharding=self._batch_sharding)
        return TeacherTargets(state_spec, mask_spec, state_spec if self._generator.context_aware_config else None)

    def _truncate_prompt(self, prompt_index: int) -> tuple[Prompt, TokenIds]:
        max_prompt_length = self._config.max_length - self._config.sampling.max_new_tokens
        return self._config.student_chat_format.truncate_and_encode_prompt(
            self._prompts[prompt_index], max_prompt_length
        )

    def _encode_prompt(self, prompt_index: int) -> _EncodedPrompt:
        prompt, student_ids = self._truncate_prompt(prompt_index)
        prompt_variants = [prompt, prompt.remove_context()] if self._generator.context_aware_config else [prompt]
        variant_ids: list[TokenIds] = [
            self._generator.chat_format.encode_prompt(prompt_variant) for prompt_variant in prompt_variants
        ]
        return _EncodedPrompt(prompt, student_ids, variant_ids)

    def _complete_prompts(self, batch_prompt_indices: PromptIndices) -> dict[int, _CompletedPrompt]:
        """Returns the sequences of `batch_prompt_indices` by prompt index, generating any uncached completions."""
        encoded_prompts = [self._encode_prompt(prompt_index) for prompt_index in batch_prompt_indices]
        cache_path = self._get_cache_path(batch_prompt_indices, encoded_prompts)
        completions = distributed.broadcast_from_primary(
            lambda: self._load_completions(batch_prompt_indices, cache_path)
        )
        if completions is None:
            prompts = (encoded_prompt.prompt for encoded_prompt in encoded_prompts)
            replies = self._generator.generate(prompts, self._config.sampling, prompt_indices=batch_prompt_indices)
            completions = [reply.token_ids for reply in replies]
            self._generator.engine.release_cache()  # the memory plan does not include the KV cache
            if jax.process_index() == 0:
                versioned_json.write_versioned_json(
                    cache_path, {_COMPLETIONS_KEY: completions}, version=_FORMAT_VERSION
                )
        return {
            prompt_index: _CompletedPrompt(
                TokenizedExample(encoded_prompt.student_ids, completion_ids),
                [TokenizedExample(prompt_ids, completion_ids) for prompt_ids in encoded_prompt.teacher_variant_ids],
            )
            for prompt_index, encoded_prompt, completion_ids in zip(
                batch_prompt_indices, encoded_prompts, completions, strict=True
            )
        }

    def _load_completions(self, batch_prompt_indices: PromptIndices, cache_path: Path) -> list[TokenIds] | None:
        """Reads the completions of `batch_prompt_indices` from `cache_path` or from a file of release 0.1.

        Returns None if neither file exists.
        """
        if cache_path.exists():
            return _read_completions(cache_path)
        if not self._is_resumed_run:
            return None
        for stored_batch in self._schedule.list_release_0_1_batches(batch_prompt_indices[0]):
            if set(batch_prompt_indices) <= set(stored_batch):
                stored_path = self._get_cache_path(stored_batch, list(map(self._encode_prompt, stored_batch)))
                if stored_path.exists():
                    completions = _read_completions(stored_path)
                    return [completions[stored_batch.index(prompt_index)] for prompt_index in batch_prompt_indices]
        return None

    def _get_cache_path(self, batch_prompt_indices: PromptIndices, encoded_prompts: Sequence[_EncodedPrompt]) -> Path:
        context_aware_config = self._generator.context_aware_config
        cache_key = fingerprint.compute_fingerprint(
            self._config.model_fingerprint,
            self._config.sampling,
            context_aware_config.to_stored_dict() if context_aware_config else None,
            batch_prompt_indices,
            [encoded_prompt.teacher_variant_ids for encoded_prompt in encoded_prompts],
        )
        return self._config.cache_directory / f"{cache_key}.json"

    def _compute_state_table(self, batch_prompt_indices: PromptIndices) -> _StateTable:
        """Asynchronously dispatches the teacher's forward passes over the completions of `batch_prompt_indices`."""
        sequences: list[TokenizedExample] = []
        token_ranges: dict[int, range] = {}
        token_count = 0
        for prompt_index, completed_prompt in self._get_completed_prompts(batch_prompt_indices).items():
            sequences += completed_prompt.teacher_sequences
            completion_length = len(completed_prompt.student_sequence.completion_ids)
            token_ranges[prompt_index] = range(token_count, token_count + completion_length)
            token_count += completion_length

        mesh = self._model.mesh
        params = dict(self._generator.params)
        rows = self._packer.pack_rows(sequences)
        self._packer = self._packer.select_length_buckets(rows)
        packed_batches = [packed_batch for _, packed_batch in self._packer.iter_micro_batches(rows)]
        for packed_batch in {packed_batch.shape: packed_batch for packed_batch in packed_batches}.values():
            self._forward_program.start_compilation(params, sharding.shard_batch(packed_batch, mesh))

        table_length = packing.round_up_to_bucket(token_count, buckets_per_octave=1, min_step=_MIN_TABLE_LENGTH)
        table_shape = (self._variant_count, table_length, self._model.config.hidden_size)
        state_table = jnp.zeros(table_shape, self._model.dtype, device=self._table_sharding)
        for packed_batch in packed_batches:
            sequence_ids = packed_batch.sequence_ids
            token_indices = np.full(sequence_ids.shape, table_length, np.int32)  # out of bounds for padding
            for sequence_id in np.unique(sequence_ids[sequence_ids >= 0]):
                token_indices[sequence_ids == sequence_id] = token_ranges[
                    batch_prompt_indices[sequence_id // self._variant_count]
                ]
            hidden_states = self._forward_program(params, sharding.shard_batch(packed_batch, mesh))
            state_table = self._write_program(
                state_table, hidden_states, sequence_ids % self._variant_count, token_indices
            )
        return _StateTable(state_table, token_ranges)

    def _read_states(
        self,
        hidden_states: list[Float[Array, "rows length hidden"]],
        state_table: Float[Array, "variants tokens hidden"],
        token_indices: Int[Array, "rows length"],
    ) -> list[Float[Array, "rows length hidden"]]:
        """Replaces `hidden_states` by entries of `state_table` where `token_indices` >= 0.

        With context-aware decoding, `hidden_states[1]` holds the contrastive hidden states.
        """
        table_states = list(jnp.take(state_table, token_indices, axis=1, mode="clip").astype(jnp.float32))
        if context_aware_config := self._generator.context_aware_config:
            # Logits are linear in the hidden states, so combining the states combines the logits.
            table_states[1] = sampling_params.combine_logits(
                table_states[0], table_states[1], context_aware_config.weight
            )
        is_in_table = (token_indices >= 0)[..., None]
        return [
            jnp.where(is_in_table, table_state.astype(hidden_state.dtype), hidden_state)
            for table_state, hidden_state in zip(table_states, hidden_states, strict=True)
        ]


def _read_completions(cache_path: Path) -> list[TokenIds]:
    return versioned_json.read_versioned_json(cache_path, version=_FORMAT_VERSION)[_COMPLETIONS_KEY]


def _write_states(
    state_table: Float[Array, "variants tokens hidden"],
    hidden_states: Float[Array, "rows length hidden"],
    variant_indices: Int[Array, "rows length"],
    token_indices: Int[Array, "rows length"],
) -> Float[Array, "variants tokens hidden"]:
    """Scatters `hidden_states` into `state_table`, skipping `token_indices` that are out of bounds."""
    return state_table.at[variant_indices, token_indices].set(hidden_states, mode="drop")
