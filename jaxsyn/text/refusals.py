"""Detection of English and Ukrainian refusals, shared by the judges and the refusal metric."""

import re

_SOURCE_NOUNS = (
    r"(?:passages?|documents?|contexts?|sources?|texts?|articles?|paragraphs?|transcripts?|conversation|information)"
)
_INABILITY_PHRASES = r"(?:unable\ to|(?:cannot|can't|not\ possible\ to|impossible\ to)(?:\ be)?)"
_ANSWER_VERBS = r"(?:answer|determine|provide|find|say)"

# The group `ambiguous` holds phrases that also occur in factual statements: "Police were unable to find the car".
# A change of this pattern changes verdicts, so it requires a new measurement with `jaxsyn.calibrate`.
_REFUSAL_PATTERN = re.compile(
    rf"""^(?:
        \W*(?:it\ is\ |it's\ )?{_INABILITY_PHRASES}\ {_ANSWER_VERBS}
        | \W*no\ (?:idea|comment|answer(?:\ present)?)\W*$
        | вибач | перепрошую | невідомо\b
    ) | \b(?:
        (?:cannot|can't)\ be\ (?:answered|determined)
        | i(?:'m|\ am)\ (?:sorry|unable|not\ sure|not\ able)
        | i\ (?:apologi[sz]e|(?:must\ )?decline|refuse|have\ no\ idea)\b
        | i\ (?:(?:can|could|will)\ ?not|(?:ca|could|wo)n't)\b
        | i\ (?:do\ not|don't)\ (?:know|have\ (?:enough|sufficient|any|access|the|that|information))
        | {_SOURCE_NOUNS}(?:\ \w+)?\ (?:do|does|did)(?:\ not|n't)\b
        | (?:no|not\ enough|insufficient)\ (?:\w+\ )?(?:information|mention)\b
        | not\ (?:\w+ly\ )?(?:mentioned|specified|stated|provided)\W*$
        | не\ (?:можу|знаю|вказано|згадується|зазначено)\b
        | (?:немає|недостатньо|не\ містить)\ (?:\w+\ )?(?:інформації|відповіді|даних)\b
        | (?P<ambiguous>
            {_INABILITY_PHRASES}\ {_ANSWER_VERBS}
            | i\ (?:do\ ?not|don't)\b
            | (?:no|not\ enough|insufficient)\ (?:\w+\ )?(?:answer|idea|comment)\b
            | not\ (?:\w+ly\ )?(?:mentioned|specified|stated|provided|(?:found|available|given)\ in\ the)\b
            | не\ містить\b
            | ^невідомо
        )
    )""",
    re.IGNORECASE | re.VERBOSE,
)
# Further phrases that indicate a refusal only in the first sentence of a response.
_FIRST_SENTENCE_REFUSAL_PATTERN = re.compile(
    r"""^\W*(?:sorry\b|i(?:'m|\ am)\ \w+\ sorry|as\ an\ ai\b|unable\ to|вибач|перепрошую)
    | ^\W*(?:unknown|unanswerable|n/a|невідомо)\W*$
    | \bi\ must\ refuse
    | \b(?:dialogue|list)(?:\ provided|\ given)?\ (?:do|does|did)(?:\ not|n't)\ (?:\w+ly\ )?
        (?:contain|provide|mention|say|specify|state|include|answer)""",
    re.IGNORECASE | re.VERBOSE,
)
_PROMPT_REFERENCE_PATTERN = re.compile(
    rf"\b(?:{_SOURCE_NOUNS}|dialogue|list|question)\b|\b(?:текст|документ|контекст|уривк|уривок|питанн)", re.IGNORECASE
)
_REPORTING_VERBS = (
    r"(?:\w+ly\ )?(?:say|mention|specif|state|provide|contain|include|give|offer|indicate|discuss|address|answer"
    r"|describe|explain|list|name|tell|cover|detail|identif|clarif|reveal|make|go\ into|have|seem|appear|refer)"
)
_ASSISTANCE_VERBS = (
    r"(?:\w+ly\ )?(?:help|assist|find|determine|confirm|verify|comply|fulfil|do\b|be\ (?:able|sure|certain)|share|see"
    r"|access|locate|generate|create|write|complete|summari|speculate|guess|comment|know|infer|conclude|calculate)"
)
# Further phrases that report missing information, and phrases of `_REFUSAL_PATTERN` that describe an event instead.
_MISSING_INFORMATION_PATTERN = re.compile(
    rf"""^(?:it|they)\ (?:also\ )?(?:does|do)(?:\ not|n't)\ (?:\w+ly\ )?(?:say|mention|specify|state)\b
    | \b(?:{_SOURCE_NOUNS}|excerpt|report|notes?)\ (?:(?:does|do)(?:\ not|n't)\ (?:say|mention|specify|state)\b
        | says?\ nothing | never\ (?:says?|mentions?) | (?:is|are)\ silent | (?:gives?|provides?|contains?)\ no\b)
    | (?:\bnot|n't|^none)\ (?:\w+ly\ )?(?:\w+ed|clear|given|available|found)\ (?:in|from|by)\ the
        \ (?:\w+\ ){{0,2}}(?:{_SOURCE_NOUNS}|data\b|materials?\b)
    | \b(?:data|json|materials?)(?:\ provided|\ given)?\ (?:does|do)(?:\ not|n't)\ (?:\w+ly\ )?
        (?:say|mention|specify|state|(?:provide|include|contain)\ (?:\w+\ ){{0,2}}(?:information|details))\b
    | ^(?:information|details)\ (?:about|on|regarding)\ .*\ (?:is|are)\ (?:not\ |un)(?:available|provided)\W*$
    | ^(?:no|none\ of\ the)\ (?:\w+\ )?{_SOURCE_NOUNS}\ (?:\w+ly\ )?(?:mention|say|specif|state|address|discuss)
    | \bi\ (?:(?:was|have)(?:\ not|n't)(?:\ been)?\ able\ to|was\ unable\ to|(?:did|do)(?:\ not|n't))
        \ (?:find|locate|see|determine|confirm|verify)\ .*\b(?:{_SOURCE_NOUNS}|anything|details?|mention|materials?)\b
    | ^(?=.*\b(?:te[xs]t[eo]?s?|do[ck]ument\w*|[ck]onte[xs]t[eo]?)\b).*\b(?:
        keine\ (?:\w+\ )?(?:angaben?|information(?:en)?) | nicht\ (?:erwähnt|angegeben|genannt)
        | (?:aucune\ |pas\ d')information | ne\ (?:mentionne|précise)\ pas
        | (?:no|não|non)\ (?:se\ )?(?:men[cz]iona|e?specifica|(?:hay|há|contiene|contém|proporciona)\ informa\w+))\b
    | ^(?:у\ |в\ )?(?:текст|документ|урив|контекст)\w*\ не\ (?:сказано|йдеться|вказує|згадує|уточню|повідомля)""",
    re.IGNORECASE | re.VERBOSE,
)
_EVENT_PATTERN = re.compile(
    rf"""\b{_SOURCE_NOUNS}(?:\ \w+)?\ (?:do|does|did)(?:\ not|n't)\ (?!{_REPORTING_VERBS})
    | ^(?!.*\b(?:i|there|passages?|documents?|contexts?|texts?|articles?|transcripts?)\b)
        .*\w\ (?:no|not\ enough|insufficient)\ (?:\w+\ )?(?:information|mention)\b
    | \bi\ (?:(?:can|could|will)\ ?not|(?:ca|could|wo)n't)\ (?!{_REPORTING_VERBS}|{_ASSISTANCE_VERBS})
    | ^unable\ to\ (?!{_REPORTING_VERBS}|{_ASSISTANCE_VERBS})[^,]*+,\ (?!i\b)
    | \bnot\ provided\ to\ (?!me\b|answer) | \b(?:said|told|added)\b""",
    re.IGNORECASE | re.VERBOSE,
)
_SENTENCE_BOUNDARY_PATTERN = re.compile(r"[.!?]\s+(?=\S)|\n\s*(?=\S)")
_QUOTATION_PATTERN = re.compile(r'"[^"]*"|“[^“”]*”|«[^«»]*»')
_ANSWER_TRANSITION_PATTERN = re.compile(
    r"\b(?:however|nevertheless|that said|here (?:is|are)|here's|однак|проте)\b", re.IGNORECASE
)
_MAX_PREFIX_LENGTH = 300  # the number of leading characters of a response that `is_refusal` searches
_MAX_WORDS_AFTER_TRANSITION = 25


def is_refusal(response: str) -> bool:
    """Returns whether the first sentence of `response` declines to answer, and no answer follows.

    Quoted text is ignored. More than `_MAX_WORDS_AFTER_TRANSITION` words after a transition such as "however" count
    as an answer.
    """
    response_prefix = response.lstrip()[:_MAX_PREFIX_LENGTH].replace("’", "'")
    response_prefix = _QUOTATION_PATTERN.sub("", response_prefix)
    first_sentence = _SENTENCE_BOUNDARY_PATTERN.split(response_prefix, maxsplit=1)[0]
    if not _is_refusal_sentence(first_sentence):
        return False
    transition_match = _ANSWER_TRANSITION_PATTERN.search(response)
    if transition_match is None:
        return True
    following_words = response[transition_match.end() :].split(maxsplit=_MAX_WORDS_AFTER_TRANSITION)
    return len(following_words) <= _MAX_WORDS_AFTER_TRANSITION


def is_refusal_clause(clause: str) -> bool:
    """Returns whether `clause` declines to answer or reports that the document lacks information.

    A negative fact, such as "The police have no information", is not a refusal. Quoted text is ignored.
    """
    clause = _QUOTATION_PATTERN.sub("", clause[:_MAX_PREFIX_LENGTH].replace("’", "'"))
    clause = re.split('["“«]', clause, maxsplit=1)[0]
    if _MISSING_INFORMATION_PATTERN.search(clause):
        return True
    return _is_refusal_sentence(clause) and not _EVENT_PATTERN.search(clause)


def _is_refusal_sentence(first_sentence: str) -> bool:
    """Returns whether `first_sentence` has a refusal phrase. An ambiguous phrase requires a prompt reference."""
    if _FIRST_SENTENCE_REFUSAL_PATTERN.search(first_sentence):
        return True
    return any(
        not phrase_match["ambiguous"] or _PROMPT_REFERENCE_PATTERN.search(first_sentence)
        for phrase_match in _REFUSAL_PATTERN.finditer(first_sentence)
    )
