"""Times jaxsyn and other libraries in alternating trials on the same inputs, each in a separate process.

python -m benchmarks.compare --work postfix lora dpo --models 135M --lengths usual
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import itertools
import multiprocessing
import re
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import flops
from benchmarks.jobs import INPUT_LENGTHS, WORKLOADS, Job, resolve_model_name

_NON_PYTORCH_PACKAGES = {"llama.cpp": "llama_cpp", "Tunix": "tunix"}
_TABLE_COLUMNS = ("Work", "Model", "Inputs", "Peer", "jaxsyn /s", "Peer /s", "Ratio", "Peak GB, jaxsyn / peer", "MFU")

_worker_runner = None  # set in each worker process


def _initialize_runner(module_name, job, **runner_options):
    global _worker_runner
    _worker_runner = importlib.import_module(module_name).create_runner(job, **runner_options)


def _time_trial():
    start_time = time.perf_counter()
    _worker_runner.run_trial()
    return time.perf_counter() - start_time


def _get_runner_inputs():
    return _worker_runner.get_inputs()


def _read_peak_memory_bytes():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class Worker(ProcessPoolExecutor):
    """A single spawned process, where `worker(function, *arguments)` runs `function`."""

    def __init__(self):
        super().__init__(1, multiprocessing.get_context("spawn"))

    def __call__(self, function, *arguments, **keyword_arguments):
        return self.submit(function, *arguments, **keyword_arguments).result()


def _start_fastest_baseline(baseline_name, job, trial_inputs, *, cli_options):
    """Times each batch size and compile mode, and returns the fastest configuration's description and worker."""
    package_name = _NON_PYTORCH_PACKAGES.get(baseline_name, "pytorch")
    candidate_sizes = WORKLOADS[job.workload_name].batch_sizes_by_baseline[baseline_name]
    batch_sizes = sorted({min(batch_size, job.example_count) for batch_size in candidate_sizes})
    batch_sizes = [batch_size for batch_size in batch_sizes if batch_size in cli_options.peer_batches] or batch_sizes
    compile_modes = (False, True) if cli_options.compile and package_name == "pytorch" else (False,)
    min_seconds, fastest_description, fastest_worker = float("inf"), None, None
    for batch_size, uses_compile in itertools.product(batch_sizes, compile_modes):
        worker = Worker()
        runner_options = {"trial_inputs": trial_inputs, "batch_size": batch_size}
        if package_name == "pytorch":
            runner_options |= {"uses_compile": uses_compile, "uses_prompt_lookup": "prompt lookup" in baseline_name}
        worker(_initialize_runner, f"benchmarks.{package_name}_runner", job, **runner_options)
        if uses_compile:
            worker(_time_trial)
        trial_seconds = worker(_time_trial)  # also the warm-up for the reported trials
        slower_worker = worker
        if trial_seconds < min_seconds:
            slower_worker, fastest_worker = fastest_worker, worker
            min_seconds = trial_seconds
            fastest_description = f"{baseline_name}, batch {batch_size}" + (", compiled" if uses_compile else "")
        if slower_worker:
            slower_worker.shutdown()
    return fastest_description, fastest_worker


def benchmark_job(job, cli_options, peak_flops):
    """Yields the cells of a table row for each installed baseline library of `job`."""
    job.write_inputs()
    baseline_names = [
        baseline_name
        for baseline_name in WORKLOADS[job.workload_name].batch_sizes_by_baseline
        if baseline_name not in cli_options.skip
        and importlib.util.find_spec(_NON_PYTORCH_PACKAGES.get(baseline_name, "torch"))
    ]
    with contextlib.ExitStack() as exit_stack:
        jaxsyn_worker = exit_stack.enter_context(Worker())
        jaxsyn_worker(_initialize_runner, "benchmarks.jaxsyn_runner", job)
        jaxsyn_worker(_time_trial)  # compiles the programs
        trial_inputs = jaxsyn_worker(_get_runner_inputs)
        baseline_workers = dict(
            _start_fastest_baseline(baseline_name, job, trial_inputs, cli_options=cli_options)
            for baseline_name in baseline_names
        )
        workers = [jaxsyn_worker, *map(exit_stack.enter_context, baseline_workers.values())]
        durations_by_trial = [[worker(_time_trial) for worker in workers] for _ in range(cli_options.rounds)]
        jaxsyn_gb, *baseline_gbs = (worker(_read_peak_memory_bytes) / 1e9 for worker in workers)
    jaxsyn_seconds, *baseline_durations = map(statistics.median, zip(*durations_by_trial, strict=True))
    utilization = f"{trial_inputs['flops'] / jaxsyn_seconds / peak_flops:.0%}" if trial_inputs["flops"] else ""
    baseline_results = zip(baseline_workers, baseline_durations, baseline_gbs, strict=True)
    for baseline_description, baseline_seconds, baseline_gb in baseline_results:
        yield (
            job.workload_name,
            job.model_name.split("/")[-1],
            job.length_name,
            baseline_description,
            f"{job.example_count / jaxsyn_seconds:.3g}",
            f"{job.example_count / baseline_seconds:.3g}",
            f"{baseline_seconds / jaxsyn_seconds:.2f}x",
            f"{jaxsyn_gb:.1f} / {baseline_gb:.1f}",
            utilization,
        )


def _print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--models", nargs="+", default=["135M"], help="SmolLM2 sizes (135M, 360M, 1.7B), ids or paths")
    parser.add_argument("--lengths", nargs="+", choices=INPUT_LENGTHS, default=["usual"])
    parser.add_argument("--rounds", type=int, default=3, help="number of timed trials")
    parser.add_argument("--examples", type=int, help="examples per trial: even, and a multiple of 8 if above 8")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile for the baseline")
    parser.add_argument("--peer_batches", nargs="+", type=int, default=[], help="baseline batch sizes to try")
    parser.add_argument("--skip", nargs="+", default=[], help="baselines to exclude, such as llama.cpp")
    cli_options = parser.parse_args(arguments)
    with Worker() as worker:
        dtype, peak_flops = worker(flops.measure_peak_flops)
    print(f"jax {importlib.metadata.version('jax')}; peak {dtype} matmul throughput: {peak_flops / 1e9:,.0f} GFLOP/s\n")
    _print_row(_TABLE_COLUMNS)
    _print_row(["---"] * len(_TABLE_COLUMNS))
    for model_argument, length_name, workload_name in itertools.product(
        cli_options.models, cli_options.lengths, cli_options.work
    ):
        with tempfile.TemporaryDirectory() as job_directory:
            job = Job(
                workload_name=workload_name,
                model_name=resolve_model_name(model_argument),
                length_name=length_name,
                example_count=cli_options.examples or WORKLOADS[workload_name].example_count,
                output_directory=Path(job_directory),
                dtype=dtype,
            )
            for cells in benchmark_job(job, cli_options, peak_flops):
                _print_row(cells)


if __name__ == "__main__":
    main()
