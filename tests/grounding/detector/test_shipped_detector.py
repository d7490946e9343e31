"""Tests the shipped detector with its real encoder."""

import json

import pytest

from jaxsyn import api
from jaxsyn.errors import UserError
from jaxsyn.evaluation import cache
from jaxsyn.grounding.judges.detector import head
from jaxsyn.grounding.verdicts import Claim

CONTEXT = (
    "The board approved the budget on 5 March. Mara Lind hired Tom Ruiz as a designer. "
    "The clinic gives each patient 5 mg of prednisone. The new roof cost 900 dollars."
)
FAITHFUL_RESPONSES = [
    "The budget got the board's approval on March 5.",
    "Sure! **Tom Ruiz** was hired as a designer [1]. Let me know if you need more.",
    "The passage does not say who repaired the roof.",
]
HALLUCINATED_RESPONSES = [
    "The board did not approve the budget.",
    "Tom Ruiz hired Mara Lind as a designer.",
    "The clinic gives each patient 5 g of prednisone.",
    "The new roof cost 900 euros.",
    "The passage does not say, but the board agreed to fire the designer.",
    '{"budget_status": "rejected"}',
]
UKRAINIAN_CONTEXT = "Міська рада ухвалила бюджет і виділила кошти на ремонт школи у центрі міста."
GERMAN_CONTEXT = "Der Stadtrat hat den Haushalt beschlossen und will die alte Schule noch in diesem Jahr renovieren."


@pytest.fixture(scope="module")
def detector():
    return api.load_judge("detector")


def test_detector_separates_paraphrases_from_changes_of_meaning(detector):
    responses = FAITHFUL_RESPONSES + HALLUCINATED_RESPONSES
    verdicts = detector.judge([Claim(CONTEXT, response) for response in responses])
    flagged_responses = [
        response for response, verdict in zip(responses, verdicts, strict=True) if verdict.hallucinated
    ]
    assert flagged_responses == HALLUCINATED_RESPONSES
    assert all(verdict.hallucinated == (verdict.probability > 0.5) for verdict in verdicts)


def test_score_reports_the_probability_and_the_evidence_of_each_span(detector):
    response = "Mara Lind hired Tom Ruiz as a designer. The board did not approve the budget."
    [scored_row] = api.score([{"context": CONTEXT, "response": response}], judge=detector)
    [[start_offset, end_offset]] = scored_row["ungrounded_offsets"]
    assert response[start_offset:end_offset] == "The board did not approve the budget."
    assert scored_row["ungrounded_evidence"] == ["The board approved the budget on 5 March."]
    assert scored_row["hallucination_probability"] > 0.5


def test_verdict_cache_preserves_probability_and_evidence(detector, tmp_path):
    claims = [Claim(CONTEXT, HALLUCINATED_RESPONSES[0])]
    cache.add_verdict_cache(detector, tmp_path).judge(claims)
    assert cache.add_verdict_cache(detector, tmp_path).judge(claims) == detector.judge(claims)


def test_ukrainian_rows_get_the_builtin_verdict(detector):
    responses = ["Рада виділила кошти на ремонт школи.", "Рада виділила 500 тисяч гривень на ремонт школи."]
    claims = [Claim(UKRAINIAN_CONTEXT, response) for response in responses]
    assert detector.judge(claims) == api.load_judge("builtin").judge(claims)


@pytest.mark.parametrize(
    "claim", [Claim(GERMAN_CONTEXT, "The council has approved the budget."), Claim(CONTEXT, GERMAN_CONTEXT * 2)]
)
def test_row_in_another_language_is_unjudged(detector, claim):
    [verdict] = detector.judge([claim])
    assert verdict.hallucinated is None
    assert "language is de" in verdict.error


@pytest.mark.parametrize(
    "changed_fields", [{"weights": {}}, {"weights": {"bias": "nan"}}, {"weights": {"other": 1}}, {"languages": 3}]
)
def test_damaged_head_is_refused(tmp_path, changed_fields):
    stored_fields = json.loads((head.SHIPPED_DETECTOR_DIRECTORY / head.HEAD_FILE_NAME).read_text())
    (tmp_path / head.HEAD_FILE_NAME).write_text(json.dumps(stored_fields | changed_fields))
    with pytest.raises(UserError, match="is damaged"):
        api.load_judge(f"detector:{tmp_path}")


def test_directory_without_a_head_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"has no detector\.json"):
        api.load_judge(f"detector:{tmp_path}")
