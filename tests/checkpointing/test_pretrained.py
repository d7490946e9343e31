"""Tests of the host memory that loading pretrained weights requires."""

import json

import numpy as np
from safetensors.numpy import save_file

from jaxsyn.models.llama.config import LlamaConfig
from tests.helpers.devices import start_python_process, wait_for_processes

HF_CONFIG = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 24,
    "num_attention_heads": 4,
}
SHARD_COUNT = 4
PEAK_MEMORY_SCRIPT = """
import re
import sys
from pathlib import Path

from jaxsyn.checkpointing.model_files import ModelFiles
from jaxsyn.checkpointing.pretrained import WeightLoader
from jaxsyn.kernels.cpu import CpuKernels
from jaxsyn.runtime.initialization import limit_malloc_arenas
from jaxsyn.runtime.sharding import create_mesh

def read_memory_bytes(field_name):
    return 1024 * int(re.search(field_name + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

limit_malloc_arenas()
mesh = create_mesh((1, 2, 1))
model_files = ModelFiles(sys.argv[1])
initial_bytes = read_memory_bytes("VmRSS")
params = WeightLoader(model_files, "bfloat16", mesh, kernels=CpuKernels()).load_params()
print(read_memory_bytes("VmHWM") - initial_bytes)
"""


def save_sharded_model(model_directory, model_config):
    """Saves float16 weights in `SHARD_COUNT` files."""
    parameter_specs = model_config.get_parameter_specs().values()
    shapes_by_name = {
        tensor_name: parameter_spec.layer_shape
        for parameter_spec in parameter_specs
        for tensor_name in parameter_spec.get_hf_names()
    }
    weight_map = {
        tensor_name: f"{tensor_index % SHARD_COUNT}.safetensors"
        for tensor_index, tensor_name in enumerate(shapes_by_name)
    }
    for file_name in set(weight_map.values()):
        tensors = {
            tensor_name: np.ones(shape, np.float16)
            for tensor_name, shape in shapes_by_name.items()
            if weight_map[tensor_name] == file_name
        }
        save_file(tensors, model_directory / file_name)
    (model_directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_load_params_uses_less_than_one_shard_of_extra_memory(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(HF_CONFIG))
    model_config = LlamaConfig.from_hf_config(HF_CONFIG)
    save_sharded_model(tmp_path, model_config)
    process = start_python_process(["-c", PEAK_MEMORY_SCRIPT, tmp_path], device_count=2)
    [exit_code], [process_output] = wait_for_processes([process])
    assert exit_code == 0, process_output
    peak_bytes = int(process_output.split()[-1])
    weight_bytes = 2 * model_config.parameter_count
    assert 0.95 < peak_bytes / weight_bytes < 1 + 1 / SHARD_COUNT
