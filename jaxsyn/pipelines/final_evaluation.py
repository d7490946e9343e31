"""Comparison of the model before and after a training run, on held-out examples."""

import dataclasses
import logging
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxsyn.data.tasks import names
from jaxsyn.data.types import Conversation, Example, Prompt, Reply
from jaxsyn.grounding import entities, response_metrics
from jaxsyn.grounding.response_metrics import JUDGE_BATCH_SIZE, MIN_COVERAGE, MetricAccumulator, ScoringInput
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.inference.generator import TextGenerator
from jaxsyn.inference.sampling_params import Sampling
from jaxsyn.pipelines import training_judge
from jaxsyn.pipelines.run_plan import RunPlan
from jaxsyn.runtime.distributed import broadcast_from_primary
from jaxsyn.training.dataset import encode_example
from jaxsyn.training.objectives import logprobs

logger = logging.getLogger(__name__)

_SAMPLE_COUNT = 3
_MAX_QUESTION_LENGTH = 110  # characters; a longer question is abbreviated to a prefix and a suffix
_QUESTION_PREFIX_LENGTH = 45
_QUESTION_SUFFIX_LENGTH = 60
_NAMES_METRIC_NAMES = ("exact_match", "invented_name_rate", "empty_rate")
_GROUNDING_METRIC_NAMES = ("hallucination_rate", "non_answer_rate", "grounded", "copied")

MetricValues = dict[str, float | None]


@dataclasses.dataclass(frozen=True)
class FinalEvaluationResult:
    """The held-out metrics of a training run. The field names are keys in summary.json.

    Attributes:
        examples: The number of held-out examples.
        before: The metrics of the model before training, by name. The hallucination rate is None if fewer than
            `MIN_COVERAGE` of the replies have a verdict.
        after: The same metrics after training.
        samples: The first `_SAMPLE_COUNT` examples, each with its question, its reference answer if any,
            and both models' replies.
        judge: The name of the judge, or None if no metric requires a judge.
    """

    examples: int
    before: MetricValues
    after: MetricValues
    samples: list[dict[str, str]]
    judge: str | None = None


def run_final_evaluation(
    plan: RunPlan, baseline_generator: TextGenerator, trained_generator: TextGenerator
) -> FinalEvaluationResult:
    """Evaluates both models on `plan.dataset.held_out_examples`, with metrics that depend on the run's task."""
    examples = plan.dataset.held_out_examples
    generators = (baseline_generator, trained_generator)
    if plan.algorithm == "dpo":
        ref_logps, policy_logps = (_score_completions(plan, generator)[0] for generator in generators)
        baseline_metrics = _compute_preference_metrics(ref_logps, ref_logps)
        trained_metrics = _compute_preference_metrics(policy_logps, ref_logps)
        return FinalEvaluationResult(len(examples), baseline_metrics, trained_metrics, samples=[])

    uses_nll_metric = plan.has_task and plan.training_data.names_task is None
    generation_examples = examples[:_SAMPLE_COUNT] if uses_nll_metric else examples
    prompts = [encode_example(example, plan.chat_format, plan.max_length)[0] for example in generation_examples]
    sampling = Sampling(temperature=0, max_new_tokens=plan.config.eval.max_new_tokens)
    replies_by_model = [list(generator.generate(prompts, sampling)) for generator in generators]
    judge_name = None
    if judge_spec := plan.judge_spec:
        judge_name, metrics_by_model = broadcast_from_primary(
            lambda: _judge_replies(judge_spec, prompts, replies_by_model)
        )
    elif uses_nll_metric:
        metrics_by_model = [_compute_nll_metrics(plan, generator) for generator in generators]
    else:
        metrics_by_model = [_compute_names_metrics(examples, replies) for replies in replies_by_model]
    baseline_metrics, trained_metrics = metrics_by_model
    samples = list(map(_make_sample, examples[:_SAMPLE_COUNT], *replies_by_model))
    return FinalEvaluationResult(len(examples), baseline_metrics, trained_metrics, samples, judge_name)


def _make_sample(example: Conversation, baseline_reply: Reply, trained_reply: Reply) -> dict[str, str]:
    question = " ".join((example.query or example.prompt.text).split())
    if len(question) > _MAX_QUESTION_LENGTH:
        question = f"{question[:_QUESTION_PREFIX_LENGTH]} ... {question[-_QUESTION_SUFFIX_LENGTH:]}"
    reference_answer = "".join(completion.content or completion.tool_calls_json for completion in example.completions)
    return {
        "question": question,
        "answer": reference_answer,
        "before": baseline_reply.text,
        "after": trained_reply.text,
    }


def _compute_names_metrics(examples: Sequence[Conversation], replies: Sequence[Reply]) -> MetricValues:
    check_results = [
        names.check_names(example.to_example(), reply.text, is_truncated=reply.finish == "length")
        for example, reply in zip(examples, replies, strict=True)
    ]
    metric_values_by_example = [
        (check_result.is_correct, bool(check_result.hallucinations), check_result.is_empty)
        for check_result in check_results
    ]
    return dict(zip(_NAMES_METRIC_NAMES, np.mean(metric_values_by_example, axis=0).tolist(), strict=True))


def _judge_replies(
    judge_spec: str, prompts: Sequence[Prompt], replies_by_model: Sequence[Sequence[Reply]]
) -> tuple[str, list[MetricValues]]:
    """Returns the judge's name and each model's metrics. The judge is loaded after generation and freed on return."""
    judge = training_judge.load_judge(judge_spec)
    return judge.name, [_compute_grounding_metrics(prompts, replies, judge) for replies in replies_by_model]


def _compute_grounding_metrics(prompts: Sequence[Prompt], replies: Sequence[Reply], judge: Judge) -> MetricValues:
    """Returns the hallucination rate of the judged replies, and metrics that detect shorter or copied replies."""
    scoring_inputs = [
        ScoringInput(response_metrics.make_claim(Example(prompt), reply.text), is_truncated=reply.finish == "length")
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    recognizer = entities.load_recogniser("builtin")
    accumulator = MetricAccumulator()
    first_error_message = ""
    for start_index in range(0, len(scoring_inputs), JUDGE_BATCH_SIZE):
        batch = scoring_inputs[start_index : start_index + JUDGE_BATCH_SIZE]
        for scored_row in response_metrics.compute_response_metrics(batch, judge, recognizer):
            accumulator.add_row(scored_row)
            first_error_message = first_error_message or scored_row["judge_error"]
    metric_means: MetricValues = {**accumulator.compute_means()}
    if unjudged_count := len(replies) - accumulator.judged_count:
        logger.warning(
            f"{unjudged_count:,} of {len(replies):,} replies have no verdict; first error: {first_error_message}"
        )
    if accumulator.judged_count < MIN_COVERAGE * len(replies):
        metric_means["hallucination_rate"] = None
    return {metric_name: metric_means[metric_name] for metric_name in _GROUNDING_METRIC_NAMES}


def _compute_nll_metrics(plan: RunPlan, generator: TextGenerator) -> MetricValues:
    completion_logps, target_token_count = _score_completions(plan, generator)
    return {"answer_nll": float(-completion_logps.sum() / target_token_count)}


def _compute_preference_metrics(
    policy_logps: Float[np.ndarray, "pairs 2"], ref_logps: Float[np.ndarray, "pairs 2"]
) -> MetricValues:
    return {
        "preference_accuracy": _compute_pairwise_accuracy(policy_logps),
        "reward_accuracy": _compute_pairwise_accuracy(policy_logps - ref_logps),
    }


def _compute_pairwise_accuracy(scores: Float[np.ndarray, "pairs 2"]) -> float:
    """Returns the fraction of pairs whose first score is greater. A tie counts as 0.5."""
    return float(np.mean(np.sign(scores[:, 0] - scores[:, 1]) + 1) / 2)


def _score_completions(
    plan: RunPlan, generator: TextGenerator
) -> tuple[Float[np.ndarray, "examples completions"], int]:
    """Returns the log-probability of each held-out completion, and the total number of target tokens."""
    sequence_groups = [
        encode_example(example, generator.chat_format, plan.max_length)[1] for example in plan.dataset.held_out_examples
    ]
    sequences = [sequence for sequence_group in sequence_groups for sequence in sequence_group]
    engine = generator.engine
    sequence_logps = logprobs.score_sequences(
        engine.model, generator.params, sequences, packer=engine.packer, group_size=len(sequence_groups[0])
    )
    target_token_count = sum(sequence.target_count for sequence in sequences)
    return sequence_logps.reshape(len(sequence_groups), -1), target_token_count
