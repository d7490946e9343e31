"""A PyTorch fallback for the classifiers that have no Flax implementation, such as BART, RoBERTa and T5."""

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxsyn.errors import UserError

if TYPE_CHECKING:
    from jaxsyn.checkpointing.encoder_files import EncoderFiles

_MINICHECK_T5_LABEL_TOKEN_IDS = [3, 209]  # the first tokens of "0" and "1"


class TorchClassifier:
    """A transformers model with the sequence classification interface of `inference.encoder.Encoder`.

    Attributes:
        tokenizer: The Hugging Face tokenizer.
        max_input_tokens: The maximum length of a sequence, including its special tokens.
    """

    def __init__(self, model_files: "EncoderFiles", *, is_minicheck_t5: bool) -> None:
        """Loads the model. With `is_minicheck_t5`, the logits are those of the first generated token, "0" or "1"."""
        model_name = model_files.name
        if not importlib.util.find_spec("torch"):
            raise UserError(
                f"{model_name} has the model_type {model_files.hf_config.get('model_type')!r}, which requires PyTorch: "
                "pip install 'jaxsyn[nli]', or use a DeBERTa-v3 or ModernBERT model"
            )
        import torch
        import transformers

        model_class = (
            transformers.AutoModelForSeq2SeqLM if is_minicheck_t5 else transformers.AutoModelForSequenceClassification
        )
        try:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(model_name, trust_remote_code=False)
            model, loading_info = model_class.from_pretrained(
                model_name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            error_message = f"cannot load the classifier {model_name}: {str(error).strip().splitlines()[0]}"
            if isinstance(error, OSError) and not model_files.is_local:
                error_message += f"\n{model_files.format_offline_hint()}"
            raise UserError(error_message) from error
        if missing_keys := loading_info["missing_keys"]:
            raise UserError(
                f"{model_name} is not a trained classifier: the parameter {min(missing_keys)} is missing. "
                "Set --judge=nli:MODEL to a sequence classification model."
            )
        self._is_minicheck_t5 = is_minicheck_t5
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        self.max_input_tokens: int = getattr(model.config, "max_position_embeddings", self.tokenizer.model_max_length)

    def classify_sequences(
        self, token_id_lists: Sequence[Sequence[int]], token_type_lists: Sequence[Sequence[int]] | None = None
    ) -> np.ndarray:
        """Returns the float32 logits of each sequence, with shape (sequence_count, label_count)."""
        import torch

        sequence_logits = []
        for index, token_ids in enumerate(token_id_lists):
            inputs = {"input_ids": token_ids, "attention_mask": [1] * len(token_ids)}
            if token_type_lists is not None:
                inputs["token_type_ids"] = token_type_lists[index]
            if self._is_minicheck_t5:
                inputs["decoder_input_ids"] = [0]
            tensors = {name: torch.tensor([values], device=self._model.device) for name, values in inputs.items()}
            with torch.inference_mode():
                logits = self._model(**tensors).logits[0].cpu().numpy()
            sequence_logits.append(logits[0, _MINICHECK_T5_LABEL_TOKEN_IDS] if self._is_minicheck_t5 else logits)
        return np.array(sequence_logits, np.float32)
