"""Entity recognition with Azure Text Analytics for Health, with the settings of SynTra's appendix B.5."""

import os
import re
import urllib.parse
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxsyn.errors import UserError
from jaxsyn.grounding.verdicts import Entity
from jaxsyn.text.normalization import make_word_set

ENDPOINT_VARIABLE = "AZURE_LANGUAGE_ENDPOINT"
API_KEY_VARIABLE = "AZURE_LANGUAGE_KEY"
MIN_CONFIDENCE = 0.75
HEALTH_CATEGORIES = make_word_set("""
    Allergen BodyStructure ConditionQualifier ConditionScale Course Diagnosis Direction ExaminationName Expression
    GeneOrProtein MedicationClass MedicationForm MedicationName MedicationRoute MutationType SubstanceUse SymptomOrSign
    TreatmentName Variant
""")
# The health service has no Quantity category, so that category comes from general entity recognition.
GENERAL_CATEGORIES = frozenset({"Quantity"})
_API_VERSION = "2023-04-01"  # later versions rename the Quantity category

# The service limits are 5,120 characters per document and 125,000 characters per health request.
_MAX_CHUNK_LENGTH = 5000
_HEALTH_BATCH_SIZE = 25
_GENERAL_BATCH_SIZE = 5
_LOOPBACK_ORIGINS = {("http", "localhost"), ("http", "127.0.0.1")}


class _Chunk(NamedTuple):
    """The substring of `texts[text_index]` that starts at the character `offset`."""

    text_index: int
    offset: int
    text: str


class AzureHealthRecognizer:
    """A recognizer that sends texts to the Azure AI Language resource in `ENDPOINT_VARIABLE`."""

    name = "azure"

    def __init__(self) -> None:
        endpoint, self._api_key = _read_environment_settings()
        try:
            from azure.ai.textanalytics import TextAnalyticsClient
            from azure.core.credentials import AzureKeyCredential
        except ImportError as error:
            raise UserError("--entities=azure requires the Azure SDK: pip install 'jaxsyn[azure]'") from error
        self._client = TextAnalyticsClient(
            endpoint, AzureKeyCredential(self._api_key), api_version=_API_VERSION, permit_redirects=False
        )

    def extract_entities(self, texts: Sequence[str]) -> list[list[Entity]]:
        """Returns the entities of each text, and raises UserError if a request fails or a text is rejected."""
        chunks = [chunk for text_index, text in enumerate(texts) for chunk in _split_into_chunks(text_index, text)]
        entity_lists: list[list[Entity]] = [[] for _ in texts]
        for request_entities, batch_size, categories in (
            (self._request_health_entities, _HEALTH_BATCH_SIZE, HEALTH_CATEGORIES),
            (self._request_general_entities, _GENERAL_BATCH_SIZE, GENERAL_CATEGORIES),
        ):
            for start_index in range(0, len(chunks), batch_size):
                batch = chunks[start_index : start_index + batch_size]
                for chunk, document_result in zip(batch, self._send_batch(request_entities, batch), strict=True):
                    if document_result.is_error:
                        error_message = self._redact_api_key(str(document_result.error.message))
                        raise UserError(f"Azure rejected text {chunk.text_index + 1}: {error_message}")
                    entity_lists[chunk.text_index] += _convert_entities(chunk, document_result, categories)
        return [sorted(entities, key=lambda entity: entity.start) for entities in entity_lists]

    def _request_health_entities(self, documents: list[str]) -> Iterable[Any]:
        poller = self._client.begin_analyze_healthcare_entities(
            documents, disable_service_logs=True, polling_interval=1
        )
        return poller.result()

    def _request_general_entities(self, documents: list[str]) -> Iterable[Any]:
        return self._client.recognize_entities(documents, disable_service_logs=True)

    def _send_batch(self, request_entities: Callable[[list[str]], Iterable[Any]], batch: list[_Chunk]) -> list[Any]:
        from azure.core.exceptions import AzureError

        try:
            return list(request_entities([chunk.text for chunk in batch]))
        except AzureError as error:
            first_line = str(error).strip().partition("\n")[0]
            raise UserError(f"the request to Azure failed: {self._redact_api_key(first_line)}") from None

    def _redact_api_key(self, message: str) -> str:
        return message.replace(self._api_key, "[key]")


def _read_environment_settings() -> tuple[str, str]:
    """Returns the endpoint URL and the API key, and raises UserError if either is missing or invalid."""
    endpoint = os.environ.get(ENDPOINT_VARIABLE, "").strip()
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not endpoint or not api_key:
        raise UserError(
            f"--entities=azure requires the environment variables {ENDPOINT_VARIABLE} and {API_KEY_VARIABLE}"
        )
    if not re.fullmatch(r"[!-~]+", api_key):  # the HTTP library's error message would include `api_key`
        raise UserError(f"{API_KEY_VARIABLE} must contain only printable ASCII characters, without whitespace")
    url_parts = urllib.parse.urlsplit(endpoint)
    if url_parts.scheme != "https" and (url_parts.scheme, url_parts.hostname) not in _LOOPBACK_ORIGINS:
        raise UserError(
            f"{ENDPOINT_VARIABLE} must start with https://, so that the API key and the texts are encrypted, "
            f"but its scheme is {url_parts.scheme!r}"
        )
    return endpoint, api_key


def _split_into_chunks(text_index: int, text: str) -> Iterator[_Chunk]:
    """Splits `text` at line, sentence or word boundaries. Blank chunks are omitted because the service rejects them."""
    start_offset = 0
    while start_offset < len(text):
        end_offset = start_offset + _MAX_CHUNK_LENGTH
        if end_offset < len(text):
            min_end_offset = end_offset - _MAX_CHUNK_LENGTH // 2
            separator_offsets = (text.rfind(separator, min_end_offset, end_offset) for separator in ("\n", ". ", " "))
            end_offset = next((offset + 1 for offset in separator_offsets if offset >= 0), end_offset)
        if text[start_offset:end_offset].strip():
            yield _Chunk(text_index, start_offset, text[start_offset:end_offset])
        start_offset = end_offset


def _convert_entities(chunk: _Chunk, document_result: Any, categories: frozenset[str]) -> Iterator[Entity]:
    """Yields the entities in `categories` with a score of at least `MIN_CONFIDENCE`, with offsets in the full text."""
    for entity in document_result.entities:
        if entity.category in categories and entity.confidence_score >= MIN_CONFIDENCE:
            start_offset = chunk.offset + entity.offset
            yield Entity(entity.text, start_offset, start_offset + entity.length, entity.category)
