"""Text generation: conversion between prompts and replies, and the engine's requests."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from jaxsyn.data.types import Prompt, Reply
from jaxsyn.inference.engine import Engine
from jaxsyn.inference.sampling_params import ContextAwareDecodingConfig, Sampling
from jaxsyn.inference.scheduler import Request
from jaxsyn.tokenization.chat_format import ChatFormat


@dataclasses.dataclass(frozen=True)
class TextGenerator:
    """A loaded model with its chat format.

    Attributes:
        engine: The decode engine, which generators with different weights can share.
        params: The weights, which may still be loading.
        chat_format: The chat format that encodes prompts and decodes replies.
        context_aware_config: The parameters of context-aware decoding, or None if it is disabled.
    """

    engine: Engine
    params: Mapping[str, Any] = dataclasses.field(repr=False)
    chat_format: ChatFormat
    context_aware_config: ContextAwareDecodingConfig | None = None

    def generate(
        self, prompts: Iterable[Prompt], sampling: Sampling, *, prompt_indices: Iterable[int] | None = None
    ) -> Iterator[Reply]:
        """Generates one reply per prompt. Consecutive identical prompts share their cache entries.

        Args:
            prompts: The prompts, which are read lazily.
            sampling: The sampling parameters.
            prompt_indices: The index of each prompt, which seeds its sampling together with `sampling.seed`. The
                default is `itertools.count()`.

        Returns:
            The replies in the order of `prompts`. A prompt that fills the model's context window is not truncated: its
            reply is empty, with the finish reason "too_long".
        """
        indexed_prompts = zip(itertools.count() if prompt_indices is None else prompt_indices, prompts, strict=False)
        requests = (self._make_request(prompt, prompt_index, sampling) for prompt_index, prompt in indexed_prompts)
        finished_requests = self.engine.complete_requests(
            self.params, requests, sampling, context_aware_config=self.context_aware_config
        )
        return map(self._make_reply, finished_requests)

    def _make_request(self, prompt: Prompt, prompt_index: int, sampling: Sampling) -> Request:
        prompt_variants = [prompt, prompt.remove_context()] if self.context_aware_config else [prompt]
        variant_ids = [self.chat_format.encode_prompt(variant) for variant in prompt_variants]
        available_token_count = self.engine.model.config.max_position_embeddings - len(variant_ids[0])
        max_new_tokens = min(sampling.max_new_tokens, available_token_count)
        return Request(variant_ids, max_new_tokens, (sampling.seed, prompt_index), is_finished=max_new_tokens <= 0)

    def _make_reply(self, request: Request) -> Reply:
        token_ids = request.output_token_ids
        prompt_length = len(request.prompt_variants[0])
        if not token_ids:
            return Reply("", "too_long", prompt_length)
        has_stop_token = token_ids[-1] in self.engine.stop_ids
        reply_text = self.chat_format.decode_reply(token_ids[:-1] if has_stop_token else token_ids)
        return Reply(reply_text, "stop" if has_stop_token else "length", prompt_length, tuple(token_ids))
