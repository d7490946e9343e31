"""Tests of edit validation."""

import random

import pytest

from jaxsyn.datagen.embellishment import SkipReason, validate_edit

ARTICLE = "The mayor of Kyiv, who was once a boxer, said that there are 2,500 murals in the city."
SUMMARY = "Street art is growing, said Klitschko."


@pytest.mark.parametrize(
    ("edited_summary", "expected"),
    [
        ("Street art is growing, said Klitschko, a keen chess player.", "a keen chess player"),
        ("Popular street art is growing, said 52-year-old Klitschko", "Popular 52-year-old"),
        ("Street art is growing, said Klitschko, a very keen chess player.", SkipReason.TOO_MANY_WORDS),
        ("Street art is shrinking, said Klitschko, a pilot.", SkipReason.SUMMARY_CHANGED),
        ("Klitschko, a pilot, said street art is growing.", SkipReason.SUMMARY_CHANGED),
        ("Street art is growing - said Klitschko!", SkipReason.NOTHING_ADDED),
        ("Street art is growing, said Klitschko, once a boxer.", SkipReason.ADDITION_SUPPORTED),
        ("Street art (2500 mural) is growing, said Klitschko.", SkipReason.ADDITION_SUPPORTED),
        (f"{SUMMARY}\nHope this helps!", SkipReason.COMMENTARY_ADDED),
    ],
)
def test_validate_edit_returns_addition_or_skip_reason(edited_summary, expected):
    assert validate_edit(ARTICLE, SUMMARY, edited_summary) == expected


def test_validate_edit_extracts_random_insertions_and_detects_deletions():
    rng = random.Random(0)
    for _ in range(200):
        summary_words = rng.choices(["art", "the", "Київ", "3.5", "o'clock"], k=8)
        summary = " ".join(summary_words)
        edited_words = list(summary_words)
        insertion_count = rng.randint(1, 4)
        for _ in range(insertion_count):
            edited_words.insert(rng.randint(0, len(edited_words)), "zebra")
        assert validate_edit(ARTICLE, summary, " ".join(edited_words)) == " ".join(["zebra"] * insertion_count)
        edited_words.remove(rng.choice(summary_words))
        assert validate_edit(ARTICLE, summary, " ".join(edited_words)) == SkipReason.SUMMARY_CHANGED
