"""The text of a dry run's report: the first example, the workload and the memory plan."""

import itertools
import textwrap
from collections.abc import Iterator
from statistics import fmean

from jaxsyn.data.packing import TokenizedExample
from jaxsyn.data.types import Prompt
from jaxsyn.pipelines.run_plan import RunPlan
from jaxsyn.runtime.backend import GB, BackendConfig
from jaxsyn.tokenization.chat_format import ChatFormat
from jaxsyn.training.dataset import encode_example
from jaxsyn.training.memory_estimate import MemoryPlan

_TOKEN_COUNT_SAMPLE_SIZE = 200
_EXCERPT_LENGTH = 400  # characters at each end of an abbreviated text
_MIN_OMITTED_LENGTH = 100
_CHECKPOINT_BYTES_PER_PARAMETER = 3 * 4  # the float32 parameter and Adam's two moments

ReportEntry = tuple[str, str]  # (entry_label, entry_text); an empty label continues the previous entry


def format_report(plan: RunPlan, backend: BackendConfig, memory_plan: MemoryPlan) -> str:
    """Returns the report that `--dry_run` prints."""
    report_entries = (*_describe_workload(plan), *_describe_devices(plan, backend, memory_plan))
    return "\n".join(
        [
            *_describe_first_example(plan),
            "",
            *(f"{entry_label:<12}{entry_text}" for entry_label, entry_text in report_entries),
        ]
    )


def _describe_first_example(plan: RunPlan) -> Iterator[str]:
    example = plan.dataset.get_example(plan.dataset.get_example_index(0))
    prompt, sequences = encode_example(example, plan.chat_format, plan.max_length)
    if sequences[0].loss_mask:
        target_indices, _ = plan.chat_format.encode_targets(prompt, example.completions[0])[-1]
        prompt = prompt.get_prefix(target_indices[0])
    yield f"The first example's prompt ({len(sequences[0].prompt_ids):,} tokens):"
    yield _quote_text(_render_prompt(prompt, plan.chat_format))
    if plan.has_task:  # otherwise the teacher generates the completion during training
        completion_titles = ("chosen answer", "rejected answer") if len(sequences) > 1 else ("answer",)
        for completion_title, sequence in zip(completion_titles, sequences, strict=True):
            yield from _describe_completion(sequence, completion_title, plan.chat_format)


def _render_prompt(prompt: Prompt, chat_format: ChatFormat) -> str:
    prompt_text = chat_format.render_prompt(prompt)
    if not chat_format.virtual_tokens:
        return _abbreviate_text(prompt_text)
    prefix_text, _, suffix_text = prompt_text.partition("".join(chat_format.virtual_tokens))
    postfix_marker = f"[POSTFIX: {len(chat_format.virtual_tokens)} vectors]"
    return _abbreviate_text(prefix_text) + postfix_marker + _abbreviate_text(suffix_text)


def _describe_completion(sequence: TokenizedExample, completion_title: str, chat_format: ChatFormat) -> Iterator[str]:
    loss_mask = sequence.loss_mask or [True] * len(sequence.completion_ids)
    token_mask_pairs = zip(sequence.completion_ids, loss_mask, strict=True)
    for is_target, segment in itertools.groupby(token_mask_pairs, key=lambda token_mask_pair: token_mask_pair[1]):
        token_ids = [token_id for token_id, _ in segment]
        if is_target:
            yield f"Its {completion_title} ({len(token_ids):,} tokens, included in the loss):"
        else:
            yield f"Masked messages ({len(token_ids):,} tokens, excluded from the loss):"
        yield _quote_text(_abbreviate_text(chat_format.tokenizer.decode_tokens(token_ids, keep_control_tokens=True)))


def _describe_workload(plan: RunPlan) -> Iterator[ReportEntry]:
    train_config = plan.config.train
    model_config = plan.initial_system.files.architecture
    task_count, reference_count = plan.batch_composition
    trainable_parameter_count = sum(spec.size for spec in plan.adapter.get_trainable_specs(model_config).values())
    yield "Model", f"{plan.config.model.name}: {model_config.parameter_count:,} parameters"
    yield "Method", f"{plan.adapter.method}: {trainable_parameter_count:,} trainable parameters"
    steps_text = f"{plan.step_count:,} of {train_config.batch_size} examples"
    if reference_count:
        steps_text += f" ({task_count} task, {reference_count} reference)"
    if completed_step_count := max(plan.workdir.list_checkpoint_steps(), default=0):
        steps_text += f"; {completed_step_count:,} completed"
    yield "Steps", steps_text
    yield from _describe_token_counts(plan)
    checkpoint_megabytes = _CHECKPOINT_BYTES_PER_PARAMETER * trainable_parameter_count / 10**6
    yield "Checkpoint", f"{checkpoint_megabytes:,.1f} MB every {train_config.checkpoint_every:,} steps"


def _describe_token_counts(plan: RunPlan) -> Iterator[ReportEntry]:
    task_count, reference_count = plan.batch_composition
    tokens_per_step = 0.0
    if task_count:
        sample_size = min(_TOKEN_COUNT_SAMPLE_SIZE, plan.dataset.example_count or _TOKEN_COUNT_SAMPLE_SIZE)
        example_lengths = [
            len(sequences[0].prompt_ids) + sum(len(sequence.completion_ids) for sequence in sequences)
            for sequences in map(plan.dataset.encode_position, range(sample_size))
        ]
        tokens_per_step += task_count * fmean(example_lengths)
        yield (
            "Tokens",
            f"{fmean(example_lengths):,.0f} per example (maximum {max(example_lengths):,}, sample size {sample_size})",
        )
    if reference_count:
        reply_token_count = plan.config.data.reference_tokens
        mean_prompt_length = plan.compute_mean_prompt_length()
        tokens_per_step += reference_count * (mean_prompt_length + reply_token_count)
        entry_label = "" if task_count else "Tokens"
        yield entry_label, f"{mean_prompt_length:,.0f} per reference prompt, and up to {reply_token_count:,} per answer"
    yield "", f"about {tokens_per_step:,.0f} per step, and {tokens_per_step * plan.step_count:,.0f} in total"


def _describe_devices(plan: RunPlan, backend: BackendConfig, memory_plan: MemoryPlan) -> Iterator[ReportEntry]:
    yield "Devices", f"{backend.device_count} {backend.device_name}, in {memory_plan.dtype}"
    data_axis_size, fsdp_axis_size, tensor_axis_size = memory_plan.mesh_shape
    mesh_text = f"data={data_axis_size} fsdp={fsdp_axis_size} tensor={tensor_axis_size}"
    if plan.config.train.batch_size < data_axis_size * fsdp_axis_size:
        mesh_text += f"; a batch of {plan.config.train.batch_size} leaves devices idle"
    yield "Mesh", mesh_text
    remat_text = "recomputed in the backward pass" if memory_plan.uses_remat else "saved"
    if 0 < memory_plan.remat_token_threshold < memory_plan.peak_tokens:
        remat_text += f" above {memory_plan.remat_token_threshold:,} tokens"
    yield "Micro-batch", f"up to {memory_plan.peak_tokens:,} tokens per device; activations are {remat_text}"
    total_gb = memory_plan.total_bytes / GB
    available_gb = memory_plan.available_bytes / GB
    yield "Memory", f"{total_gb:.1f} GB per device, of {available_gb:.1f} GB usable: it fits"
    yield "", memory_plan.format_breakdown()


def _abbreviate_text(text: str) -> str:
    omitted_length = len(text) - 2 * _EXCERPT_LENGTH
    if omitted_length < _MIN_OMITTED_LENGTH:
        return text
    return f"{text[:_EXCERPT_LENGTH]} [… {omitted_length:,} characters …] {text[-_EXCERPT_LENGTH:]}"


def _quote_text(text: str) -> str:
    return textwrap.indent(text, "  | ", predicate=lambda line: True)
