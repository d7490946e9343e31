"""Compares the DPO loss and its gradients with TRL's, and tests the cache of reference log-probabilities."""

import math

import numpy as np
import pytest

from jaxsyn.config.schema import DpoConfig
from jaxsyn.data.packing import Packer
from jaxsyn.training.objectives import logprobs
from jaxsyn.training.objectives.dpo import DpoLossInputs, compute_dpo_loss
from tests.helpers.forward import load_hf_model
from tests.training.first_step import PREFERENCE_PAIRS, FirstStep

LORA_TARGETS = ["q_proj", "v_proj", "down_proj"]


def create_trl_trainer(model_directory, output_directory, system_message, trl_options):
    import datasets
    import peft
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    # Prompts are rendered here because TRL would also score the template's newline after the end-of-turn token.
    rows = []
    for pair in PREFERENCE_PAIRS:
        messages = [{"role": "system", "content": system_message}, {"role": "user", "content": pair["prompt"]}]
        prompt_text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        rows.append(pair | {"prompt": prompt_text})
    return trl.DPOTrainer(
        load_hf_model(model_directory),
        args=trl.DPOConfig(output_directory, beta=0.5, bf16=False, use_cpu=True, **trl_options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=4, lora_alpha=16, target_modules=LORA_TARGETS),
    )


@pytest.mark.parametrize(
    ("overrides", "trl_options"),
    [
        ({"dpo.loss": "ipo"}, {"loss_type": ["ipo"]}),
        ({"dpo.nll_weight": 0.3}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}),
    ],
    ids=["ipo", "sigmoid_with_nll"],
)
def test_dpo_metrics_and_gradients_match_trl(tiny_model, tmp_path, overrides, trl_options):
    settings = overrides | {"dpo.beta": 0.5, "lora.targets": ",".join(LORA_TARGETS)}
    first_step = FirstStep(tiny_model, tmp_path, settings, "dpo")
    gradients, metrics = first_step.compute_gradients()
    trainer = create_trl_trainer(tiny_model, tmp_path, first_step.plan.config.system_message, trl_options)

    def get_tensor(hf_name):
        return trainer.model.get_parameter(f"base_model.model.{hf_name.removesuffix('.weight')}.default.weight")

    first_step.copy_params_to_torch(get_tensor)
    expected_loss = trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))
    expected_loss.backward()
    assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=1e-4)
    first_step.assert_gradients_match_torch(gradients, get_tensor)
    for metric_name in metrics.keys() - {"loss", "nll"}:
        assert metrics[metric_name] == pytest.approx(trainer._metrics["train"][metric_name][0], rel=1e-3, abs=1e-4)


@pytest.mark.parametrize("label_smoothing", [0, 0.2])
def test_compute_dpo_loss_weights_flipped_preference_by_label_smoothing(label_smoothing):
    loss_inputs = DpoLossInputs(ref_logprobs=np.float32([[-5, -5]]), chosen_token_count=1)
    config = DpoConfig(beta=0.5, label_smoothing=label_smoothing)
    actual = compute_dpo_loss(np.float32([[-3, -7]]), np.ones((1, 2)), loss_inputs, config=config)["loss"]
    expected = (1 - label_smoothing) * math.log1p(math.exp(-2)) + label_smoothing * math.log1p(math.exp(2))
    assert actual == pytest.approx(expected, rel=1e-6)


def test_build_batch_is_idempotent(tiny_model, tmp_path):
    # A batch of 6 contains 2 of the 4 pairs twice, and spans several micro-batches.
    first_step = FirstStep(tiny_model, tmp_path, {"train.batch_size": 6, "train.micro_batch_tokens": 256}, "dpo")
    assert len(first_step.batch.micro_batches) > 1
    ref_params = first_step.params.frozen | first_step.training_run.load_initial_params()
    sequences = first_step.objective.get_sequences(0)
    packer = Packer(tokens_per_row=512, tokens_per_device=512)
    expected = logprobs.score_sequences(
        first_step.training_run.model, ref_params, sequences, packer=packer, group_size=2
    )
    np.testing.assert_allclose(first_step.batch.loss_inputs.ref_logprobs, expected.reshape(-1, 2), rtol=1e-5)

    initial_state = first_step.objective.init_state()
    for objective_state in (first_step.objective_state, initial_state):
        batch, next_state = first_step.objective.build_batch(0, first_step.params, objective_state)
        np.testing.assert_array_equal(batch.loss_inputs.ref_logprobs, first_step.batch.loss_inputs.ref_logprobs)
        np.testing.assert_array_equal(next_state["reference_logps"], first_step.objective_state["reference_logps"])
    assert not np.any(initial_state["reference_logps"])
