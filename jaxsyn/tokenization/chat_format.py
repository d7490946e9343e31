"""Conversion of prompts and completions to token IDs in a model's chat format, including the postfix tokens."""

import copy
import functools
import json
import logging
import os
import re
from collections.abc import Sequence

from jaxsyn.data.packing import TokenizedExample
from jaxsyn.data.types import Message, Prompt
from jaxsyn.errors import UserError
from jaxsyn.tokenization import chat_templates, template_support, truncation
from jaxsyn.tokenization.template_support import TemplateSupport
from jaxsyn.tokenization.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_THINKING_BLOCK_PATTERN = re.compile(r"<think>.*?(?:</think>|\Z)|\A(?:(?!<think>).)*?</think>", re.DOTALL)
_PROBE_MESSAGE = Message("user", "?")


class PromptTooLongError(UserError):
    """A prompt exceeds the token limit even after truncation."""


class ChatFormat:
    """A tokenizer, a chat template and a default system message.

    Args:
        tokenizer: The model's tokenizer.
        format_name: "auto" for the model's chat template, or a key of `chat_templates.BUILTIN_TEMPLATES`.
        system_message: The system message for prompts that have no system message.

    Attributes:
        virtual_tokens: The tokens appended to the system message.
        end_of_turn_id: The token ID that ends an assistant turn.

    Raises:
        UserError: If `format_name` is "auto" and the model has no chat template.
    """

    def __init__(self, tokenizer: Tokenizer, format_name: str, system_message: str) -> None:
        self.tokenizer = tokenizer
        self.system_message = system_message
        self.virtual_tokens = tokenizer.virtual_tokens
        self._original_template = chat_templates.select_template(tokenizer, format_name)
        self._base_template = self._original_template
        generation_prompt = self._apply_template(self._base_template, [_PROBE_MESSAGE])
        if generation_prompt.rstrip().endswith("<think>"):  # the template ignores `enable_thinking`
            self._base_template = chat_templates.close_thinking_block(self._base_template, generation_prompt)
        self._logged_unused_parts: set[str] = set()
        self._has_system_role = self._is_system_message_rendered()
        if not self._has_system_role:
            logger.info("The chat template has no system role: the system text is prepended to the first user message.")
        self._answer_prefix, self.end_of_turn_id = self._detect_answer_delimiters()
        self._end_of_turn_token: str = tokenizer.hf_tokenizer.convert_ids_to_tokens(self.end_of_turn_id)

    @property
    def stop_ids(self) -> set[int]:
        """The token IDs that end generation."""
        return {self.end_of_turn_id, self.tokenizer.hf_tokenizer.eos_token_id} - {None}

    @functools.cached_property
    def template_support(self) -> TemplateSupport:
        """The optional conversation parts that the chat template renders."""
        return template_support.probe_template(functools.partial(self._apply_template, self._original_template))

    def remove_postfix(self) -> "ChatFormat":
        """Returns a copy of this format without postfix tokens."""
        chat_format = copy.copy(self)
        chat_format.virtual_tokens = []
        return chat_format

    def build_template(self, default_system_message: str = "") -> str:
        """Returns the Jinja chat template that appends the postfix tokens to the system message."""
        return chat_templates.add_postfix_preamble(
            self._base_template,
            "".join(self.virtual_tokens),
            default_system_message=default_system_message,
            has_system_role=self._has_system_role,
        )

    def render_prompt(self, prompt: Prompt) -> str:
        """Returns the text of `prompt`, including the generation prompt and the prefill."""
        return self.tokenizer.unescape_control_tokens(self._render_escaped_prompt(prompt))

    def encode_prompt(self, prompt: Prompt) -> list[int]:
        """Returns the token IDs of `prompt`. Control tokens in its messages are encoded as ordinary text."""
        return self.tokenizer.encode_escaped_text(self._render_escaped_prompt(prompt))

    def encode_answer(self, answer: str) -> list[int]:
        """Returns the token IDs of the assistant text `answer`, followed by `end_of_turn_id`."""
        return [*self.tokenizer.encode_continuation(self._add_answer_prefix(answer)), self.end_of_turn_id]

    def encode_completion(self, prompt: Prompt, completion: Message) -> TokenizedExample:
        """Returns the tokenized `prompt`, with `completion` as the only target."""
        prompt_text, completion_text = self._render_completion(prompt, completion)
        completion_ids = self.tokenizer.encode_escaped_continuation(completion_text)
        return TokenizedExample(self.tokenizer.encode_escaped_text(prompt_text), completion_ids)

    def encode_targets(self, prompt: Prompt, completion: Message) -> list[tuple[list[int], TokenizedExample]]:
        """Returns sequences in which `completion` and each unmasked assistant turn of `prompt` is a target once.

        Each target is preceded by exactly its generation-time prompt. The result is one sequence, unless the template
        renders a turn differently when later turns follow it.

        Returns:
            For each sequence, the indices of its targets in `[*prompt.messages, completion]` and its tokens.
        """
        messages = [*prompt.messages, completion]
        sequences: list[tuple[list[int], list[int], list[int], list[bool]]] = []
        previous_text = ""
        for target_index in [*self._find_history_targets(prompt), len(prompt.messages)]:
            target_prompt = prompt if target_index == len(prompt.messages) else prompt.get_prefix(target_index)
            prompt_text, target_text = self._render_completion(target_prompt, messages[target_index])
            target_ids = self.tokenizer.encode_escaped_continuation(target_text)
            if sequences and prompt_text.startswith(previous_text):
                # The text between two targets is tokenized after the end-of-turn token, as in the full conversation.
                separator_ids = self.tokenizer.encode_escaped_text(
                    self._end_of_turn_token + prompt_text[len(previous_text) :]
                )[1:]
                target_indices, _, completion_ids, loss_mask = sequences[-1]
                target_indices.append(target_index)
                completion_ids += separator_ids + target_ids
                loss_mask += [False] * len(separator_ids) + [True] * len(target_ids)
            else:
                prompt_ids = self.tokenizer.encode_escaped_text(prompt_text)
                sequences.append(([target_index], prompt_ids, target_ids, [True] * len(target_ids)))
            previous_text = prompt_text + target_text
        return [
            (target_indices, TokenizedExample(prompt_ids, completion_ids, () if all(loss_mask) else loss_mask))
            for target_indices, prompt_ids, completion_ids, loss_mask in sequences
        ]

    def decode_reply(self, token_ids: Sequence[int]) -> str:
        """Returns the text of generated `token_ids`, without thinking blocks and surrounding whitespace."""
        reply_text = self.tokenizer.decode_tokens(token_ids)
        if "think>" in reply_text:
            reply_text = _THINKING_BLOCK_PATTERN.sub("", reply_text)
        return reply_text.strip()

    def count_tokens(self, text: str) -> int:
        """Returns the token count of `text`, without the chat template."""
        return len(self.tokenizer.encode_escaped_text(self.tokenizer.escape_control_tokens(text)))

    def truncate_prompt(self, prompt: Prompt, max_tokens: int) -> Prompt:
        """Returns `prompt` truncated to `max_tokens` by `truncate_and_encode_prompt`."""
        return self.truncate_and_encode_prompt(prompt, max_tokens)[0]

    def truncate_and_encode_prompt(self, prompt: Prompt, max_tokens: int) -> tuple[Prompt, list[int]]:
        """Returns `prompt` with its evidence truncated to a total of at most `max_tokens`, and its token IDs.

        Raises:
            PromptTooLongError: If the prompt exceeds `max_tokens` even with its evidence at the minimum length.
        """
        prompt_and_ids = truncation.truncate_evidence(
            prompt, max_tokens, tokenizer=self.tokenizer, encode_prompt=self.encode_prompt
        )
        if prompt_and_ids is None:
            raise PromptTooLongError(f"the prompt does not fit in {max_tokens} tokens, even with its context truncated")
        return prompt_and_ids

    def _add_answer_prefix(self, answer: str) -> str:
        return answer if answer.startswith(self._answer_prefix) else self._answer_prefix + answer

    def _find_history_targets(self, prompt: Prompt) -> list[int]:
        """Returns the indices of the unmasked, non-empty assistant turns after the first user message."""
        target_indices = []
        has_user_message = False
        for message_index, message in enumerate(prompt.messages):
            has_user_message |= message.role == "user"
            if message.role != "assistant" or message.is_masked or not has_user_message:
                continue
            # A tool call that the template does not render would be an empty target.
            if self.template_support.has_tool_calls if message.tool_calls_json else message.content.strip():
                target_indices.append(message_index)
        return target_indices

    def _render_completion(self, prompt: Prompt, completion: Message) -> tuple[str, str]:
        """Returns the escaped text of `prompt`, and of `completion` including its end-of-turn token."""
        prompt_text = self._render_escaped_prompt(prompt)
        if completion.tool_calls_json and not self.template_support.has_tool_calls:
            raise UserError(
                "the answer is a tool call, which this model's chat template cannot render. Use a model with tool "
                'support, or set "weight": 0 on that message'
            )
        if completion.reasoning and not self.template_support.has_reasoning:
            self._log_unused_part("reasoning_content")
        if completion.tool_calls_json or (completion.reasoning and self.template_support.has_reasoning):
            completion = completion._replace(content=prompt.prefill + completion.content)
            full_text = self._render_messages(prompt, completion).rstrip()
            # `prompt_text` ends with an empty thinking block, whereas that block may have content in `full_text`.
            common_prefix = os.path.commonprefix([prompt_text, full_text])  # noqa: RUF071 (text, not paths)
            return common_prefix, full_text[len(common_prefix) :]
        completion_text = completion.content if prompt.prefill else self._add_answer_prefix(completion.content)
        return prompt_text, self.tokenizer.escape_control_tokens(completion_text) + self._end_of_turn_token

    def _render_escaped_prompt(self, prompt: Prompt) -> str:
        prompt_text = self._render_messages(prompt)
        if prompt.prefill:
            prompt_text += self.tokenizer.escape_control_tokens(self._add_answer_prefix(prompt.prefill))
        return prompt_text

    def _render_messages(self, prompt: Prompt, completion: Message | None = None) -> str:
        import jinja2

        messages = [*prompt.messages, completion] if completion else list(prompt.messages)
        if messages[0].role != "system" and self.system_message:
            messages.insert(0, Message("system", self.system_message))
        tools_json = prompt.tools_json
        if tools_json or not template_support.has_only_basic_turns(messages):
            for part_name in self.template_support.find_unsupported_parts(messages, tools_json):
                self._log_unused_part(part_name)
            messages = self.template_support.adapt_messages(messages)
            tools_json = tools_json if self.template_support.has_tool_definitions else ""
        try:
            rendered_text = self._apply_template(
                self.build_template(), messages, add_generation_prompt=completion is None, tools_json=tools_json
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise UserError(f"the chat template rejects the prompt {prompt.text[:60]!r}: {error}") from None
        if any(
            self.tokenizer.escape_control_tokens(message.reasoning.strip()) not in rendered_text for message in messages
        ):
            has_reasoning = self.template_support.has_reasoning
            self._log_unused_part("reasoning_content of earlier turns" if has_reasoning else "reasoning_content")
        return rendered_text

    def _log_unused_part(self, part_name: str) -> None:
        if part_name not in self._logged_unused_parts:
            self._logged_unused_parts.add(part_name)
            logger.warning("Unused, because this model's chat template does not render it: %s.", part_name)

    def _apply_template(
        self, template: str, messages: Sequence[Message], *, add_generation_prompt: bool = True, tools_json: str = ""
    ) -> str:
        escape_text = self.tokenizer.escape_control_tokens
        return self.tokenizer.hf_tokenizer.apply_chat_template(
            [template_support.to_template_message(message, escape_text) for message in messages],
            tools=json.loads(escape_text(tools_json)) if tools_json else None,
            chat_template=template,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
        )

    def _is_system_message_rendered(self) -> bool:
        import jinja2

        try:
            rendered_text = self._apply_template(self._base_template, [Message("system", "@system@"), _PROBE_MESSAGE])
        except jinja2.TemplateError:
            return False
        return "@system@" in rendered_text

    def _detect_answer_delimiters(self) -> tuple[str, int]:
        """Returns the whitespace that the template inserts before an answer, and the token ID that ends an answer."""
        template = self.build_template()
        prompt_text = self._apply_template(template, [_PROBE_MESSAGE])
        messages = [_PROBE_MESSAGE, Message("assistant", "@answer@")]
        full_text = self._apply_template(template, messages, add_generation_prompt=False)
        text_before_answer, _, text_after_answer = full_text.partition("@answer@")
        answer_prefix = "" if prompt_text[-1].isspace() else text_before_answer[len(text_before_answer.rstrip()) :]
        end_tokens = (token for token in self.tokenizer.control_tokens if text_after_answer.lstrip().startswith(token))
        end_token = next(end_tokens, self.tokenizer.hf_tokenizer.eos_token)
        if end_token is None:
            raise UserError(f"the tokenizer of {self.tokenizer.hf_tokenizer.name_or_path} has no end-of-sequence token")
        return answer_prefix, self.tokenizer.hf_tokenizer.convert_tokens_to_ids(end_token)
