"""Short training runs on simulated devices.

JAX fixes its device count at initialization, so a test that needs several devices starts a subprocess.
"""

import contextlib
import os
import random
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from jaxsyn import api, system
from jaxsyn.runtime import backend, initialization
from tests.helpers.grpo_runs import REWARD_SOURCE
from tests.helpers.jsonl_files import write_jsonl
from tests.helpers.tiny_models import read_metrics, save_tiny_model

REPOSITORY_ROOT = Path(__file__).parents[2]
PROCESS_TIMEOUT_SECONDS = 900
# At the first DPO step every pair is a tie, so rounding determines "rewards/accuracies".
_NONDETERMINISTIC_METRICS = {"seconds", "rewards/accuracies"}


def save_model_and_data(setup_directory, vocab_size=264, **config_overrides):
    """Saves a tiny model and rows of varying length. The tokenizer is byte-level, to keep the logits small."""
    _save_byte_tokenizer(setup_directory / "tokenizer")
    model_config = {"vocab_size": vocab_size, "tie_word_embeddings": False} | config_overrides
    save_tiny_model(setup_directory / "model", tokenizer_directory=setup_directory / "tokenizer", **model_config)
    rng = random.Random(0)

    def generate_text(max_length):
        return "".join(rng.choices("abcdefgh", k=rng.randint(2, max_length)))

    max_lengths = {"prompt": 12, "completion": 6, "chosen": 6, "rejected": 6}
    rows = [{column: generate_text(max_length) for column, max_length in max_lengths.items()} for _ in range(40)]
    write_jsonl(setup_directory / "rows.jsonl", rows)
    write_jsonl(setup_directory / "reference.jsonl", [{"prompt": generate_text(12)} for _ in range(8)])
    (setup_directory / "reward.py").write_text(REWARD_SOURCE)
    return setup_directory


def _save_byte_tokenizer(tokenizer_directory):
    import tokenizers
    import transformers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: token_id for token_id, token in enumerate(["<unk>", "<|im_start|>", "<|im_end|>", *alphabet])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    hf_tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|im_start|>", eos_token="<|im_end|>"
    )
    hf_tokenizer.save_pretrained(tokenizer_directory)


def make_settings(setup_directory, method, loss_type):
    """Returns the settings of a three-step run on the files of `save_model_and_data`.

    `loss_type` is "supervised", "syntra", "dpo" or "grpo".
    """
    settings = {
        "system_message": "Be brief.",
        "model.name": str(setup_directory / "model"),
        "model.format": "chatml",
        "model.dtype": "float32",
        "train.method": method,
        "train.alpha": 0.5 if loss_type == "syntra" else 1,
        "train.steps": 3,
        "train.batch_size": 10,
        "train.learning_rate": 1e-2,
        "train.adam_epsilon": 1e-3,  # a smaller value would amplify rounding errors in near-zero gradients
        "lora.rank": 4,
        "lora.dropout": 0,
        "lora.targets": "q_proj,v_proj,o_proj,down_proj",
        "data.train": str(setup_directory / "rows.jsonl"),
        "data.reference": str(setup_directory / "reference.jsonl"),
        "data.reference_share": 0.5,
        "data.reference_tokens": 4,
        "eval.examples": 0,
        "eval.max_new_tokens": 6,
    }
    if loss_type == "grpo":
        del settings["data.train"]
        reward_path = str(setup_directory / "reward.py")
        settings |= {"train.alpha": 0, "train.batch_size": 4, "grpo.rewards": reward_path, "grpo.beta": 0.1}
    return settings


def make_case(setup_directory, workdir, method, loss_type, mesh_shape=None, simulates_gpu=False, **setting_overrides):
    """Returns the JSON-serializable keyword arguments of `run_case`."""
    settings = make_settings(setup_directory, method, loss_type)
    if mesh_shape:
        settings |= dict(zip(("mesh.data", "mesh.fsdp", "mesh.tensor"), mesh_shape, strict=True))
    return {
        "command": loss_type if loss_type in ("dpo", "grpo") else "train",
        "settings": settings | setting_overrides,
        "workdir": str(workdir),
        "simulates_gpu": simulates_gpu,
    }


def use_backend(backend_config):
    """Returns a context manager in which the API runs with `backend_config` instead of the detected backend."""
    initialization.initialize_backend()  # applies the process-wide JAX settings
    return mock.patch.object(initialization, "initialize_backend", return_value=backend_config)


def simulate_gpu(flash_implementation="xla"):
    """Returns a context manager that selects the GPU's packing, layout and kernels on the CPU devices.

    With "xla", flash attention runs as XLA's reference implementation, so cuDNN's numerics are not tested.
    """
    device_count = initialization.initialize_backend().device_count
    gpu_backend = backend.create_gpu_backend(device_count, 72 * backend.GB, flash_implementation=flash_implementation)
    return use_backend(gpu_backend)


def run_case(command, settings, workdir, simulates_gpu):
    """Calls the API function `command` with `settings` and `workdir`, on a simulated GPU if `simulates_gpu`."""
    with simulate_gpu() if simulates_gpu else contextlib.nullcontext():
        getattr(api, command)(settings, workdir=workdir)


def start_python_process(arguments, device_count):
    """Starts Python with `arguments` and `device_count` CPU devices, capturing its stdout and stderr together."""
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(device_count),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",  # compilation takes longer than execution for tiny models
    }
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=REPOSITORY_ROOT,
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )


def wait_for_processes(processes):
    """Returns the exit codes and the outputs of `processes`. Kills every process if any process times out."""
    try:
        outputs = [process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


def find_free_port():
    """Returns an unused TCP port on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def assert_runs_match(actual_workdir, expected_workdir, tolerance=1e-4):
    """Asserts that two runs logged the same metrics and saved the same parameters, within `tolerance`."""
    for actual_row, expected_row in zip(read_metrics(actual_workdir), read_metrics(expected_workdir), strict=True):
        for metric_name in expected_row.keys() - _NONDETERMINISTIC_METRICS:
            max_error = tolerance * max(abs(expected_row[metric_name]), 1)
            assert abs(actual_row[metric_name] - expected_row[metric_name]) < max_error, (
                metric_name,
                actual_row,
                expected_row,
            )
    actual_params = _read_trained_params(actual_workdir)
    for parameter_path, expected in _read_trained_params(expected_workdir).items():
        np.testing.assert_allclose(
            actual_params[parameter_path], expected, rtol=0, atol=tolerance, err_msg=parameter_path
        )


def _read_trained_params(workdir):
    trained_system = system.describe(checkpoint=workdir)
    return trained_system.finetuned_weights.read_params(trained_system.files)
