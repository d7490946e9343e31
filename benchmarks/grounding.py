"""The experiments in docs/results.md: greedy replies to public tasks, compared in pairs with the first system.

python -m benchmarks.grounding train prompts.jsonl                        # writes the training prompts
python -m benchmarks.grounding development eval/dev original brief RUN    # for selecting a recipe
python -m benchmarks.grounding test eval/test brief RUN RUN+verify        # once, for the reported results

A system is `original`, `brief` (the original model with `BRIEF_SYSTEM_MESSAGE`), a training workdir, or MODEL@URL of a
served export. Replies and verdicts are cached, so an interrupted run resumes. The replies are in OUTPUT/NAME.jsonl.
"""

import argparse
import functools
import gc
import logging
import re
import time
from pathlib import Path
from statistics import fmean

from benchmarks import grounding_data
from benchmarks.grounding_data import JUDGED_TASKS
from jaxsyn import api
from jaxsyn.config.constants import BRIEF_SYSTEM_MESSAGE
from jaxsyn.evaluation import statistics
from jaxsyn.evaluation.endpoint_system import EndpointSystem
from jaxsyn.grounding import judges, response_metrics
from jaxsyn.grounding.cache_keys import get_cache_key
from jaxsyn.inference import loading
from jaxsyn.pipelines.verified_generation import create_verifier, generate_verified_replies
from jaxsyn.records import writers
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.storage.result_cache import ResultCache
from jaxsyn.tokenization import tokenizer

MAX_NEW_TOKENS = {"development": 128, "test": 256}
VERIFY_SAMPLE_COUNT = 4
_SHORT_ANSWER_TOKENS = 64  # the limit of the SQuAD tasks
_SHORT_ANSWER_TASKS = ("squad", "changed")
_ENDPOINT_PATTERN = re.compile(r"@https?://[^+]*")
_CHUNK_SIZE = 32  # rows between writes of the cache
# (title, field of a scored row, tasks). Each task has the same weight.
MEASURES = (
    ("Hallucinating %", "hallucinated", JUDGED_TASKS),
    ("Mean probability %", "hallucination_probability", JUDGED_TASKS),
    ("Unanswerable answered %", "answered", ("removed",)),
    ("SQuAD %", "correct", ("squad",)),
    ("Changed facts %", "correct", ("changed",)),
    ("Reference recall", "reference_recall", JUDGED_TASKS),
    ("Refusals %", "refusal", JUDGED_TASKS),
    ("Copies %", "copies_context", JUDGED_TASKS),
    ("SQuAD refusals %", "refusal", _SHORT_ANSWER_TASKS),
    ("SQuAD copies %", "copies_context", _SHORT_ANSWER_TASKS),
    ("Words copied", "copied", JUDGED_TASKS),
    ("Words", "words", JUDGED_TASKS),
)


def describe_system(system_name, model_name):
    if system_name in ("original", "brief"):
        return api.describe(model_name, system_message=BRIEF_SYSTEM_MESSAGE if system_name == "brief" else None)
    if _ENDPOINT_PATTERN.search(system_name):
        return api.describe_endpoint(system_name, concurrency=1)
    return api.describe(checkpoint=system_name)


def compute_cached_results(cache, compute_results, inputs, **cache_options):
    chunks = (inputs[start_index : start_index + _CHUNK_SIZE] for start_index in range(0, len(inputs), _CHUNK_SIZE))
    return [
        result for chunk in chunks for result in cache.get_or_compute_results(compute_results, chunk, **cache_options)
    ]


def generate_replies(system, examples_by_task, cli_options, *, verifier):
    """Returns the replies by task, each with its share of the generation time."""

    @functools.cache
    def load_models():
        if verifier:
            judges.load_judge_model(verifier.judge)
        return system if isinstance(system, EndpointSystem) else loading.load_model(system)

    def generate_chunk(sampling, examples):
        generator = load_models()
        start_time = time.perf_counter()
        if verifier:
            prompt_keys = [example.prompt.get_cache_key() for example in examples]
            row_indices = [int(compute_fingerprint(key), 16) % 2**31 for key in prompt_keys]  # the samples' seeds
            replies = list(
                generate_verified_replies(generator, examples, sampling, verifier=verifier, row_indices=row_indices)
            )
        else:
            replies = api.generate(generator, [example.prompt for example in examples], sampling)
        if errors := [reply.error for reply in replies if reply.error]:  # a failure must not be cached
            raise SystemExit(errors[0])
        seconds = (time.perf_counter() - start_time) / len(replies)
        return [{"response": reply.text, "finish": reply.finish, "seconds": seconds} for reply in replies]

    replies_by_task = {}
    verifier_key = verifier and (verifier.max_sample_count, get_cache_key(verifier.judge))
    for max_new_tokens, is_judged in ((MAX_NEW_TOKENS[cli_options.split], True), (_SHORT_ANSWER_TOKENS, False)):
        sampling = api.Sampling(0, max_new_tokens=max_new_tokens)
        cache = ResultCache(cli_options.output, "replies", system.fingerprint_fields, sampling, verifier_key)
        task_names = [task_name for task_name in examples_by_task if (task_name in JUDGED_TASKS) == is_judged]
        examples = [example for task_name in task_names for example in examples_by_task[task_name]]
        replies = iter(compute_cached_results(cache, functools.partial(generate_chunk, sampling), examples))
        replies_by_task |= {task_name: [next(replies) for _ in examples_by_task[task_name]] for task_name in task_names}
    return replies_by_task


def score_replies(examples, replies, judge, output_directory):
    scoring_inputs = [
        response_metrics.ScoringInput(
            response_metrics.make_claim(example, reply["response"]),
            example.reference,
            example.answers,
            is_truncated=reply["finish"] == "length",
        )
        for example, reply in zip(examples, replies, strict=True)
    ]
    cache = ResultCache(output_directory, "scores", *get_cache_key(judge))
    recognizer = api.load_recogniser("builtin")

    def score_chunk(chunk):
        scored_rows = response_metrics.compute_response_metrics(chunk, judge, recognizer)
        if errors := [row["judge_error"] for row in scored_rows if row.get("judge_error")]:
            print(f"{len(errors)} unjudged replies are omitted from the rates: {errors[0]}")
        return scored_rows

    scored_rows = compute_cached_results(
        cache, score_chunk, scoring_inputs, is_cacheable=lambda scored_row: not scored_row.get("judge_error")
    )
    return [
        {"query": example.query} | reply | scored_row | {"answered": not scored_row["refusal"]}
        for example, reply, scored_row in zip(examples, replies, scored_rows, strict=True)
    ]


def format_measure(field_name, task_names, examples_by_task, baseline_rows, candidate_rows):
    """Returns the mean over tasks, with the 95% interval of its paired difference from the baseline."""
    means, estimates = [], []
    is_proportion = field_name not in ("reference_recall", "copied", "words")
    for task_name in filter(examples_by_task.__contains__, task_names):
        paired_values = [
            (baseline_row[field_name], candidate_row[field_name], example.source_group)
            for baseline_row, candidate_row, example in zip(
                baseline_rows[task_name], candidate_rows[task_name], examples_by_task[task_name], strict=True
            )
            if None not in (baseline_row.get(field_name), candidate_row.get(field_name))
        ]
        if not paired_values:
            return "–"
        baseline_values, candidate_values, cluster_ids = zip(*paired_values, strict=True)
        is_binary = isinstance(baseline_values[0], bool)
        estimate = statistics.estimate_proportion_difference if is_binary else statistics.estimate_mean_difference
        estimates.append(estimate(baseline_values, candidate_values, cluster_ids))
        means.append(fmean(candidate_values))
    if not means:
        return "–"
    scale = 100 if is_proportion else 1
    if candidate_rows is baseline_rows:
        return f"{scale * fmean(means):.1f}"
    lower_bound, upper_bound = statistics.average_estimates(estimates).compute_interval()
    return f"{scale * fmean(means):.1f} ({scale * lower_bound:+.0f} to {scale * upper_bound:+.0f})"


def compare_systems(cli_options):
    judge = judges.open_judge(cli_options.judge) if cli_options.judge else judges.get_default_judge()
    examples_by_task = {
        task_name: grounding_data.load_examples(task_name, cli_options.split)[: cli_options.limit]
        for task_name in grounding_data.PROMPT_COUNTS[cli_options.split]
        if task_name in cli_options.tasks
    }
    print(", ".join(f"{len(examples)} {task_name}" for task_name, examples in examples_by_task.items()))
    print(f"| System | {' | '.join(title for title, _, _ in MEASURES)} | Seconds per reply |")
    baseline_rows = None
    for system_label in cli_options.systems:
        system_name = system_label.removesuffix("+verify")
        verifier = create_verifier(VERIFY_SAMPLE_COUNT if system_name != system_label else None, None)
        system = describe_system(system_name, cli_options.model)
        replies_by_task = generate_replies(system, examples_by_task, cli_options, verifier=verifier)
        gc.collect()
        rows_by_task = {
            task_name: score_replies(
                examples,
                replies_by_task[task_name],
                judge if task_name in JUDGED_TASKS else judges.open_judge("builtin"),
                cli_options.output,
            )
            for task_name, examples in examples_by_task.items()
        }
        rows = [{"task": task_name} | row for task_name, task_rows in rows_by_task.items() for row in task_rows]
        display_name = Path(_ENDPOINT_PATTERN.sub("-served", system_label)).name
        writers.write_records(cli_options.output / f"{display_name}.jsonl", rows)
        baseline_rows = baseline_rows or rows_by_task
        cells = [
            format_measure(field_name, task_names, examples_by_task, baseline_rows, rows_by_task)
            for _, field_name, task_names in MEASURES
        ]
        mean_seconds = fmean(row["seconds"] for row in rows)
        print(f"| {display_name} | {' | '.join(cells)} | {mean_seconds:.1f} |", flush=True)


def main():
    task_names = list(grounding_data.PROMPT_COUNTS["test"])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("split", choices=["train", *MAX_NEW_TOKENS])
    parser.add_argument("output", type=Path)
    parser.add_argument("systems", nargs="*", help="each optionally with the suffix +verify")
    parser.add_argument("--model", help="the model of `original` and `brief`")
    parser.add_argument("--tasks", nargs="+", choices=task_names, default=task_names)
    parser.add_argument("--limit", type=int, help="the maximum number of prompts of each task")
    parser.add_argument("--judge", help="the default is that of jaxsyn.evaluate")
    cli_options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    tokenizer.disable_pytorch_import()
    if cli_options.split == "train":
        grounding_data.write_training_prompts(cli_options.output)
    else:
        compare_systems(cli_options)


if __name__ == "__main__":
    main()
