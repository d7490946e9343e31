"""Tests of word and number lookup in a document."""

import random

import pytest

from jaxsyn.text.document_index import DocumentIndex
from jaxsyn.text.normalization import split_sentences
from jaxsyn.text.numbers import find_numbers

WORDS_BELOW_TWENTY = [
    "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten",
    "eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen",
]  # fmt: skip
TENS_WORDS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


def spell_number(number):
    """Returns `number` in English words."""
    for scale, scale_word in ((10**6, "million"), (1000, "thousand"), (100, "hundred")):
        if number >= scale:
            quotient, remainder = divmod(number, scale)
            leading_words = f"{spell_number(quotient)} {scale_word}"
            separator = " and " if remainder < 100 else " "
            return f"{leading_words}{separator}{spell_number(remainder)}" if remainder else leading_words
    if number < 20:
        return WORDS_BELOW_TWENTY[number]
    tens_digit, units_digit = divmod(number, 10)
    tens_word = TENS_WORDS[tens_digit - 2]
    return f"{tens_word}-{spell_number(units_digit)}" if units_digit else tens_word


@pytest.mark.parametrize(
    ("document", "claim_text"),
    [
        ("Two companies were founded.", "founding a company"),
        ("The children ran.", "a child running"),
        ("Nicolás Maduro's party", "NICOLAS MADURO"),
        ("He flew to Mexico.", "Mexicans"),
        ("the European Union", "EU"),
        ("the U.S. army", "United States"),
        ("an L_C_D_ screen", "LCD screens"),
        ("on Oct. 4", "October 4th"),
        ("Він живе у Києві та Польщі.", "Київ, Польща"),
        ("зустріч із Володимиром Зеленським", "Володимир Зеленський"),
        ("п’ять об’єктів", "5 об'єктами"),
        ("1,250,000 people", "1 250 000"),
        ("1,234,567 people", "1.2 million"),
        ("£5m", "five million"),
        ("3,5 млн грн", "3 500 000 гривень"),
        ("двадцять три роки", "23"),
        ("up 12%", "twelve per cent"),
        ("at 17:30", "5:30 pm"),
        ("ninety eight point six", "98.6"),
        ("one twenty over eighty", "120/80"),
        ("two and a half", "2.50"),
        ("on May 5 300 came", "300"),
        ("the third", "3rd"),
    ],
)
def test_supports_text_accepts_equivalent_forms(document, claim_text):
    assert DocumentIndex(document).supports_text(claim_text)


@pytest.mark.parametrize(
    ("document", "claim_text"),
    [
        ("John Smith", "John Smithson"),
        ("Maria", "Mario"),
        ("Niger", "Nigeria"),
        ("Austria", "Australia"),
        ("у Львові", "Харків"),
        ("in 2019", "19"),
        ("1,250", "125"),
        ("3.5", "35"),
        ("5 million", "5 billion"),
        ("5 people", "5 million people"),
        ("1.6 million", "2 million"),
        ("at 17:30", "17:45"),
        ("5 травня", "5 червня"),
        ("", "anything else written"),
    ],
)
def test_supports_text_rejects_different_words_and_numbers(document, claim_text):
    assert not DocumentIndex(document).supports_text(claim_text)


def test_supports_text_matches_every_number_format_but_not_the_next_integer():
    rng = random.Random(0)
    formatters = [str, "{:,}".format, lambda number: f"{number:,}".replace(",", " "), spell_number]
    for _ in range(500):
        number = rng.randrange(10 ** rng.randint(1, 8))
        document_index = DocumentIndex(f"We counted {rng.choice(formatters)(number)} birds.")
        assert document_index.supports_text(rng.choice(formatters)(number)), number
        assert not document_index.supports_text(str(number + 1)), number


def test_offsets_are_valid_and_supports_text_is_reflexive_on_random_text():
    rng = random.Random(1)
    tokens = ["1", "000", ",", ".", " ", " ", "\n", ":", "*", "٣", "²"]
    tokens += ["one", "and", "point", "oh", "million", "m", "Dr"]
    for _ in range(2000):
        random_text = "".join(rng.choices(tokens, k=12))
        offsets = [offset for number in find_numbers(random_text) for offset in (number.start, number.end)]
        assert offsets == sorted(offsets)
        assert all(
            random_text[sentence.start : sentence.end] == sentence.text for sentence in split_sentences(random_text)
        )
        assert DocumentIndex(random_text).supports_text(random_text), random_text
