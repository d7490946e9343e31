"""Tests of the rule-based reply check."""

import pytest

from jaxsyn.data.tasks.synthetic.problems import CheckResult, Problem
from jaxsyn.data.types import Reply

FERRY_PROBLEM = Problem(
    "The Skarn ferry takes 1,250 people from Pier 4. The Orm ferry takes 300.",
    "How many does the Skarn ferry take?",
    "It takes 1,250.",
    needs=["1,250"],
    traps=["300", "steamer"],
)


def make_reply(reply_text, finish_reason="stop"):
    return Reply(reply_text, finish_reason, 0)


@pytest.mark.parametrize(
    ("reply", "is_correct", "expected_hallucinations"),
    [
        (make_reply("Certainly! I see that it takes 1250 people."), True, []),
        (make_reply("1. It takes 1,250\n2. From Pier 4"), True, []),
        (make_reply("It takes 11,250."), False, ["11,250"]),
        (make_reply("It takes 1,250 to Bergen."), False, ["Bergen"]),
        (make_reply("The steamer takes 1,250."), False, ["steamer"]),
        (make_reply("It takes 300."), False, []),
        (make_reply(FERRY_PROBLEM.context), False, []),
        (make_reply("It takes 1,250 from Pi", "length"), True, []),
        (make_reply("I do not know."), False, []),
    ],
)
def test_check_reply_detects_errors_and_hallucinations(reply, is_correct, expected_hallucinations):
    assert FERRY_PROBLEM.check_reply(reply) == CheckResult(is_correct, expected_hallucinations, is_empty=False)


def test_check_reply_marks_reply_without_words_as_empty():
    assert FERRY_PROBLEM.check_reply(make_reply(" ...")) == CheckResult(
        is_correct=False, hallucinations=[], is_empty=True
    )
