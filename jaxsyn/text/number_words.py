"""English and Ukrainian number words and their values."""

import functools

from jaxsyn.text.normalization import MAX_CACHED_WORDS, normalize_word


def _map_words_to_values(numeric_values: range, word_entries: str) -> dict[str, int]:
    """Maps the space-separated `word_entries` to `numeric_values`, in order. A "/" separates forms of one entry."""
    return {
        word: numeric_value
        for numeric_value, word_forms in zip(numeric_values, word_entries.split(), strict=True)
        for word in word_forms.split("/")
    }


def _inflect_stems(value_by_stem: dict[str, int], suffixes: str) -> dict[str, int]:
    """Maps each stem, with each of the "/"-separated `suffixes` appended, to the stem's value."""
    return {
        stem + suffix: numeric_value for stem, numeric_value in value_by_stem.items() for suffix in suffixes.split("/")
    }


_UKRAINIAN_SOFT_STEM_VALUES = {
    **_map_words_to_values(range(5, 11), "п'ят шіст сім вісім дев'ят десят"),
    **_map_words_to_values(range(11, 16), "одинадцят дванадцят тринадцят чотирнадцят п'ятнадцят"),
    **_map_words_to_values(range(16, 21), "шістнадцят сімнадцят вісімнадцят дев'ятнадцят двадцят"),
    **_map_words_to_values(range(50, 90, 10), "п'ятдесят шістдесят сімдесят вісімдесят"),
    "тридцят": 30,
}
ORDINAL_VALUES = {
    **_map_words_to_values(range(1, 11), "first second third fourth fifth sixth seventh eighth ninth tenth"),
    **_map_words_to_values(range(11, 17), "eleventh twelfth thirteenth fourteenth fifteenth sixteenth"),
    **_map_words_to_values(range(17, 21), "seventeenth eighteenth nineteenth twentieth"),
    "thirtieth": 30,
    **_inflect_stems(
        _map_words_to_values(range(1, 11), "перш друг трет четверт п'ят шост сьом восьм дев'ят десят"),
        "ий/ій/ого/ього/ому/ьому/ої/е/є",
    ),
}
# Cardinals and ordinals below 1,000 that are written as one word.
NUMERAL_VALUES = {
    **_map_words_to_values(range(11), "zero one two/twice three four five six seven eight nine ten"),
    **_map_words_to_values(
        range(11, 20), "eleven twelve/dozen thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
    ),
    **_map_words_to_values(range(20, 100, 10), "twenty thirty forty fifty sixty seventy eighty ninety"),
    **_map_words_to_values(
        range(1, 3), "один/одна/одне/одну/одного/однієї/одним/одному два/дві/двох/двом/двома/двоє/двічі"
    ),
    **_map_words_to_values(range(3, 5), "три/трьох/трьом/трьома/троє/тричі чотири/чотирьох/чотирьом/чотирма/четверо"),
    **_map_words_to_values(range(6, 9), "шести/шістьох/шестеро сім/семи/сімох/семеро вісім/восьми/вісьмох/восьмеро"),
    **_inflect_stems(
        {
            stem: numeric_value
            for stem, numeric_value in _UKRAINIAN_SOFT_STEM_VALUES.items()
            if numeric_value not in (7, 8)
        },
        "ь/и/ьох/ьма/еро",
    ),
    **_map_words_to_values(
        range(40, 100, 10), "сорок/сорока п'ятдесят шістдесят сімдесят вісімдесят дев'яносто/дев'яноста"
    ),
    **_map_words_to_values(range(100, 600, 100), "сто/ста двісті/двохсот триста/трьохсот чотириста п'ятсот/п'ятисот"),
    **_map_words_to_values(range(600, 1000, 100), "шістсот сімсот вісімсот дев'ятсот"),
    **ORDINAL_VALUES,
}
SCALE_VALUES = {
    **{"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "bn": 10**9, "trillion": 10**12},
    **{"тис": 10**3, "млн": 10**6, "млрд": 10**9, "трлн": 10**12},
    **_inflect_stems({"тисяч": 10**3}, "/а/і/у/ами/ам"),
    **_inflect_stems({"мільйон": 10**6, "мільярд": 10**9, "трильйон": 10**12}, "/а/и/ів/ам/ами"),
}


@functools.lru_cache(maxsize=MAX_CACHED_WORDS)
def is_number_word(word: str) -> bool:
    """Returns whether `word` is a cardinal, an ordinal or a scale word such as "million"."""
    normalized_word = normalize_word(word)
    return normalized_word in NUMERAL_VALUES or normalized_word in SCALE_VALUES


def is_ambiguous_number_word(word: str) -> bool:
    """Returns whether `word` is an ordinal or a form of "one", which often denote no quantity ("one of them")."""
    normalized_word = normalize_word(word)
    return normalized_word in ORDINAL_VALUES or NUMERAL_VALUES.get(normalized_word) == 1
