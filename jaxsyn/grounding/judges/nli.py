"""A judge that checks each statement with a natural language inference (NLI) or fact-checking classifier."""

import dataclasses
import heapq
import itertools
import logging
from collections.abc import Iterator, Sequence

from jaxsyn.grounding.judges.nli_classifier import NliClassifier, TextPair, is_minicheck_model
from jaxsyn.grounding.verdicts import RULES_VERSION, Claim, Span, Verdict
from jaxsyn.storage.fingerprint import compute_fingerprint, compute_source_fingerprint
from jaxsyn.text.assertions import find_assertions
from jaxsyn.text.normalization import extract_content_words, stem_word

logger = logging.getLogger(__name__)

DEFAULT_NLI_MODEL = "cross-encoder/nli-deberta-v3-small"
SUPPORT_PROBABILITY_THRESHOLD = 0.5
MAX_PASSAGES_PER_STATEMENT = 3  # the passages with the largest stem overlap are selected
_MAX_NLI_PASSAGE_TOKENS = 96  # NLI models are trained on short premises, and long premises cause false entailments
_RESERVED_TOKEN_COUNT = 24  # for special tokens, and for the retokenization of words split at a window boundary


@dataclasses.dataclass(frozen=True)
class _Passage:
    """A window of the context and the stems of its content words."""

    text: str
    stems: frozenset[str]


def compute_nli_fingerprint(model_name: str) -> str:
    """Returns the fingerprint of `NliJudge(model_name)`, without loading the model."""
    return compute_fingerprint(RULES_VERSION, compute_source_fingerprint(model_name))


class NliJudge:
    """A judge that flags each statement that no passage of the context supports."""

    def __init__(self, model_name: str = DEFAULT_NLI_MODEL) -> None:
        self.name = f"nli:{model_name}"
        self.fingerprint = compute_nli_fingerprint(model_name)
        # In bfloat16, a verdict near the threshold would depend on the device.
        self._classifier = NliClassifier(model_name, dtype="float32")
        if model_name == DEFAULT_NLI_MODEL:
            logger.warning(
                "%s also flags most faithful responses (docs/judges.md): select another model with --judge=nli:MODEL",
                model_name,
            )
        token_budget = self._classifier.max_input_tokens - _RESERVED_TOKEN_COUNT
        self._max_statement_tokens = token_budget // 4
        self._max_query_tokens = token_budget // 10
        self._max_passage_tokens = token_budget - self._max_statement_tokens - self._max_query_tokens
        if not is_minicheck_model(model_name):
            self._max_passage_tokens = min(self._max_passage_tokens, _MAX_NLI_PASSAGE_TOKENS)

    def judge(self, claims: Sequence[Claim]) -> list[Verdict]:
        """Returns one verdict for each claim. Consecutive claims with the same context share its passages."""
        pairs_by_span: list[tuple[int, Span, list[TextPair]]] = []
        overlap_length = self._max_passage_tokens // 3
        for context, claim_group in itertools.groupby(enumerate(claims), lambda entry: entry[1].context):
            passage_texts = self._split_into_windows(context, self._max_passage_tokens, overlap_length)
            passages = [_Passage(passage_text, _extract_content_stems(passage_text)) for passage_text in passage_texts]
            for claim_index, claim in claim_group:
                pairs_by_span += [(claim_index, span, pairs) for span, pairs in self._select_pairs(claim, passages)]
        unsupported_spans: list[list[Span]] = [[] for _ in claims]
        for window_index in self._find_unsupported_windows([pairs for _, _, pairs in pairs_by_span]):
            claim_index, span, _ = pairs_by_span[window_index]
            if span not in unsupported_spans[claim_index][-1:]:  # the windows of a statement are consecutive
                unsupported_spans[claim_index].append(span)
        return [Verdict(bool(spans), tuple(spans)) for spans in unsupported_spans]

    def _select_pairs(self, claim: Claim, passages: list[_Passage]) -> Iterator[tuple[Span, list[TextPair]]]:
        """Yields, for each window of each statement, the statement's span and a pair with each of the top passages."""
        query = next(self._split_into_windows(claim.query, self._max_query_tokens), "")
        for text, start, end in find_assertions(claim.response):
            span = Span(claim.response[start:end], start, end)
            for hypothesis in self._split_into_windows(text, self._max_statement_tokens):
                hypothesis_stems = _extract_content_stems(hypothesis)
                top_passages = heapq.nlargest(
                    MAX_PASSAGES_PER_STATEMENT, passages, key=lambda passage: len(passage.stems & hypothesis_stems)
                )
                yield span, [(f"{query}\n{passage.text}".strip(), hypothesis) for passage in top_passages]

    def _find_unsupported_windows(self, pair_lists: list[list[TextPair]]) -> list[int]:
        """Returns the indices of the lists without a supported pair. The pairs after a supported pair are skipped."""
        supported_indices: set[int] = set()
        for passage_rank in range(MAX_PASSAGES_PER_STATEMENT):
            pairs_by_index = {
                index: pairs[passage_rank]
                for index, pairs in enumerate(pair_lists)
                if index not in supported_indices and passage_rank < len(pairs)
            }
            probabilities = self._classifier.compute_probabilities(list(pairs_by_index.values()))
            is_supported = probabilities[:, 0] > SUPPORT_PROBABILITY_THRESHOLD
            supported_indices.update(itertools.compress(pairs_by_index, is_supported))
        return [index for index in range(len(pair_lists)) if index not in supported_indices]

    def _split_into_windows(self, text: str, window_length: int, overlap_length: int = 0) -> Iterator[str]:
        """Yields windows of `text` with at most `window_length` tokens, which overlap by `overlap_length` tokens."""
        token_offsets = self._classifier.compute_token_offsets(text)
        for start_index in range(0, len(token_offsets), window_length - overlap_length):
            end_index = min(start_index + window_length, len(token_offsets))
            yield text[token_offsets[start_index][0] : token_offsets[end_index - 1][1]].strip()
            if end_index == len(token_offsets):
                return


def _extract_content_stems(text: str) -> frozenset[str]:
    return frozenset(map(stem_word, extract_content_words(text)))
