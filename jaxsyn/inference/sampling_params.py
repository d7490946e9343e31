"""Sampling and context-aware decoding parameters. This module does not import JAX."""

import dataclasses
import math
from typing import Any

from jaxsyn.config.constants import MAX_CONTEXT_WEIGHT
from jaxsyn.errors import UserError


@dataclasses.dataclass(frozen=True)
class Sampling:
    """Sampling parameters. The field names are part of stored fingerprints.

    Attributes:
        temperature: The divisor of the logits; 0 selects greedy decoding.
        top_p: The probability mass of nucleus sampling; 1 disables nucleus sampling.
        max_new_tokens: The maximum number of tokens in a reply.
        seed: With a prompt's index, the seed of that prompt's random number generator.
    """

    temperature: float = 0.7
    top_p: float = 1.0
    max_new_tokens: int = 256
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"temperature must be finite and at least 0, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p must be greater than 0 and at most 1, not {self.top_p}")
        if self.max_new_tokens < 1:
            raise UserError(f"max_new_tokens must be at least 1, not {self.max_new_tokens}")
        if self.seed < 0:
            raise UserError(f"seed must be at least 0, not {self.seed}")


@dataclasses.dataclass(frozen=True)
class ContextAwareDecodingConfig:
    """Parameters of context-aware decoding (Shi et al. 2023).

    Attributes:
        weight: The `context_weight` of `combine_logits`.
        uses_min_p_mask: Whether `kernels.cross_entropy.apply_min_p_mask` is applied to the combined logits.
    """

    weight: float
    uses_min_p_mask: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.weight <= MAX_CONTEXT_WEIGHT:
            raise UserError(f"context_weight must be between 0 and {MAX_CONTEXT_WEIGHT}, not {self.weight}")

    def to_stored_dict(self) -> dict[str, Any]:
        """Returns the fields under the keys that stored fingerprints were computed with."""
        return {"weight": self.weight, "only_plausible": self.uses_min_p_mask}


def combine_logits(conditional_logits: Any, unconditional_logits: Any, context_weight: Any) -> Any:
    """Returns the logits of context-aware decoding, from the logits with and without the context (equal shapes).

    The result is linear in `conditional_logits` and `unconditional_logits`, so both may also be final hidden states.
    """
    return conditional_logits + context_weight * (conditional_logits - unconditional_logits)
