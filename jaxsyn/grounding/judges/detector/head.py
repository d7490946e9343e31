"""The detector's learned parameters, their file format, and the pooling of assertion logits into a response logit."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxsyn.errors import UserError
from jaxsyn.grounding.judges.detector.features import FEATURE_NAMES
from jaxsyn.storage import versioned_json

HEAD_FILE_NAME = "detector.json"
LORA_FILE_NAME = "lora.safetensors"
SHIPPED_DETECTOR_DIRECTORY = Path(__file__).parent
_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class DetectorHead:
    """A logistic model of assertion features. Its probabilities assume that half of all responses are hallucinated.

    Attributes:
        encoder: The NLI model whose outputs the weights were fitted to: a Hub ID, an absolute path, or in the stored
            file a path that starts with "./" and is relative to that file.
        languages: The ISO 639 codes of the languages that the head was fitted on.
        weights: The weight of each of `FEATURE_NAMES`.
        has_lora: Whether `LORA_FILE_NAME` in the same directory is merged into the encoder.
    """

    encoder: str
    languages: tuple[str, ...]
    weights: Mapping[str, float]
    has_lora: bool

    @property
    def weight_vector(self) -> Float[np.ndarray, " feature"]:
        """The weights in the order of `FEATURE_NAMES`. A feature that a stored head predates has weight 0."""
        return np.array([self.weights.get(feature_name, 0.0) for feature_name in FEATURE_NAMES])


def pool_logits(assertion_logits: Float[np.ndarray, " assertion"]) -> float:
    """Returns the logit of a response, whose odds of a hallucination are the sum of its assertions' odds."""
    return float(np.logaddexp.reduce(assertion_logits, initial=-np.inf))


def save_head(head: DetectorHead, detector_directory: Path) -> None:
    """Writes `head` to `HEAD_FILE_NAME` in `detector_directory`."""
    head_path = detector_directory / HEAD_FILE_NAME
    versioned_json.write_versioned_json(head_path, dataclasses.asdict(head), version=_FORMAT_VERSION)


def load_head(detector_directory: Path = SHIPPED_DETECTOR_DIRECTORY) -> DetectorHead:
    """Reads the head in `detector_directory`."""
    head_path = detector_directory / HEAD_FILE_NAME
    if not head_path.is_file():
        raise UserError(
            f"{detector_directory} has no {HEAD_FILE_NAME}: "
            "set --judge=detector:DIRECTORY to the --output of jaxsyn.train_detector"
        )
    stored_fields = versioned_json.read_versioned_json(head_path, version=_FORMAT_VERSION)
    try:
        weights = {feature_name: float(weight) for feature_name, weight in stored_fields["weights"].items()}
        head = DetectorHead(
            str(stored_fields["encoder"]), tuple(stored_fields["languages"]), weights, stored_fields["has_lora"]
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError(f"{head_path} is damaged: {error!r}") from None
    if not weights or not weights.keys() <= set(FEATURE_NAMES) or not np.isfinite(head.weight_vector).all():
        raise UserError(f"{head_path} is damaged: expected finite weights for {', '.join(FEATURE_NAMES)}")
    if head.encoder.startswith("./"):
        return dataclasses.replace(head, encoder=str(detector_directory.resolve() / head.encoder))
    return head
