"""Lexical retrieval of the sentences of a document that are evidence for an assertion."""

import collections
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxsyn.text.lexicon import get_canonical_stem
from jaxsyn.text.normalization import extract_content_words, split_sentences
from jaxsyn.text.numbers import find_numbers

MAX_PREMISE_CHARACTERS = 720
_MAX_SEGMENT_CHARACTERS = 400  # a longer sentence, such as an unpunctuated transcript turn, is split
_MAX_SELECTED_SEGMENTS = 4
_COVERED_TERM_DISCOUNT = 0.25  # the remaining weight of a term after a selected segment has matched it


class Evidence(NamedTuple):
    """The retrieval result for one assertion.

    Attributes:
        premise: The selected segments and their neighbors, in document order.
        closest_segment: The segment with the highest score.
        premise_coverage: The IDF-weighted fraction of the assertion's terms that `premise` contains.
        novel_term_count: The number of the assertion's terms that the document does not contain.
        term_count: The number of distinct terms in the assertion.
    """

    premise: str
    closest_segment: str
    premise_coverage: float
    novel_term_count: int
    term_count: int


def extract_terms(text: str) -> set[str]:
    """Returns the stems of the content words of `text`, and the values of its numbers."""
    number_terms = {f"{number.values[0].normalize():f}" for number in find_numbers(text) if number.values}
    return number_terms.union(map(get_canonical_stem, extract_content_words(text)))


class EvidenceIndex:
    """An inverted index of the segments of a plain-text document. A segment is a sentence or a part of one."""

    def __init__(self, document: str) -> None:
        self._segments = list(_split_into_segments(document)) or [document.strip()[:_MAX_SEGMENT_CHARACTERS]]
        self._terms_by_segment = list(map(extract_terms, self._segments))
        self._segment_indices_by_term: dict[str, list[int]] = collections.defaultdict(list)
        for segment_index, terms in enumerate(self._terms_by_segment):
            for term in terms:
                self._segment_indices_by_term[term].append(segment_index)
        self._normalized_sentences = {_normalize_sentence(sentence.text) for sentence in split_sentences(document)}

    def has_sentence(self, text: str) -> bool:
        """Returns whether `text` is a whole sentence of the document. A part of a sentence may omit a negation."""
        return _normalize_sentence(text) in self._normalized_sentences

    def select_evidence(self, assertion_text: str) -> Evidence:
        """Returns the segments that together cover most terms of `assertion_text`, within `MAX_PREMISE_CHARACTERS`."""
        # Sorted, because the order of a floating-point sum must not depend on the hash seed.
        weight_by_term = {term: self._compute_idf(term) for term in sorted(extract_terms(assertion_text))}
        selected_indices = self._select_covering_segments(weight_by_term) or [0]
        premise_indices = self._fill_premise(selected_indices)
        premise_terms = set().union(*(self._terms_by_segment[segment_index] for segment_index in premise_indices))
        covered_weight = sum(weight for term, weight in weight_by_term.items() if term in premise_terms)
        return Evidence(
            premise=_join_segments(self._segments[segment_index] for segment_index in premise_indices),
            closest_segment=self._segments[selected_indices[0]],
            premise_coverage=covered_weight / sum(weight_by_term.values()) if weight_by_term else 1.0,
            novel_term_count=sum(term not in self._segment_indices_by_term for term in weight_by_term),
            term_count=len(weight_by_term),
        )

    def _compute_idf(self, term: str) -> float:
        segment_frequency = len(self._segment_indices_by_term.get(term, ()))
        return math.log(1 + len(self._segments) / max(segment_frequency, 1))

    def _select_covering_segments(self, weight_by_term: dict[str, float]) -> list[int]:
        """Greedily selects segments by the weight of their terms, so that distant facts are each represented."""
        remaining_weights = dict(weight_by_term)
        selected_indices: list[int] = []
        for _ in range(_MAX_SELECTED_SEGMENTS):
            score_by_segment: dict[int, float] = collections.defaultdict(float)
            for term, weight in remaining_weights.items():
                for segment_index in self._segment_indices_by_term.get(term, ()):
                    score_by_segment[segment_index] += weight
            for segment_index in selected_indices:
                del score_by_segment[segment_index]
            if not score_by_segment:
                break
            best_index = max(score_by_segment, key=lambda index: (score_by_segment[index], -index))
            selected_indices.append(best_index)
            for term in self._terms_by_segment[best_index].intersection(remaining_weights):
                remaining_weights[term] *= _COVERED_TERM_DISCOUNT
        return selected_indices

    def _fill_premise(self, selected_indices: list[int]) -> list[int]:
        """Returns the sorted indices of the selected segments and of the neighbors that fit in the premise.

        A neighbor holds a pronoun's antecedent, the answer to a question, or a correction.
        """
        neighbor_indices = [
            segment_index + offset
            for offsets in ((1, -1), (2, -2))
            for segment_index in selected_indices
            for offset in offsets
            if 0 <= segment_index + offset < len(self._segments)
        ]
        premise_indices = []
        remaining_length = MAX_PREMISE_CHARACTERS
        for segment_index in dict.fromkeys(selected_indices + neighbor_indices):
            if len(self._segments[segment_index]) < remaining_length:
                premise_indices.append(segment_index)
                remaining_length -= len(self._segments[segment_index]) + 2
        return sorted(premise_indices)


def _split_into_segments(document: str) -> Iterator[str]:
    for sentence in split_sentences(document):
        start_offset = 0
        while len(sentence.text) - start_offset > _MAX_SEGMENT_CHARACTERS:
            max_end_offset = start_offset + _MAX_SEGMENT_CHARACTERS
            space_offset = sentence.text.rfind(" ", start_offset + _MAX_SEGMENT_CHARACTERS // 2, max_end_offset)
            end_offset = space_offset if space_offset >= 0 else max_end_offset
            yield sentence.text[start_offset:end_offset].strip()
            start_offset = end_offset
        yield sentence.text[start_offset:].strip()


def _join_segments(segments: Iterable[str]) -> str:
    """Joins the distinct `segments`. A period ends each record or heading, because the tokenizer drops line breaks."""
    return " ".join(f"{segment}." if segment[-1:].isalnum() else segment for segment in dict.fromkeys(segments))


def _normalize_sentence(text: str) -> str:
    return " ".join(text.casefold().split()).removesuffix(".")
