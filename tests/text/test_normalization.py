"""Tests of sentence splitting."""

from jaxsyn.text.normalization import split_sentences


def test_split_sentences_keeps_abbreviations_and_removes_list_markers():
    sentences = split_sentences("1. Dr. J. Ray paid 3.5 euros. Then he left!\n- A bullet")
    assert [sentence.text for sentence in sentences] == ["Dr. J. Ray paid 3.5 euros.", "Then he left!", "A bullet"]
