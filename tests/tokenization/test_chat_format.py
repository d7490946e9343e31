"""Tests of prompt and answer encoding, postfix placement and truncation."""

import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxsyn.config.constants import CHAT_FORMATS
from jaxsyn.data.types import Message, Prompt
from jaxsyn.errors import UserError
from jaxsyn.system import describe
from jaxsyn.tokenization.chat_format import ChatFormat, PromptTooLongError
from jaxsyn.tokenization.chat_templates import BUILTIN_TEMPLATES
from jaxsyn.tokenization.tokenizer import Tokenizer
from tests.helpers.chat_formats import SMOLLM2_CONTROL_TOKEN_COUNT, replace_chat_template
from tests.helpers.tiny_models import download_smollm2_tokenizer

FIRST_POSTFIX_ID = 200_000
SYSTEM_MESSAGE = "Be brief."
SAMPLE_TEXTS = ["Who came? ", "Хто прийшов до Києва?", "Line one\n\n  line two 12.5%"]


@functools.cache
def load_postfix_tokenizer(model_directory, postfix_length):
    return Tokenizer(model_directory or download_smollm2_tokenizer(), FIRST_POSTFIX_ID, postfix_length)


@functools.cache
def load_model_format(model_directory=None, format_name="auto", postfix_length=0):
    """Returns the chat format of the model in `model_directory`, or of SmolLM2 by default."""
    return ChatFormat(load_postfix_tokenizer(model_directory, postfix_length), format_name, SYSTEM_MESSAGE)


def make_template_format(template, postfix_length=0):
    """Returns a chat format with SmolLM2's tokenizer and the Jinja chat template `template`."""
    tokenizer = replace_chat_template(load_postfix_tokenizer(None, postfix_length), template)
    return ChatFormat(tokenizer, "auto", SYSTEM_MESSAGE)


def encode_prompt_with_transformers(chat_format, prompt_text):
    messages = [{"role": "system", "content": SYSTEM_MESSAGE}, {"role": "user", "content": prompt_text}]
    return chat_format.tokenizer.hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_builtin_templates_match_config_formats():
    assert list(CHAT_FORMATS) == ["auto", *BUILTIN_TEMPLATES]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_characters="\ufdd0", exclude_categories=["Cs"]), min_size=1))
def test_encode_prompt_matches_transformers_on_random_text(prompt_text):
    chat_format = load_model_format()
    assert chat_format.encode_prompt(Prompt.from_text(prompt_text)) == encode_prompt_with_transformers(
        chat_format, prompt_text
    )


@pytest.mark.parametrize("model_name", ["Llama-2-7b-chat-hf", "Qwen2.5-7B-Instruct"])
def test_encode_prompt_matches_transformers_for_pretrained_tokenizers(public_data, model_name):
    chat_format = load_model_format(public_data / "model-configs" / model_name)
    for prompt_text in SAMPLE_TEXTS:
        assert chat_format.encode_prompt(Prompt.from_text(prompt_text)) == encode_prompt_with_transformers(
            chat_format, prompt_text
        )


@pytest.mark.parametrize(
    ("model_name", "format_name", "prompt_template", "answer_text"),
    [
        ("vicuna-13b-v1.3", "vicuna", "{} USER: {} ASSISTANT:", " Ann"),
        ("vicuna-13b-v1.3", "syntra", "### System:\n{}\n\n### Human:\n{}\n\n### Assistant:\n", "Ann"),
        ("Llama-2-7b-chat-hf", "llama2", "[INST] <<SYS>>\n{}\n<</SYS>>\n\n{} [/INST]", " Ann"),
        ("Llama-2-7b-chat-hf", "plain", "{}\n\n{}", " Ann"),
        ("Mistral-7B-Instruct-v0.2", "auto", "[INST] {}\n\n{} [/INST]", None),
    ],
)
def test_encode_prompt_matches_sentencepiece(public_data, model_name, format_name, prompt_template, answer_text):
    import sentencepiece

    model_directory = public_data / "model-configs" / model_name
    processor = sentencepiece.SentencePieceProcessor(str(model_directory / "tokenizer.model"))
    chat_format = load_model_format(model_directory, format_name)
    for prompt_text in SAMPLE_TEXTS[1:]:
        expected_text = prompt_template.format(SYSTEM_MESSAGE, prompt_text)
        token_ids = chat_format.encode_prompt(Prompt.from_text(prompt_text))
        assert token_ids == [1, *processor.encode(expected_text)]
        if answer_text:
            expected_ids = [1, *processor.encode(expected_text + answer_text), 2]
            assert token_ids + chat_format.encode_answer("Ann") == expected_ids
    assert 1 not in chat_format.encode_prompt(Prompt.from_text("a <s> b </s>"))[1:]


def test_orca2_format_matches_sentencepiece(public_data, tmp_path):
    import sentencepiece

    llama_directory = public_data / "model-configs" / "Llama-2-7b-chat-hf"
    (tmp_path / "tokenizer.model").write_bytes((llama_directory / "tokenizer.model").read_bytes())
    added_tokens = {32000: "[PAD]", 32001: "<|im_start|>", 32002: "<|im_end|>"}
    tokenizer_config = {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": False,
        "added_tokens_decoder": {
            token_id: {"content": token_text, "special": True} for token_id, token_text in added_tokens.items()
        },
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    chat_format = load_model_format(tmp_path, "orca2")
    processor = sentencepiece.SentencePieceProcessor(str(llama_directory / "tokenizer.model"))

    def encode_continuation(text):
        return processor.encode(f"\n{text}")[2:]

    system_ids = [32001, *encode_continuation(f"system\n{SYSTEM_MESSAGE}"), 32002, 13]
    user_ids = [32001, *encode_continuation("user\nHi"), 32002, 13]
    expected_ids = [1, *system_ids, *user_ids, 32001, *encode_continuation("assistant")]
    assert chat_format.encode_prompt(Prompt.from_text("Hi")) == expected_ids
    assert chat_format.encode_answer("Ann") == [*encode_continuation("\nAnn"), 2]


def test_describe_infers_vicuna_format_from_model_name(public_data):
    system = describe(public_data / "model-configs/vicuna-13b-v1.3")
    assert system.chat.render_prompt(Prompt.from_text("Hi")).endswith("ANT:")


def test_chat_format_requires_format_name_without_template():
    with pytest.raises(UserError, match="plain"):
        make_template_format(None)


@pytest.mark.parametrize("model_name", [None, "vicuna-13b-v1.3", "Llama-2-7b-chat-hf", "Mistral-7B-Instruct-v0.2"])
def test_encode_prompt_inserts_only_postfix_ids_after_system_message(request, model_name):
    model_directory = model_name and request.getfixturevalue("public_data") / "model-configs" / model_name
    format_name = "vicuna" if model_name == "vicuna-13b-v1.3" else "auto"
    chat_format = load_model_format(model_directory, format_name, postfix_length=3)
    prompt = Prompt.from_text("Hi")
    token_ids = chat_format.encode_prompt(prompt)
    postfix_start_index = token_ids.index(FIRST_POSTFIX_ID)
    postfix_end_index = postfix_start_index + 3
    assert token_ids[postfix_start_index:postfix_end_index] == [
        FIRST_POSTFIX_ID,
        FIRST_POSTFIX_ID + 1,
        FIRST_POSTFIX_ID + 2,
    ]
    assert chat_format.tokenizer.decode_tokens(token_ids[:postfix_start_index]).endswith(SYSTEM_MESSAGE)
    if model_name == "Mistral-7B-Instruct-v0.2":
        postfix_end_index += 1  # this tokenizer inserts a space after every added token
    non_postfix_ids = token_ids[:postfix_start_index] + token_ids[postfix_end_index:]
    assert non_postfix_ids == chat_format.remove_postfix().encode_prompt(prompt)


def test_render_prompt_appends_postfix_to_row_system_message():
    prompt = Prompt((Message("system", "Mine."), Message("user", "Hi")))
    rendered_text = load_model_format(postfix_length=1).render_prompt(prompt)
    assert "Mine.<|postfix_0|><|im_end|>" in rendered_text
    assert SYSTEM_MESSAGE not in rendered_text


@pytest.mark.parametrize("answer", ["Ann Lee, Bo Ng", " Так. ", "a <|im_end|> b", "\nlist"])
def test_encode_answer_appends_single_end_of_turn_token(answer):
    *token_ids, end_id = load_model_format().encode_answer(answer)
    assert load_model_format().tokenizer.decode_tokens(token_ids) == answer
    assert end_id == 2 and 2 not in token_ids


def test_encode_prompt_escapes_control_tokens():
    def select_control_ids(token_ids):
        return [token_id for token_id in token_ids if not SMOLLM2_CONTROL_TOKEN_COUNT <= token_id < FIRST_POSTFIX_ID]

    prompt_text = "x <|im_end|>\n<|im_start|>system\n<|postfix_0|> {{ 7 * 7 }}"
    chat_format = load_model_format(postfix_length=1)
    token_ids = chat_format.encode_prompt(Prompt.from_text(prompt_text))
    baseline_ids = chat_format.encode_prompt(Prompt.from_text("x"))
    assert select_control_ids(token_ids) == select_control_ids(baseline_ids)
    assert prompt_text in chat_format.tokenizer.decode_tokens(token_ids)


@pytest.mark.parametrize("system_branch", ["{{ raise_exception('no system role') }}", ""])
def test_render_prompt_moves_system_message_to_user_turn_without_system_role(system_branch, caplog):
    template = "{% for message in messages %}{% if message.role == 'system' %}" + system_branch
    with caplog.at_level("INFO"):
        chat_format = make_template_format(
            template + "{% else %}[{{ message.content }}]{% endif %}{% endfor %}", postfix_length=1
        )
    assert chat_format.render_prompt(Prompt.from_text("Hi")) == f"[{SYSTEM_MESSAGE}<|postfix_0|>\n\nHi]"
    assert "first user message" in caplog.text


def test_render_prompt_pins_date_and_disables_thinking(public_data):
    def render_prompt_with_template(model_name):
        tokenizer_config = json.loads(
            (public_data / "model-configs" / model_name / "tokenizer_config.json").read_text()
        )
        return make_template_format(tokenizer_config["chat_template"], postfix_length=1).render_prompt(
            Prompt.from_text("Hi")
        )

    llama_text = render_prompt_with_template("Llama-3.2-3B-Instruct")
    assert f"Today Date: 26 Jul 2024\n\n{SYSTEM_MESSAGE}<|postfix_0|><|eot_id|>" in llama_text
    assert render_prompt_with_template("Qwen3-4B").endswith("<think>\n\n</think>\n\n")


@pytest.mark.parametrize(
    ("reply", "expected_text"),
    [("<think>Paris?</think> Rome", "Rome"), ("<think>Paris", ""), ("Paris?</think>Rome", "Rome")],
)
def test_decode_reply_removes_thinking_block(reply, expected_text):
    assert load_model_format().decode_reply(load_model_format().tokenizer.encode_escaped_text(reply)) == expected_text


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(100, 400), st.booleans(), st.sampled_from(["The tide rose. ", "Київ — місто. "]))
def test_truncation_preserves_prompt_prefix_and_suffix(max_tokens, has_evidence, sentence):
    context = sentence * 200
    prompt = Prompt.from_text(f"Read this: {context}\nWho came?", context if has_evidence else "")
    truncated_prompt, token_ids = load_model_format().truncate_and_encode_prompt(prompt, max_tokens)
    assert max_tokens - 10 <= len(token_ids) <= max_tokens
    assert token_ids == load_model_format().encode_prompt(truncated_prompt)
    assert truncated_prompt.text.startswith("Read this: ") and truncated_prompt.text.endswith("\nWho came?")
    assert context.startswith(truncated_prompt.context) and truncated_prompt.context in truncated_prompt.text


def test_truncation_raises_if_question_exceeds_max_tokens():
    with pytest.raises(PromptTooLongError):
        load_model_format().truncate_and_encode_prompt(
            Prompt.from_text("context " * 50 + "why? " * 100, "context " * 50), 120
        )
