"""Analysis of words, sentences and numbers in English and Ukrainian text."""
