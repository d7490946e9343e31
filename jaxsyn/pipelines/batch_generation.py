"""Resumable generation of a response for each row of a file, in constant memory."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxsyn import progress
from jaxsyn.data import document_sources, documents
from jaxsyn.data.rows.reader import READER_VERSION, RowReader, read_prompt
from jaxsyn.data.types import Reply
from jaxsyn.datagen import document_rows
from jaxsyn.errors import UserError
from jaxsyn.evaluation import task_replies
from jaxsyn.evaluation.endpoint_system import EndpointSystem
from jaxsyn.grounding import judges
from jaxsyn.grounding.cache_keys import get_cache_key
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.pipelines import verified_generation
from jaxsyn.pipelines.verified_generation import VerificationSummary, Verifier
from jaxsyn.records import reader, writers
from jaxsyn.records.record import Record
from jaxsyn.records.resumable_writer import ResumableWriter
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.system import System

if TYPE_CHECKING:
    from jaxsyn.inference.generator import TextGenerator


class FinishCounts(collections.Counter[str]):
    """The number of output rows with each finish reason.

    Attributes:
        verification: The totals of verified generation, or None if `verify` was not set.
        first_error_message: The cause of the first failed request to an endpoint.
    """

    verification: VerificationSummary | None = None
    first_error_message: str = ""


def generate_file(
    system: System | EndpointSystem,
    source: str | Path,
    output: str | Path,
    sampling: Sampling,
    *,
    columns: Mapping[str, str] | None = None,
    limit: int | None = None,
    verify: int | None = None,
    judge: Judge | None = None,
    settings: Any = None,
) -> FinishCounts:
    """Writes each row of `source` to `output` with `response` and `finish` added, resuming an interrupted run.

    Args:
        system: The local model or the endpoint that generates the responses. The row of a failed request has the
            finish reason "error" and a `request_error`, and a rerun repeats that request.
        source: A file, directory or Hub dataset of rows. For documents, the rows are summary requests and
            model-generated questions about the document chunks.
        output: The output file.
        sampling: The sampling parameters.
        columns: Maps field names to the column names of `source`.
        limit: The maximum number of rows.
        verify: The maximum number of samples per row. If set, the response is the first sample that passes, or else
            the best sample, and the row also has the columns of `VerifiedReply.to_output_fields`.
        judge: The judge for `verify`. The default is `judges.DEFAULT_JUDGE`, which is loaded once per process.
        settings: Any other values that affect the verdicts. A verified run resumes only if `settings` is unchanged.

    Returns:
        The number of rows with each finish reason, and the totals of the verification.
    """
    verifier = verified_generation.create_verifier(verify, judge)
    output_path = writers.check_output_path(output, [source])
    uses_documents = document_sources.is_document_source(source, columns)
    document_records = (
        _make_document_records(system, source, output_path, max_row_count=limit, verifier=verifier)
        if uses_documents
        else []
    )

    def read_source_records() -> Iterator[Record]:
        return itertools.islice(document_records or reader.read_records(source, columns=columns), limit)

    def generate_rows(row_indices: Sequence[int]) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields each of the ascending `row_indices` with its output row."""
        if not row_indices:
            return
        if verifier:
            judges.load_judge_model(verifier.judge)
        selected_indices = row_indices if isinstance(row_indices, range) else set(row_indices)

        def read_selected_records() -> Iterator[Record]:
            return (record for row_index, record in enumerate(read_source_records()) if row_index in selected_indices)

        generator = task_replies.load_generator(system)
        output_fields = _generate_output_fields(
            generator, read_selected_records(), sampling, row_indices=row_indices, verifier=verifier
        )
        with progress.create_progress_bar(row_count, "row", initial=row_count - len(row_indices)) as progress_bar:
            for row_index, record, row_fields in zip(row_indices, read_selected_records(), output_fields, strict=True):
                yield row_index, record.merge_fields(row_fields)
                progress_bar.update()

    row_count = _validate_records(read_source_records(), system, source, requires_evidence=bool(verifier))
    resume_key: dict[str, object] = {
        "system": system.fingerprint_fields,
        "sampling": sampling,
        "columns": columns,
        "limit": limit,
        "reader": READER_VERSION,
    }
    if uses_documents:
        resume_key["document_rows"] = compute_fingerprint(document_records)
    if verifier:
        resume_key["verify"] = {
            "version": verified_generation.VERIFICATION_VERSION,
            "samples": verifier.max_sample_count,
            "judge": get_cache_key(verifier.judge),
            "settings": settings,
        }
    with ResumableWriter(output, resume_key=resume_key, input_sources=[source]) as writer:
        failed_indices = [row_index for row_index, row in enumerate(writer.read_rows()) if row["finish"] == "error"]
        for _, row in generate_rows(range(writer.completed_row_count, row_count)):
            writer.add_row(row)
        retried_rows = {}
        try:
            for row_index, row in generate_rows(failed_indices):
                retried_rows[row_index] = row
        finally:
            writer.replace_rows(retried_rows)
        return _count_output_rows(writer.read_rows(), is_verified=bool(verifier))


def _generate_output_fields(
    generator: "TextGenerator | EndpointSystem",
    records: Iterable[Record],
    sampling: Sampling,
    *,
    row_indices: Sequence[int],
    verifier: Verifier | None,
) -> Iterator[dict[str, Any]]:
    """Yields the columns to add to each of `records`."""
    if verifier:
        row_reader = RowReader("generate")
        examples = (row_reader.read_row(record).to_example() for record in records)
        for verified_reply in verified_generation.generate_verified_replies(
            generator, examples, sampling, verifier=verifier, row_indices=row_indices
        ):
            yield _get_reply_fields(verified_reply) | verified_reply.to_output_fields()
    else:
        prompts = map(read_prompt, records)
        yield from map(_get_reply_fields, generator.generate(prompts, sampling, prompt_indices=row_indices))


def _get_reply_fields(reply: Reply) -> dict[str, Any]:
    return {"response": reply.text, "finish": reply.finish} | ({"request_error": reply.error} if reply.error else {})


def _count_output_rows(output_rows: Iterable[Mapping[str, Any]], *, is_verified: bool) -> FinishCounts:
    finish_counts = FinishCounts()
    finish_counts.verification = VerificationSummary() if is_verified else None
    for output_row in output_rows:
        finish_counts[output_row["finish"]] += 1
        if output_row["finish"] == "error" and not finish_counts.first_error_message:
            finish_counts.first_error_message = output_row["request_error"]
        if finish_counts.verification:
            finish_counts.verification.add_row(output_row)
    return finish_counts


def _validate_records(
    records: Iterable[Record], system: System | EndpointSystem, data_source: str | Path, *, requires_evidence: bool
) -> int:
    """Returns the number of `records`. Raises UserError for an invalid row, or if no prompt fits the context."""
    row_reader = RowReader("generate")
    row_count = 0
    has_prompt_within_limit = False
    for record in records:
        row_count += 1
        prompt = row_reader.read_row(record).prompt
        if requires_evidence:
            verified_generation.check_evidence(prompt, record.source_location)
        if isinstance(system, EndpointSystem):
            system.check_prompt(prompt, record.source_location)
            continue
        if system.context_weight and not prompt.evidence:
            raise UserError(
                f"{record.source_location}: context-aware decoding requires a 'context', or a chat log with a document"
                f" (context_weight={system.context_weight})"
            )
        try:
            if len(prompt.messages) > 1:  # the chat template may reject the order of the roles
                system.chat.render_prompt(prompt)
            if not has_prompt_within_limit:
                has_prompt_within_limit = len(system.chat.encode_prompt(prompt)) < system.max_length
        except UserError as error:
            raise UserError(f"{record.source_location}: {error}") from None
    row_reader.log_layouts(data_source)
    if not has_prompt_within_limit and not isinstance(system, EndpointSystem):
        raise UserError(
            f"all {row_count:,} prompts of {data_source} are too long for the model's context length of "
            f"{system.max_length:,} tokens"
        )
    return row_count


def _make_document_records(
    system: System | EndpointSystem,
    document_source: str | Path,
    output_path: Path,
    *,
    max_row_count: int | None,
    verifier: Verifier | None,
) -> list[Record]:
    if isinstance(system, EndpointSystem):
        raise UserError(
            f"{document_source} contains documents, whose questions require a local model; create rows from them with "
            "jaxsyn generate --model=MODEL, and pass those rows to --endpoint"
        )
    max_chunk_tokens = document_rows.compute_max_chunk_tokens(system.chat, system.max_length)
    chunks = documents.read_document_chunks(
        document_source, max_tokens=max_chunk_tokens, count_tokens=system.chat.count_tokens
    )
    if verifier:  # a failed download must precede the generation of questions
        judges.load_judge_model(verifier.judge)
    cache_directory = output_path.with_name(f".{output_path.name}.questions")
    with document_rows.DocumentRowGenerator(system, cache_directory) as row_generator:
        return row_generator.make_records(chunks, max_row_count)
