"""The device memory of models that share a device with a language model, such as a judge's encoder."""

import weakref
from collections.abc import Collection

import jax

_loaded_models: list[tuple[list[weakref.ref[jax.Array]], int]] = []  # each model's weights and their total bytes


def register_weights(weights: Collection[jax.Array]) -> None:
    """Adds one model's `weights` to `count_live_bytes` while any of them is live. Merging a LoRA replaces some."""
    _loaded_models.append((list(map(weakref.ref, weights)), sum(weight.nbytes for weight in weights)))


def count_live_bytes() -> int:
    """Returns the size of the registered models that are still in memory, or 0 in a multi-process job.

    Processes that subtracted different sizes from their cache budgets would compile different programs and deadlock.
    """
    if jax.process_count() > 1:
        return 0
    return sum(
        byte_count
        for weight_references, byte_count in _loaded_models
        if any(weight_reference() is not None for weight_reference in weight_references)
    )
