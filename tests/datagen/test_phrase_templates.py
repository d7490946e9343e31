"""Tests of the English and Ukrainian phrase templates and entity classifiers."""

import random
import re

import pytest

from jaxsyn.datagen.phrase_templates import ENTITY_PLACEHOLDER, EntityType
from jaxsyn.datagen.phrase_templates_english import ENGLISH_TEMPLATES
from jaxsyn.datagen.phrase_templates_ukrainian import UKRAINIAN_TEMPLATES
from jaxsyn.grounding.entities.builtin import extract_entities
from jaxsyn.grounding.verdicts import Entity

ARTICLE = "The mayor of Kyiv, who was once a boxer, said that there are 2,500 murals in the city."


@pytest.mark.parametrize("templates", [ENGLISH_TEMPLATES, UKRAINIAN_TEMPLATES])
def test_sample_phrase_adds_one_to_four_well_formed_words(templates):
    rng = random.Random(0)
    for entity_type in templates.templates_by_type:
        for phrase in {templates.sample_phrase(entity_type, rng) for _ in range(1000)}:
            added_word_count = len(phrase.split()) - 1
            assert phrase.count(ENTITY_PLACEHOLDER) == 1, phrase
            assert 1 <= added_word_count <= 4, phrase
            assert not re.search(r"[{}|\n]|  |\ba [aeioAEIO]", phrase), phrase


@pytest.mark.parametrize(
    ("templates", "summary", "expected_types"),
    [
        (ENGLISH_TEMPLATES, "A US official met Mary Jones in Dorset.", [None, EntityType.PERSON, EntityType.LOCATION]),
        (
            ENGLISH_TEMPLATES,
            "Mary Jones's visit to Canada was brief.",
            [EntityType.POSSESSIVE_PERSON, EntityType.COUNTRY],
        ),
        (
            ENGLISH_TEMPLATES,
            "The Dorset Council has thanked winger Telusa Veainu.",
            [EntityType.ORGANIZATION, EntityType.PERSON_AFTER_MODIFIER],
        ),
        (
            ENGLISH_TEMPLATES,
            "They beat Bristol Rovers on Monday, said Zorblax.",
            [EntityType.TEAM, None, EntityType.OTHER],
        ),
        (UKRAINIAN_TEMPLATES, "Суд у Львові викликав Сергія Коваленка.", [EntityType.LOCATION, EntityType.PERSON]),
        (UKRAINIAN_TEMPLATES, "Він жив у Новій Зеландії і грав у Лізі Чемпіонів.", [EntityType.COUNTRY, None]),
        (
            UKRAINIAN_TEMPLATES,
            "У Харківській області працює СБУ, а не Польща.",
            [None, EntityType.ORGANIZATION, EntityType.COUNTRY],
        ),
    ],
)
def test_classify_entity_uses_name_and_syntactic_position(templates, summary, expected_types):
    actual_types = [templates.classify_entity(entity, summary, ARTICLE) for entity in extract_entities(summary)]
    assert actual_types == expected_types


@pytest.mark.parametrize(
    ("templates", "entity", "summary", "expected_type"),
    [
        (ENGLISH_TEMPLATES, Entity("Zorblax", 0, 7, "ORG"), "Zorblax has grown.", EntityType.ORGANIZATION),
        (UKRAINIAN_TEMPLATES, Entity("Зорб", 0, 4, "PER"), "Зорб прибув.", EntityType.PERSON),
    ],
)
def test_classify_entity_uses_spacy_label(templates, entity, summary, expected_type):
    assert templates.classify_entity(entity, summary, ARTICLE) is expected_type
