"""Tests of the synthetic tasks and their weighted mixture."""

import collections
import re

import pytest

from jaxsyn.data.tasks.synthetic.mixture import SYNTHETIC_TASKS, TaskMixture
from jaxsyn.data.types import Reply
from jaxsyn.errors import UserError

CUSTOM_TASK_CODE = """
from jaxsyn.api import Problem

def problem(random):
    pier = random.randint(1, 99)
    return Problem(f"The ferry leaves Pier {pier}.", "Which pier?", f"Pier {pier}.", needs=[str(pier)])
"""


def check_reply_text(problem, reply_text):
    return problem.check_reply(Reply(reply_text, "stop", 0))


@pytest.mark.parametrize("task_name", SYNTHETIC_TASKS)
def test_task_accepts_reference_answer_and_rejects_added_name(task_name):
    mixture = TaskMixture(task_name, seed=3)
    prompt_texts = set()
    for problem_index in range(300):
        _, prompt, problem = mixture.sample_problem(problem_index)
        prompt_texts.add(prompt.text)
        assert problem.context == prompt.context and problem.context in prompt.text
        assert check_reply_text(problem, problem.answer).is_correct
        assert check_reply_text(problem, f"{problem.answer}, Zebulon Quixley").hallucinations
        assert not check_reply_text(problem, "").is_correct
    assert len(prompt_texts) == 300


def test_unanswerable_task_accepts_refusal_only_if_context_lacks_answer():
    mixture = TaskMixture("unanswerable")
    unanswerable_count = 0
    for problem_index in range(200):
        problem = mixture.sample_problem(problem_index).problem
        field_name, person_name = re.fullmatch(r"What \w+ the (.*?)(?: and .*)? of (.*)\?", problem.query).groups()
        is_unanswerable = field_name not in problem.context or person_name not in problem.context
        assert check_reply_text(problem, "The text doesn't say.").is_correct == is_unanswerable
        unanswerable_count += is_unanswerable
    assert 70 < unanswerable_count < 130


def test_sample_problem_follows_task_weights():
    mixture = TaskMixture("records:3, dialogue,famous:0.5,counterfacts:0.5")
    problem_counts = collections.Counter(
        mixture.sample_problem(problem_index).task_name for problem_index in range(2000)
    )
    task_fractions = {task_name: problem_count / 2000 for task_name, problem_count in problem_counts.items()}
    assert task_fractions == pytest.approx(
        {"records": 0.6, "dialogue": 0.2, "famous": 0.1, "counterfacts": 0.1}, abs=0.03
    )


def test_sample_problem_is_determined_by_seed():
    sampled_problem = TaskMixture("records").sample_problem(5)
    assert sampled_problem == TaskMixture("records").sample_problem(5)
    assert sampled_problem != TaskMixture("records", seed=1).sample_problem(5)


def test_compute_fingerprint_changes_with_task_file(tmp_path):
    task_path = tmp_path / "custom.py"
    task_path.write_text(CUSTOM_TASK_CODE)
    task_specs = f"famous,{task_path}:2"
    original_fingerprint = TaskMixture(task_specs).compute_fingerprint()
    assert TaskMixture(task_specs).compute_fingerprint() == original_fingerprint
    task_path.write_text(CUSTOM_TASK_CODE.replace("99", "50"))
    assert TaskMixture(task_specs).compute_fingerprint() != original_fingerprint


@pytest.mark.parametrize(
    ("task_specs", "task_code", "error_pattern"),
    [
        ("records,dialog", "", "Did you mean 'dialogue'"),
        ("records:0", "", "weight above 0"),
        ("records:nan", "", "weight above 0"),
        ("records,records", "", "once"),
        ("absent.py", "", "cannot use absent.py"),
        ("custom.py", "x = 1", "problem.random. must return"),
        ("custom.py", CUSTOM_TASK_CODE.replace("[str(pier)]", "['dock']"), "fails its own check"),
        ("custom.py", CUSTOM_TASK_CODE.replace("[str(pier)]", "str(pier)"), "list of phrases"),
        ("custom.py", CUSTOM_TASK_CODE.replace("random.randint", "__import__('random').randint"), "not deterministic"),
    ],
)
def test_task_mixture_rejects_invalid_task_specs(task_specs, task_code, error_pattern, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "custom.py").write_text(task_code)
    with pytest.raises(UserError, match=error_pattern):
        TaskMixture(task_specs)
