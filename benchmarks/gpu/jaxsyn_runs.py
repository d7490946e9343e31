"""jaxsyn's measurements, from tokenization onward. Each public function runs in a separate process."""

import resource
import time

import jax
import numpy as np

from benchmarks import flops, jaxsyn_runner
from benchmarks.gpu.inputs import SYSTEM_MESSAGE
from jaxsyn import api
from jaxsyn.runtime import initialization
from jaxsyn.runtime.backend import GPU_MEMORY_FRACTION
from jaxsyn.tokenization import tokenizer


def describe_device():
    """Returns the first device's name, platform, peak FLOP/s and total memory."""
    backend = initialization.initialize_backend()
    return {
        "name": f"{jax.devices()[0].device_kind}, jax {jax.__version__}",
        "platform": backend.platform,
        "peak_flops": flops.measure_peak_flops()[1],
        "total_bytes": backend.memory_bytes / GPU_MEMORY_FRACTION,
    }


def measure_training(algorithm, settings, *, workdir, step_count):
    """Times `step_count` steps, including DPO's reference pass. The key "examples" has the trained token ids."""
    tokenizer.disable_pytorch_import()
    plan = api.plan_run(algorithm, settings, None, workdir)
    training_loop = jaxsyn_runner.TrainingLoop(plan)
    training_loop.run_steps(step_count)  # compiles every batch shape
    start_time = time.perf_counter()
    metrics = training_loop.run_steps(step_count)
    duration_seconds = time.perf_counter() - start_time
    if not np.isfinite(metrics["weight_norm"]):
        raise FloatingPointError(f"weight_norm is {metrics['weight_norm']} after {step_count} steps")

    examples = jaxsyn_runner.get_training_examples(plan, step_count * plan.config.train.batch_size)
    example_lengths = [sum(map(len, example)) for example in examples]
    target_count = sum(example_lengths) - sum(len(prompt_ids) for prompt_ids, *_ in examples)
    return {
        "seconds": duration_seconds,
        "token_count": sum(example_lengths),
        "flops": flops.count_training_flops(plan, example_lengths, target_count),
        "peak_bytes": _get_peak_bytes(),
        "predicted_bytes": training_loop.training_run.memory_plan.total_bytes,
        "examples": examples,
    }


def measure_generation(model_directory, rows_path, *, max_new_tokens, quantization="none"):
    """Times two calls of `api.generate`, of which the first includes compilation and weight loading."""
    tokenizer.disable_pytorch_import()
    generator = api.load(model_directory, quantization=quantization, system_message=SYSTEM_MESSAGE)
    questions = [row["prompt"] for row in api.read_records(rows_path)]
    durations = []
    for _ in range(2):
        start_time = time.perf_counter()
        replies = api.generate(generator, questions, api.Sampling(temperature=0, max_new_tokens=max_new_tokens))
        durations.append(time.perf_counter() - start_time)
    return {
        "cold_seconds": durations[0],
        "seconds": durations[1],
        "token_count": sum(len(reply.token_ids) for reply in replies),
        "flops": jaxsyn_runner.count_generation_flops(generator, replies),
    }


def _get_peak_bytes():
    if memory_stats := jax.devices()[0].memory_stats():
        return memory_stats["peak_bytes_in_use"]
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
