"""Assignment of requests to the slots of a decode batch, and conversion between requests and the batch's arrays."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxsyn.data.packing import TokenIds
from jaxsyn.errors import UserError

MAX_STEPS_PER_SYNC = 16
MAX_QUERY_LENGTH = 8  # the last token and the draft tokens after it


@dataclasses.dataclass
class Request:
    """One sample of one prompt.

    Attributes:
        prompt_variants: The prompt's token ids and, for context-aware decoding, its token ids without the context.
        max_new_tokens: The output token limit; 0 or less if the prompt is at least as long as the context window.
        seed: The seed of the request's random number generator, which makes its tokens independent of the batch.
        output_token_ids: The generated tokens, including the stop token, if any.
        logprobs: The log-probability of each output token, after the temperature and before `top_p`.
    """

    prompt_variants: Sequence[TokenIds]
    max_new_tokens: int
    seed: Sequence[int]
    output_token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    is_finished: bool = False


RequestGroup = Sequence[Request]  # samples of one prompt, which share a slot: one cache row per prompt variant


class DecodeInputs(NamedTuple):
    """The state of B slots, each with V prompt variants and N samples, as host or device arrays.

    Attributes:
        last_tokens: The input tokens of the next step, which are not yet in the cache.
        prefix_lengths: The number of prefilled cache entries, which excludes the last prompt token.
        decoded_counts: The number of tokens that each sample has generated.
        uniforms: The random numbers of the next output tokens.
        history: The first prompt variant and the output tokens. Its length is 0 if there are no draft tokens.
    """

    last_tokens: Int[Any, "B V N"]
    prefix_lengths: Int[Any, "B V"]
    decoded_counts: Int[Any, " B"]
    max_new_tokens: Int[Any, " B"]
    is_finished: Bool[Any, "B N"]
    uniforms: Float[Any, "B N max_output_length 2"]
    history: Int[Any, "B capacity"]


class DecodeOutputs(NamedTuple):
    """The tokens generated between two host syncs. Each sample of slot i has `token_counts[i]` valid entries."""

    token_ids: Int[Any, "B N max_output_length"]
    logprobs: Float[Any, "B N max_output_length"]
    token_counts: Int[Any, " B"]


class _Slot:
    """A request group that is being decoded, with the random numbers of all its output tokens."""

    def __init__(self, requests: RequestGroup) -> None:
        self.requests = requests
        self.decoded_count = 0
        uniforms_shape = (requests[0].max_new_tokens, 2)
        self.uniforms = np.stack([np.random.default_rng(request.seed).random(uniforms_shape) for request in requests])


class Scheduler:
    """The host-side state of a decode batch: the request group in each slot."""

    def __init__(self, slot_count: int, variant_count: int, sample_count: int) -> None:
        self.variant_count = variant_count
        self.sample_count = sample_count
        self._slots: list[_Slot | None] = [None] * slot_count

    @property
    def slot_count(self) -> int:
        return len(self._slots)

    @property
    def active_slot_count(self) -> int:
        return len(self._slots) - self._slots.count(None)

    @property
    def max_remaining_tokens(self) -> int:
        """The maximum number of tokens that an active request can still generate."""
        return max(slot.requests[0].max_new_tokens - slot.decoded_count for slot in self._slots if slot)

    def add_group(self, requests: RequestGroup) -> range:
        """Assigns `requests` to a free slot, and returns the indices of that slot's cache rows."""
        slot_index = self._slots.index(None)
        self._slots[slot_index] = _Slot(requests)
        return self._get_cache_row_indices(slot_index)

    def shrink_slots(self, slot_count: int) -> Int[np.ndarray, " rows"]:
        """Removes free slots until `slot_count` remain, and returns each remaining cache row's previous index."""
        slot_indices = sorted(range(len(self._slots)), key=lambda slot_index: self._slots[slot_index] is None)
        slot_indices = slot_indices[:slot_count]
        self._slots = [self._slots[slot_index] for slot_index in slot_indices]
        return np.array(
            [row_index for slot_index in slot_indices for row_index in self._get_cache_row_indices(slot_index)],
            np.int32,
        )

    def build_inputs(self, query_length: int, capacity: int) -> DecodeInputs:
        """Returns the inputs for steps of `query_length` tokens per sample, with cache rows of `capacity` entries."""
        slot_count = len(self._slots)
        max_output_length = MAX_STEPS_PER_SYNC * query_length
        inputs = DecodeInputs(
            last_tokens=np.zeros((slot_count, self.variant_count, self.sample_count), np.int32),
            prefix_lengths=np.zeros((slot_count, self.variant_count), np.int32),
            decoded_counts=np.zeros(slot_count, np.int32),
            max_new_tokens=np.zeros(slot_count, np.int32),
            is_finished=np.ones((slot_count, self.sample_count), bool),
            uniforms=np.zeros((slot_count, self.sample_count, max_output_length, 2), np.float32),
            history=np.zeros((slot_count, capacity if query_length > 1 else 0), np.int32),
        )
        for slot_index, slot in enumerate(self._slots):
            if slot is None:
                continue
            first_request = slot.requests[0]
            inputs.last_tokens[slot_index] = [
                [(request.output_token_ids or variant)[-1] for request in slot.requests]
                for variant in first_request.prompt_variants
            ]
            inputs.prefix_lengths[slot_index] = [len(variant) - 1 for variant in first_request.prompt_variants]
            inputs.decoded_counts[slot_index] = slot.decoded_count
            inputs.max_new_tokens[slot_index] = first_request.max_new_tokens
            inputs.is_finished[slot_index] = [request.is_finished for request in slot.requests]
            uniforms = slot.uniforms[:, slot.decoded_count :][:, :max_output_length]
            inputs.uniforms[slot_index, :, : uniforms.shape[1]] = uniforms
            if query_length > 1:
                history = [*first_request.prompt_variants[0], *first_request.output_token_ids]
                inputs.history[slot_index, : len(history)] = history
        return inputs

    def apply_outputs(self, outputs: DecodeOutputs, stop_ids: Collection[int]) -> None:
        """Appends the new tokens to their requests, and frees each slot whose samples are all finished.

        Raises:
            UserError: If a token was sampled from non-finite logits.
        """
        for slot_index, (slot, token_count) in enumerate(zip(self._slots, outputs.token_counts.tolist(), strict=True)):
            if slot is None:
                continue
            slot.decoded_count += token_count
            for sample_index, request in enumerate(slot.requests):
                if not request.is_finished:
                    token_ids = outputs.token_ids[slot_index, sample_index, :token_count]
                    logprobs = outputs.logprobs[slot_index, sample_index, :token_count]
                    _append_tokens(request, token_ids, logprobs, stop_ids=stop_ids)
            if all(request.is_finished for request in slot.requests):
                self._slots[slot_index] = None

    def _get_cache_row_indices(self, slot_index: int) -> range:
        return range(slot_index * self.variant_count, (slot_index + 1) * self.variant_count)


def _append_tokens(request: Request, token_ids: np.ndarray, logprobs: np.ndarray, *, stop_ids: Collection[int]) -> None:
    for token_id, logprob in zip(token_ids.tolist(), logprobs.tolist(), strict=True):
        if not logprob > -np.inf:
            raise UserError(
                f"the model's logits are not finite at output token {len(request.output_token_ids) + 1}: the model or "
                "checkpoint weights contain NaN or infinity. Download the model again, or use another checkpoint"
            )
        request.output_token_ids.append(token_id)
        request.logprobs.append(logprob)
        if token_id in stop_ids or len(request.output_token_ids) == request.max_new_tokens:
            request.is_finished = True
            return
