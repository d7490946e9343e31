"""Benchmarks jaxsyn and its PyTorch baselines on one GPU. The weights and tokens are random, so no network is used.

python -m benchmarks.gpu                                  # all parts; without a GPU, on a tiny model
python -m benchmarks.gpu --parts train dpo --shapes 1B    # selected rows
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from benchmarks.gpu import inputs
from benchmarks.gpu.inputs import BATCH_SIZE, MODEL_CONFIGS, SYSTEM_MESSAGE
from benchmarks.gpu.processes import call_in_subprocess
from jaxsyn.runtime.backend import GB, GPU_MEMORY_FRACTION

DEFAULT_MODEL_SIZES = {
    "check": ["tiny"],
    "train": ["1B", "13B"],
    "dpo": ["1B", "7B"],
    "generate": ["1B", "8B"],
    "start": ["1B"],
    "memory": ["13B", "8B"],
}
# (head count, quantization, maximum error). Two heads give Llama 2's layout: ungrouped, with head_dim 128. fp8 also
# quantizes the activations, which amplifies their rounding errors.
CHECK_CASES = [(4, "none", 0.05), (2, "none", 0.05), (4, "fp8", 0.3)]
_CPU_SIZE_DIVISOR = 16


def print_row(row_label, result_text, baseline_text="", ratio_text=""):
    print(f"| {row_label} | {result_text} | {baseline_text} | {ratio_text} |", flush=True)


def append_quantization(row_label, quantization):
    return row_label if quantization == "none" else f"{row_label}, {quantization}"


class Benchmark:
    """The benchmarks. Each `run_<part>_benchmark` method takes a key of `MODEL_CONFIGS` and prints table rows."""

    def __init__(self, cli_options, temporary_directory):
        self._cli_options = cli_options
        self._temporary_directory = temporary_directory
        self.device_info = call_in_subprocess("jaxsyn_runs.describe_device")
        self.has_gpu = self.device_info["platform"] == "gpu"
        if self.has_gpu and not cli_options.no_peers and call_in_subprocess("pytorch_runs.get_device") == "cpu":
            sys.exit("PyTorch does not detect the GPU: install its CUDA build, or add --no_peers.")
        self._size_divisor = 1 if self.has_gpu else _CPU_SIZE_DIVISOR  # applies to lengths and counts
        self._max_new_tokens = 128 // self._size_divisor
        self._get_model_directory = functools.cache(self._save_model)

    def run_check_benchmark(self, model_size):
        from benchmarks.gpu import checks

        flash_implementation = "cudnn" if self.has_gpu else "xla"
        for num_attention_heads, quantization, max_error in CHECK_CASES:
            model_directory = inputs.save_model(
                self._temporary_directory / f"check-{num_attention_heads}-{quantization}",
                checks.MODEL_CONFIG | {"num_attention_heads": num_attention_heads},
                checks.WEIGHT_STD,
            )
            errors_by_case = call_in_subprocess(
                "checks.measure_errors",
                model_directory,
                flash_implementation,
                dtype="bfloat16",
                quantization=quantization,
            )
            row_label = f"Error of {flash_implementation}, {num_attention_heads} heads, quantization {quantization}"
            print_row(row_label, ", ".join(f"{case_name} {error:.4f}" for case_name, error in errors_by_case.items()))
            if not all(error < max_error for error in errors_by_case.values()):
                sys.exit(
                    f"An error in {errors_by_case} exceeds max_error={max_error}: "
                    "the kernels are incorrect on this device, so no benchmark is run."
                )

    def run_train_benchmark(self, model_size):
        rows_path = self._save_rows(model_size, 128, prompt=(650, 730), completion=(15, 15))
        peft_measurements = None
        for quantization in ["none", "fp8"] if model_size == "13B" else ["none"]:
            for method in ("postfix", "lora"):
                overrides = {"train.method": method, "model.quantization": quantization}
                measurement = self._measure_training("train", model_size, rows_path, overrides=overrides)
                peft_measurements = peft_measurements or self._measure_baseline(
                    "measure_peft",
                    self._get_model_directory(model_size),
                    measurement["examples"],
                    self._cli_options.compile,
                )
                row_label = append_quantization(f"{method}, {model_size}", quantization)
                self._print_training_row(
                    row_label, measurement, "PEFT", baseline_measurement=peft_measurements and peft_measurements[method]
                )

    def run_dpo_benchmark(self, model_size):
        rows_path = self._save_rows(model_size, 128, prompt=(420, 500), chosen=(25, 40), rejected=(25, 40))
        measurement = self._measure_training("dpo", model_size, rows_path, overrides={})
        trl_measurement = self._measure_baseline(
            "measure_trl", self._get_model_directory(model_size), measurement["examples"]
        )
        self._print_training_row(f"LoRA DPO, {model_size}", measurement, "TRL", baseline_measurement=trl_measurement)

    def run_generate_benchmark(self, model_size):
        model_directory = self._get_model_directory(model_size)
        prompt_count = 512 // self._size_divisor
        rows_path = self._save_rows(model_size, prompt_count, prompt=(551, 551))
        row_label = f"{prompt_count} prompts, {model_size}"
        baseline_measurement = self._measure_baseline(
            "measure_generation", model_directory, rows_path, self._max_new_tokens
        )
        baseline_seconds, baseline_batch_size = baseline_measurement or (None, None)
        for quantization in ["none", "fp8"] if model_size == "8B" else ["none"]:
            measurement = self._measure_generation(model_directory, rows_path, quantization)
            jaxsyn_seconds = measurement["seconds"]
            cells = [
                f"{jaxsyn_seconds:.2f} s, {measurement['token_count']:,} new tokens, "
                f"{self._format_utilization(measurement)}"
            ]
            if baseline_measurement:
                cells.append(f"transformers {baseline_seconds:.2f} s, batch {baseline_batch_size}")
                cells.append(f"{baseline_seconds / jaxsyn_seconds:.2f}")
            print_row(append_quantization(row_label, quantization), *cells)

        flags = [
            f"--model={model_directory}",
            f"--input={rows_path}",
            f"--output={self._temporary_directory / model_size}.jsonl",
        ]
        flags += ["--temperature=0", f"--max_new_tokens={self._max_new_tokens}", f"--system_message={SYSTEM_MESSAGE}"]
        jaxsyn_seconds = self._time_command("jaxsyn.generate", *flags)
        cells = [f"{jaxsyn_seconds:.1f} s"]
        if baseline_measurement:
            baseline_paths = (model_directory, rows_path, self._temporary_directory / "baseline.jsonl")
            baseline_seconds = self._time_command(
                "benchmarks.gpu.pytorch_runs", *baseline_paths, baseline_batch_size, self._max_new_tokens
            )
            cells += [f"transformers {baseline_seconds:.1f} s", f"{baseline_seconds / jaxsyn_seconds:.2f}"]
        print_row(f"{row_label}, whole command", *cells)

    def run_start_benchmark(self, model_size):
        """Times the first reply and the first SynTra step, including teacher generation, with a cold cache."""
        model_directory = self._get_model_directory(model_size)
        with self._use_empty_compilation_cache():
            measurement = self._measure_generation(model_directory, self._save_rows(model_size, 1, prompt=(551, 551)))
        print_row(f"First reply, {model_size}, including weight loading", f"{measurement['cold_seconds']:.1f} s")

        rows_path = self._save_rows(model_size, 128, prompt=(650, 730), completion=(15, 15))
        overrides = {
            "train.alpha": 0.5,
            "train.steps": 200 // self._size_divisor,
            "train.checkpoint_every": 1000,
            "data.reference": self._save_rows(model_size, 1024 // self._size_divisor, prompt=(100, 300)),
            "data.reference_share": 0.5,
        }
        settings = inputs.make_training_settings(model_directory, rows_path, overrides)
        workdir = self._temporary_directory / f"syntra-{model_size}"
        flags = [f"--config.{setting_key}={setting_value}" for setting_key, setting_value in settings.items()]
        start_time = time.time()
        self._time_command("jaxsyn.train", *flags, f"--workdir={workdir}")
        metrics_path = workdir / "metrics.jsonl"
        step_durations = [json.loads(line)["seconds"] for line in metrics_path.read_text().splitlines()[1:]]
        first_step_seconds = metrics_path.stat().st_mtime - sum(step_durations) - start_time
        mean_step_seconds = sum(step_durations) / len(step_durations)
        print_row(
            f"First SynTra step, {model_size}, from process start",
            f"{first_step_seconds:.1f} s; then {mean_step_seconds:.3f} s per step, {max(step_durations):.2f} s at most",
        )

    def run_memory_benchmark(self, model_size):
        """Trains 13B with int4 as if the GPU had 16 GB, and any other size at 32,768 tokens."""
        sequence_length, quantization, environment = 32_768, "none", {}
        if model_size == "13B":
            sequence_length, quantization = 2048, "int4"
            memory_fraction = GPU_MEMORY_FRACTION * 16 * GB / self.device_info["total_bytes"]
            environment = {"XLA_PYTHON_CLIENT_MEM_FRACTION": str(memory_fraction)}
        rows_path = self._save_rows(model_size, 4, prompt=(sequence_length - 137,) * 2, completion=(127, 127))
        overrides = {
            "train.method": "lora",
            "train.batch_size": 1,
            "train.max_length": min(sequence_length // self._size_divisor + 16, sequence_length),
            "model.quantization": quantization,
        }
        with mock.patch.dict(os.environ, environment):
            measurement = self._measure_training("train", model_size, rows_path, overrides=overrides, step_count=1)
        self._print_training_row(
            f"lora, {model_size}, {sequence_length:,} tokens, quantization {quantization}", measurement
        )

    def _save_model(self, model_size):
        return inputs.save_model(self._temporary_directory / model_size, MODEL_CONFIGS[model_size])

    def _save_rows(self, model_size, row_count, **length_ranges):
        scaled_ranges = {
            column_name: [max(sequence_length // self._size_divisor, 2) for sequence_length in length_range]
            for column_name, length_range in length_ranges.items()
        }
        rows_path = Path(tempfile.mkdtemp(dir=self._temporary_directory)) / "rows.jsonl"
        return inputs.save_rows(rows_path, row_count, MODEL_CONFIGS[model_size]["vocab_size"], **scaled_ranges)

    def _measure_baseline(self, function_name, *arguments):
        """Returns the result of `function_name` in `pytorch_runs`, or None with --no_peers or if the call fails."""
        if self._cli_options.no_peers:
            return None
        try:
            return call_in_subprocess(f"pytorch_runs.{function_name}", *arguments)
        except Exception as error:  # a failing baseline must not prevent the remaining measurements
            print(f"{function_name} failed: {error!r}", file=sys.stderr)
            return None

    def _measure_training(self, algorithm, model_size, rows_path, *, overrides, step_count=None):
        return call_in_subprocess(
            "jaxsyn_runs.measure_training",
            algorithm,
            inputs.make_training_settings(self._get_model_directory(model_size), rows_path, overrides),
            workdir=self._temporary_directory / "run",
            step_count=step_count or (12 if model_size == "1B" else 4),
        )

    def _measure_generation(self, model_directory, rows_path, quantization="none"):
        return call_in_subprocess(
            "jaxsyn_runs.measure_generation",
            model_directory,
            rows_path,
            max_new_tokens=self._max_new_tokens,
            quantization=quantization,
        )

    def _format_utilization(self, measurement):
        return (
            f"{measurement['flops'] / measurement['seconds'] / self.device_info['peak_flops']:.0%} of the matmul rate"
        )

    def _print_training_row(self, row_label, measurement, baseline_name=None, *, baseline_measurement=None):
        token_count, jaxsyn_seconds = measurement["token_count"], measurement["seconds"]
        memory_text = f"{measurement['peak_bytes'] / GB:.1f} GB (predicted {measurement['predicted_bytes'] / GB:.1f})"
        cells = [
            f"{token_count / jaxsyn_seconds:,.0f} tokens/s, {self._format_utilization(measurement)}, {memory_text}"
        ]
        if baseline_measurement:
            baseline_seconds, micro_batch_size = baseline_measurement
            baseline_throughput = token_count / baseline_seconds
            cells.append(f"{baseline_name} {baseline_throughput:,.0f}, micro-batch {micro_batch_size} of {BATCH_SIZE}")
            cells.append(f"{baseline_seconds / jaxsyn_seconds:.2f}")
        print_row(row_label, *cells)

    @contextlib.contextmanager
    def _use_empty_compilation_cache(self):
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=tempfile.mkdtemp(dir=self._temporary_directory)):
            os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
            yield

    def _time_command(self, module_name, *arguments):
        start_time = time.perf_counter()
        with self._use_empty_compilation_cache():
            command_line = [sys.executable, "-m", module_name, *map(str, arguments)]
            process = subprocess.run(command_line, capture_output=True, text=True)
        if process.returncode:
            sys.exit(f"{module_name} exited with status {process.returncode}: {process.stderr[-3000:]}")
        return time.perf_counter() - start_time


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=DEFAULT_MODEL_SIZES, default=list(DEFAULT_MODEL_SIZES))
    parser.add_argument(
        "--shapes", nargs="+", choices=MODEL_CONFIGS, help="model sizes, overriding each part's default"
    )
    parser.add_argument("--no_peers", action="store_true", help="skip the PyTorch baselines")
    parser.add_argument("--compile", action="store_true", help="run PEFT with torch.compile")
    cli_options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as temporary_directory:
        benchmark = Benchmark(cli_options, Path(temporary_directory))
        device_note = "" if benchmark.has_gpu else ". Not a GPU."
        print(f"{benchmark.device_info['name']}: {benchmark.device_info['peak_flops'] / 1e12:.2f} TFLOP/s{device_note}")
        print_row("Work", "jaxsyn", "Peer", "Ratio")
        print_row(*["---"] * 4)
        for part_name in cli_options.parts:
            model_sizes = ["tiny"]
            if benchmark.has_gpu and part_name != "check":
                model_sizes = cli_options.shapes or DEFAULT_MODEL_SIZES[part_name]
            for model_size in model_sizes:
                getattr(benchmark, f"run_{part_name}_benchmark")(model_size)


if __name__ == "__main__":
    main()
