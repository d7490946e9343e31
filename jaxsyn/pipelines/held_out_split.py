"""A grouped train/held-out split of rows, in which no source document occurs in both splits."""

import collections
import random
from collections.abc import Hashable, Sequence

from jaxsyn.data.types import Conversation

HELD_OUT_FRACTION = 0.1


def select_held_out_indices(rows: Sequence[Conversation], max_row_count: int, seed: int) -> set[int]:
    """Returns the row indices of complete groups, limited to `max_row_count` and to `HELD_OUT_FRACTION` of `rows`."""
    max_row_count = min(max_row_count, int(len(rows) * HELD_OUT_FRACTION))
    indices_by_group: dict[Hashable, list[int]] = {}
    for row_index, group_key in enumerate(_get_group_keys(rows)):
        indices_by_group.setdefault(group_key, []).append(row_index)
    held_out_indices: set[int] = set()
    shuffled_groups = random.Random(seed).sample(list(indices_by_group.values()), len(indices_by_group))
    for group_indices in shuffled_groups:
        if len(held_out_indices) + len(group_indices) <= max_row_count:
            held_out_indices.update(group_indices)
    return held_out_indices


def _get_group_keys(rows: Sequence[Conversation]) -> list[Hashable]:
    """Returns each row's `source_group`, or else its longest passage that at most half of `rows` contain."""
    passages_by_row = [list(dict.fromkeys(map(row.prompt.get_span_text, row.prompt.evidence))) for row in rows]
    passage_counts = collections.Counter(passage for passages in passages_by_row for passage in passages)
    group_keys: list[Hashable] = []
    for row, passages in zip(rows, passages_by_row, strict=True):
        rare_passages = [passage for passage in passages if 2 * passage_counts[passage] <= len(rows)]
        if row.source_group:
            group_keys.append((row.source_group,))
        elif not rare_passages and _has_only_system_evidence(row):
            # A common system message is an instruction rather than a document, so it does not group rows.
            group_keys.append(row.prompt.messages)
        else:
            group_keys.append(max(rare_passages or passages, key=len, default="") or row.prompt.messages)
    return group_keys


def _has_only_system_evidence(row: Conversation) -> bool:
    evidence_indices = [span.message_index for span in row.prompt.evidence]
    return evidence_indices == [0] and row.prompt.messages[0].role == "system"
