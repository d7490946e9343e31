"""Lexical matching of a query to the sentences of its context."""

import collections
import math
from collections.abc import Set

from jaxsyn.grounding.judges.detector.evidence_index import extract_terms
from jaxsyn.grounding.non_answers import is_question
from jaxsyn.text.normalization import split_sentences

# Words that describe the task or the document, and so do not select a part of the document.
INSTRUCTION_TERMS = frozenset(
    extract_terms("""
        summarize summarise summary write give provide describe explain list tell respond answer use using following
        main key point note detail detailed brief briefly short few sentence word passage text document article context
        transcript conversation meeting discussion discuss query question according based please many much name
        happen overview takeaway
    """)
)
_MIN_SPECIFIC_COVERAGE = 0.3
_MIN_EVIDENCE_COVERAGE = 0.5


class QueryMatch:
    """The sentences of a context, each with the IDF-weighted fraction of the query's terms that it contains.

    Attributes:
        sentences: The sentences of the context, with their offsets.
        sentence_terms: The terms of each sentence.
        query_terms: The terms of the query's topic.
        coverages: For each sentence, a fraction from 0 to 1.
        question: The query's last question, or "" if it has none or names no topic.
    """

    def __init__(self, context: str, query: str) -> None:
        questions = [sentence.text for sentence in split_sentences(query) if is_question(sentence.text)]
        self.sentences = split_sentences(context)
        self.sentence_terms = [extract_terms(sentence.text) for sentence in self.sentences]
        self.query_terms = extract_terms(questions[-1] if questions else query) - INSTRUCTION_TERMS
        self.question = questions[-1] if questions and self.query_terms else ""
        self._sentence_counts = collections.Counter(term for terms in self.sentence_terms for term in terms)
        self.coverages = self._compute_coverages(self.query_terms)

    @property
    def best_coverage(self) -> float:
        return max(self.coverages, default=0)

    @property
    def is_specific(self) -> bool:
        """Whether the query selects a part of the context. A request for a summary selects none."""
        return self.best_coverage >= _MIN_SPECIFIC_COVERAGE

    @property
    def has_evidence(self) -> bool:
        """Whether a sentence matches the query closely enough that it probably has the answer."""
        return self.best_coverage >= _MIN_EVIDENCE_COVERAGE

    def _compute_coverages(self, terms: Set[str]) -> list[float]:
        """Returns, for each sentence, the IDF-weighted fraction of `terms` that it contains."""
        weights = {term: math.log(1 + len(self.sentences) / max(self._sentence_counts[term], 1)) for term in terms}
        total_weight = math.fsum(weights.values()) or 1
        return [
            math.fsum(weights[term] for term in sentence_terms & terms) / total_weight
            for sentence_terms in self.sentence_terms
        ]
