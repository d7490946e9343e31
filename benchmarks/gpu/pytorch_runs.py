"""The PyTorch baselines, in bfloat16 with fused attention. Each measurement runs in a separate process.

As a command, this is the transformers equivalent of `jaxsyn.generate`:

python -m benchmarks.gpu.pytorch_runs MODEL INPUT OUTPUT BATCH_SIZE MAX_NEW_TOKENS
"""

import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.gpu.inputs import BATCH_SIZE, SYSTEM_MESSAGE

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def get_device():
    return DEVICE


def load_model(model_directory):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.bfloat16, device_map=DEVICE)


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def find_fastest_batch_size(time_batch_size, batch_sizes):
    """Returns the (seconds, batch size) of the fastest of `batch_sizes`, stopping at the first slower batch size."""
    timings = []
    for batch_size in batch_sizes:
        try:
            timings.append((time_batch_size(batch_size), batch_size))
        except torch.OutOfMemoryError:
            continue
        if timings[-1] != min(timings):
            break
    return min(timings)


def measure_peft(model_directory, examples, uses_compile):
    """Returns each method's fastest (seconds, micro-batch size), without gradient checkpointing."""
    import peft

    base_model = load_model(model_directory)
    peft_configs = {
        "postfix": peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=10),
        "lora": peft.LoraConfig(task_type="CAUSAL_LM", r=32, lora_alpha=16, lora_dropout=0.1),  # modifies base_model
    }
    for layer in base_model.model.layers if uses_compile else ():
        layer.compile()
    batches = [examples[start_index : start_index + BATCH_SIZE] for start_index in range(0, len(examples), BATCH_SIZE)]

    def pad_rows(rows, padding_value):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, padding_value).to(DEVICE)

    def run_steps(model, optimizer, batches, micro_batch_size):
        for batch in batches:
            optimizer.zero_grad()
            sorted_examples = sorted(batch, key=lambda example: len(example[0]))
            for micro_batch in (
                sorted_examples[start_index : start_index + micro_batch_size]
                for start_index in range(0, BATCH_SIZE, micro_batch_size)
            ):
                # Right padding requires no attention mask, so PyTorch selects its fastest kernel.
                token_ids = pad_rows([prompt_ids + completion_ids for prompt_ids, completion_ids in micro_batch], 0)
                labels = pad_rows(
                    [[-100] * len(prompt_ids) + completion_ids for prompt_ids, completion_ids in micro_batch], -100
                )
                # Logits are computed only from the shortest prompt's last token onward.
                logit_count = token_ids.shape[1] - len(micro_batch[0][0]) + 1
                logits = model(input_ids=token_ids, use_cache=False, logits_to_keep=logit_count).logits[:, :-1]
                targets = labels[:, 1 - logit_count :].flatten()
                torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets).backward()
            torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)
            optimizer.step()

    def time_training(model, optimizer, micro_batch_size):
        measure_seconds(lambda: run_steps(model, optimizer, batches if uses_compile else batches[:1], micro_batch_size))
        return measure_seconds(lambda: run_steps(model, optimizer, batches, micro_batch_size))

    timings_by_method = {}
    for method, peft_config in peft_configs.items():
        model = peft.get_peft_model(base_model, peft_config).to(DEVICE).train()
        optimizer = torch.optim.AdamW([param for param in model.parameters() if param.requires_grad], fused=True)
        timings_by_method[method] = find_fastest_batch_size(
            functools.partial(time_training, model, optimizer), (8, 4, 2, 1)
        )
    return timings_by_method


def measure_trl(model_directory, examples):
    """Returns the fastest (seconds, micro-batch size) of TRL's LoRA DPO, without gradient checkpointing."""
    import datasets
    import peft
    import trl

    class TokenizedDpoTrainer(trl.DPOTrainer):
        def _prepare_dataset(self, dataset, *_, **__):
            return dataset

    class StepTimer(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            measure_seconds(lambda: None)  # waits for the device
            step_end_times.append(time.perf_counter())

    model = peft.get_peft_model(
        load_model(model_directory), peft.LoraConfig(task_type="CAUSAL_LM", r=32, lora_alpha=16)
    )
    column_names = ("prompt_ids", "chosen_ids", "rejected_ids")
    step_end_times = []
    warmup_examples = examples[:BATCH_SIZE]
    rows = [dict(zip(column_names, example, strict=True)) for example in warmup_examples + examples]

    def time_training(micro_batch_size):
        step_end_times.clear()
        with tempfile.TemporaryDirectory() as output_directory:
            dpo_config = trl.DPOConfig(
                output_directory,
                per_device_train_batch_size=micro_batch_size,
                gradient_accumulation_steps=BATCH_SIZE // micro_batch_size,
                train_sampling_strategy="sequential",
                num_train_epochs=1,
                max_length=None,
                gradient_checkpointing=False,
                bf16=True,
                use_cpu=DEVICE == "cpu",
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
            )
            dataset = datasets.Dataset.from_list(rows)
            trainer = TokenizedDpoTrainer(model, args=dpo_config, train_dataset=dataset, callbacks=[StepTimer()])
            trainer.remove_callback(transformers.PrinterCallback)
            try:
                trainer.train()
            finally:
                trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).zero_grad()
                if "ref" in model.peft_config:
                    model.delete_adapter("ref")
        return step_end_times[-1] - step_end_times[0]

    return find_fastest_batch_size(time_training, (8, 4, 2, 1))


def generate_replies(model, tokenizer, questions, batch_size, max_new_tokens):
    """Returns the greedy reply to each of `questions`."""
    replies = []
    for start_index in range(0, len(questions), batch_size):
        conversations = [
            [{"role": "system", "content": SYSTEM_MESSAGE}, {"role": "user", "content": question}]
            for question in questions[start_index : start_index + batch_size]
        ]
        model_inputs = tokenizer.apply_chat_template(conversations, add_generation_prompt=True, return_tensors="pt")
        output_ids = model.generate(
            **model_inputs.to(DEVICE), do_sample=False, max_new_tokens=max_new_tokens, pad_token_id=0
        )
        replies += tokenizer.batch_decode(output_ids[:, model_inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return replies


def read_questions(rows_path):
    return [json.loads(line)["prompt"] for line in Path(rows_path).read_text().splitlines()]


def measure_generation(model_directory, rows_path, max_new_tokens):
    """Returns the fastest (seconds, batch size). Prompts have equal lengths, so one batch's time is extrapolated."""
    generate_batches = functools.partial(
        generate_replies, load_model(model_directory), transformers.AutoTokenizer.from_pretrained(model_directory)
    )
    questions = read_questions(rows_path)
    generate_batches(questions[:2], 2, 2)

    def time_generation(batch_size):
        batch_seconds = measure_seconds(lambda: generate_batches(questions[:batch_size], batch_size, max_new_tokens))
        return batch_seconds * len(questions) / batch_size

    return find_fastest_batch_size(time_generation, [len(questions) >> shift for shift in range(4)])


def main(model_directory, input_path, output_path, batch_size, max_new_tokens):
    model = load_model(model_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    replies = generate_replies(model, tokenizer, read_questions(input_path), int(batch_size), int(max_new_tokens))
    Path(output_path).write_text("".join(json.dumps({"response": reply}) + "\n" for reply in replies))


if __name__ == "__main__":
    main(*sys.argv[1:])
