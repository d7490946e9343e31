"""Per-device parameter sizes, and the mesh for generation."""

import pytest

from jaxsyn.errors import UserError
from jaxsyn.models.llama.config import LlamaConfig
from jaxsyn.models.memory import select_generation_mesh
from jaxsyn.models.parameter_spec import count_values_per_device
from jaxsyn.runtime.backend import GB, create_cpu_backend
from jaxsyn.runtime.partitioning import resolve_mesh_axes

LLAMA_8B = LlamaConfig.from_hf_config(
    {
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
)


def test_dimension_is_replicated_if_not_divisible_by_mesh_axis_size():
    specs = LLAMA_8B.get_parameter_specs()
    assert resolve_mesh_axes(specs["lm_head"].logical_axes, (32_003, 4096), (1, 2, 2)) == [(), ("fsdp",)]
    weight_specs = {
        parameter_path: specs[parameter_path] for parameter_path in ("layers/q_proj/weight", "layers/up_proj/weight")
    }
    assert count_values_per_device(weight_specs, (1, 7, 1)) == 32 * 4096 * (4096 + 14_336 // 7)


@pytest.mark.parametrize(
    ("device_count", "device_memory_gb", "expected_shape"), [(1, 32, (1, 1, 1)), (4, 16, (2, 1, 2)), (3, 16, (1, 3, 1))]
)
def test_select_generation_mesh_maximizes_replicas_of_bfloat16_layers(device_count, device_memory_gb, expected_shape):
    # The weights require 18.2 GB with their layers in bfloat16, and would require 32.1 GB entirely in float32.
    backend = create_cpu_backend(device_count, device_memory_gb * GB, has_bfloat16=False)
    assert select_generation_mesh(LLAMA_8B, backend, dtype="float32", quantization="none") == expected_shape


def test_select_generation_mesh_rejects_weights_that_exceed_memory():
    with pytest.raises(UserError, match=r"take 18 GB .*--quantization=int4"):
        select_generation_mesh(LLAMA_8B, create_cpu_backend(1, 16 * GB), dtype="float32", quantization="none")
