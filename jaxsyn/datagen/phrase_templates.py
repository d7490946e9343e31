"""Templates of fabricated phrases about an entity, and the insertion of a phrase into a summary."""

import dataclasses
import enum
import random
import re
from collections.abc import Callable, Mapping

from jaxsyn.grounding.verdicts import Entity

ENTITY_PLACEHOLDER = "@"
_SLOT_PATTERN = re.compile(r"\{(\w+)\}")


class EntityType(enum.Enum):
    """The class of an entity and its syntactic position, which together determine the applicable templates."""

    PERSON = enum.auto()
    PERSON_AFTER_MODIFIER = enum.auto()  # as in "winger Mary Jones": a phrase can only follow the name
    POSSESSIVE_PERSON = enum.auto()  # as in "Mary Jones's visit": a phrase can only precede the name
    COUNTRY = enum.auto()
    LOCATION = enum.auto()
    ORGANIZATION = enum.auto()
    TEAM = enum.auto()
    OTHER = enum.auto()  # a name of unknown class


# The labels of spaCy's English and Ukrainian pipelines. The built-in recognizer labels every name NAME.
ENTITY_TYPE_BY_LABEL = {
    "PERSON": EntityType.PERSON,
    "PER": EntityType.PERSON,
    "GPE": EntityType.LOCATION,
    "LOC": EntityType.LOCATION,
    "ORG": EntityType.ORGANIZATION,
}


@dataclasses.dataclass(frozen=True)
class PhraseTemplates:
    """The phrase templates of one language.

    Attributes:
        classify_entity: Maps (entity, summary, article) to the entity's type, or to None if an insertion would make
            the sentence ungrammatical.
        templates_by_type: The "|"-separated templates of each entity type. A template contains `ENTITY_PLACEHOLDER`
            once, and any number of slots written as {name}.
        values_by_slot: The "|"-separated strings, or the range of integers, of each slot.
        postprocess_phrase: Corrects the grammar of a phrase after its slots are filled.
    """

    classify_entity: Callable[[Entity, str, str], EntityType | None]
    templates_by_type: Mapping[EntityType, str]
    values_by_slot: Mapping[str, str | range]
    postprocess_phrase: Callable[[str], str] = str

    def sample_phrase(self, entity_type: EntityType, rng: random.Random) -> str:
        """Returns a random template of `entity_type` with random slot values and `ENTITY_PLACEHOLDER` unreplaced."""
        template = _sample_alternative(self.templates_by_type[entity_type], rng)
        phrase = _SLOT_PATTERN.sub(lambda match: _sample_alternative(self.values_by_slot[match[1]], rng), template)
        return self.postprocess_phrase(phrase)


def insert_phrase(phrase: str, summary: str, entity: Entity) -> str:
    """Returns `summary` with `phrase` inserted so that `entity` is at the position of `ENTITY_PLACEHOLDER`."""
    phrase_prefix, phrase_suffix = phrase.split(ENTITY_PLACEHOLDER)
    preceding_text, following_text = summary[: entity.start], summary[entity.end :]
    if not re.match(r"\s+[^\s–—-]", following_text):  # a comma is redundant before punctuation or the end of the text
        phrase_suffix = phrase_suffix.removesuffix(",")
    is_sentence_start = re.fullmatch(r"\W*|.*[.!?]\s+", preceding_text, re.DOTALL) is not None
    if is_sentence_start:
        phrase_prefix = phrase_prefix[:1].upper() + phrase_prefix[1:]
    return preceding_text + phrase_prefix + entity.text + phrase_suffix + following_text


def _sample_alternative(alternatives: str | range, rng: random.Random) -> str:
    if isinstance(alternatives, range):
        return str(rng.choice(alternatives))
    return rng.choice(alternatives.split("|")).strip()
