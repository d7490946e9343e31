"""The input and output types of judges and entity recognizers."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

# Part of the fingerprint of every judge that uses assertions or exact checks. Increment it when their results change,
# so that a cache or a resumed run does not mix old and new verdicts.
RULES_VERSION = "2"


@dataclasses.dataclass(frozen=True)
class Claim:
    """The input of a judge.

    Attributes:
        context: The document that must support `response`.
        response: The text to check.
        query: The question that `response` answers, or "" if there is no question.
    """

    context: str
    response: str
    query: str = ""


@dataclasses.dataclass(frozen=True)
class Span:
    """A substring of a response and its character offsets: `text` equals `response[start:end]`."""

    text: str
    start: int
    end: int


@dataclasses.dataclass(frozen=True)
class Entity(Span):
    """A span that a recognizer detected. The possible values of `label` depend on the recognizer."""

    label: str


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The output of a judge for one claim.

    Attributes:
        hallucinated: Whether the response has unsupported content, or None if the judgment failed. Callers must not
            treat None as False.
        ungrounded: The unsupported spans of the response, if the judge reports spans.
        error: The cause of the failure if `hallucinated` is None.
        probability: The probability that the response has unsupported content, if the judge estimates it.
        evidence: For each span of `ungrounded`, the closest passage of the context, if the judge selects passages.
    """

    hallucinated: bool | None
    ungrounded: tuple[Span, ...] = ()
    error: str = ""
    probability: float | None = None
    evidence: tuple[str, ...] = ()


class Judge(Protocol):
    """A hallucination detector."""

    @property
    def name(self) -> str:
        """The identifier of the judge in results and cache keys."""
        ...

    def judge(self, claims: Sequence[Claim]) -> list[Verdict]:
        """Returns one verdict for each element of `claims`, in order."""
        ...
