"""Runs each documentation page's commands and Python snippets in order, with a tiny model in place of Hub models."""

import dataclasses
import importlib
import re
import shlex
from pathlib import Path

import huggingface_hub
import openpyxl
import pytest

from jaxsyn.cli.command import Command
from jaxsyn.config import resolution
from jaxsyn.data.tasks.builtin_pairs import generate_builtin_pairs
from jaxsyn.data.tasks.synthetic.problems import CheckResult, Problem
from jaxsyn.data.types import Reply
from jaxsyn.inference.generator import TextGenerator
from jaxsyn.kernels import blocked_attention
from jaxsyn.records.writers import write_records
from tests.helpers.tiny_models import SHORT_RUN_SETTINGS, train_tiny_model

REPOSITORY_ROOT = Path(__file__).parent.parent
PAGE_PATHS = [
    "README.md",
    *sorted(f"docs/{markdown_path.name}" for markdown_path in (REPOSITORY_ROOT / "docs").glob("*.md")),
]
TRAINING_OVERRIDES = SHORT_RUN_SETTINGS | {
    "train.steps": 1,
    "train.batch_size": 2,
    "eval.examples": 1,
    "eval.max_new_tokens": 2,
}
EXTRA_ARGUMENTS = {
    "generate": ["--max_new_tokens=2"],
    "evaluate": ["--max_new_tokens=2", "--limit=2"],
    "sample_pairs": ["--prompts=2"],
    "calibrate": ["--limit=5"],
}
REQUIRED_CHECKPOINTS = {"docs/evaluation.md": "checkpoints/run", "docs/serving.md": "checkpoints/syntra"}
# Matching commands require a remote service, a Hub dataset, a second host or an encoder, so only flags are parsed.
EXTERNAL_RESOURCE_PATTERN = re.compile(r"--llm_url|--endpoint|azure|xlsum:|ukrainian_|--coordinator|nli:MODEL|detector")
COMMAND_LINE_PATTERN = re.compile(r"^(?:python -m jaxsyn[. ]|jaxsyn )(\w+)(.*)", re.MULTILINE)
CODE_BLOCK_PATTERN = re.compile(r"^```(sh|bash|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")


def read_code_blocks(page_path):
    return CODE_BLOCK_PATTERN.findall((REPOSITORY_ROOT / page_path).read_text())


def has_jaxsyn_code(page_path):
    return any(
        "from jaxsyn" in code_block or COMMAND_LINE_PATTERN.search(code_block)
        for _, code_block in read_code_blocks(page_path)
    )


@pytest.fixture
def input_files(tmp_path, monkeypatch):
    """Changes to a directory that contains every input file that the pages name."""
    monkeypatch.chdir(tmp_path)
    pairs = generate_builtin_pairs(12, seed=0)
    question_rows = [{"context": pair.prompt.context, "query": "What happened?"} for pair in pairs]
    for file_name in ("questions.csv", "questions.xlsx", "unseen.xlsx", "mine.csv"):
        write_records(file_name, question_rows)
    for file_name in ("articles.jsonl", "more_articles.jsonl", "test_articles.jsonl"):
        write_records(file_name, [{"article": pair.prompt.context, "summary": pair.chosen} for pair in pairs])
    write_records("examples.jsonl", [{"prompt": pair.prompt.text, "completion": pair.chosen} for pair in pairs])
    labeled_rows = [
        row | {"response": "It rained on Mars.", "Label": row_index % 2, "hallucinated": row_index % 2}
        for row_index, row in enumerate(question_rows)
    ]
    write_records("checked.csv", labeled_rows)
    write_records("responses.jsonl", [row | {"response": "It rained."} for row in question_rows])
    reply_rows = [
        row | {"topic": "news", "old": "It rained on Mars.", "new": pair.chosen}
        for row, pair in zip(question_rows, pairs, strict=True)
    ]
    write_records("replies.csv", reply_rows)
    roles_by_column = {"context": "system", "query": "user", "new": "assistant"}
    message_lists = (
        [{"role": role, "content": row[column_name]} for column_name, role in roles_by_column.items()]
        for row in reply_rows
    )
    log_rows = [{"topic": "news", "messages": messages} for messages in message_lists]
    for file_name in ("logs.jsonl", "unseen.jsonl"):
        write_records(file_name, log_rows)
    Path("manuals").mkdir()
    for row_index, pair in enumerate(pairs[:2]):
        Path("manuals", f"{row_index}.md").write_text(pair.prompt.context)


@pytest.fixture
def reduced_workloads(tiny_model, monkeypatch):
    """Replaces every Hub model with `tiny_model`, and limits training to one step and replies to two tokens."""
    resolve_config = resolution.resolve_config
    make_request = TextGenerator._make_request

    def resolve_reduced_config(algorithm, *config_overrides):
        config = resolve_config(algorithm, *config_overrides, TRAINING_OVERRIDES)
        if "/" in config.data.reference:  # a Hub dataset
            return resolve_config(algorithm, config.to_settings(), {"data.reference": "questions.csv"})
        return config

    def make_short_request(generator, prompt, prompt_index, sampling):
        return make_request(generator, prompt, prompt_index, dataclasses.replace(sampling, max_new_tokens=2))

    monkeypatch.setattr(resolution, "resolve_config", resolve_reduced_config)
    monkeypatch.setattr(TextGenerator, "_make_request", make_short_request)
    monkeypatch.setattr(blocked_attention, "_MAX_BLOCK_COUNT", 1)  # reduces compilation time
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tiny_model)


def fill_label_column(sheet_path):
    workbook = openpyxl.load_workbook(sheet_path)
    column_index = [cell.value for cell in workbook.active[1]].index("hallucinated")
    for row in workbook.active.iter_rows(min_row=2):
        row[column_index].value = 1
    workbook.save(sheet_path)


def expand_braces(argument):
    brace_match = re.fullmatch(r"(.*)\{(.*)\}", argument)
    return [brace_match[1] + suffix for suffix in brace_match[2].split(",")] if brace_match else [argument]


def generate_alternating_replies(_, prompts, *__, **___):
    """Yields a number for every second prompt, and for the others some words of the context in reverse order."""
    for reply_index, prompt in enumerate(prompts):
        context_words = re.findall("[a-z]+", prompt.context.lower())[12::-1]
        yield Reply(" ".join(context_words) if reply_index % 2 else str(reply_index), "stop", 0)


def run_command_line(command_line, request, monkeypatch):
    if "$JAXSYN_DATA" in command_line:
        command_line = command_line.replace("$JAXSYN_DATA", str(request.getfixturevalue("public_data")))
    command_name, argument_text = COMMAND_LINE_PATTERN.match(command_line).groups()
    arguments = [argument for word in shlex.split(argument_text, comments=True) for argument in expand_braces(word)]
    if "--labels=sample.xlsx" in arguments:
        fill_label_column("sample.xlsx")
    if command_name == "corrupt":  # a random model's summaries contain no entity to embellish
        arguments = [argument for argument in arguments if not argument.startswith("--checkpoint")]
    with monkeypatch.context() as command_patch:
        if command_name == "sample_pairs":  # a random model produces no correct reply to pair
            command_patch.setattr(Problem, "check_reply", lambda _, reply: CheckResult(" " in reply.text, [], False))
            command_patch.setattr(TextGenerator, "generate", generate_alternating_replies)
        if EXTERNAL_RESOURCE_PATTERN.search(command_line):
            run_main = Command.main
            command_patch.setattr(Command, "main", lambda self, _, arguments: run_main(self, lambda: None, arguments))
        command_module = importlib.import_module(f"jaxsyn.{command_name}")
        exit_status = command_module.main([*arguments, *EXTRA_ARGUMENTS.get(command_name, [])])
    assert exit_status == 0, command_line


@pytest.mark.usefixtures("input_files", "reduced_workloads")
@pytest.mark.parametrize("page_path", list(filter(has_jaxsyn_code, PAGE_PATHS)))
def test_page_commands_and_snippets_succeed(page_path, tiny_model, request, monkeypatch):
    if page_path in REQUIRED_CHECKPOINTS:
        train_tiny_model(tiny_model, REQUIRED_CHECKPOINTS[page_path], {"train.alpha": 1})
    for language, code_block in read_code_blocks(page_path):
        if language == "python":
            exec(code_block, {})
        for line in code_block.replace("\\\n", " ").splitlines():
            if COMMAND_LINE_PATTERN.match(line):
                run_command_line(line, request, monkeypatch)


@pytest.mark.parametrize("page_path", PAGE_PATHS)
def test_relative_links_and_anchors_exist(page_path):
    source_path = REPOSITORY_ROOT / page_path
    for link_target, anchor in RELATIVE_LINK_PATTERN.findall(source_path.read_text()):
        target_path = source_path.parent / link_target if link_target else source_path
        assert target_path.exists(), link_target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_source_paths_in_architecture_page_exist():
    page_text = (REPOSITORY_ROOT / "docs/architecture.md").read_text()
    source_paths = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page_text)
    assert source_paths
    for source_path in source_paths:
        assert (REPOSITORY_ROOT / "jaxsyn" / source_path).exists() or (REPOSITORY_ROOT / source_path).exists()
