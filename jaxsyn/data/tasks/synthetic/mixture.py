"""A weighted mixture of built-in and user-defined synthetic tasks."""

import difflib
import math
import runpy
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import NamedTuple

from jaxsyn.data import prompts
from jaxsyn.data.tasks.synthetic import counterfactual_context, entity_summarization, record_lookup, speaker_attribution
from jaxsyn.data.tasks.synthetic.problems import Problem
from jaxsyn.data.types import Prompt, Reply
from jaxsyn.errors import UserError
from jaxsyn.storage import fingerprint

ProblemGenerator = Callable[[Random], Problem]

# The keys are the values of `--tasks`. Their order determines the problems of the default mixture.
SYNTHETIC_TASKS: dict[str, ProblemGenerator] = {
    "records": record_lookup.generate_record_problem,
    "dialogue": speaker_attribution.generate_dialogue_problem,
    "counterfacts": counterfactual_context.generate_counterfactual_problem,
    "unanswerable": record_lookup.generate_unanswerable_problem,
    "famous": entity_summarization.generate_entity_summary_problem,
}
_PROMPT_TEMPLATES = (
    "{context}\n\n{query}",
    "Context:\n{context}\n\nQuestion: {query}",
    "{query}\n\nUse only this text:\n{context}",
)
_FINGERPRINT_PROBLEM_COUNT = 64
_VALIDATION_SEED_COUNT = 20


class SampledProblem(NamedTuple):
    """A problem, with the name of its task and its formatted prompt."""

    task_name: str
    prompt: Prompt
    problem: Problem


class TaskMixture:
    """An indexable, seeded sequence of problems from several tasks.

    Args:
        task_specs: Comma-separated task names or Python files with optional weights, as in "records:2,custom.py:0.5".
        seed: The sampling seed.

    Raises:
        UserError: If a task is unknown, repeated or invalid, or if a weight is not finite and positive.
    """

    def __init__(self, task_specs: str, seed: int = 0) -> None:
        self._seed = seed
        self._weights: dict[str, float] = {}
        for task_name, weight in map(parse_weighted_name, filter(str.strip, task_specs.split(","))):
            if task_name in self._weights:
                raise UserError(f"tasks={task_specs!r} repeats {task_name}; specify each task once")
            if not 0 < weight < math.inf:
                raise UserError(f"tasks={task_specs!r}: {task_name} requires a finite weight above 0, not {weight}")
            self._weights[task_name] = weight
        if not self._weights:
            raise UserError(
                f"tasks={task_specs!r} is empty; specify any of {', '.join(SYNTHETIC_TASKS)}, or a Python file"
            )
        self._generators = {task_name: _load_problem_generator(task_name) for task_name in self._weights}

    def sample_problem(self, problem_index: int) -> SampledProblem:
        """Returns the problem at `problem_index`, which depends only on the tasks, the seed and `problem_index`."""
        rng = Random(f"mixture {self._seed} train {problem_index}")
        [task_name] = rng.choices(list(self._weights), list(self._weights.values()))
        problem = self._generators[task_name](rng)
        candidate_prompts = [prompts.build_passage_prompt(problem.context, problem.query)]
        for template in _PROMPT_TEMPLATES:
            prompt_text = template.format(context=problem.context, query=problem.query)
            candidate_prompts.append(Prompt.from_text(prompt_text, problem.context))
        return SampledProblem(task_name, rng.choice(candidate_prompts), problem)

    def compute_fingerprint(self) -> str:
        """Returns a hash of the task weights and of the first `_FINGERPRINT_PROBLEM_COUNT` problems."""
        problems = [self.sample_problem(problem_index).problem for problem_index in range(_FINGERPRINT_PROBLEM_COUNT)]
        return fingerprint.compute_fingerprint(self._weights, problems)


def parse_weighted_name(weighted_name: str) -> tuple[str, float]:
    """Parses "NAME" or "NAME:WEIGHT". The default weight is the integer 1, as in stored fingerprints."""
    name, _, weight_text = weighted_name.rpartition(":")
    try:
        return (name.strip(), float(weight_text)) if name else (weighted_name.strip(), 1)
    except ValueError:
        return weighted_name.strip(), 1


def _load_problem_generator(task_name: str) -> ProblemGenerator:
    if task_name in SYNTHETIC_TASKS:
        return SYNTHETIC_TASKS[task_name]
    if not task_name.endswith(".py"):
        similar_names = difflib.get_close_matches(task_name, SYNTHETIC_TASKS, n=1)
        suggestion = f" Did you mean {similar_names[0]!r}?" if similar_names else ""
        raise UserError(
            f"there is no task {task_name!r}: choose from {', '.join(SYNTHETIC_TASKS)}, "
            f"or pass a Python file.{suggestion}"
        )
    try:
        generate_problem = runpy.run_path(str(Path(task_name).expanduser()))["problem"]
        _validate_problem_generator(generate_problem)
    except Exception as error:  # user code can raise any exception
        cause = error if isinstance(error, UserError) else repr(error)
        raise UserError(f"cannot use {task_name}, whose problem(random) must return a Problem: {cause}") from None
    return generate_problem


def _validate_problem_generator(generate_problem: ProblemGenerator) -> None:
    for seed in range(_VALIDATION_SEED_COUNT):
        problem = generate_problem(Random(seed))
        if problem != generate_problem(Random(seed)):
            raise UserError(
                f"problem(random) is not deterministic for seed {seed}, so a run could not resume; "
                "sample only from `random`"
            )
        if not problem.check_reply(Reply(problem.answer, "stop", 0)).is_correct:
            raise UserError(f"the answer {problem.answer!r} fails its own check (Problem.check_reply) for seed {seed}")
