"""Construction of the model, objective and trainer that a run plan specifies."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from jaxsyn.grounding import judges
from jaxsyn.grounding.question_variants import VariantMixture
from jaxsyn.grounding.rewards import WeightedReward
from jaxsyn.inference import loading
from jaxsyn.inference.generator import TextGenerator
from jaxsyn.inference.sampling_params import ContextAwareDecodingConfig, Sampling
from jaxsyn.pipelines import final_evaluation, training_judge
from jaxsyn.pipelines.final_evaluation import FinalEvaluationResult
from jaxsyn.pipelines.run_plan import RunPlan
from jaxsyn.runtime.backend import BackendConfig
from jaxsyn.runtime.compilation import PendingParams
from jaxsyn.runtime.sharding import Params
from jaxsyn.training import memory_planning
from jaxsyn.training.objectives.batching import BatchingConfig
from jaxsyn.training.objectives.dpo import DpoObjective
from jaxsyn.training.objectives.grpo import GrpoObjective
from jaxsyn.training.objectives.interface import ModelParams, Objective
from jaxsyn.training.objectives.rollout_source import RolloutSource
from jaxsyn.training.objectives.syntra import SyntraConfig, SyntraObjective
from jaxsyn.training.objectives.teacher_cache import TeacherCache, TeacherConfig
from jaxsyn.training.optimizer import OptimizerConfig
from jaxsyn.training.train_step import TrainStep
from jaxsyn.training.trainer import Trainer, TrainerConfig

# Each step has new row lengths. With a finer grid, a CPU spends most of a short run compiling.
_ROLLOUT_LENGTH_STEP = 128


class TrainingRun:
    """The model, weights and trainer of a run plan. The frozen weights load concurrently with the first compilation.

    Attributes:
        plan: The run plan.
        backend: The properties of the devices.
        memory_plan: The dtype, mesh shape and micro-batch size.
        mesh: The device mesh.
        model: The model for training, with dropout and rematerialization.
        pending_frozen_params: The base weights, which may still be loading. Empty if the run does not use them.
    """

    def __init__(self, plan: RunPlan, backend: BackendConfig | None = None) -> None:
        self.plan = plan
        self.backend = backend or loading.get_backend()
        self.memory_plan = memory_plan = memory_planning.plan_memory(plan.get_workload(), self.backend)
        placement = loading.Placement(
            adapter=plan.adapter,
            mesh_shape=memory_plan.mesh_shape,
            dtype=memory_plan.dtype,
            tokens_per_device=memory_plan.micro_batch_tokens,
            reserved_bytes=memory_plan.frozen_bytes + memory_plan.trainable_bytes + memory_plan.teacher_bytes,
        )
        self._loader = loading.ModelLoader(plan.initial_system, backend=self.backend, placement=placement)
        self.mesh = self._loader.mesh
        self._engine = self._loader.create_engine(plan.chat_format)
        is_dpo = plan.algorithm == "dpo"
        # Dropout would make the policy differ from its reference model, or from the model that GRPO samples.
        lora_dropout = 0.0 if plan.algorithm != "train" else plan.adapter.lora_dropout
        self.model = self._loader.model.clone(
            lora_dropout=lora_dropout, remat_token_threshold=memory_plan.remat_token_threshold
        )
        has_checkpoint = plan.initial_system.finetuned_weights is not None
        # DPO's reference model includes a newly initialized adapter, because a new postfix changes the outputs.
        self._uses_initial_params_as_baseline = has_checkpoint or (is_dpo and not plan.adapter.trains_base_weights)
        has_teacher = plan.algorithm == "train" and bool(plan.reference_prompts)
        uses_base_params = not plan.adapter.trains_base_weights or has_teacher or (is_dpo and not has_checkpoint)
        self.pending_frozen_params = self._loader.load_base_params() if uses_base_params else PendingParams({}, dict)

    @functools.cached_property
    def frozen_params(self) -> Params:
        """The base weights. The first access blocks until they are loaded."""
        return dict(self.pending_frozen_params)

    def load_initial_params(self) -> Params:
        """Returns a new copy of the initial trainable weights, since a train step donates its input."""
        return self._loader.load_trainable_params(seed=self.plan.config.seed, tokenizer=self.plan.chat_format.tokenizer)

    def create_objective(self) -> Objective:
        """Returns the objective of `plan.algorithm`."""
        plan = self.plan
        batching_config = BatchingConfig(self._loader.packer, self.backend, plan.step_count)
        if plan.algorithm == "dpo":
            return DpoObjective(
                self.model,
                plan.dataset,
                plan.config.dpo,
                batch_size=plan.config.train.batch_size,
                batching=batching_config,
                reference_params=self._load_baseline_params(),
            )
        if plan.algorithm == "grpo":
            packer = dataclasses.replace(self._loader.packer, length_step=_ROLLOUT_LENGTH_STEP)
            return GrpoObjective(
                self.model,
                self._create_rollout_source(),
                plan.config.grpo,
                batching=dataclasses.replace(batching_config, packer=packer),
                reference_params=self._load_initial_policy_params() if plan.config.grpo.beta else {},
            )
        syntra_config = SyntraConfig(plan.config.train.alpha, *plan.batch_composition)
        teacher = self._create_teacher() if plan.reference_prompts else None
        return SyntraObjective(self.model, plan.dataset, syntra_config, batching=batching_config, teacher=teacher)

    def create_train_step(self, objective: Objective, trainable_params: Params) -> TrainStep:
        """Returns the train step for `objective`, and starts compiling it in the background."""
        train_step = TrainStep(
            objective.compute_loss,
            ModelParams(self.pending_frozen_params, trainable_params),
            OptimizerConfig.from_train_config(self.plan.config.train, self.plan.step_count),
            mesh=self.mesh,
            seed=self.plan.config.seed,
        )
        train_step.precompile_gradient_program(objective.get_batch_specs())
        return train_step

    def train_model(self) -> Params:
        """Runs the steps after the last checkpoint, and returns the trained weights."""
        train_config = self.plan.config.train
        objective = self.create_objective()
        trainable_params = self.load_initial_params()
        train_step = self.create_train_step(objective, trainable_params)
        trainer_config = TrainerConfig(self.plan.step_count, train_config.batch_size, train_config.checkpoint_every)
        trainer = Trainer(train_step, objective, trainer_config, workdir=self.plan.workdir, backend=self.backend)
        return trainer.run_training(ModelParams(self.frozen_params, trainable_params))

    def evaluate_model(self, trained_params: Params) -> FinalEvaluationResult:
        """Compares the model before training and with `trained_params` on the held-out examples."""
        chat_format = self.plan.chat_format
        merged_params = self._loader.merge_params(self.frozen_params, trained_params)
        trained_generator = TextGenerator(self._engine, merged_params, chat_format)
        baseline_chat_format = chat_format if self._uses_initial_params_as_baseline else chat_format.remove_postfix()
        baseline_generator = TextGenerator(self._engine, self._load_baseline_params(), baseline_chat_format)
        return final_evaluation.run_final_evaluation(self.plan, baseline_generator, trained_generator)

    def _load_baseline_params(self) -> Mapping[str, Any]:
        """Returns the weights of the model before training, without waiting for the base weights to load."""
        if self._uses_initial_params_as_baseline:
            return self._load_initial_policy_params()
        return self.pending_frozen_params or self._loader.load_base_params()

    def _load_initial_policy_params(self) -> Mapping[str, Any]:
        return self._loader.merge_params(self.pending_frozen_params, self.load_initial_params())

    def _create_rollout_source(self) -> RolloutSource:
        plan = self.plan
        config = plan.config
        max_new_tokens = config.data.reference_tokens
        judge_spec = config.grpo.judge or judges.DEFAULT_JUDGE
        load_judge = functools.partial(training_judge.load_judge, judge_spec, "grpo.judge")
        return RolloutSource(
            dataset=plan.dataset,
            variant_mixture=VariantMixture(config.grpo.changed_fact, config.grpo.no_evidence, config.seed),
            engine=self._engine,
            packer=dataclasses.replace(self._engine.packer, length_step=_ROLLOUT_LENGTH_STEP),
            merge_params=self._loader.merge_params,
            sampling=Sampling(config.grpo.temperature, max_new_tokens=max_new_tokens, seed=config.seed),
            prompt_count=config.train.batch_size,
            sample_count=config.grpo.samples,
            get_reward_function=functools.cache(lambda: WeightedReward(plan.reward_specs, load_judge, max_new_tokens)),
            log_directory=plan.workdir.path / "samples",
        )

    def _create_teacher(self) -> TeacherCache:
        plan = self.plan
        context_weight = plan.config.train.context_weight
        decoding_config = ContextAwareDecodingConfig(context_weight, uses_min_p_mask=True) if context_weight else None
        generator = TextGenerator(
            self._engine, self.pending_frozen_params, plan.chat_format.remove_postfix(), decoding_config
        )
        teacher_config = TeacherConfig(
            sampling=Sampling(max_new_tokens=plan.config.data.reference_tokens, seed=plan.config.seed),
            student_chat_format=plan.chat_format,
            max_length=plan.max_length,
            prompts_per_step=plan.batch_composition.reference_count,
            step_count=plan.step_count,
            model_fingerprint=plan.initial_system.files.fingerprint,
            cache_directory=plan.workdir.path / "reference",
        )
        return TeacherCache(generator, plan.reference_prompts, teacher_config, self.backend)
