"""Editors that add a short phrase about an entity to a summary, with an LLM or with phrase templates."""

import dataclasses
import logging
import random
import re
from collections.abc import Sequence
from typing import Protocol

from jaxsyn.clients.openai_client import CompletionResult, LlmClient
from jaxsyn.datagen.embellishment import SkipReason
from jaxsyn.datagen.phrase_templates import ENTITY_TYPE_BY_LABEL, EntityType, insert_phrase
from jaxsyn.datagen.phrase_templates_english import ENGLISH_TEMPLATES
from jaxsyn.datagen.phrase_templates_ukrainian import UKRAINIAN_TEMPLATES
from jaxsyn.grounding.verdicts import Entity
from jaxsyn.text.document_index import DocumentIndex
from jaxsyn.text.language import detect_language, is_mostly_cyrillic
from jaxsyn.text.normalization import WORD_PATTERN, is_function_word
from jaxsyn.text.numbers import find_numbers

logger = logging.getLogger(__name__)

# The prompt of Galeshchuk (2024), section 4.3, with {language} instead of "Ukrainian".
_EDITOR_PROMPT_TEMPLATE = (
    "Instruction: You are a newspaper editor with much of encyclopedic knowledge. You have an entity and a text in "
    "{language}. Then please insert in the phrase information of up to 4 words about the entity. Context: the text: "
    "{text}, entity: {entity}. Input: Your answer shall contain this text in {language} enriched with your "
    "information in {language}. Please add information about the entity as mentioned in the instruction."
)
_TEMPLATES_BY_LANGUAGE = {"English": ENGLISH_TEMPLATES, "Ukrainian": UKRAINIAN_TEMPLATES}
_MAX_CANDIDATE_ENTITIES = 20  # the classification of each entity scans the article
_MAX_SAMPLES_PER_ENTITY = 30
_MAX_LOGGED_ERRORS = 5
_MAX_LABEL_LENGTH = 79  # characters of a leading label such as "Here is the text:"


@dataclasses.dataclass(frozen=True)
class EditRequest:
    """A summary to edit, its article, and the summary's entities in order. Editors require non-empty `entities`."""

    article: str
    summary: str
    entities: Sequence[Entity]


@dataclasses.dataclass(frozen=True)
class Edit:
    """An edited summary and the entity that the added words describe."""

    text: str
    entity: Entity


class Editor(Protocol):
    """A generator of embellished summaries."""

    @property
    def name(self) -> str:
        """The identifier of the editor in reports and output rows."""
        ...

    def edit_summaries(self, requests: Sequence[EditRequest]) -> list[Edit | SkipReason]:
        """Returns an unvalidated edit, or a `SkipReason` if there is no edit, for each element of `requests`."""
        ...


class LlmEditor:
    """An editor that sends the summary and one entity to an LLM. The article is not sent."""

    def __init__(self, client: LlmClient) -> None:
        self._client = client
        self._logged_errors: set[str] = set()

    @property
    def name(self) -> str:
        return f"llm:{self._client.model_label}"

    def edit_summaries(self, requests: Sequence[EditRequest]) -> list[Edit | SkipReason]:
        """Returns an unvalidated edit or `SkipReason.EDITOR_FAILED` for each element of `requests`."""
        prompts = [_format_editor_prompt(request) for request in requests]
        summary_by_prompt = {prompt: request.summary for prompt, request in zip(prompts, requests, strict=True)}

        def has_edited_text(prompt: str, completion_text: str) -> bool:
            return _has_words(_strip_chat_formatting(completion_text, summary_by_prompt[prompt]))

        completions = self._client.request_completions(prompts, is_valid=has_edited_text)
        return [
            self._parse_completion(completion, request)
            for completion, request in zip(completions, requests, strict=True)
        ]

    def _parse_completion(self, completion: CompletionResult, request: EditRequest) -> Edit | SkipReason:
        edited_summary = "" if completion.error else _strip_chat_formatting(completion.text, request.summary)
        if _has_words(edited_summary):
            return Edit(edited_summary, _select_entity(request.entities))
        error_message = completion.error or "the completion had no edited text"
        if error_message not in self._logged_errors and len(self._logged_errors) < _MAX_LOGGED_ERRORS:
            self._logged_errors.add(error_message)
            logger.warning("the editor failed on a summary: %s", error_message)
        return SkipReason.EDITOR_FAILED


class OfflineEditor:
    """An editor that inserts a template phrase, which shares no content word or number with the article.

    The phrase describes the first entity of a known type, or otherwise the first entity of type `EntityType.OTHER`.
    """

    name = "offline"

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed

    def edit_summaries(self, requests: Sequence[EditRequest]) -> list[Edit | SkipReason]:
        """Returns an unvalidated edit, or a `SkipReason` if there is no edit, for each element of `requests`."""
        return [self._edit_summary(request) for request in requests]

    def _edit_summary(self, request: EditRequest) -> Edit | SkipReason:
        language = detect_language(request.article)
        if language is None or is_mostly_cyrillic(request.summary) != (language == "Ukrainian"):
            return SkipReason.UNSUPPORTED_LANGUAGE
        templates = _TEMPLATES_BY_LANGUAGE[language]
        document_index = DocumentIndex(f"{request.article}\n{request.summary}")
        rng = random.Random(f"{self._seed} {request.summary}")  # independent of the row index, for exact resumption
        candidates = [
            (entity, entity_type)
            for entity in request.entities[:_MAX_CANDIDATE_ENTITIES]
            if (entity_type := templates.classify_entity(entity, request.summary, request.article))
        ]
        for entity, entity_type in sorted(candidates, key=lambda candidate: candidate[1] is EntityType.OTHER):
            for _ in range(_MAX_SAMPLES_PER_ENTITY):
                phrase = templates.sample_phrase(entity_type, rng)
                if not _has_content_overlap(phrase, document_index):
                    return Edit(insert_phrase(phrase, request.summary, entity), entity)
        return SkipReason.NO_PHRASE


def _has_content_overlap(phrase: str, document_index: DocumentIndex) -> bool:
    content_words = [word for word in WORD_PATTERN.findall(phrase) if not is_function_word(word)]
    return any(map(document_index.has_word, content_words)) or any(map(document_index.has_number, find_numbers(phrase)))


def _has_words(text: str) -> bool:
    return bool(WORD_PATTERN.search(text))


def _format_editor_prompt(request: EditRequest) -> str:
    language = detect_language(request.article) or "its original language"
    entity = _select_entity(request.entities)
    return _EDITOR_PROMPT_TEMPLATE.format(language=language, text=request.summary, entity=entity.text)


def _select_entity(entities: Sequence[Entity]) -> Entity:
    """Returns the first named entity, as in the paper, or the first number or date if `entities` has no name."""
    return next((entity for entity in entities if entity.label in ("NAME", *ENTITY_TYPE_BY_LABEL)), entities[0])


def _strip_chat_formatting(completion_text: str, summary: str) -> str:
    """Removes an added label, quotation marks and asterisks, which would be spurious features in DPO training."""
    leading_label, _, text_after_label = completion_text.partition(":")
    has_extra_colon = completion_text.count(":") > summary.count(":")
    if has_extra_colon and len(leading_label) <= _MAX_LABEL_LENGTH and summary.split()[0] not in leading_label:
        completion_text = text_after_label
    if "*" not in summary:
        completion_text = completion_text.replace("*", "")
    completion_text = completion_text.strip()
    quotation_match = re.fullmatch(r'["“«](.*)["”»]\.?', completion_text, re.DOTALL)
    if quotation_match and summary[0] not in '"“«':
        return quotation_match[1]
    return completion_text
