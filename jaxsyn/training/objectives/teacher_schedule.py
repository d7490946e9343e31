"""The order of the reference prompts, and their partition into generation batches.

A position counts the reference prompts that a run has consumed, across epochs. The order depends only on the seed:
each epoch permutes the prompts within consecutive chunks of `_SHUFFLE_CHUNK_SIZE`. A generation batch is a slice of the
first epoch's order, so every epoch needs only a few batches at a time.
"""

import bisect
import functools
from collections.abc import Sequence

import numpy as np

PromptIndices = tuple[int, ...]

_SHUFFLE_CHUNK_SIZE = 64
_RELEASE_0_1_GPU_CHUNK_SIZE = 256
_SECOND_BATCH_END_FACTOR = 8  # the second batch ends at this multiple of the first batch's size


class TeacherSchedule:
    """A mapping from positions to prompt indices, and from prompt indices to generation batches."""

    def __init__(
        self, prompt_count: int, *, seed: int, batch_size: int, first_batch_size: int, position_count: int
    ) -> None:
        """Computes the batch boundaries, which determine cache keys and so must not change between releases.

        Args:
            prompt_count: The number of reference prompts.
            seed: The seed of the order.
            batch_size: The maximum number of prompts in a batch; a multiple of `_SHUFFLE_CHUNK_SIZE`.
            first_batch_size: The number of prompts in the first batch, which the first step waits for.
            position_count: The number of positions in the run. Also a batch boundary, to skip unused prompts.
        """
        self._prompt_count = prompt_count
        self._seed = seed
        self.first_batch_size = min(first_batch_size, batch_size, prompt_count)
        second_batch_end = min(_SECOND_BATCH_END_FACTOR * self.first_batch_size, batch_size, prompt_count)
        boundaries = {*range(0, prompt_count, batch_size), self.first_batch_size, second_batch_end, prompt_count}
        self._boundaries = sorted(boundaries | {min(position_count, prompt_count)})
        self._release_0_1_boundaries = sorted(boundaries)
        self._get_batch_slice = functools.lru_cache(maxsize=16)(self._slice_first_epoch)

    def get_prompt_index(self, position: int) -> int:
        """Returns the index of the prompt at `position`."""
        epoch, epoch_offset = divmod(position, self._prompt_count)
        return self._shuffle_chunk(epoch_offset, epoch=epoch)[epoch_offset % _SHUFFLE_CHUNK_SIZE]

    def get_batch(self, prompt_index: int) -> PromptIndices:
        """Returns the generation batch that contains `prompt_index`."""
        return self._find_batch(prompt_index, self._boundaries)

    def list_release_0_1_batches(self, prompt_index: int) -> list[PromptIndices]:
        """Returns the batches that release 0.1 stored `prompt_index` in, on a CPU and on a GPU."""
        cpu_batch = self._find_batch(prompt_index, self._release_0_1_boundaries)
        return [cpu_batch, self._shuffle_chunk(prompt_index, chunk_size=_RELEASE_0_1_GPU_CHUNK_SIZE)]

    def _find_batch(self, prompt_index: int, boundaries: Sequence[int]) -> PromptIndices:
        chunk_start = prompt_index - prompt_index % _SHUFFLE_CHUNK_SIZE
        first_epoch_position = chunk_start + self._shuffle_chunk(prompt_index).index(prompt_index)
        end_index = bisect.bisect_right(boundaries, first_epoch_position)
        return self._get_batch_slice(boundaries[end_index - 1], boundaries[end_index])

    def _slice_first_epoch(self, start_position: int, end_position: int) -> PromptIndices:
        return tuple(map(self.get_prompt_index, range(start_position, end_position)))

    def _shuffle_chunk(
        self, epoch_offset: int, *, epoch: int = 0, chunk_size: int = _SHUFFLE_CHUNK_SIZE
    ) -> PromptIndices:
        """Returns the prompt indices of the chunk that contains `epoch_offset`, in the order of `epoch`."""
        chunk_index = epoch_offset // chunk_size
        start_index = chunk_index * chunk_size
        end_index = min(start_index + chunk_size, self._prompt_count)
        return _permute_range(start_index, end_index, (self._seed, epoch, chunk_index))


@functools.lru_cache(maxsize=32)
def _permute_range(start_index: int, end_index: int, seed: tuple[int, ...]) -> PromptIndices:
    permutation = np.random.default_rng(seed).permutation(end_index - start_index)
    return tuple((start_index + permutation).tolist())
