"""The articles of `embellishment_pairs.corrupt`: reading their rows and generating their summaries."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxsyn.data.prompts import build_summary_prompt
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.errors import UserError
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.records.column_names import REFERENCE_COLUMNS
from jaxsyn.records.record import Record
from jaxsyn.system import System
from jaxsyn.text.normalization import split_sentences
from jaxsyn.tokenization.chat_format import PromptTooLongError


@dataclasses.dataclass(frozen=True)
class Article:
    """An input row.

    Attributes:
        record: The unmodified input row.
        text: The text of the article.
        reference_summary: The stripped reference summary, or "" if the row has no reference summary.
        has_reference: Whether the row has a nonempty reference summary.
    """

    record: Record
    text: str
    reference_summary: str
    has_reference: bool


def read_articles(records: Sequence[Record], source_name: str | Path) -> list[Article]:
    """Returns the article of each record, and raises UserError for an invalid record of `source_name`."""
    conversations = RowReader("summarize").read_rows(records, source_name)
    articles = []
    for record, conversation in zip(records, conversations, strict=True):
        reference_summary = conversation.reference_answer or ""
        articles.append(
            Article(record, conversation.prompt.context, reference_summary.strip(), bool(reference_summary))
        )
    return articles


def check_reference_columns(articles: Sequence[Article]) -> None:
    """Raises UserError for the first article that has neither a reference summary nor a reference column."""
    for article in articles:
        if not article.has_reference and not article.record.find_column(*REFERENCE_COLUMNS):
            raise article.record.make_missing_column_error("'summary'", "summary")


def generate_summaries(
    articles: Sequence[Article], system: System, sampling: Sampling, *, max_length: int, start_index: int
) -> Iterator[str]:
    """Yields a generated summary of each article. A truncated summary is reduced to its complete sentences.

    Args:
        articles: The articles to summarize.
        system: The summarizer, which is loaded on the first iteration.
        sampling: The sampling parameters.
        max_length: The maximum prompt length in tokens. A longer article is truncated.
        start_index: The prompt index of `articles[0]`, which determines the random stream of each summary.

    Raises:
        UserError: If `max_length` or `sampling.max_new_tokens` leaves no tokens for an article.
    """
    max_prompt_tokens = min(max_length, system.max_length - sampling.max_new_tokens)
    _check_prompt_limit(system, max_prompt_tokens)
    from jaxsyn.inference import loading

    prompts = (
        system.chat.truncate_prompt(build_summary_prompt(article.text), max_prompt_tokens) for article in articles
    )
    generator = loading.load_model(system)
    for reply in generator.generate(prompts, sampling, prompt_indices=itertools.count(start_index)):
        summary, closing_fence, _ = reply.text.strip().removeprefix("```").partition("```")
        is_complete = bool(closing_fence) or reply.finish == "stop"
        yield summary.strip() if is_complete else _remove_incomplete_sentence(summary)


def _check_prompt_limit(system: System, max_prompt_tokens: int) -> None:
    overlong_prompt = build_summary_prompt("word " * max(max_prompt_tokens, 1))
    try:
        system.chat.truncate_prompt(overlong_prompt, max_prompt_tokens)
    except PromptTooLongError:
        raise UserError(
            f"the prompt limit of {max(max_prompt_tokens, 0)} tokens leaves no tokens for an article: "
            "increase --max_length or decrease --max_new_tokens"
        ) from None


def _remove_incomplete_sentence(summary: str) -> str:
    """Returns `summary` up to its last complete sentence, so that truncation does not identify a rejected summary."""
    end_offsets = [
        sentence.end
        for sentence in split_sentences(summary)
        if sentence.text.rstrip("\"'”’»)").endswith((".", "!", "?"))
    ]
    return summary[: max(end_offsets, default=0)].strip()
