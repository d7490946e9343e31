"""The config, tokenizer and weights of an encoder with a classification head. This module does not import JAX."""

import re
from typing import Any

from jaxsyn.checkpointing.pretrained_files import PretrainedFiles
from jaxsyn.checkpointing.tensor_files import StoredTensor
from jaxsyn.errors import UserError
from jaxsyn.models.deberta.config import DebertaConfig
from jaxsyn.models.encoder_config import EncoderConfig, HeadType, parse_labels
from jaxsyn.models.modernbert.config import ModernBertConfig
from jaxsyn.models.parameter_spec import ParameterSpecs
from jaxsyn.tokenization.tokenizer import suppress_transformers_warnings

ENCODER_CONFIG_CLASSES: dict[str, Any] = {"deberta-v2": DebertaConfig, "modernbert": ModernBertConfig}
_METADATA_FILE_PATTERNS = ("config.json", "tokenizer*", "*_tokens*.json")
_OWNERLESS_HUB_ID_PATTERN = re.compile(r"\w[\w.-]*")  # such as roberta-large-mnli


class EncoderFiles(PretrainedFiles):
    """The files of a classifier.

    Attributes:
        head: Whether the model classifies sequences or tokens.
        hf_config: The content of config.json.
        labels: The name of each class.
    """

    IS_AUXILIARY = True

    def __init__(self, model_name: str, head: HeadType) -> None:
        """Reads config.json of the Hub id or directory `model_name`, and raises UserError if that fails."""
        super().__init__(model_name, None, _METADATA_FILE_PATTERNS)
        self.head = head
        self.hf_config = self.read_json("config.json")
        if not self.hf_config:
            raise UserError(f"cannot load the classifier {model_name}: it has no config.json")
        self.labels = parse_labels(self.hf_config)

    @property
    def is_supported(self) -> bool:
        """Whether `model_type` has a Flax implementation."""
        return self.hf_config.get("model_type") in ENCODER_CONFIG_CLASSES

    @property
    def architecture(self) -> EncoderConfig:
        """The parsed config.json."""
        model_type = self.hf_config.get("model_type", "")
        if not self.is_supported:
            raise UserError(
                f"{self.name} has the unsupported model_type {model_type!r}: use an encoder whose model_type is "
                f"{' or '.join(ENCODER_CONFIG_CLASSES)}"
            )
        return ENCODER_CONFIG_CLASSES[model_type].from_hf_config(self.hf_config, self.head)

    def get_parameter_specs(self, *, is_fused: bool = False) -> ParameterSpecs:
        return self.architecture.get_parameter_specs()

    def load_tokenizer(self) -> Any:
        """Returns the fast tokenizer that `AutoTokenizer` selects, whose import would also import PyTorch."""
        if not self._has_file("tokenizer.json"):
            self._download_files(["spm.model"])
            if not self._has_file("spm.model"):
                raise UserError(f"{self.name} has no tokenizer: expected tokenizer.json or spm.model")
        suppress_transformers_warnings()
        import transformers

        is_deberta = self.hf_config["model_type"] == "deberta-v2"
        tokenizer_class = transformers.DebertaV2Tokenizer if is_deberta else transformers.PreTrainedTokenizerFast
        return tokenizer_class.from_pretrained(self.directory)

    def format_offline_hint(self) -> str:
        return (
            f"Without a network connection, first run `hf download {self.name}` on a machine that has one and shares "
            "the Hugging Face cache, or use --judge=builtin, which needs no model."
        )

    def _is_hub_id(self, model_name: str) -> bool:
        return super()._is_hub_id(model_name) or bool(_OWNERLESS_HUB_ID_PATTERN.fullmatch(model_name))

    def _inspect_tensors(self, tensors_by_name: dict[str, StoredTensor]) -> None:
        """Raises UserError if the head is missing, or was trained for the other `HeadType`."""
        for parameter_path, parameter_spec in self.get_parameter_specs().items():
            if parameter_path.startswith(("head_", "classifier/")) and parameter_spec.hf_name not in tensors_by_name:
                raise UserError(
                    f"{self.name} is not a trained classifier: the parameter {parameter_spec.hf_name} is missing. "
                    f"Use a {self.head} classification model."
                )
        # Both heads have a `classifier` of the same shape, so the tensors alone do not identify the head.
        other_suffix = "ForTokenClassification" if self.head == "sequence" else "ForSequenceClassification"
        for class_name in self.hf_config.get("architectures") or ():
            if class_name.endswith(other_suffix):
                raise UserError(f"{self.name} is a {class_name}: use a {self.head} classification model")
