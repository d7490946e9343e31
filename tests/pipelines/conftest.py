"""Fixtures for run plans, dry runs, document commands and training runs."""

import json
import shutil

import pytest

from jaxsyn import api
from jaxsyn.checkpointing import model_files
from jaxsyn.inference import loading
from jaxsyn.pipelines import launch
from tests.helpers.chat_formats import load_tokenizer
from tests.helpers.jsonl_files import write_jsonl
from tests.pipelines.fake_questions import FakeQuestionGenerator, ModelUsage
from tests.pipelines.planning import PREFERENCE_ROWS

LLAMA_13B_HF_CONFIG = {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 5120,
    "intermediate_size": 13824,
    "num_hidden_layers": 40,
    "num_attention_heads": 40,
}


@pytest.fixture
def cached_tokenizer(monkeypatch):
    """Reuses one tokenizer for all models without a postfix, because each load takes 0.5 seconds."""
    tokenizer_class = model_files.Tokenizer

    def create_tokenizer(model_directory, vocab_size, postfix_length):
        return tokenizer_class(model_directory, vocab_size, postfix_length) if postfix_length else load_tokenizer()

    monkeypatch.setattr(model_files, "Tokenizer", create_tokenizer)


@pytest.fixture(scope="session")
def long_context_model(tiny_model, tmp_path_factory):
    """A copy of `tiny_model` with `max_position_embeddings` 8192."""
    model_directory = shutil.copytree(tiny_model, tmp_path_factory.mktemp("long-context") / "model")
    config_path = model_directory / "config.json"
    hf_config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(hf_config | {"max_position_embeddings": 8192}))
    return model_directory


@pytest.fixture
def make_plan(long_context_model, tmp_path, cached_tokenizer):
    """A function that plans a LoRA run on `rows`. With `config_name="distillation"`, `rows` are `data.reference`."""

    def create_plan(rows, overrides=None, *, algorithm="train", config_name=None):
        source_key = "data.reference" if config_name == "distillation" else "data.train"
        settings = {"model.name": long_context_model, source_key: write_jsonl(tmp_path / "rows.jsonl", rows)}
        if config_name is None:
            settings |= {"train.method": "lora", "train.alpha": 1}
        return api.plan_run(algorithm, config_name, settings | (overrides or {}), tmp_path / "run")

    return create_plan


@pytest.fixture(scope="session")
def large_model(tiny_model, tmp_path_factory):
    """A model directory with the dimensions of Llama 13B, the tokenizer of `tiny_model`, and no weights."""
    model_directory = tmp_path_factory.mktemp("large") / "model"
    shutil.copytree(tiny_model, model_directory, ignore=shutil.ignore_patterns("*.safetensors"))
    (model_directory / "config.json").write_text(json.dumps(LLAMA_13B_HF_CONFIG))
    return model_directory


@pytest.fixture
def run_dry_run(large_model, tmp_path, monkeypatch, capsys):
    """A function that returns the exit code and output of `--dry_run`, and asserts that no file was created."""
    source_path = write_jsonl(tmp_path / "rows.jsonl", PREFERENCE_ROWS)
    working_directory = tmp_path / "empty"
    working_directory.mkdir()
    monkeypatch.chdir(working_directory)

    def run_command(command_module, *flags):
        base_flags = ["--dry_run", f"--config.model.name={large_model}", f"--config.data.train={source_path}"]
        exit_code = command_module.main([*base_flags, *flags])
        assert not list(working_directory.iterdir())
        return exit_code, "".join(capsys.readouterr())

    return run_command


@pytest.fixture
def document_directory(tmp_path):
    """Five documents of about 500 tokens, and a copy of 0.txt with CRLF line endings."""
    output_directory = tmp_path / "documents"
    output_directory.mkdir()
    for document_index in range(5):
        paragraph = f"The storm closed the bridge{document_index} for a week. " * 14
        sections = [f"# Part {section_index}\n\n{paragraph}" for section_index in range(3)]
        file_extension = "md" if document_index % 2 else "txt"
        (output_directory / f"{document_index}.{file_extension}").write_text("\n\n".join(sections))
    (output_directory / "copy.txt").write_bytes((output_directory / "0.txt").read_bytes().replace(b"\n", b"\r\n"))
    return output_directory


@pytest.fixture
def model_usage(monkeypatch, cached_tokenizer):
    """Replaces every model with a `FakeQuestionGenerator`, and asserts that at most one generator is in memory."""
    usage = ModelUsage()

    def load_model(system):
        assert not usage.live_generators
        generator = FakeQuestionGenerator(usage)
        usage.loaded_systems.append(system)
        usage.live_generators.add(generator)
        return generator

    monkeypatch.setattr(loading, "load_model", load_model)
    return usage


@pytest.fixture
def prepare_document_run(tiny_model, document_directory, tmp_path, model_usage, monkeypatch):
    """A function that runs `api.train` on `document_directory` until the weights load, and returns the final plan."""
    plans = []

    def interrupt_training_run(plan, backend):
        assert not model_usage.live_generators
        plans.append(plan)
        raise KeyboardInterrupt

    def prepare_run(overrides):
        settings = {"model.name": tiny_model, "data.reference": document_directory} | overrides
        with pytest.raises(KeyboardInterrupt):
            api.train("distillation", settings, workdir=tmp_path / "run")
        return plans[-1]

    monkeypatch.setattr(launch, "TrainingRun", interrupt_training_run)
    return prepare_run
