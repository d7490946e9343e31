"""Tests of reading `data.train` and `data.reference`."""

import pytest

from jaxsyn import api, dpo, train
from jaxsyn.data.document_sources import is_document_source
from jaxsyn.errors import UserError
from tests.helpers.jsonl_files import write_jsonl
from tests.pipelines.short_runs import PAIR_ROWS, make_flags

DOCUMENTS_PLACEHOLDER = "<document_directory>"


@pytest.mark.usefixtures("cached_tokenizer")
@pytest.mark.parametrize(
    "flag_templates", [["--config=distillation", "--config.data.reference={}"], ["--config.data.train={}"]]
)
def test_train_applies_columns_flag_to_configured_data_source(tiny_model, tmp_path, capsys, flag_templates):
    rows = [{"Body": "It rained.", "query": "Did it?", "completion": "Yes."}]
    source_path = write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = [flag_template.format(source_path) for flag_template in flag_templates]
    flags += [f"--config.model.name={tiny_model}", "--config.train.method=lora"]
    flags += ["--dry_run", "--devices=1", f"--workdir={tmp_path}/run"]
    assert train.main(flags) == 1
    assert "--columns=context=Body" in capsys.readouterr().err
    assert train.main([*flags, "--columns=context=Body"]) == 0
    assert "It rained." in capsys.readouterr().out


def test_read_task_rows_skips_identical_pairs(make_plan, caplog):
    rows = [*PAIR_ROWS[:2], {"prompt": "Hi", "chosen": "Yes", "rejected": "Yes"}]
    assert make_plan(rows, algorithm="dpo").dataset.example_count == 2
    assert "1 pairs have the same chosen and rejected answer" in caplog.text


def test_read_task_rows_reports_malformed_row_before_creating_workdir(tiny_model, tmp_path, capsys):
    source_path = write_jsonl(tmp_path / "pairs.jsonl", [*PAIR_ROWS, {"prompt": "Hi", "chosen": "Yes"}])
    assert dpo.main(make_flags(tiny_model, tmp_path / "run", {"data.train": source_path})) == 1
    assert "pairs.jsonl:11" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.usefixtures("cached_tokenizer")
@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"data.train": DOCUMENTS_PLACEHOLDER, "data.reference": "builtin"}, "Specify it as --config.data.reference="),
        (
            {"data.train": DOCUMENTS_PLACEHOLDER, "train.alpha": 1, "train.context_weight": 0},
            "Plain documents are supported by",
        ),
        ({"data.reference_columns": "context=Body"}, "no columns to map"),
        ({"train.max_length": 128}, "a sequence limit of at least"),
    ],
)
def test_plan_run_rejects_settings_incompatible_with_documents(
    tiny_model, document_directory, tmp_path, overrides, expected_message
):
    settings = {"model.name": tiny_model, "data.reference": document_directory}
    settings |= {
        config_key: document_directory if config_value == DOCUMENTS_PLACEHOLDER else config_value
        for config_key, config_value in overrides.items()
    }
    with pytest.raises(UserError, match=expected_message):
        api.plan_run("train", "distillation", settings, tmp_path / "run")


@pytest.mark.parametrize(
    ("file_names", "expected_is_document_source", "expected_ignored_names"),
    [
        (["README.md"], True, []),
        (["README.md", "LICENSE.txt", "train.jsonl"], False, []),
        (["notes.txt", "train.jsonl"], False, ["notes.txt"]),
        (["a.md", "b.TXT", "package.json"], True, ["package.json"]),
        (["a.md", "scan.pdf"], True, ["scan.pdf"]),
        (["scan.pdf"], False, []),
    ],
)
def test_is_document_source_logs_ignored_files_of_mixed_directory(
    tmp_path, caplog, file_names, expected_is_document_source, expected_ignored_names
):
    for file_name in file_names:
        (tmp_path / file_name).touch()
    assert is_document_source(tmp_path) == expected_is_document_source
    for log_message, ignored_name in zip(caplog.messages, expected_ignored_names, strict=True):
        assert log_message.endswith(f"not read: {ignored_name}.")
