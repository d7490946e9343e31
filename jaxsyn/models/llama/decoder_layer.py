"""One decoder layer of the Llama family. Dimension names are those of `kernels.interface`."""

import itertools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, Float

from jaxsyn.kernels.interface import Kernels, WindowSize
from jaxsyn.kernels.quantization import QuantizedArray
from jaxsyn.models import layers
from jaxsyn.models.layers import Attention, LoRALinear, RMSNorm, RopeTables
from jaxsyn.models.llama.config import FUSED_PROJECTIONS, ROW_PARALLEL_PROJECTIONS, LlamaConfig
from jaxsyn.runtime import sharding
from jaxsyn.runtime.partitioning import BATCH_AXES


class LlamaDecoderLayer(nn.Module):
    """Pre-norm self-attention and a SwiGLU MLP. The attributes are those of `LlamaModel`.

    Submodule names are parts of the checkpoint's parameter paths, and determine the dropout PRNG streams.
    """

    config: LlamaConfig
    dtype: Any
    mesh: Mesh
    kernels: Kernels
    lora_scale: float
    lora_dropout: float

    @nn.compact
    def __call__(
        self,
        hidden_states: Float[Array, "B T D"],
        layer_index: Any,
        window_size: WindowSize,
        rope_tables: RopeTables,
        attention: Attention,
    ) -> tuple[Float[Array, "B T D"], tuple[Array, Array]]:
        """Returns the updated residual stream, and the keys and values that `attention` returns."""
        batch_shape = hidden_states.shape[:2]
        attention_inputs = self._apply_norm("input_layernorm", hidden_states)
        queries, keys, values = (
            outputs.reshape(*batch_shape, -1, self.config.head_dim)
            for outputs in self._apply_projection_group("qkv_proj", attention_inputs)
        )
        if self.config.has_qk_norm:
            queries = self._apply_norm("q_norm", queries)
            keys = self._apply_norm("k_norm", keys)
        queries = layers.apply_rope(queries, rope_tables).astype(self.dtype)
        keys = layers.apply_rope(keys, rope_tables).astype(self.dtype)
        attention_outputs, keys_values = attention(queries, keys, values, layer_index, window_size)
        hidden_states += self._apply_projection("o_proj", attention_outputs.reshape(*batch_shape, -1))
        hidden_states = sharding.constrain_sharding(hidden_states, self.mesh, BATCH_AXES)
        hidden_states = self.kernels.save_activation(hidden_states)

        mlp_inputs = self._apply_norm("post_attention_layernorm", hidden_states)
        gate_outputs, up_outputs = self._apply_projection_group("gate_up_proj", mlp_inputs)
        hidden_states += self._apply_projection("down_proj", nn.silu(gate_outputs.astype(jnp.float32)) * up_outputs)
        return sharding.constrain_sharding(hidden_states, self.mesh, BATCH_AXES), keys_values

    @nn.nowrap
    def _apply_norm(self, module_name: str, inputs: Array) -> Array:
        return RMSNorm(self.config.rms_norm_eps, self.dtype, self.kernels, name=module_name)(inputs)

    @nn.nowrap
    def _apply_projection(self, projection_name: str, inputs: Array, fused_outputs: Array | None = None) -> Array:
        linear_layer = LoRALinear(self.kernels, self.lora_scale, self.lora_dropout, name=projection_name)
        outputs = linear_layer(inputs.astype(self.dtype), fused_outputs)
        # With the batch dimension constrained, FSDP all-gathers the weight and not the activations.
        feature_axis = None if projection_name in ROW_PARALLEL_PROJECTIONS else "tensor"
        return sharding.constrain_sharding(outputs, self.mesh, BATCH_AXES, None, feature_axis)

    @nn.nowrap
    def _apply_projection_group(self, fused_name: str, inputs: Array) -> list[Array]:
        """Returns the outputs of `FUSED_PROJECTIONS[fused_name]`, which are saved for the backward pass."""
        params = self.variables["params"]
        projection_names = FUSED_PROJECTIONS[fused_name]
        output_weight = params["o_proj"]["weight"]
        is_fp8 = isinstance(output_weight, QuantizedArray) and output_weight.mode == "fp8"

        def save_outputs(outputs: Array) -> Array:
            outputs = outputs.astype(self.dtype)
            return outputs if is_fp8 else self.kernels.save_activation(outputs)  # fp8 saves its unscaled product

        if fused_name not in params:
            return [
                save_outputs(self._apply_projection(projection_name, inputs)) for projection_name in projection_names
            ]
        fused_outputs = self._apply_projection(fused_name, inputs)
        split_indices = list(
            itertools.accumulate(
                self.config.get_projection_shape(projection_name)[0] for projection_name in projection_names[:-1]
            )
        )
        # Without a bias or LoRA, the slices need not be copied.
        if not any(projection_name in params for projection_name in projection_names):
            return jnp.split(save_outputs(fused_outputs), split_indices, axis=-1)
        output_slices = jnp.split(fused_outputs, split_indices, axis=-1)
        return [
            save_outputs(
                self._apply_projection(projection_name, inputs, output_slice)
                if projection_name in params
                else output_slice
            )
            for projection_name, output_slice in zip(projection_names, output_slices, strict=True)
        ]
