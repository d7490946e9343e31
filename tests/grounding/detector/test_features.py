import pytest

from jaxsyn.grounding.judges.detector import features
from jaxsyn.grounding.verdicts import Claim

CONTEXT = "Ann is the chief executive of Acme. Is the shop open on Monday? Yes. The shop is closed on Sunday."


def prepare_response(response, query=""):
    [assertions] = features.prepare_assertions([Claim(CONTEXT, response, query)])
    return assertions


def test_sentence_of_the_context_needs_no_encoder():
    assert prepare_response("Ann is the chief executive of Acme.") == []


@pytest.mark.parametrize(
    "response",
    [
        "# Acme fires 500 workers\nAnn is the chief executive of Acme.",
        "The 500 workers said that:\n- Ann is the chief executive of Acme.",
        "Acme fired 500 workers, which the passage does not mention.",
    ],
)
def test_mismatch_outside_every_assertion_is_checked(response):
    assert [mismatch.text for assertion in prepare_response(response) for mismatch in assertion.mismatches] == ["500"]


@pytest.mark.parametrize(
    ("query", "response", "expected_hypothesis"),
    [
        ("who leads Acme", "Ann", "who leads Acme? Ann"),
        ("Is it open on Sunday?", "Yes. It opens early.", "Is it open on Sunday? Yes."),
    ],
)
def test_short_answer_is_checked_with_its_question(query, response, expected_hypothesis):
    first_assertion = prepare_response(response, query)[0]
    assert first_assertion.hypothesis == expected_hypothesis
    assert query not in first_assertion.evidence.premise


def test_statement_of_the_query_is_evidence():
    [assertion] = prepare_response("Your order number is 4417.", "My order number is 4417. Where is it?")
    assert assertion.evidence.closest_segment == "My order number is 4417."
