"""The model card of an export, which is intended for publication and so has no local path and no training row."""

import json
import re

from jaxsyn.checkpointing.finetuned_weights import FinetunedWeights
from jaxsyn.exporting import public_settings, serving_commands
from jaxsyn.exporting.serving_commands import ServingConfig


def format_model_card(
    finetuned_weights: FinetunedWeights, serving_config: ServingConfig, *, model_type: str, evaluation_text: str | None
) -> str:
    """Returns the Markdown of README.md.

    Args:
        finetuned_weights: The exported weights.
        serving_config: The properties of the export that determine its commands.
        model_type: The `model_type` in the base model's config.json.
        evaluation_text: The evaluation section, if there are results.
    """
    hub_id = serving_config.hub_id
    base_model_text = f"[{hub_id}](https://huggingface.co/{hub_id})" if hub_id else f"a {model_type} model"
    settings = public_settings.get_public_settings(finetuned_weights)
    paragraphs = [
        _format_front_matter(hub_id, is_peft=serving_config.is_peft),
        "# Fine-tuned with jaxsyn",
        f"This is {base_model_text}, {_format_provenance(finetuned_weights)}. The base model's license applies.",
        _format_prompt_section(serving_config.system_message, has_postfix=finetuned_weights.adapter.has_postfix),
        _format_serving_section(serving_config),
        evaluation_text or "## Evaluation\n\nNo results were attached.",
        "## Settings",
        _format_code_block("\n".join(f"{key} = {json.dumps(value)}" for key, value in settings.items()), "text"),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _format_front_matter(hub_id: str | None, *, is_peft: bool) -> str:
    metadata_fields = {"library_name": "peft" if is_peft else "transformers", "pipeline_tag": "text-generation"}
    if hub_id:
        metadata_fields["base_model"] = hub_id
    lines = [f"{key}: {json.dumps(value)}" for key, value in metadata_fields.items()]
    return "\n".join(["---", *lines, "tags: [jaxsyn]", "---"])


def _format_provenance(finetuned_weights: FinetunedWeights) -> str:
    if not (training_progress := finetuned_weights.progress):
        return "with a PEFT LoRA adapter, exported by jaxsyn"
    provenance_text = (
        f"trained with {finetuned_weights.adapter.description} by `jaxsyn {finetuned_weights.algorithm}`, "
        f"at step {training_progress.step:,}"
    )
    if not training_progress.is_finished:
        provenance_text += f" of {training_progress.total_steps:,}: **training is unfinished**"
    return provenance_text


def _format_prompt_section(system_message: str, *, has_postfix: bool) -> str:
    section_text = "## Prompt\n\nSend chat messages, and use the chat template in this directory."
    if has_postfix:
        section_text += " It appends the postfix tokens to the system message: without them, this is the base model."
    if system_message:
        section_text += f" A request without a system message gets:\n\n{_format_code_block(system_message, 'text')}"
    return section_text


def _format_serving_section(config: ServingConfig) -> str:
    introduction = (
        "Run these commands in this directory. They decode greedily, as `jaxsyn generate --temperature=0` does. The "
        "example's user message has jaxsyn's format for a context and a query."
    )
    if config.dtype != "float32":
        introduction += f" Rounding in {config.dtype} differs between programs, and can change a reply."
    if config.is_peft and not config.hub_id:
        introduction += " First export `BASE_MODEL`, the absolute path of the base model's directory."
    vllm_text = f"vLLM supports adapters up to rank {max(serving_commands.VLLM_LORA_RANKS)}: export with `--format=hf`."
    if vllm_command := serving_commands.format_vllm_command(config):
        vllm_text = "This command follows vLLM's documentation, and has not been run.\n\n"
        vllm_text += _format_code_block(vllm_command, "sh")
    paragraphs = [
        "## Serving",
        introduction,
        "### transformers",
        _format_code_block(serving_commands.format_transformers_snippet(config), "python"),
        "### llama.cpp",
        "Set `LLAMA_CPP` to a checkout of llama.cpp, and install the requirements of its converter.",
        _format_code_block(serving_commands.format_llama_cpp_commands(config), "sh"),
        "### vLLM",
        vllm_text,
        "### A request to either server",
        _format_code_block(serving_commands.format_request_command(config), "sh"),
    ]
    return "\n\n".join(paragraphs)


def _format_code_block(text: str, language: str) -> str:
    """Returns a fenced code block whose fence is longer than any run of backticks in `text`."""
    fence = max(["``", *re.findall("`+", text)], key=len) + "`"
    return f"{fence}{language}\n{text}\n{fence}"
