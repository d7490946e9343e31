"""Tests of the outcome of a sample in verified generation, and of the ranking of failed samples."""

import itertools

import pytest

from jaxsyn import api
from jaxsyn.data.types import Reply
from jaxsyn.grounding.verdicts import Span, Verdict
from jaxsyn.grounding.verification import VerifiedReply, compute_rank_key, verify_replies
from tests.helpers.fake_systems import HALLUCINATED_NAME, RecordingJudge, make_bridge_examples

[EXAMPLE] = make_bridge_examples(1)
REFUSAL = "The passage does not say."
UNJUDGED_ANSWER = "Olena Koval designed it."
# In the order of the documented ranking.
REPLIES_BY_OUTCOME = {
    "passed": Reply(EXAMPLE.reference, "stop", 1),
    "refusal": Reply(REFUSAL, "stop", 1),
    "copy": Reply(EXAMPLE.prompt.context, "stop", 1),
    "hallucinated": Reply(f"{HALLUCINATED_NAME} designed it.", "stop", 1),
    "unjudged": Reply(UNJUDGED_ANSWER, "stop", 1),
    "echo": Reply(EXAMPLE.query, "stop", 1),
    "empty": Reply(" … ", "stop", 1),
    "too_long": Reply("", "too_long", 1),
}


def make_judge():
    return RecordingJudge(should_fail=lambda claim: claim.response == UNJUDGED_ANSWER)


def verify_samples(*replies):
    return verify_replies([EXAMPLE] * len(replies), replies, make_judge())


def make_flagged_reply(*offset_pairs, probability=None, finish="stop"):
    text = "0123456789"
    spans = tuple(Span(text[start:end], start, end) for start, end in offset_pairs)
    return VerifiedReply(text, finish, 1, verification="hallucinated", verdict=Verdict(True, spans, "", probability))


def test_outcomes_are_classified_and_ranked_in_documented_order():
    replies = verify_samples(*reversed(REPLIES_BY_OUTCOME.values()))
    ranked_replies = sorted(replies, key=compute_rank_key)
    assert [reply.verification for reply in ranked_replies] == list(REPLIES_BY_OUTCOME)
    assert [reply.text for reply in ranked_replies] == [reply.text for reply in REPLIES_BY_OUTCOME.values()]


def test_reply_is_verified_if_and_only_if_score_reports_a_faithful_answer():
    replies = verify_samples(*REPLIES_BY_OUTCOME.values())
    row = {"context": EXAMPLE.prompt.context, "query": EXAMPLE.query}
    rows = [row | {"response": reply.text, "finish": reply.finish} for reply in replies]
    expected = [bool(scored_row["faithful_answer"]) for scored_row in api.score(rows, judge=make_judge())]
    assert [reply.verified for reply in replies] == expected


@pytest.mark.parametrize(
    ("text", "finish", "expected_outcome"),
    [
        (f"{REFUSAL} {HALLUCINATED_NAME} designed it.", "stop", "hallucinated"),
        ("It was designed by Olena Kov", "stop", "hallucinated"),
        ("It was designed by Olena Kov", "length", "passed"),
        ("Ole", "length", "empty"),  # the judge receives no word of it
    ],
)
def test_outcome_of_partial_refusal_or_truncated_word(text, finish, expected_outcome):
    [reply] = verify_samples(Reply(text, finish, 1))
    assert reply.verification == expected_outcome


@pytest.mark.parametrize(
    "replies_from_best_to_worst",
    [
        [make_flagged_reply((0, 9), probability=0.6), make_flagged_reply((0, 1), probability=0.7)],
        [make_flagged_reply((0, 1), probability=0.6), make_flagged_reply((0, 9), probability=0.6)],
        [make_flagged_reply((0, 4), (1, 5)), make_flagged_reply((0, 3), (5, 8)), make_flagged_reply()],
        [make_flagged_reply((0, 4)), make_flagged_reply((0, 4), finish="length"), make_flagged_reply((0, 5))],
    ],
)
def test_flagged_replies_are_ranked_by_probability_then_unsupported_fraction(replies_from_best_to_worst):
    for better_reply, worse_reply in itertools.pairwise(replies_from_best_to_worst):
        assert compute_rank_key(better_reply) < compute_rank_key(worse_reply)
