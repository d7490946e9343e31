"""Caching wrappers for judges and entity recognizers, which let an interrupted evaluation resume."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxsyn.grounding.cache_keys import get_cache_key
from jaxsyn.grounding.entities.interface import EntityRecognizer
from jaxsyn.grounding.verdicts import Claim, Entity, Judge, Span, Verdict
from jaxsyn.storage.result_cache import ResultCache

logger = logging.getLogger(__name__)

_UNCACHED_JUDGE_TYPES = ("llm", "llm-yes-no")  # the LLM client has its own request cache
_UNCACHED_RECOGNIZER_TYPES = ("builtin", "spacy")


class _CachedJudge:
    def __init__(self, judge: Judge, workdir: Path) -> None:
        self.name = judge.name
        self._judge = judge
        self._cache = ResultCache(workdir, "verdicts", get_cache_key(judge))
        if cached_count := len(self._cache.results_by_key):
            logger.info(f"{workdir}: {cached_count:,} verdicts of {judge.name} are cached")

    def judge(self, claims: Sequence[Claim]) -> list[Verdict]:
        cache_entries = self._cache.get_or_compute_results(
            self._compute_cache_entries, claims, is_cacheable=lambda cache_entry: cache_entry[0] is not None
        )
        return [_decode_verdict(*cache_entry) for cache_entry in cache_entries]

    def _compute_cache_entries(self, claims: list[Claim]) -> list[Any]:
        return [_encode_verdict(verdict) for verdict in self._judge.judge(claims)]


def _encode_verdict(verdict: Verdict) -> list[Any]:
    spans = [[span.text, span.start, span.end] for span in verdict.ungrounded]
    return [verdict.hallucinated, spans, verdict.error, verdict.probability, list(verdict.evidence)]


def _decode_verdict(
    is_hallucinated: bool | None,
    spans: list[Any],
    error_message: str,
    probability: float | None = None,
    evidence: Sequence[str] = (),
) -> Verdict:
    """Converts a cache entry to a verdict. An entry of release 0.1 has only the first three fields."""
    ungrounded = tuple(Span(*span_fields) for span_fields in spans)
    return Verdict(is_hallucinated, ungrounded, error_message, probability, tuple(evidence))


class _CachedRecognizer:
    def __init__(self, recognizer: EntityRecognizer, workdir: Path) -> None:
        self.name = recognizer.name
        self._recognizer = recognizer
        self._cache = ResultCache(workdir, "entities", get_cache_key(recognizer))

    def extract_entities(self, texts: Sequence[str]) -> list[list[Entity]]:
        cache_entries = self._cache.get_or_compute_results(self._compute_cache_entries, texts)
        return [[Entity(*entity_fields) for entity_fields in cache_entry] for cache_entry in cache_entries]

    def _compute_cache_entries(self, texts: list[str]) -> list[Any]:
        return [
            [[entity.text, entity.start, entity.end, entity.label] for entity in entities]
            for entities in self._recognizer.extract_entities(texts)
        ]


def add_verdict_cache(judge: Judge, workdir: Path) -> Judge:
    """Wraps `judge` to cache successful verdicts in `workdir`, unless its type is in `_UNCACHED_JUDGE_TYPES`."""
    if judge.name.partition(":")[0] in _UNCACHED_JUDGE_TYPES:
        return judge
    return _CachedJudge(judge, workdir)


def add_entity_cache(recognizer: EntityRecognizer, workdir: Path) -> EntityRecognizer:
    """Wraps `recognizer` to cache its entities in `workdir`, unless its type is in `_UNCACHED_RECOGNIZER_TYPES`."""
    if recognizer.name.partition(":")[0] in _UNCACHED_RECOGNIZER_TYPES:
        return recognizer
    return _CachedRecognizer(recognizer, workdir)
