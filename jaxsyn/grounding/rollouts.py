"""Rollouts, which are sampled replies with everything that a reward needs, and their sampling in groups."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

from jaxsyn.data import evidence
from jaxsyn.data.types import Conversation, Prompt, Reply
from jaxsyn.errors import UserError
from jaxsyn.grounding import response_metrics
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.text import refusals
from jaxsyn.text.normalization import split_sentences

if TYPE_CHECKING:
    from jaxsyn.inference.generator import TextGenerator

logger = logging.getLogger(__name__)

Variant = Literal["original", "changed_fact", "no_evidence"]
REFUSAL_DEMONSTRATION = "The document does not say."


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rollout:
    """A prompt and one sampled reply. It is the input of a reward function.

    Attributes:
        prompt: The model input.
        context: The documents of `prompt`.
        query: The request of `prompt`, without the documents.
        variant: "original" for a user's prompt, "changed_fact" if the answer was replaced in `context`, or
            "no_evidence" if the sentences that answer `query` were removed from `context`.
        expected_answer: For "changed_fact", the new name or number.
        replaced_answer: For "changed_fact", the name or number of the user's document.
        source_location: The file and line of the prompt.
        response: The reply; empty before sampling.
        is_truncated: Whether `response` reached the token limit.
        token_ids: The tokens of `response`, with the end-of-turn token.
        is_demonstration: Whether `response` is `REFUSAL_DEMONSTRATION` in place of a sample.
    """

    prompt: Prompt
    context: str
    query: str
    variant: Variant = "original"
    expected_answer: str = ""
    replaced_answer: str = ""
    source_location: str = ""
    response: str = ""
    is_truncated: bool = False
    token_ids: tuple[int, ...] = ()
    is_demonstration: bool = False

    @classmethod
    def from_conversation(cls, conversation: Conversation) -> "Rollout":
        """Returns the "original" rollout of `conversation`, without a response."""
        claim = response_metrics.make_claim(conversation.to_example(), "")
        return cls(
            prompt=conversation.prompt,
            context=claim.context,
            query=claim.query,
            source_location=conversation.source_location,
        )

    @property
    def is_refusal(self) -> bool:
        """Whether `response` declines to answer, or says only that the documents lack the answer."""
        sentences = split_sentences(self.response)
        is_single_denial = len(sentences) == 1 and refusals.is_refusal_clause(sentences[0].text)
        return is_single_denial or refusals.is_refusal(self.response)

    def with_reply(self, reply: Reply) -> "Rollout":
        """Returns a copy with `reply` as its response."""
        return dataclasses.replace(
            self, response=reply.text, is_truncated=reply.finish != "stop", token_ids=reply.token_ids
        )


def filter_rows_with_documents(rows: Sequence[Conversation], source: str, columns_flag: str) -> list[Conversation]:
    """Returns the rows that have a document, and raises UserError if there are none."""
    rows_with_documents = [row for row in rows if evidence.has_document(row.prompt)]
    if not rows_with_documents:
        raise UserError(
            f"{source} has no prompt with a 'context' and no chat log with a document, which is a tool result or a "
            f"passage of at least {evidence.MIN_INFERRED_DOCUMENT_LENGTH} characters. Add a 'context' column or, if "
            f"each 'prompt' contains its document, {columns_flag}=context=prompt"
        )
    if skipped_row_count := len(rows) - len(rows_with_documents):
        logger.warning("%s: %d rows have no document, and are skipped.", source, skipped_row_count)
    return rows_with_documents


def sample_groups(
    generator: "TextGenerator", inputs: Iterable[Rollout], sampling: Sampling, *, sample_count: int, start_index: int
) -> Iterator[list[Rollout]]:
    """Yields `sample_count` rollouts of each input.

    A model that never refuses gets no learning signal from an unanswerable question. If no sample of such a question
    refuses, the last one is replaced by `REFUSAL_DEMONSTRATION`.

    Args:
        generator: The policy.
        inputs: Rollouts without a response, which are read lazily.
        sampling: The sampling parameters.
        sample_count: The size of a group.
        start_index: The index of the first input, which seeds the samples together with `sampling.seed`.
    """
    inputs_to_generate, inputs_to_group = itertools.tee(inputs)
    prompts = (rollout.prompt for rollout in inputs_to_generate for _ in range(sample_count))
    replies = generator.generate(prompts, sampling, prompt_indices=itertools.count(start_index * sample_count))
    for rollout in inputs_to_group:
        group = list(map(rollout.with_reply, itertools.islice(replies, sample_count)))
        if rollout.variant == "no_evidence" and not any(sample.is_refusal for sample in group):
            token_ids = tuple(generator.chat_format.encode_answer(REFUSAL_DEMONSTRATION))
            group[-1] = dataclasses.replace(
                rollout, response=REFUSAL_DEMONSTRATION, token_ids=token_ids, is_demonstration=True
            )
        yield group
