"""Built-in Jinja chat templates, and the transformations that adapt any chat template to training and export."""

import datetime
import json
import re

from jaxsyn.errors import UserError
from jaxsyn.tokenization.tokenizer import Tokenizer

_BOS_EXPRESSION = "(bos_token or '')"
_PINNED_DATE = datetime.date(2024, 7, 26)
_STRFTIME_CALL_PATTERN = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def _build_text_expression(content_expression: str) -> str:
    """Returns a Jinja expression for the text of `content_expression`, which may be a list of content parts."""
    return (
        f"({content_expression} if {content_expression} is string "
        rf"else {content_expression} | map(attribute='text') | join('\n'))"
    )


def _build_template(
    system_turn: str,
    user_turn: str,
    assistant_turn: str,
    *,
    generation_prompt: str,
    conversation_prefix: str = _BOS_EXPRESSION,
) -> str:
    """Returns a chat template. Each argument is a Jinja expression, in which `text` is the message content."""
    text_expression = _build_text_expression("message['content']")
    return (
        f"{{{{ {conversation_prefix} }}}}{{% for message in messages %}}{{% set text = {text_expression} %}}"
        f"{{% if message['role'] == 'system' %}}{{{{ {system_turn} }}}}"
        f"{{% elif message['role'] == 'user' %}}{{{{ {user_turn} }}}}"
        f"{{% else %}}{{{{ {assistant_turn} }}}}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ {generation_prompt} }}}}{{% endif %}}"
    )


_CHATML_TURN = r"'<|im_start|>' + message['role'] + '\n' + text + '<|im_end|>\n'"
# The Orca 2 model card ends an answer with EOS instead of `<|im_end|>`.
_ORCA_ASSISTANT_TURN = r"'<|im_start|>assistant\n' + text + eos_token + '\n'"

BUILTIN_TEMPLATES = {
    "vicuna": _build_template(
        "text + ' '", "'USER: ' + text + ' '", "'ASSISTANT: ' + text + eos_token", generation_prompt="'ASSISTANT:'"
    ),
    "orca2": _build_template(
        _CHATML_TURN,
        _CHATML_TURN,
        _ORCA_ASSISTANT_TURN,
        generation_prompt="'<|im_start|>assistant'",
        conversation_prefix="bos_token",
    ),
    "chatml": _build_template(
        _CHATML_TURN,
        _CHATML_TURN,
        _CHATML_TURN,
        generation_prompt=r"'<|im_start|>assistant\n'",
        conversation_prefix="''",
    ),
    "llama2": _build_template(
        r"'[INST] <<SYS>>\n' + text + '\n<</SYS>>\n\n'",
        "('' if not loop.first and messages[loop.index0 - 1]['role'] == 'system' else '[INST] ')"
        " + text.strip() + ' [/INST]'",
        "' ' + text.strip() + ' ' + eos_token + " + _BOS_EXPRESSION,
        generation_prompt="''",
    ),
    "syntra": _build_template(
        r"'### System:\n' + text + '\n\n'",
        r"'### Human:\n' + text + '\n\n'",
        r"'### Assistant:\n' + text + eos_token",
        generation_prompt=r"'### Assistant:\n'",
    ),
    "plain": _build_template(r"text + '\n\n'", "text", "' ' + text + eos_token", generation_prompt="''"),
}
_FORMAT_BY_NAME_SUBSTRING = {"vicuna": "vicuna", "orca-2": "orca2"}


def select_template(tokenizer: Tokenizer, format_name: str) -> str:
    """Returns the model's chat template if `format_name` is "auto", or else the built-in template of that name.

    Raises:
        UserError: If `format_name` is "auto" and the model has no chat template.
    """
    if format_name == "auto":
        if not tokenizer.hf_tokenizer.chat_template:
            raise UserError(
                f"the model {tokenizer.hf_tokenizer.name_or_path} has no chat template: "
                f"set its format to one of {', '.join(BUILTIN_TEMPLATES)} (plain, for a base model)"
            )
        return _pin_date(tokenizer.hf_tokenizer.get_chat_template())
    template = BUILTIN_TEMPLATES[format_name]
    if tokenizer.is_sentencepiece:
        # SentencePiece models were trained with a space after BOS, which transformers does not add.
        return template.replace(_BOS_EXPRESSION, f"{_BOS_EXPRESSION} + ' '")
    return template


def infer_format_name(*model_names: str) -> str | None:
    """Returns the built-in format for a known chat model in `model_names` that has no chat template, or None."""
    joined_names = " ".join(model_names).lower()
    for substring, format_name in _FORMAT_BY_NAME_SUBSTRING.items():
        if substring in joined_names:
            return format_name
    return None


def close_thinking_block(template: str, generation_prompt: str) -> str:
    """Returns `template` with an empty thinking block, given that its `generation_prompt` ends with `<think>`."""
    closing_text = "\n</think>\n\n" if generation_prompt.endswith("\n") else "\n\n</think>\n\n"
    # Jinja strips one trailing newline from a template, but would keep that newline before the appended statement.
    closing_literal = json.dumps(closing_text)
    return template.removesuffix("\n") + f"{{% if add_generation_prompt %}}{{{{ {closing_literal} }}}}{{% endif %}}"


def add_postfix_preamble(
    template: str, postfix_text: str, *, default_system_message: str = "", has_system_role: bool = True
) -> str:
    """Returns `template` with a preamble that appends `postfix_text` to the system message.

    Training and exported models both use the result, so they render identical prompts.

    Args:
        template: A Jinja chat template.
        postfix_text: The concatenated postfix tokens.
        default_system_message: The system message for conversations that have no system message.
        has_system_role: If False, the system message is prepended to the first user message.
    """
    system_text = _build_text_expression("messages[0]['content']")
    user_text = _build_text_expression("jaxsyn_rest[0]['content']")
    if has_system_role:
        messages_expression = "[{'role': 'system', 'content': jaxsyn_system}] + jaxsyn_rest"
    else:
        messages_expression = (
            rf"[{{'role': 'user', 'content': jaxsyn_system + '\n\n' + {user_text}}}] + jaxsyn_rest[1:]"
        )
    default_literal = json.dumps(default_system_message, ensure_ascii=False)
    postfix_literal = json.dumps(postfix_text, ensure_ascii=False)
    # The `jaxsyn_*` variable names are stored in exported chat templates.
    statements = [
        "set jaxsyn_given = messages[0]['role'] == 'system'",
        f"set jaxsyn_system = ({system_text} if jaxsyn_given else {default_literal}) + {postfix_literal}",
        "set jaxsyn_rest = messages[1:] if jaxsyn_given else messages",
        f"set messages = ({messages_expression}) if jaxsyn_system else jaxsyn_rest",
        f"set date_string = '{_PINNED_DATE:%d %b %Y}'",  # llama.cpp passes the current date
        "set enable_thinking = false",  # llama.cpp passes true
    ]
    return "".join(f"{{% {statement} %}}" for statement in statements) + template


def _pin_date(template: str) -> str:
    """Replaces `strftime_now` calls with `_PINNED_DATE`, so that training and serving render the same text."""
    return _STRFTIME_CALL_PATTERN.sub(lambda call_match: json.dumps(_PINNED_DATE.strftime(call_match[2])), template)
