"""Verified generation: each prompt is sampled until a sample passes, in rounds that fill the decode engine."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxsyn.data.types import Example, Prompt, Reply
from jaxsyn.errors import UserError
from jaxsyn.evaluation.endpoint_system import EndpointSystem
from jaxsyn.grounding import judges, verification
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.grounding.verification import OUTCOMES, VerifiedReply
from jaxsyn.inference.sampling_params import Sampling

if TYPE_CHECKING:
    from jaxsyn.inference.generator import TextGenerator

# Part of the resume key. Increment VERIFICATION_VERSION when the seeds, the outcomes or the ranking change.
VERIFICATION_VERSION = 1
MAX_SAMPLE_COUNT = 256
RETRY_TEMPERATURE = Sampling.temperature  # of every sample after a greedy first sample
# The engine drains at the end of a round, so larger rounds use it better. An interruption loses up to N rounds.
_BATCHES_PER_ROUND = 4
_SAMPLE_INDEX_STRIDE = 2**32  # exceeds every row index, so no two samples have the same random numbers


@dataclasses.dataclass(frozen=True)
class Verifier:
    """The settings of verified generation: the judge, and the maximum number of samples of a prompt."""

    judge: Judge
    max_sample_count: int


@dataclasses.dataclass
class VerificationSummary:
    """Running totals over the output rows of verified generation. `str()` returns them as one line.

    Attributes:
        outcome_counts: The number of rows with each of `OUTCOMES`.
        first_sample_pass_count: The number of rows whose first sample passed.
        sample_count: The number of samples of all rows.
        first_error_message: The judge's error for the first "unjudged" row.
    """

    outcome_counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    first_sample_pass_count: int = 0
    sample_count: int = 0
    first_error_message: str = ""

    def add_row(self, output_row: Mapping[str, Any]) -> None:
        """Adds `output_row`, whose values are strings if it was read from a CSV file."""
        outcome = output_row["verification"]
        sample_count = int(output_row["samples"])
        self.outcome_counts[outcome] += 1
        self.first_sample_pass_count += outcome == "passed" and sample_count == 1
        self.sample_count += sample_count
        if outcome == "unjudged" and not self.first_error_message:
            self.first_error_message = output_row["judge_error"] or ""

    def __str__(self) -> str:
        summary_line = (
            f"{self.outcome_counts['passed']:,} of {self.outcome_counts.total():,} rows verified "
            f"({self.first_sample_pass_count:,} on the first sample) with {self.sample_count:,} samples"
        )
        failure_counts = [
            f"{self.outcome_counts[outcome]:,} {outcome}"
            for outcome in OUTCOMES
            if outcome != "passed" and self.outcome_counts[outcome]
        ]
        return f"{summary_line}; not verified: {', '.join(failure_counts)}" if failure_counts else summary_line


@dataclasses.dataclass
class _RowState:
    """A prompt and the best of its samples so far."""

    row_index: int
    example: Example
    sample_count: int = 0
    best_reply: VerifiedReply | None = None

    def add_sample(self, reply: VerifiedReply) -> None:
        """Counts `reply`, and stores it if it is strictly better than `best_reply`."""
        self.sample_count += reply.finish != "too_long"
        best_reply = min(self.best_reply or reply, reply, key=verification.compute_rank_key)
        self.best_reply = dataclasses.replace(best_reply, sample_count=self.sample_count)

    def get_final_reply(self, max_sample_count: int) -> VerifiedReply | None:
        """Returns `best_reply`, or None if the row requires another sample."""
        is_final = self.best_reply is not None and self.best_reply.verification in ("passed", "too_long")
        return self.best_reply if is_final or self.sample_count == max_sample_count else None


def check_sample_count(verify: int) -> None:
    """Raises UserError unless `verify` is an integer from 1 to `MAX_SAMPLE_COUNT`."""
    if type(verify) is not int or not 1 <= verify <= MAX_SAMPLE_COUNT:
        raise UserError(
            f"verify is the maximum number of samples per row, and must be an integer from 1 to {MAX_SAMPLE_COUNT}, "
            f"not {verify!r}"
        )


def create_verifier(verify: int | None, judge: Judge | None) -> Verifier | None:
    """Returns the verifier for the API's arguments `verify` and `judge`, or None if `verify` is None.

    Raises:
        UserError: If `verify` is out of range, or if `judge` is a string or is set without `verify`.
    """
    if isinstance(judge, str):
        raise UserError(f"judge must be a judge object, not {judge!r}: pass judge=load_judge({judge!r})")
    if verify is None:
        if judge is not None:
            raise UserError(f"judge={judge.name} has no effect without verify: set verify=N, or remove judge")
        return None
    check_sample_count(verify)
    return Verifier(judge or judges.get_default_judge(), verify)


def check_evidence(prompt: Prompt, source_location: str) -> None:
    """Raises UserError if `prompt` has no evidence to judge a sample against."""
    if not prompt.context.strip():
        raise UserError(
            f"{source_location}: verify requires a 'context', or a chat log with a document, to judge the samples "
            "against. Add a 'context' (for a document inside the prompt, --columns=context=prompt), or remove verify"
        )


def generate_verified_replies(
    generator: "TextGenerator | EndpointSystem",
    examples: Iterable[Example],
    sampling: Sampling,
    *,
    verifier: Verifier,
    row_indices: Iterable[int] | None = None,
) -> Iterator[VerifiedReply]:
    """Yields, for each example in order, the first sample that passes, or else the best sample.

    A round generates one sample for each unfinished row, and reads new rows to replace the finished ones. A sample's
    random numbers depend only on `sampling.seed`, the row index and the sample index. The first sample is the reply
    of unverified generation.

    Args:
        generator: The loaded model or the endpoint.
        examples: The prompts with their queries, which are read lazily.
        sampling: The sampling parameters. If the temperature is 0, only the first sample is greedy.
        verifier: The judge and the maximum number of samples.
        row_indices: The row index of each example. The default counts from 0.
    """
    if isinstance(generator, EndpointSystem):
        batch_size = generator.settings.concurrency
    else:
        batch_size = generator.engine.limits.max_sequence_count * generator.engine.limits.shard_count
    round_size = _BATCHES_PER_ROUND * batch_size
    row_indices, output_indices = itertools.tee(itertools.count() if row_indices is None else row_indices)
    unread_rows = map(_RowState, row_indices, examples)
    unfinished_rows: list[_RowState] = []
    final_replies: dict[int, VerifiedReply] = {}  # by row index, until all earlier rows are finished
    next_row_index = next(output_indices, None)
    while round_rows := [*unfinished_rows, *itertools.islice(unread_rows, round_size - len(unfinished_rows))]:
        replies = _generate_samples(generator, round_rows, sampling)
        verified_replies = verification.verify_replies([row.example for row in round_rows], replies, verifier.judge)
        unfinished_rows = []
        for row, verified_reply in zip(round_rows, verified_replies, strict=True):
            row.add_sample(verified_reply)
            if final_reply := row.get_final_reply(verifier.max_sample_count):
                final_replies[row.row_index] = final_reply
            else:
                unfinished_rows.append(row)
        while next_row_index is not None and next_row_index in final_replies:
            yield final_replies.pop(next_row_index)
            next_row_index = next(output_indices, None)


def _generate_samples(
    generator: "TextGenerator | EndpointSystem", rows: Sequence[_RowState], sampling: Sampling
) -> list[Reply]:
    """Returns the next sample of each of `rows`, with one engine call for each temperature."""
    retry_sampling = dataclasses.replace(sampling, temperature=sampling.temperature or RETRY_TEMPERATURE)
    replies: list[Reply] = []
    for group_sampling, group in itertools.groupby(rows, lambda row: retry_sampling if row.sample_count else sampling):
        group_rows = list(group)
        prompts = [row.example.prompt for row in group_rows]
        prompt_indices = [row.row_index + row.sample_count * _SAMPLE_INDEX_STRIDE for row in group_rows]
        replies += generator.generate(prompts, group_sampling, prompt_indices=prompt_indices)
    return replies
