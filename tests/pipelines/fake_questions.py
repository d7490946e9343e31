"""A fake model for commands that generate questions about documents, and its usage statistics."""

import dataclasses
import re
import weakref

from jaxsyn.data.types import Reply

_TOPIC_PATTERN = re.compile(r"bridge(\d+)")


@dataclasses.dataclass
class ModelUsage:
    """The systems that were loaded, the generators that are still referenced, and the number of question requests."""

    loaded_systems: list = dataclasses.field(default_factory=list)
    live_generators: weakref.WeakSet = dataclasses.field(default_factory=weakref.WeakSet)
    question_count: int = 0


class FakeQuestionGenerator:
    """A generator of valid "What" questions, invalid other questions, and a constant reply to all other prompts."""

    def __init__(self, model_usage):
        self._model_usage = model_usage

    def generate(self, prompts, sampling, *, prompt_indices=None):
        for prompt in prompts:
            if "quiz question" not in prompt.text:
                yield Reply("It closed.", "stop", 1)
                continue
            assert sampling.temperature == 0
            self._model_usage.question_count += 1
            is_valid = 'Start with "What"' in prompt.text
            yield Reply(f"What closed {_TOPIC_PATTERN.search(prompt.text)[0]}?" if is_valid else "No.", "stop", 1)


def get_document_ids(prompts):
    """Returns the file stems of the documents of `document_directory` that the contexts of `prompts` are from."""
    return {_TOPIC_PATTERN.search(prompt.context)[1] for prompt in prompts}


def modify_documents(document_directory):
    """Appends a sentence to every file in `document_directory`."""
    for document_path in document_directory.iterdir():
        document_path.write_text(document_path.read_text() + " Edited.")
