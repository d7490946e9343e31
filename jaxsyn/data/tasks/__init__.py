"""The evaluation tasks, with the prompts, filters and sampling of SynTra (appendix B.2) and the embellishment paper."""

import random
from collections.abc import Callable, Mapping
from pathlib import Path

from jaxsyn.data.tasks import loaders
from jaxsyn.data.tasks.custom import CustomTask
from jaxsyn.data.tasks.names import NamesTask
from jaxsyn.data.types import Example
from jaxsyn.errors import UserError

TASK_NAMES = ("names", "msmarco", "qmsum", "aci", "squad", "summaries", "custom")
_PAPER_EXAMPLE_COUNT = 1000  # for the names and msmarco tasks


def load_task(
    name: str,
    data: str | Path | None,
    *,
    count_tokens: Callable[[str], int],
    seed: int = 0,
    limit: int | None = None,
    columns: Mapping[str, str] | None = None,
    names_per_list: int = 100,
) -> list[Example]:
    """Returns the examples of an evaluation task.

    Args:
        name: One of `TASK_NAMES`.
        data: A file, a directory or a Hub dataset ID. None selects the default of `names`, `msmarco` or `squad`.
        count_tokens: Returns a text's token count, for the length filter of `qmsum`.
        seed: The sampling seed. `custom` and `summaries` are not shuffled.
        limit: The maximum number of examples; the examples for a smaller `limit` are a prefix of those for a larger
            `limit`. The default is the paper's 1,000 for `names` and `msmarco`, and all examples for the other tasks.
        columns: The column mapping.
        names_per_list: The number of names in each prompt of `names`.

    Raises:
        UserError: If an argument is invalid, or if `data` is missing or malformed.
    """
    if name not in TASK_NAMES:
        raise UserError(f"there is no task {name!r}; choose from {', '.join(TASK_NAMES)}")
    if limit is not None and limit < 1:
        raise UserError(f"limit must be at least 1, not {limit}")
    if name == "names":
        names_task = NamesTask(data or "faker", names_per_list, seed)
        return [
            names_task.generate_example(example_index, "held_out")
            for example_index in range(limit or _PAPER_EXAMPLE_COUNT)
        ]
    if name == "custom":
        return list(CustomTask(data, columns=columns, limit=limit))
    data_source = loaders.resolve_source(name, data)
    if name == "summaries":
        examples = loaders.read_summary_examples(data_source, columns, limit)
    else:
        examples = loaders.read_benchmark_examples(name, data_source, column_mapping=columns, count_tokens=count_tokens)
        random.Random(f"{name} {seed}").shuffle(examples)
        default_limit = _PAPER_EXAMPLE_COUNT if name == "msmarco" else None
        examples = examples[: limit or default_limit]
    return list(map(loaders.assign_source_group, examples))
