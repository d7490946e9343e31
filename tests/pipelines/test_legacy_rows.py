"""Tests that a workdir of release 0.1 resumes on the same token ids."""

import dataclasses

import pytest

from jaxsyn import api
from jaxsyn.config.resolution import resolve_config
from jaxsyn.config_files import read_config
from jaxsyn.storage.atomic_write import write_json
from jaxsyn.storage.fingerprint import compute_fingerprint
from tests.helpers.chat_formats import make_assistant_message, make_system_message, make_user_message
from tests.helpers.jsonl_files import write_jsonl
from tests.pipelines.planning import encode_training_examples

DOCUMENT_TEXT = "The tide rose. " * 200
SUPERVISED_ROWS = [
    {
        "messages": [
            make_system_message("Be brief."),
            make_user_message("When?"),
            make_assistant_message("At 5."),
            make_user_message("Thanks."),
            make_assistant_message("Welcome."),
        ]
    },
    {"system": "Ignored then.", "prompt": "Where?", "context": "In Leeds.", "completion": "Leeds."},
    {"context": DOCUMENT_TEXT * 4, "query": "What rose?", "completion": "The tide."},
    {"prompt": "Say it.", "completion": "word " * 3000},
    {"text": "It rained in Leeds.", "summary": "Rain."},
]
PAIR_ROWS = [
    {"chosen": "\n\nHuman: When?\n\nAssistant: At 5.", "rejected": "\n\nHuman: When?\n\nAssistant: At 7."},
    {
        "prompt": "Ask",
        "chosen": [make_user_message("Ask"), make_assistant_message("Yes.")],
        "rejected": [make_user_message("Ask"), make_assistant_message("No.")],
    },
]
REFERENCE_ROWS = [
    {"context": DOCUMENT_TEXT, "query": "What rose?"},
    {"messages": [make_system_message("It rained."), make_user_message("Did it?")]},
]


def write_legacy_config(workdir, config, max_length):
    """Writes config.json as release 0.1 did: with a `train.max_length`, and without the keys of later releases."""
    config_sections = dataclasses.asdict(config)
    del config_sections["train"]["truncate"], config_sections["model"]["quantization"]
    config_sections["train"]["max_length"] = max_length
    write_json(workdir / "config.json", config_sections)


def write_legacy_metadata(workdir, algorithm):
    """Writes run.json as release 0.1 did, with null for the values that planning does not compare."""
    null_keys = ("base_model", "revision", "chat_format", "training_data", "reference_data", "initial_weights", "steps")
    write_json(workdir / "run.json", {"format_version": 1, "stage": algorithm} | dict.fromkeys(null_keys))


def compute_token_ids_fingerprint(plan):
    """Returns a hash of the token ids of all task examples and reference prompts."""
    sequences = encode_training_examples(plan) if plan.has_task else []
    token_id_pairs = [(sequence.prompt_ids, sequence.completion_ids) for sequence in sequences]
    max_prompt_length = plan.max_length - plan.config.data.reference_tokens
    for prompt in plan.reference_prompts:
        _, prompt_ids = plan.chat_format.truncate_and_encode_prompt(prompt, max_prompt_length)
        token_id_pairs.append((prompt_ids, plan.chat_format.encode_prompt(prompt.remove_context())))
    return compute_fingerprint(token_id_pairs)


@pytest.mark.parametrize(
    ("algorithm", "config_name", "rows", "max_length", "expected_fingerprints"),
    [  # `expected_fingerprints`: release 0.1's fingerprints of the training data, the reference data and the token ids
        ("train", None, SUPERVISED_ROWS * 4, 2048, ("ce5e36e6377f73c2", "cf1cbb66a638b486", "4e6239dd41244162")),
        ("dpo", None, PAIR_ROWS, 2048, ("466eaafc8174f960", "cf1cbb66a638b486", "1ff378464df5c205")),
        ("train", "distillation", REFERENCE_ROWS, 448, ("", "d768a8e681cfd88b", "71ed36db1a3b28cb")),
    ],
)
def test_legacy_row_reader_reproduces_release_fingerprints(
    long_context_model, tmp_path, algorithm, config_name, rows, max_length, expected_fingerprints
):
    source_key = "data.reference" if config_name else "data.train"
    overrides = {"model.name": long_context_model, source_key: write_jsonl(tmp_path / "rows.jsonl", rows)}
    if algorithm == "train" and not config_name:
        overrides["train.alpha"] = 1
    config = resolve_config(algorithm, read_config(config_name) if config_name else {}, overrides)
    workdir = tmp_path / "run"
    write_legacy_config(workdir, config, max_length)
    write_legacy_metadata(workdir, algorithm)

    plan = api.plan_run(algorithm, config_name, overrides, workdir)
    metadata = plan.compute_metadata()
    token_ids_fingerprint = compute_token_ids_fingerprint(plan)
    assert (
        metadata.training_data_fingerprint,
        metadata.reference_data_fingerprint,
        token_ids_fingerprint,
    ) == expected_fingerprints
