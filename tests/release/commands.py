"""The command lines that wrote the fixtures, and their runners. Used by the tests and `write_fixtures.py`.

All paths are relative to the directory that the archive was extracted to.
"""

import contextlib
import json
import runpy
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

from jaxsyn import api

RELEASE_COMMIT = "3543892"
ARCHIVE_PATH = Path(__file__).resolve().parent / "release_0_1.tar.xz"
TOTAL_STEPS = 5
INTERRUPTED_STEP = 2
MAX_NEW_TOKENS = 24

BASE_SETTINGS = {
    "model.name": "model",
    "model.dtype": "float32",
    "train.steps": TOTAL_STEPS,
    "train.batch_size": 2,
    "train.learning_rate": 0.01,
    "eval.examples": 0,
}
# Every batch that is decoded has 4 prompts, so that the tests share compiled programs.
POSTFIX_SETTINGS = BASE_SETTINGS | {
    "train.batch_size": 5,
    "data.reference_share": 0.8,
    "postfix.length": 2,
    "data.names": "names.txt",
    "data.names_per_list": 2,
    "data.reference": "questions.csv",
    "data.reference_tokens": MAX_NEW_TOKENS,
    "eval.examples": 4,
    "eval.max_new_tokens": MAX_NEW_TOKENS,
}
# Maps a workdir's name to its command and settings.
TRAINING_RUNS = {
    "postfix": ("train", POSTFIX_SETTINGS),
    # With 6 pairs, step 3 adds reference log-probabilities, and steps 4 and 5 read the checkpointed values.
    "lora_dpo": ("dpo", BASE_SETTINGS | {"data.train": "preferences.jsonl", "lora.rank": 2}),
    "full": ("train", BASE_SETTINGS | {"train.method": "full", "train.alpha": 1, "data.train": "completions.jsonl"}),
}
# Maps an export's name to its workdir's name and its format.
EXPORTS = {
    "postfix_hf": ("postfix", "hf"),
    "lora_dpo_hf": ("lora_dpo", "hf"),
    "lora_dpo_peft": ("lora_dpo", "peft"),
    "full_hf": ("full", "hf"),
}

GREEDY_FLAGS = ["--dtype=float32", "--temperature=0", f"--max_new_tokens={MAX_NEW_TOKENS}"]
GENERATE_ARGUMENTS = ["generate", "--checkpoint=runs/postfix", "--input=questions.csv", *GREEDY_FLAGS]
EVALUATE_ARGUMENTS = [
    "evaluate",
    "--checkpoint=runs/postfix",
    "--task=names,custom",
    "--data=names=names.txt",
    "--data=custom=questions.csv",
    "--limit=4",
    "--workdir=evaluation",
    *GREEDY_FLAGS,
]
PROMPTS_ONLY_ARGUMENTS = [
    "evaluate",
    "--model=model",
    "--task=squad,msmarco,summaries",
    "--data=squad=squad.jsonl",
    "--data=msmarco=msmarco.jsonl",
    "--data=summaries=articles.jsonl",
    "--limit=2",
    "--prompts_only",
]
# The weight 1000 selects punctuation_task.py for every prompt: it is the only task that a random model can solve.
SAMPLE_PAIRS_ARGUMENTS = [
    "sample_pairs",
    "--model=early_stop_model",
    "--tasks=records,dialogue,counterfacts,unanswerable,famous,snippets/synthetic_0.py,punctuation_task.py:1000",
    "--prompts=1",
    "--samples=8",
    "--dtype=float32",
    f"--max_new_tokens={MAX_NEW_TOKENS}",
]


def get_training_arguments(run_name, workdir=None):
    command_name, config_settings = TRAINING_RUNS[run_name]
    flags = [f"--config.{config_key}={config_value}" for config_key, config_value in config_settings.items()]
    return [command_name, f"--workdir={workdir or f'runs/{run_name}'}", *flags]


def get_export_arguments(export_name, output_directory):
    run_name, export_format = EXPORTS[export_name]
    flags = [f"--checkpoint=runs/{run_name}", f"--format={export_format}", f"--output={output_directory}"]
    return ["export", *flags, *(["--results=evaluation"] if run_name == "postfix" else [])]


def get_row_commands(llm_url):
    """Maps an output's name to the `score` or `corrupt` arguments that write that output, without `--output`."""
    llm_flags = [f"--llm_url={llm_url}", "--llm_model=mock", "--llm_cache=llm_cache", "--llm_retries=0"]
    return {
        "scored_builtin": ["score", "--input=responses.jsonl"],
        "scored_llm": ["score", "--input=responses.jsonl", "--judge=llm", *llm_flags],
        "scored_llm_yes_no": ["score", "--input=responses.jsonl", "--judge=llm-yes-no", *llm_flags],
        "pairs_offline": ["corrupt", "--input=articles.jsonl", "--pairs=minimal", "--min_words=3"],
        "pairs_paper": ["corrupt", "--input=generated_summaries.jsonl", "--min_words=3"],
        "pairs_llm": ["corrupt", "--input=editor_articles.jsonl", "--conversational", *llm_flags],
    }


def run_command(command_name, *arguments, expected_status=0):
    """Runs `python -m jaxsyn.COMMAND_NAME ARGUMENTS` in this process, and asserts exit status `expected_status`."""
    import torch  # noqa: F401 (otherwise a command initializes transformers without torch, for the whole process)

    with mock.patch.object(sys, "argv", [command_name, *arguments]):
        try:
            runpy.run_module(f"jaxsyn.{command_name}", run_name="__main__")
            exit_status = 0
        except SystemExit as system_exit:
            exit_status = system_exit.code or 0
    assert exit_status == expected_status, (
        f"jaxsyn.{command_name} {' '.join(arguments)} exited with status {exit_status}, not {expected_status}"
    )


@contextlib.contextmanager
def serve_mock_llm(get_answer):
    """Yields the base URL of an OpenAI-compatible loopback server that answers with `get_answer(prompt)`."""

    class ChatCompletionHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_body = json.loads(self.rfile.read(int(self.headers["content-length"])))
            message = {"role": "assistant", "content": get_answer(request_body["messages"][-1]["content"])}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            response_body = {"choices": [choice], "usage": {"prompt_tokens": 100, "completion_tokens": 3}}
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(response_body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), ChatCompletionHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1"
        finally:
            server.shutdown()


def generate_greedy_replies(**load_options):
    """Returns the text, finish reason and token ids of the greedy reply to each row of questions.csv."""
    model = api.load(dtype="float32", **load_options)
    sampling = api.Sampling(temperature=0, max_new_tokens=MAX_NEW_TOKENS)
    replies = api.generate(model, [dict(row) for row in api.read_records("questions.csv")], sampling)
    return [{"text": reply.text, "finish": reply.finish, "token_ids": list(reply.token_ids)} for reply in replies]


def read_checkpoint_layout(step_directory):
    """Returns the array names of each Orbax item in `step_directory`, and the content of its JSON item."""
    return {
        "array_names": {
            metadata_path.parent.name: sorted(read_json(metadata_path)["tree_metadata"])
            for metadata_path in step_directory.glob("*/_METADATA")
        },
        "progress": read_json(step_directory / "progress" / "metadata"),
    }


def read_json(json_path):
    return json.loads(Path(json_path).read_bytes())


def read_jsonl(jsonl_path):
    return [json.loads(line) for line in Path(jsonl_path).read_bytes().splitlines()]
