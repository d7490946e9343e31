"""Tests of complete training runs for each fine-tuning method and objective."""

import math

import numpy as np
import pytest

from jaxsyn import api, train
from jaxsyn.checkpointing.workdir import Workdir
from jaxsyn.errors import UserError
from tests.helpers.jsonl_files import write_jsonl
from tests.helpers.tiny_models import SHORT_RUN_SETTINGS, read_metrics, train_tiny_model
from tests.pipelines.short_runs import COMPLETION_ROWS, make_flags, write_training_data

pytestmark = pytest.mark.usefixtures("cached_tokenizer")


@pytest.mark.parametrize("method", ["postfix", "lora", "full"])
@pytest.mark.parametrize(("algorithm", "alpha"), [("train", 1), ("train", 0.5), ("dpo", 1)])
def test_training_decreases_loss_and_improves_held_out_metrics(tiny_model, tmp_path, method, algorithm, alpha):
    overrides = write_training_data(algorithm, tmp_path) | {
        "model.name": tiny_model,
        "model.dtype": "bfloat16",
        "data.reference": write_jsonl(tmp_path / "reference.jsonl", COMPLETION_ROWS),
        "train.method": method,
        "train.alpha": alpha,
        "train.steps": 12,
        "train.batch_size": 8,
        "train.learning_rate": 0.01,
        "eval.examples": 1,
        "eval.max_new_tokens": 2,
    }
    evaluation_result = getattr(api, algorithm)(SHORT_RUN_SETTINGS, overrides, workdir=tmp_path / "run")
    losses = [row["loss"] for row in read_metrics(tmp_path / "run")]
    assert np.mean(losses[-3:]) < np.mean(losses[:3])
    if algorithm == "dpo":
        assert losses[0] == pytest.approx(math.log(2), abs=1e-3)
        assert (evaluation_result.before["reward_accuracy"], evaluation_result.after["reward_accuracy"]) == (0.5, 1)
    else:
        assert evaluation_result.after["answer_nll"] < evaluation_result.before["answer_nll"]


def test_dpo_cached_ref_logps_equal_policy_logps_without_updates(tiny_model, tmp_path):
    # A learning rate of 1e-20 changes no weight, so each reward is proportional to the error of the cached `ref_logps`.
    overrides = write_training_data("dpo", tmp_path) | {"train.steps": 7, "train.learning_rate": 1e-20}
    metric_rows = read_metrics(train_tiny_model(tiny_model, tmp_path / "run", overrides, "dpo"))
    rewards = [(row["rewards/chosen"], row["rewards/rejected"]) for row in metric_rows]
    np.testing.assert_allclose(rewards, np.zeros((7, 2)), atol=1e-4)


def test_dpo_uses_initial_checkpoint_as_policy_and_ref_model(tiny_model, tmp_path):
    sft_overrides = write_training_data("train", tmp_path) | {
        "system_message": "Hi.",
        "train.method": "lora",
        "train.alpha": 1,
        "train.learning_rate": 0.05,
        "lora.rank": 4,
    }
    sft_workdir = train_tiny_model(tiny_model, tmp_path / "sft", sft_overrides)
    dpo_settings = write_training_data("dpo", tmp_path) | {"train.steps": 1, "eval.examples": 0}
    dpo_settings["model.dtype"] = "bfloat16"
    api.dpo(dpo_settings, {"train.init": sft_workdir}, workdir=tmp_path / "from-sft")
    api.dpo(dpo_settings, {"model.name": tiny_model, "system_message": "Hi."}, workdir=tmp_path / "from-base")

    [sft_start_metrics] = read_metrics(tmp_path / "from-sft")
    [base_start_metrics] = read_metrics(tmp_path / "from-base")
    assert sft_start_metrics["loss"] == pytest.approx(math.log(2), abs=1e-3)
    assert sft_start_metrics["logps/chosen"] > base_start_metrics["logps/chosen"] + 1
    assert api.describe(checkpoint=tmp_path / "from-sft").system_message == "Hi."
    with pytest.raises(UserError, match=r"lora\.rank=4"):
        api.dpo(dpo_settings, {"train.init": sft_workdir, "lora.rank": 8}, workdir=tmp_path / "rank-8")


def test_training_stops_at_non_finite_loss_with_finite_checkpoint(tiny_model, tmp_path, capsys):
    overrides = {
        "train.method": "full",
        "train.alpha": 1,
        "train.steps": 40,
        "train.checkpoint_every": 1,
        "train.learning_rate": 1e12,
        "train.weight_decay": 1e-9,
    }
    assert train.main(make_flags(tiny_model, tmp_path, overrides)) == 1
    assert "non-finite" in capsys.readouterr().err
    assert Workdir(tmp_path).list_checkpoint_steps()[-1] == len(read_metrics(tmp_path)) < 40
    params = api.load(checkpoint=tmp_path, dtype="float32").params
    assert all(np.isfinite(weight).all() for weight in params.values())


def test_training_accepts_squad_as_reference_data(tiny_model, public_data, tmp_path):
    train_tiny_model(tiny_model, tmp_path, {"data.reference": public_data / "squad" / "du-split-test-v1.1.json"})
    assert all(row["kl"] > 0 for row in read_metrics(tmp_path))
