"""Replacement of a run plan's placeholder questions with questions that the base model generates."""

import dataclasses
import itertools
from collections.abc import Sequence

from jaxsyn.data.documents import DocumentChunk
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.types import Conversation
from jaxsyn.datagen.document_rows import Broadcast, DocumentRowGenerator
from jaxsyn.pipelines.run_plan import RunPlan


def generate_questions(plan: RunPlan, broadcast: Broadcast) -> RunPlan:
    """Returns `plan` with generated questions if the run trains on documents. All processes must call this function."""
    document_split = plan.training_data.document_split
    if not document_split:
        return plan
    with DocumentRowGenerator(plan.initial_system, plan.workdir.path, broadcast) as row_generator:
        training_rows = _generate_rows(plan, row_generator, document_split.training_chunks)
        held_out_rows = _generate_rows(plan, row_generator, document_split.held_out_chunks)[: plan.config.eval.examples]

    # Rows are repeated to replace rejected questions, so that `plan.step_count` does not change.
    training_rows = list(itertools.islice(itertools.cycle(training_rows), len(plan.reference_prompts)))
    dataset = plan.dataset
    if not plan.has_task:
        dataset = dataclasses.replace(dataset, get_example=training_rows.__getitem__, held_out_examples=held_out_rows)
    return dataclasses.replace(plan, dataset=dataset, reference_prompts=[row.prompt for row in training_rows])


def _generate_rows(
    plan: RunPlan, row_generator: DocumentRowGenerator, chunks: Sequence[DocumentChunk]
) -> list[Conversation]:
    rows = list(map(RowReader("generate").read_row, row_generator.make_records(chunks)))
    if plan.config.train.truncate:
        return rows
    # `RunPlan.fit_to_backend` may have decreased `max_length` after the documents were split.
    max_prompt_length = plan.max_length - plan.config.data.reference_tokens
    return [row for row in rows if len(plan.chat_format.encode_prompt(row.prompt)) <= max_prompt_length]
