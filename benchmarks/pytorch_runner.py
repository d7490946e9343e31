"""PEFT, TRL and transformers runners: jaxsyn's dtype, no gradient checkpointing, and batches sorted by length."""

import warnings

import torch
import transformers

warnings.simplefilter("ignore", FutureWarning)

_IGNORE_INDEX = -100
_TEACHER_BATCH_SIZE = 16


def _make_sorted_batches(examples, batch_size, get_length=len):
    sorted_examples = sorted(examples, key=get_length)
    return [
        sorted_examples[start_index : start_index + batch_size] for start_index in range(0, len(examples), batch_size)
    ]


def _pad_rows(rows, padding_value, padding_side="right"):
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, padding_value, padding_side=padding_side)


def _collate_examples(examples):
    """Returns the model inputs for examples of the form (prompt_ids, completion_ids)."""
    token_rows = [[*prompt_ids, *completion_ids] for prompt_ids, completion_ids in examples]
    label_rows = [[_IGNORE_INDEX] * len(prompt_ids) + completion_ids for prompt_ids, completion_ids in examples]
    return {
        "input_ids": _pad_rows(token_rows, 0),
        "attention_mask": _pad_rows([[1] * len(token_ids) for token_ids in token_rows], 0),
        "labels": _pad_rows(label_rows, _IGNORE_INDEX),
    }


def _get_example_length(example):
    return len(example[0]) + len(example[1])


def _generate_completions(model, prompts, *, batch_size, stop_ids, **generation_options):
    """Returns a (prompt_ids, completion_ids) pair for each of `prompts`, in order of length."""
    examples = []
    for batch in _make_sorted_batches(prompts, batch_size):
        input_ids = _pad_rows(batch, 0, "left")
        attention_mask = _pad_rows([[1] * len(prompt_ids) for prompt_ids in batch], 0, "left")
        generated_ids = model.generate(
            input_ids, attention_mask=attention_mask, eos_token_id=stop_ids, pad_token_id=0, **generation_options
        )
        for prompt_ids, output_ids in zip(batch, generated_ids[:, input_ids.shape[1] :].tolist(), strict=True):
            examples.append((prompt_ids, [token_id for token_id in output_ids if token_id]))
    return examples


def _load_model(job):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(job.model_name, dtype=job.dtype)


def _make_lora_config(dropout):
    import peft

    return peft.LoraConfig(task_type="CAUSAL_LM", r=32, lora_alpha=16, lora_dropout=dropout)


class TrainingRunner:
    """PEFT prompt tuning, PEFT LoRA or full fine-tuning. Reference prompts add SynTra's KL term."""

    def __init__(self, job, trial_inputs, *, batch_size, uses_compile):
        import peft

        self._job = job
        self._trial_inputs = trial_inputs
        self._micro_batch_size = batch_size
        self._model = _load_model(job)
        if job.workload_name == "lora":
            self._model = peft.get_peft_model(self._model, _make_lora_config(0.1))
        elif job.workload_name != "full":
            peft_config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=10)
            self._model = peft.get_peft_model(self._model, peft_config)
        self._apply_model = torch.compile(self._model, dynamic=True) if uses_compile else self._model
        self._trainable_params = [
            parameter for parameter in self._model.train().parameters() if parameter.requires_grad
        ]
        self._optimizer = torch.optim.AdamW(self._trainable_params, 1e-5, fused=True)

    def run_trial(self):
        task_examples = self._trial_inputs["examples"]
        teacher_examples = []
        if reference_prompts := self._trial_inputs["reference_prompts"]:
            teacher_examples = _generate_completions(
                self._model.get_base_model(),
                reference_prompts,
                batch_size=_TEACHER_BATCH_SIZE,
                stop_ids=self._trial_inputs["stop_ids"],
                do_sample=True,
                temperature=0.7,
                top_k=0,
                max_new_tokens=self._job.max_new_tokens,
            )
        examples_per_step = self._job.batch_size // 2 if teacher_examples else self._job.batch_size
        for start_index in range(0, len(task_examples), examples_per_step):
            step_slice = slice(start_index, start_index + examples_per_step)
            for model_inputs in self._collate_micro_batches(task_examples[step_slice]):
                self._apply_model(**model_inputs, use_cache=False).loss.backward()
            for model_inputs in self._collate_micro_batches(teacher_examples[step_slice]):
                self._compute_kl_loss(model_inputs).backward()
            torch.nn.utils.clip_grad_norm_(self._trainable_params, 1.0)
            self._optimizer.step()
            self._optimizer.zero_grad()

    def _collate_micro_batches(self, examples):
        return map(_collate_examples, _make_sorted_batches(examples, self._micro_batch_size, _get_example_length))

    def _compute_kl_loss(self, model_inputs):
        target_mask = model_inputs.pop("labels")[:, 1:] >= 0
        logit_count = target_mask.shape[1] - int(target_mask.any(0).int().argmax()) + 1
        forward_arguments = model_inputs | {"use_cache": False, "logits_to_keep": logit_count}
        with torch.no_grad():
            teacher_logits = self._model.get_base_model()(**forward_arguments).logits
        student_logprobs, teacher_logprobs = (
            logits[:, :-1][target_mask[:, 1 - logit_count :]].float().log_softmax(-1)
            for logits in (self._apply_model(**forward_arguments).logits, teacher_logits)
        )
        return torch.nn.functional.kl_div(student_logprobs, teacher_logprobs, log_target=True, reduction="batchmean")


class DpoRunner:
    """TRL's trainer on the same token ids that jaxsyn trains on."""

    def __init__(self, job, trial_inputs, *, batch_size, uses_compile):
        import datasets
        import trl

        class TokenizedDpoTrainer(trl.DPOTrainer):
            def _prepare_dataset(self, dataset, *_, **__):
                return dataset

        rows = [
            {"prompt_ids": prompt_ids, "chosen_ids": chosen_ids, "rejected_ids": rejected_ids}
            for prompt_ids, chosen_ids, rejected_ids in sorted(trial_inputs["examples"], key=_get_example_length)
        ]
        dpo_config = trl.DPOConfig(
            str(job.output_directory / "trl"),
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=max(job.batch_size // batch_size, 1),
            train_sampling_strategy="sequential",
            num_train_epochs=1,
            max_length=None,
            gradient_checkpointing=False,
            torch_compile=uses_compile,
            bf16=job.dtype == "bfloat16",
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        self._trainer = TokenizedDpoTrainer(
            _load_model(job),
            args=dpo_config,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=_make_lora_config(0.0),
        )
        self._trainer.remove_callback(transformers.PrinterCallback)

    def run_trial(self):
        self._trainer.train()


class GenerationRunner:
    """Greedy decoding with transformers' `generate`."""

    def __init__(self, job, trial_inputs, *, batch_size, uses_compile, uses_prompt_lookup):
        self._prompts = trial_inputs["prompts"]
        self._model = _load_model(job).eval()
        self._generation_options = {
            "batch_size": batch_size,
            "stop_ids": trial_inputs["stop_ids"],
            "do_sample": False,
            "max_new_tokens": job.max_new_tokens,
        }
        if uses_prompt_lookup:
            self._generation_options["prompt_lookup_num_tokens"] = 7
        if uses_compile:
            self._model.forward = torch.compile(self._model.forward, dynamic=True)

    def run_trial(self):
        _generate_completions(self._model, self._prompts, **self._generation_options)


def create_runner(job, *, trial_inputs, uses_prompt_lookup, **runner_options):
    """Returns the runner of `job`. `runner_options` has `batch_size` and `uses_compile`."""
    if job.is_generation:
        return GenerationRunner(job, trial_inputs, uses_prompt_lookup=uses_prompt_lookup, **runner_options)
    runner_class = DpoRunner if job.algorithm == "dpo" else TrainingRunner
    return runner_class(job, trial_inputs, **runner_options)
