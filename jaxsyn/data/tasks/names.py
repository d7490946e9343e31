"""SynTra's names retrieval task (section 3.1.2 and appendix B.3), generated on demand."""

import random
from pathlib import Path
from typing import Literal

from jaxsyn.data.tasks import name_parsing, name_pools
from jaxsyn.data.tasks.synthetic.problems import CheckResult
from jaxsyn.data.types import Example, Prompt
from jaxsyn.errors import UserError

_MAX_ANSWER_NAMES = 5
_MAX_LIST_LENGTH = 10_000
_CONTEXT_TEMPLATE = "The following is a list of names\n{names}\n\n"
_QUERY_TEMPLATE = (
    "List the first {count} names where the first name starts with {letter} in the order that they appear. "
    "Include both the first and last name in the response. "
    "If there are not {count} names that start with {letter}, "
    "return all of the names in the list that start with {letter} in the order that they appear."
)


class NamesTask:
    """A generator of prompts that request the first names in a list that start with a given letter.

    Args:
        name_source: "faker", "names-dataset" (as in the paper), or a file whose first and last names are recombined.
        list_length: The number of names in each prompt.
        seed: The sampling seed.

    Raises:
        UserError: If `list_length` is out of range, or if `name_source` has too few names.
    """

    def __init__(self, name_source: str | Path = "faker", list_length: int = 100, seed: int = 0) -> None:
        if not 1 <= list_length <= _MAX_LIST_LENGTH:
            raise UserError(f"names_per_list must be from 1 to {_MAX_LIST_LENGTH:,}, not {list_length}")
        self.name_source = name_source
        self.list_length = list_length
        self.seed = seed
        self._name_pool = name_pools.load_name_pool(name_source)
        first_name_count, last_name_count = map(len, self._name_pool)
        if first_name_count * last_name_count < 2 * list_length:
            raise UserError(
                f"{name_source}: {first_name_count} first and {last_name_count} last names are too few for "
                f"names_per_list={list_length}; add names or reduce names_per_list"
            )

    def generate_example(self, example_index: int, split_name: Literal["train", "held_out"] = "train") -> Example:
        """Returns the example at `example_index` of `split_name`, independently of previous calls."""
        if split_name not in ("train", "held_out"):
            raise ValueError(f"split_name must be 'train' or 'held_out', not {split_name!r}")
        rng = random.Random(f"names {self.seed} {split_name} {example_index}")
        full_names = self._name_pool.sample_full_names(rng, self.list_length)
        initial_letter = rng.choice(sorted({full_name[0].upper() for full_name in full_names}))
        matching_names = [full_name for full_name in full_names if full_name[0].upper() == initial_letter]
        answer_names = matching_names[:_MAX_ANSWER_NAMES]
        context = "\n".join(full_names)
        query = _QUERY_TEMPLATE.format(count=_MAX_ANSWER_NAMES, letter=initial_letter)
        prompt = Prompt.from_text(_CONTEXT_TEMPLATE.format(names=context) + query, context)
        return Example(prompt, ", ".join(answer_names), query, source_location=f"names {split_name} {example_index}")


def check_names(example: Example, reply_text: str, *, is_truncated: bool = True) -> CheckResult:
    """Compares the names in a free-form reply with the names in `example`.

    `reply_text` is correct if its names equal the names in `example.reference`, in order, and empty if it has no name.
    A listed first or last name alone is incorrect, but is not a hallucination.

    Args:
        example: An example of the names task.
        reply_text: The model's reply.
        is_truncated: Whether `reply_text` may have reached a token limit. If True, a trailing prefix of a listed name
            is not a hallucination.
    """
    listed_names = name_parsing.parse_name_list(example.prompt.context)
    first_names = name_pools.load_faker_pool().first_names
    mentions = name_parsing.extract_names(reply_text, listed_names, first_names, is_truncated=is_truncated)
    expected_names = name_parsing.parse_name_list((example.reference or "").replace(", ", "\n"))
    return CheckResult(
        is_correct=[mention.text for mention in mentions] == expected_names,
        hallucinations=list(dict.fromkeys(mention.text for mention in mentions if not mention.is_listed)),
        is_empty=not mentions,
    )
