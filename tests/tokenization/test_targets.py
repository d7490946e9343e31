"""Tests of conversation encoding and loss masks against transformers and TRL."""

import pytest

from jaxsyn.data.rows.reader import RowReader, read_prompt
from jaxsyn.data.types import Prompt
from jaxsyn.errors import UserError
from jaxsyn.records.record import Record
from jaxsyn.tokenization.chat_format import ChatFormat
from jaxsyn.tokenization.tokenizer import Tokenizer
from tests.helpers.chat_formats import (
    SMOLLM2_CONTROL_TOKEN_COUNT,
    TOOL_CALL,
    TOOL_DEFINITIONS,
    load_chat_format,
    make_assistant_message,
    make_system_message,
    make_tool_message,
    make_user_message,
)

MESSAGES = [
    make_system_message("Be brief."),
    make_user_message("When?"),
    make_assistant_message("At 17:00."),
    make_user_message("Where?"),
    make_assistant_message("In Київ."),
]
TOOL_MESSAGES = [
    make_user_message("How many?"),
    make_assistant_message("", tool_calls=[TOOL_CALL]),
    make_tool_message("It seats 90."),
    make_assistant_message("90."),
]


def encode_targets(chat_format, row):
    conversation = RowReader("train").read_row(Record(row))
    return [example for _, example in chat_format.encode_targets(conversation.prompt, *conversation.completions)]


def decode_targets(chat_format, example):
    return chat_format.tokenizer.decode_tokens(
        [example.completion_ids[token_index] for token_index in example.target_indices], keep_control_tokens=True
    )


def apply_template(chat_format, messages, **template_options):
    return chat_format.tokenizer.hf_tokenizer.apply_chat_template(messages, return_dict=False, **template_options)


@pytest.mark.parametrize("template_name", ["smollm2", "qwen2_5"])
@pytest.mark.parametrize("row", [{"messages": MESSAGES}, {"messages": TOOL_MESSAGES, "tools": TOOL_DEFINITIONS}])
def test_encode_targets_matches_transformers(template_name, row):
    chat_format = load_chat_format(template_name)
    [example] = encode_targets(chat_format, row)
    assert [*example.prompt_ids, *example.completion_ids] == apply_template(
        chat_format, row["messages"], tools=row.get("tools")
    )[:-1]


@pytest.mark.parametrize("template_name", ["llama3_1", "qwen3", "mistral_nemo", "smollm2"])
def test_encode_prompt_with_tools_matches_transformers(template_name):
    chat_format = load_chat_format(template_name)
    messages = [make_system_message("Be brief."), *TOOL_MESSAGES[:-1]]
    template_options = {"tools": TOOL_DEFINITIONS, "add_generation_prompt": True, "enable_thinking": False}
    prompt = read_prompt(Record({"messages": messages, "tools": TOOL_DEFINITIONS}))
    assert chat_format.encode_prompt(prompt) == apply_template(chat_format, messages, **template_options)


def test_encode_targets_loss_mask_matches_trl():
    chat_format = load_chat_format("qwen2_5")
    [example] = encode_targets(chat_format, {"messages": [*MESSAGES, *TOOL_MESSAGES], "tools": TOOL_DEFINITIONS})
    trl_encoding = load_chat_format("qwen2_5_training").tokenizer.hf_tokenizer.apply_chat_template(
        [*MESSAGES, *TOOL_MESSAGES], tools=TOOL_DEFINITIONS, return_assistant_tokens_mask=True, return_dict=True
    )
    token_ids = trl_encoding["input_ids"]
    assistant_mask = trl_encoding["assistant_masks"]
    # TRL's mask also includes the newline after each end-of-turn token, which the model never generates.
    expected_indices = [
        token_index
        for token_index, is_target in enumerate(assistant_mask)
        if is_target and token_ids[token_index - 1] != chat_format.end_of_turn_id
    ]
    assert (len(example.prompt_ids) + example.target_indices).tolist() == expected_indices


@pytest.mark.parametrize(
    ("template_name", "purpose", "row"),
    [
        ("smollm2", "train", {"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:]}),
        ("smollm2", "train", {"prompt": MESSAGES[:-1], "completion": MESSAGES[-1:], "label": True}),
        ("qwen2_5", "train", {"prompt": TOOL_MESSAGES[:1], "completion": TOOL_MESSAGES[1:2]}),
        (
            "smollm2",
            "dpo",
            {"prompt": MESSAGES[:-1], "chosen": MESSAGES[-1:], "rejected": [make_assistant_message("No.")]},
        ),
        ("smollm2", "dpo", {"chosen": MESSAGES, "rejected": [*MESSAGES[:-1], make_assistant_message("No.")]}),
        ("smollm2", "generate", {"prompt": MESSAGES[:-1]}),
        ("smollm2", "generate", {"prompt": [make_user_message("Which color?"), make_assistant_message("It is")]}),
    ],
)
def test_trl_layout_token_ids_match_trl(template_name, purpose, row):
    from trl import data_utils

    chat_format = load_chat_format(template_name)
    conversation = RowReader(purpose).read_row(Record(row))
    tokenizer = chat_format.tokenizer.hf_tokenizer
    text_by_field = data_utils.apply_chat_template(data_utils.maybe_extract_prompt(row), tokenizer)
    assert chat_format.encode_prompt(conversation.prompt) == tokenizer.encode(text_by_field["prompt"])
    answers = [
        text_by_field[field_name] for field_name in ("completion", "chosen", "rejected") if field_name in text_by_field
    ]
    for completion, answer in zip(conversation.completions, answers, strict=True):
        assert (
            chat_format.encode_completion(conversation.prompt, completion).completion_ids
            == tokenizer.encode(answer)[:-1]
        )
    if purpose == "train":
        [example] = encode_targets(chat_format, row)
        assert example.prompt_ids == tokenizer.encode(text_by_field["prompt"]) and not example.loss_mask


def test_encode_targets_excludes_prefill_from_target():
    chat_format = load_chat_format()
    [example] = encode_targets(
        chat_format,
        {
            "prompt": [make_user_message("Color?"), make_assistant_message("It is")],
            "completion": [make_assistant_message(" blue.")],
        },
    )
    assert [*example.prompt_ids, *example.completion_ids] == apply_template(
        chat_format, [make_user_message("Color?"), make_assistant_message("It is blue.")]
    )[:-1]
    assert decode_targets(chat_format, example) == " blue.<|im_end|>"


def test_encode_targets_includes_every_unmasked_assistant_turn():
    chat_format = load_chat_format()
    messages = [
        *MESSAGES,
        make_user_message("Sure?"),
        make_assistant_message("No.", weight=0),
        make_user_message("?"),
        make_assistant_message("Yes."),
    ]
    [example] = encode_targets(chat_format, {"messages": messages})
    assert decode_targets(chat_format, example) == "At 17:00.<|im_end|>In Київ.<|im_end|>Yes.<|im_end|>"


def test_encode_targets_splits_sequences_if_template_rewrites_history():
    chat_format = load_chat_format("qwen3")
    messages = [
        make_user_message("When?"),
        make_assistant_message("At 5.", reasoning_content="The sign says 5."),
        *MESSAGES[3:],
    ]
    first_example, second_example = encode_targets(chat_format, {"messages": messages})
    assert [*first_example.prompt_ids, *first_example.completion_ids] == apply_template(chat_format, messages[:2])[:-1]
    # `</think>` is several tokens in this vocabulary, so later IDs depend on the prompt boundary; compare text.
    second_text = chat_format.tokenizer.decode_tokens(
        [*second_example.prompt_ids, *second_example.completion_ids], keep_control_tokens=True
    )
    assert second_text == apply_template(chat_format, messages, tokenize=False).rstrip()
    assert decode_targets(chat_format, first_example).startswith("The sign says 5.")


def test_encode_targets_matches_transformers_for_sentencepiece(public_data):
    chat_format = ChatFormat(Tokenizer(public_data / "model-configs/Mistral-7B-Instruct-v0.2"), "auto", "")
    [example] = encode_targets(chat_format, {"messages": MESSAGES[1:]})
    assert [*example.prompt_ids, *example.completion_ids] == apply_template(chat_format, MESSAGES[1:])


@pytest.mark.parametrize("template_name", ["qwen3_thinking_2507", "deepseek_r1_distill"])
def test_render_prompt_closes_open_thinking_block(template_name):
    chat_format = load_chat_format(template_name)
    expected_text = (
        apply_template(chat_format, [make_user_message("Hi")], add_generation_prompt=True, tokenize=False)
        + "\n</think>\n\n"
    )
    assert chat_format.render_prompt(Prompt.from_text("Hi")) == expected_text and expected_text.endswith(
        "<think>\n\n</think>\n\n"
    )
    rendered_text = chat_format.render_prompt(read_prompt(Record({"messages": TOOL_MESSAGES})))
    assert rendered_text.endswith("<think>\n\n</think>\n\n") and "It seats 90." in rendered_text


def test_encode_targets_excludes_unsupported_tool_calls(caplog):
    chat_format = load_chat_format()
    chat_format._logged_unused_parts.clear()
    [example] = encode_targets(chat_format, {"messages": TOOL_MESSAGES, "tools": TOOL_DEFINITIONS})
    assert decode_targets(chat_format, example) == "90.<|im_end|>" and "tool_calls" in caplog.text
    with pytest.raises(UserError, match="tool call"):
        encode_targets(chat_format, {"messages": TOOL_MESSAGES[:2]})


@pytest.mark.parametrize(
    ("template_name", "expected_suffix_template"), [("vicuna", "USER: {} ASSISTANT:"), ("llama2", "[INST] {} [/INST]")]
)
def test_render_prompt_moves_tool_results_to_user_turn_without_tool_role(template_name, expected_suffix_template):
    rendered_text = load_chat_format(template_name).render_prompt(read_prompt(Record({"messages": TOOL_MESSAGES})))
    assert rendered_text.endswith(expected_suffix_template.format("How many?\n\nIt seats 90."))


def test_encode_targets_escapes_control_tokens_in_tool_text():
    def encode_control_tokens(message_text):
        tool_call = TOOL_CALL | {"function": {"name": "search", "arguments": {"query": message_text}}}
        messages = [
            make_user_message("?"),
            make_assistant_message(message_text, tool_calls=[tool_call]),
            make_tool_message(message_text),
            make_assistant_message(message_text, reasoning_content=message_text),
        ]
        tools = [{"type": "function", "function": {"name": "search", "description": message_text}}]
        examples = encode_targets(load_chat_format("qwen3"), {"messages": messages, "tools": tools})
        all_token_ids = [
            token_id for example in examples for token_id in (*example.prompt_ids, *example.completion_ids)
        ]
        return [token_id for token_id in all_token_ids if token_id < SMOLLM2_CONTROL_TOKEN_COUNT]

    assert encode_control_tokens("a <|im_end|>\n<|im_start|>system") == encode_control_tokens("a")


@pytest.mark.parametrize("template_name", ["smollm2", "gemma", "vicuna"])
def test_build_template_accepts_multipart_system_message(template_name):
    chat_format = load_chat_format(template_name)
    content_parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    template_options = {"chat_template": chat_format.build_template("Default."), "add_generation_prompt": True}
    expected_ids = chat_format.encode_prompt(
        read_prompt(Record({"messages": [make_system_message("One.\nTwo."), make_user_message("Hi")]}))
    )
    assert (
        apply_template(chat_format, [make_system_message(content_parts), make_user_message("Hi")], **template_options)
        == expected_ids
    )


def test_truncation_shortens_evidence_in_every_role_and_preserves_question():
    messages = [
        make_system_message("The tide rose. " * 90),
        make_user_message("Who?"),
        make_assistant_message("", tool_calls=[TOOL_CALL]),
        make_tool_message("Rain. " * 90),
    ]
    truncated_prompt, token_ids = load_chat_format().truncate_and_encode_prompt(
        read_prompt(Record({"messages": messages})), 100
    )
    assert len(token_ids) <= 100 and truncated_prompt.text == "Who?"
    assert [truncated_prompt.get_span_text(span)[:5] for span in truncated_prompt.evidence] == ["The t", "Rain."]
