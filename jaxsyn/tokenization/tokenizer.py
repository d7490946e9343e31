"""A tokenizer wrapper that adds the postfix tokens and escapes control tokens in user text."""

import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxsyn.errors import UserError

# A Unicode noncharacter that is inserted into a control token to prevent its match, then deleted by the normalizer.
_ESCAPE_CHARACTER = "\ufdd0"
_TOKENIZER_FILE_NAMES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_disabled_modules: set[str] = set()


def format_virtual_token(postfix_index: int) -> str:
    """Returns the placeholder token of the postfix embedding at `postfix_index`."""
    return f"<|postfix_{postfix_index}|>"


class Tokenizer:
    """A model's tokenizer, extended with postfix tokens.

    Args:
        tokenizer_directory: The directory with the tokenizer files.
        vocab_size: The model's embedding count. The ID of a postfix token is `vocab_size` plus its index.
        postfix_length: The number of postfix tokens.

    Attributes:
        hf_tokenizer: The unmodified transformers tokenizer.
        virtual_tokens: The placeholder tokens of the postfix.
        control_tokens: The added tokens, including `virtual_tokens`, longest first.
        is_sentencepiece: Whether the tokenizer prepends SentencePiece's word-start marker to a text.
    """

    def __init__(self, tokenizer_directory: Path, vocab_size: int = 0, postfix_length: int = 0) -> None:
        self.hf_tokenizer = load_hf_tokenizer(tokenizer_directory)
        self.virtual_tokens = [format_virtual_token(postfix_index) for postfix_index in range(postfix_length)]
        self._backend = _build_escaping_backend(self.hf_tokenizer)
        if any(self._backend.token_to_id(token) is not None for token in self.virtual_tokens):
            raise UserError(
                f"the model in {tokenizer_directory} already has an exported postfix; "
                "train a new postfix on its base model"
            )
        self._backend.add_special_tokens(self.virtual_tokens)
        self._postfix_id_by_backend_id = {
            self._backend.token_to_id(token): vocab_size + postfix_index
            for postfix_index, token in enumerate(self.virtual_tokens)
        }
        added_tokens = [token.content for token in self._backend.get_added_tokens_decoder().values()]
        self.control_tokens = sorted((token for token in added_tokens if len(token.strip()) > 1), key=len, reverse=True)
        self._control_token_pattern = re.compile("(?=" + "|".join(map(re.escape, self.control_tokens)) + ")(.)")
        self.is_sentencepiece = self._backend.encode("a", add_special_tokens=False).tokens[0].startswith("▁")

    def escape_control_tokens(self, text: str) -> str:
        """Returns `text` modified so that `encode_escaped_text` tokenizes its control tokens as ordinary text."""
        return self._control_token_pattern.sub(rf"\1{_ESCAPE_CHARACTER}", text) if self.control_tokens else text

    @staticmethod
    def unescape_control_tokens(text: str) -> str:
        """Returns `text` without the characters that `escape_control_tokens` inserted."""
        return text.replace(_ESCAPE_CHARACTER, "")

    def encode_escaped_text(self, escaped_text: str) -> list[int]:
        """Returns the token IDs of `escaped_text`, parsing its unescaped control tokens and adding no BOS or EOS."""
        token_ids = self._backend.encode_batch_fast([escaped_text], add_special_tokens=False)[0].ids
        if not self._postfix_id_by_backend_id:
            return token_ids
        return [self._postfix_id_by_backend_id.get(token_id, token_id) for token_id in token_ids]

    def encode_continuation(self, text: str) -> list[int]:
        """Returns the token IDs of the user-provided `text` when it follows other text."""
        return self.encode_escaped_continuation(self.escape_control_tokens(text))

    def encode_escaped_continuation(self, escaped_text: str) -> list[int]:
        """Returns the token IDs of `escaped_text` when it follows other text, parsing its unescaped control tokens."""
        if not self.is_sentencepiece:
            return self.encode_escaped_text(escaped_text)
        # SentencePiece prepends a space to a text. A leading newline, which is never merged, receives that space.
        prefix_length = len(self.encode_escaped_text("\n"))
        return self.encode_escaped_text(f"\n{escaped_text}")[prefix_length:]

    def get_token_end_offsets(self, text: str) -> list[int]:
        """Returns the character offset in `text` at which each token ends."""
        return [end_offset for _, end_offset in self._backend.encode(text, add_special_tokens=False).offsets]

    def decode_tokens(self, token_ids: Sequence[int], *, keep_control_tokens: bool = False) -> str:
        """Returns the text of `token_ids`."""
        return self._backend.decode(list(token_ids), skip_special_tokens=not keep_control_tokens)


def disable_pytorch_import() -> None:
    """Prevents `load_hf_tokenizer` from importing PyTorch through transformers, which costs 2 seconds and 450 MB."""
    _disabled_modules.add("torch")


def enable_pytorch_import() -> None:
    """Reverts `disable_pytorch_import`. It has no effect on transformers once a tokenizer has been loaded."""
    _disabled_modules.discard("torch")


def suppress_transformers_warnings() -> None:
    """Suppresses the warning that PyTorch is not installed. Call it before the first import of transformers."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


def load_hf_tokenizer(tokenizer_directory: Path) -> Any:
    """Returns the transformers tokenizer in `tokenizer_directory`, as inference servers load it.

    Raises:
        UserError: If `tokenizer_directory` has no tokenizer file.
    """
    suppress_transformers_warnings()
    if not any((tokenizer_directory / file_name).exists() for file_name in _TOKENIZER_FILE_NAMES):
        raise UserError(f"{tokenizer_directory} has no tokenizer (tokenizer.json, tokenizer.model or vocab.json)")
    # transformers detects PyTorch at its first import, and afterwards fails if the import of PyTorch is blocked.
    blocked_module_names = set() if "transformers" in sys.modules else _disabled_modules - sys.modules.keys()
    # A None entry in `sys.modules` makes the import of that module fail.
    blocking_entries: dict[str, Any] = dict.fromkeys(blocked_module_names)
    sys.modules.update(blocking_entries)
    try:
        from transformers import AutoTokenizer

        hf_tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory, trust_remote_code=False)
    finally:
        for module_name in blocking_entries:  # other libraries assume that every entry is a module
            del sys.modules[module_name]
    if (tokenizer_directory / "tokenizer.model").exists() and not (tokenizer_directory / "tokenizer.json").exists():
        _sort_merges_by_score(hf_tokenizer.backend_tokenizer, tokenizer_directory / "tokenizer.model")
    return hf_tokenizer


def _build_escaping_backend(hf_tokenizer: Any) -> Any:
    """Returns a copy of the backend that matches added tokens first and then deletes `_ESCAPE_CHARACTER`."""
    import tokenizers

    backend_config = json.loads(hf_tokenizer.backend_tokenizer.to_str())
    for token in backend_config["added_tokens"]:
        token["normalized"] = False
    normalizers = [{"type": "Replace", "pattern": {"String": _ESCAPE_CHARACTER}, "content": ""}]
    if backend_config["normalizer"]:
        normalizers.append(backend_config["normalizer"])
    backend_config["normalizer"] = {"type": "Sequence", "normalizers": normalizers}
    backend_config["truncation"] = backend_config["padding"] = None
    return tokenizers.Tokenizer.from_str(json.dumps(backend_config))


def _sort_merges_by_score(backend: Any, model_path: Path) -> None:
    """Sorts BPE merges by SentencePiece score. transformers sorts by ID, which mistokenizes repeated spaces."""
    import sentencepiece

    processor = sentencepiece.SentencePieceProcessor(str(model_path))
    backend_config = json.loads(backend.to_str())
    merges = backend_config["model"].get("merges", [])
    merges.sort(key=lambda merge: -processor.get_score(processor.piece_to_id("".join(merge))))
    backend.model = type(backend).from_str(json.dumps(backend_config)).model
