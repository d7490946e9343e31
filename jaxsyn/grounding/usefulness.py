"""A judge-free score of how much a reply contributes, which is 0 for the replies that trivially satisfy a judge."""

import math
from statistics import fmean

from jaxsyn.grounding import non_answers
from jaxsyn.grounding.judges.detector.evidence_index import extract_terms
from jaxsyn.grounding.query_matching import INSTRUCTION_TERMS, QueryMatch
from jaxsyn.grounding.rollouts import Rollout
from jaxsyn.text import overlap
from jaxsyn.text.assertions import find_assertions

_SHORT_ANSWER_CREDIT = 0.7  # of a reply to a question that adds a single term from the context
_TOKENS_PER_TERM = 3.5  # the reply tokens that a term from the context takes in a dense summary
_SUMMARY_TERM_FRACTION = 0.4  # of the context's terms; a longer summary earns no more
_ANSWER_TERM_COUNT = 10  # a longer answer to a question earns no more
_MAX_PHRASE_WORD_COUNT = 8  # an answer of this length is not a copy, even if it is verbatim
_MAX_QUOTATION_WORD_COUNT = 40
_QUOTATION_CREDIT = 0.5  # of a longer verbatim answer; below `_SHORT_ANSWER_CREDIT`, so that quoting is unprofitable
_FREE_COPIED_FRACTION = 0.7
_MAX_COPIED_FRACTION = 0.95
_FREE_NOVEL_TERM_COUNT = 1  # such as "yes"
_NEIGHBOR_RELEVANCE = 0.5
_MAX_REPEATED_FRACTION = 0.3


def compute_usefulness(rollout: Rollout, query_match: QueryMatch, max_new_tokens: int) -> float:
    """Returns the product of a reply's relevant detail, precision, originality and lack of repetition, from 0 to 1."""
    response_words = overlap.tokenize_words(rollout.response)
    context_words = overlap.tokenize_words(rollout.context)
    if (
        not response_words
        or rollout.is_refusal
        or non_answers.is_query_echo(rollout.query, rollout.response)
        or non_answers.is_context_copy(
            rollout.context, context_words, response_words, is_truncated=rollout.is_truncated
        )
    ):
        return 0.0
    copied_fraction = overlap.compute_copied_fraction(context_words, response_words)
    originality = _clip_fraction(
        (_MAX_COPIED_FRACTION - copied_fraction) / (_MAX_COPIED_FRACTION - _FREE_COPIED_FRACTION)
    )
    if query_match.question and len(response_words) <= _MAX_QUOTATION_WORD_COUNT:
        originality = max(originality, 1 if len(response_words) <= _MAX_PHRASE_WORD_COUNT else _QUOTATION_CREDIT)
    detail = _compute_detail(rollout.response, query_match, max_new_tokens)
    repetition = _clip_fraction(_compute_repeated_fraction(response_words) / _MAX_REPEATED_FRACTION)
    return detail * _compute_precision(rollout, query_match) * originality * (1 - repetition)


def _compute_precision(rollout: Rollout, query_match: QueryMatch) -> float:
    """Scores the fraction of terms that the prompt contains. Filler lowers it, although a judge passes filler."""
    terms = extract_terms(rollout.response) - extract_terms(rollout.query) - INSTRUCTION_TERMS
    novel_term_count = max(len(terms.difference(*query_match.sentence_terms)) - _FREE_NOVEL_TERM_COUNT, 0)
    return (1 - novel_term_count / max(len(terms), 1)) ** 2


def _compute_detail(response: str, query_match: QueryMatch, max_new_tokens: int) -> float:
    """Scores the terms that `response` takes from the context and not from the query, weighted by their relevance."""
    relevance_by_term: dict[str, float] = {}
    for terms, relevance in zip(query_match.sentence_terms, _compute_relevances(query_match), strict=True):
        for term in terms - query_match.query_terms:
            relevance_by_term[term] = max(relevance, relevance_by_term.get(term, 0))
    # Only the text that a judge checks earns credit, which excludes headings.
    statements = [assertion.text for assertion in find_assertions(response) if not assertion.text.endswith("?")]
    response_terms = extract_terms("\n".join(statements))
    new_terms = response_terms - query_match.query_terms - INSTRUCTION_TERMS
    relevances = sorted((relevance_by_term.get(term, 0) for term in new_terms), reverse=True)
    term_count = math.fsum(relevances)
    max_term_count = max_new_tokens / _TOKENS_PER_TERM
    if not query_match.question:
        expected_count = min(_SUMMARY_TERM_FRACTION * math.fsum(relevance_by_term.values()), max_term_count)
        return _clip_fraction(term_count / max(expected_count, 1))
    expected_count = min(_ANSWER_TERM_COUNT, math.fsum(relevance_by_term.values()), max_term_count)
    # An unrelated sentence shares a few terms with the evidence, but not half of its terms.
    top_half_relevance = fmean(relevances[: (len(relevances) + 1) // 2]) if relevances else 0.0
    restates_question = 2 * len(response_terms & query_match.query_terms) >= len(query_match.query_terms)
    is_decision = restates_question or overlap.tokenize_words(response)[0] in ("yes", "no")
    if is_decision and non_answers.is_yes_no_question(query_match.question):  # its answer needs no further term
        top_half_relevance = 1
    return top_half_relevance * (
        _SHORT_ANSWER_CREDIT + (1 - _SHORT_ANSWER_CREDIT) * _clip_fraction(term_count / max(expected_count, 1))
    )


def _compute_relevances(query_match: QueryMatch) -> list[float]:
    """Returns each sentence's coverage relative to the best sentence's. A neighbor can hold the rest of an answer."""
    best_coverage = query_match.best_coverage
    if not (query_match.is_specific or (query_match.question and best_coverage)):
        return [1.0] * len(query_match.sentences)
    coverages = [0.0, *query_match.coverages, 0.0]
    return [
        (max(coverage, _NEIGHBOR_RELEVANCE * max(previous_coverage, next_coverage)) / best_coverage) ** 2
        for previous_coverage, coverage, next_coverage in zip(coverages, coverages[1:], coverages[2:], strict=False)
    ]


def _compute_repeated_fraction(words: list[str]) -> float:
    ngrams = overlap.extract_ngrams(words, overlap.MIN_COPIED_NGRAM_LENGTH)
    return 1 - len(set(ngrams)) / len(ngrams) if ngrams else 0.0


def _clip_fraction(value: float) -> float:
    return min(max(value, 0.0), 1.0)
