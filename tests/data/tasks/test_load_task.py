"""Tests of the evaluation task loaders."""

import pytest

from jaxsyn.data.reference_prompts import read_reference_prompts
from jaxsyn.data.tasks import load_task
from jaxsyn.errors import UserError
from jaxsyn.records.writers import write_records
from jaxsyn.storage.atomic_write import write_json


def count_words(text):
    return len(text.split())


def load_examples(task_name, data_source=None, *, count_tokens=count_words, **task_options):
    return load_task(task_name, data_source and str(data_source), count_tokens=count_tokens, **task_options)


def test_load_task_reads_both_squad_layouts(tmp_path, squad_file):
    def read_fields(file_path):
        return [(example.prompt, example.answers, example.reference) for example in load_examples("squad", file_path)]

    rows = [
        {"context": "c", "question": f"q{question_index}?", "answers": {"text": ["a", "b"]}}
        for question_index in range(200)
    ]
    hub_file = tmp_path / "flat.parquet"
    write_records(hub_file, rows)
    expected_fields = read_fields(squad_file)
    assert read_fields(hub_file) == expected_fields
    assert expected_fields[0][1:] == (("a", "b"), "a")
    assert read_reference_prompts(squad_file, 0) == read_reference_prompts(hub_file, 0)


def test_load_task_with_smaller_limit_returns_prefix(squad_file):
    for task_name, data_source in [("squad", squad_file), ("names", None)]:
        examples = load_examples(task_name, data_source, limit=5)
        assert examples == load_examples(task_name, data_source, limit=50)[:5]
        assert examples != load_examples(task_name, data_source, limit=5, seed=1)


def test_load_task_filters_both_msmarco_layouts_identically(tmp_path):
    query_types = ["description", "numeric", "description"]
    selection_flags = [1, 1, 0]
    hub_layout = [
        {
            "query": "q",
            "query_type": query_type,
            "answers": ["a"],
            "passages": {"is_selected": [0, is_selected], "passage_text": ["x", "y"]},
        }
        for query_type, is_selected in zip(query_types, selection_flags, strict=True)
    ]
    published_layout = {
        "query": dict.fromkeys("012", "q"),
        "answers": {row_key: ["a"] for row_key in "012"},
        "query_type": {str(row_index): query_type.upper() for row_index, query_type in enumerate(query_types)},
        "passages": {
            str(row_index): [{"is_selected": 0, "passage_text": "x"}, {"is_selected": is_selected, "passage_text": "y"}]
            for row_index, is_selected in enumerate(selection_flags)
        },
    }
    for layout in (hub_layout, published_layout):
        write_json(tmp_path / "a.json", layout)
        (example,) = load_examples("msmarco", tmp_path / "a.json")
        assert (example.prompt.context, example.query, example.reference) == ("- x\n- y", "q", "a")


def test_load_task_merges_qmsum_spans_and_skips_long_or_duplicate_entries(tmp_path):
    meeting = {
        "meeting_transcripts": [
            {"speaker": "A", "content": turn_text} for turn_text in ("t0", "t1", "t2", "t3", "long " * 1799)
        ],
        "specific_query_list": [
            {"query": "q", "answer": "a", "relevant_text_span": [["2", "3"], ["0", "0"], ["2", "2"]]},
            {"query": "long", "answer": "a", "relevant_text_span": [["4", "4"]]},
        ],
    }
    write_json(tmp_path / "train" / "one.json", meeting)
    write_records(tmp_path / "jsonl" / "train.jsonl", [meeting])
    assert [example.prompt.context for example in load_examples("qmsum", tmp_path)] == ["A: t0\nA: t2\nA: t3"]


def test_load_task_preserves_custom_order_and_groups_by_document(tmp_path):
    rows = [
        {"Body": document_text, "query": f"q{row_index}", "reference": "r" * row_index}
        for row_index, document_text in enumerate("aba")
    ]
    write_records(tmp_path / "a.csv", rows)
    examples = load_examples("custom", tmp_path / "a.csv", columns={"context": "Body"})
    assert [(example.query, example.reference) for example in examples] == [("q0", None), ("q1", "r"), ("q2", "rr")]
    assert examples[0].source_group == examples[2].source_group != examples[1].source_group
    with pytest.raises(UserError, match=r"a\.csv:2: no 'context'"):
        load_examples("custom", tmp_path / "a.csv")


@pytest.mark.parametrize(("task_name", "repository"), [("qmsum", "Yale-LILY/QMSum"), ("aci", "wyim/aci-bench")])
def test_load_task_error_names_dataset_repository(tmp_path, squad_file, task_name, repository):
    for data_source in (None, tmp_path / "nowhere", tmp_path):
        with pytest.raises(UserError, match=repository):
            load_examples(task_name, data_source)


def test_load_task_matches_paper_qmsum_example_count(public_data):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(public_data / "model-configs/Llama-2-7b-chat-hf/tokenizer.json"))

    def count_tokens(text):
        return len(tokenizer.encode(text, add_special_tokens=False))

    examples = load_examples("qmsum", public_data / "qmsum", count_tokens=count_tokens)
    assert abs(len(examples) - 852) <= 6


@pytest.mark.parametrize(
    ("task_name", "relative_path", "columns", "expected_count"),
    [
        ("aci", "aci-bench", None, 207),
        ("msmarco", "ms-marco", None, 98),
        ("squad", "squad/xquad.en.json", None, 1190),
        ("summaries", "xsum", None, 1000),
        ("summaries", "xlsum-ukrainian/coherence", {"summary": "label"}, 151),
    ],
)
def test_load_task_reads_published_datasets(public_data, task_name, relative_path, columns, expected_count):
    examples = load_examples(task_name, public_data / relative_path, columns=columns)
    assert len(examples) == expected_count
    for example in examples:
        assert example.prompt.context and example.prompt.context in example.prompt.text
        assert example.source_group
    assert sum(bool(example.reference) for example in examples) > 0.9 * expected_count
