"""Readers of the rows that `data.train` and `data.reference` specify."""

import logging
from collections.abc import Sequence

from jaxsyn.config.data_usage import uses_task_rows
from jaxsyn.config.schema import Algorithm, Config, DataConfig
from jaxsyn.data import reference_prompts
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.tasks import builtin_pairs, summaries
from jaxsyn.data.types import Conversation
from jaxsyn.errors import UserError
from jaxsyn.grounding.rewards import includes_builtin_reward
from jaxsyn.grounding.rollouts import filter_rows_with_documents
from jaxsyn.records import column_mapping, reader

logger = logging.getLogger(__name__)

_BUILTIN_PAIR_COUNT = 2000


def check_train_source_is_used(config: Config, algorithm: Algorithm) -> None:
    """Logs a warning if `data.train` is set but unused; raises UserError if `data.reference` is also the default."""
    data_config = config.data
    default_config = DataConfig()
    if algorithm != "dpo" and config.train.alpha == 0 and data_config.train != default_config.train:
        run_type = "GRPO" if algorithm == "grpo" else "train.alpha=0"
        warning_message = (
            f"data.train={data_config.train} is not read, because {run_type} trains on data.reference alone"
        )
        if data_config.reference == default_config.reference:
            raise UserError(f"{warning_message}. Specify it as --config.data.reference={data_config.train}")
        logger.warning("%s.", warning_message)


def read_task_rows(config: Config, algorithm: Algorithm, reader_class: type[RowReader]) -> list[Conversation]:
    """Returns the rows of `data.train` with a target. The list is empty for the names task or `train.alpha=0`."""
    train_source = config.data.train
    if uses_task_rows(config, algorithm):
        columns = column_mapping.parse_columns(config.data.columns)
        if algorithm == "dpo":
            records = reader.read_records(train_source, columns=columns)
        else:
            records = summaries.read_summary_records(train_source, "train", columns=columns)
        row_reader = reader_class("dpo" if algorithm == "dpo" else "train")
        return _filter_trainable_rows(row_reader.read_rows(records, train_source), train_source)
    if algorithm != "dpo":
        return []
    rows = [
        Conversation.from_texts(pair.prompt, pair.chosen, pair.rejected, source_location=pair.source_location)
        for pair in builtin_pairs.generate_builtin_pairs(_BUILTIN_PAIR_COUNT, config.seed)
    ]
    return _filter_trainable_rows(rows, train_source)


def read_reference_rows(config: Config, algorithm: Algorithm, reader_class: type[RowReader]) -> list[Conversation]:
    """Returns the rows of `data.reference`, in an order determined by `config.seed`."""
    reference_source = config.data.reference
    columns_flag = "--config.data.reference_columns" if uses_task_rows(config, algorithm) else "--columns"
    columns = column_mapping.parse_columns(config.data.reference_columns)
    rows = reference_prompts.read_reference_rows(
        reference_source, config.seed, columns, reader_class("generate", columns_flag)
    )
    if config.train.context_weight and not any(row.prompt.evidence for row in rows):
        raise UserError(
            f"train.context_weight={config.train.context_weight} requires prompts with a 'context', or chat logs with "
            f"documents, but {reference_source} has none of these row types"
        )
    if algorithm == "grpo" and includes_builtin_reward(config.grpo.rewards):
        return filter_rows_with_documents(rows, reference_source, columns_flag)
    return rows


def find_shared_system_message(rows: Sequence[Conversation]) -> str | None:
    """Returns the system message that all `rows` start with, or None."""
    first_messages = {row.prompt.messages[0] for row in rows}
    if len(first_messages) == 1 and (message := first_messages.pop()).role == "system":
        return message.content
    return None


def _filter_trainable_rows(rows: Sequence[Conversation], train_source: str) -> list[Conversation]:
    rows_with_target = [row for row in rows if row.completions]
    trainable_rows = [row for row in rows_with_target if len(set(row.completions)) == len(row.completions)]
    if masked_row_count := len(rows) - len(rows_with_target):
        logger.warning(
            "%s: %d rows have a false label or only weights of 0, and are skipped.", train_source, masked_row_count
        )
    if identical_pair_count := len(rows_with_target) - len(trainable_rows):
        logger.warning(
            "%s: %d pairs have the same chosen and rejected answer, and are skipped.",
            train_source,
            identical_pair_count,
        )
    if not trainable_rows:
        failure_reason = (
            "every pair is identical" if rows_with_target else "every answer has a false label or a weight of 0"
        )
        raise UserError(f"{train_source} has no trainable row: {failure_reason}")
    return trainable_rows
