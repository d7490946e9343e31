"""Times each command from process start to its first result or its exit, at a typical input size and at 10x.

python -m benchmarks.commands
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from benchmarks.jobs import resolve_model_name
from benchmarks.public_data import read_xsum_rows

SMALL_MODEL = resolve_model_name("135M")
_POLL_INTERVAL_SECONDS = 0.02
_SIGTERM_EXIT_STATUS = 143


def time_command(row_label, command_line, workdir=None):
    """Runs a jaxsyn command, and prints its duration and peak memory unless `row_label` is None.

    With `workdir`, the duration ends at the next step in its metrics.jsonl, and the process then receives SIGTERM.
    """
    metrics_path = workdir and Path(workdir, "metrics.jsonl")

    def get_metrics_size():
        return metrics_path.stat().st_size if metrics_path and metrics_path.exists() else 0

    initial_metrics_size = get_metrics_size()
    start_time = time.perf_counter()
    command_name, *flags = command_line.split()
    with tempfile.TemporaryFile("w+") as log_file:
        arguments = [sys.executable, "-m", f"jaxsyn.{command_name}", *flags]
        process = subprocess.Popen(arguments, stdout=log_file, stderr=log_file)
        first_step_seconds = None
        while not (wait_result := os.wait4(process.pid, os.WNOHANG))[0]:
            if not first_step_seconds and get_metrics_size() > initial_metrics_size:
                first_step_seconds = time.perf_counter() - start_time
                process.terminate()
            time.sleep(_POLL_INTERVAL_SECONDS)
        _, wait_status, resource_usage = wait_result
        if os.waitstatus_to_exitcode(wait_status) != (_SIGTERM_EXIT_STATUS if workdir else 0):
            log_file.seek(0)
            raise SystemExit(
                f"{command_line} exited with status {os.waitstatus_to_exitcode(wait_status)}:\n{log_file.read()}"
            )
    if row_label:
        duration_seconds = first_step_seconds or time.perf_counter() - start_time
        print(f"| {row_label} | {duration_seconds:.1f} | {resource_usage.ru_maxrss / 1e6:.1f} |", flush=True)


def write_articles(row_count):
    """Writes `row_count` XSum articles, repeated with unique prefixes, and returns the file's path."""
    output_path = Path(f"articles{row_count}.jsonl")
    with output_path.open("w") as output_file:
        for row_index, article in zip(range(row_count), itertools.cycle(read_xsum_rows())):
            context = f"Report {row_index}. {article['document']}"
            row = {"context": context, "summary": article["summary"], "response": article["summary"]}
            output_file.write(json.dumps(row) + "\n")
    return output_path


def write_chat_logs(row_count):
    """Writes `row_count` distinct conversations that summarize an XSum article, and returns the file's path."""
    output_path = Path(f"logs{row_count}.jsonl")
    with output_path.open("w") as output_file:
        for row_index, article in zip(range(row_count), itertools.cycle(read_xsum_rows())):
            messages = [
                {"role": "system", "content": f"Report {row_index}. {article['document']}"},
                {"role": "user", "content": "What happened?"},
                {"role": "assistant", "content": article["summary"]},
            ]
            output_file.write(json.dumps({"messages": messages}) + "\n")
    return output_path


def measure_startup_times():
    """Times `train` and `generate` to their first result, with a cold and a warm compilation cache."""
    Path("one.jsonl").write_text('{"prompt": "Who wrote Emma?"}\n')
    for cache_state in ("cold", "warm"):
        train_command = f"train --config.model.name={SMALL_MODEL} --workdir={cache_state}"
        time_command(f"`train` to its first step, {cache_state} cache", train_command, cache_state)
        generate_flags = f"--model={SMALL_MODEL} --input=one.jsonl --output={cache_state}.jsonl --max_new_tokens=1"
        time_command(f"`generate` to its first token, {cache_state} cache", f"generate {generate_flags}")
    time_command("`train` resumed, to its next step", train_command, "warm")


def measure_scaling():
    """Times each command at two input sizes. `evaluate` uses the checkpoint from `measure_startup_times`."""
    sft_command = "train --config.train.method=lora --config.train.alpha=1 --config.train.batch_size=1"
    for row_count in (10_000, 100_000):
        workdir = f"run{row_count}"
        flags = f"--config.model.name={SMALL_MODEL} --config.data.train={write_articles(row_count)} --workdir={workdir}"
        time_command(f"`train --dry_run`, {row_count:,} articles", f"{sft_command} {flags} --dry_run")
        time_command(f"`train` to its first step, {row_count:,} articles", f"{sft_command} {flags}", workdir)
        time_command(f"`train` resumed, {row_count:,} articles", f"{sft_command} {flags}", workdir)
    for base_command, row_count in itertools.product(("corrupt", "score --judge=builtin"), (500, 5000)):
        flags = f"--input={write_articles(row_count)} --output={base_command.split()[0]}{row_count}.jsonl"
        time_command(f"`{base_command}`, {row_count:,} articles", f"{base_command} {flags}")
    for row_count in (1000, 10_000):
        flags = f"--judge=builtin --data={write_chat_logs(row_count)} --workdir=audit{row_count}"
        time_command(f"`evaluate --judge=builtin`, {row_count:,} logged replies", f"evaluate {flags}")
    for row_count in (10, 100):
        flags = f"--checkpoint=warm --task=names --limit={row_count} --max_new_tokens=32 --workdir=eval{row_count}"
        time_command(f"`evaluate`, 2 systems on {row_count} lists of 20 names", f"evaluate {flags}")
    for model_size in ("135M", "1.7B"):
        flags = "--config.train.steps=1 --config.eval.examples=0 --config.data.names_per_list=2"
        flags += f" --config.model.name={resolve_model_name(model_size)} --workdir=lora{model_size}"
        time_command(None, f"{sft_command} {flags}")
        export_command = f"export --checkpoint=lora{model_size} --output=export{model_size}"
        time_command(f"`export`, merging LoRA into {model_size}", export_command)


def main():
    read_xsum_rows()  # cached before `os.chdir`, because $JAXSYN_DATA may be a relative path
    print("| Command | Seconds | Peak GB |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        os.chdir(temporary_directory)
        # Reuses downloads, but not compiled programs.
        os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=temporary_directory)
        measure_startup_times()
        measure_scaling()


if __name__ == "__main__":
    main()
