"""The keys under which the results of a judge or an entity recognizer are cached and resumed."""

from jaxsyn.grounding.entities.interface import EntityRecognizer
from jaxsyn.grounding.verdicts import Judge
from jaxsyn.storage.fingerprint import compute_source_fingerprint


def get_cache_key(component: Judge | EntityRecognizer) -> list[str]:
    """Returns the name of `component` and its `fingerprint`, or else one of the model in a name like "nli:MODEL"."""
    if fingerprint := getattr(component, "fingerprint", None):
        return [component.name, fingerprint]
    _, _, model_source = component.name.partition(":")
    return [component.name, model_source and compute_source_fingerprint(model_source)]
