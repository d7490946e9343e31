"""Tracing of the train step and the decode loop from shapes only, so that any model compiles without its weights."""

import functools
import re
from typing import NamedTuple

import jax
import numpy as np

from jaxsyn.checkpointing.pretrained import WeightLayout, get_weight_specs
from jaxsyn.config.resolution import resolve_config
from jaxsyn.data.packing import PackedBatch
from jaxsyn.inference.decode_loop import make_decode_settings
from jaxsyn.inference.programs import get_generation_programs
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.inference.scheduler import Scheduler
from jaxsyn.kernels.cross_entropy import TeacherTargets
from jaxsyn.kernels.selection import select_kernels
from jaxsyn.models.adapters import create_adapter
from jaxsyn.models.llama.config import LlamaConfig
from jaxsyn.models.llama.modeling import LlamaModel
from jaxsyn.runtime import sharding
from jaxsyn.runtime.backend import GB, create_cpu_backend, create_gpu_backend
from jaxsyn.training.objectives.interface import ModelParams
from jaxsyn.training.objectives.syntra import SyntraLossInputs, SyntraMicroBatch, compute_syntra_loss
from jaxsyn.training.optimizer import OptimizerConfig
from jaxsyn.training.train_step import TrainStep

_SEQUENCE_COUNT = 8


class AllGather(NamedTuple):
    """An all-gather operation in a compiled program."""

    shape: list[int]  # the shape of its result
    is_in_loop: bool


def make_llama_config(
    hidden_size, intermediate_size, layer_count, *, num_attention_heads, num_key_value_heads=None, vocab_size=32_000
):
    """Returns the config of a Llama model with `layer_count` layers of `hidden_size` and `intermediate_size`."""
    return LlamaConfig.from_hf_config(
        {
            "model_type": "llama",
            "hidden_size": hidden_size,
            "intermediate_size": intermediate_size,
            "num_hidden_layers": layer_count,
            "num_attention_heads": num_attention_heads,
            "num_key_value_heads": num_key_value_heads,
            "vocab_size": vocab_size,
        }
    )


LLAMA_13B = make_llama_config(5120, 13_824, 40, num_attention_heads=40)


def make_run_config(method, dtype="bfloat16", quantization="none"):
    """Returns the default training config with `method`, `dtype` and `quantization` overridden."""
    return resolve_config("train", {"train.method": method, "model.dtype": dtype, "model.quantization": quantization})


def make_weight_specs(model, quantization="none", *, trains_base_weights=False):
    """Returns the shapes, dtypes and shardings of the frozen weights of `model`."""
    uses_flash_layout = model.kernels.uses_flash_attention and not trains_base_weights
    layout = WeightLayout.select_layout(quantization, model.mesh, uses_flash_layout)
    parameter_specs = model.config.get_parameter_specs(is_fused=layout.is_fused)
    return get_weight_specs(
        parameter_specs, lambda _: model.dtype, mesh=model.mesh, kernels=model.kernels, layout=layout
    )


def make_batch_specs(mesh, rows_per_device, row_length, *, path_shape=None):
    """Returns a `PackedBatch` of specs. `path_shape` is each row's (path_count, path_length), for flash attention."""

    def make_spec(*row_shape):
        shape = (rows_per_device * sharding.count_batch_shards(mesh), *row_shape)
        return jax.ShapeDtypeStruct(shape, np.int32, sharding=sharding.get_batch_sharding(mesh))

    batch = PackedBatch(*[make_spec(row_length)] * 6)
    return batch._replace(paths=make_spec(*path_shape), path_indices=make_spec(row_length)) if path_shape else batch


def trace_train_step(
    llama_config, run_config, mesh, *, rows_per_device, row_length, remat_token_threshold, path_shape=None
):
    """Traces one micro-batch of the SynTra loss, with cuDNN kernels if `path_shape` is set, else with CPU kernels."""
    dtype = run_config.model.dtype
    adapter = create_adapter(run_config.train.method, run_config.postfix, run_config.lora)
    create_backend = create_gpu_backend if path_shape else create_cpu_backend
    backend = create_backend(mesh.size, 80 * GB)
    model = LlamaModel(
        llama_config,
        dtype,
        mesh,
        select_kernels(backend, head_dim=llama_config.head_dim, dtype=dtype),
        lora_scale=adapter.lora_scale,
        lora_dropout=adapter.lora_dropout,
        remat_token_threshold=remat_token_threshold,
    )
    quantization = run_config.model.quantization
    frozen_specs = make_weight_specs(model, quantization, trains_base_weights=adapter.trains_base_weights)
    trainable_specs = {}
    for parameter_path, spec in adapter.get_trainable_specs(llama_config).items():
        parameter_sharding = sharding.get_sharding(mesh, spec.logical_axes, spec.shape)
        trainable_specs[parameter_path] = jax.ShapeDtypeStruct(spec.shape, np.float32, sharding=parameter_sharding)
    train_step = TrainStep(
        functools.partial(compute_syntra_loss, model=model, alpha=0.5),
        ModelParams(frozen_specs, trainable_specs),
        OptimizerConfig.from_train_config(run_config.train, step_count=10),
        mesh=mesh,
        seed=run_config.seed,
    )
    batch = make_batch_specs(mesh, rows_per_device, row_length, path_shape=path_shape)
    hidden_states = batch.token_ids.update(shape=(*batch.token_ids.shape, llama_config.hidden_size), dtype=dtype)
    teacher_targets = TeacherTargets(hidden_states, batch.token_ids.update(dtype=bool))
    loss_inputs = SyntraLossInputs(np.zeros(_SEQUENCE_COUNT, bool), np.float32(1), np.float32(1))
    return train_step.trace_gradient_program(SyntraMicroBatch(batch, teacher_targets), loss_inputs)


def trace_decode_loop(model, weight_specs, cache_shape, *, query_length=1):
    """Traces the decode loop of `model` with `query_length` tokens per row and step."""
    programs = get_generation_programs(model)
    scheduler = Scheduler(cache_shape.row_count, variant_count=1, sample_count=1)
    inputs = scheduler.build_inputs(query_length, cache_shape.capacity)
    settings = make_decode_settings(Sampling(), None, stop_ids={2})
    return programs.decode_tokens.jitted_function.trace(
        weight_specs, programs.get_cache_specs(cache_shape), inputs, settings
    )


def find_all_gathers(hlo_text):
    """Returns the all-gather operations in `hlo_text`, the HLO of a program that was compiled for the CPU."""
    matches = re.findall(r"= \w+\[([\d,]+)\]\S* all-gather\((.*)", hlo_text)
    return [
        AllGather([int(axis_size) for axis_size in shape_text.split(",")], "while/body" in attributes)
        for shape_text, attributes in matches
    ]
