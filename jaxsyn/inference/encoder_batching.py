"""Grouping of an encoder's inputs into batches with few distinct shapes. This module does not import JAX."""

from collections.abc import Iterator, Sequence

from jaxsyn.data.packing import round_up_to_bucket

_MIN_FINE_BUCKET_SEQUENCE_COUNT = 64  # for fewer sequences, more shapes cost more time than the padding that they save


def plan_batches(
    lengths: Sequence[int], *, batch_tokens: int, is_padding_expensive: bool
) -> Iterator[tuple[list[int], tuple[int, int]]]:
    """Yields the sequence indices and the shape (row_count, row_length) of each batch, longest sequences first.

    Args:
        lengths: The number of tokens of each sequence.
        batch_tokens: The maximum size of a batch with several rows, including its padding.
        is_padding_expensive: If false, each row length is a power of two and has one shape. If true, row lengths are 16
            or 32 tokens apart up to 256 tokens, and sequences run alone if their batch would be mostly padding.
    """
    if not is_padding_expensive:
        bucket_options = {"buckets_per_octave": 1, "min_step": 128}
    elif len(lengths) < _MIN_FINE_BUCKET_SEQUENCE_COUNT:
        bucket_options = {"buckets_per_octave": 4, "min_step": 32}
    else:
        bucket_options = {"buckets_per_octave": 8, "min_step": 16}
    sorted_indices = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start_index = 0
    while start_index < len(sorted_indices):
        row_length = round_up_to_bucket(lengths[sorted_indices[start_index]], **bucket_options)
        row_count = max(batch_tokens // row_length, 1)
        indices = sorted_indices[start_index : start_index + row_count]
        unbatched_token_count = sum(round_up_to_bucket(lengths[index], **bucket_options) for index in indices)
        if is_padding_expensive and 2 * unbatched_token_count <= row_count * row_length:
            row_count = 1
        yield indices[:row_count], (row_count, row_length)
        start_index += row_count
