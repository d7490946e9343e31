import dataclasses
import json
import types

import filelock
import pytest

from jaxsyn.clients.llm_settings import LlmSettings
from jaxsyn.config.resolution import resolve_config
from jaxsyn.data.prompts import build_passage_prompt
from jaxsyn.data.tasks.names import NamesTask
from jaxsyn.data.types import Example, Prompt
from jaxsyn.errors import UserError
from jaxsyn.evaluation.comparison import evaluate
from jaxsyn.evaluation.reporting.terminal import format_results
from jaxsyn.evaluation.verdict import BETTER, LESS_CONTENT, NO_DIFFERENCE, WITHHELD, WORSE
from jaxsyn.grounding.judges import load_judge
from jaxsyn.inference.sampling_params import Sampling
from tests.helpers.fake_systems import (
    HALLUCINATED_NAME,
    FakeSystem,
    RecordingJudge,
    generate_faithful_response,
    make_bridge_examples,
    make_hallucinating_generator,
)
from tests.helpers.jsonl_files import read_jsonl
from tests.helpers.mock_llm import make_error_response, serve_mock_llm

pytestmark = pytest.mark.usefixtures("disabled_plots")

generate_baseline_response = make_hallucinating_generator(lambda example_index: example_index % 2)
generate_hallucinated_response = make_hallucinating_generator(lambda example_index: True)


def generate_shortened_response(prompt, example_index):
    """Returns a response without its first sentence, hallucinated for 30% of the examples."""
    generate_text = make_hallucinating_generator(lambda example_index: example_index % 10 in (1, 3, 5))
    return generate_text(prompt, example_index).partition(". ")[2]


def evaluate_candidate(workdir, generate_text, *, examples=None, **evaluate_kwargs):
    """Compares `generate_text` with a baseline that hallucinates at every odd example index."""
    systems = [FakeSystem("original", generate_baseline_response), FakeSystem("tuned", generate_text)]
    return evaluate(systems, {"custom": examples or make_bridge_examples(40)}, workdir, **evaluate_kwargs)


def test_evaluate_writes_documented_results_schema(tmp_path):
    results = evaluate_candidate(tmp_path, make_hallucinating_generator(lambda example_index: example_index == 0))
    assert json.loads((tmp_path / "results.json").read_text()) == results
    assert (results["format_version"], results["examples"], list(results["systems"])) == (1, 40, ["original", "tuned"])
    baseline_results, candidate_results = results["systems"].values()
    metric_names = ("hallucination_rate", "empty_rate", "grounded", "ungrounded")
    assert [baseline_results[metric_name] for metric_name in metric_names] == [0.5, 0, 4, 0.5]
    assert [candidate_results[field_name] for field_name in ("fixed", "made_worse", "rank")] == [20, 1, 1]
    assert candidate_results["identity"]["label"] == "tuned"
    assert candidate_results["differences"]["hallucination_rate"]["value"] == pytest.approx(-19 / 40)
    assert baseline_results["rouge_l"] < candidate_results["rouge_l"] < 100
    assert len(read_jsonl(tmp_path / "responses.jsonl")) == 80
    assert "50.0 (34.8, 65.2)" in format_results(results)


@pytest.mark.parametrize(
    ("generate_text", "expected_verdict"),
    [
        (generate_faithful_response, BETTER),
        (generate_hallucinated_response, WORSE),
        (generate_baseline_response, NO_DIFFERENCE),
        (make_hallucinating_generator(lambda example_index: example_index % 2 and example_index > 4), NO_DIFFERENCE),
        (generate_shortened_response, LESS_CONTENT),
        (lambda prompt, example_index: "Olena Koval designed it.", LESS_CONTENT),
        (
            lambda prompt, example_index: (
                "" if example_index % 2 else generate_faithful_response(prompt, example_index)
            ),
            LESS_CONTENT,
        ),
    ],
)
def test_evaluate_returns_expected_verdict(tmp_path, generate_text, expected_verdict):
    assert evaluate_candidate(tmp_path, generate_text)["systems"]["tuned"]["verdict"] == expected_verdict


@pytest.mark.parametrize(
    "generate_text", [generate_faithful_response, generate_baseline_response, generate_hallucinated_response]
)
def test_evaluate_ranks_degenerate_systems_below_baseline(tmp_path, generate_text):
    degenerate_systems = [
        FakeSystem("empty", lambda *_: " ...\n"),
        FakeSystem("refusal", lambda *_: "I'm sorry, I cannot answer that."),
        FakeSystem("copy", lambda prompt, _: prompt.context),
        FakeSystem("one word", lambda *_: "Bridge."),
    ]
    systems = [FakeSystem("original", generate_text), *degenerate_systems]
    results_by_system = evaluate(systems, {"custom": make_bridge_examples(30)}, tmp_path)["systems"]
    top_ranked_labels = [
        system_label for system_label in results_by_system if results_by_system[system_label]["rank"] == 1
    ]
    assert top_ranked_labels == ["original"]
    assert {results_by_system[system.label]["verdict"] for system in degenerate_systems} <= {LESS_CONTENT, WORSE}
    assert results_by_system["empty"]["empty_rate"] == results_by_system["refusal"]["refusal_rate"] == 1
    assert results_by_system["copy"]["context_copy_rate"] == 1


def test_short_correct_answer_is_not_content_loss(tmp_path):
    examples = [dataclasses.replace(example, answers=("Olena Koval",)) for example in make_bridge_examples(40)]
    candidate_results = evaluate_candidate(tmp_path, lambda *_: "Olena Koval.", examples=examples)["systems"]["tuned"]
    assert (candidate_results["verdict"], candidate_results["answer_accuracy"]) == (BETTER, 1)


def test_small_content_loss_does_not_override_large_rate_decrease(tmp_path):
    def generate_text(prompt, example_index):
        return generate_faithful_response(prompt, example_index).replace(" for Brandt Steel", "")

    candidate_results = evaluate_candidate(tmp_path, generate_text)["systems"]["tuned"]
    assert candidate_results["verdict"] == BETTER
    assert "Grounded entities decreased by 1.00 per response" in candidate_results["explanation"]


def test_rate_decrease_on_two_documents_is_not_significant(tmp_path):
    examples = [
        dataclasses.replace(example, source_group=str(example_index % 2))
        for example_index, example in enumerate(make_bridge_examples(40))
    ]
    results = evaluate_candidate(tmp_path, generate_faithful_response, examples=examples)
    assert results["systems"]["tuned"]["verdict"] == NO_DIFFERENCE
    assert "Custom: fewer than 10 documents" in format_results(results)


def test_evaluate_reports_averages_with_and_without_names_task(tmp_path):
    names_examples = [
        NamesTask(list_length=20).generate_example(example_index, "held_out") for example_index in range(20)
    ]

    def make_system(system_label, generate_names_response):
        def generate_text(prompt, example_index):
            is_names_prompt = "list of names" in prompt.text
            return (
                generate_names_response(example_index)
                if is_names_prompt
                else generate_baseline_response(prompt, example_index)
            )

        return FakeSystem(system_label, generate_text)

    systems = [
        make_system(
            "original",
            lambda example_index: f"Sure:\n1. {HALLUCINATED_NAME}" if example_index < 18 else "There are none.",
        ),
        make_system("tuned", lambda example_index: names_examples[example_index].reference),
    ]
    judge = RecordingJudge()
    results = evaluate(systems, {"names": names_examples, "custom": make_bridge_examples(40)}, tmp_path, judge=judge)
    baseline_results, candidate_results = results["tasks"]["names"]["systems"].values()
    field_names = ("hallucination_rate", "empty_rate", "exact_match")
    assert [baseline_results[field_name] for field_name in field_names] == [0.9, 0.1, 0]
    assert (candidate_results["exact_match"], candidate_results["verdict"]) == (1, BETTER)
    assert results["examples"] == 60
    assert results["systems"]["original"]["hallucination_rate"] == pytest.approx((0.9 + 0.5) / 2)
    assert results["without_names"]["systems"]["tuned"]["verdict"] == NO_DIFFERENCE
    assert f"Without it: {NO_DIFFERENCE}" in results["systems"]["tuned"]["explanation"]
    assert len(judge.claims) == 40  # the names task uses no judge, and identical responses are judged once


def test_low_coverage_withholds_rate_and_rerun_retries_only_failures(tmp_path):
    failing_judge = RecordingJudge(should_fail=lambda claim: HALLUCINATED_NAME in claim.response)
    results = evaluate_candidate(tmp_path, generate_faithful_response, judge=failing_judge)
    baseline_results, candidate_results = results["systems"].values()
    field_names = ("hallucination_rate", "coverage", "rank")
    assert [baseline_results[field_name] for field_name in field_names] == [None, 0.5, None]
    assert candidate_results["verdict"] == WITHHELD
    assert "failed on 20 of 40" in format_results(results)
    judge = RecordingJudge()
    results = evaluate_candidate(tmp_path, generate_faithful_response, judge=judge)
    assert (len(judge.claims), results["systems"]["tuned"]["verdict"]) == (20, BETTER)


def test_prompt_too_long_for_one_system_is_excluded_for_all_systems(tmp_path):
    examples = make_bridge_examples(12)
    examples[3] = dataclasses.replace(examples[3], prompt=build_passage_prompt("word " * 200, "What?"))
    systems = [
        FakeSystem("original", generate_baseline_response),
        FakeSystem("tuned", generate_faithful_response, max_length=100),
    ]
    results = evaluate(systems, {"custom": examples}, tmp_path)
    assert (results["examples"], results["too_long"]) == (11, 1)
    assert results["systems"]["original"]["hallucination_rate"] == 5 / 11
    assert "1 of 12 prompts were too long" in format_results(results)


def test_evaluate_validates_arguments_before_loading_weights(tmp_path):
    system = FakeSystem("original", generate_baseline_response)
    short_context_system = FakeSystem("short", generate_baseline_response, max_length=5)
    tasks = {"custom": make_bridge_examples(3)}
    with pytest.raises(UserError, match="all 3 prompts of custom exceed"):
        evaluate([system, short_context_system], tasks, tmp_path)
    with pytest.raises(UserError, match="two systems have the label 'original'"):
        evaluate([system, system], tasks, tmp_path)
    with pytest.raises(UserError, match="baseline 'other'"):
        evaluate([system], tasks, tmp_path, baseline="other")
    with filelock.FileLock(tmp_path / ".evaluate.lock"), pytest.raises(UserError, match="another evaluation"):
        evaluate([system], tasks, tmp_path)
    assert system.load_count == 0


def test_evaluate_accepts_checkpoint_as_baseline(tmp_path):
    results_by_system = evaluate_candidate(tmp_path, generate_faithful_response, baseline="tuned")["systems"]
    assert results_by_system["original"]["verdict"] == WORSE
    assert "verdict" not in results_by_system["tuned"]


@pytest.mark.parametrize(
    ("algorithm", "overrides", "expected_judge"),
    [
        ("grpo", {"grpo.judge": "builtin"}, "builtin"),
        ("grpo", {"grpo.judge": "builtin", "grpo.rewards": "own.py,grounding:0.5"}, "builtin"),
        ("grpo", {"grpo.judge": "builtin", "grpo.rewards": "own.py"}, None),
        ("grpo", {"grpo.judge": "detector:removed-directory"}, "detector:removed-directory"),
        ("train", {}, None),
    ],
)
def test_judge_that_was_the_training_reward_produces_caveat(tmp_path, algorithm, overrides, expected_judge):
    settings = resolve_config(algorithm, overrides).to_settings()
    finetuned_weights = types.SimpleNamespace(algorithm=algorithm, settings=settings, progress=None)
    system = FakeSystem("tuned", generate_baseline_response, finetuned_weights=finetuned_weights)
    results = evaluate([system], {"custom": make_bridge_examples(2)}, tmp_path, judge=load_judge("builtin"))
    assert results["systems"]["tuned"]["reward_judge"] == expected_judge
    assert ("tuned was trained on this judge's verdicts" in format_results(results)) == (expected_judge == "builtin")


def test_prompts_without_a_document_produce_caveat(tmp_path):
    system = FakeSystem("original", generate_baseline_response)
    examples = make_bridge_examples(2)
    assert "have no context" not in format_results(evaluate([system], {"custom": examples}, tmp_path))
    results = evaluate([system], {"custom": [*examples, Example(Prompt.from_text("Who wrote Hamlet?"))]}, tmp_path)
    assert results["tasks"]["custom"]["no_document"] == 1
    assert "1 of 3 prompts have no context" in format_results(results)


def test_different_system_message_produces_caveat(tmp_path):
    systems = [
        FakeSystem("original", generate_baseline_response),
        FakeSystem("tuned", generate_baseline_response, system_message="Be brief."),
    ]
    results = evaluate(systems, {"custom": make_bridge_examples(2)}, tmp_path)
    assert "tuned has a different system message" in format_results(results)


def test_rerun_after_quota_error_repeats_no_llm_request(tmp_path):
    billed_prompts = []
    request_quota = 5

    def handle_request(request):
        if len(billed_prompts) >= request_quota:
            return make_error_response(429, type="insufficient_quota")
        billed_prompts.append(request.prompt)
        if HALLUCINATED_NAME in request.prompt:
            return json.dumps({"ungrounded_spans": [HALLUCINATED_NAME], "score": 5})
        return json.dumps({"ungrounded_spans": [], "score": 10})

    examples = make_bridge_examples(8)
    with serve_mock_llm(handle_request) as endpoint:
        llm_settings = LlmSettings(endpoint.url, "judge", concurrency=1, cache=str(tmp_path / "llm"))
        with pytest.raises(UserError, match="credit"):
            evaluate_candidate(
                tmp_path, generate_faithful_response, examples=examples, judge=load_judge("llm", llm_settings)
            )
        request_quota = 100
        judge = load_judge("llm", llm_settings)
        results = evaluate_candidate(tmp_path, generate_faithful_response, examples=examples, judge=judge)
    assert len(billed_prompts) == len(set(billed_prompts)) == 8 + 4
    assert (results["judge"], results["systems"]["original"]["hallucination_rate"]) == ("llm:judge", 0.5)


def test_evaluate_frees_each_model_before_loading_next_model(tmp_path):
    def count_live_generators(prompt, example_index):
        systems = [generator.system for generator in FakeSystem.live_generators]
        return str(sum(system.generate_text is count_live_generators for system in systems))

    systems = [FakeSystem(system_label, count_live_generators) for system_label in ("original", "tuned")]
    evaluate(systems, {"custom": make_bridge_examples(2)}, tmp_path)
    assert {row["response"] for row in read_jsonl(tmp_path / "responses.jsonl")} == {"1"}


def test_interrupted_evaluation_resumes_from_truncated_cache_file(tmp_path):
    def generate_response_until_interrupt(prompt, example_index):
        if example_index == 7:
            raise KeyboardInterrupt
        return generate_baseline_response(prompt, example_index)

    tasks = {"custom": make_bridge_examples(10)}
    workdir = tmp_path / "interrupted"
    with pytest.raises(KeyboardInterrupt):
        evaluate([FakeSystem("original", generate_response_until_interrupt)], tasks, workdir)
    [cache_path] = workdir.glob("cache*/replies*")
    cache_path.write_bytes(cache_path.read_bytes()[:-9])
    system = FakeSystem("original", generate_baseline_response)
    resumed_results = evaluate([system], tasks, workdir)
    assert evaluate([system], tasks, workdir) == resumed_results
    assert system.prompt_indices == [6, 7, 8, 9]
    assert resumed_results == evaluate([system], tasks, tmp_path / "uninterrupted")


def test_adding_system_task_or_judge_reuses_cached_results(tmp_path):
    baseline_system = FakeSystem("original", generate_baseline_response)
    systems = [baseline_system, FakeSystem("tuned", generate_faithful_response)]
    first_judge = RecordingJudge()
    second_judge = RecordingJudge("second")
    examples = make_bridge_examples(20)
    evaluate([baseline_system], {"custom": examples[:6]}, tmp_path, judge=first_judge)
    evaluate([baseline_system], {"custom": examples[:6]}, tmp_path, judge=second_judge)
    evaluate(systems, {"custom": examples[:6]}, tmp_path, judge=first_judge)
    assert (baseline_system.load_count, len(second_judge.claims)) == (1, 6)
    evaluate(systems, {"custom": examples[:10], "squad": examples[10:]}, tmp_path, judge=first_judge)
    assert [len(system.prompt_indices) for system in systems] == [20, 20]
    assert len(first_judge.claims) == len(set(first_judge.claims)) == 30


def test_changed_weights_sampling_or_prompt_invalidates_cached_response(tmp_path):
    examples = make_bridge_examples(4)
    evaluate([FakeSystem("original", generate_baseline_response)], {"custom": examples}, tmp_path)
    retrained_system = FakeSystem("original", generate_faithful_response, weights_id="second")
    results = evaluate([retrained_system], {"custom": examples}, tmp_path)
    assert results["systems"]["original"]["hallucination_rate"] == 0
    system = FakeSystem("original", generate_baseline_response)
    evaluate([system], {"custom": examples}, tmp_path, sampling=Sampling(max_new_tokens=1024, seed=1))
    assert system.prompt_indices == [0, 1, 2, 3]
    examples[2] = make_bridge_examples(9)[8]
    evaluate([system], {"custom": examples}, tmp_path)
    assert system.prompt_indices[4:] == [2]
