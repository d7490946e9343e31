"""Selection of the clauses of a sentence that assert a fact."""

import re
from collections.abc import Iterator

from jaxsyn.text.markup import CONTINUATION, PADDING, SOURCE_NOUN, remove_padding
from jaxsyn.text.refusals import is_refusal_clause

_MAX_CLAUSE_LENGTH = 300  # a longer sentence is split at a clause boundary, if it has one
_MIN_CLAUSE_LENGTH = 40
_SEPARATORS = f" \t\r\n,;—{PADDING}"

_SOURCE = (
    r"(?:(?:the|this|these|both|all|your) )?"
    r"(?:(?:provided|given|above|retrieved|available|attached|structured|json|news|first|second|third|three) ){0,3}"
    rf"(?:{SOURCE_NOUN}|information|conversation|data|json|materials?)\b"
    rf"(?: ?#?\d\d?(?:(?:,? and |, | & )(?:{SOURCE_NOUN} )?\d\d?\b){{0,9}})?"
    rf"(?: (?:provided|given|above|you (?:provided|shared|sent)))?(?: in the (?:\w+ )?{SOURCE_NOUN})?"
)
_REPORTING_VERB = (
    r"(?:(?:also|only|do|does|further|\w+ly) ){0,2}"
    r"(?:state|say|mention|note|report|indicate|explain|suggest|show|confirm|add|highlight|specif(?:y|ie)"
    r"|reiterate|emphasi[sz]e|conclude|reveal|impl(?:y|ie))(?:s|e?d)?"
)
_ATTRIBUTION = (
    rf"(?:according to|based (?:solely |only )?on|as per|per|as (?:\w+ed|shown|seen) (?:in|by)|згідно з|відповідно до)"
    rf" (?:надан\w+ )?{_SOURCE}"
)
_INTERJECTION = (
    r"sure(?: thing)?|certainly|of course|absolutely|okay|ok|hello|hi(?: there)?|you(?:'re| are) welcome|no problem"
    r"|(?:that(?:'s| is) an? |what an? )?(?:great|good|excellent|interesting) question|good (?:luck|morning|afternoon)"
    r"|(?:thanks|thank you)(?! to\b)(?: [\w']+){0,8}?"
    r"|(?:I )?hope (?:this|that|it)(?: \w+){0,2} (?:help|answer|clarif)\w*(?: \w+){0,3}?"
    r"|(?:(?:I|we)(?:'m| am|'re| are|'d be| would be) )?(?:happy|glad) to (?:help|assist)(?: \w+){0,4}?|have a \w+ day"
    r"|(?:I(?:'m| am) (?:\w+ )?)?sorry(?: (?:for|about|to hear)(?: \w+){1,5}?)?|I apologi[sz]e(?: for(?: \w+){1,4}?)?"
    r"|(?:best|kind) regards|as an AI(?: language model| assistant)?"
    r"|I(?:'m| am) not (?:sure|certain)"
    r"|звісно|звичайно|вітаю|привіт|дякую(?: \w+){0,4}?|вибачте|сподіваюс[яь], (?:це|що)(?: \w+){1,3}?"
)
_CONNECTIVE = (
    r"however|nevertheless|that said|unfortunately|therefore|additionally|also|overall|in (?:summary|conclusion|short)"
    r"|однак|проте|на жаль|отже"
)
# Leading text that has no factual content.
_PREAMBLE_PATTERN = re.compile(
    rf"(?:{_INTERJECTION})(?:[,.!:;]++(?! wh(?:ich|o) )| [-–—]|—|\Z|(?= (?:and|but) ))"
    rf"|(?:{_CONNECTIVE}),|(?:but|and|however|although|though|але|однак|проте|хоча)(?= )"
    rf"|(?:{_ATTRIBUTION}|(?:in|from) {_SOURCE}(?=,))(?:[,:.]|\Z|(?= (?:the|it|he|she|they|there)\b))"
    rf"|{_SOURCE} {_REPORTING_VERB}(?: that\b|[:,]|(?<=says)|(?<=states)|(?<=say)|(?<=state))(?= )"
    rf"|it(?:(?: is|'s) (?:\w+ed|(?:also )?(?:worth noting|important to note))| {_REPORTING_VERB}) that\b"
    r"|(?:please )?note that\b"
    r"|(?:so,? )?the answer(?: to (?:the|your|this) question)?(?:,? [\"“][^\"”]{1,200}[\"”],?)? (?:is|would be)"
    r"(?: that\b|:|(?= (?:yes|no)[,.]))"
    r"|I(?:'m| am) (?:sorry|afraid|happy|glad)(?: to (?:say|report|tell you|inform you|confirm))? that\b"
    r"|I(?:'m| am) sorry(?= (?:your|the) )|I can (?:tell you|say|confirm) that\b"
    rf"|(?:[ув] )?{SOURCE_NOUN}(?: \d\d?)? (?:сказано|зазначено|йдеться|вказано|повідомляє(?:ться)?), що\b",
    re.IGNORECASE,
)
_INNER_ATTRIBUTION_PATTERN = re.compile(
    rf",? \(?{_ATTRIBUTION}(?:[,)]|(?=[.;:!]|\Z))"
    rf"|(?:(?<=[,;:])|(?<=\band)|(?<=\bbut)|(?<=\bwhile)) {_SOURCE} {_REPORTING_VERB} that\b",
    re.IGNORECASE,
)
_OFFER = (
    r"(?:(?:please|just) )?(?:let (?:me|us) know|feel free|(?:do not|don't) hesitate"
    r"|(?:I )?hope (?:this|that|it|these|the|you)"
    r"|if you (?:have|need|would like|want) (?:any|more|further|additional|other)(?: [\w-]+){0,3}?"
    r" (?:questions?|quer(?:y|ies)|inquiries|concerns|doubts|issues|requests|feedback|help|assistance|support|guidance"
    r"|info(?:rmation)?|details?|context|clarifications?|changes)|would you like|is there anything"
    r"|I(?:'d| would| will|'ll) be (?:happy|glad)|thank you|thanks(?! to\b)"
    r"|(?:provide|give me) more (?:context|information)"
    r"|дайте (?:мені )?знати|звертайтеся|сподіваюс[яь]|якщо (?:у вас|маєте|виникнуть)(?: \w+){0,2} (?:за)?питання)\b"
)
_OFFER_PATTERN = re.compile(_OFFER, re.IGNORECASE)
# A whole clause about the conversation: a wish, the assistant's own activity, or the length of the response.
_CONVERSATIONAL_PATTERN = re.compile(
    r"(?:(?:enjoy(?= your \w+\W*\Z| the rest\b|\W*\Z)"
    r"|have an? (?:\w+ )?(?:day|evening|weekend|trip)|good luck|best of luck"
    r"|take care(?=\W*\Z)|(?:I )?wish(?:ing)? you|I understand (?:your|how)|I appreciate"
    r"|(?:I(?: can|'ll| will|'d| would)|let me) (?:\w+ly )?"
    r"(?:help|assist|explain|summari[sz]e|answer|look|try to|do my best|walk you|break (?:it|this|that) down))\b"
    r"(?: [a-z']+){0,8}"
    r"|(?:I(?:'ve| have)?|let me) (?:just )?"
    r"(?:check|look|search|review|read|went through|(?:had|have|took|take) a (?:\w+ )?look)(?:ed)?"
    r"(?: (?!(?:and|that|which|found)\b)[a-z']+){0,7}"
    r"|\(?(?:word count:? \d+(?: words)?|\d+ words))\W*",
    re.IGNORECASE,
)
_NUMBERED_SOURCE_PATTERN = re.compile(
    r"\b(passage|document|context|excerpt)s? #?\d\d?(?:(?:,? and |, | & )(?:\1 )?\d\d?){0,9}\b(?![.,]\d)", re.IGNORECASE
)
_INTRODUCTION_PATTERN = re.compile(
    r"(?:here(?:'s| is| are)|below (?:is|are)|ось)\b[^:]{0,80}?"
    r"\b(?:summary|answer|overview|note|json|table|list|steps|points|information|response|found|підсумок|відповідь)\b"
    r"[^:]{0,120}+(?::|\Z)",
    re.IGNORECASE,
)
_CONTRAST_PATTERN = re.compile(
    rf"(?:[;—]| [-–](?= )|,? (?=(?:but|although|though|except that|але|однак|проте|хоча) )|, (?=(?:however|yet|so) ?\b)"
    r"|, (?=and (?:it|he|she|they|I|there|the(?: \w+){1,2} (?:is|are|was|were|has|have)) )"
    rf"|,? and (?={_SOURCE} do(?:es)?(?: not|n't) )|, only that |(?:,? and|,) (?={_OFFER}))",
    re.IGNORECASE,
)
# A concession or an offer that precedes the main clause, and the comma between them.
_LEADING_CLAUSE_PATTERN = re.compile(
    rf"(?:\b(?:while|although|though|хоча)\b[^,]*+|\A{_OFFER}[^,]*+(?=, (?:we|it|he|she|they|the|your|our) ))(,)",
    re.IGNORECASE,
)
_QUESTION_PATTERN = re.compile(
    r"(?:do|does|did|is|are|was|were|can|could|would|wh(?:at|en|ere|ich|om?|ose|y)|how|чи) .*\?\Z", re.IGNORECASE
)
# In order of preference.
_CLAUSE_BOUNDARY_PATTERNS = (
    re.compile(r"; "),
    re.compile(
        r", (?:and|but|while|whereas|а|але|і|тоді як) "
        r"(?=(?:the|he|she|it|they|we|there|his|her|their)\b|[A-ZА-ЯІЇЄҐ]\w+ [a-zа-я])"
    ),
)


def find_factual_clauses(text: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yields the ranges of the sentence `text[start:end]` that are not a question, a courtesy or a refusal.

    `text` can contain the padding of `jaxsyn.text.markup`. Adjacent factual clauses form one range, unless it is long.
    """
    sentence = text[start:end].replace("’", "'")
    if _QUESTION_PATTERN.match(sentence):
        return
    for piece_start, piece_end in _split_long_sentence(sentence):
        factual_range = None
        for clause_start, clause_end in _split_clauses(sentence, piece_start, piece_end):
            content_start = _skip_preamble(sentence, clause_start, clause_end)
            if _is_factual(remove_padding(sentence[content_start:clause_end]).strip()):
                content_end = content_start + len(sentence[content_start:clause_end].rstrip(_SEPARATORS))
                factual_range = (factual_range[0] if factual_range else start + content_start, start + content_end)
            elif factual_range:
                yield factual_range
                factual_range = None
        if factual_range:
            yield factual_range


def remove_attributions(clause: str) -> str:
    """Returns `clause` without phrases such as ", according to passage 2". Another "passage 2" becomes "the text"."""
    clause = _INNER_ATTRIBUTION_PATTERN.sub("", clause)
    return _NUMBERED_SOURCE_PATTERN.sub(lambda match: "the text" if match.start() else "The text", clause)


def _is_factual(clause: str) -> bool:
    is_question = clause.rstrip("*) ").endswith("?")
    is_courtesy = _OFFER_PATTERN.match(clause) and not any(map(str.isdigit, clause))
    if is_question or is_courtesy or _CONVERSATIONAL_PATTERN.fullmatch(clause):
        return False
    return any(map(str.isalnum, clause)) and not is_refusal_clause(clause)


def _skip_preamble(sentence: str, start: int, end: int) -> int:
    """Returns the offset of the first character of `sentence[start:end]` after separators and preambles."""
    while True:
        while start < end and sentence[start] in _SEPARATORS + CONTINUATION:
            start += 1
        preamble_match = _PREAMBLE_PATTERN.match(sentence, start, end) or _INTRODUCTION_PATTERN.match(
            sentence, start, end
        )
        if not preamble_match:
            return start
        start = preamble_match.end()


def _split_clauses(sentence: str, start: int, end: int) -> Iterator[tuple[int, int]]:
    """Yields the ranges between contrasts, such as "but" or the comma of "While ..., ..."."""
    boundaries = [match.span() for match in _CONTRAST_PATTERN.finditer(sentence, start, end)]
    if (leading_match := _LEADING_CLAUSE_PATTERN.search(sentence, start, end)) and not boundaries:
        boundaries = [leading_match.span(1)]
    for boundary_start, boundary_end in boundaries:
        yield start, boundary_start
        start = boundary_end
    yield start, end


def _split_long_sentence(sentence: str) -> Iterator[tuple[int, int]]:
    """Yields ranges of at most twice `_MAX_CLAUSE_LENGTH` characters, which end at clause boundaries if possible."""
    start = 0
    while len(sentence) - start > _MAX_CLAUSE_LENGTH:
        window_end = min(start + 2 * _MAX_CLAUSE_LENGTH, len(sentence) - _MIN_CLAUSE_LENGTH)
        matches = (
            pattern.search(sentence, start + _MIN_CLAUSE_LENGTH, window_end) for pattern in _CLAUSE_BOUNDARY_PATTERNS
        )
        if boundary_match := next(filter(None, matches), None):
            end, next_start = boundary_match.span()
        elif len(sentence) - start > 2 * _MAX_CLAUSE_LENGTH:
            offsets = (sentence.rfind(separator, start + _MIN_CLAUSE_LENGTH, window_end) for separator in (", ", " "))
            end = next_start = next((offset for offset in offsets if offset > 0), window_end)
        else:
            break
        yield start, end
        start = next_start
    yield start, len(sentence)
