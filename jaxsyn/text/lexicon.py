"""Lookup of common words, personal names and place names in the word lists of the Faker package."""

import functools

from jaxsyn.text.normalization import MAX_CACHED_WORDS, WORD_PATTERN, make_word_set, normalize_word, stem_word

MONTHS_AND_WEEKDAYS = make_word_set("""
    january february march april may june july august september october november december
    monday tuesday wednesday thursday friday saturday sunday
""")
_REGIONS = make_word_set("africa america arabia asia europe korea")
_DEMONYM_SUFFIXES = ("n", "an", "ian", "ean", "i", "ish", "ese")
_COUNTRY_BY_IRREGULAR_DEMONYM = dict(
    demonym_and_country.split(":")
    for demonym_and_country in make_word_set("""
        afghan:afghanistan british:britain danish:denmark dutch:netherlands english:england finnish:finland
        french:france german:germany greek:greece irish:ireland norwegian:norway polish:poland portuguese:portugal
        scottish:scotland spanish:spain swiss:switzerland thai:thailand turkish:turkey welsh:wales
    """)
)


def is_common_word(word: str) -> bool:
    """Returns whether `word` is in Faker's lists of common English words."""
    return normalize_word(word) in _load_common_words()


def is_known_name(word: str) -> bool:
    """Returns whether `word` is a listed personal name, place name, month or weekday, and not also a common word."""
    lookup_key = normalize_word(word) if word.isascii() else stem_word(word)
    return lookup_key in _load_known_names()


def has_known_name(text: str) -> bool:
    """Returns whether `is_known_name` holds for a word of `text`."""
    return any(map(is_known_name, WORD_PATTERN.findall(text)))


def is_ukrainian_first_name(word: str) -> bool:
    """Returns whether `word` has the stem of a listed Ukrainian first name."""
    return stem_word(word) in _load_ukrainian_first_name_stems()


@functools.lru_cache(maxsize=MAX_CACHED_WORDS)
def get_canonical_stem(word: str) -> str:
    """Returns the stem of `word`, or of its country if it is a demonym: "Mexicans" maps to the stem of "Mexico"."""
    country_by_demonym = _load_country_by_demonym()
    normalized_word = normalize_word(word)
    country = country_by_demonym.get(normalized_word) or country_by_demonym.get(normalized_word.removesuffix("s"))
    return stem_word(country or word)


@functools.cache
def _load_common_words() -> frozenset[str]:
    from faker.providers.lorem.en_US import Provider

    word_lists = [Provider.word_list, *Provider.parts_of_speech.values()]
    return frozenset(word.lower() for word_list in word_lists for word in word_list)


@functools.cache
def _load_country_by_demonym() -> dict[str, str]:
    from faker.providers.date_time import Provider

    countries = sorted({country.name.lower() for country in Provider.countries} | _REGIONS)
    country_by_regular_demonym = {
        base_form + suffix: country
        for country in countries
        for base_form in (country, country.rstrip("aeoy"))
        for suffix in _DEMONYM_SUFFIXES
        if len(base_form) > 3 and base_form + suffix not in countries
    }
    return country_by_regular_demonym | _COUNTRY_BY_IRREGULAR_DEMONYM


@functools.cache
def _load_ukrainian_first_name_stems() -> frozenset[str]:
    from faker.providers.person.uk_UA import Provider

    return frozenset(map(stem_word, Provider.first_names))


@functools.cache
def _load_known_names() -> frozenset[str]:
    """Returns the normalized English names and the stems of the Ukrainian names."""
    from faker.providers.address.en_US import Provider as UsAddressProvider
    from faker.providers.address.uk_UA import Provider as UkrainianAddressProvider
    from faker.providers.date_time import Provider as DateTimeProvider
    from faker.providers.person.en_US import Provider as UsPersonProvider
    from faker.providers.person.uk_UA import Provider as UkrainianPersonProvider

    english_names = [*UsPersonProvider.first_names, *UsPersonProvider.last_names, *UsAddressProvider.states]
    english_names += [
        place_name for country in DateTimeProvider.countries for place_name in (country.name, country.capital)
    ]
    normalized_names = {*map(normalize_word, english_names), *MONTHS_AND_WEEKDAYS} - _load_common_words()
    ukrainian_names = [
        *UkrainianPersonProvider.first_names,
        *UkrainianAddressProvider.countries,
        *UkrainianAddressProvider.city_names,
    ]
    ukrainian_stems = {stem for stem in map(stem_word, ukrainian_names) if len(stem) > 3}
    return frozenset(normalized_names | ukrainian_stems)
