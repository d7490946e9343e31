"""Selection of a run's training and held-out examples under a sequence limit."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Literal

import numpy as np

from jaxsyn.config import data_usage
from jaxsyn.config.schema import Algorithm, Config
from jaxsyn.data.tasks.names import NamesTask
from jaxsyn.data.types import Conversation, Prompt
from jaxsyn.datagen.document_rows import ROWS_PER_CHUNK
from jaxsyn.errors import UserError
from jaxsyn.pipelines import document_split, held_out_split, row_lengths
from jaxsyn.pipelines.document_split import DocumentSplit
from jaxsyn.pipelines.row_lengths import MeasuredRow
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.tokenization.chat_format import ChatFormat, PromptTooLongError
from jaxsyn.training.dataset import TrainingDataset, encode_example

logger = logging.getLogger(__name__)

MAX_SKIPPED_FRACTION = 0.1
_NAMES_SAMPLE_SIZE = 48
_NAMES_LENGTH_Z_SCORE = 7  # the length bound, in standard deviations above the sample's mean length
_TRUNCATION_MARGIN_TOKENS = 96  # a row with this many tokens available for evidence fits without a trial truncation


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingData:
    """All rows of a run with their lengths, before a sequence limit is applied.

    Attributes:
        config: The run's configuration.
        chat_format: The format that the rows were measured with.
        task_rows: The rows of `data.train`. Empty for the names task and at `train.alpha` 0.
        reference_rows: The rows of `data.reference`. With `document_split`, their questions are placeholders.
        names_task: The generator of examples, if the run trains on the names task.
        max_names_length: An upper bound on the length of a names example, or 0 without `names_task`.
        max_skipped_fraction: The fraction of over-length rows above which selection fails.
        document_split: The document chunks, if `data.reference` consists of documents.
    """

    config: Config
    chat_format: ChatFormat
    task_rows: Sequence[MeasuredRow]
    reference_rows: Sequence[MeasuredRow]
    names_task: NamesTask | None
    max_names_length: int
    max_skipped_fraction: float
    document_split: DocumentSplit | None

    def compute_max_packed_length(self, max_length: int) -> int:
        """Returns the token count of the longest packed row under the sequence limit `max_length`."""
        packed_lengths = (
            min(row.length, max_length) + min(row.packed_length - row.length, max_length)
            for row in (*self.task_rows, *self.reference_rows)
            if row.length <= max_length or row.is_upper_bound or self.config.train.truncate
        )
        return max(self.max_names_length, max(packed_lengths, default=0))

    def limit_document_rows(self, row_count: int) -> "TrainingData":
        """Returns the data of a shorter run on `document_split`, so that no unused question is generated."""
        assert self.document_split
        reference_split = self.document_split.limit_training_rows(row_count)
        reference_rows = self.reference_rows[: len(reference_split.training_chunks) * ROWS_PER_CHUNK]
        return dataclasses.replace(self, document_split=reference_split, reference_rows=reference_rows)

    def select_rows(self, max_length: int, limit_name: str) -> tuple[TrainingDataset, list[Prompt]]:
        """Returns the dataset and the reference prompts. `limit_name` describes `max_length` in messages."""
        data_config = self.config.data
        reference_rows = self._filter_rows(
            self.reference_rows, max_length, limit_name, data_source=data_config.reference
        )
        reference_examples = [row.examples[0] for row in reference_rows]
        if self.names_task:
            dataset = self._create_names_dataset(self.names_task, max_length)
            return dataset, [example.prompt for example in reference_examples]

        fingerprint = ""
        if self.task_rows:
            task_rows = self._filter_rows(self.task_rows, max_length, limit_name, data_source=data_config.train)
            training_examples, held_out_examples = self._split_rows(task_rows, data_config.train)
            fingerprint = _compute_examples_fingerprint(training_examples)
        elif self.document_split:
            training_examples = reference_examples
            placeholder_rows = document_split.make_placeholder_rows(self.document_split.held_out_chunks)
            held_out_examples = placeholder_rows[: self.config.eval.examples]
        else:  # without a task, the final evaluation uses held-out reference prompts
            training_examples, held_out_examples = self._split_rows(reference_rows, data_config.reference)
            reference_examples = training_examples
        dataset = TrainingDataset(
            get_example=training_examples.__getitem__,
            example_count=len(training_examples),
            held_out_examples=held_out_examples,
            fingerprint=fingerprint,
            chat_format=self.chat_format,
            max_length=max_length,
            seed=self.config.seed,
        )
        return dataset, [example.prompt for example in reference_examples]

    def _create_names_dataset(self, names_task: NamesTask, max_length: int) -> TrainingDataset:
        if self.max_names_length > max_length:  # truncating a list would change its answer
            raise UserError(
                f"data.names_per_list={self.config.data.names_per_list} requires up to {self.max_names_length} tokens "
                f"per example, but the sequence limit is {max_length}. Decrease data.names_per_list, or increase "
                "train.max_length within the model's max_position_embeddings"
            )

        def get_example(example_index: int, split_name: Literal["train", "held_out"] = "train") -> Conversation:
            return Conversation.from_example(names_task.generate_example(example_index, split_name))

        return TrainingDataset(
            get_example=get_example,
            example_count=None,
            held_out_examples=[
                get_example(example_index, "held_out") for example_index in range(self.config.eval.examples)
            ],
            fingerprint=_compute_examples_fingerprint(
                [get_example(example_index) for example_index in range(_NAMES_SAMPLE_SIZE)]
            ),
            chat_format=self.chat_format,
            max_length=max_length,
            seed=self.config.seed,
        )

    def _filter_rows(
        self, rows: Sequence[MeasuredRow], max_length: int, limit_name: str, *, data_source: str
    ) -> list[MeasuredRow]:
        """Returns the rows that fit `max_length`, after truncation if `train.truncate` is set."""
        uses_truncation = self.config.train.truncate
        selected_rows = []
        skipped_rows = []
        for row in rows:
            if row.is_upper_bound and row.length > max_length:
                row = row_lengths.measure_row(row.examples[0], self.chat_format, self.config.data.reference_tokens)
            if row.length <= max_length or (uses_truncation and self._is_row_truncatable(row, max_length)):
                selected_rows.append(row)
            else:
                skipped_rows.append(row)
        limit_text = f"{max_length:,} tokens ({limit_name})"
        if truncated_row_count := sum(row.length > max_length for row in selected_rows):
            logger.warning(
                "%s: %d of %d rows are truncated to %s.", data_source, truncated_row_count, len(rows), limit_text
            )
        if not skipped_rows:
            return selected_rows

        longest_row = max(skipped_rows, key=lambda row: row.length)
        skip_message = f"{data_source}: {len(skipped_rows):,} of {len(rows):,} rows do not fit in {limit_text}"
        if uses_truncation:
            skip_message += ", even with their evidence truncated"
        skip_message += (
            f"; the longest is {longest_row.examples[0].source_location}, with {longest_row.length:,} tokens"
        )
        if not selected_rows or len(skipped_rows) > self.max_skipped_fraction * len(rows):
            skip_message += (
                f". At most {MAX_SKIPPED_FRACTION:.0%} may be skipped: split the documents or increase the limit"
            )
            if not uses_truncation:
                skip_message += (
                    ". train.truncate=true truncates evidence instead, which trains the model to hallucinate"
                )
            raise UserError(skip_message)
        logger.warning("%s. These rows are skipped.", skip_message)
        return selected_rows

    def _is_row_truncatable(self, row: MeasuredRow, max_length: int) -> bool:
        """Returns whether truncating the evidence reduces every example of `row` to at most `max_length` tokens."""
        for example in row.examples:
            token_limit = max_length - (0 if example.completions else self.config.data.reference_tokens)
            if len(example.prompt.evidence) == 1:
                example_without_context = dataclasses.replace(example, prompt=example.prompt.remove_context())
                min_length = row_lengths.measure_row(example_without_context, self.chat_format).length
                if min_length + _TRUNCATION_MARGIN_TOKENS <= token_limit:
                    continue
            try:
                encode_example(example, self.chat_format, token_limit)
            except PromptTooLongError:
                return False
        return True

    def _split_rows(
        self, rows: Sequence[MeasuredRow], data_source: str
    ) -> tuple[list[Conversation], list[Conversation]]:
        """Returns the training examples and the held-out examples of `rows`."""
        held_out_indices = held_out_split.select_held_out_indices(
            [row.examples[-1] for row in rows], self.config.eval.examples, self.config.seed
        )
        training_rows = [row for row_index, row in enumerate(rows) if row_index not in held_out_indices]
        held_out_rows = [rows[row_index] for row_index in sorted(held_out_indices)]
        logger.info(
            f"{data_source}: {len(training_rows)} rows to train on, {len(held_out_rows)} held out for the "
            "final evaluation."
        )
        training_examples = [example for row in training_rows for example in row.examples]
        held_out_examples = [example for row in held_out_rows for example in row.examples]
        return training_examples, held_out_examples


def measure_training_data(
    config: Config,
    algorithm: Algorithm,
    chat_format: ChatFormat,
    *,
    task_rows: Sequence[Conversation],
    reference_rows: Sequence[Conversation],
    reference_split: DocumentSplit | None,
    max_skipped_fraction: float,
) -> TrainingData:
    """Measures every row, which also detects rows that the chat template rejects before training starts.

    If `reference_split` is set, the reference rows are made from its document chunks and `reference_rows` is ignored.
    """
    reply_token_count = config.data.reference_tokens
    names_task = None
    max_names_length = 0
    if data_usage.uses_names_task(config, algorithm):
        names_task = NamesTask(config.data.names, config.data.names_per_list, config.seed)
        examples = [names_task.generate_example(example_index) for example_index in range(_NAMES_SAMPLE_SIZE)]
        example_lengths = [
            row_lengths.measure_row(Conversation.from_example(example), chat_format).length for example in examples
        ]
        max_names_length = int(np.mean(example_lengths) + _NAMES_LENGTH_Z_SCORE * np.std(example_lengths))
    if reference_split:
        measured_reference_rows = document_split.measure_placeholder_rows(
            reference_split, chat_format, reply_token_count
        )
    else:
        measured_reference_rows = row_lengths.measure_rows(reference_rows, chat_format, reply_token_count)
    return TrainingData(
        config=config,
        chat_format=chat_format,
        task_rows=row_lengths.measure_rows(task_rows, chat_format, reply_token_count),
        reference_rows=measured_reference_rows,
        names_task=names_task,
        max_names_length=max_names_length,
        max_skipped_fraction=max_skipped_fraction,
        document_split=reference_split,
    )


def _compute_examples_fingerprint(examples: Sequence[Conversation]) -> str:
    """Returns a hash of `examples`. For rows with one plain-text target, it equals the hash that release 0.1 stored."""
    return compute_fingerprint([_get_fingerprint_values(example) for example in examples])


def _get_fingerprint_values(example: Conversation) -> list[object]:
    completions = [
        completion if completion.tool_calls_json or completion.reasoning else completion.content
        for completion in example.completions
    ]
    prompt_messages = example.prompt.messages if len(example.completions) == 1 else ()
    prompt_target_indices = [
        message_index
        for message_index, message in enumerate(prompt_messages)
        if message.role == "assistant" and not message.is_masked
    ]
    return [example.prompt.get_cache_key(), completions, *prompt_target_indices]
