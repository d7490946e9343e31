"""Entity recognizers and their selection by name."""

from jaxsyn.grounding.entities.azure import AzureHealthRecognizer
from jaxsyn.grounding.entities.builtin import BuiltinRecognizer
from jaxsyn.grounding.entities.interface import EntityRecognizer
from jaxsyn.grounding.entities.spacy_pipeline import SpacyRecognizer


def load_recogniser(spec: str = "builtin") -> EntityRecognizer:
    """Returns the entity recognizer that `spec` names.

    Args:
        spec: "builtin", "azure" (which sends the texts to Azure), or the package name or directory of a spaCy pipeline.

    Raises:
        UserError: If the recognizer cannot be loaded. There is no fallback to another recognizer.
    """
    if spec == "builtin":
        return BuiltinRecognizer()
    if spec == "azure":
        return AzureHealthRecognizer()
    return SpacyRecognizer(spec)
