"""A parser for SQuAD, as published JSON or as flat Hugging Face Hub rows."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxsyn.errors import UserError
from jaxsyn.records.record import Record


class SquadQuestion(NamedTuple):
    """A question about a passage. `answers` is empty for an unanswerable question of SQuAD 2.0."""

    context: str
    query: str
    answers: tuple[str, ...]
    source_location: str


def parse_questions(records: Iterable[Record]) -> Iterator[SquadQuestion]:
    """Yields the questions of `records`, and raises UserError for a record in neither SQuAD layout."""
    for record in records:
        source_location = record.source_location
        try:
            if "paragraphs" not in record:
                yield _parse_question(record, record.get_nonblank_text("context"))
                continue
            for paragraph in record["paragraphs"]:
                context = Record(paragraph, source_location).get_nonblank_text("context")
                yield from (
                    _parse_question(Record(question_fields, source_location), context)
                    for question_fields in paragraph["qas"]
                )
        except (KeyError, TypeError, ValueError) as error:
            raise UserError(f"{source_location}: not in SQuAD's layout ({type(error).__name__}: {error})") from None


def _parse_question(record: Record, context: str) -> SquadQuestion:
    answers = record.get("answers") or []
    answer_texts = answers["text"] if isinstance(answers, dict) else [answer["text"] for answer in answers]
    query = record.get_nonblank_text("question").strip()
    return SquadQuestion(context, query, tuple(dict.fromkeys(answer_texts)), record.source_location)
