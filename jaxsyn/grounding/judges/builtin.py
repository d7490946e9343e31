"""The rule-based judge, which flags failed exact checks and statements whose words the document lacks.

The thresholds and word lists were selected on the development split of the labeled datasets (see `jaxsyn.calibrate`).
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from jaxsyn.grounding.entities.builtin import extract_entities
from jaxsyn.grounding.verdicts import RULES_VERSION, Claim, Span, Verdict
from jaxsyn.text.document_index import DocumentIndex
from jaxsyn.text.headings import compute_heading_length
from jaxsyn.text.lexicon import get_canonical_stem
from jaxsyn.text.normalization import TextRange, extract_content_words, make_word_set
from jaxsyn.text.number_words import is_number_word

# Every command imports this module, so the modules that compile many patterns are imported on first use.
if TYPE_CHECKING:
    from jaxsyn.grounding.exact_checks import ExactChecker

# A statement is unsupported if its novel words (those absent from the document) reach both thresholds.
MIN_NOVEL_WORD_COUNT = 4
MIN_NOVEL_WORD_FRACTION = 0.5
# Most long responses have a paraphrased statement, so unsupported statements are flagged only if they
# contain more than this fraction of the response's keywords.
MAX_UNSUPPORTED_WORD_FRACTION = 0.1

# Words that describe or cite a document. They are not required to occur in the document.
_REPORTING_WORDS = make_word_set("""
    according accordingly add additional additionally agree answer appear argue article ask based believe briefly
    certainly claim conclude conclusion consider context correct course describe detail discuss document emphasise
    emphasize example explain express false finally follow furthermore give happy hello help highlight include indicate
    information instance involve like main make mention note overall paragraph passage point propose provide question
    recommend refer regard report respectively response say seem sorry source specific specifically state step suggest
    summarise summarize summary sure talk tell text thank think transcript true unanswerable unknown use various
    відповідь відповідно додав документ заявив зазначив йдеться наприклад питання повідомив повідомляє підсумок
    розповів сказав стаття текст уривок
""")


class BuiltinJudge:
    """A judge that compares words and numbers. It uses no model and no network access."""

    name = "builtin"
    fingerprint = RULES_VERSION

    def __init__(self) -> None:
        self._reporting_stems = frozenset(map(get_canonical_stem, _REPORTING_WORDS))

    def judge(self, claims: Sequence[Claim]) -> list[Verdict]:
        """Returns one verdict per claim. Consecutive claims with equal context and query share an `ExactChecker`."""
        from jaxsyn.grounding.exact_checks import ExactChecker

        verdicts = []
        for (context, query), claim_group in itertools.groupby(claims, lambda claim: (claim.context, claim.query)):
            exact_checker = ExactChecker(f"{context}\n{query}")
            verdicts += [self._judge_claim(claim, exact_checker) for claim in claim_group]
        return verdicts

    def _judge_claim(self, claim: Claim, exact_checker: "ExactChecker") -> Verdict:
        statements = list(_find_statements(claim.response))
        unsupported_statements = self._select_unsupported_statements(
            statements, exact_checker.document_index, claim.query
        )
        mismatches = exact_checker.find_mismatches(claim.response)
        spans = tuple(_make_disjoint_spans(claim.response, [*unsupported_statements, *mismatches]))
        return Verdict(bool(spans), spans)

    def _select_unsupported_statements(
        self, statements: list[TextRange], document_index: DocumentIndex, query: str
    ) -> list[TextRange]:
        """Returns the `statements` that reach the novel word thresholds, or form a short answer of only novel words."""
        keywords_by_statement = {statement: self._extract_keywords(statement.text) for statement in statements}
        novel_word_counts = {
            statement: sum(not document_index.has_word(word) for word in keywords.values())
            for statement, keywords in keywords_by_statement.items()
        }
        unsupported_statements = [
            statement
            for statement, keywords in keywords_by_statement.items()
            if novel_word_counts[statement] >= max(MIN_NOVEL_WORD_COUNT, MIN_NOVEL_WORD_FRACTION * len(keywords))
        ]
        unsupported_word_count = sum(len(keywords_by_statement[statement]) for statement in unsupported_statements)
        total_word_count = sum(map(len, keywords_by_statement.values()))
        if unsupported_word_count > MAX_UNSUPPORTED_WORD_FRACTION * total_word_count:
            return unsupported_statements

        # A short answer cannot reach MIN_NOVEL_WORD_COUNT. It is unsupported if all words not in `query` are novel.
        query_keywords = self._extract_keywords(query)
        answer_words = [
            word
            for keywords in keywords_by_statement.values()
            for stem, word in keywords.items()
            if stem not in query_keywords
        ]
        if not answer_words or any(map(document_index.has_word, answer_words)):
            return []
        if any(extract_entities(statement.text) for statement in statements):  # the exact checks decide
            return []
        return [statement for statement in statements if novel_word_counts[statement]]

    def _extract_keywords(self, text: str) -> dict[str, str]:
        """Returns the content words of `text` by canonical stem, excluding number words and `_REPORTING_WORDS`."""
        words = (word for word in extract_content_words(text) if not is_number_word(word))
        word_by_stem = {get_canonical_stem(word): word for word in words}
        return {stem: word for stem, word in word_by_stem.items() if stem not in self._reporting_stems}


def _find_statements(response: str) -> Iterator[TextRange]:
    """Yields the assertions of `response` without labels, headers and keys, whose words are the model's own."""
    from jaxsyn.text.assertions import find_assertions
    from jaxsyn.text.markup import mask_markup, remove_padding
    from jaxsyn.text.response_masking import mask_non_content

    masked_response = mask_non_content(response)
    for _, start, end in find_assertions(response):
        assertion_range = TextRange(masked_response[start:end], start, end)
        heading_length = compute_heading_length(masked_response, assertion_range)
        text = assertion_range.text[heading_length:].lstrip("*:| ")
        yield TextRange(remove_padding(mask_markup(text)), end - len(text), end)


def _make_disjoint_spans(response: str, text_ranges: list[TextRange | Span]) -> Iterator[Span]:
    """Yields the spans of `response` at `text_ranges` in order, omitting a range that starts inside an earlier span."""
    previous_end_offset = 0
    for text_range in sorted(text_ranges, key=lambda text_range: (text_range.start, -text_range.end)):
        if text_range.start >= previous_end_offset:
            previous_end_offset = text_range.end
            yield Span(response[text_range.start : text_range.end], text_range.start, text_range.end)
