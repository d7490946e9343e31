"""Identification of the languages of a claim, so that the detector does not judge text that it was not fitted on."""

import collections
import functools
import unicodedata
from typing import Any

from jaxsyn.grounding.verdicts import Claim
from jaxsyn.text.language import detect_language
from jaxsyn.text.normalization import WORD_PATTERN

ENGLISH = "en"
UKRAINIAN = "uk"
_MAX_SAMPLE_CHARACTERS = 4000
_MIN_LATIN_SAMPLE_CHARACTERS = 20
_MIN_RESPONSE_WORD_COUNT = 10  # a shorter response in the context's script is assumed to be in the context's language
# English is the default: identifiers, drug names and filler words have no clear language.
_MAX_ENGLISH_ODDS = 0.02


def identify_languages(claim: Claim) -> set[str]:
    """Returns the ISO 639 codes of the context and of the response, omitting a text that is too short to identify."""
    context_sample, response_sample = map(_extract_sample, (claim.context, claim.response))
    is_short_response = len(response_sample.split()) < _MIN_RESPONSE_WORD_COUNT
    if is_short_response and _identify_script(response_sample) == _identify_script(context_sample):
        response_sample = ""
    return {language for language in map(_identify_language, (context_sample, response_sample)) if language}


def _extract_sample(text: str) -> str:
    """Returns words from the middle of `text`, without the capitalized ones, because names can be foreign."""
    sample_start = max(len(text) - _MAX_SAMPLE_CHARACTERS, 0) // 2  # a document's start is often a header
    words = WORD_PATTERN.findall(text, sample_start, sample_start + _MAX_SAMPLE_CHARACTERS)
    return " ".join(word.lower() for word in words if not word.istitle())


def _identify_script(sample: str) -> str:
    """Returns the most frequent first word of the Unicode names of the words' initials, such as "LATIN"."""
    script_counts = collections.Counter(unicodedata.name(word[0], "").partition(" ")[0] for word in sample.split())
    return max(script_counts, key=script_counts.__getitem__, default="")


@functools.lru_cache(maxsize=2)  # consecutive claims often share a context
def _identify_language(sample: str) -> str | None:
    if not sample or (len(sample) < _MIN_LATIN_SAMPLE_CHARACTERS and _identify_script(sample) == "LATIN"):
        return None
    if detect_language(sample) == "Ukrainian":  # the identifier confuses short Cyrillic texts
        return UKRAINIAN
    ranked_languages = _load_identifier().rank(sample)
    top_language, top_probability = ranked_languages[0]
    return top_language if dict(ranked_languages)[ENGLISH] < _MAX_ENGLISH_ODDS * top_probability else ENGLISH


@functools.cache
def _load_identifier() -> Any:
    from py3langid import langid

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
