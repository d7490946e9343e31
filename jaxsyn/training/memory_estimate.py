"""Estimates of the memory that training uses on each device. Imports no JAX."""

import dataclasses
import math

from jaxsyn.config.constants import PROJECTIONS
from jaxsyn.config.schema import MeshConfig, ModelConfig
from jaxsyn.data import packing
from jaxsyn.data.path_packing import MAX_PADDING_FACTOR
from jaxsyn.models import memory, parameter_spec
from jaxsyn.models.adapters import Adapter
from jaxsyn.models.llama.config import LlamaConfig
from jaxsyn.runtime.backend import GB, MAX_SAVED_ATTENTION_LENGTH, BackendConfig, get_item_size
from jaxsyn.runtime.partitioning import MeshShape

MAX_CACHED_TEACHER_BATCHES = 3  # enough for the hidden states of a small reference set to be computed only once
_USABLE_MEMORY_FRACTION = 0.95  # the remainder is reserved for fragmentation and library workspaces
_BYTES_PER_TRAINABLE_VALUE = 4 * 4  # the float32 parameter, its gradient and Adam's two moments
_BYTES_PER_LOGIT = 3 * 4  # three float32 arrays in the loss
_LAYER_GRADIENT_BYTES_PER_VALUE = 6  # a float32 and a bfloat16 copy
_REWARD_MODEL_BYTES = 3 * GB // 2  # an allowance for the weights and activations of a base-size encoder
_CAUSAL_ATTENTION_FRACTION = 0.6  # the fraction of the attention matrix that the blocked kernel computes


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingWorkload:
    """The properties of a training run that determine its memory use.

    Attributes:
        architecture: The dimensions of the base model.
        adapter: The fine-tuning method.
        model: The requested dtype and quantization.
        max_sequence_length: The number of tokens in the longest example.
        has_reference_model: Whether the objective also runs the model with its initial weights.
        mesh: The mesh axes that the user has fixed.
        batch_size: The number of examples in a step.
        micro_batch_tokens: The tokens per device in a micro-batch, or None to select them automatically.
        reference_tokens: The maximum length of a teacher completion.
        has_contrastive_teacher: Whether the teacher uses context-aware decoding, which doubles its hidden states.
        sample_count: The number of sampled completions that share a prompt's row; 1 except in GRPO.
        has_generation_copy: Whether fully tuned weights are copied for sampling while a reference model is loaded.
    """

    architecture: LlamaConfig
    adapter: Adapter
    model: ModelConfig
    max_sequence_length: int
    has_reference_model: bool
    mesh: MeshConfig = dataclasses.field(default_factory=MeshConfig)
    batch_size: int = 4
    micro_batch_tokens: int | None = None
    reference_tokens: int = 32
    has_contrastive_teacher: bool = False
    sample_count: int = 1
    has_generation_copy: bool = False

    @property
    def padded_sequence_length(self) -> int:
        """The bucket length that the longest example is padded to."""
        return packing.round_up_to_bucket(self.max_sequence_length, buckets_per_octave=8)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    """A mesh and micro-batch size with their estimated memory use. Token and byte counts are per device.

    Attributes:
        dtype: The compute dtype.
        mesh_shape: The sizes of the data, fsdp and tensor axes.
        micro_batch_tokens: The number of tokens that a micro-batch is filled to.
        peak_tokens: `micro_batch_tokens`, or the longest example's padded length if that is greater.
        remat_token_threshold: The micro-batch size above which layers are rematerialized in the backward pass.
        frozen_bytes: The size of the frozen weights.
        trainable_bytes: The size of the trainable parameters, their gradients and Adam's moments.
        activation_bytes: The size of the activations, logits and gathered weights, plus `teacher_bytes`.
        teacher_bytes: The size of the teacher's hidden states, or of GRPO's judge.
        available_bytes: The usable device memory.
    """

    dtype: str
    mesh_shape: MeshShape
    micro_batch_tokens: int
    peak_tokens: int
    remat_token_threshold: float
    frozen_bytes: int
    trainable_bytes: int
    activation_bytes: int
    teacher_bytes: int
    available_bytes: int

    @property
    def uses_remat(self) -> bool:
        """Whether the largest micro-batch rematerializes its layers."""
        return self.remat_token_threshold < self.peak_tokens

    @property
    def total_bytes(self) -> int:
        """The estimated peak memory use."""
        return self.frozen_bytes + self.trainable_bytes + self.activation_bytes

    @property
    def is_feasible(self) -> bool:
        """Whether `total_bytes` is within `available_bytes`."""
        return self.total_bytes <= self.available_bytes

    def format_breakdown(self) -> str:
        """Returns the components of `total_bytes` in gigabytes."""
        return (
            f"frozen weights {self.frozen_bytes / GB:.1f}, "
            f"trainable weights and optimizer state {self.trainable_bytes / GB:.1f}, "
            f"activations {self.activation_bytes / GB:.1f}"
        )


def estimate_memory(
    workload: TrainingWorkload,
    backend: BackendConfig,
    mesh_shape: MeshShape,
    *,
    micro_batch_tokens: int,
    uses_remat: bool,
) -> MemoryPlan:
    """Estimates the memory use of `workload` on one device of `backend`.

    Args:
        workload: The training run.
        backend: The devices.
        mesh_shape: The sizes of the data, fsdp and tensor axes.
        micro_batch_tokens: The tokens per device in a micro-batch.
        uses_remat: Whether the backward pass rematerializes each layer instead of reading saved activations.
    """
    architecture = workload.architecture
    dtype = backend.resolve_dtype(workload.model.dtype)
    frozen_bytes = 0
    if workload.has_reference_model or not workload.adapter.trains_base_weights:
        frozen_bytes = memory.estimate_weight_bytes(architecture, dtype, workload.model.quantization, mesh_shape)
    if workload.has_generation_copy:
        frozen_bytes *= 2
    trainable_specs = workload.adapter.get_trainable_specs(architecture)
    trainable_value_count = parameter_spec.count_values_per_device(trainable_specs, mesh_shape)

    peak_tokens = max(micro_batch_tokens, workload.padded_sequence_length)
    if backend.supports_flash_attention(architecture.head_dim, dtype):
        estimate_activation_bytes = _estimate_flash_activation_bytes
    else:
        estimate_activation_bytes = _estimate_blocked_activation_bytes
    activation_bytes = estimate_activation_bytes(
        workload, backend, mesh_shape, token_count=peak_tokens, uses_remat=uses_remat
    )
    teacher_bytes = _estimate_teacher_bytes(workload, backend, mesh_shape)
    return MemoryPlan(
        dtype=dtype,
        mesh_shape=mesh_shape,
        micro_batch_tokens=micro_batch_tokens,
        peak_tokens=peak_tokens,
        remat_token_threshold=0 if uses_remat else math.inf,
        frozen_bytes=frozen_bytes,
        trainable_bytes=_BYTES_PER_TRAINABLE_VALUE * trainable_value_count,
        activation_bytes=int(activation_bytes + teacher_bytes),
        teacher_bytes=teacher_bytes,
        available_bytes=int(_USABLE_MEMORY_FRACTION * backend.memory_bytes),
    )


def _estimate_teacher_bytes(workload: TrainingWorkload, backend: BackendConfig, mesh_shape: MeshShape) -> int:
    """Returns the bytes of the teacher's cached hidden states and of their copies, or of GRPO's judge."""
    if workload.sample_count > 1:
        return _REWARD_MODEL_BYTES
    if not workload.has_reference_model:
        return 0
    data_size, fsdp_size, _ = mesh_shape
    completion_length = min(workload.reference_tokens, workload.padded_sequence_length)
    table_length = backend.get_teacher_batch_size(workload.reference_tokens) * completion_length
    token_count = MAX_CACHED_TEACHER_BATCHES * packing.round_up_to_bucket(table_length, buckets_per_octave=1)
    token_count += math.ceil(workload.batch_size / (data_size * fsdp_size)) * workload.padded_sequence_length
    item_size = get_item_size(backend.resolve_dtype(workload.model.dtype))
    variant_count = 2 if workload.has_contrastive_teacher else 1
    return variant_count * token_count * workload.architecture.hidden_size * item_size


def _estimate_flash_activation_bytes(
    workload: TrainingWorkload, backend: BackendConfig, mesh_shape: MeshShape, *, token_count: int, uses_remat: bool
) -> float:
    """Returns the temporary bytes of a micro-batch of `token_count` tokens in bfloat16 with flash attention."""
    architecture = workload.architecture
    _, fsdp_size, tensor_size = mesh_shape
    trains_base_weights = workload.adapter.trains_base_weights

    # The attention output is saved with path padding, which reaches MAX_PADDING_FACTOR only with several sequences.
    has_several_sequences = token_count > workload.max_sequence_length or workload.has_reference_model
    # Each sample of a prompt has its own path, which repeats the prompt.
    sample_path_factor = workload.sample_count * workload.max_sequence_length / token_count
    padding_factor = max(MAX_PADDING_FACTOR, sample_path_factor) if has_several_sequences else 1
    saved_value_count: float = _count_saved_projection_outputs(architecture)
    saved_value_count += padding_factor * architecture.num_attention_heads * architecture.head_dim
    residual_bytes = 2 * architecture.hidden_size
    layer_bytes = 2 * saved_value_count / tensor_size + 2 * residual_bytes
    saved_bytes = architecture.num_hidden_layers * (residual_bytes if uses_remat else layer_bytes)
    backward_bytes = 2 * layer_bytes  # the temporary buffers of the layer that is being differentiated
    logits_bytes = _BYTES_PER_LOGIT * backend.loss_chunk_size * architecture.vocab_size

    # A layer's weights are copied to dequantize, gather or cast them. Full fine-tuning adds their gradients.
    copies_embedding = trains_base_weights or fsdp_size > 1
    weight_bytes = 0.0
    if copies_embedding or workload.model.quantization != "none":
        copied_value_count = _count_layer_weights(architecture)
        if copies_embedding:
            copied_value_count += architecture.vocab_size * architecture.hidden_size
        gradient_bytes = _LAYER_GRADIENT_BYTES_PER_VALUE if trains_base_weights else 0
        weight_bytes = copied_value_count * (2 + gradient_bytes) / tensor_size
    return token_count * (saved_bytes + backward_bytes) + logits_bytes + weight_bytes


def _estimate_blocked_activation_bytes(
    workload: TrainingWorkload, backend: BackendConfig, mesh_shape: MeshShape, *, token_count: int, uses_remat: bool
) -> float:
    """Returns the temporary bytes of a micro-batch of `token_count` tokens with blocked attention."""
    architecture = workload.architecture
    _, _, tensor_size = mesh_shape
    item_size = get_item_size(backend.resolve_dtype(workload.model.dtype))
    row_length = max(min(token_count, backend.row_tokens), workload.padded_sequence_length)

    # Per token, a layer saves its projection outputs, the float32 residual stream twice, and attention's output and
    # probabilities. Rows above MAX_SAVED_ATTENTION_LENGTH recompute the probabilities.
    residual_bytes = 4 * architecture.hidden_size
    head_bytes = item_size * architecture.num_attention_heads / tensor_size
    layer_bytes = item_size * _count_saved_projection_outputs(architecture) / tensor_size + 2 * residual_bytes
    layer_bytes += head_bytes * (architecture.head_dim + _CAUSAL_ATTENTION_FRACTION * row_length)
    recomputed_bytes = head_bytes * _CAUSAL_ATTENTION_FRACTION * max(row_length - MAX_SAVED_ATTENTION_LENGTH, 0)
    saved_bytes = architecture.num_hidden_layers * (residual_bytes if uses_remat else layer_bytes - recomputed_bytes)
    mask_bytes = 3 * row_length
    backward_bytes = backend.live_layer_count * layer_bytes + mask_bytes
    logits_bytes = _BYTES_PER_LOGIT * architecture.vocab_size * backend.loss_chunk_size * (token_count // row_length)

    # A layer's weights and the output embedding are gathered or cast. Full fine-tuning adds their gradients.
    copied_value_count = _count_layer_weights(architecture) + architecture.vocab_size * architecture.hidden_size
    gradient_bytes = _LAYER_GRADIENT_BYTES_PER_VALUE if workload.adapter.trains_base_weights else 0
    weight_bytes = copied_value_count * (item_size + gradient_bytes) / tensor_size
    return backend.activation_copy_count * (token_count * (saved_bytes + backward_bytes) + logits_bytes + weight_bytes)


def _count_saved_projection_outputs(architecture: LlamaConfig) -> int:
    """Returns the values per token in a layer's queries, keys, values, and MLP gate and up projections."""
    attention_size = (architecture.num_attention_heads + 2 * architecture.num_key_value_heads) * architecture.head_dim
    return attention_size + 2 * architecture.intermediate_size


def _count_layer_weights(architecture: LlamaConfig) -> int:
    return sum(math.prod(architecture.get_projection_shape(projection_name)) for projection_name in PROJECTIONS)
