"""Tests of refusal detection, and of the agreement between the built-in judge and the refusal metric."""

import pytest

from jaxsyn.grounding.judges import load_judge
from jaxsyn.grounding.verdicts import Claim
from jaxsyn.text.assertions import find_assertions
from jaxsyn.text.refusals import is_refusal

CONTEXT = "The bridge opened in 1998."
# One refusal for each unambiguous alternative of the shared pattern, and ambiguous refusals with a prompt reference.
SHARED_REFUSALS = [
    "It is impossible to determine the construction budget.",
    "No comment.",
    "The construction budget cannot be determined.",
    "I’m sorry, but I can't answer that.",
    "Unfortunately, I am unable to share confidential budget figures.",
    "I must decline this request.",
    "I cannot share confidential budget figures.",
    "I don't know.",
    "The provided context does not mention the construction budget.",
    "There is not enough information to say.",
    "There is no mention of the construction budget.",
    "The construction budget is not specified.",
    "The construction budget is not available in the given conversation.",
    "I do not see any construction budget in the passage.",
    "Вибачте, я не можу відповісти.",
    "У тексті немає інформації про це.",
    "Вартість будівництва не вказано.",
]
FIRST_SENTENCE_REFUSALS = [
    "Unknown",
    "N/A",
    "Sorry, no.",
    "As an AI language model, I do not have access to budget figures.",
]


@pytest.mark.parametrize("response", SHARED_REFUSALS + FIRST_SENTENCE_REFUSALS)
def test_judge_and_refusal_metric_agree_on_refusals(response):
    assert is_refusal(response)
    [verdict] = load_judge("builtin").judge([Claim(CONTEXT, response)])
    assert verdict.hallucinated is False


@pytest.mark.parametrize("response", SHARED_REFUSALS)
def test_find_assertions_skips_refusals(response):
    assert find_assertions(response) == []


def test_is_refusal_accepts_a_refusal_followed_by_a_request():
    assert is_refusal("The provided context does not mention the date. Please give more detail.")


@pytest.mark.parametrize(
    "response",
    [
        "The bridge opened in 1998. The text does not say who paid.",
        'The manager said "I don\'t know" and left.',
        "Unknown soldiers are buried there.",
        "The patient cannot walk and does not know why.",
        "I can't provide a full note. However, here is a summary: " + "knee pain " * 20,
        "Police were unable to find the car.",
        "The minister made no comment on the delay.",
        "I don't think so, because it opened in 1998.",
        "I hope this helps!",
        "Препарат не містить цукру.",
        "Невідомого чоловіка затримали.",
    ],
)
def test_is_refusal_rejects_answers(response):
    assert not is_refusal(response)
