"""Tests of language detection."""

import pytest

from jaxsyn.text.language import detect_language


@pytest.mark.parametrize(
    ("text", "expected_language"),
    [
        ("The mayor of Kyiv, who was once a boxer, said that there are 2,500 murals in the city.", "English"),
        ("Про це він сказав у своїй заяві, яку на сайті оприлюднили після зустрічі.", "Ukrainian"),
        ("Le maire a déclaré que la ville compte de nombreuses fresques depuis le début de cette année.", None),
        ("Мэр заявил, что в городе и на окраинах не было новых выборов.", None),
    ],
)
def test_detect_language_recognizes_only_english_and_ukrainian(text, expected_language):
    assert detect_language(text) == expected_language
