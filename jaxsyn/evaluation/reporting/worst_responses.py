"""Selection of the most severe hallucinations, and alignment of their unsupported spans with the closest evidence."""

import dataclasses
import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxsyn.evaluation.results import NAMES_TASK, RowsBySystem
from jaxsyn.grounding.judges.detector.evidence_index import EvidenceIndex, extract_terms
from jaxsyn.grounding.response_metrics import ScoredRow
from jaxsyn.text.normalization import split_sentences
from jaxsyn.text.plain_text import convert_to_plain_text

MAX_WORST_RESPONSE_COUNT = 10
_MAX_FINDING_COUNT = 4  # per response
_MAX_SPAN_COUNT = 50  # per response
_MAX_MARGIN_LENGTH = 200  # characters of a sentence that are shown on each side of a span


class RowKey(NamedTuple):
    """The identifier of a row of responses.jsonl."""

    task_name: str
    example_index: int
    system_label: str


@dataclasses.dataclass
class Finding:
    """An excerpt of a response that contains unsupported spans.

    Attributes:
        excerpt: The sentence or sentences that contain the spans.
        span_offsets: The `[start, end]` offsets of the spans in `excerpt`.
        evidence: The closest passage of the context, or "" if no passage shares a term with `excerpt`.
    """

    excerpt: str
    span_offsets: list[list[int]]
    evidence: str


def select_worst_responses(rows_by_task: Mapping[str, RowsBySystem], system_labels: Sequence[str]) -> list[RowKey]:
    """Returns hallucinated responses of each of `system_labels` in turn, most severe first.

    The order is by the judge's probability, and then by the length of the unsupported spans. The synthetic names task
    is last.
    """
    ranked_key_lists = []
    for system_label in system_labels:
        candidates = (
            (
                (task_name != NAMES_TASK, row.get("hallucination_probability", 0), row["ungrounded_length"]),
                RowKey(task_name, row["example"], system_label),
            )
            for task_name, rows_by_system in rows_by_task.items()
            for row in rows_by_system[system_label]
            if row["hallucinated"]
        )
        worst_candidates = heapq.nlargest(MAX_WORST_RESPONSE_COUNT, candidates, key=lambda candidate: candidate[0])
        ranked_key_lists.append([row_key for _, row_key in worst_candidates])
    interleaved_keys = itertools.chain.from_iterable(itertools.zip_longest(*ranked_key_lists))
    return list(filter(None, interleaved_keys))[:MAX_WORST_RESPONSE_COUNT]


def build_findings(row: ScoredRow) -> tuple[list[Finding], int]:
    """Returns a finding for each of the first excerpts of `row` with unsupported spans, and the omitted span count.

    The evidence is the judge's if it reports any, and is otherwise retrieved by word overlap, as the detector does.
    """
    response = row["response"]
    judge_passages = row.get("ungrounded_evidence") or []
    evidence_index = None if judge_passages else EvidenceIndex(convert_to_plain_text(row["context"]))
    findings_by_range: dict[tuple[int, int], Finding] = {}
    for span_index, (span_start, span_end) in enumerate(row["ungrounded_offsets"][:_MAX_SPAN_COUNT]):
        excerpt_start, excerpt_end = excerpt_range = _find_excerpt_range(response, span_start, span_end)
        if excerpt_range not in findings_by_range:
            if len(findings_by_range) == _MAX_FINDING_COUNT:
                continue
            excerpt = response[excerpt_start:excerpt_end]
            passage = (
                evidence_index.select_evidence(excerpt).closest_segment
                if evidence_index
                else judge_passages[span_index]
            )
            # Retrieval returns the context's first sentence if no term matches.
            is_related = bool(extract_terms(excerpt) & extract_terms(passage))
            findings_by_range[excerpt_range] = Finding(excerpt, [], passage if is_related else "")
        findings_by_range[excerpt_range].span_offsets.append([span_start - excerpt_start, span_end - excerpt_start])
    findings = [findings_by_range[excerpt_range] for excerpt_range in sorted(findings_by_range)]
    return findings, len(row["ungrounded_offsets"]) - sum(len(finding.span_offsets) for finding in findings)


def _find_excerpt_range(response: str, span_start: int, span_end: int) -> tuple[int, int]:
    """Returns the offsets of the sentences that overlap the span, with at most `_MAX_MARGIN_LENGTH` on each side."""
    start_offset, end_offset = span_start, span_end
    for sentence in split_sentences(response):
        if sentence.start < span_end and sentence.end > span_start:
            start_offset = min(start_offset, sentence.start)
            end_offset = max(end_offset, sentence.end)
    return max(start_offset, span_start - _MAX_MARGIN_LENGTH), min(end_offset, span_end + _MAX_MARGIN_LENGTH)
