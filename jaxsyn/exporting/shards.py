"""Writes a stream of tensors as safetensors files, with at most one shard in memory."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from jaxsyn.storage import atomic_write

MAX_SHARD_BYTES = 2 * 10**9

NamedTensors = Iterable[tuple[str, np.ndarray]]


def write_safetensors(output_path: Path, tensors: NamedTensors) -> None:
    """Writes `tensors` to `output_path` with the default permissions. Raises `OSError` if the write fails."""
    import safetensors.numpy

    output_path.touch()
    default_mode = output_path.stat().st_mode
    contiguous_tensors = {tensor_name: np.ascontiguousarray(tensor) for tensor_name, tensor in tensors}
    try:
        safetensors.numpy.save_file(contiguous_tensors, output_path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    output_path.chmod(default_mode)  # safetensors sets mode 0600, which a server under another account cannot read


def write_shards(output_directory: Path, tensors: NamedTensors) -> None:
    """Writes model.safetensors, or numbered shards and their index if `tensors` exceed `MAX_SHARD_BYTES`."""
    # The final file names include the shard count, which is unknown until `tensors` is exhausted.
    tensor_names_by_path: dict[Path, list[str]] = {}
    total_bytes = 0
    for shard_index, shard in enumerate(_group_into_shards(tensors)):
        temporary_path = output_directory / str(shard_index)
        write_safetensors(temporary_path, shard.items())
        tensor_names_by_path[temporary_path] = list(shard)
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # frees the tensors before the next shard is built
    shard_count = len(tensor_names_by_path)
    if shard_count == 1:
        temporary_path.rename(output_directory / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for shard_number, (temporary_path, tensor_names) in enumerate(tensor_names_by_path.items(), start=1):
        file_name = f"model-{shard_number:05d}-of-{shard_count:05d}.safetensors"
        temporary_path.rename(output_directory / file_name)
        weight_map |= dict.fromkeys(tensor_names, file_name)
    index_content = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    atomic_write.write_json(output_directory / "model.safetensors.index.json", index_content)


def _group_into_shards(tensors: NamedTensors) -> Iterator[dict[str, np.ndarray]]:
    """Yields at least one shard. A shard exceeds `MAX_SHARD_BYTES` only if it has a single tensor."""
    shard: dict[str, np.ndarray] = {}
    shard_bytes = 0
    for tensor_name, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > MAX_SHARD_BYTES:
            yield shard
            shard = {}
            shard_bytes = 0
        shard[tensor_name] = tensor
        shard_bytes += tensor.nbytes
    yield shard
