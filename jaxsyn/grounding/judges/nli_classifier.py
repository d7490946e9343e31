"""Natural language inference (NLI) and MiniCheck classifiers. JAX or PyTorch is imported when a model is loaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxsyn.errors import UserError

_SUPPORT_LABELS = {"entailment", "entailed", "entails", "supported", "supports", "consistent", "factual", "grounded"}
_CONTRADICTION_LABELS = {"contradiction", "contradicted", "contradicts", "refuted", "refutes"}
_MAX_INPUT_TOKENS = 512
_MINICHECK_MODEL_TYPES = ("t5", "roberta", "deberta-v2")

TextPair = tuple[str, str]  # a premise and a hypothesis


def is_minicheck_model(model_name: str) -> bool:
    """Returns whether the hub ID or path `model_name` denotes a MiniCheck model."""
    return "minicheck" in model_name.lower()


def find_support_class_index(id2label: Mapping[int, str], model_name: str) -> int:
    """Returns the index of the class that means "supported", which is 1 for MiniCheck's unnamed classes.

    Raises:
        UserError: If `id2label` has no such class and `model_name` is not a MiniCheck model.
    """
    for class_index, label in id2label.items():
        if label.lower() in _SUPPORT_LABELS:
            return int(class_index)
    if is_minicheck_model(model_name):
        return 1
    raise UserError(
        f"cannot identify the entailment class of {model_name}: its labels are {', '.join(id2label.values())}. "
        'In a local copy, set the label of that class to "entailment" under id2label in config.json.'
    )


class NliClassifier:
    """A model that computes the probabilities that a premise supports and contradicts a hypothesis.

    Attributes:
        encoder: The `inference.encoder.Encoder` of a DeBERTa or ModernBERT model, otherwise a `TorchClassifier`.
        tokenizer: The Hugging Face tokenizer of the model.
        max_input_tokens: The maximum total length of a premise, a hypothesis and the special tokens.
        support_class_index: The index of the logit that means "supported".
        contradiction_class_index: The index of the logit that means "contradicted"; None if there is no such class.
    """

    def __init__(self, model_name: str, *, dtype: str = "auto") -> None:
        """Loads the hub ID or directory `model_name`. `dtype` is the argument of `load_encoder`.

        Raises:
            UserError: If the model is neither cached nor downloadable, or is not a trained NLI classifier.
        """
        from jaxsyn.checkpointing.encoder_files import EncoderFiles

        model_files = EncoderFiles(model_name, "sequence")
        model_type = model_files.hf_config.get("model_type")
        self._is_minicheck = is_minicheck_model(model_name)
        if self._is_minicheck and model_type not in _MINICHECK_MODEL_TYPES:
            raise UserError(
                f"{model_name} has the unsupported model_type {model_type!r}: "
                "use MiniCheck's RoBERTa, DeBERTa or Flan-T5 model"
            )
        self._is_minicheck_t5 = self._is_minicheck and model_type == "t5"
        id2label = dict(enumerate(model_files.labels))
        self.support_class_index = find_support_class_index(id2label, model_name)
        self.contradiction_class_index = next(
            (class_index for class_index, label in id2label.items() if label.lower() in _CONTRADICTION_LABELS), None
        )
        if model_files.is_supported:
            from jaxsyn.inference.encoder import create_encoder

            self.encoder: Any = create_encoder(model_files, dtype=dtype)
        else:
            from jaxsyn.grounding.judges.torch_classifier import TorchClassifier

            self.encoder = TorchClassifier(model_files, is_minicheck_t5=self._is_minicheck_t5)
        self.tokenizer = self.encoder.tokenizer
        self.max_input_tokens: int = min(
            _MAX_INPUT_TOKENS, self.tokenizer.model_max_length, self.encoder.max_input_tokens
        )

    def compute_token_offsets(self, text: str) -> list[tuple[int, int]]:
        """Returns the start and end character offsets of each token of `text`."""
        encoding = self.tokenizer(
            self._escape_special_tokens(text), add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        return encoding["offset_mapping"]

    def encode_pairs(self, pairs: Sequence[TextPair]) -> list[list[int]]:
        """Returns the token ids of each (premise, hypothesis), truncating the premise of a pair that is too long."""
        return [self._encode_truncated_pair(*pair)["input_ids"] for pair in pairs]

    def compute_probabilities(self, pairs: Sequence[TextPair]) -> np.ndarray:
        """Classifies each (premise, hypothesis), truncated as in `encode_pairs`.

        Returns:
            An array of shape (pair_count, 2) with the probability of support and the probability of contradiction.
            The latter is 1 minus the former if the model has no contradiction class.
        """
        if len(pairs) == 0:
            return np.zeros((0, 2), np.float32)
        encodings = [self._encode_truncated_pair(*pair) for pair in pairs]
        has_token_types = "token_type_ids" in encodings[0]
        logits = self.encoder.classify_sequences(
            [encoding["input_ids"] for encoding in encodings],
            [encoding["token_type_ids"] for encoding in encodings] if has_token_types else None,
        )
        if logits.shape[1] == 1:  # the sigmoid of a logit is its softmax against zero
            logits = np.pad(logits, ((0, 0), (0, 1)))
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
        support_probabilities = probabilities[:, self.support_class_index]
        if self.contradiction_class_index is None:
            return np.stack([support_probabilities, 1 - support_probabilities], axis=1)
        return probabilities[:, [self.support_class_index, self.contradiction_class_index]]

    def _encode_truncated_pair(self, premise: str, hypothesis: str) -> dict[str, list[int]]:
        """Returns an encoding within `max_input_tokens`. The hypothesis is truncated only once the premise is empty."""
        while True:
            input_texts = [self._escape_special_tokens(premise), self._escape_special_tokens(hypothesis)]
            if self._is_minicheck:
                task_prefix = "predict: " if self._is_minicheck_t5 else ""
                input_texts = [task_prefix + self.tokenizer.eos_token.join(input_texts)]
            encoding = dict(self.tokenizer(*input_texts, return_attention_mask=False, verbose=False))
            excess_token_count = len(encoding["input_ids"]) - self.max_input_tokens
            if excess_token_count <= 0 or not (premise or hypothesis):
                return encoding
            if premise:
                premise = self._remove_last_tokens(premise, excess_token_count)
            else:
                hypothesis = self._remove_last_tokens(hypothesis, excess_token_count)

    def _remove_last_tokens(self, text: str, token_count: int) -> str:
        """Returns `text` without its last `token_count` tokens, and at least one character shorter."""
        kept_offsets = self.compute_token_offsets(text)[:-token_count]
        return text[: min(kept_offsets[-1][1], len(text) - 1)] if kept_offsets else ""

    def _escape_special_tokens(self, text: str) -> str:
        """Replaces the delimiters of special tokens such as "</s>" with spaces, which preserves character offsets."""
        for special_token in self.tokenizer.all_special_tokens:
            text = text.replace(special_token, f" {special_token[1:-1]} ")
        return text
