"""Tests of the summarization splits."""

from jaxsyn.data.tasks.summaries import has_min_words, read_summary_records
from jaxsyn.records.writers import write_records


def test_read_summary_records_slices_only_xlsum_splits(tmp_path):
    for split_name, row_count in [("train", 10_005), ("test", 3_004), ("val", 2)]:
        rows = [
            {"text": f"{split_name} {row_index}", "summary": "word " * (18 + row_index % 4)}
            for row_index in range(row_count)
        ]
        write_records(tmp_path / "custom" / f"{split_name}.jsonl", rows)
        xlsum_rows = ({"id": "1", "url": "https://www.bbc.com/x", "title": "t"} | row for row in rows)
        write_records(tmp_path / "xlsum" / f"ukrainian_{split_name}.jsonl", xlsum_rows)

    def read_articles(directory_name, split_name, min_words=0):
        records = read_summary_records(tmp_path / directory_name, split_name)
        return [record["text"] for record in records if has_min_words(record["summary"], min_words)]

    split_names = ("train", "test", "alignment")
    assert [len(read_articles("xlsum", split_name)) for split_name in split_names] == [10_000, 3_000, 4]
    assert read_articles("xlsum", "alignment", min_words=20) == ["test 3002", "test 3003"]
    assert [len(read_articles("custom", split_name)) for split_name in split_names] == [10_005, 3_004, 2]
