"""Tests of `corrupt` and its command."""

import collections
import re
import types
from unittest.mock import Mock

import pytest

from jaxsyn.corrupt import main
from jaxsyn.data.rows.reader import RowReader
from jaxsyn.data.types import Reply
from jaxsyn.datagen.editors import OfflineEditor
from jaxsyn.datagen.embellishment import SkipReason
from jaxsyn.datagen.embellishment_pairs import corrupt
from jaxsyn.records.reader import read_records
from jaxsyn.system import describe
from tests.helpers.jsonl_files import read_jsonl, write_jsonl
from tests.helpers.mock_llm import make_error_response, serve_mock_llm

LONG_SUMMARY = (
    "Mary Jones has opened the new bridge over the river after years of delay and a long dispute about its cost."
)


def make_article(article_index):
    return f"Mary Jones opened bridge {article_index} on the river, and she said that it was late."


def run_command(input_path, output_path, *arguments):
    return main([f"--input={input_path}", f"--output={output_path}", *arguments])


@pytest.fixture
def articles_path(tmp_path):
    """A file of 12 articles, in which every third summary has no entity."""
    rows = [
        {
            "id": article_index,
            "document": make_article(article_index),
            "summary": f"Mary Jones opened bridge {article_index}." if article_index % 3 else "It opened.",
        }
        for article_index in range(12)
    ]
    return write_jsonl(tmp_path / "articles.jsonl", rows)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "pairs.jsonl"


def test_command_writes_minimal_pairs_from_reference_summaries(articles_path, output_path, capsys):
    assert run_command(articles_path, output_path) == 0
    stdout = capsys.readouterr().out
    assert "8 minimal pairs from 12 articles (entities: builtin; editor: offline)" in stdout
    assert "4 dropped: no entity" in stdout
    rows = read_jsonl(output_path)
    assert [row["id"] for row in rows] == [1, 2, 4, 5, 7, 8, 10, 11]
    for row, record in zip(rows, read_records(output_path), strict=True):
        assert row["chosen"] == row["summary"] != row["rejected"]
        assert (row["entity"], row["recogniser"], row["editor"]) == ("Mary Jones", "builtin", "offline")
        conversation = RowReader("dpo").read_row(record)
        assert conversation.prompt.context == row["context"] == make_article(row["id"])
        assert conversation.completions[1].content == row["rejected"]


def test_corrupt_filters_short_references_only_for_paper_pairs(tmp_path, output_path):
    references = [" ".join(LONG_SUMMARY.split()[:word_count]) for word_count in (19, 20)]
    response = "Mary Jones opened it."
    rows = [{"text": make_article(1), "summary": reference, "response": response} for reference in references]
    input_path = write_jsonl(tmp_path / "input.jsonl", rows)
    assert corrupt(input_path, output_path).dropped == {"reference summary too short": 1}
    [paper_row] = read_jsonl(output_path)
    assert paper_row["chosen"] == references[1]
    assert paper_row["rejected"].endswith("opened it.")
    corrupt(input_path, output_path, pairs="minimal")
    assert [row["chosen"] for row in read_jsonl(output_path)] == [response] * 2


def test_alignment_split_starts_at_test_row_3000(tmp_path, output_path):
    shared_fields = {"url": "https://www.bbc.com/", "title": "", "summary": LONG_SUMMARY, "text": make_article(0)}
    rows = [{"id": row_index, **shared_fields} for row_index in range(3002)]
    input_path = write_jsonl(tmp_path / "english_test.jsonl", rows)
    assert run_command(input_path, output_path, "--split=alignment") == 0
    assert [row["id"] for row in read_jsonl(output_path)] == [3000, 3001]


@pytest.mark.parametrize("is_conversational", [False, True])
def test_corrupt_output_is_valid_trl_preference_dataset(tmp_path, output_path, tiny_model, is_conversational):
    data_utils = pytest.importorskip("trl.data_utils")
    import datasets
    import transformers

    input_row = {"text": make_article(1), "summary": LONG_SUMMARY, "label": "news"}
    corrupt(write_jsonl(tmp_path / "input.jsonl", [input_row]), output_path, conversational=is_conversational)
    dataset = datasets.load_dataset(
        "json", data_files=str(output_path), split="train", cache_dir=str(tmp_path / "cache")
    )
    assert data_utils.is_conversational(dataset[0]) == is_conversational
    assert data_utils.maybe_extract_prompt(dataset[0]) == dataset[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model)
    rendered_row = data_utils.maybe_apply_chat_template(dataset[0], tokenizer)
    assert make_article(1) in rendered_row["prompt"]
    assert rendered_row["chosen"].startswith(LONG_SUMMARY)
    assert "the new bridge" in rendered_row["rejected"]
    pair_dataset = dataset.select_columns(["prompt", "chosen", "rejected"])
    assert data_utils.maybe_unpair_preference_dataset(pair_dataset)["label"] == [True, False]
    conversation = RowReader("dpo").read_row(next(read_records(output_path)))
    assert conversation.completions[0].content == LONG_SUMMARY


def test_command_resumes_interrupted_llm_run_with_identical_results(articles_path, output_path, tmp_path, capsys):
    remaining_quota = 5

    def handle_request(request):
        nonlocal remaining_quota
        remaining_quota -= 1
        if remaining_quota < 0:
            return make_error_response(429, type="insufficient_quota")
        summary = re.search(r"the text: (.*), entity:", request.prompt)[1]
        return summary if "bridge 2" in summary else summary.replace("Jones", "Jones, a pilot,")

    uninterrupted_path = tmp_path / "uninterrupted.jsonl"
    with serve_mock_llm(handle_request) as endpoint:
        llm_flags = [f"--llm_url={endpoint.url}", "--llm_model=m", "--llm_concurrency=1"]
        assert run_command(articles_path, output_path, *llm_flags, f"--llm_cache={tmp_path / 'first'}") == 1
        assert "no credit" in capsys.readouterr().err
        assert not output_path.exists()

        remaining_quota = 100
        # Each run has an empty request cache, so only the edit log can reduce the request count.
        assert run_command(articles_path, output_path, *llm_flags, f"--llm_cache={tmp_path / 'second'}") == 0
        resumed_output = capsys.readouterr()
        assert "resuming after 8 rows" in resumed_output.err
        assert "3 answered" in resumed_output.err
        assert run_command(articles_path, uninterrupted_path, *llm_flags, f"--llm_cache={tmp_path / 'third'}") == 0
    assert output_path.read_bytes() == uninterrupted_path.read_bytes()
    assert re.findall(r"\d+ dropped: .*", resumed_output.out) == ["4 dropped: no entity", "1 dropped: nothing added"]
    assert read_jsonl(output_path)[0]["rejected"] == "Mary Jones, a pilot, opened bridge 1."


def test_corrupt_reproduces_completed_run_unless_seed_changes(articles_path, output_path):
    first_report = corrupt(articles_path, output_path)
    first_output = output_path.read_bytes()
    output_path.unlink()
    assert corrupt(articles_path, output_path) == first_report
    assert output_path.read_bytes() == first_output
    assert run_command(articles_path, output_path, "--seed=1") == 0
    assert output_path.read_bytes() != first_output


def test_command_fails_without_pairs_and_preserves_existing_output(articles_path, output_path, capsys):
    output_path.write_text("existing content")
    assert run_command(articles_path, output_path, "--limit=1") == 1
    assert "1 dropped: no entity" in capsys.readouterr().err
    assert output_path.read_text() == "existing content"


@pytest.mark.parametrize(
    ("extra_row", "arguments", "expected_message"),
    [
        ({"document": 5, "summary": LONG_SUMMARY}, [], "articles.jsonl:13"),
        ({"document": "An article."}, [], "articles.jsonl:13: no 'summary'"),
        (None, ["--entities=no_such_pipeline"], "no_such_pipeline"),
        (None, ["--limit=0"], "--limit must be at least 1, not 0"),
        (None, ["--split=dev"], "no split 'dev'"),
    ],
)
def test_command_rejects_invalid_input_before_any_request(
    articles_path, output_path, tmp_path, capsys, extra_row, arguments, expected_message
):
    if extra_row:
        write_jsonl(articles_path, [*read_jsonl(articles_path), extra_row])
    with serve_mock_llm(lambda request: "unused") as endpoint:
        llm_flags = [f"--llm_url={endpoint.url}", "--llm_model=m", f"--llm_cache={tmp_path}"]
        assert run_command(articles_path, output_path, *llm_flags, *arguments) == 1
    assert expected_message in capsys.readouterr().err
    assert not endpoint.requests


def test_generated_summaries_are_independent_of_interruption(tmp_path, output_path, tiny_checkpoint, monkeypatch):
    rows = [
        {"text": make_article(article_index), "summary": LONG_SUMMARY if article_index % 4 else "Short."}
        for article_index in range(14)
    ]
    input_path = write_jsonl(tmp_path / "input.jsonl", rows)
    uninterrupted_path = tmp_path / "uninterrupted.jsonl"
    arguments = [f"--checkpoint={tiny_checkpoint}", "--max_new_tokens=8", "--dtype=float32"]
    # A random model generates no complete sentence and no entity, so the stub prepends a name to the summary.
    monkeypatch.setattr(
        "jaxsyn.datagen.articles._remove_incomplete_sentence", lambda summary: f"Mary Jones said {summary}"
    )
    assert run_command(input_path, uninterrupted_path, *arguments) == 0
    with monkeypatch.context() as patch_context:
        mock_edit_summaries = Mock(side_effect=[[SkipReason.NO_PHRASE] * 8, KeyboardInterrupt])
        patch_context.setattr(OfflineEditor, "edit_summaries", mock_edit_summaries)
        assert run_command(input_path, output_path, *arguments) == 130
    assert run_command(input_path, output_path, *arguments) == 0
    expected_rows = read_jsonl(uninterrupted_path)[8:]
    assert len(expected_rows) == 2
    assert read_jsonl(output_path) == expected_rows


def test_command_rejects_max_length_below_prompt_overhead(articles_path, output_path, tiny_model, capsys):
    assert run_command(articles_path, output_path, f"--model={tiny_model}", "--max_length=20", "--pairs=minimal") == 1
    assert "increase --max_length" in capsys.readouterr().err


def test_command_rejects_input_path_as_output(articles_path):
    expected_bytes = articles_path.read_bytes()
    assert run_command(articles_path, articles_path) == 1
    assert articles_path.read_bytes() == expected_bytes


def test_corrupt_truncates_summarizer_prompt_but_stores_full_article(tmp_path, output_path, tiny_model, monkeypatch):
    replies = [
        Reply("```Mary Jones opened it.``` Article : more", "length", 0),
        Reply("Mary Jones opened it. Then she", "length", 0),
        Reply("Mary Jones opened", "length", 0),
    ]
    recorded_prompts = []

    def generate_replies(prompts, sampling, prompt_indices):
        recorded_prompts.extend(prompts)
        return iter(replies)

    fake_generator = types.SimpleNamespace(generate=generate_replies)
    monkeypatch.setattr("jaxsyn.inference.loading.load_model", lambda system: fake_generator)
    long_article = " ".join(map(make_article, range(100)))
    input_path = write_jsonl(tmp_path / "input.jsonl", [{"text": long_article}] * 3)
    system = describe(str(tiny_model))
    report = corrupt(input_path, output_path, system=system, max_length=128)
    assert len(recorded_prompts) == 3
    assert all(100 < len(system.chat.encode_prompt(prompt)) <= 128 for prompt in recorded_prompts)
    assert report.dropped == {"no complete summary": 1}
    actual_fields = [(row["chosen"], row["context"]) for row in read_jsonl(output_path)]
    assert actual_fields == [("Mary Jones opened it.", long_article)] * 2


@pytest.mark.parametrize(
    ("relative_path", "columns"),
    [("xsum/test.jsonl", {}), ("xlsum-ukrainian/consistency/ukrainian.csv", {"summary": "label"})],
)
def test_corrupt_produces_diverse_additions_on_public_data(public_data, output_path, relative_path, columns):
    report = corrupt(public_data / relative_path, output_path, columns=columns, limit=150)
    addition_counts = collections.Counter(row["addition"] for row in read_jsonl(output_path))
    assert report.pairs > 75
    assert max(addition_counts.values()) < 0.05 * report.pairs
