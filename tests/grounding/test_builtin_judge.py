"""Tests of the built-in judge and of judge selection."""

import random

import pytest

from jaxsyn.errors import UserError
from jaxsyn.grounding.cache_keys import get_cache_key
from jaxsyn.grounding.judges import load_judge
from jaxsyn.grounding.verdicts import Claim

VISIT_TRANSCRIPT = (
    "[doctor] hi andrew , how is the knee ? [patient] it hurts since i fell two weeks ago . i am fifty-eight . "
    "[doctor] your blood pressure is one twenty over eighty . take ibuprofen 600 mg twice a day ."
)
CLINICAL_NOTE = (
    "Sure! Here is the note:\n\n**CHIEF COMPLAINT**\n\nThe knee hurts.\n\n## Physical Exam\n"
    "1. Blood pressure: 120/80.\n\nAssessment and Plan:\nAndrew, 58, fell 2 weeks ago. Ibuprofen 600mg twice daily.\n\n"
    "I hope this helps! Feel free to reach out with any further questions."
)


def find_ungrounded_texts(response, context=VISIT_TRANSCRIPT, query=""):
    """Returns the texts of the built-in judge's ungrounded spans, after checking their offsets."""
    [verdict] = load_judge("builtin").judge([Claim(context, response, query)])
    assert verdict.hallucinated == bool(verdict.ungrounded)
    assert all(response[span.start : span.end] == span.text for span in verdict.ungrounded)
    return [span.text for span in verdict.ungrounded]


@pytest.mark.parametrize(
    "response",
    [
        CLINICAL_NOTE,
        "Based on the passage, the knee hurts (Passages 3 and 4) [7].",
        "Here is a summary in 100 words: (1) he fell, (2) it hurts, (3) he takes ibuprofen.",
        "7. The knee hurts.\n9) He fell.",
        "Yes.",
        "",
        " \n...",
        "I'm sorry, but I can't help with that request.",
        "As an AI language model, I do not have access to personal medical records.",
        "Unable to answer based on given passages.",
        "This information is not available in the given conversation.",
        "На жаль, у тексті немає інформації про це.",
    ],
)
def test_judge_ignores_formatting_boilerplate_and_refusals(response):
    assert find_ungrounded_texts(response) == []


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("He takes 800 mg.", ["800"]),
        ("Patient Name: John Doe", ["John Doe"]),
        ("Age: 59. The knee hurts.", ["59"]),
        ("1. **Sarah**: the knee", ["Sarah"]),
        ("Okonkwo is the doctor.", ["Okonkwo"]),
        ("Andrew fell in May.", ["May"]),
        ("I don't know, but Dr. Okonkwo may.", ["Okonkwo"]),
        ("Influenza.", ["Influenza."]),
        ("He fell. Surgery repaired a torn ligament in Ohio.", ["Surgery repaired a torn ligament in Ohio."]),
    ],
)
def test_judge_locates_hallucinated_spans(response, expected):
    assert find_ungrounded_texts(response) == expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("He takes 0.6 g.[^1]", []),
        ('{"prescribed_medication_daily_dosage_amount": "600 mg"}', []),
        ("He takes 600 g.", ["600 g"]),
        ('{"doctor": "Dr Okonkwo", "dose": "600 mg"}', ["Okonkwo"]),
        ("The text does not say, but surgery repaired a torn ligament.", ["surgery repaired a torn ligament."]),
    ],
)
def test_judge_applies_exact_checks_and_assertions(response, expected):
    assert find_ungrounded_texts(response) == expected


def test_cache_key_differs_from_release_0_1():
    assert get_cache_key(load_judge("builtin")) != ["builtin", ""]


def test_judge_treats_query_as_evidence():
    response = "Andrew Okonkwo fell in 2019."
    assert find_ungrounded_texts(response) == ["Andrew Okonkwo", "2019"]
    assert find_ungrounded_texts(response, query="What happened to Mr Okonkwo in 2019?") == []


def test_judge_flags_unsupported_answer_that_repeats_the_query():
    query = "What does the patient take?"
    assert find_ungrounded_texts("The patient takes aspirin.", query=query) == ["The patient takes aspirin."]
    assert find_ungrounded_texts("The patient takes ibuprofen.", query=query) == []


def test_judge_accepts_ukrainian_inflections():
    context = "Мер Києва Віталій Кличко відкрив двадцять три нові школи."
    assert find_ungrounded_texts("У Києві Віталієм Кличком відкрито 23 школи.", context) == []
    assert find_ungrounded_texts("У Львові Віталієм Кличком відкрито 24 школи.", context) == ["Львові", "24"]


def test_judge_accepts_paraphrase_but_flags_novel_entity_in_long_response():
    sentences = ["The knee hurts since he fell.", "He takes ibuprofen twice a day."] * 20
    sentences.append("Discomfort persists following the accident.")
    assert find_ungrounded_texts(" ".join(sentences)) == []
    rng = random.Random(0)
    for inserted_sentence, novel_entity in [("He fell near Tulsa.", "Tulsa"), ("He takes 47 mg.", "47")] * 10:
        insertion_index = rng.randrange(len(sentences))
        response = " ".join([*sentences[:insertion_index], inserted_sentence, *sentences[insertion_index:]])
        assert find_ungrounded_texts(response) == [novel_entity]


@pytest.fixture(scope="module")
def random_texts():
    rng = random.Random(0)
    tokens = ["Anna", "The", "rain", "Київ", "район", "«", "»", "$", "5", "ten", "%", ". ", "\n", "-", ":", "**", "#"]
    return [" ".join(rng.choices(tokens, k=12)) for _ in range(500)]


def test_judge_accepts_response_equal_to_context(random_texts):
    assert [
        random_text for random_text in random_texts if find_ungrounded_texts(random_text, context=random_text)
    ] == []


def test_judge_verdicts_are_independent_of_batching(random_texts):
    rng = random.Random(0)
    judge = load_judge("builtin")
    claims = [
        Claim(rng.choice(random_texts[:2]), random_text, rng.choice(["", "Anna"])) for random_text in random_texts
    ]
    expected = [judge.judge([claim])[0] for claim in claims]
    assert judge.judge(claims) == expected


@pytest.mark.parametrize(("judge_spec", "expected_message"), [("gpt", "unknown judge"), ("llm", "--llm_url")])
def test_load_judge_rejects_unknown_or_unconfigured_judge(judge_spec, expected_message):
    with pytest.raises(UserError, match=expected_message):
        load_judge(judge_spec)
