"""Removal of JSON escapes, HTML, Markdown and citations.

A `mask_*` function preserves offsets by padding each replacement to the original length. `remove_padding` then
returns the readable text.
"""

import functools
import html
import json
import re
from collections.abc import Callable

# Unicode noncharacters, which are reserved for internal use.
PADDING = "\uffff"  # replaces deleted text
CONTINUATION = "\ufffe"  # follows a decoded character, in place of the remainder of its escape sequence

_UNICODE_ESCAPE = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}"
_STRING_ESCAPE_PATTERN = re.compile(rf"""{_UNICODE_ESCAPE}|\\["'\\/bfnrt]""")
_TEXT_ESCAPE_PATTERN = re.compile(rf"{_UNICODE_ESCAPE}|\\[$%*_|#.\[\]]|&#?\w{{1,8}};")
_BLOCK_TAGS = "blockquote|br|dd|div|dl|dt|h[1-6]|hr|li|ol|p|pre|section|article|header|footer|table|title|t[dhr]|ul"
_INLINE_TAGS = (
    "a|abbr|b|body|button|caption|cite|code|em|font|head|html|i|img|link|main|mark|meta|nav|s|small|span|strong|sub"
    "|sup|tbody|thead|time|u"
)
# An attribute must have a value, which excludes inequalities such as "a<b and c>d".
_TAG_PATTERN = re.compile(
    rf"""<(?P<hidden>script|style)\b(?:(?!</?(?:script|style)\b).)*+</(?P=hidden)>
    | <!--(?:(?!<!--|-->).)*+--> | <!doctype[^<>]*+>
    | </?(?:(?P<block>{_BLOCK_TAGS})|{_INLINE_TAGS})(?:\s++[\w:-]++=[^<>]*+|\s*+/?)>""",
    re.IGNORECASE | re.VERBOSE | re.DOTALL,
)
_FENCE_PATTERN = re.compile(r"^[ \t]*+(?:```|~~~)[\w+-]*+[ \t\r]*+$", re.MULTILINE)
# The group `content` of each pattern is retained. Text without a delimiter character is not searched.
_INLINE_DELIMITERS = "[*~_`"
_INLINE_PATTERNS = (
    re.compile(r"!?\[(?P<content>[^\[\]\n]*+)\]\((?:[^()\s]|\([^()\s]*+\))++(?: \"[^\"\n]*+\")?\)"),
    re.compile(r"(?<![\w*\\])(\*{1,3}+)(?P<content>[^\s*][^*\n]*+)(?<![\s\\])\1(?![\d*])"),
    re.compile(r"(?<![\w*])(\*\*|~~)(?P<content>[^\s*](?:(?!\1).)*+)(?<!\s)\1"),
    re.compile(r"(?<![\w\\])(_{1,2}+)(?P<content>[^\s_][^_\n]*+)(?<!\s)\1(?!\w)"),
    re.compile(r"(?<!`)(`{1,3}+)(?P<content>[^`\n]++)(?<!\s)\1"),
)

SOURCE_NOUN = (
    r"(?:passages?|documents?|docs?|sources?|contexts?|articles?|texts?|paragraphs?|excerpts?|transcripts?|chunks?"
    r"|джерел\w{0,3}|документ\w{0,3}|урив(?:ок|к\w{1,3})|текст\w{0,3}|контекст\w{0,3}|статт\w{1,3})"
)
_SOURCE_LABEL = r"(?:sources?|references|citations?|джерел[оа])"
_LOCATOR = rf"(?:{SOURCE_NOUN}|ref|references?|citation|cite|footnote|pages?|pp?|para|section|lines?|стор)"
_CITATION_CONTENT = rf"""(?:(?:see|from|per|in|див\.)\ )?(?:
    (?:{_SOURCE_LABEL}|cite|ref|reference|doc):[^()\[\]\n]{{0,200}}+
    | {_LOCATOR}[\ _.\#:-]{{0,2}}\d{{1,4}}\b(?:[\ ,;&.:\#_–-]|\d|and|{_LOCATOR}){{0,60}}+
    | [\w/-]{{1,80}}+\.(?:pdf|docx?|txt|md|html?|csv|xlsx?|json)\b[^()\[\]\n]{{0,40}}+
    | (?:https?://|www\.)[^\s()\[\]]++ | source | link
    | \w{{2,30}}+\ et\ al\.?,?\ \d{{4}}
)"""
_CITATION_PATTERN = re.compile(
    rf"""^[\ \t\#*]*+{_SOURCE_LABEL}[:*\ \r]*+(?:\n++[\ \t]*+(?:[-*•\[]|\d{{1,2}}[.)]\ |http)(?!\*).*+)++
    | ^[\ \t*]*+{_SOURCE_LABEL}\**:.*+
    | (?<=[.!?]\ ){_SOURCE_LABEL}\**:(?:(?!(?<=\w{{3}}\.|.\ \d\.)\ (?-i:[A-ZА-ЯІЇЄҐ])).)*+  # up to the next sentence
    | ^\[\^?\w{{1,3}}\]:\ (?=http).*+ | ^\[\^\w++\]:.*+
    | \[(?:\^\w{{1,20}} | [a-z]?\d{{1,3}}(?:[,;–-]\ ?(?:pp?\.\ ?|[a-z])?\d{{1,3}}){{0,20}}
        | {_CITATION_CONTENT})\](?:\([^()\s]*+\))?
    | (?<!\])\({_CITATION_CONTENT}\) | 【[^【】\n]*+】 | <sup>[\[\]\d,\ ]++</sup> | (?<=[^\W\d][.,])[⁰¹²³⁴-⁹]++
    | (?<!\]\()(?<![="'])<?\bhttps?://[^\s<>"|]*[^\s<>"|.,;:!?)]>?""",
    re.IGNORECASE | re.VERBOSE | re.MULTILINE,
)


def mask_markup(text: str) -> str:
    """Returns `text` without HTML tags, Markdown emphasis, link targets and code fences, and with decoded escapes."""
    has_delimiter = any(delimiter in text for delimiter in _INLINE_DELIMITERS)
    text = _FENCE_PATTERN.sub(_pad_match, text) if has_delimiter else text
    text = _TAG_PATTERN.sub(lambda tag_match: _pad_match(tag_match, "\n" if tag_match["block"] else ""), text)
    for inline_pattern in _INLINE_PATTERNS if has_delimiter else ():
        text = inline_pattern.sub(_mask_delimiters, text)
    return _TEXT_ESCAPE_PATTERN.sub(_decode_escape, text)


@functools.lru_cache(maxsize=1)  # the assertions and the exact checks mask the same response
def mask_citations(text: str) -> str:
    """Returns `text` with spaces instead of citations, footnotes, URLs and lists of sources."""
    return _CITATION_PATTERN.sub(lambda citation_match: " " * len(citation_match[0]), text)


def mask_string_escapes(string_content: str) -> str:
    """Returns the content of a JSON string with its escape sequences decoded."""
    return _STRING_ESCAPE_PATTERN.sub(_decode_escape, string_content)


def remove_padding(masked_text: str) -> str:
    """Returns `masked_text` without the padding that the `mask_*` functions insert."""
    return masked_text.replace(PADDING, "").replace(CONTINUATION, "")


def make_source_range_lookup(masked_text: str) -> Callable[[int, int], tuple[int, int]]:
    """Returns a function that maps a nonempty range of `remove_padding(masked_text)` to its range in `masked_text`."""
    if PADDING not in masked_text and CONTINUATION not in masked_text:
        return lambda start, end: (start, end)
    ranges = [match.span() for match in re.finditer(f"[^{PADDING}{CONTINUATION}]{CONTINUATION}*", masked_text)]
    return lambda start, end: (ranges[start][0], ranges[end - 1][1])


def _pad_match(match: re.Match[str], replacement: str = "") -> str:
    return replacement.ljust(len(match[0]), PADDING)


def _mask_delimiters(match: re.Match[str]) -> str:
    return _pad_match(match, PADDING * (match.start("content") - match.start()) + match["content"])


def _decode_escape(escape_match: re.Match[str]) -> str:
    escape = escape_match[0]
    if escape.startswith("&"):
        decoded_text = html.unescape(escape).replace("\u00a0", " ")
    else:
        decoded_text = json.loads(f'"{escape}"') if escape[1].isalpha() else escape[1]
    return decoded_text.ljust(len(escape), CONTINUATION)
