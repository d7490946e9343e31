import json
import types

import pytest

from jaxsyn.cli.judge_flags import JudgeFlags
from jaxsyn.cli.model_flags import ModelFlags
from jaxsyn.cli.task_flags import _assign_data_sources, _read_names_per_list
from jaxsyn.config.schema import DataConfig
from jaxsyn.evaluate import _log_data_leakage_warnings, command, main
from jaxsyn.evaluation.scoring import score
from jaxsyn.inference import loading
from tests.helpers.fake_systems import FakeSystem, RecordingJudge
from tests.helpers.jsonl_files import read_jsonl


def forbid_model_loading(monkeypatch):
    monkeypatch.setattr(loading, "load_model", lambda system: pytest.fail("weights were loaded"))


@pytest.fixture
def csv_path(tmp_path):
    questions_path = tmp_path / "questions.csv"
    long_context = "far too long " * 4000
    questions_path.write_text(
        f"Body,query\nThe bridge opened in 1998.,When?\n{long_context},What?\nIt is red.,Colour?\n"
    )
    return questions_path


def test_command_compares_checkpoint_with_base_model_and_caches_responses(
    tiny_checkpoint, csv_path, tmp_path, monkeypatch, capsys
):
    workdir = tmp_path / "eval"
    arguments = [f"--checkpoint={tiny_checkpoint}", "--task=names,custom", f"--data={csv_path}", f"--workdir={workdir}"]
    arguments += ["--columns=context=Body", "--limit=3", "--max_new_tokens=4"]
    assert main(arguments) == 0
    assert "1 of 3 prompts were too long" in capsys.readouterr().out
    results_json = (workdir / "results.json").read_text()
    results = json.loads(results_json)
    assert (results["examples"], list(results["systems"])) == (5, ["original", tiny_checkpoint.name])
    baseline_results, candidate_results = results["systems"].values()
    assert baseline_results["identity"] != candidate_results["identity"]
    assert candidate_results["verdict"] == "no detectable difference"
    names_context = read_jsonl(workdir / "responses.jsonl")[0]["context"]
    assert len(names_context.splitlines()) == _read_names_per_list(tiny_checkpoint)
    assert 'alt="Training"' in (workdir / "report.html").read_text()

    forbid_model_loading(monkeypatch)
    assert main(arguments) == 0
    assert (workdir / "results.json").read_text() == results_json


@pytest.mark.usefixtures("disabled_plots")
def test_command_exits_with_status_1_if_every_judgement_failed(csv_path, tmp_path, monkeypatch, capsys):
    system = FakeSystem("original", lambda prompt, example_index: prompt.context)
    monkeypatch.setattr(ModelFlags, "get_systems", lambda self: [system])
    arguments = ["--task=custom", f"--data={csv_path}", "--columns=context=Body", f"--workdir={tmp_path / 'eval'}"]
    judge = RecordingJudge(should_fail=lambda claim: True)
    monkeypatch.setattr(JudgeFlags, "open_judge", lambda self: judge)
    assert main(arguments) == 1
    assert "every judgement of original on custom failed" in capsys.readouterr().err
    assert (tmp_path / "eval" / "results.json").exists()
    judge.should_fail = lambda claim: "red" in claim.context
    assert main(arguments) == 0


def test_evaluating_on_training_file_logs_warning(csv_path, caplog):
    finetuned_weights = types.SimpleNamespace(data_config=DataConfig(reference=str(csv_path)))
    systems = [FakeSystem("original", None), FakeSystem("run", None, finetuned_weights=finetuned_weights)]
    _log_data_leakage_warnings(systems, {"names": None, "squad": __file__, "custom": str(csv_path)})
    assert [message.partition(",")[0] for message in caplog.messages] == [f"run was trained on {csv_path}"]


def test_prompts_only_writes_scorable_rows_without_loading_weights(tiny_model, csv_path, tmp_path, monkeypatch):
    forbid_model_loading(monkeypatch)
    arguments = [f"--model={tiny_model}", "--task=custom,names", f"--data=custom={csv_path}", "--columns=context=Body"]
    assert main([*arguments, "--limit=3", "--prompts_only", f"--workdir={tmp_path}"]) == 0
    rows = read_jsonl(tmp_path / "prompts.jsonl")
    assert [row["too_long"] for row in rows[:3]] == [False, True, False]
    assert rows[0]["prompt"] in rows[0]["rendered"]
    assert len(rows[3]["context"].splitlines()) == 100
    assert next(score([rows[0] | {"response": "In 2004."}]))["hallucinated"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--task=names,qmsum"], "github.com/Yale-LILY/QMSum"),
        (["--task=nmaes"], "unknown task 'nmaes'"),
        (["--task=qmsum,aci", "--data=one"], "use --data=TASK=PATH"),
        (["--task=names", "--data=aci=one"], "aci is not in --task"),
        (["--task=names", "--judge=llm"], "--llm_url"),
        (["--task=names", "--llm_url=http://127.0.0.1:1/v1", "--llm_model=m"], "--judge=llm"),
        (["--task=names", "--entities=no_such_pipeline"], "no_such_pipeline"),
    ],
)
def test_command_validates_arguments_before_loading_weights(
    tiny_model, tmp_path, monkeypatch, capsys, arguments, expected_message
):
    forbid_model_loading(monkeypatch)
    assert main([f"--model={tiny_model}", f"--workdir={tmp_path / 'eval'}", "--limit=2", *arguments]) == 1
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "eval").exists()


@pytest.mark.parametrize(
    ("task_names", "data_arguments", "expected_sources"),
    [
        (["names", "qmsum", "aci"], ["a=b", "c"], {"names": None, "qmsum": "a=b", "aci": "c"}),
        (["qmsum", "aci"], ["aci=c", "a"], {"qmsum": "a", "aci": "c"}),
        (["names"], ["names.txt"], {"names": "names.txt"}),
    ],
)
def test_data_sources_are_assigned_by_prefix_or_position(task_names, data_arguments, expected_sources):
    assert _assign_data_sources(task_names, data_arguments) == expected_sources


def test_defaults_come_from_paper_or_checkpoint(tmp_path):
    assert [command.flag_values[flag_name].default for flag_name in ("temperature", "max_new_tokens")] == [0.7, 1024]
    assert _read_names_per_list(tmp_path) == _read_names_per_list(None) == 100
    (tmp_path / "config.json").write_text('{"data": {"names_per_list": 20}}')
    assert _read_names_per_list(tmp_path) == 20
