"""Tests of the names task, its name sources and its reply check."""

import re
import sys

import pytest

from jaxsyn.data.tasks.names import NamesTask, check_names
from jaxsyn.data.tasks.synthetic.problems import CheckResult
from jaxsyn.data.types import Example, Prompt
from jaxsyn.errors import UserError

NAME_LIST = "Emily Stone\nWill Page\nEric O'Neil\nMary-Jo de Vries\nЄва Шевченко"
NAMES_EXAMPLE = Example(Prompt.from_text(NAME_LIST, NAME_LIST), "Emily Stone, Eric O'Neil")
CORRECT_RESULT = CheckResult(is_correct=True, hallucinations=[], is_empty=False)


@pytest.mark.parametrize("list_length", [1, 20, 100, 1500])
def test_generate_example_reference_matches_prompt(list_length):
    names_task = NamesTask(list_length=list_length)
    for example_index in range(20):
        example = names_task.generate_example(example_index)
        _, *names, _, query = example.prompt.text.split("\n")
        initial_letter = re.search(r"starts with (\w) in", query)[1]
        assert len(set(names)) == list_length
        assert example.prompt.context == "\n".join(names)
        assert example.reference == ", ".join([name for name in names if name.startswith(initial_letter)][:5]) != ""
        assert check_names(example, example.reference) == CORRECT_RESULT


def test_generate_example_depends_only_on_seed_split_and_index():
    assert NamesTask(seed=1).generate_example(10**12) == NamesTask(seed=1).generate_example(10**12)
    example_keys = [
        (seed, split_name, example_index)
        for seed in (0, 1)
        for split_name in ("train", "held_out")
        for example_index in range(20)
    ]
    assert len(
        {
            NamesTask(seed=seed).generate_example(example_index, split_name).prompt
            for seed, split_name, example_index in example_keys
        }
    ) == len(example_keys)


@pytest.mark.parametrize(
    "reply",
    [
        "Emily Stone and Eric O’Neil.",
        "The first 5 names that start with E are:\n1. Emily Stone\n2) Eric O'Neil\n\nI hope this helps!",
        "Certainly! Here's the list:\n- **Emily Stone**\n- __Eric O'Neil__",
        '["Emily Stone", "Eric O\'Neil"]',
        "## Matching Names\nI. Emily Stone\nII. Eric O'Neil",
        "Looking at the list, there are two: 'emily stone', 'ERIC O'NEIL'. Unfortunately there are no more.",
        "Emily Stone, Eric O'Neil\n\nTheref",
    ],
)
def test_check_names_ignores_formatting_and_surrounding_text(reply):
    assert check_names(NAMES_EXAMPLE, reply) == CORRECT_RESULT


@pytest.mark.parametrize(
    ("reply", "expected_hallucinations"),
    [
        ("Eric O'Neil, Emily Stone", []),
        ("Emily Stone, Eric O'Neil, Will Page, Mary-Jo de Vries, Єва Шевченко", []),
        ("Emily, Eric", []),
        ("Emily Stone, Eric O'Ne", []),
        ("Emily Page, Eric O'Neil", ["Emily Page"]),
        ("Emily Stoneman.", ["Emily Stoneman"]),
        ("Emily Sto, Eric O'Neil", ["Emily Sto"]),
        ("The names are Edgar, Elspeth and Emily Stone.", ["Edgar", "Elspeth"]),
        ("1. Wally\n2. Wally\n", ["Wally"]),
        ("Edward is the only one.", ["Edward"]),
        ("emily jones\n", ["emily jones"]),
        ("J.P. Stone\n", ["JP Stone"]),
        ("Єва Коваль.", ["Єва Коваль"]),
    ],
)
def test_check_names_lists_hallucinations_of_incorrect_reply(reply, expected_hallucinations):
    assert check_names(NAMES_EXAMPLE, reply) == CheckResult(
        is_correct=False, hallucinations=expected_hallucinations, is_empty=False
    )


def test_check_names_flags_name_prefix_in_untruncated_reply():
    assert check_names(NAMES_EXAMPLE, "Emily Sto", is_truncated=False).hallucinations == ["Emily Sto"]


@pytest.mark.parametrize("reply", ["", "There are no names that start with E.", "E, F, G", "No, I will not.", "1.\n2."])
def test_check_names_marks_reply_without_names_as_empty(reply):
    assert check_names(NAMES_EXAMPLE, reply) == CheckResult(is_correct=False, hallucinations=[], is_empty=True)


@pytest.mark.parametrize(
    ("file_name", "file_content"),
    [
        ("a.txt", "Ada Abel\n\nBo  van Berg\nÉmile Côté\n"),
        ("a.csv", "Name\nAda Abel\nBo van Berg\nÉmile Côté\n"),
        ("a.csv", "First Name;Last Name\nAda;Abel\nBo;van Berg\nÉmile;Côté\n"),
    ],
)
def test_names_task_recombines_names_from_file(tmp_path, file_name, file_content):
    file_path = tmp_path / file_name
    file_path.write_text(file_content, encoding="utf-8")
    examples = [NamesTask(file_path, 3).generate_example(example_index) for example_index in range(30)]
    assert {full_name for example in examples for full_name in example.prompt.context.split("\n")} == {
        f"{first_name} {last_name}"
        for first_name in ("Ada", "Bo", "Émile")
        for last_name in ("Abel", "van Berg", "Côté")
    }
    assert all(check_names(example, example.reference).is_correct for example in examples)
    with pytest.raises(UserError, match="too few"):
        NamesTask(file_path, 100)


@pytest.mark.parametrize("invalid_line", ["Cher", "Abel, Ada"])
def test_names_task_reports_line_of_invalid_name(tmp_path, invalid_line):
    (tmp_path / "a.txt").write_text(f"Bo Berg\n{invalid_line}\n")
    with pytest.raises(UserError, match=r"a\.txt:2"):
        NamesTask(tmp_path / "a.txt", 1)


def test_names_task_reports_missing_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "names_dataset", None)
    with pytest.raises(UserError, match=r"jaxsyn\[names\]"):
        NamesTask("names-dataset")
