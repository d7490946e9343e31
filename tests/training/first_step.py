"""The first training step of a run, and helpers that compare its gradients with PyTorch's."""

import tempfile

import jax
import numpy as np
import torch

from jaxsyn import api
from jaxsyn.pipelines.training_run import TrainingRun
from jaxsyn.training.objectives.interface import ModelParams
from jaxsyn.training.optimizer import OptimizerConfig
from jaxsyn.training.train_step import TrainStep
from tests.helpers.jsonl_files import write_jsonl
from tests.helpers.tiny_models import SHORT_RUN_SETTINGS

PREFERENCE_PAIRS = [
    {
        "prompt": f"Summarize: {'the ferry left at nine. ' * (3 + 5 * pair_index)}",
        "chosen": f"Ferry {pair_index} left" + " early" * pair_index,
        "rejected": f"Ferry {pair_index}, a red one, left",
    }
    for pair_index in range(4)
]


class FirstStep:
    """The objective, first batch and `TrainStep` of a run.

    The trainable parameters are perturbed by noise, so that no loss term or gradient is zero.
    """

    def __init__(self, model_name, output_directory, overrides, algorithm="train"):
        settings = SHORT_RUN_SETTINGS | {"model.name": model_name, "lora.dropout": 0, "lora.rank": 4}
        if algorithm == "dpo":
            settings["data.train"] = write_jsonl(output_directory / "pairs.jsonl", PREFERENCE_PAIRS)
        self.plan = api.plan_run(algorithm, settings, overrides, tempfile.mkdtemp(dir=output_directory))
        self.training_run = TrainingRun(self.plan)
        self.objective = self.training_run.create_objective()
        rng = np.random.default_rng(0)
        trainable_params = {
            parameter_path: jax.device_put(
                np.float32(np.asarray(param) + rng.normal(0, 0.05, param.shape)), param.sharding
            )
            for parameter_path, param in sorted(self.training_run.load_initial_params().items())
        }
        self.params = ModelParams(self.training_run.frozen_params, trainable_params)
        self.train_step = self.create_train_step(self.objective.compute_loss)
        self.batch, self.objective_state = self.objective.build_batch(0, self.params, self.objective.init_state())

    def create_train_step(self, compute_loss):
        optimizer_config = OptimizerConfig.from_train_config(self.plan.config.train, step_count=1)
        return TrainStep(compute_loss, self.params, optimizer_config, mesh=self.training_run.mesh, seed=0)

    def compute_gradients(self):
        """Returns the gradients and the metrics of the first batch as NumPy values."""
        return jax.device_get(self.train_step.compute_gradients(self.params, self.batch, 0))

    def copy_params_to_torch(self, get_tensor):
        """Copies the trainable parameters into the tensors that `get_tensor` returns for their Hugging Face names."""
        for parameter_path, param in self.params.trainable.items():
            tensors = self._get_layer_tensors(parameter_path, get_tensor)
            layer_arrays = np.asarray(param).reshape(len(tensors), *tensors[0].shape)
            for tensor, layer_array in zip(tensors, layer_arrays, strict=True):
                tensor.data.copy_(torch.tensor(layer_array))

    def assert_gradients_match_torch(self, gradients, get_tensor):
        for parameter_path, actual in gradients.items():
            expected = np.stack([tensor.grad.numpy() for tensor in self._get_layer_tensors(parameter_path, get_tensor)])
            assert_close(actual, expected.reshape(actual.shape))

    def _get_layer_tensors(self, parameter_path, get_tensor):
        parameter_spec = self.plan.adapter.get_trainable_specs(self.training_run.model.config)[parameter_path]
        return [get_tensor(hf_name) for hf_name in parameter_spec.get_hf_names()]


def assert_close(actual, expected, tolerance=1e-4):
    """Asserts that `actual` equals the nonzero `expected` within `tolerance` times its largest magnitude."""
    max_magnitude = np.abs(expected).max()
    assert max_magnitude > 0
    np.testing.assert_allclose(actual, expected, atol=tolerance * max_magnitude)
