"""Entity recognition with a spaCy pipeline."""

from collections.abc import Sequence

from jaxsyn.errors import UserError
from jaxsyn.grounding.verdicts import Entity

_BATCH_SIZE = 32


class SpacyRecognizer:
    """A recognizer for any spaCy pipeline that sets `doc.ents`."""

    def __init__(self, name_or_path: str) -> None:
        """Loads the pipeline package or directory `name_or_path`, and raises UserError if it is unusable."""
        import spacy

        try:
            self._pipeline = spacy.load(name_or_path)
        # spacy.load raises AttributeError or TypeError for an installed package that is not a pipeline.
        except (OSError, ImportError, ValueError, AttributeError, TypeError) as error:
            error_message = str(error).strip().splitlines()[0]
            raise UserError(
                f"cannot load the spaCy pipeline {name_or_path!r}: {error_message}\n"
                "Run `python -m spacy download NAME`, or set --entities to a pipeline directory, builtin or azure."
            ) from error
        component_metadata = map(self._pipeline.get_pipe_meta, self._pipeline.pipe_names)
        if not any("doc.ents" in metadata.assigns for metadata in component_metadata):
            raise UserError(
                f"the spaCy pipeline {name_or_path!r} has no component that sets doc.ents: "
                "set --entities to a pipeline with an entity recognizer"
            )
        pipeline_metadata = self._pipeline.meta
        self.name = f"spacy:{pipeline_metadata['lang']}_{pipeline_metadata['name']}-{pipeline_metadata['version']}"

    def extract_entities(self, texts: Sequence[str]) -> list[list[Entity]]:
        """Returns the entities of each text, and raises UserError if a text exceeds the pipeline's `max_length`."""
        max_text_length = max(map(len, texts), default=0)
        if max_text_length > self._pipeline.max_length:
            raise UserError(
                f"a text has {max_text_length:,} characters, but the max_length of {self.name} is "
                f"{self._pipeline.max_length:,}: shorten the text or set --entities=builtin"
            )
        return [
            [Entity(span.text, span.start_char, span.end_char, span.label_) for span in document.ents]
            for document in self._pipeline.pipe(texts, batch_size=_BATCH_SIZE)
        ]
