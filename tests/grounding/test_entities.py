"""Tests of the built-in and spaCy entity recognizers."""

import os
import random

import pytest

from benchmarks.judge import evaluate_recognizer
from jaxsyn.errors import UserError
from jaxsyn.grounding.entities import load_recogniser
from jaxsyn.grounding.verdicts import Entity


@pytest.mark.parametrize(
    ("input_text", "expected"),
    [
        ("The Bank of England cut rates by 0.5% on Monday.", ["Bank of England", "0.5%", "Monday"]),
        ("Yesterday Mr. Okonkwo's firm paid £3m to NATO.", ["Okonkwo", "£3m", "NATO"]),
        ("Okonkwo founded it. Police arrested twenty-five people in May.", ["Okonkwo", "twenty-five", "May"]),
        ("1. Preheat the oven.\n2. Stir one of the pots. I think so.", []),
        ("Президент України Володимир Зеленський прибув.", ["України", "Володимир Зеленський"]),
        ("Кошти надійшли 5 травня 2020 року: 3,5 млн грн.", ["5 травня 2020 року", "3,5 млн грн"]),
        ("У Львівській області працює ТОВ «Зелений гай».", ["Львівській області", "ТОВ «Зелений гай»"]),
        ("", []),
    ],
)
def test_builtin_recognizer_finds_names_and_numbers(input_text, expected):
    [entities] = load_recogniser("builtin").extract_entities([input_text])
    assert [entity.text for entity in entities] == expected


def test_builtin_recognizer_returns_valid_disjoint_offsets():
    rng = random.Random(0)
    tokens = ["Anna", "The", "J", "of", "'s", "Київ", "район", "«", "»", "$", "5", "%", ". ", " ", " ", "\n", "-", ":"]
    input_texts = ["".join(rng.choices(tokens, k=15)) for _ in range(2000)]
    for input_text, entities in zip(input_texts, load_recogniser("builtin").extract_entities(input_texts), strict=True):
        assert all(input_text[entity.start : entity.end] == entity.text != "" for entity in entities)
        offsets = [offset for entity in entities for offset in (entity.start, entity.end)]
        assert offsets == sorted(offsets)


def test_builtin_recognizer_reaches_min_recall_and_precision_on_ner_uk(public_data):
    metrics = evaluate_recognizer(load_recogniser("builtin"), public_data / "ner-uk" / "ng")
    assert metrics["names"]["overlap"] > 0.9
    assert metrics["precision"] > 0.85


@pytest.fixture
def blank_pipeline():
    import spacy

    return spacy.blank("en")


def test_spacy_recognizer_rejects_pipeline_without_entity_component(blank_pipeline, tmp_path):
    blank_pipeline.to_disk(tmp_path)
    with pytest.raises(UserError, match=r"no component that sets doc\.ents"):
        load_recogniser(str(tmp_path))


def test_spacy_recognizer_loads_directory_and_enforces_max_length(blank_pipeline, tmp_path):
    blank_pipeline.add_pipe("entity_ruler").add_patterns([{"label": "DRUG", "pattern": "aspirin"}])
    blank_pipeline.to_disk(tmp_path)
    recognizer = load_recogniser(str(tmp_path))
    assert recognizer.extract_entities(["", "Take aspirin in Paris."]) == [[], [Entity("aspirin", 5, 12, "DRUG")]]
    with pytest.raises(UserError, match="1,000,001 characters"):
        recognizer.extract_entities(["x" * 1_000_001])


@pytest.mark.skipif(
    not os.environ.get("JAXSYN_SPACY_MODEL"), reason="JAXSYN_SPACY_MODEL is not set to the en_core_web_sm directory"
)
def test_spacy_recognizer_labels_entities_with_trained_pipeline():
    recognizer = load_recogniser(os.environ["JAXSYN_SPACY_MODEL"])
    assert recognizer.name.startswith("spacy:en_core_web_sm-")
    [entities] = recognizer.extract_entities(["Angela Merkel visited Paris in 2015."])
    actual = [(entity.text, entity.label) for entity in entities]
    assert actual == [("Angela Merkel", "PERSON"), ("Paris", "GPE"), ("2015", "DATE")]


@pytest.mark.parametrize("recognizer_spec", ["no_such_pipeline", "numpy", ""])
def test_load_recogniser_rejects_missing_pipeline(recognizer_spec):
    with pytest.raises(UserError, match="spacy download"):
        load_recogniser(recognizer_spec)
