"""Tests of the overlap metrics against rouge-score, sacrebleu and naive implementations."""

import random

import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer

from jaxsyn.text.overlap import (
    BleuAccumulator,
    compute_copied_fraction,
    compute_rouge,
    contains_answer,
    tokenize_words,
)

VOCABULARY = ["the", "The", "cat's", "sat,", "on", "3.5", "mat.", "snake_case", "well-known", "dog", "\n", "(ran)"]


def generate_random_text(rng, max_word_count):
    return " ".join(rng.choices(VOCABULARY, k=rng.randint(0, max_word_count)))


def test_compute_rouge_matches_rouge_score_on_ascii_text():
    rng = random.Random(0)
    rouge_scorer = RougeScorer(["rouge1", "rouge2", "rougeL"])
    for max_word_count in [3] * 50 + [20] * 100 + [150] * 20:
        reference = generate_random_text(rng, max_word_count)
        response = generate_random_text(rng, max_word_count)
        library_scores = rouge_scorer.score(reference, response)
        expected_scores = [100 * score.fmeasure for score in library_scores.values()] + [
            100 * library_scores["rouge1"].recall
        ]
        actual_scores = compute_rouge(tokenize_words(reference), tokenize_words(response))
        assert actual_scores == pytest.approx(expected_scores)


@pytest.mark.parametrize(
    "text", ["Міст у Львові відкрили у 2020 році.", "桥于去年开通。", "पुल पिछले साल खुला", "افتتح الجسر"]
)
def test_rouge_and_bleu_are_100_for_identical_non_latin_texts(text):
    words = tokenize_words(text)
    assert compute_rouge(words, words) == (100, 100, 100, 100)
    accumulator = BleuAccumulator()
    accumulator.add_batch([text], [text])
    assert accumulator.compute_score() == pytest.approx(100)


def test_compute_rouge_counts_cyrillic_words():
    reference_words = tokenize_words("Міст у Львові відкрили 2020 року")
    response_words = tokenize_words("Ціни на газ зросли за 2020 рік удвічі")
    scores = compute_rouge(reference_words, response_words)
    assert scores.rouge_l == pytest.approx(200 * 1 / (6 + 8))  # only "2020" is shared
    assert scores.rouge_2 == 0


@pytest.mark.parametrize("text", ["М'ЯЧ Київ", "мʼяч Киі\u0308в", "м’яч київ"])
def test_tokenize_words_normalizes_case_composition_and_apostrophes(text):
    assert tokenize_words(text) == ["м", "яч", "київ"]


def test_tokenize_words_keeps_vowel_signs():
    assert tokenize_words("पुल खुला") == ["पुल", "खुला"]


def test_bleu_accumulator_matches_sacrebleu_corpus_score():
    rng = random.Random(1)
    references = [generate_random_text(rng, 30) for _ in range(60)]
    responses = [generate_random_text(rng, 30) for _ in range(60)]
    accumulator = BleuAccumulator()
    batch_size = 7
    for start_index in range(0, len(references), batch_size):
        batch_slice = slice(start_index, start_index + batch_size)
        accumulator.add_batch(references[batch_slice], responses[batch_slice])
    expected_score = sacrebleu.corpus_bleu(responses, [references]).score
    assert 0 < expected_score < 100
    assert accumulator.compute_score() == pytest.approx(expected_score)


def test_compute_copied_fraction_matches_naive_implementation():
    rng = random.Random(2)
    for _ in range(200):
        source_text = "".join(rng.choices("abc", k=rng.randint(0, 40)))
        response_text = "".join(rng.choices("abc", k=20))
        start_indices = [
            start_index for start_index in range(17) if response_text[start_index : start_index + 4] in source_text
        ]
        copied_indices = {start_index + offset for start_index in start_indices for offset in range(4)}
        assert compute_copied_fraction(list(source_text), list(response_text)) == len(copied_indices) / len(
            response_text
        )


@pytest.mark.parametrize(
    ("response", "answers", "is_match_expected"),
    [
        ("It was the Eiffel Tower!", ["Louvre", "an eiffel tower"], True),
        ("A party.", ["art"], False),
        ("In 1998.", ["98"], False),
        ("Vitamin A", ["A"], True),
        ("Anything", ["", "?"], False),
    ],
)
def test_contains_answer_matches_normalized_whole_words(response, answers, is_match_expected):
    assert contains_answer(response, answers) is is_match_expected
