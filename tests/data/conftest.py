"""Fixtures for the tests of `jaxsyn.data`."""

import pytest

from jaxsyn.storage.atomic_write import write_json


@pytest.fixture
def squad_file(tmp_path):
    """A file in SQuAD's published layout, with 200 questions about one paragraph."""
    questions = [
        {"question": f"q{question_index}?", "answers": [{"text": "a"}, {"text": "b"}] * 2}
        for question_index in range(200)
    ]
    squad_path = tmp_path / "squad.json"
    write_json(squad_path, {"version": "1.1", "data": [{"paragraphs": [{"context": "c", "qas": questions}]}]})
    return squad_path
