"""Merges fine-tuned weights into the base model's tensors, one tensor at a time."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from jaxsyn.checkpointing.finetuned_weights import FinetunedWeights
from jaxsyn.checkpointing.model_files import ModelFiles
from jaxsyn.errors import UserError
from jaxsyn.exporting.shards import NamedTensors
from jaxsyn.models.adapters import Adapter
from jaxsyn.models.llama.config import (
    EMBEDDING_HF_NAME,
    EMBEDDING_PATH,
    OUTPUT_EMBEDDING_HF_NAME,
    OUTPUT_EMBEDDING_PATH,
    POSTFIX_PATH,
)

logger = logging.getLogger(__name__)

AVERAGED_ROW_COUNT = 256  # the number of rows that `compute_suppressed_token_row` averages

_FREQUENT_TOKEN_COUNT = 4096  # vocabularies are approximately sorted by frequency
_ROW_BLOCK_COUNT = 64  # limits the size of the float32 copy of the output embedding
_ROUNDING_ERROR_TOLERANCE = 0.1  # relative to the norm of the fine-tuning update; a larger error logs a warning


class MergedWeights:
    """The tensors of an exported model.

    With `dtype` "auto", fine-tuned tensors are float32 and frozen tensors keep the base model's dtype.

    Attributes:
        vocab_size: The number of embedding rows, including those of the postfix tokens.
        tie_word_embeddings: Whether the export omits the output embedding.
        serving_dtype: The dtype for config.json.
    """

    def __init__(
        self,
        model_files: ModelFiles,
        finetuned_weights: FinetunedWeights,
        postfix_token_ids: Sequence[int],
        *,
        dtype: str,
    ) -> None:
        self._model_files = model_files
        # Reading `model_files.tensors` may untie the embeddings, so it must precede `model_files.architecture`.
        self._base_tensors = model_files.tensors
        self._finetuned_weights = finetuned_weights
        self._postfix_token_ids = list(postfix_token_ids)
        self._dtype = dtype
        self._squared_update_norm = 0.0
        self._squared_rounding_error = 0.0
        # Some models, such as Qwen, have more rows than tokens, so the postfix tokens may need no new rows.
        self.vocab_size = max(model_files.architecture.vocab_size, max(postfix_token_ids, default=0) + 1)
        self.tie_word_embeddings = model_files.architecture.tie_word_embeddings and not postfix_token_ids
        self.serving_dtype = get_serving_dtype(model_files, finetuned_weights.adapter, dtype)

    def iter_tensors(self) -> NamedTensors:
        """Yields each tensor with its Hugging Face name. Logs a warning if rounding to `dtype` is significant."""
        architecture = self._model_files.architecture
        for parameter_path, parameter_spec in architecture.get_parameter_specs().items():
            if self._postfix_token_ids and parameter_path in (EMBEDDING_PATH, OUTPUT_EMBEDDING_PATH):
                continue
            merge_layer = self._finetuned_weights.adapter.create_merge_function(
                architecture, parameter_path, self._finetuned_weights.read_parameter
            )
            for layer_index, tensor in enumerate(self._base_tensors[parameter_path]):
                hf_name = parameter_spec.get_hf_name(layer_index)
                base_weight = tensor.read_array()
                if merge_layer:
                    yield hf_name, self._cast_merged_weight(hf_name, merge_layer(layer_index, base_weight), base_weight)
                else:
                    yield hf_name, self._cast_weight(hf_name, base_weight)
        if self._postfix_token_ids:
            yield from self._iter_extended_embeddings()
        if self._squared_rounding_error > _ROUNDING_ERROR_TOLERANCE**2 * self._squared_update_norm:
            logger.warning(
                "Rounding to %s introduces an error of %.0f%% of the fine-tuning update. Omit --dtype to avoid it.",
                self._dtype,
                100 * math.sqrt(self._squared_rounding_error / self._squared_update_norm),
            )

    def _iter_extended_embeddings(self) -> NamedTensors:
        """Yields the input and output embeddings with postfix rows, untied so no postfix vector is an output row."""
        postfix = self._finetuned_weights.read_params(self._model_files)[POSTFIX_PATH]
        input_embedding = self._base_tensors[EMBEDDING_PATH][0].read_array()
        extended_embedding = self._extend_embedding(input_embedding, postfix, np.float32)
        extended_embedding = self._cast_weight(EMBEDDING_HF_NAME, extended_embedding)
        yield EMBEDDING_HF_NAME, extended_embedding

        [output_tensor] = self._base_tensors.get(OUTPUT_EMBEDDING_PATH, self._base_tensors[EMBEDDING_PATH])
        output_embedding = output_tensor.read_array()
        suppressed_row = compute_suppressed_token_row(output_embedding[: self._postfix_token_ids[0]])
        extended_embedding = self._extend_embedding(output_embedding, suppressed_row, output_embedding.dtype)
        # The slice also covers tokens that are in the base model's tokenizer but have no row in `output_embedding`.
        extended_embedding[len(output_embedding) :] = suppressed_row
        yield OUTPUT_EMBEDDING_HF_NAME, self._cast_weight(OUTPUT_EMBEDDING_HF_NAME, extended_embedding)

    def _extend_embedding(self, embedding: np.ndarray, postfix_rows: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
        """Returns `embedding` zero-padded to (vocab_size, hidden_size), with `postfix_rows` at the postfix ids."""
        extended_embedding = np.zeros((self.vocab_size, embedding.shape[1]), dtype)
        extended_embedding[: len(embedding)] = embedding
        extended_embedding[self._postfix_token_ids] = postfix_rows
        return extended_embedding

    def _cast_weight(self, hf_name: str, weight: np.ndarray) -> np.ndarray:
        if self._dtype in ("auto", weight.dtype.name):
            return weight
        with np.errstate(over="ignore"):
            rounded_weight = weight.astype(self._dtype)
        if not np.isfinite(rounded_weight).all():
            raise UserError(f"{hf_name} has values outside the range of {self._dtype}: choose another --dtype")
        return rounded_weight

    def _cast_merged_weight(self, hf_name: str, merged_weight: np.ndarray, base_weight: np.ndarray) -> np.ndarray:
        """Casts `merged_weight`, and accumulates the squared norms of its update and of its rounding error."""
        rounded_weight = self._cast_weight(hf_name, merged_weight)
        if rounded_weight is merged_weight:
            return rounded_weight
        if squared_update_norm := _compute_squared_distance(merged_weight, base_weight):
            self._squared_update_norm += squared_update_norm
            self._squared_rounding_error += _compute_squared_distance(merged_weight, rounded_weight)
        return rounded_weight


def get_base_dtype(model_files: ModelFiles) -> str:
    """Returns the dtype in which the base model is stored."""
    return model_files.tensors[EMBEDDING_PATH][0].dtype.name


def get_serving_dtype(model_files: ModelFiles, adapter: Adapter, dtype: str) -> str:
    """Returns the dtype to load the export in. `dtype` "auto" means float32, unless `adapter.tolerates_rounding`."""
    if dtype != "auto":
        return dtype
    return get_base_dtype(model_files) if adapter.tolerates_rounding else "float32"


def compute_suppressed_token_row(output_embedding: np.ndarray) -> np.ndarray:
    """Returns an output embedding row for a token that must not be generated.

    Without a bias no row has a logit of -inf, and a zero row has a logit of 0, which is often near the maximum. The
    logit of a mean of rows is the mean of their logits. So for any input and temperature, the token's probability is
    at most the geometric mean of the averaged rows' probabilities, and its logit is at most their maximum logit.

    Args:
        output_embedding: The rows of the existing tokens, with shape (token_count, hidden_size).

    Returns:
        The float32 mean, with shape (hidden_size,), of the `AVERAGED_ROW_COUNT` rows that are least similar to the
        rows of frequent tokens.
    """
    frequent_token_mean = output_embedding[:_FREQUENT_TOKEN_COUNT].mean(axis=0, dtype=np.float32)
    frequency_direction = frequent_token_mean - output_embedding.mean(axis=0, dtype=np.float32)
    row_blocks = np.array_split(output_embedding, _ROW_BLOCK_COUNT)
    similarities = np.concatenate([row_block.astype(np.float32) @ frequency_direction for row_block in row_blocks])
    row_indices = np.argsort(similarities)[:AVERAGED_ROW_COUNT]
    return output_embedding[row_indices].mean(axis=0, dtype=np.float32)


def _compute_squared_distance(float32_array: np.ndarray, reference_array: np.ndarray) -> float:
    return float(np.square(float32_array - reference_array.astype(np.float32)).sum())
