"""Tests of the exported model card and its evaluation section."""

import json
import shutil

import pytest

from jaxsyn import api
from jaxsyn.errors import UserError
from jaxsyn.evaluation.systems import LoggedSystem, get_system_metadata
from jaxsyn.export import main
from jaxsyn.exporting.evaluation_section import format_evaluation_section
from tests.helpers.hf_serving import GREEDY_SAMPLING


def test_model_card_has_matching_results_and_no_local_paths(postfix_workdir, lora_workdir, tmp_path):
    from huggingface_hub import ModelCard

    system = api.describe(checkpoint=postfix_workdir)
    examples = api.load_task("names", None, count_tokens=len, limit=3, names_per_list=4)
    results_directory = tmp_path / "evaluation"
    results = api.evaluate(
        [system.original(), system], {"names": examples}, results_directory, sampling=GREEDY_SAMPLING
    )
    output_directory = tmp_path / "output"
    assert (
        main([f"--checkpoint={postfix_workdir}", f"--output={output_directory}", f"--results={results_directory}"]) == 0
    )
    model_card = ModelCard.load(output_directory / "README.md")
    assert model_card.data.library_name == "transformers"
    assert f"| This model | {100 * results['systems'][system.label]['hallucination_rate']:.1f} (" in model_card.text
    assert "train.learning_rate = 0.02" in model_card.text
    assert "unfinished" not in model_card.text
    for private_text in ("secret", "private-runs", "tiny-model", str(tmp_path)):
        assert private_text not in model_card.content

    results["systems"]["original"] |= get_system_metadata(LoggedSystem("secret_column"))
    (results_directory / "results.json").write_text(json.dumps(results))
    assert "| Logged replies | " in format_evaluation_section(system, results_directory)

    rejected_directory = tmp_path / "rejected"
    with pytest.raises(UserError, match="other weights"):
        api.export(lora_workdir, rejected_directory, results=results_directory)
    with pytest.raises(UserError, match="different system message"):
        api.export(postfix_workdir, rejected_directory, results=results_directory, system_message="Hi")
    results["systems"][system.label]["identity"] = system.with_context_weight(1).fingerprint_fields
    (results_directory / "results.json").write_text(json.dumps(results))
    with pytest.raises(UserError, match="context-aware decoding"):
        api.export(postfix_workdir, rejected_directory, results=results_directory)
    assert not rejected_directory.exists()


def test_export_reports_unfinished_checkpoint_in_log_and_model_card(lora_workdir, tmp_path, capsys):
    workdir = shutil.copytree(lora_workdir, tmp_path / "run")
    run_metadata_path = workdir / "run.json"
    run_metadata_path.write_text(json.dumps(json.loads(run_metadata_path.read_text()) | {"steps": 50}))
    assert main([f"--checkpoint={workdir}", f"--output={tmp_path / 'output'}", "--format=peft"]) == 0
    assert "at step 2 of 50: **training is unfinished**" in (tmp_path / "output" / "README.md").read_text()
    assert "is unfinished: these weights are from step 2 of 50" in capsys.readouterr().err
