"""The device program that runs several decode steps between two host syncs."""

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxsyn.inference.cache_layout import StepLayout
from jaxsyn.inference.flash_cache import FlashCache
from jaxsyn.inference.paged_cache import PagedCache
from jaxsyn.inference.sampling import sample_tokens
from jaxsyn.inference.sampling_params import ContextAwareDecodingConfig, Sampling, combine_logits
from jaxsyn.inference.scheduler import MAX_STEPS_PER_SYNC, DecodeInputs, DecodeOutputs
from jaxsyn.kernels.cross_entropy import apply_min_p_mask
from jaxsyn.models.llama.modeling import LlamaModel, apply_model, get_output_embedding
from jaxsyn.runtime.sharding import Params

KvCache = FlashCache | PagedCache
_MAX_NGRAM_LENGTH = 4


class DecodeSettings(NamedTuple):
    """Decoding parameters as arrays. They are traced, so changing a value causes no recompilation."""

    temperature: Float[Any, ""]
    top_p: Float[Any, ""]
    context_weight: Float[Any, ""]
    uses_min_p_mask: Bool[Any, ""]
    stop_ids: Int[Any, " stop_id_count"]
    min_active_slot_count: Int[Any, ""]  # the loop returns to the host when fewer slots are active


def make_decode_settings(
    sampling: Sampling, context_aware_config: ContextAwareDecodingConfig | None, stop_ids: Collection[int]
) -> DecodeSettings:
    """Converts the decoding parameters to arrays, with `min_active_slot_count` = 1."""
    context_aware_config = context_aware_config or ContextAwareDecodingConfig(weight=0)
    return DecodeSettings(
        temperature=np.float32(sampling.temperature),
        top_p=np.float32(sampling.top_p),
        context_weight=np.float32(context_aware_config.weight),
        uses_min_p_mask=np.bool_(context_aware_config.uses_min_p_mask),
        stop_ids=np.array(sorted(stop_ids), np.int32),
        min_active_slot_count=np.int32(1),
    )


class _LoopState(NamedTuple):
    step_index: Int[Array, ""]
    cache: KvCache
    inputs: DecodeInputs
    outputs: DecodeOutputs


def decode_tokens(
    model: LlamaModel, params: Params, cache: KvCache, inputs: DecodeInputs, settings: DecodeSettings
) -> tuple[DecodeOutputs, KvCache]:
    """Runs up to `MAX_STEPS_PER_SYNC` decode steps.

    Args:
        model: The model to sample from.
        params: The weights of `model`.
        cache: The key-value cache, with one row per slot and prompt variant.
        inputs: The state of the slots. Its shapes determine the number of tokens in a step.
        settings: The sampling parameters and stopping conditions.

    Returns:
        The generated tokens and the updated cache.
    """

    def should_continue_loop(loop_state: _LoopState) -> Array:
        active_slot_count = jnp.sum(~loop_state.inputs.is_finished.all(axis=1))
        return (loop_state.step_index < MAX_STEPS_PER_SYNC) & (active_slot_count >= settings.min_active_slot_count)

    output_shape = inputs.uniforms.shape[:3]
    outputs = DecodeOutputs(
        jnp.zeros(output_shape, jnp.int32), jnp.zeros(output_shape), jnp.zeros(output_shape[0], jnp.int32)
    )
    loop_state = _LoopState(jnp.int32(0), cache, inputs, outputs)
    loop_state = jax.lax.while_loop(
        should_continue_loop, functools.partial(_run_step, model, params, settings=settings), loop_state
    )
    return loop_state.outputs, loop_state.cache


def _run_step(model: LlamaModel, params: Params, loop_state: _LoopState, *, settings: DecodeSettings) -> _LoopState:
    """Samples the next token of each sample, and one further token for each correct draft token."""
    inputs = loop_state.inputs
    outputs = loop_state.outputs
    slot_count, variant_count, sample_count = inputs.last_tokens.shape
    query_length = inputs.uniforms.shape[2] // MAX_STEPS_PER_SYNC
    slot_indices = jnp.arange(slot_count)[:, None]
    query_offsets = jnp.arange(query_length)
    is_active = ~inputs.is_finished.all(axis=1)
    history_lengths = inputs.prefix_lengths[:, 0] + inputs.decoded_counts + 1

    input_ids = inputs.last_tokens
    draft_ids = jnp.zeros((slot_count, 0), jnp.int32)
    if query_length > 1:  # implies sample_count == 1
        draft_ids = propose_draft_tokens(inputs.history, history_lengths, query_length - 1)
        input_ids = jnp.concatenate([input_ids, jnp.repeat(draft_ids[:, None], variant_count, axis=1)], axis=2)
    # An inactive slot has length 0, so that attention reads none of its entries.
    prefix_lengths = (inputs.prefix_lengths * is_active[:, None]).ravel()
    decoded_counts = jnp.repeat(inputs.decoded_counts * is_active, variant_count)
    layout = StepLayout(prefix_lengths, decoded_counts, sample_count, query_length)
    logits, cache = _compute_logits(model, params, input_ids, cache=loop_state.cache, layout=layout, settings=settings)

    output_indices = outputs.token_counts[:, None] + query_offsets
    uniforms = inputs.uniforms[slot_indices, :, output_indices].reshape(-1, 2)
    token_ids, logprobs = sample_tokens(
        model.kernels, logits, uniforms, temperature=settings.temperature, top_p=settings.top_p
    )
    token_ids = token_ids.reshape(slot_count, query_length, sample_count)
    logprobs = logprobs.reshape(slot_count, query_length, sample_count)
    is_last_token = (token_ids[..., None] == settings.stop_ids).any(axis=-1)
    is_last_token |= (inputs.decoded_counts[:, None] + query_offsets + 1 >= inputs.max_new_tokens[:, None])[..., None]
    is_draft_correct = (token_ids[:, :-1, 0] == draft_ids) & ~is_last_token[:, :-1, 0]
    last_offsets = jnp.cumprod(is_draft_correct, axis=1, dtype=jnp.int32).sum(axis=1)
    accepted_counts = (last_offsets + 1) * is_active

    history = inputs.history
    if query_length > 1:
        history = history.at[slot_indices, history_lengths[:, None] + query_offsets].set(token_ids[..., 0], mode="drop")
    inputs = inputs._replace(
        last_tokens=jnp.repeat(token_ids[slot_indices, last_offsets[:, None]], variant_count, axis=1),
        decoded_counts=inputs.decoded_counts + accepted_counts,
        is_finished=inputs.is_finished | is_last_token[slot_indices[:, 0], last_offsets],
        history=history,
    )
    outputs = DecodeOutputs(
        outputs.token_ids.at[slot_indices, :, output_indices].set(token_ids),
        outputs.logprobs.at[slot_indices, :, output_indices].set(logprobs),
        outputs.token_counts + accepted_counts,
    )
    return _LoopState(loop_state.step_index + 1, cache, inputs, outputs)


def _compute_logits(
    model: LlamaModel,
    params: Params,
    input_ids: Int[Array, "B V Q"],
    *,
    cache: KvCache,
    layout: StepLayout,
    settings: DecodeSettings,
) -> tuple[Float[Array, "BQ vocabulary"], KvCache]:
    """Returns the logits of Q tokens in each of B slots, combined over the V prompt variants, and the updated cache."""
    _, variant_count, token_count = input_ids.shape
    attention = cache.make_attention(model, layout)
    hidden_states, keys_values = apply_model(
        model, params, input_ids.reshape(-1, token_count), layout.positions, attention=attention
    )
    logits = model.kernels.compute_logits(hidden_states.reshape(input_ids.size, -1), get_output_embedding(params))
    if variant_count > 1:
        variant_logits = logits.reshape(*input_ids.shape, -1).swapaxes(0, 1)
        conditional_logits, unconditional_logits = variant_logits.reshape(2, -1, logits.shape[1])
        logits = combine_logits(conditional_logits, unconditional_logits, settings.context_weight)
        # NaN is not masked, so that the scheduler detects it.
        is_maskable = settings.uses_min_p_mask & ~jnp.isnan(logits)
        logits = jnp.where(is_maskable, apply_min_p_mask(model.kernels, logits, conditional_logits), logits)
    return logits, cache.apply_step_outputs(keys_values, layout)


def propose_draft_tokens(
    history: Int[Array, "B S"], history_lengths: Int[Array, " B"], draft_count: int
) -> Int[Array, "B draft_count"]:
    """Proposes draft tokens by prompt lookup, because a grounded reply often contains n-grams of its prompt.

    Each output position has separate random numbers, so draft tokens change only the number of steps and the rounding.

    Args:
        history: The prompt and output tokens of each row.
        history_lengths: The number of valid tokens in each row of `history`.
        draft_count: The number of tokens to propose per row.

    Returns:
        The tokens after the most recent earlier occurrence of the longest suffix of up to `_MAX_NGRAM_LENGTH` tokens,
        repeated cyclically if there are fewer than `draft_count`.
    """
    row_indices = jnp.arange(len(history))[:, None]
    token_indices = jnp.arange(history.shape[1])
    row_lengths = history_lengths[:, None]
    is_match = token_indices < row_lengths - 1
    match_scores = jnp.where(is_match, token_indices, 0)
    for suffix_offset in range(_MAX_NGRAM_LENGTH):
        is_equal = jnp.roll(history, suffix_offset, axis=1) == history[row_indices, row_lengths - 1 - suffix_offset]
        is_match &= is_equal & (token_indices >= suffix_offset)
        match_scores += is_match * len(token_indices)
    start_indices = jnp.minimum(match_scores.argmax(axis=1, keepdims=True) + 1, row_lengths - 1)
    return history[row_indices, start_indices + jnp.arange(draft_count) % (row_lengths - start_indices)]
