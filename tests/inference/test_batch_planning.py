"""Tests for the selection of decode batch shapes."""

from jaxsyn.inference.batch_planning import BatchLimits
from jaxsyn.inference.scheduler import Request


def test_plan_batches_assigns_long_request_to_separate_batch():
    limits = BatchLimits(
        shard_count=1,
        max_sequence_count=512,
        max_entry_count=400_000,
        memory_bound_token_count=32,
        is_padding_free=True,
    )
    prompts = [[prompt_index] * (30_000 if prompt_index == 7 else 500) for prompt_index in range(600)]
    requests = [Request([prompt_ids], max_new_tokens=100, seed=()) for prompt_ids in prompts]
    (short_plan, short_groups), (long_plan, long_groups) = limits.plan_batches(requests)
    assert len(short_groups) == 599
    assert short_plan.slot_count == 512
    assert short_plan.capacity < 1024
    assert long_groups == [[requests[7]]]
    assert long_plan.capacity >= 30_100
