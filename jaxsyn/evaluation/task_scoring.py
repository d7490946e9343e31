"""Streaming computation of the rows of responses.jsonl, of which only the metric values stay in memory."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxsyn import progress
from jaxsyn.data import evidence
from jaxsyn.data.types import Example
from jaxsyn.evaluation import scoring
from jaxsyn.evaluation.results import NAMES_TASK
from jaxsyn.evaluation.task_replies import ReplyGetter, SelectedTask
from jaxsyn.grounding import response_metrics
from jaxsyn.grounding.entities.interface import EntityRecognizer
from jaxsyn.grounding.response_metrics import METRICS, ScoredRow, ScoringInput
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.text import overlap

logger = logging.getLogger(__name__)

_RETAINED_FIELDS = (
    *(metric.field_name for metric in METRICS.values()),
    *("example", "document", "group", "hallucination_probability", "no_response"),
)


@dataclasses.dataclass
class TaskScorer:
    """The scorer of one task's replies.

    Attributes:
        task: The examples.
        reply_getters: The getter of each system's replies, by system label.
        judge: The hallucination judge.
        recognizer: The entity recognizer.
        rows_by_system: For each scored reply, `_RETAINED_FIELDS`, `response_fingerprint` and `ungrounded_length`.
        bleu_by_system: The BLEU statistics of each system that has scored a reply with a reference answer.
        no_document_count: The number of scored examples whose prompt has no document.
    """

    task: SelectedTask
    reply_getters: Mapping[str, ReplyGetter]
    judge: Judge
    recognizer: EntityRecognizer
    rows_by_system: dict[str, list[ScoredRow]] = dataclasses.field(default_factory=dict)
    bleu_by_system: dict[str, overlap.BleuAccumulator] = dataclasses.field(default_factory=dict)
    no_document_count: int = 0

    def score_replies(self) -> Iterator[ScoredRow]:
        """Yields the complete row of each system for each example in turn, and fills the result attributes."""
        first_errors_by_system: dict[str, str] = {}
        reply_count = len(self.task) * len(self.reply_getters)
        logger.info(f"{self.task.name}: scoring {reply_count:,} responses")  # the first batch can take minutes
        with progress.create_progress_bar(
            reply_count, "reply", description=f"scoring {self.task.name}"
        ) as progress_bar:
            for batch in scoring.iterate_batches(self.task):
                self.no_document_count += sum(not evidence.has_document(example.prompt) for _, example in batch)
                row_lists = []
                for system_label in self.reply_getters:
                    rows = self._score_batch(batch, system_label)
                    self._retain_results(rows, system_label)
                    row_lists.append(rows)
                    if error_messages := [row["judge_error"] for row in rows if row["hallucinated"] is None]:
                        first_errors_by_system.setdefault(system_label, error_messages[0])
                    progress_bar.update(len(batch))
                for example_rows in zip(*row_lists, strict=True):
                    yield from example_rows
        for system_label, error_message in first_errors_by_system.items():
            failure_count = sum(row["hallucinated"] is None for row in self.rows_by_system[system_label])
            logger.warning(
                f"{system_label}, {self.task.name}: {failure_count:,} rows have no verdict; "
                f"first error: {error_message}"
            )

    def _score_batch(self, batch: Sequence[tuple[int, Example]], system_label: str) -> list[ScoredRow]:
        rows, scoring_inputs, error_messages = [], [], []
        for example_index, example in batch:
            reply = self.reply_getters[system_label](example_index, example)
            row = {"task": self.task.name, "example": example_index, "system": system_label}
            row |= get_example_fields(example) | {"source_location": example.source_location, "response": reply.text}
            rows.append(row | {"group": example.group} if example.group else row)
            claim = response_metrics.make_claim(example, reply.text)
            scoring_inputs.append(ScoringInput(claim, example.reference, example.answers, reply.is_truncated))
            error_messages.append(reply.error)
        if self.task.name == NAMES_TASK:
            examples = [example for _, example in batch]
            metric_rows = list(map(response_metrics.compute_names_metrics, scoring_inputs, examples))
        else:
            metric_rows = response_metrics.compute_response_metrics(scoring_inputs, self.judge, self.recognizer)
        for row, metric_fields, error_message in zip(rows, metric_rows, error_messages, strict=True):
            row |= metric_fields
            if error_message:
                row |= scoring.get_unjudged_fields(error_message) | {"faithful_answer": False, "no_response": True}
        return rows

    def _retain_results(self, rows: Sequence[ScoredRow], system_label: str) -> None:
        self.rows_by_system.setdefault(system_label, []).extend(
            {field_name: row[field_name] for field_name in _RETAINED_FIELDS if field_name in row}
            | {
                "response_fingerprint": compute_fingerprint(row["response"]),
                "ungrounded_length": sum(map(len, row["ungrounded"])),
            }
            for row in rows
        )
        if rows_with_reference := [row for row in rows if "rouge_l" in row]:
            if system_label not in self.bleu_by_system:
                self.bleu_by_system[system_label] = overlap.BleuAccumulator()
            self.bleu_by_system[system_label].add_batch(
                [row["reference"] for row in rows_with_reference], [row["response"] for row in rows_with_reference]
            )


def get_example_fields(example: Example) -> dict[str, Any]:
    """Returns the columns that describe `example` in responses.jsonl and prompts.jsonl."""
    claim = response_metrics.make_claim(example, "")
    return {
        "document": example.source_group or compute_fingerprint(claim.context),
        "context": claim.context,
        "query": claim.query,
        "reference": example.reference,
        "answers": list(example.answers),
    }
