"""Tests of the default judge of each interface, and of when its encoder is loaded."""

import dataclasses
import gc
import json
import types

import huggingface_hub
import pytest

from jaxsyn import api, calibrate, evaluate, generate, score
from jaxsyn.cli.model_flags import ModelFlags
from jaxsyn.cli.training_command import format_final_evaluation
from jaxsyn.evaluation.reporting import report
from jaxsyn.grounding import judges
from jaxsyn.grounding.cache_keys import get_cache_key
from jaxsyn.grounding.judges.detector import head
from jaxsyn.grounding.judges.detector import judge as detector_judge
from jaxsyn.grounding.verdicts import Span, Verdict
from jaxsyn.inference.memory_budget import compute_entry_bytes
from jaxsyn.pipelines import final_evaluation, launch
from jaxsyn.records.writers import write_records
from tests.helpers.fake_systems import FakeSystem, generate_faithful_response, make_bridge_examples
from tests.helpers.tiny_encoders import DEBERTA_V3_CONFIG, save_tiny_encoder

SHIPPED_DEFAULT_JUDGE = judges.DEFAULT_JUDGE  # read before tests/conftest.py patches it
QUESTION_ROWS = [{"context": example.prompt.context, "query": example.query} for example in make_bridge_examples(40)]
LABELED_ROWS = [row | {"response": "It opened.", "hallucinated": True} for row in QUESTION_ROWS[:3]]
EVIDENCE = ['=The "bridge", opened.']
COMMAND_LINES = {
    "score": (score, "--input=labeled.csv", "--output=output.csv"),
    "calibrate": (calibrate, "--data=labeled.csv", "--output=output.json"),
    "generate": (generate, "--input=questions.csv", "--output=output.csv", "--verify=1"),
    "evaluate": (evaluate, "--data=questions.csv", "--task=custom", "--workdir=output"),
}


@pytest.fixture(autouse=True)
def detector_as_default(monkeypatch):
    monkeypatch.setattr(judges, "DEFAULT_JUDGE", "detector")
    yield
    judges._open_shared_judge.cache_clear()


@pytest.fixture
def fake_detector(monkeypatch):
    """Replaces the detector with a class that flags every claim, and that records its loads and claims."""

    class FakeDetector:
        name = "detector"
        verdict = Verdict(True, (Span("It", 0, 2),), probability=0.75, evidence=tuple(EVIDENCE))
        load_count = claim_count = 0
        interrupted_claim_count = None

        def __init__(self, detector_directory):
            FakeDetector.load_count += 1

        def judge(self, claims):
            if self.claim_count == self.interrupted_claim_count:
                raise KeyboardInterrupt
            FakeDetector.claim_count += len(claims)
            return [self.verdict] * len(claims)

    monkeypatch.setattr(detector_judge, "DetectorJudge", FakeDetector)
    return FakeDetector


@pytest.fixture
def offline_hub(monkeypatch):
    """Makes the detector's encoder neither cached nor downloadable, and returns the expected download command."""
    encoder_id = head.load_head().encoder
    download_snapshot = huggingface_hub.snapshot_download

    def download_other_snapshot(hub_id, **options):
        if hub_id == encoder_id:
            raise huggingface_hub.errors.LocalEntryNotFoundError("offline")
        return download_snapshot(hub_id, **options)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_other_snapshot)
    return f"hf download {encoder_id}"


@pytest.fixture
def system(tmp_path, monkeypatch):
    """The fake system of every command. The working directory contains the input files of `COMMAND_LINES`."""
    fake_system = FakeSystem("original", generate_faithful_response)
    monkeypatch.setattr(ModelFlags, "get_system", lambda self: fake_system)
    monkeypatch.setattr(ModelFlags, "get_systems", lambda self: [fake_system])
    monkeypatch.setattr(report, "write_report", lambda *_, **__: None)
    monkeypatch.chdir(tmp_path)
    write_records("questions.csv", QUESTION_ROWS[:3])
    write_records("labeled.csv", LABELED_ROWS)
    return fake_system


@pytest.fixture
def run_training(make_plan, monkeypatch):
    """A function that executes a distillation plan with fake models. Its `plans` are those that loaded the weights."""

    def create_training_run(plan, backend):
        run_plan.plans.append(plan)
        generators = [FakeSystem("fake", generate_faithful_response).create_generator()] * 2
        return types.SimpleNamespace(
            memory_plan=types.SimpleNamespace(dtype="float32"),
            mesh=types.SimpleNamespace(size=1),
            train_model=lambda: plan.workdir.get_step_directory(plan.step_count).mkdir(parents=True, exist_ok=True),
            evaluate_model=lambda _: final_evaluation.run_final_evaluation(plan, *generators),
        )

    def run_plan(overrides=None):
        return launch.execute_run_plan(make_plan(QUESTION_ROWS, overrides, config_name="distillation"))

    run_plan.plans = []
    monkeypatch.setattr(launch, "TrainingRun", create_training_run)
    return run_plan


def run_command(command_name, *extra_flags):
    command_module, *flags = COMMAND_LINES[command_name]
    return command_module.main([*flags, *extra_flags])


def test_shipped_default_is_the_detector():
    assert SHIPPED_DEFAULT_JUDGE == "detector"


@pytest.mark.parametrize("command_name", COMMAND_LINES)
def test_command_uses_and_names_the_detector(command_name, system, fake_detector, capsys):
    assert run_command(command_name) == 0
    assert "Judge: detector" in capsys.readouterr().out
    assert (fake_detector.load_count, fake_detector.claim_count) == (1, 3)


@pytest.mark.parametrize("command_name", COMMAND_LINES)
def test_offline_command_fails_before_generation(command_name, system, offline_hub, capsys):
    assert run_command(command_name) == 1
    error_output = capsys.readouterr().err
    assert offline_hub in error_output and "--judge=builtin" in error_output
    assert system.load_count == 0
    assert run_command(command_name, "--judge=builtin") == 0


@pytest.mark.parametrize("command_name", COMMAND_LINES)
def test_invalid_input_or_output_is_reported_before_the_encoder_loads(command_name, system, fake_detector):
    output_flag = "--workdir" if command_name == "evaluate" else "--output"
    assert run_command(command_name, f"{output_flag}=labeled.csv/output.json") == 1
    for file_name in ("questions.csv", "labeled.csv"):
        write_records(file_name, [{"unknown": "column"}])
    assert run_command(command_name) == 1
    assert fake_detector.load_count == 0


def test_names_task_and_prompts_only_do_not_load_the_encoder(system, fake_detector, tmp_path):
    assert run_command("evaluate", "--prompts_only") == 0
    assert evaluate.main(["--task=names", "--limit=2", "--names_per_list=2", "--workdir=names"]) == 0
    assert json.loads((tmp_path / "names/results.json").read_text())["judge"] == "exact"
    assert fake_detector.load_count == 0


def test_evaluation_workdir_does_not_mix_the_verdicts_of_judges(system, fake_detector):
    for judge, expected in [(None, ("detector", 1)), (api.load_judge("builtin"), ("builtin", 0))] * 2:
        results = api.evaluate([system], {"custom": make_bridge_examples(2)}, "output", judge=judge)
        assert (results["judge"], results["systems"]["original"]["hallucination_rate"]) == expected
    assert fake_detector.claim_count == 2


def test_api_functions_share_one_load_of_the_default_judge(system, fake_detector, monkeypatch):
    for _ in range(2):
        assert next(api.score(LABELED_ROWS))["hallucination_probability"] == 0.75
    assert api.score_file("labeled.csv", "output.jsonl").judge_name == "detector"
    [reply] = api.generate(system.create_generator(), QUESTION_ROWS[:1], verify=1)
    assert (reply.verdict, fake_detector.load_count) == (fake_detector.verdict, 1)
    assert api.load_judge().name == "detector"
    monkeypatch.setattr(judges, "DEFAULT_JUDGE", "builtin")
    assert "hallucination_probability" not in next(api.score(LABELED_ROWS))


@pytest.mark.parametrize("output_name", ["output.csv", "output.xlsx"])
def test_score_resumes_with_detector_fields_and_reruns_without_loading(output_name, system, fake_detector, monkeypatch):
    monkeypatch.setattr("jaxsyn.evaluation.scoring.JUDGE_BATCH_SIZE", 2)
    fake_detector.interrupted_claim_count = 2
    assert run_command("score", f"--output={output_name}") == 130
    fake_detector.interrupted_claim_count = None
    for _ in range(2):
        assert run_command("score", f"--output={output_name}") == 0
        assert (fake_detector.load_count, fake_detector.claim_count) == (2, 3)
        scored_rows = list(api.read_records(output_name))
        assert [float(row["hallucination_probability"]) for row in scored_rows] == [0.75] * 3
        assert [json.loads(row["ungrounded_evidence"]) for row in scored_rows] == [EVIDENCE] * 3

    rescored_row = next(api.score(scored_rows, judge=api.load_judge("builtin")))
    assert (rescored_row["hallucination_probability"], rescored_row["ungrounded_evidence"]) == (None, None)
    assert float(rescored_row["hallucination_probability_original"]) == 0.75


def test_training_uses_the_detector_and_evaluates_again_with_another_judge(run_training, fake_detector):
    evaluation_result = run_training()
    assert (evaluation_result.judge, evaluation_result.after["hallucination_rate"]) == ("detector", 1)
    assert "Judge: detector" in format_final_evaluation(evaluation_result)
    load_count = fake_detector.load_count
    assert run_training() == evaluation_result
    evaluation_result = run_training({"eval.judge": "builtin"})
    assert (evaluation_result.judge, evaluation_result.after["hallucination_rate"]) == ("builtin", 0)
    assert (fake_detector.load_count, len(run_training.plans)) == (load_count, 2)


def test_training_withholds_the_rate_of_unjudged_replies(run_training, fake_detector, caplog):
    fake_detector.verdict = Verdict(None, error="the row's language is de")
    evaluation_result = run_training()
    assert evaluation_result.before["hallucination_rate"] is evaluation_result.after["hallucination_rate"] is None
    assert "withheld" in format_final_evaluation(evaluation_result)
    assert "4 of 4 replies have no verdict; first error: the row's language is de" in caplog.text


def test_offline_training_fails_before_loading_weights_and_names_the_key(run_training, offline_hub):
    with pytest.raises(api.UserError, match=f"{offline_hub}.*--config.eval.judge=builtin"):
        run_training()
    assert not run_training.plans
    assert run_training({"eval.judge": "builtin"}).judge == "builtin"


def test_offline_recipe_fails_before_the_workdir_stores_its_judge(run_training, offline_hub, tmp_path):
    with pytest.raises(api.UserError, match=f"{offline_hub}.*--config.grpo.judge=builtin"):
        run_training({"algorithm": "grpo", "train.context_weight": 0, "eval.judge": "builtin"})
    assert not (tmp_path / "run").exists()


def test_release_run_keeps_its_builtin_results(run_training, offline_hub, tmp_path):
    evaluation_result = run_training({"eval.judge": "builtin"})
    for file_name, *key_path in [
        ("run.json", "max_length"),
        ("config.json", "eval", "judge"),
        ("summary.json", "eval", "judge"),
        ("summary.json", "check", "judge"),
    ]:
        stored_fields = json.loads((tmp_path / "run" / file_name).read_text())
        del (stored_fields if len(key_path) == 1 else stored_fields[key_path[0]])[key_path[-1]]
        (tmp_path / "run" / file_name).write_text(json.dumps(stored_fields))
    assert run_training() == evaluation_result
    assert len(run_training.plans) == 1


def test_runs_with_exact_metrics_or_no_final_evaluation_have_no_judge(make_plan):
    assert make_plan(QUESTION_ROWS, {"eval.examples": 0}, config_name="distillation").judge_spec is None
    assert make_plan(QUESTION_ROWS, {"train.alpha": 0.5}, config_name="distillation").judge_spec is None


@pytest.mark.parametrize(
    ("judge_spec", "expected_message"),
    [("unknown", "set --config.eval.judge to"), ("llm", "eval.judge=llm requires an LLM endpoint")],
)
def test_planning_rejects_invalid_judge(judge_spec, expected_message, make_plan):
    with pytest.raises(api.UserError, match=expected_message):
        make_plan(QUESTION_ROWS, {"eval.judge": judge_spec}, config_name="distillation")


def test_loaded_detector_has_the_deferred_cache_key_and_reduces_the_cache_budget(tiny_model, tmp_path):
    hf_model = save_tiny_encoder(tmp_path / "encoder", DEBERTA_V3_CONFIG)
    head_fields = json.loads((head.SHIPPED_DETECTOR_DIRECTORY / head.HEAD_FILE_NAME).read_text())
    (tmp_path / head.HEAD_FILE_NAME).write_text(json.dumps(head_fields | {"encoder": "./encoder", "has_lora": False}))
    engine = api.load(tiny_model).engine
    engine.limits = dataclasses.replace(engine.limits, is_padding_free=True, max_entry_count=10**12)
    gc.collect()
    initial_entry_count = engine._get_available_limits().max_entry_count

    judge = judges.open_judge(f"detector:{tmp_path}")
    assert engine._get_available_limits().max_entry_count == initial_entry_count
    assert get_cache_key(judges.load_judge_model(judge)) == get_cache_key(judge)
    reserved_entry_count = initial_entry_count - engine._get_available_limits().max_entry_count
    assert reserved_entry_count >= 2 * hf_model.num_parameters() // compute_entry_bytes(engine.model) > 0
    del judge
    gc.collect()
    assert engine._get_available_limits().max_entry_count == initial_entry_count
