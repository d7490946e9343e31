"""Token counts of training rows, for the sequence limit and the memory plan."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from jaxsyn import progress
from jaxsyn.data.types import Conversation, Message, Prompt
from jaxsyn.errors import UserError
from jaxsyn.tokenization.chat_format import ChatFormat
from jaxsyn.training.dataset import count_tokens

_MAX_FULLY_TOKENIZED_ROW_COUNT = 2000
_MAX_UNTOKENIZED_BYTES = 8192  # equals a GPU micro-batch's token budget, so the bound does not enlarge the memory plan
_BOUNDARY_TOKEN_COUNT = 4  # per message, for tokens that merge differently at its boundaries


@dataclasses.dataclass(frozen=True)
class MeasuredRow:
    """A row with its length in tokens.

    Attributes:
        examples: One conversation per training sequence of the row.
        length: The length of the longest sequence, which the sequence limit applies to.
        packed_length: `length` plus, for a preference pair, the length of the shorter completion.
        is_upper_bound: Whether both lengths are upper bounds from byte counts, because the row was not tokenized.
    """

    examples: tuple[Conversation, ...]
    length: int
    packed_length: int
    is_upper_bound: bool = False


def measure_rows(rows: Sequence[Conversation], chat_format: ChatFormat, reply_token_count: int) -> list[MeasuredRow]:
    """Applies `measure_row` to `rows`, or computes upper bounds for the short rows of a large dataset."""
    tracked_rows = progress.create_progress_bar(len(rows), "row", description="measuring", items=rows)
    if len(rows) <= _MAX_FULLY_TOKENIZED_ROW_COUNT:
        return [measure_row(row, chat_format, reply_token_count) for row in tracked_rows]
    return list(_estimate_row_lengths(tracked_rows, chat_format, reply_token_count))


def measure_row(row: Conversation, chat_format: ChatFormat, reply_token_count: int = 0) -> MeasuredRow:
    """Tokenizes `row` and returns its lengths. `reply_token_count` is added for a row without completions.

    Raises:
        UserError: If the chat template rejects the row.
    """
    try:
        if not row.completions:
            sequence_length = len(chat_format.encode_prompt(row.prompt)) + reply_token_count
            return MeasuredRow((row,), sequence_length, sequence_length)
        if len(row.completions) == 2:
            pair_sequences = (chat_format.encode_completion(row.prompt, completion) for completion in row.completions)
            shorter_sequence, longer_sequence = sorted(pair_sequences, key=count_tokens)
            sequence_length = count_tokens(longer_sequence)
            return MeasuredRow((row,), sequence_length, sequence_length + len(shorter_sequence.completion_ids))
        target_sequences = chat_format.encode_targets(row.prompt, row.completions[0])
    except UserError as error:
        raise UserError(f"{row.source_location}: {error}") from None
    sequence_length = max(count_tokens(sequence) for _, sequence in target_sequences)
    if len(target_sequences) == 1:
        return MeasuredRow((row,), sequence_length, sequence_length)
    examples = tuple(_restrict_to_targets(row, message_indices) for message_indices, _ in target_sequences)
    return MeasuredRow(examples, sequence_length, sequence_length)


def _estimate_row_lengths(
    rows: Iterable[Conversation], chat_format: ChatFormat, reply_token_count: int
) -> Iterator[MeasuredRow]:
    """Bounds each short plain-text row by its byte count, which is much faster than tokenization."""
    template_lengths_by_roles: dict[tuple[str, ...], int] = {}
    for row in rows:
        messages = (*row.prompt.messages, *row.completions)
        byte_count = sum(len(message.content.encode()) + _BOUNDARY_TOKEN_COUNT for message in messages)
        if not _is_plain_text(row) or byte_count > _MAX_UNTOKENIZED_BYTES:
            yield measure_row(row, chat_format, reply_token_count)
            continue
        roles = tuple(message.role for message in messages)
        if roles not in template_lengths_by_roles:
            placeholder_messages = tuple(Message(role, "x") for role in roles)
            prompt_message_count = len(row.prompt.messages)
            placeholder_row = dataclasses.replace(
                row,
                prompt=Prompt(placeholder_messages[:prompt_message_count]),
                completions=placeholder_messages[prompt_message_count:],
            )
            template_lengths_by_roles[roles] = measure_row(
                placeholder_row, chat_format, reply_token_count
            ).packed_length
        length_bound = template_lengths_by_roles[roles] + byte_count
        yield MeasuredRow((row,), length_bound, length_bound, is_upper_bound=True)


def _is_plain_text(row: Conversation) -> bool:
    """Returns whether `row` has no tools, prefill, reasoning or assistant message in its prompt."""
    prompt = row.prompt
    return (
        not (prompt.tools_json or prompt.prefill)
        and all(message.role in ("system", "user") for message in prompt.messages)
        and not any(completion.tool_calls_json or completion.reasoning for completion in row.completions)
    )


def _restrict_to_targets(row: Conversation, target_indices: Sequence[int]) -> Conversation:
    """Returns the prefix of `row` that ends at the last of `target_indices`, with earlier targets masked."""
    first_target_index = target_indices[0]
    last_target_index = target_indices[-1]
    if last_target_index == len(row.prompt.messages):
        prompt = row.prompt
        completions = row.completions
    else:
        prompt = row.prompt.get_prefix(last_target_index)
        completions = (row.prompt.messages[last_target_index],)
    masked_messages = (
        message._replace(is_masked=True) if message.role == "assistant" else message
        for message in prompt.messages[:first_target_index]
    )
    prompt = dataclasses.replace(prompt, messages=(*masked_messages, *prompt.messages[first_target_index:]))
    return dataclasses.replace(row, prompt=prompt, completions=completions)
