"""The training examples of a run, tokenized in an order that depends only on the seed. Imports no JAX."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from jaxsyn.data.packing import TokenizedExample
from jaxsyn.data.types import Conversation, Prompt
from jaxsyn.tokenization.chat_format import ChatFormat


@dataclasses.dataclass(frozen=True)
class TrainingDataset:
    """The examples of `data.train`.

    A position counts the examples that a run has consumed, across epochs. An example index identifies an example.

    Attributes:
        get_example: Returns the example with a given index.
        example_count: The number of examples, or None for a task that is generated on demand.
        held_out_examples: The examples that are reserved for the final evaluation.
        fingerprint: A hash of the data, which a resumed run must match.
        chat_format: The format that tokenizes the examples.
        max_length: The maximum number of tokens in a sequence.
        seed: The seed of each epoch's permutation.
    """

    get_example: Callable[[int], Conversation]
    example_count: int | None
    held_out_examples: Sequence[Conversation]
    fingerprint: str
    chat_format: ChatFormat
    max_length: int
    seed: int

    def get_example_index(self, position: int) -> int:
        """Returns the index of the example at `position`. Each epoch has a different permutation."""
        if self.example_count is None:
            return position
        epoch, offset_in_epoch = divmod(position, self.example_count)
        return int(_get_permutation(self.example_count, self.seed, epoch)[offset_in_epoch])

    def encode_example(self, example: Conversation) -> list[TokenizedExample]:
        """Returns one sequence for a supervised example, or the chosen and rejected sequences of a preference pair."""
        _, sequences = encode_example(example, self.chat_format, self.max_length)
        return sequences

    def encode_position(self, position: int) -> list[TokenizedExample]:
        """Returns the sequences of the example at `position`."""
        example = self.get_example(self.get_example_index(position))
        return self.encode_example(example)


def encode_example(
    example: Conversation, chat_format: ChatFormat, max_length: int
) -> tuple[Prompt, list[TokenizedExample]]:
    """Tokenizes `example`, truncating its evidence until every sequence has at most `max_length` tokens.

    Row selection accepts an example that needs truncation only if `train.truncate` is set.

    Returns:
        The prompt after truncation, and one sequence per completion (the prompt alone if there is no completion).
    """
    prompt = example.prompt
    sequences = _encode_completions(prompt, example, chat_format)
    while (excess_token_count := max(map(count_tokens, sequences)) - max_length) > 0:
        prompt = chat_format.truncate_prompt(
            example.prompt, len(chat_format.encode_prompt(prompt)) - excess_token_count
        )
        sequences = _encode_completions(prompt, example, chat_format)
    return prompt, sequences


def count_tokens(sequence: TokenizedExample) -> int:
    """Returns the number of prompt and completion tokens in `sequence`."""
    return len(sequence.prompt_ids) + len(sequence.completion_ids)


def _encode_completions(prompt: Prompt, example: Conversation, chat_format: ChatFormat) -> list[TokenizedExample]:
    if not example.completions:
        return [TokenizedExample(chat_format.encode_prompt(prompt))]
    if len(example.completions) == 1:
        _, sequence = chat_format.encode_targets(prompt, example.completions[0])[-1]
        return [sequence]
    return [chat_format.encode_completion(prompt, completion) for completion in example.completions]


@functools.lru_cache(maxsize=8)
def _get_permutation(example_count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng((seed, epoch)).permutation(example_count)
