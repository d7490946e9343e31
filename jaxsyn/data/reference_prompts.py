"""Reference prompts, on which SynTra penalizes the KL divergence from the original model (appendix B.4)."""

import itertools
import random
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxsyn.data import prompts
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.tasks import squad
from jaxsyn.data.types import Conversation, Prompt
from jaxsyn.records.reader import read_records

_BUILTIN_PROMPTS_PATH = Path(__file__).parent / "builtin" / "reference.jsonl"
_EXPLAIN_SUFFIX = "While performing the task explain your reasoning"
_STEP_BY_STEP_SUFFIX = "While performing the task think step-by-step and justify your steps"
# Assigned round-robin, so that any prefix of the prompts approximates the paper's 50/20/30 proportions.
_RESPONSE_TYPES = ("", _STEP_BY_STEP_SUFFIX, "", _EXPLAIN_SUFFIX) * 2 + ("", _STEP_BY_STEP_SUFFIX)


def read_reference_prompts(
    data_source: str | Path, seed: int, column_mapping: Mapping[str, str] | None = None
) -> Sequence[Prompt]:
    """Returns the prompts of `read_reference_rows`."""
    return [row.prompt for row in read_reference_rows(data_source, seed, column_mapping, RowReader("generate"))]


def read_reference_rows(
    data_source: str | Path, seed: int, column_mapping: Mapping[str, str] | None, row_reader: RowReader
) -> list[Conversation]:
    """Returns the shuffled reference prompts as conversations, with their source locations and groups.

    Args:
        data_source: "builtin", SQuAD (a Hub ID or the published JSON file), or any source of rows.
        seed: The shuffle seed.
        column_mapping: The column mapping.
        row_reader: The reader for rows that are not from SQuAD.
    """
    records = read_records(_BUILTIN_PROMPTS_PATH if data_source == "builtin" else data_source, columns=column_mapping)
    first_record = next(records)
    records = itertools.chain([first_record], records)
    rng = random.Random(f"reference {seed}")
    if not row_reader.is_squad_record(first_record):
        rows = [row_reader.read_row(record) for record in records]
        if data_source != "builtin":
            row_reader.log_layouts(data_source)
        rng.shuffle(rows)
        return rows
    questions = list(squad.parse_questions(records))
    rng.shuffle(questions)
    return [
        Conversation(
            prompts.build_passage_prompt(question.context, question.query, response_type),
            source_location=question.source_location,
        )
        for question, response_type in zip(questions, itertools.cycle(_RESPONSE_TYPES))
    ]
