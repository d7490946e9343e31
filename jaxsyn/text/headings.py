"""Detection of the headings and leading labels of a response."""

import re
from collections.abc import Iterator

from jaxsyn.text.normalization import TextRange, extract_content_words, split_sentences

_LABEL_PATTERN = re.compile(r"[^:.!?]{1,60}:(?=[\s*]|$)|[^*]{1,60}\*\*(?=\s*$|\s?[:–-])")
_MAX_LABEL_WORDS = 3  # a longer label must be in title case
_MAX_TITLE_CONTENT_WORDS = 6


def find_headings(response: str) -> Iterator[TextRange]:
    """Yields the headings and leading labels of `response`, in order."""
    for sentence in split_sentences(response):
        if heading_length := compute_heading_length(response, sentence):
            yield TextRange(sentence.text[:heading_length], sentence.start, sentence.start + heading_length)


def compute_heading_length(response: str, sentence: TextRange) -> int:
    """Returns the number of leading characters of `sentence` that are a label or a heading."""
    label_match = _LABEL_PATTERN.match(sentence.text)
    if label_match and (len(label_match[0].split()) <= _MAX_LABEL_WORDS or _is_title(label_match[0])):
        return label_match.end()
    return len(sentence.text) if _is_heading(response, sentence) else 0


def _is_title(text: str) -> bool:
    content_words = extract_content_words(text)
    return len(content_words) <= _MAX_TITLE_CONTENT_WORDS and all(word[0].isupper() for word in content_words)


def _is_heading(response: str, sentence: TextRange) -> bool:
    """Returns whether `sentence` is a Markdown heading, or a title on a separate line that more text follows."""
    line_prefix = response[max(0, sentence.start - 12) : sentence.start].rpartition("\n")[2]
    if line_prefix.startswith("#"):
        return True
    following_text = response[sentence.end : sentence.end + 20]
    is_separate_line = line_prefix in ("", "**") and "\n" in following_text[:3]
    has_following_text = bool(following_text.strip())
    return is_separate_line and has_following_text and _is_title(sentence.text) and not sentence.text.endswith(".")
