"""The number of GRPO steps that fit `grpo.minutes`. It is estimated rather than timed, so that a run is repeatable."""

import math

from jaxsyn.config.schema import Config
from jaxsyn.models.llama.config import LlamaConfig
from jaxsyn.runtime.backend import BackendConfig

_MIN_STEP_COUNT = 8
_MAX_EPOCH_COUNT = 2
_REPLY_LENGTH_FRACTION = 0.9  # of `data.reference_tokens`
_DECODE_COST = 3  # of a sampled token, relative to a prompt token
_ATTENTION_PASS_COUNT = 4  # the prefill, the forward pass, and a backward pass of twice that cost
_JUDGE_FLOPS_PER_TOKEN = 2e9


def estimate_step_seconds(
    config: Config, backend: BackendConfig, *, architecture: LlamaConfig, mean_prompt_length: float
) -> float:
    """Returns the approximate duration of one step: sampling, judging and the update."""
    reply_token_count = config.grpo.samples * _REPLY_LENGTH_FRACTION * config.data.reference_tokens
    sampled_token_count = mean_prompt_length + _DECODE_COST * reply_token_count
    trained_token_count = mean_prompt_length + reply_token_count
    prompt_flops = architecture.parameter_count * (2 * sampled_token_count + 4 * trained_token_count)
    attention_size = architecture.num_hidden_layers * architecture.num_attention_heads * architecture.head_dim
    prompt_flops += _ATTENTION_PASS_COUNT * 2 * attention_size * mean_prompt_length**2
    prompt_flops += _JUDGE_FLOPS_PER_TOKEN * reply_token_count
    return config.train.batch_size * prompt_flops / backend.estimate_flops_per_second(config.model.dtype)


def select_step_count(config: Config, step_seconds: float, prompt_count: int) -> int:
    """Returns at most `train.steps` steps, which fit `grpo.minutes` and end with the second epoch at the latest."""
    assert config.grpo.minutes and config.train.steps
    return min(
        max(math.floor(60 * config.grpo.minutes / step_seconds), _MIN_STEP_COUNT),
        math.ceil(_MAX_EPOCH_COUNT * prompt_count / config.train.batch_size),
        config.train.steps,
    )
