import json
from unittest import mock

import numpy as np
import pytest

from jaxsyn import api, train_detector
from jaxsyn.grounding.judges.nli_classifier import NliClassifier
from jaxsyn.grounding.verdicts import Claim
from jaxsyn.records.writers import write_records
from jaxsyn.training import encoder_finetuning
from tests.helpers.tiny_encoders import DEBERTA_V3_CONFIG, compute_hf_logits, save_tiny_encoder


def make_rows(document_count):
    """Returns rows whose classes differ only in function words, which no feature except the encoder's detects."""
    return [
        {"context": f"the fox ate the egg {document_index}.", "response": response, "hallucinated": label}
        for document_index in range(document_count)
        for response, label in [("the fox ate the egg", False), ("no no no no no fox ate no egg", True)]
    ]


@pytest.fixture(scope="module")
def tiny_encoder(tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("encoder")
    save_tiny_encoder(model_directory, DEBERTA_V3_CONFIG)
    return model_directory


@pytest.fixture
def run_command(tiny_encoder, tmp_path):
    def run_with_rows(rows, *flags):
        write_records(tmp_path / "rows.csv", rows)
        path_flags = [
            f"--data={tmp_path / 'rows.csv'}",
            f"--output={tmp_path / 'detector'}",
            f"--encoder={tiny_encoder}",
        ]
        return train_detector.main([*path_flags, *flags])

    return run_with_rows


def test_head_learns_labels_that_contradict_the_prior(run_command, tmp_path, capsys):
    rows = [
        {
            "context": f"the fox ate {egg_count} eggs.",
            "response": f"a fox ate {claimed_count} eggs",
            "hallucinated": label,
        }
        for egg_count in range(10, 40)
        for claimed_count, label in [(egg_count, True), (99, False)]
    ]
    assert run_command(rows) == 0
    assert "cross-validated" in capsys.readouterr().out
    claims = [Claim("the fox ate 55 eggs.", response) for response in ("a fox ate 55 eggs", "a fox ate 77 eggs")]
    verdicts = api.load_judge(f"detector:{tmp_path / 'detector'}").judge(claims)
    assert [verdict.hallucinated for verdict in verdicts] == [True, False]


def judge_unseen_rows(detector_directory):
    claims = [Claim(row["context"], row["response"]) for row in make_rows(32)[-2:]]
    return [verdict.hallucinated for verdict in api.load_judge(f"detector:{detector_directory}").judge(claims)]


def test_interrupted_lora_resumes_and_learns_from_the_marked_text(run_command, tmp_path, monkeypatch, capsys):
    rows = [row | {"hallucinated_text": "ate" * row["hallucinated"]} for row in make_rows(30)]
    flags = ["--method=lora", "--epochs=10", "--learning_rate=0.02", "--from_scratch"]
    with monkeypatch.context() as interruption_patch:
        interruption_patch.setattr(encoder_finetuning, "_CHECKPOINT_INTERVAL_SECONDS", 0)
        save_arrays = mock.Mock(wraps=np.savez, side_effect=[mock.DEFAULT] * 48 + [KeyboardInterrupt])
        interruption_patch.setattr(np, "savez", save_arrays)
        assert run_command(rows, *flags) == 130
    assert run_command(rows, *flags) == 0
    assert "Resuming after step 48 of 50" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["detector", "rows.csv"]
    assert judge_unseen_rows(tmp_path / "detector") == [False, True]


def test_finetuned_encoder_can_be_moved_and_opens_in_transformers(run_command, tmp_path):
    import transformers

    assert run_command(make_rows(30), "--method=full", "--epochs=10", "--learning_rate=0.01", "--from_scratch") == 0
    moved_directory = (tmp_path / "detector").rename(tmp_path / "moved")
    assert judge_unseen_rows(moved_directory) == [False, True]

    encoder_directory = moved_directory / json.loads((moved_directory / "detector.json").read_text())["encoder"]
    classifier = NliClassifier(str(encoder_directory), dtype="float32")
    [token_ids] = classifier.encode_pairs([("the fox ate", "a fox")])
    hf_model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder_directory)
    expected_logits = compute_hf_logits(hf_model, token_ids).detach().numpy()
    np.testing.assert_allclose(classifier.encoder.classify_sequences([token_ids])[0], expected_logits, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "flags", "expected_message"),
    [
        (make_rows(4), [], "to 4 documents"),
        (make_rows(9)[::2], [], "hallucinated responses to 0 documents"),
        (make_rows(6), ["--method=full"], "the head's third of --data"),
        ([row | {"hallucinated_text": "cow"} for row in make_rows(6)], [], "'cow', which the response lacks"),
    ],
)
def test_too_few_labels_are_refused(run_command, tmp_path, capsys, rows, flags, expected_message):
    assert run_command(rows, *flags) == 1
    assert expected_message in capsys.readouterr().err
    assert not (tmp_path / "detector").exists()


def test_existing_output_is_not_overwritten(run_command, tmp_path, capsys):
    (tmp_path / "detector").mkdir()
    (tmp_path / "detector" / "detector.json").write_text("earlier")
    assert run_command(make_rows(6)) == 1
    assert "is not an empty directory" in capsys.readouterr().err
    assert (tmp_path / "detector" / "detector.json").read_text() == "earlier"
