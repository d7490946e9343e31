"""The check that verified generation applies to each sample, and the ranking of the samples that fail it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, get_args

from jaxsyn.data.types import Example, Reply
from jaxsyn.grounding import entities, response_metrics
from jaxsyn.grounding.response_metrics import ScoredRow, ScoringInput
from jaxsyn.grounding.verdicts import Claim, Judge, Verdict

# From best to worst. A supported refusal or copy states nothing false, so it precedes a hallucinated answer. A failed
# judgment excludes no amount of unsupported text, so it follows that answer. An echo has no information.
Outcome = Literal["passed", "refusal", "copy", "hallucinated", "unjudged", "echo", "empty", "too_long"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)


@dataclasses.dataclass(frozen=True, kw_only=True)
class VerifiedReply(Reply):
    """A reply with the result of its verification.

    Attributes:
        verification: "passed", or the reason why the reply did not pass: one of `OUTCOMES`.
        verdict: The judge's verdict, or None if the reply has no words.
        sample_count: The number of samples that were generated for the prompt.
    """

    verification: Outcome
    verdict: Verdict | None
    sample_count: int = 1

    @property
    def verified(self) -> bool:
        """Whether the judge passed the reply, and the reply is not empty, a refusal, an echo or a copy."""
        return self.verification == "passed"

    def to_output_fields(self) -> dict[str, Any]:
        """Returns the columns that describe the verification in an output row."""
        verdict = self.verdict or Verdict(None)
        return {
            "verified": self.verified,
            "verification": self.verification,
            "samples": self.sample_count,
            "hallucination_probability": verdict.probability,
            "ungrounded": [span.text for span in verdict.ungrounded],
            "ungrounded_evidence": list(verdict.evidence),
            "judge_error": verdict.error,
        }


class _VerdictRecorder:
    """A judge that delegates to `judge` and retains the verdicts, of which a scored row has only some fields."""

    def __init__(self, judge: Judge) -> None:
        self.name = judge.name
        self.verdicts_by_claim: dict[Claim, Verdict] = {}
        self._judge = judge

    def judge(self, claims: Sequence[Claim]) -> list[Verdict]:
        verdicts = self._judge.judge(claims)
        self.verdicts_by_claim.update(zip(claims, verdicts, strict=True))
        return verdicts


def verify_replies(examples: Sequence[Example], replies: Sequence[Reply], judge: Judge) -> list[VerifiedReply]:
    """Judges each reply to its example as `score` does, with at most one call of `judge`. No reference answer is used.

    Returns:
        The replies, in order, with their outcomes and verdicts.
    """
    scoring_inputs = [
        ScoringInput(response_metrics.make_claim(example, reply.text), is_truncated=reply.finish == "length")
        for example, reply in zip(examples, replies, strict=True)
    ]
    recorder = _VerdictRecorder(judge)
    recognizer = entities.load_recogniser("builtin")
    scored_rows = response_metrics.compute_response_metrics(scoring_inputs, recorder, recognizer)
    verified_replies = []
    for reply, scoring_input, scored_row in zip(replies, scoring_inputs, scored_rows, strict=True):
        claim = scoring_input.claim
        judged_claim = response_metrics.drop_truncated_word(claim) if scoring_input.is_truncated else claim
        verdict = recorder.verdicts_by_claim.get(judged_claim)
        outcome = _classify_reply(reply, verdict, scored_row)
        verified_replies.append(VerifiedReply(**vars(reply), verification=outcome, verdict=verdict))
    return verified_replies


def compute_rank_key(reply: VerifiedReply) -> tuple[int, float, float, bool]:
    """Returns a sort key that is smaller for a better sample.

    Samples are ordered by `OUTCOMES`, then by the judge's probability, then by the fraction of unsupported characters.
    Among otherwise equal samples, a complete one precedes a truncated one.
    """
    verdict = reply.verdict or Verdict(None)
    unsupported_fraction = _compute_unsupported_fraction(reply.text, verdict)
    probability = unsupported_fraction if verdict.probability is None else verdict.probability
    return OUTCOMES.index(reply.verification), probability, unsupported_fraction, reply.finish != "stop"


def _classify_reply(reply: Reply, verdict: Verdict | None, scored_row: ScoredRow) -> Outcome:
    if reply.finish == "too_long":
        return "too_long"
    if verdict is None:
        return "empty"
    if scored_row["echoes_query"]:
        return "echo"
    if verdict.hallucinated is None:
        return "unjudged"
    if verdict.hallucinated:
        return "hallucinated"
    if scored_row["refusal"]:
        return "refusal"
    return "copy" if scored_row["copies_context"] else "passed"


def _compute_unsupported_fraction(response: str, verdict: Verdict) -> float:
    """Returns the fraction of `response` in the union of the spans; 1 if `verdict` flags `response` without spans."""
    if not verdict.ungrounded:
        return float(bool(verdict.hallucinated))
    unsupported_offsets = {offset for span in verdict.ungrounded for offset in range(span.start, span.end)}
    return len(unsupported_offsets) / len(response)
