"""Exports the base model's tokenizer, with the postfix tokens and the chat template that training used."""

import json
import shutil
from pathlib import Path
from typing import Any

from jaxsyn.data.types import Prompt
from jaxsyn.errors import UserError
from jaxsyn.storage import atomic_write
from jaxsyn.system import System
from jaxsyn.tokenization.chat_format import ChatFormat
from jaxsyn.tokenization.tokenizer import load_hf_tokenizer

_VOCABULARY_FILE_NAMES = ("tokenizer.model", "vocab.json", "merges.txt")
_OMITTED_KEY_SUFFIXES = ("_file", "name_or_path", "auto_map")
_PROBE_PROMPT = Prompt.from_text("A probe: 12.5%,  naïve Київ.\n")


def write_tokenizer(system: System, output_directory: Path) -> list[int]:
    """Writes the tokenizer files to `output_directory`, and checks that they reproduce the token ids of training.

    The files are written directly because `save_pretrained` omits settings that affect the ids, and the tables that
    llama.cpp's converter reads.

    Returns:
        The ids of the postfix tokens. They follow the tokenizer's last id, regardless of the model's `vocab_size`.
    """
    import tokenizers

    chat_format = system.chat
    hf_tokenizer = chat_format.tokenizer.hf_tokenizer
    backend_tokenizer = tokenizers.Tokenizer.from_str(hf_tokenizer.backend_tokenizer.to_str())
    backend_tokenizer.add_special_tokens(chat_format.virtual_tokens)
    tokenizer_json = json.loads(backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    for token in tokenizer_json["added_tokens"]:
        token["normalized"] = False  # as in training
    atomic_write.write_text(output_directory / "tokenizer.json", json.dumps(tokenizer_json, ensure_ascii=False))

    tokenizer_config = _build_tokenizer_config(system, tokenizer_json)
    atomic_write.write_json(output_directory / "tokenizer_config.json", tokenizer_config)
    atomic_write.write_text(output_directory / "chat_template.jinja", tokenizer_config["chat_template"])
    for file_name in _VOCABULARY_FILE_NAMES:
        if (system.files.directory / file_name).exists():
            shutil.copyfile(system.files.directory / file_name, output_directory / file_name)
    if (output_directory / "tokenizer.model").exists():
        added_token_ids = {
            token["content"]: token["id"]
            for token in tokenizer_json["added_tokens"]
            if token["id"] >= hf_tokenizer.vocab_size
        }
        atomic_write.write_json(output_directory / "added_tokens.json", added_token_ids)

    postfix_token_ids = [
        backend_tokenizer.encode(token, add_special_tokens=False).ids[0] for token in chat_format.virtual_tokens
    ]
    _check_token_ids(system, output_directory, postfix_token_ids)
    return postfix_token_ids


def _build_tokenizer_config(system: System, tokenizer_json: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of tokenizer_config.json for the exported `tokenizer_json`."""
    hf_tokenizer = system.chat.tokenizer.hf_tokenizer
    base_config = system.files.read_json("tokenizer_config.json") | hf_tokenizer.special_tokens_map
    tokenizer_config = {key: value for key, value in base_config.items() if not key.endswith(_OMITTED_KEY_SUFFIXES)}
    tokenizer_config["added_tokens_decoder"] = {
        token["id"]: {key: value for key, value in token.items() if key != "id"}
        for token in tokenizer_json["added_tokens"]
    }
    tokenizer_config["chat_template"] = system.chat.build_template(system.system_message)
    class_name = type(hf_tokenizer).__name__
    if class_name != "TokenizersBackend":  # transformers 4 has no TokenizersBackend
        # `class_name` may come from config.json, which an adapter does not have.
        tokenizer_config["tokenizer_class"] = class_name
    if is_prefix_space_unused(system.chat):
        tokenizer_config["add_prefix_space"] = False
    return tokenizer_config


def is_bos_token_first(chat_format: ChatFormat) -> bool:
    """Returns whether prompts start with the BOS token. Otherwise, llama.cpp may prepend it."""
    return chat_format.encode_prompt(_PROBE_PROMPT)[0] == chat_format.tokenizer.hf_tokenizer.bos_token_id


def is_prefix_space_unused(chat_format: ChatFormat) -> bool:
    """Returns whether SentencePiece's prefix space never occurred in training.

    With `prepend_scheme` "first" the space is added only at the start of a prompt, and not before a control token.
    llama.cpp adds the space after every control token unless `add_prefix_space` is false.
    """
    pre_tokenizer = chat_format.tokenizer.hf_tokenizer.backend_tokenizer.pre_tokenizer
    prepend_scheme = getattr(pre_tokenizer, "prepend_scheme", None)
    control_tokens = tuple(chat_format.tokenizer.control_tokens)
    return prepend_scheme == "first" and chat_format.render_prompt(_PROBE_PROMPT).startswith(control_tokens)


def _check_token_ids(system: System, tokenizer_directory: Path, postfix_token_ids: list[int]) -> None:
    """Checks the exported tokenizer on `_PROBE_PROMPT`, since releases of transformers load the files differently."""
    # In training, the ids of the postfix tokens start at the model's `vocab_size`.
    exported_ids_by_training_id = dict(enumerate(postfix_token_ids, start=system.files.architecture.vocab_size))
    training_ids = system.chat.encode_prompt(_PROBE_PROMPT)
    expected_ids = [exported_ids_by_training_id.get(token_id, token_id) for token_id in training_ids]
    messages = [message._asdict() for message in _PROBE_PROMPT.messages]
    exported_tokenizer = load_hf_tokenizer(tokenizer_directory)
    actual_ids = exported_tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    if actual_ids != expected_ids:
        raise UserError(
            f"the exported tokenizer of {system.model_name} does not reproduce the token ids of training, so no files "
            f"were created: expected {expected_ids}, got {actual_ids}. Try another release of transformers"
        )
