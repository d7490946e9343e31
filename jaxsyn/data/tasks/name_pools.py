"""The sources of first and last names: Faker, the names-dataset package, or a file."""

import functools
import random
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from jaxsyn.errors import UserError
from jaxsyn.records import sources, text_files
from jaxsyn.records.reader import read_records
from jaxsyn.records.record import Record, truncate_repr

_PAPER_POOL_SIZE = 50_000


class NamePool(NamedTuple):
    """Sorted, distinct first and last names, which are combined at random."""

    first_names: tuple[str, ...]
    last_names: tuple[str, ...]

    def sample_full_names(self, rng: random.Random, name_count: int) -> list[str]:
        """Returns `name_count` distinct full names. A first or last name repeats only if the pool is too small."""
        first_names, last_names = self
        if name_count <= min(len(first_names), len(last_names)):
            name_pairs = zip(rng.sample(first_names, name_count), rng.sample(last_names, name_count), strict=True)
            return [" ".join(name_pair) for name_pair in name_pairs]
        pair_indices = rng.sample(range(len(first_names) * len(last_names)), name_count)
        index_pairs = (divmod(pair_index, len(last_names)) for pair_index in pair_indices)
        return [f"{first_names[first_index]} {last_names[last_index]}" for first_index, last_index in index_pairs]


def load_name_pool(name_source: str | Path) -> NamePool:
    """Returns the names of `name_source`: "faker", "names-dataset" (as in SynTra), a .txt file or a table."""
    if str(name_source) == "faker":
        return load_faker_pool()
    if str(name_source) == "names-dataset":
        return _load_names_dataset_pool()
    return _read_name_file(name_source)


@functools.cache
def load_faker_pool() -> NamePool:
    """Returns Faker's en_US names."""
    from faker.providers.person.en_US import Provider

    return NamePool(_deduplicate_names(Provider.first_names), _deduplicate_names(Provider.last_names))


@functools.cache
def _load_names_dataset_pool() -> NamePool:
    try:
        from names_dataset import NameDataset
    except ImportError:
        raise UserError("the source names-dataset requires an extra: pip install 'jaxsyn[names]'") from None

    def load_most_common_names(*, is_first_name: bool) -> tuple[str, ...]:
        # First and last names are loaded separately, because each table uses about 1 GB of memory.
        dataset = NameDataset(load_first_names=is_first_name, load_last_names=not is_first_name)
        metadata_by_name = dataset.first_names if is_first_name else dataset.last_names
        ranked_names = sorted(
            (rank, name)
            for name, name_metadata in metadata_by_name.items()
            if (rank := name_metadata["rank"].get("US"))
        )
        valid_names = [name for _, name in ranked_names if len(name) > 1 and name.isalpha()]
        return _deduplicate_names(valid_names[:_PAPER_POOL_SIZE])

    return NamePool(load_most_common_names(is_first_name=True), load_most_common_names(is_first_name=False))


def _read_name_file(name_source: str | Path) -> NamePool:
    if str(name_source).lower().endswith(".txt"):
        file_path = sources.get_existing_path(name_source)
        numbered_lines = enumerate(text_files.read_lines(file_path), 1)
        records: Iterable[Record] = (
            Record({"name": line}, f"{file_path}:{line_number}") for line_number, line in numbered_lines if line.strip()
        )
    else:
        records = read_records(name_source)
    name_pairs = [_parse_name(record) for record in records]
    first_names = _deduplicate_names(first_name for first_name, _ in name_pairs)
    last_names = _deduplicate_names(last_name for _, last_name in name_pairs)
    return NamePool(first_names, last_names)


def _parse_name(record: Record) -> tuple[str, str]:
    """Returns the first and the last name of `record`, with normalized whitespace."""
    source_location = record.source_location
    first_name_column = record.find_column("first_name", "first")
    last_name_column = record.find_column("last_name", "last", "surname")
    if first_name_column and last_name_column:
        first_name = " ".join(record.get_text(first_name_column).split())
        last_name = " ".join(record.get_text(last_name_column).split())
    elif name_column := record.find_column("name", "full_name"):
        first_name, _, last_name = " ".join(record.get_text(name_column).split()).partition(" ")
        if not last_name:
            raise UserError(f"{source_location}: {truncate_repr(first_name)} is not a first and a last name")
    else:
        raise UserError(
            f"{source_location}: names require a 'name' column, or 'first_name' and 'last_name' columns; "
            f"the row has the columns {truncate_repr(list(record))}"
        )
    name_text = first_name + last_name
    if "," in name_text or (name_text and not name_text[0].isalpha()):
        full_name = truncate_repr(f"{first_name} {last_name}")
        raise UserError(f"{source_location}: write {full_name} as 'First Last', with no comma or number")
    return first_name, last_name


def _deduplicate_names(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(names) - {""}))
