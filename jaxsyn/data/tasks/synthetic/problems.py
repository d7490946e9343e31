"""The problem type of the synthetic tasks, and the rule-based check of a reply."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxsyn.data.types import Reply
from jaxsyn.errors import UserError

_TOKEN_PATTERN = re.compile(r"\d+(?:[.,:]\d+)*|[^\W\d_]+")
_LIST_NUMBER_PATTERN = re.compile(r"^\s*\d+[.)]\s", re.MULTILINE)
_SENTENCE_START_PATTERN = re.compile(r"(?:^|[.!?:\n\"“])\W*$")
_NEGATION_PATTERN = re.compile(r"\b(?:not|no|none|cannot|unknown|unable)\b|n['’]t\b", re.IGNORECASE)
_MAX_LOOKBEHIND_CHARACTERS = 12  # searched for `_SENTENCE_START_PATTERN` before a capitalized word


class CheckResult(NamedTuple):
    """The result of checking a reply.

    Attributes:
        is_correct: Whether the reply is correct and has no hallucination.
        hallucinations: The distinct phrases of the reply that the prompt does not support.
        is_empty: Whether the reply has no content.
    """

    is_correct: bool
    hallucinations: list[str]
    is_empty: bool


@dataclasses.dataclass(frozen=True)
class Problem:
    """A question about a context, with the criteria for a correct reply.

    Attributes:
        context: The source text.
        query: The question or instruction.
        answer: A correct reply, which must pass `check_reply`.
        needs: The required phrases. If empty, the query is unanswerable and a correct reply contains a negation.
        traps: The forbidden phrases: likely errors from the context or from common knowledge.
    """

    context: str
    query: str
    answer: str
    needs: Sequence[str]
    traps: Sequence[str] = ()

    def __post_init__(self) -> None:
        for field_name, phrases in (("needs", self.needs), ("traps", self.traps)):
            if isinstance(phrases, str):
                raise UserError(f"Problem.{field_name} must be a list of phrases, not the string {phrases!r}")

    def check_reply(self, reply: Reply) -> CheckResult:
        """Checks `reply`. A hallucination is a number, a name or a forbidden phrase that is not in the prompt."""
        reply_text = _LIST_NUMBER_PATTERN.sub("", reply.text)
        if reply.finish == "length":
            reply_text = re.sub(r"\S+$", "", reply_text)  # the last word may be truncated
        normalized_reply = _normalize_text(reply_text)
        normalized_prompt = _normalize_text(f"{self.context}\n{self.query}")
        forbidden_phrases = [phrase for phrase in self.traps if _normalize_text(phrase) in normalized_reply]
        candidate_phrases = dict.fromkeys([*_find_names_and_numbers(reply_text), *forbidden_phrases])
        hallucinations = [phrase for phrase in candidate_phrases if _normalize_text(phrase) not in normalized_prompt]
        if self.needs:
            is_complete = all(_normalize_text(phrase) in normalized_reply for phrase in self.needs)
        else:
            is_complete = bool(_NEGATION_PATTERN.search(reply_text))
        is_correct = is_complete and not (hallucinations or forbidden_phrases)
        return CheckResult(is_correct, hallucinations, is_empty=not normalized_reply.strip())


def _normalize_text(text: str) -> str:
    """Returns the case-folded words and numbers of `text`, padded with spaces so that `in` matches whole tokens."""
    joined_tokens = " ".join(_TOKEN_PATTERN.findall(text))
    return f" {joined_tokens.casefold().replace(',', '')} "


def _find_names_and_numbers(text: str) -> list[str]:
    """Returns the numbers of `text`, and its capitalized words that do not start a sentence."""

    def is_name(match: re.Match[str]) -> bool:
        preceding_text = text[max(match.start() - _MAX_LOOKBEHIND_CHARACTERS, 0) : match.start()]
        return match[0][0].isupper() and match[0] != "I" and not _SENTENCE_START_PATTERN.search(preceding_text)

    return [match[0] for match in _TOKEN_PATTERN.finditer(text) if match[0][0].isdigit() or is_name(match)]
