"""Compares the SynTra loss and its gradients with a direct PyTorch implementation."""

from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch

from jaxsyn import api
from jaxsyn.data.prompts import build_passage_prompt
from jaxsyn.data.types import Reply
from jaxsyn.inference.generator import TextGenerator
from tests.helpers.forward import load_hf_model
from tests.helpers.jsonl_files import write_jsonl
from tests.helpers.tiny_models import SMOLLM2_MODEL_ID, save_tiny_model
from tests.training.first_step import FirstStep, assert_close


def compute_completion_logits(hf_model, prompt_ids, completion_ids, postfix=None):
    """Returns the logits that predict `completion_ids`. Token ids beyond the vocabulary index `postfix`."""
    embedding = hf_model.get_input_embeddings().weight
    vocab_size = len(embedding)
    input_embeddings = [
        embedding[token_id] if token_id < vocab_size else postfix[token_id - vocab_size]
        for token_id in (*prompt_ids, *completion_ids[:-1])
    ]
    return hf_model(inputs_embeds=torch.stack(input_embeddings)[None], logits_to_keep=len(completion_ids)).logits[0]


def compute_torch_metrics(first_step, student_model, teacher_model, postfix=None):
    """Computes the loss one sequence at a time from the full logits, and runs the backward pass."""
    task_count, _ = first_step.plan.batch_composition
    token_nlls, token_kls = [], []
    for sequence_index, (prompt_ids, completion_ids, _) in enumerate(first_step.objective.get_sequences(0)):
        student_logprobs = compute_completion_logits(student_model, prompt_ids, completion_ids, postfix).log_softmax(-1)
        if sequence_index < task_count:
            token_nlls.append(-student_logprobs[range(len(completion_ids)), list(completion_ids)])
        else:
            teacher_ids = [token_id for token_id in prompt_ids if token_id < teacher_model.config.vocab_size]
            with torch.no_grad():
                teacher_logprobs = compute_completion_logits(teacher_model, teacher_ids, completion_ids).log_softmax(-1)
            token_kls.append((teacher_logprobs.exp() * (teacher_logprobs - student_logprobs)).sum(-1))
    alpha = first_step.plan.config.train.alpha
    nll = torch.cat(token_nlls).mean()
    kl = torch.cat(token_kls).mean()
    loss = alpha * nll + (1 - alpha) * kl
    loss.backward()
    return {"loss": loss.item(), "nll": nll.item(), "kl": kl.item()}


def copy_postfix_to_torch(first_step):
    return torch.tensor(np.asarray(first_step.params.trainable["postfix"]), requires_grad=True)


def assert_postfix_step_matches_torch(first_step, hf_model):
    gradients, actual_metrics = first_step.compute_gradients()
    postfix = copy_postfix_to_torch(first_step)
    expected_metrics = compute_torch_metrics(first_step, hf_model, hf_model, postfix)
    assert actual_metrics == pytest.approx(expected_metrics, rel=2e-4, abs=1e-5)
    assert_close(gradients["postfix"], postfix.grad.numpy(), tolerance=1e-3)


def generate_fixed_replies(generator, prompts, sampling, prompt_indices):
    """Replaces `TextGenerator.generate`. The loss is defined for any completion, so decoding need not be compiled."""
    return [Reply("", "length", 0, (300 + prompt_index, 400, 500)) for prompt_index in prompt_indices]


def test_postfix_loss_and_gradient_match_torch_on_smollm2(tmp_path):
    reference_path = write_jsonl(tmp_path / "reference.jsonl", [{"prompt": "Name a bird."}])
    overrides = {
        "system_message": "Be brief.",
        "data.reference": reference_path,
        "data.train": write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "Why is ice cold?", "completion": "It is."}]),
        "train.batch_size": 2,
    }
    with mock.patch.object(TextGenerator, "generate", generate_fixed_replies):
        first_step = FirstStep(SMOLLM2_MODEL_ID, tmp_path, overrides)
    assert_postfix_step_matches_torch(first_step, load_hf_model(SMOLLM2_MODEL_ID).requires_grad_(False))


def test_postfix_loss_and_gradient_match_torch_with_large_logits(tmp_path):
    model_directory = save_tiny_model(tmp_path / "model")
    weights_path = model_directory / "model.safetensors"
    tensors = {tensor_name: tensor.clone() for tensor_name, tensor in safetensors.torch.load_file(weights_path).items()}
    tensors["model.norm.weight"] *= 8
    safetensors.torch.save_file(tensors, weights_path, {"format": "pt"})
    hf_model = load_hf_model(model_directory).requires_grad_(False)
    assert 30 < hf_model(torch.arange(50)[None]).logits.max() < 60
    first_step = FirstStep(model_directory, tmp_path, {"train.alpha": 0.3, "data.names_per_list": 40})
    assert_postfix_step_matches_torch(first_step, hf_model)


def test_full_finetuning_uses_pretrained_weights_as_teacher(tiny_model, tmp_path):
    first_step = FirstStep(tiny_model, tmp_path, {"train.method": "full", "data.reference_tokens": 40})
    gradients, actual_metrics = first_step.compute_gradients()
    student_model = load_hf_model(tiny_model)
    first_step.copy_params_to_torch(student_model.get_parameter)
    expected_metrics = compute_torch_metrics(first_step, student_model, load_hf_model(tiny_model))
    assert actual_metrics == pytest.approx(expected_metrics, rel=2e-4, abs=1e-5)
    first_step.assert_gradients_match_torch(gradients, student_model.get_parameter)


def test_context_aware_distillation_matches_torch(tiny_model, tmp_path):
    rows = [
        {"context": f"Ferry {row_index} left at nine. " * (1 + 7 * row_index), "query": f"Did ferry {row_index} leave?"}
        for row_index in range(5)
    ]
    overrides = {
        "train.alpha": 0,
        "train.context_weight": 1,
        "train.batch_size": len(rows),
        "data.reference": write_jsonl(tmp_path / "rows.jsonl", rows),
        "data.reference_tokens": 6,
    }
    first_step = FirstStep(tiny_model, tmp_path, overrides)
    gradients, metrics = first_step.compute_gradients()

    hf_model = load_hf_model(tiny_model).requires_grad_(False)
    postfix = copy_postfix_to_torch(first_step)
    teacher_chat_format = first_step.plan.chat_format.remove_postfix()
    completions = {
        tuple(sequence.prompt_ids): sequence.completion_ids for sequence in first_step.objective.get_sequences(0)
    }
    token_kls = []
    for row in rows:
        prompt = build_passage_prompt(row["context"], row["query"])
        unconditional_prompt = api.Prompt.from_text(prompt.text.replace(prompt.context, ""))
        student_ids = first_step.plan.chat_format.encode_prompt(prompt)
        completion_ids = completions[tuple(student_ids)]
        student_logits = compute_completion_logits(hf_model, student_ids, completion_ids, postfix)
        conditional_logits, unconditional_logits = (
            compute_completion_logits(hf_model, teacher_chat_format.encode_prompt(prompt_variant), completion_ids)
            for prompt_variant in (prompt, unconditional_prompt)
        )
        probabilities = conditional_logits.softmax(-1)
        is_above_min_p = probabilities >= 0.02 * probabilities.max(-1, keepdim=True).values
        assert is_above_min_p[range(len(completion_ids)), list(completion_ids)].all() and not is_above_min_p.all()
        teacher_logits = (2 * conditional_logits - unconditional_logits).masked_fill(~is_above_min_p, -np.inf)
        kl_terms = torch.nn.functional.kl_div(
            student_logits.log_softmax(-1), teacher_logits.softmax(-1), reduction="none"
        )
        token_kls.append(kl_terms.sum(-1))
    expected_loss = torch.cat(token_kls).mean()
    expected_loss.backward()
    assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=1e-3)
    assert_close(gradients["postfix"], postfix.grad.numpy(), tolerance=2e-3)
