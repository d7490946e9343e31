"""Factories for OpenAI-format messages, and SmolLM2's tokenizer combined with built-in or TRL chat templates."""

import copy
import functools
import importlib.util
from pathlib import Path

from jaxsyn.tokenization.chat_format import ChatFormat
from jaxsyn.tokenization.chat_templates import BUILTIN_TEMPLATES
from jaxsyn.tokenization.tokenizer import Tokenizer
from tests.helpers.tiny_models import download_smollm2_tokenizer

SMOLLM2_CONTROL_TOKEN_COUNT = 17  # the lowest token IDs
_TOOL_PARAMETERS = {"type": "object", "properties": {"query": {"type": "string", "description": "Words."}}}
TOOL_DEFINITIONS = [
    {"type": "function", "function": {"name": "search", "description": "Searches.", "parameters": _TOOL_PARAMETERS}}
]
TOOL_CALL = {"id": "call12345", "type": "function", "function": {"name": "search", "arguments": {"query": "hall"}}}


def make_system_message(content):
    return {"role": "system", "content": content}


def make_user_message(content):
    return {"role": "user", "content": content}


def make_assistant_message(content, **extra_fields):
    return {"role": "assistant", "content": content} | extra_fields


def make_tool_message(content):
    return {"role": "tool", "content": content, "tool_call_id": TOOL_CALL["id"]}


@functools.cache
def load_tokenizer():
    return Tokenizer(download_smollm2_tokenizer())


def replace_chat_template(tokenizer, template):
    """Returns a shallow copy of `tokenizer` with the Jinja chat template `template`."""
    tokenizer = copy.copy(tokenizer)
    tokenizer.hf_tokenizer = copy.copy(tokenizer.hf_tokenizer)
    tokenizer.hf_tokenizer.chat_template = template
    return tokenizer


@functools.cache
def load_chat_format(template_name="smollm2"):
    """Returns a chat format without a default system message, from a built-in template or a TRL template file."""
    if template_name in BUILTIN_TEMPLATES:
        return ChatFormat(load_tokenizer(), template_name, "")
    trl_directory = Path(importlib.util.find_spec("trl").origin).parent
    template = (trl_directory / "chat_templates" / f"{template_name}.jinja").read_text()
    return ChatFormat(replace_chat_template(load_tokenizer(), template), "auto", "")
