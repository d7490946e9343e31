"""The config, tokenizer and weights of a Llama-family model."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from jaxsyn.checkpointing import document_history, export_metadata, fingerprints, peft_config, workdir
from jaxsyn.checkpointing.pretrained_files import PretrainedFiles
from jaxsyn.checkpointing.tensor_files import StoredTensor
from jaxsyn.errors import UserError
from jaxsyn.models.llama.config import (
    EMBEDDING_HF_NAME,
    EMBEDDING_PATH,
    OUTPUT_EMBEDDING_HF_NAME,
    OUTPUT_EMBEDDING_PATH,
    LlamaConfig,
)
from jaxsyn.models.parameter_spec import ParameterSpecs
from jaxsyn.tokenization import chat_templates
from jaxsyn.tokenization.chat_format import ChatFormat
from jaxsyn.tokenization.tokenizer import Tokenizer, format_virtual_token

_METADATA_FILE_PATTERNS = (
    *("config.json", "generation_config.json"),
    *("tokenizer*", "*_tokens*.json", "vocab.json", "merges.txt", "chat_template.jinja"),
    *(export_metadata.FILE_NAME, document_history.FILE_NAME),
)


class ModelFiles(PretrainedFiles):
    """The files of a causal language model.

    Attributes:
        hf_config: The content of config.json; empty if the directory has only a tokenizer.
    """

    def __init__(self, model_name: str, revision: str | None = None) -> None:
        super().__init__(model_name, revision, _METADATA_FILE_PATTERNS)
        if any(self._has_file(file_name) for file_name in (workdir.RUN_FILE_NAME, peft_config.FILE_NAME)):
            raise UserError(
                f"{model_name} contains fine-tuned weights, not a model: pass it as --checkpoint or train.init"
            )
        self.hf_config = self.read_json("config.json")
        self._architecture = LlamaConfig.from_hf_config(self.hf_config) if self.hf_config else None

    @property
    def architecture(self) -> LlamaConfig:
        """The parsed config.json. Accessing `tensors` unties input and output embeddings that differ."""
        if self._architecture is None:
            raise UserError(f"the model {self.name} has no config.json")
        return self._architecture

    @property
    def stop_token_ids(self) -> set[int]:
        """The `eos_token_id` values of config.json and generation_config.json."""
        token_ids: set[int | None] = set()
        for json_config in (self.hf_config, self.read_json("generation_config.json")):
            eos_value = json_config.get("eos_token_id")
            token_ids.update(eos_value if isinstance(eos_value, list) else [eos_value])
        return {token_id for token_id in token_ids if token_id is not None}

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of a sample of the weights, which identifies the base model of a checkpoint."""
        # Checkpoints store this hash. Format version 1 excludes the output embedding if `tie_word_embeddings` is set.
        ignored_path = OUTPUT_EMBEDDING_PATH if self.hf_config.get("tie_word_embeddings") else None
        tensors = [
            tensor
            for parameter_path in sorted(self.tensors)
            if parameter_path != ignored_path
            for tensor in self.tensors[parameter_path]
        ]
        return fingerprints.compute_weights_fingerprint(tensors, self.architecture.rope_frequencies)

    @functools.cached_property
    def content_hash(self) -> str:
        """A hash of config.json, the stop token ids and all weights, or `revision` for a Hub model."""
        tensors = [tensor for parameter_path in sorted(self.tensors) for tensor in self.tensors[parameter_path]]
        json_values = [self.revision, self.hf_config, sorted(self.stop_token_ids)]
        return fingerprints.compute_content_hash(tensors if self.is_local else [], json_values)

    def get_parameter_specs(self, *, is_fused: bool = False) -> ParameterSpecs:
        return self.architecture.get_parameter_specs(is_fused=is_fused)

    def read_embeddings(self, token_ids: Sequence[int]) -> np.ndarray:
        """Returns the input embeddings of `token_ids` in the stored dtype, with shape (len(token_ids), hidden_size)."""
        return self.tensors[EMBEDDING_PATH][0].read_array()[list(token_ids)]

    def load_chat_format(self, format_name: str, system_message: str, *, postfix_length: int = 0) -> ChatFormat:
        """Loads the tokenizer and returns its chat format.

        Args:
            format_name: A built-in format, or "auto" for the model's chat template or the format inferred from `name`.
            system_message: The default system message.
            postfix_length: The number of postfix tokens to append to the system message.
        """
        vocab_size = self.architecture.vocab_size if postfix_length else 0
        tokenizer = Tokenizer(self.directory, vocab_size, postfix_length)
        chat_template = tokenizer.hf_tokenizer.chat_template or ""
        if format_name != "auto" and format_virtual_token(0) in chat_template:
            raise UserError(
                f"the chat template of {self.name} contains its postfix, which format={format_name} would drop: use "
                "format=auto"
            )
        if format_name == "auto" and not chat_template:
            original_name = self.hf_config.get("_name_or_path", "")
            format_name = chat_templates.infer_format_name(self.name, original_name) or format_name
        return ChatFormat(tokenizer, format_name, system_message)

    def _inspect_tensors(self, tensors_by_name: dict[str, StoredTensor]) -> None:
        """Accepts a tied embedding under either tensor name, and unties unequal embeddings, as transformers does."""
        if not self.architecture.tie_word_embeddings or OUTPUT_EMBEDDING_HF_NAME not in tensors_by_name:
            return
        output_embedding = tensors_by_name[OUTPUT_EMBEDDING_HF_NAME]
        input_embedding = tensors_by_name.setdefault(EMBEDDING_HF_NAME, output_embedding)
        if input_embedding is output_embedding:
            return
        if not np.array_equal(input_embedding.read_array(), output_embedding.read_array()):
            self._architecture = dataclasses.replace(self.architecture, tie_word_embeddings=False)
