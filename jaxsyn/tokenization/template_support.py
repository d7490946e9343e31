"""Detection of the conversation parts that a chat template renders, and adaptation of messages to the template."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxsyn.data.types import Message

_PROBE_MARKER = "jaxsyn_marker"
_TOOL_CALL_ID = "call00001"  # Mistral's templates require nine characters


@dataclasses.dataclass(frozen=True)
class TemplateSupport:
    """The optional conversation parts that a chat template renders."""

    has_tool_definitions: bool
    has_tool_calls: bool
    has_tool_results: bool
    has_non_initial_system_messages: bool
    has_reasoning: bool

    def find_unsupported_parts(self, messages: Sequence[Message], tools_json: str) -> Iterator[str]:
        """Yields the names of the parts of a conversation that are dropped because the template omits them."""
        if tools_json and not self.has_tool_definitions:
            yield "tools"
        if not self.has_tool_calls and any(message.tool_calls_json for message in messages):
            yield "tool_calls"

    def adapt_messages(self, messages: Sequence[Message]) -> list[Message]:
        """Returns `messages` with the text of each unsupported role moved to a user turn."""
        adapted_messages: list[Message] = []
        is_previous_moved = False
        for message in messages:
            if message.tool_calls_json and not self.has_tool_calls:
                message = message._replace(tool_calls_json="")
                if not (self.has_tool_results or message.content.strip()):
                    continue
            previous_role = adapted_messages[-1].role if adapted_messages else None
            is_non_initial_system = message.role == "system" and previous_role is not None
            is_moved = message.role == "tool" and not self.has_tool_results
            is_moved |= is_non_initial_system and not self.has_non_initial_system_messages
            is_second_system = is_non_initial_system and len(adapted_messages) == 1 and previous_role == "system"
            role = "user" if is_moved and not is_second_system else message.role
            if (is_moved or is_previous_moved) and previous_role == role:  # templates require alternating roles
                adapted_messages[-1] = Message(role, f"{adapted_messages[-1].content}\n\n{message.content}")
            else:
                adapted_messages.append(Message(role, message.content) if is_moved else message)
            is_previous_moved = is_moved
        return adapted_messages


def has_only_basic_turns(messages: Sequence[Message]) -> bool:
    """Returns whether all messages after the first are user or assistant turns without tool calls."""
    return all(message.role in ("user", "assistant") and not message.tool_calls_json for message in messages[1:])


def to_template_message(message: Message, escape_text: Callable[[str], str] = str) -> dict[str, Any]:
    """Returns `message` in the format of transformers, with `escape_text` applied to all of its text."""
    message_fields: dict[str, Any] = {"role": message.role, "content": escape_text(message.content)}
    if message.tool_calls_json:
        message_fields["tool_calls"] = json.loads(escape_text(message.tool_calls_json))
    if message.tool_result_json:
        message_fields |= json.loads(escape_text(message.tool_result_json))
    if message.reasoning:
        message_fields["reasoning_content"] = escape_text(message.reasoning)
    return message_fields


def probe_template(render_messages: Callable[..., str]) -> TemplateSupport:
    """Detects the supported parts by rendering `_PROBE_MARKER` in each part.

    Args:
        render_messages: Applies the template to messages. Its keyword arguments are `add_generation_prompt` and
            `tools_json`.
    """
    import jinja2

    def try_render_messages(*messages: Message, **render_options: Any) -> str:
        try:
            return render_messages(messages, **render_options)
        except (jinja2.TemplateError, TypeError):  # the template rejects the part
            return ""

    def is_role_rendered(history: Sequence[Message], message: Message) -> bool:
        rendered_text = try_render_messages(*history, message)
        # The built-in templates render an unknown role as the assistant.
        assistant_turn = Message("assistant", _PROBE_MARKER)
        return _PROBE_MARKER in rendered_text and rendered_text != try_render_messages(*history, assistant_turn)

    user_message = Message("user", "first_request")
    assistant_message = Message("assistant", "answer")
    parameter_schema = {"type": "object", "properties": {}}
    tool_definition = {
        "type": "function",
        "function": {"name": _PROBE_MARKER, "description": "A tool.", "parameters": parameter_schema},
    }

    tool_history = [user_message, _make_tool_call_message("search")]
    tool_result = Message(
        "tool", _PROBE_MARKER, tool_result_json=json.dumps({"tool_call_id": _TOOL_CALL_ID, "name": "search"})
    )
    has_tool_results = is_role_rendered(tool_history, tool_result)
    if try_render_messages(user_message).rstrip().endswith("<think>"):  # `close_thinking_block` requires an open block
        has_tool_results &= try_render_messages(*tool_history, tool_result).rstrip().endswith("<think>")

    system_history = [Message("system", "first_system"), user_message, assistant_message]
    second_system_message = Message("system", _PROBE_MARKER)
    probe_text = try_render_messages(*system_history, second_system_message, user_message)
    is_order_preserved = "first_system" in probe_text and probe_text.find(_PROBE_MARKER) > probe_text.find(
        "first_request"
    )

    tool_call_text = try_render_messages(
        user_message, _make_tool_call_message(_PROBE_MARKER), add_generation_prompt=False
    )
    reasoning_text = try_render_messages(
        user_message, assistant_message._replace(reasoning=_PROBE_MARKER), add_generation_prompt=False
    )
    return TemplateSupport(
        has_tool_definitions=_PROBE_MARKER
        in try_render_messages(user_message, tools_json=json.dumps([tool_definition])),
        has_tool_calls=_PROBE_MARKER in tool_call_text,
        has_tool_results=has_tool_results,
        has_non_initial_system_messages=is_order_preserved and is_role_rendered(system_history, second_system_message),
        has_reasoning=_PROBE_MARKER in reasoning_text,
    )


def _make_tool_call_message(function_name: str) -> Message:
    tool_call = {
        "id": _TOOL_CALL_ID,
        "type": "function",
        "function": {"name": function_name, "arguments": {"key": "value"}},
    }
    return Message("assistant", "", tool_calls_json=json.dumps([tool_call]))
