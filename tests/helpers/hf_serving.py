"""Compares jaxsyn's greedy replies with the replies of unmodified transformers and PEFT."""

import dataclasses

from jaxsyn import api
from jaxsyn.data.types import Message, Prompt
from jaxsyn.inference import loading

GREEDY_SAMPLING = api.Sampling(temperature=0, max_new_tokens=6)
CONVERSATIONS = [
    [{"role": "user", "content": "Who signed it?\n\nОлена,  in 2019. "}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "Hi."},
        {"role": "user", "content": "Name a river."},
    ],
]


def encode_with_exported_ids(system, messages):
    """Returns jaxsyn's prompt ids, with the postfix tokens renumbered to follow the tokenizer's last id."""
    vocab_size = system.files.architecture.vocab_size
    postfix_offset = len(system.chat.tokenizer.hf_tokenizer) - vocab_size
    token_ids = system.chat.encode_prompt(Prompt(tuple(Message(**message) for message in messages)))
    return [token_id if token_id < vocab_size else token_id + postfix_offset for token_id in token_ids]


def generate_jaxsyn_replies(system):
    """Returns the token ids of the greedy float32 reply to each of `CONVERSATIONS`."""
    model_config = dataclasses.replace(system.model_config, dtype="float32")
    generator = loading.load_model(dataclasses.replace(system, model_config=model_config))
    return [list(reply.token_ids) for reply in api.generate(generator, CONVERSATIONS, GREEDY_SAMPLING)]


def generate_hf_reply(hf_model, prompt_ids):
    """Returns the token ids of the greedy reply to `prompt_ids`."""
    import torch

    input_ids = torch.tensor([prompt_ids])
    output_ids = hf_model.generate(
        input_ids=input_ids,
        attention_mask=torch.ones_like(input_ids),
        do_sample=False,
        max_new_tokens=GREEDY_SAMPLING.max_new_tokens,
    )
    return output_ids[0, len(prompt_ids) :].tolist()


def load_hf_export(export_directory):
    """Returns the float32 model and the tokenizer of a complete model or a PEFT adapter."""
    import peft
    import transformers

    is_adapter = (export_directory / "adapter_config.json").exists()
    model_class = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    hf_model = model_class.from_pretrained(export_directory, dtype="float32")
    return hf_model, transformers.AutoTokenizer.from_pretrained(export_directory)


def assert_exports_match_checkpoint(checkpoint, *export_directories):
    """Asserts that each export gives the same prompt ids and replies in transformers as `checkpoint` in jaxsyn.

    Returns:
        The token ids of the reply to each of `CONVERSATIONS`.
    """
    system = api.describe(checkpoint=checkpoint)
    expected_replies = generate_jaxsyn_replies(system)
    assert expected_replies != _generate_base_model_replies(system.original()), "fine-tuning must change the replies"
    for export_directory in export_directories:
        hf_model, hf_tokenizer = load_hf_export(export_directory)
        for messages, expected_reply in zip(CONVERSATIONS, expected_replies, strict=True):
            prompt_ids = hf_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
            assert prompt_ids == encode_with_exported_ids(system, messages)
            assert generate_hf_reply(hf_model, prompt_ids) == expected_reply
    return expected_replies


def _generate_base_model_replies(system):
    """Returns the greedy replies of `system` from transformers, which avoids compiling a second JAX model."""
    import transformers

    hf_model = transformers.AutoModelForCausalLM.from_pretrained(system.files.directory, dtype="float32")
    return [generate_hf_reply(hf_model, encode_with_exported_ids(system, messages)) for messages in CONVERSATIONS]


def save_peft_adapter(model_directory, adapter_directory, *, uses_safetensors=True, **lora_options):
    """Saves a random rank-4 LoRA adapter with PEFT, and returns the PEFT model."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    default_options = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 10, "init_lora_weights": False}
    base_model = transformers.AutoModelForCausalLM.from_pretrained(model_directory)
    peft_model = peft.get_peft_model(base_model, peft.LoraConfig(**default_options | lora_options))
    peft_model.save_pretrained(adapter_directory, safe_serialization=uses_safetensors)
    return peft_model.eval()
