"""Word overlap metrics for any script: ROUGE, BLEU, the copied fraction and short-answer matching."""

import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import regex

MIN_COPIED_NGRAM_LENGTH = 4  # in words

# Scripts that are written without spaces are tokenized into single characters.
_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED_CHARACTER_PATTERN = regex.compile(rf"[{_UNSPACED_SCRIPTS}]")
_WORD_PATTERN = regex.compile(
    rf"[{_UNSPACED_SCRIPTS}]|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED_SCRIPTS}ʼ]]+", regex.VERSION1
)
_ASCII_WORD_PATTERN = re.compile(r"[a-z0-9]+")
_ENGLISH_ARTICLES = frozenset({"a", "an", "the"})
_MAX_BLEU_NGRAM_ORDER = 4


def tokenize_words(text: str) -> list[str]:
    """Returns the lowercase words of `text`, without punctuation.

    For ASCII text, the result equals the tokens of rouge-score, whose own tokenizer drops non-ASCII letters.
    """
    if text.isascii():
        return _ASCII_WORD_PATTERN.findall(text.lower())
    return _WORD_PATTERN.findall(unicodedata.normalize("NFKC", text).casefold())


class RougeScores(NamedTuple):
    """The ROUGE F-measures and the ROUGE-1 recall of the reference, each from 0 to 100."""

    rouge_1: float
    rouge_2: float
    rouge_l: float
    reference_recall: float


class _IdentityTokenizer:
    """A rouge-score tokenizer for input that is already tokenized."""

    @staticmethod
    def tokenize(tokens: Sequence[str]) -> Sequence[str]:
        return tokens


@functools.cache
def _load_ngram_scorer() -> Any:
    from rouge_score import rouge_scorer

    return rouge_scorer.RougeScorer(["rouge1", "rouge2"], tokenizer=_IdentityTokenizer())


def compute_rouge(reference_words: Sequence[str], response_words: Sequence[str]) -> RougeScores:
    """Returns unstemmed ROUGE scores, which are 0 if `reference_words` or `response_words` is empty.

    Both arguments are results of `tokenize_words`.
    """
    if not reference_words or not response_words:
        return RougeScores(0.0, 0.0, 0.0, 0.0)
    ngram_scores = _load_ngram_scorer().score(reference_words, response_words)
    lcs_length = _compute_lcs_length(reference_words, response_words)
    return RougeScores(
        rouge_1=100 * ngram_scores["rouge1"].fmeasure,
        rouge_2=100 * ngram_scores["rouge2"].fmeasure,
        rouge_l=200 * lcs_length / (len(reference_words) + len(response_words)),
        reference_recall=100 * ngram_scores["rouge1"].recall,
    )


def _compute_lcs_length(first_words: Sequence[str], second_words: Sequence[str]) -> int:
    """Returns the length of the longest common subsequence (LCS) of `first_words` and `second_words`.

    The algorithm is bit-parallel: one integer holds a row of the dynamic programming table, which rouge-score
    computes cell by cell in Python.
    """
    shorter_words, longer_words = sorted((first_words, second_words), key=len)
    position_mask_by_word: dict[str, int] = {}
    for word_index, word in enumerate(shorter_words):
        position_mask_by_word[word] = position_mask_by_word.get(word, 0) | 1 << word_index
    full_mask = (1 << len(shorter_words)) - 1
    row_bits = full_mask  # a zero bit marks a column where the LCS length increases
    for word in longer_words:
        if match_mask := row_bits & position_mask_by_word.get(word, 0):
            row_bits = ((row_bits + match_mask) | (row_bits - match_mask)) & full_mask
    return len(shorter_words) - row_bits.bit_count()


class BleuAccumulator:
    """The sufficient statistics of sacrebleu's corpus BLEU, accumulated over batches."""

    def __init__(self) -> None:
        from sacrebleu.metrics import BLEU

        # effective_order only affects a corpus without any 4-gram, where standard BLEU is 0 even for an exact match.
        self._metric = BLEU(force=True, effective_order=True)
        self._matched_ngram_counts = [0] * _MAX_BLEU_NGRAM_ORDER
        self._total_ngram_counts = [0] * _MAX_BLEU_NGRAM_ORDER
        self._response_token_count = 0
        self._reference_token_count = 0

    def add_batch(self, references: Sequence[str], responses: Sequence[str]) -> None:
        """Adds the statistics of `responses`, each of which has one reference in `references`."""
        if not references:
            return
        batch_score = self._metric.corpus_score(_segment_characters(responses), [_segment_characters(references)])
        for order_index in range(_MAX_BLEU_NGRAM_ORDER):
            self._matched_ngram_counts[order_index] += batch_score.counts[order_index]
            self._total_ngram_counts[order_index] += batch_score.totals[order_index]
        self._response_token_count += batch_score.sys_len
        self._reference_token_count += batch_score.ref_len
        _clear_tokenizer_caches()

    def compute_score(self) -> float:
        """Returns the corpus BLEU of all added batches, from 0 to 100."""
        corpus_score = self._metric.compute_bleu(
            correct=list(self._matched_ngram_counts),
            total=list(self._total_ngram_counts),
            sys_len=self._response_token_count,
            ref_len=self._reference_token_count,
            smooth_method="exp",
            effective_order=True,
        )
        return min(corpus_score.score, 100.0)


def _clear_tokenizer_caches() -> None:
    """Clears the caches of sacrebleu's tokenizers, which hold 65,536 texts each and can use hundreds of megabytes."""
    from sacrebleu.tokenizers import tokenizer_13a, tokenizer_re

    tokenizer_13a.Tokenizer13a.__call__.cache_clear()
    tokenizer_re.TokenizerRegexp.__call__.cache_clear()


def _segment_characters(texts: Sequence[str]) -> list[str]:
    """Returns `texts` with spaces around each character of a script in `_UNSPACED_SCRIPTS`."""
    return [text if text.isascii() else _UNSPACED_CHARACTER_PATTERN.sub(r" \g<0> ", text) for text in texts]


def compute_copied_fraction(source_words: Sequence[str], text_words: Sequence[str]) -> float:
    """Returns the fraction of `text_words` that belong to an n-gram that also occurs in `source_words`.

    The n-gram length is `MIN_COPIED_NGRAM_LENGTH`, or `len(text_words)` if that is smaller.
    """
    if not text_words:
        return 0.0
    ngram_length = min(MIN_COPIED_NGRAM_LENGTH, len(text_words))
    text_ngrams = extract_ngrams(text_words, ngram_length)
    shared_ngrams = set(text_ngrams).intersection(extract_ngrams(source_words, ngram_length))
    copied_word_count = 0
    previous_end_index = 0
    for start_index, ngram in enumerate(text_ngrams):
        if ngram in shared_ngrams:
            end_index = start_index + ngram_length
            copied_word_count += end_index - max(start_index, previous_end_index)
            previous_end_index = end_index
    return copied_word_count / len(text_words)


def contains_answer(response: str, answers: Sequence[str]) -> bool:
    """Returns whether `response` contains one of `answers` as whole words, ignoring case, punctuation and articles."""
    response_words = tokenize_words(response)
    filtered_response_words = _remove_articles(response_words)
    for answer_words in map(tokenize_words, answers):
        if filtered_answer_words := _remove_articles(answer_words):
            if _contains_ngram(filtered_response_words, filtered_answer_words):
                return True
        elif answer_words and _contains_ngram(response_words, answer_words):  # an answer such as "A"
            return True
    return False


def extract_ngrams(words: Sequence[str], ngram_length: int) -> list[tuple[str, ...]]:
    """Returns every sequence of `ngram_length` consecutive `words`, in order."""
    return list(zip(*(words[offset:] for offset in range(ngram_length)), strict=False))


def _contains_ngram(words: Sequence[str], ngram: Sequence[str]) -> bool:
    return tuple(ngram) in extract_ngrams(words, len(ngram))


def _remove_articles(words: Sequence[str]) -> list[str]:
    return [word for word in words if word not in _ENGLISH_ARTICLES]
