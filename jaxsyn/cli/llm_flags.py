"""The flags that configure an OpenAI-compatible endpoint."""

from collections.abc import Callable, Iterable
from typing import Any

from absl import flags

from jaxsyn.cli.command import Command
from jaxsyn.clients.llm_settings import LlmSettings
from jaxsyn.errors import UserError

_FLAG_DEFINITIONS: dict[str, tuple[Callable[..., Any], str]] = {
    "url": (flags.DEFINE_string, "Base URL of an OpenAI-compatible endpoint, which will receive your text."),
    "model": (flags.DEFINE_string, "The endpoint's model, or Azure deployment."),
    "key_env": (flags.DEFINE_string, "Environment variable of the API key; OPENAI_API_KEY for OpenAI's endpoint."),
    "max_tokens": (flags.DEFINE_integer, "Maximum tokens per completion, including reasoning."),
    "reasoning_effort": (flags.DEFINE_string, "For reasoning models: none, low, medium, ..."),
    "concurrency": (flags.DEFINE_integer, "Number of concurrent requests."),
    "retries": (flags.DEFINE_integer, "Maximum retries of a request after a rate limit or a transient error."),
    "timeout": (flags.DEFINE_float, "Request timeout in seconds."),
    "cache": (flags.DEFINE_string, "Cache directory for completions [~/.cache/jaxsyn/llm]"),
}


def add_settings_flags(command: Command, prefix: str, field_names: Iterable[str]) -> dict[str, flags.FlagHolder]:
    """Adds the flag --PREFIX_FIELD for each of `field_names` of `LlmSettings`, and returns the flags by field name."""
    flags_by_field = {}
    for field_name in field_names:
        define_flag, help_text = _FLAG_DEFINITIONS[field_name]
        default_value = getattr(LlmSettings, field_name, None)
        flags_by_field[field_name] = command.add_flag(define_flag, f"{prefix}_{field_name}", default_value, help_text)
    return flags_by_field


def add_llm_flags(command: Command) -> Callable[[], LlmSettings | None]:
    """Adds the --llm_* flags, and returns a getter of the parsed `LlmSettings`, or of None if no flag is set."""
    flags_by_field = add_settings_flags(command, "llm", _FLAG_DEFINITIONS)

    def get_llm_settings() -> LlmSettings | None:
        if all(flag.value == flag.default for flag in flags_by_field.values()):
            return None
        field_values = {field_name: flag.value for field_name, flag in flags_by_field.items()}
        if not (field_values["url"] and field_values["model"]):
            raise UserError("an LLM requires both --llm_url and --llm_model: there is no default endpoint or model")
        return LlmSettings(**field_values)

    return get_llm_settings
