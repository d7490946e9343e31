"""jaxsyn's runners for `benchmarks.compare`, which use the same objects and loop body as the commands."""

import shutil

import jax

from benchmarks import flops
from jaxsyn import api
from jaxsyn.data.packing import PackedRow
from jaxsyn.data.rows.reader import read_prompt
from jaxsyn.pipelines.training_run import TrainingRun
from jaxsyn.tokenization import tokenizer
from jaxsyn.training.objectives.interface import ModelParams


class TrainingLoop:
    """The train step of a run plan with its state, without logging or checkpoints."""

    def __init__(self, plan):
        self.training_run = TrainingRun(plan)
        self.objective = self.training_run.create_objective()
        trainable_params = self.training_run.load_initial_params()
        self._train_step = self.training_run.create_train_step(self.objective, trainable_params)
        self._train_state = self._train_step.init_state(ModelParams(self.training_run.frozen_params, trainable_params))

    def run_steps(self, step_count):
        """Runs the first `step_count` steps, including DPO's reference pass, and returns the last step's metrics."""
        frozen_params = self.training_run.frozen_params
        objective_state = self.objective.init_state()
        for step_index in range(step_count):
            params = ModelParams(frozen_params, self._train_state.trainable_params)
            batch, objective_state = self.objective.build_batch(step_index, params, objective_state)
            self._train_state, metrics = self._train_step.run_step(frozen_params, self._train_state, batch, step_index)
        return jax.block_until_ready(metrics)


def get_training_examples(plan, example_count):
    """Returns `example_count` examples as token id lists: the prompt without the postfix, then the completions."""
    vocab_size = plan.initial_system.files.architecture.vocab_size
    examples = []
    for sequences in map(plan.dataset.encode_position, range(example_count)):
        prompt_ids = [token_id for token_id in sequences[0].prompt_ids if token_id < vocab_size]
        examples.append([prompt_ids, *(list(sequence.completion_ids) for sequence in sequences)])
    return examples


class TrainingRunner:
    def __init__(self, job):
        self._job = job
        self._plan = api.plan_run(job.algorithm, job.settings, None, job.output_directory / "run")
        self._training_loop = TrainingLoop(self._plan)
        self._step_count = job.example_count // job.batch_size

    def get_inputs(self):
        """Returns the token ids of a trial for the baseline, and the trial's FLOPs (None with a teacher)."""
        plan = self._plan
        example_count = self._step_count * plan.batch_composition.task_count
        base_chat_format = plan.chat_format.remove_postfix()
        return {
            "examples": get_training_examples(plan, example_count),
            "reference_prompts": [base_chat_format.encode_prompt(prompt) for prompt in plan.reference_prompts],
            "stop_ids": sorted(plan.initial_system.files.stop_token_ids | plan.chat_format.stop_ids),
            "flops": None if plan.reference_prompts else self._count_flops(example_count),
        }

    def run_trial(self):
        if self._plan.reference_prompts:  # the teacher's generation and forward passes are part of the workload
            shutil.rmtree(self._plan.workdir.path / "reference")
            self._training_loop.objective = self._training_loop.training_run.create_objective()
        self._training_loop.run_steps(self._step_count)

    def _count_flops(self, example_count):
        sequence_groups = list(map(self._plan.dataset.encode_position, range(example_count)))
        row_lengths = [PackedRow(dict(enumerate(sequences))).length for sequences in sequence_groups]
        target_count = sum(len(sequence.completion_ids) for sequences in sequence_groups for sequence in sequences)
        return flops.count_training_flops(self._plan, row_lengths, target_count)


class GenerationRunner:
    def __init__(self, job):
        self._generator = api.load(job.model_name, dtype=job.dtype)
        self._prompts = [read_prompt(record) for record in api.read_records(job.input_path)]
        is_sequential = job.workload_name == "single"
        self._prompt_batches = [[prompt] for prompt in self._prompts] if is_sequential else [self._prompts]
        self._sampling = api.Sampling(temperature=0, max_new_tokens=job.max_new_tokens)
        self._replies = []

    def get_inputs(self):
        """Returns the prompts' token ids for the baseline, and the FLOPs of the last trial."""
        return {
            "prompts": [self._generator.chat_format.encode_prompt(prompt) for prompt in self._prompts],
            "stop_ids": sorted(self._generator.engine.stop_ids),
            "flops": count_generation_flops(self._generator, self._replies),
        }

    def run_trial(self):
        self._replies = [
            reply for batch in self._prompt_batches for reply in api.generate(self._generator, batch, self._sampling)
        ]


def count_generation_flops(generator, replies):
    """Returns the FLOPs of the prefill and decode steps that produced `replies`."""
    sequence_lengths = [reply.prompt_tokens + len(reply.token_ids) for reply in replies]
    output_token_count = sum(len(reply.token_ids) for reply in replies)
    return flops.count_forward_flops(generator.engine.model.config, sequence_lengths, output_token_count)


def create_runner(job):
    """Returns the runner of `job`. As in the commands, transformers does not import PyTorch."""
    tokenizer.disable_pytorch_import()
    return GenerationRunner(job) if job.is_generation else TrainingRunner(job)
