"""Truncation of a prompt's evidence to a token limit."""

import dataclasses
from collections.abc import Callable

from jaxsyn.data.types import EvidenceSpan, Prompt
from jaxsyn.tokenization.tokenizer import Tokenizer

# The minimum length of a truncated text. A shorter text could not support an answer.
_MIN_EVIDENCE_TOKENS = 16
_MIN_MESSAGE_TOKENS = 64


def truncate_evidence(
    prompt: Prompt, max_tokens: int, *, tokenizer: Tokenizer, encode_prompt: Callable[[Prompt], list[int]]
) -> tuple[Prompt, list[int]] | None:
    """Removes tokens from the end of each evidence span, longest span first, until `prompt` is within `max_tokens`.

    If `prompt` has no evidence, the middle of its longest message is removed, because either end may be the question.

    Args:
        prompt: The prompt to truncate.
        max_tokens: The upper bound on `len(encode_prompt(truncated_prompt))`.
        tokenizer: The tokenizer that determines the truncation offsets.
        encode_prompt: Returns a prompt's token IDs.

    Returns:
        The truncated prompt and its token IDs, or None if `prompt` exceeds `max_tokens` at the minimum length.
    """
    token_ids = encode_prompt(prompt)
    if len(token_ids) <= max_tokens:
        return prompt, token_ids
    has_evidence = bool(prompt.evidence)
    if not has_evidence:
        message_lengths = [len(message.content) for message in prompt.messages]
        max_length = max(message_lengths)
        message_span = EvidenceSpan(message_lengths.index(max_length), 0, max_length)
        prompt = dataclasses.replace(prompt, evidence=(message_span,))
    span_texts = [prompt.get_span_text(span) for span in prompt.evidence]
    min_token_count = _MIN_EVIDENCE_TOKENS if has_evidence else _MIN_MESSAGE_TOKENS
    span_indices = sorted(range(len(span_texts)), key=lambda span_index: -len(span_texts[span_index]))
    for span_index in span_indices:
        full_text = span_texts[span_index]
        end_offsets = tokenizer.get_token_end_offsets(full_text)
        token_count = len(end_offsets)
        while token_count > min_token_count:
            token_count -= len(token_ids) - max_tokens
            if token_count < min_token_count and span_index == span_indices[-1]:
                return None
            token_count = max(token_count, min_token_count)
            suffix_token_count = 0 if has_evidence else token_count // 2
            retained_prefix = full_text[: end_offsets[token_count - suffix_token_count - 1]]
            retained_suffix = full_text[end_offsets[-suffix_token_count - 1] :] if suffix_token_count else ""
            span_texts[span_index] = retained_prefix + retained_suffix
            truncated_prompt = prompt.replace_evidence(span_texts)
            token_ids = encode_prompt(truncated_prompt)
            if len(token_ids) <= max_tokens:
                evidence = truncated_prompt.evidence if has_evidence else ()
                return dataclasses.replace(truncated_prompt, evidence=evidence), token_ids
    return None
