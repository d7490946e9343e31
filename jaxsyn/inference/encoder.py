"""Loading of a DeBERTa or ModernBERT classifier, and batched classification on one local device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxsyn.checkpointing.encoder_files import EncoderFiles
from jaxsyn.checkpointing.pretrained import WeightLoader
from jaxsyn.errors import UserError
from jaxsyn.inference.encoder_batching import plan_batches
from jaxsyn.inference.engine import release_idle_caches
from jaxsyn.kernels.selection import select_kernels
from jaxsyn.models.deberta.config import DebertaConfig
from jaxsyn.models.deberta.modeling import DebertaModel
from jaxsyn.models.encoder import EncoderModel, apply_encoder, compute_encoder_constants, make_encoder_batch
from jaxsyn.models.encoder_config import HeadType
from jaxsyn.models.modernbert.modeling import ModernBertModel
from jaxsyn.runtime import compilation, initialization
from jaxsyn.runtime.backend import BackendConfig
from jaxsyn.runtime.partitioning import MESH_AXES
from jaxsyn.runtime.sharding import Params

TokenIdLists = Sequence[Sequence[int]]


@dataclasses.dataclass(frozen=True, eq=False)
class Encoder:
    """A classifier on one device. `dataclasses.replace(encoder, params=...)` shares the compiled programs.

    Attributes:
        name: The Hub id or the directory of the model.
        tokenizer: The Hugging Face fast tokenizer.
        model: The Flax module, which `models.encoder.apply_encoder` runs and differentiates.
        params: The parameters by path. They must not be modified in place.
        backend: The properties of the device, which determine the batch size.
    """

    name: str
    tokenizer: Any
    model: EncoderModel
    params: Params = dataclasses.field(repr=False)
    backend: BackendConfig

    @property
    def id2label(self) -> dict[int, str]:
        """The name of each class."""
        return dict(enumerate(self.model.config.labels))

    @property
    def max_input_tokens(self) -> int:
        """The maximum length of a sequence, including its special tokens."""
        return self.model.config.max_position_embeddings

    def classify_sequences(
        self, token_id_lists: TokenIdLists, token_type_lists: TokenIdLists | None = None
    ) -> np.ndarray:
        """Returns the float32 logits of each sequence, with shape (sequence_count, label_count).

        Args:
            token_id_lists: The sequences with their special tokens, each of 1 to `max_input_tokens` tokens.
            token_type_lists: The type of each token; None for type 0. Most models ignore token types.

        Raises:
            UserError: If a logit is not finite.
        """
        logits = self._compute_logits("sequence", token_id_lists, token_type_lists)
        return np.array(logits, np.float32).reshape(len(token_id_lists), len(self.id2label))

    def classify_tokens(
        self, token_id_lists: TokenIdLists, token_type_lists: TokenIdLists | None = None
    ) -> list[np.ndarray]:
        """Returns float32 logits of shape (length, label_count) for each sequence. See `classify_sequences`."""
        return self._compute_logits("token", token_id_lists, token_type_lists)

    @functools.cached_property
    def _constants(self) -> Any:
        return _jit_with_static_model(compute_encoder_constants)(self.model, self.params)

    def _compute_logits(
        self, head: HeadType, token_id_lists: TokenIdLists, token_type_lists: TokenIdLists | None
    ) -> list[np.ndarray]:
        self._validate_inputs(head, token_id_lists)
        if not self.backend.has_shared_memory:
            release_idle_caches()  # a language model's key-value cache may fill the device
        lengths = [len(token_ids) for token_ids in token_id_lists]
        logits_by_index = {}
        is_padding_expensive = self.model.kernels.is_padding_expensive
        batches = plan_batches(
            lengths, batch_tokens=self.backend.device_tokens, is_padding_expensive=is_padding_expensive
        )
        for sequence_indices, batch_shape in batches:
            batch = make_encoder_batch(
                [token_id_lists[index] for index in sequence_indices],
                batch_shape,
                None if token_type_lists is None else [token_type_lists[index] for index in sequence_indices],
            )
            batch_logits = _jit_with_static_model(apply_encoder)(self.model, self.params, batch, self._constants)
            for index, row_logits in zip(sequence_indices, np.asarray(batch_logits), strict=False):
                logits_by_index[index] = np.array(row_logits[: lengths[index]] if head == "token" else row_logits)
                if not np.isfinite(logits_by_index[index]).all():
                    raise UserError(
                        f"the logits of {self.name} are not finite with dtype={self.model.dtype}: its weights may be "
                        "damaged. Download it again, or select another model."
                    )
        return [logits_by_index[index] for index in range(len(lengths))]

    def _validate_inputs(self, head: HeadType, token_id_lists: TokenIdLists) -> None:
        config = self.model.config
        if head != config.head:
            raise ValueError(f"classify_{head}s requires head={head!r}, but the encoder has head={config.head!r}")
        for index, token_ids in enumerate(token_id_lists):
            if not 1 <= len(token_ids) <= self.max_input_tokens:
                raise ValueError(
                    f"token_id_lists[{index}] has {len(token_ids)} tokens, but must have 1 to {self.max_input_tokens}"
                )
            if min(token_ids) < 0 or max(token_ids) >= config.vocab_size:
                raise UserError(
                    f"token_id_lists[{index}] has an id outside vocab_size={config.vocab_size} of {self.name}: use "
                    "the tokenizer that the model was trained with"
                )


def load_encoder(
    model_name: str, head: HeadType, *, dtype: str = "auto", backend: BackendConfig | None = None
) -> Encoder:
    """Loads a DeBERTa-v2, DeBERTa-v3 or ModernBERT classifier on the first local device, without PyTorch.

    Neither loading nor classification runs a collective, so any process of a multi-host job may do either alone.

    Args:
        model_name: A Hub id or a directory.
        head: Whether the model classifies sequences or tokens.
        dtype: The compute dtype: "float32", "bfloat16", or "auto". "auto" selects bfloat16 for a sequence head on a
            device that supports it natively, and otherwise float32.
        backend: The properties of the device. The default is the local backend.

    Raises:
        UserError: If the model is neither cached nor downloadable, is of another family, or has no trained `head`.
    """
    return create_encoder(EncoderFiles(model_name, head), dtype=dtype, backend=backend)


def create_encoder(
    encoder_files: EncoderFiles, *, dtype: str = "auto", backend: BackendConfig | None = None
) -> Encoder:
    """Implements `load_encoder` for a caller that has already opened `encoder_files`."""
    config = encoder_files.architecture
    backend = dataclasses.replace(backend or initialization.initialize_backend(), device_count=1)
    # In bfloat16, the probabilities of a few of ModernBERT's tokens change by more than 0.1, as in transformers.
    dtype = "float32" if dtype == "auto" and config.head == "token" else backend.resolve_dtype(dtype)
    mesh = Mesh(np.array(jax.local_devices()[:1]).reshape(1, 1, 1), MESH_AXES)
    kernels = select_kernels(backend, head_dim=config.head_dim, dtype=dtype)
    model_class: type[EncoderModel] = DebertaModel if isinstance(config, DebertaConfig) else ModernBertModel
    weight_loader = WeightLoader(encoder_files, dtype, mesh, kernels=kernels)
    release_idle_caches()
    pending_params = compilation.submit_background_task(weight_loader.load_params)
    tokenizer = encoder_files.load_tokenizer()
    return Encoder(
        encoder_files.name, tokenizer, model_class(config, dtype, mesh, kernels), pending_params.result(), backend
    )


@functools.cache
def _jit_with_static_model(function: Any) -> Any:
    return compilation.jit(function, static_argnames="model")
