"""Hashes of a model's weights and chat format. Checkpoints store the hash values, which must not change."""

import hashlib
import json
import math
import zlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from jaxsyn.checkpointing.tensor_files import StoredTensor
from jaxsyn.data.types import Prompt
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.tokenization.chat_format import ChatFormat

_HEX_DIGIT_COUNT = 16
_MAX_SAMPLED_ROWS = 16
_PROBE_TEXT = "A probe: 12.5%, naïve Київ.\n"


def compute_weights_fingerprint(tensors: Iterable[StoredTensor], rope_frequencies: Sequence[float]) -> str:
    """Returns a hash of `rope_frequencies` and of up to `_MAX_SAMPLED_ROWS` evenly spaced rows of each tensor."""
    rounded_frequencies = [f"{frequency:.5g}" for frequency in rope_frequencies]
    digest = hashlib.sha256(json.dumps(rounded_frequencies).encode())
    for tensor in tensors:
        row_stride = math.ceil(tensor.shape[0] / _MAX_SAMPLED_ROWS)
        sampled_rows = tensor.read_array()[::row_stride]
        digest.update(sampled_rows.astype("float32").tobytes())
    return digest.hexdigest()[:_HEX_DIGIT_COUNT]


def compute_content_hash(tensors: Iterable[StoredTensor], json_values: Sequence[Any]) -> str:
    """Returns a hash of `json_values` and of every byte of `tensors`."""
    with ThreadPoolExecutor() as executor:
        checksums = list(executor.map(_compute_checksum, tensors))
    serialized_content = json.dumps([*json_values, checksums], sort_keys=True)
    return hashlib.sha256(serialized_content.encode()).hexdigest()[:_HEX_DIGIT_COUNT]


def compute_chat_format_fingerprint(chat_format: ChatFormat) -> str:
    """Returns a hash of the token ids of a fixed prompt and completion."""
    prompt_ids = chat_format.encode_prompt(Prompt.from_text(_PROBE_TEXT))
    return compute_fingerprint(prompt_ids, chat_format.encode_answer(_PROBE_TEXT))


def _compute_checksum(tensor: StoredTensor) -> int:
    array = np.ascontiguousarray(tensor.read_array())
    return zlib.crc32(array.view(np.uint8).data)
