"""Tests of the splitting of a response into assertions."""

import json
import random

import pytest

from jaxsyn.text.assertions import find_assertions


def find_texts(response):
    return [assertion.text for assertion in find_assertions(response)]


def find_spans(response):
    return [response[assertion.start : assertion.end] for assertion in find_assertions(response)]


@pytest.mark.parametrize(
    "response",
    [
        "Paris",
        "Yes.",
        "42",
        "-5°C",
        "Allergies: none",
        "The patient does not have a fever.",
        "The company did not provide details.",
        "The police have no information about the car.",
        "The document does not apply to contractors.",
        "I cannot afford the fee.",
        '"I don\'t know," the minister replied.',
        "Thanks to the rain, the match was cancelled.",
        "He tried, but the door was locked; nobody came.",
        "Acme Inc. paid approx. 5 dollars on Jan. 5.",
        "2019: Revenue rose by five percent overall.",
        "Компанія не надала деталей.",
        "Add 2 tsp. of salt.",
        'She asked "Why?" and left.',
        "Valet parking is not available.",
        "The data does not support the theory.",
        "I checked your order and it has shipped.",
        "I can help you get a 20% refund.",
        "I have cancelled your subscription.",
        "Take care to unplug the kettle.",
        "If you have any fever, take two aspirin.",
        "Unable to pay its debts, Acme closed in 2019.",
        "Das Museum hat keine Angaben zum Täter gemacht.",
    ],
)
def test_factual_statement_is_unchanged(response):
    assert find_assertions(response) == [(response, 0, len(response))]


@pytest.mark.parametrize(
    "response",
    [
        "",
        " \n...",
        "## Summary of Findings",
        "Did you know that he won, but lost later?",
        "Sure! Here is a summary of the article in 80 words:",
        "I hope this helps! Let me know if you have more questions.",
        "Thank you for contacting Acme, and have a great day!",
        "I'm sorry, but I can't help with that request.",
        "The passages do not specify the price, size, and colour.",
        "As for the price, it isn't mentioned in the passage.",
        "Plan: not mentioned",
        "**Plan**\n\nNot mentioned.\n\nIf you have any other follow-up questions, just ask.",
        "Unable to answer, given these passages.",
        "I'm not sure.",
        "I can help you with that! Let me check the records. Enjoy your stay!",
        "I was unable to find any details on fees.",
        "The provided structured data does not include information about parking.",
        "None of the passages mention a fee.",
        "Le document ne précise pas le prix.",
        "(84 words)",
        '{"is_answerable": false, "supported_by_context": false}',
        "Sources:\n- report.pdf\n- Annual review",
        '{"answer": "The passage does not say.", "age": null, "sources": ["a.pdf"], "confidence": 0.9}',
        "Вибачте, у тексті немає інформації про це. Сподіваюся, це допоможе!",
    ],
)
def test_headings_questions_courtesies_and_refusals_are_excluded(response):
    assert find_assertions(response) == []


@pytest.mark.parametrize(
    "response",
    [
        "The shop **opens** at [nine](https://example.com/a_(b)).",
        "The shop opens at nine [1][doc2].",
        "The shop opens at nine.[^1]\n\n[^1]: Annual review, 2020",
        "The shop opens at nine (Source: hours.pdf, p. 2).",
        "The shop opens at nine ([source](https://example.com)).",
        "<p>The shop opens at <b>nine</b>.</p>",
        "According to passage 2, the shop opens at nine.",
        "The shop opens at nine, according to the provided documents.",
        "The article also states that the shop opens at nine.",
        "The passage does not say, but the shop opens at nine.",
        "The context doesn't mention it; however, the shop opens at nine.",
        "While the passage gives no date, the shop opens at nine.",
        "I'm not sure, the shop opens at nine.",
        "I'm sorry the shop opens at nine.",
        "The shop opens at nine. Source: J. Smith, p. 2.",
        "Thanks for asking, the shop opens at nine. Anything else?",
        "Feel free to visit, the shop opens at nine.",
        "Based on the provided JSON data, the shop opens at nine.",
        'The answer to the question "When does it open?" is: The shop opens at nine.',
        "It's worth noting that the shop opens at nine.",
        "**Answer:** The shop opens at nine.",
        "## Summary\n\nThe shop opens at nine.",
    ],
)
def test_markup_citations_attributions_and_adjacent_non_assertions_are_removed(response):
    assert find_texts(response) == ["The shop opens at nine."]


def test_span_excludes_adjacent_refusal_and_courtesy():
    response = "The text does not say, but he was born in **Ohio** in 1990, and I hope this helps."
    assert find_spans(response) == ["he was born in **Ohio** in 1990"]
    assert find_texts("У тексті не вказано дату, але він народився в Києві.") == ["Він народився в Києві."]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("## Allergies\n- none", ["Allergies: none"]),
        ("ALLERGIES\n\nNone.\n\nPLAN\n\nRest.", ["ALLERGIES: None.", "PLAN: Rest."]),
        ("Effects include:\n- nausea\n- pain\n\nRest.", ["Effects include: nausea", "Effects include: pain", "Rest."]),
        ("- Ann\n  - Age: 30\n- Bob\n  - Age: 40", ["Ann", "Ann: Age: 30", "Bob", "Bob: Age: 40"]),
        ("**Ann:**\n1. Joined the firm in 2019 as a clerk.", ["Ann: Joined the firm in 2019 as a clerk."]),
        ("Costs:\n- The firm pays for all of the travel.", ["The firm pays for all of the travel."]),
        ("Here's how to boil eggs based on the passages:\n- Heat water", ["how to boil eggs: Heat water"]),
        ("Here are the key points:\n- low cost", ["low cost"]),
        ("The council met to discuss the plan, including:", ["The council met to discuss the plan"]),
    ],
)
def test_list_items_have_the_labels_that_they_need(response, expected):
    assert find_texts(response) == expected


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("Bob died in Rome, and the passage does not say why.", ["Bob died in Rome"]),
        ("White wine costs $5; would you like some?", ["White wine costs $5"]),
        ("It opens at nine. Source: passage 1. It closes at ten.", ["It opens at nine.", "It closes at ten."]),
        ("**John Smith**\n\nI hope this helps!", ["John Smith"]),
        ("Cities:\nBerlin\nNew York\nRome", ["Cities: Berlin", "Cities: New York", "Cities: Rome"]),
    ],
)
def test_fact_next_to_excluded_text_is_asserted(response, expected):
    assert find_texts(response) == expected


def test_passage_number_is_not_asserted():
    assert find_texts("Passage 3 recommends resting for 2 days.") == ["The text recommends resting for 2 days."]


def test_ideographic_full_stop_ends_a_sentence():
    assert find_texts("商店九点开门。周日休息。") == ["商店九点开门。", "周日休息。"]


def test_table_rows_have_their_headers():
    response = "| # | Drug | Dose |\n|---|:--|--:|\n| 1 | **Aspirin** | 5 mg [1] |\n| 2 | Zinc | - |\nThat is all."
    assert find_texts(response) == ["Drug: Aspirin; Dose: 5 mg", "Drug: Zinc", "That is all."]
    assert find_spans(response) == ["**Aspirin** | 5 mg [1]", "Zinc", "That is all."]


def test_long_table_row_is_split_into_sentences_with_its_subject():
    sentences = [f"The trial enrolled {index} patients." for index in range(30)]
    response = f"| Drug | Notes |\n|---|---|\n| Zinc | {' '.join(sentences)} |"
    assert find_texts(response) == ["Drug: Zinc", *(f"Drug: Zinc; Notes: {sentence}" for sentence in sentences)]
    assert find_spans(response) == ["Zinc", *sentences]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_fields_have_keys_and_raw_offsets(indent):
    record = {"name": "José", "hasInsurance": True, "notes": 'He fell.\nHe said "ouch".', "drugs": [{"dose": 5}]}
    response = f"Here is the JSON:\n```json\n{json.dumps(record, indent=indent)}\n```"
    assert find_texts(response) == [
        "name: José",
        "name: José; has insurance: yes",
        "name: José; notes: He fell.",
        'name: José; notes: He said "ouch".',
        "name: José; drugs dose: 5",
    ]
    expected_spans = [r'"name": "Jos\u00e9"', '"hasInsurance": true', "He fell.", r"He said \"ouch\".", '"dose": 5']
    assert find_spans(response) == expected_spans


@pytest.mark.parametrize("separator", ["; ", ", and ", " "])
def test_long_sentence_is_split_without_loss(separator):
    response = separator.join(f"the committee reviewed proposal number {index} in detail" for index in range(40))
    texts = find_texts(response)
    assert max(map(len, texts)) <= 600
    assert [word for text in texts for word in text.split() if word.isdigit()] == list(map(str, range(40)))


def test_random_markup_yields_ordered_disjoint_spans():
    fragments = ["\n", " ", "**", "- ", "# ", "|", "|-|\n", '{"a":', '"', "}", "[1]", "[", ": ", ". ", "Word", "x", "5"]
    fragments += [", but ", "Sure, ", "<br>", "\\u00e9", "\\n", "&amp;", "?", "\uffff", "the text does not say"]
    generator = random.Random(0)
    for _ in range(2000):
        response = "".join(generator.choices(fragments, k=generator.randint(1, 20)))
        previous_end = 0
        for text, start, end in find_assertions(response):
            assert text.strip() and previous_end <= start < end <= len(response), response
            previous_end = end
