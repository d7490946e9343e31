"""Generation of preference pairs from a model's samples, and their ranking by the checks of synthetic tasks."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxsyn.data.tasks.synthetic.mixture import SYNTHETIC_TASKS, SampledProblem, TaskMixture
from jaxsyn.data.tasks.synthetic.problems import CheckResult
from jaxsyn.data.types import Reply
from jaxsyn.datagen import prompt_pairs
from jaxsyn.errors import UserError
from jaxsyn.grounding.rewards import BUILTIN_REWARD_NAME, RewardFunction
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.progress import create_progress_bar
from jaxsyn.records.resumable_writer import ResumableWriter
from jaxsyn.system import System

DEFAULT_TASKS = ",".join(SYNTHETIC_TASKS)
DEFAULT_PAIR_SAMPLING = Sampling(max_new_tokens=64)
_DEFAULT_PROMPT_COUNT = 500
_MAX_PROMPT_COUNT = 10**7
_MAX_SAMPLES_PER_PROMPT = 256


class _CheckedReply(NamedTuple):
    """A reply and the result of its task's check."""

    reply: Reply
    check_result: CheckResult

    @property
    def is_correct(self) -> bool:
        return self.reply.finish == "stop" and self.check_result.is_correct

    @property
    def is_incorrect(self) -> bool:
        """Whether the reply is complete and fails its check, or has a hallucination."""
        has_wrong_answer = self.reply.finish == "stop" and not self.check_result.is_correct
        return has_wrong_answer or bool(self.check_result.hallucinations)


def sample_pairs(
    system: System,
    output: str | Path,
    *,
    tasks: str | None = None,
    prompts: int | None = None,
    samples: int = 4,
    sampling: Sampling = DEFAULT_PAIR_SAMPLING,
    source: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    ranking: str = "reward",
    rewards: Sequence[str | RewardFunction] = (BUILTIN_REWARD_NAME,),
    judge: Judge | None = None,
    no_evidence: float = 0,
) -> collections.Counter[str]:
    """Writes a pair for each prompt that has both a better and a worse sample.

    Args:
        system: The model to sample from.
        output: The output file. The same arguments resume an interrupted run.
        tasks: Comma-separated task names or Python files, each as NAME or NAME:WEIGHT. The default is every task.
        prompts: The number of prompts. The default is 500 synthetic prompts, or every row of `source`.
        samples: The number of replies for each prompt.
        sampling: The sampling parameters. `sampling.seed` also seeds the prompts.
        source: The user's prompts, instead of `tasks`. The remaining arguments apply only to these prompts.
        columns: Maps field names to the column names of `source`.
        ranking: "reward" pairs the best and the worst sample; "context" pairs replies with and without the documents.
        rewards: The terms of the reward, as in `grpo.rewards`, or functions.
        judge: The judge of the built-in reward. The default is `judges.DEFAULT_JUDGE`.
        no_evidence: The probability that the built-in reward removes a question's evidence, as `grpo.no_evidence`.

    Returns:
        The number of pairs for each task, or for each variant of the prompts of `source`.

    Raises:
        UserError: If an argument is out of range, or if no prompt produces a pair.
    """
    if prompts is not None and not 1 <= prompts <= _MAX_PROMPT_COUNT:
        raise UserError(f"--prompts must be from 1 to {_MAX_PROMPT_COUNT:,}, not {prompts}")
    if not 2 <= samples <= _MAX_SAMPLES_PER_PROMPT:
        raise UserError(f"--samples must be from 2 to {_MAX_SAMPLES_PER_PROMPT}, not {samples}")
    if not sampling.temperature:
        raise UserError(f"--temperature must be positive, not {sampling.temperature}: greedy samples are all identical")
    if source is None:
        task_mixture = TaskMixture(DEFAULT_TASKS if tasks is None else tasks, sampling.seed)
        return _sample_task_pairs(
            system,
            output,
            task_mixture,
            prompt_count=prompts or _DEFAULT_PROMPT_COUNT,
            sample_count=samples,
            sampling=sampling,
        )
    if tasks is not None:
        raise UserError(f"--tasks={tasks} and --input={source} both supply the prompts; specify only one of them")
    return prompt_pairs.sample_prompt_pairs(
        system,
        source,
        output,
        sampling=sampling,
        sample_count=samples,
        ranking=ranking,
        reward_sources=rewards,
        judge=judge,
        columns=columns,
        max_prompt_count=prompts,
        no_evidence_probability=no_evidence,
    )


def _sample_task_pairs(
    system: System,
    output: str | Path,
    task_mixture: TaskMixture,
    *,
    prompt_count: int,
    sample_count: int,
    sampling: Sampling,
) -> collections.Counter[str]:
    run_identity = {  # the keys are part of the stored fingerprint
        "system": system.fingerprint_fields,
        "sampling": sampling,
        "tasks": task_mixture.compute_fingerprint(),
        "sizes": [prompt_count, sample_count],
    }
    with ResumableWriter(output, resume_key=run_identity) as pair_writer:
        if pending_indices := range(pair_writer.completed_row_count, prompt_count):
            from jaxsyn.inference import loading

            problems_to_generate, problems_to_check = itertools.tee(map(task_mixture.sample_problem, pending_indices))
            repeated_prompts = (problem.prompt for problem in problems_to_generate for _ in range(sample_count))
            prompt_indices = itertools.count(pending_indices.start * sample_count)
            replies = loading.load_model(system).generate(repeated_prompts, sampling, prompt_indices=prompt_indices)
            progress_bar = create_progress_bar(
                prompt_count, "prompt", initial=pending_indices.start, items=problems_to_check
            )
            for problem in progress_bar:
                problem_replies = list(itertools.islice(replies, sample_count))
                pair_writer.add_row(_make_pair_row(problem, problem_replies))
        pair_counts = collections.Counter(row["task"] for row in pair_writer.read_rows())
        if not pair_counts:
            raise UserError(
                f"no prompt has both a correct and an incorrect sample, so {output} was not written: "
                f"increase --samples (currently {sample_count}) or select other --tasks"
            )
    return pair_counts


def _make_pair_row(sampled_problem: SampledProblem, replies: Sequence[Reply]) -> dict[str, Any] | None:
    """Returns the row of the highest-scoring pair of a correct and an incorrect reply, or None if there is no pair."""
    checked_replies = [_CheckedReply(reply, sampled_problem.problem.check_reply(reply)) for reply in replies]
    correct_replies = [reply for reply in checked_replies if reply.is_correct]
    incorrect_replies = [reply for reply in checked_replies if reply.is_incorrect]
    if not correct_replies or not incorrect_replies:
        return None
    chosen_sample, rejected_sample = max(itertools.product(correct_replies, incorrect_replies), key=_get_pair_priority)
    return {
        "prompt": sampled_problem.prompt.text,
        "chosen": chosen_sample.reply.text,
        "rejected": rejected_sample.reply.text,
        "context": sampled_problem.prompt.context,
        "task": sampled_problem.task_name,
        "invented": rejected_sample.check_result.hallucinations,
    }


def _get_pair_priority(pair: tuple[_CheckedReply, _CheckedReply]) -> tuple[bool, int]:
    """Ranks a hallucinated rejected reply first, then a smaller length difference, which limits length bias."""
    chosen_sample, rejected_sample = pair
    length_difference = abs(len(chosen_sample.reply.text) - len(rejected_sample.reply.text))
    return bool(rejected_sample.check_result.hallucinations), -length_difference
