"""The prompt templates of the SynTra paper and of the entity-embellishment paper."""

from jaxsyn.data.types import EvidenceSpan, Message, Prompt

_PASSAGE_INTRODUCTION = "The following is a passage:\n"


def build_passage_prompt(context: str, query: str, response_type: str = "") -> Prompt:
    """Returns SynTra's prompt (appendix B.4) for `query` about `context`, with `response_type` as its last line."""
    prompt_text = f"{_PASSAGE_INTRODUCTION}{context}\n\nUsing the passage, respond to the following query\n{query}"
    if response_type:
        prompt_text += f"\n{response_type}"
    context_offset = len(_PASSAGE_INTRODUCTION)
    evidence = (EvidenceSpan(0, context_offset, context_offset + len(context)),) if context else ()
    return Prompt((Message("user", prompt_text),), evidence)


def build_summary_prompt(article: str) -> Prompt:
    """Returns the entity-embellishment paper's summarization prompt, with `article` as its evidence."""
    prompt_text = (
        f"Article to summarize in 26 words delimited with triple backticks: Article : ```{article}```, Summary :"
    )
    return Prompt.from_text(prompt_text, context=article)
