"""The transformers, llama.cpp and vLLM commands that reproduce jaxsyn's greedy replies from an export.

Each command runs in the export's directory, so it contains no path and remains valid when the directory is moved.
"""

import dataclasses
import json
import shlex

from jaxsyn.data.prompts import build_passage_prompt
from jaxsyn.inference.sampling_params import Sampling

VLLM_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values that --max-lora-rank accepts

_SERVED_MODEL_NAME = "tuned"
_SERVER_HOST = "127.0.0.1"
_SERVER_PORT = 8080
_GGUF_TYPES_BY_DTYPE = {"bfloat16": "bf16", "float16": "f16"}
_EXAMPLE_PROMPT = build_passage_prompt("The lease ends on 3 May.", "When does the lease end?")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServingConfig:
    """The properties of an export that determine its commands.

    Attributes:
        dtype: The dtype to load the model in, or for an adapter the dtype of its base model.
        system_message: The default system message; empty if there is none.
        lora_rank: The rank of a PEFT adapter; None for a complete model.
        hub_id: The Hub ID of the base model; None for a local model, whose path is `$BASE_MODEL` in the commands.
        revision: The Hub commit of the base model.
        disabled_tokenizer_options: The `tokenizer.ggml.*` options with which llama.cpp would encode other token ids.
    """

    dtype: str
    system_message: str
    lora_rank: int | None = None
    hub_id: str | None = None
    revision: str | None = None
    disabled_tokenizer_options: tuple[str, ...] = ()

    @property
    def is_peft(self) -> bool:
        return self.lora_rank is not None

    @property
    def example_messages(self) -> list[dict[str, str]]:
        """The messages that jaxsyn builds from a row with a `context` and a `query`."""
        system_messages = [{"role": "system", "content": self.system_message}] if self.system_message else []
        return [*system_messages, {"role": "user", "content": _EXAMPLE_PROMPT.text}]


def format_transformers_snippet(config: ServingConfig) -> str:
    """Returns a Python program that prints the reply to `config.example_messages`."""
    import_lines = ["from transformers import AutoModelForCausalLM, AutoTokenizer"]
    model_lines = [f"model = AutoModelForCausalLM.from_pretrained('.', dtype={config.dtype!r})"]
    if config.is_peft:
        import_lines = ["from peft import PeftModel", f"{import_lines[0]}, GenerationConfig"]
        base_arguments = f"{config.hub_id!r}, revision={config.revision!r}"
        if not config.hub_id:
            import_lines.insert(0, "import os")
            base_arguments = "os.environ['BASE_MODEL']"
        model_lines = [
            f"base_model = AutoModelForCausalLM.from_pretrained({base_arguments}, dtype={config.dtype!r})",
            # PEFT otherwise uses the base model's stop tokens and repetition penalty.
            "base_model.generation_config = GenerationConfig.from_pretrained('.')",
            "model = PeftModel.from_pretrained(base_model, '.')",
        ]
    generation_lines = [
        "tokenizer = AutoTokenizer.from_pretrained('.')",
        "messages = [",
        *(f"    {message!r}," for message in config.example_messages),
        "]",
        "inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, "
        "return_tensors='pt')",
        f"output_ids = model.generate(**inputs, do_sample=False, max_new_tokens={Sampling.max_new_tokens})",
        "print(tokenizer.decode(output_ids[0, inputs['input_ids'].shape[1]:], skip_special_tokens=True).strip())",
    ]
    return "\n".join([*import_lines, "", *model_lines, *generation_lines])


def format_llama_cpp_commands(config: ServingConfig) -> str:
    """Returns the shell commands that convert the export to GGUF, and start llama-server."""
    gguf_type = _GGUF_TYPES_BY_DTYPE.get(config.dtype, "f32")
    conversion_command = 'python "$LLAMA_CPP/convert_hf_to_gguf.py" {} --outfile model.gguf --outtype ' + gguf_type
    commands = [conversion_command.format(".")]
    server_lines = [f"llama-server --model model.gguf --alias {_SERVED_MODEL_NAME} --jinja --temp 0"]
    if config.is_peft:
        commands = [
            conversion_command.format('"$BASE_MODEL"'),
            'python "$LLAMA_CPP/convert_lora_to_gguf.py" . --base "$BASE_MODEL" --outfile adapter.gguf --outtype f32',
        ]
        if config.hub_id:
            # Subdirectories contain copies of the weights in other formats.
            download_arguments = f"{_format_hub_arguments(config)} --exclude '*/*' --quiet"
            commands.insert(0, f"BASE_MODEL=$(hf download {download_arguments})")
        # model.gguf has the base model's chat template and repetition penalty.
        server_lines.append("--lora adapter.gguf --chat-template-file chat_template.jinja --repeat-penalty 1")
    if gguf_type == "f32":
        server_lines.append("--flash-attn off --cache-type-k f32 --cache-type-v f32")
    if config.disabled_tokenizer_options:
        overrides = [f"tokenizer.ggml.{option_name}=bool:false" for option_name in config.disabled_tokenizer_options]
        server_lines.append(f"--override-kv {','.join(overrides)}")
    return "\n".join([*commands, _join_command_lines(server_lines)])


def format_vllm_command(config: ServingConfig) -> str | None:
    """Returns the shell command that starts vLLM, or None if vLLM does not support `config.lora_rank`."""
    if config.lora_rank is None:
        # Without --dtype, vLLM rounds float32 weights to 16 bits.
        command_lines = [f"vllm serve . --served-model-name {_SERVED_MODEL_NAME} --dtype {config.dtype}"]
    elif config.lora_rank > max(VLLM_LORA_RANKS):
        return None
    else:
        max_rank = min(rank_limit for rank_limit in VLLM_LORA_RANKS if rank_limit >= config.lora_rank)
        base_arguments = _format_hub_arguments(config) if config.hub_id else '"$BASE_MODEL"'
        command_lines = [
            f"vllm serve {base_arguments}",
            f"--enable-lora --lora-modules {_SERVED_MODEL_NAME}=. --max-lora-rank {max_rank}",
            "--chat-template ./chat_template.jinja --generation-config .",  # both default to the base model's
        ]
    # vLLM listens on every interface by default.
    common_flags = (
        f"""--override-generation-config '{{"temperature": 0}}' --host {_SERVER_HOST} --port {_SERVER_PORT}"""
    )
    return _join_command_lines([*command_lines, common_flags])


def format_request_command(config: ServingConfig) -> str:
    """Returns the shell command that sends `config.example_messages` to either server."""
    request_body = {
        "model": _SERVED_MODEL_NAME,
        "max_tokens": Sampling.max_new_tokens,
        "messages": config.example_messages,
    }
    request_url = f"http://{_SERVER_HOST}:{_SERVER_PORT}/v1/chat/completions"
    quoted_body = shlex.quote(json.dumps(request_body, ensure_ascii=False, indent=2))
    return f"curl {request_url} --header 'Content-Type: application/json' --data {quoted_body}"


def _format_hub_arguments(config: ServingConfig) -> str:
    return shlex.join([str(config.hub_id), "--revision", str(config.revision)])


def _join_command_lines(command_lines: list[str]) -> str:
    return " \\\n    ".join(command_lines)
