"""Tests of `jaxsyn.generate` on documents and on prompts that exceed the context length."""

from jaxsyn import generate
from jaxsyn.datagen.document_requests import SUMMARY_QUERY
from tests.helpers.jsonl_files import read_jsonl, write_jsonl
from tests.pipelines.planning import make_context_rows


def test_generate_file_creates_and_caches_questions_up_to_limit(tiny_model, document_directory, tmp_path, model_usage):
    output_path = tmp_path / "new" / "answers.jsonl"
    flags = [f"--model={tiny_model}", f"--input={document_directory}", f"--output={output_path}"]
    flags += ["--context_weight=0.5", "--limit=4"]
    assert generate.main(flags) == 0
    rows = read_jsonl(output_path)
    expected_queries = [SUMMARY_QUERY, "What closed bridge0?", SUMMARY_QUERY, "What closed bridge1?"]
    assert [row["query"] for row in rows] == expected_queries
    assert rows[2]["source_group"] == str(document_directory / "1.md")
    assert rows[2]["context"] == (document_directory / "1.md").read_text().strip()
    assert {row["response"] for row in rows} == {"It closed."}
    assert [system.context_weight for system in model_usage.loaded_systems] == [0, 0.5]

    output_path.unlink()
    assert generate.main(flags) == 0
    assert read_jsonl(output_path) == rows
    assert model_usage.question_count == 4


def test_generate_file_fails_if_all_prompts_exceed_context_length(tiny_model, tmp_path, capsys, model_usage):
    source_path = write_jsonl(tmp_path / "rows.jsonl", make_context_rows([600]))
    assert generate.main([f"--model={tiny_model}", f"--input={source_path}", f"--output={tmp_path}/out.jsonl"]) == 1
    assert "all 1 prompts" in capsys.readouterr().err
    assert not model_usage.loaded_systems
