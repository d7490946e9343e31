"""JSON Lines input and output that is independent of jaxsyn's readers and writers."""

import json


def write_jsonl(jsonl_path, rows):
    """Writes `rows` to `jsonl_path`, and returns `jsonl_path`."""
    jsonl_path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return jsonl_path


def read_jsonl(jsonl_path):
    """Returns the rows of `jsonl_path`."""
    return [json.loads(line) for line in jsonl_path.read_text().splitlines()]
