"""The interface of entity recognizers."""

from collections.abc import Sequence
from typing import Protocol

from jaxsyn.grounding.verdicts import Entity


class EntityRecognizer(Protocol):
    """A named entity recognizer."""

    @property
    def name(self) -> str:
        """The identifier of the recognizer in results and cache keys."""
        ...

    def extract_entities(self, texts: Sequence[str]) -> list[list[Entity]]:
        """Returns the entities of each element of `texts`, sorted by start offset."""
        ...
