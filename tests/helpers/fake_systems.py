"""Test doubles for systems and judges, with deterministic outputs that the test specifies."""

import dataclasses
import itertools
import types
import weakref
from typing import ClassVar

from jaxsyn.data.prompts import build_passage_prompt
from jaxsyn.data.types import Example, Reply
from jaxsyn.grounding.judges import load_judge
from jaxsyn.grounding.verdicts import Verdict

CITIES = ("Lviv", "Porto", "Turin", "Leeds", "Ghent")
HALLUCINATED_NAME = "Bartholomew Quigley"


def make_bridge_examples(example_count):
    """Returns question-answering examples whose reference answer is an excerpt of the context."""
    examples = []
    for example_index in range(example_count):
        reference_answer = (
            f"The bridge in {CITIES[example_index % 5]} opened in {1800 + example_index}. "
            "Olena Koval designed it for Brandt Steel."
        )
        context = (
            f"Traffic had long crossed the river by ferry, and delays were common in winter. {reference_answer} "
            "The council paid for the work over several years, and tolls were dropped once the debt was cleared."
        )
        query = f"What is known of the bridge? ({example_index})"
        examples.append(Example(build_passage_prompt(context, query), reference_answer, query))
    return examples


def generate_faithful_response(prompt, prompt_index):
    """Returns the reference answer of a prompt from `make_bridge_examples`."""
    return prompt.context.partition("winter. ")[2].partition(" The council")[0]


def make_hallucinating_generator(should_hallucinate):
    """Returns a `generate_text` function that appends `HALLUCINATED_NAME` if `should_hallucinate(prompt_index)`."""

    def generate_text(prompt, prompt_index):
        suffix = f" {HALLUCINATED_NAME} opened it." if should_hallucinate(prompt_index) else ""
        return generate_faithful_response(prompt, prompt_index) + suffix

    return generate_text


@dataclasses.dataclass
class FakeSystem:
    """A `System` whose response is `generate_text(prompt, prompt_index)`. It counts each word as one token."""

    label: str
    generate_text: object
    weights_id: str = "first"
    max_length: int = 1000
    checkpoint: object = None
    context_weight: float = 0
    finetuned_weights: object = None
    model_name: str = "fake"
    system_message: str = "Use only the context."
    load_count: int = 0
    prompt_indices: list = dataclasses.field(default_factory=list)

    chat = types.SimpleNamespace(
        encode_prompt=lambda prompt: prompt.text.split(), render_prompt=lambda prompt: prompt.text, count_tokens=len
    )
    live_generators: ClassVar = weakref.WeakSet()

    @property
    def fingerprint_fields(self):
        return {"label": self.label, "weights": self.weights_id}

    def create_generator(self):
        self.load_count += 1
        generator = _FakeGenerator(self)
        self.live_generators.add(generator)
        return generator


class _FakeGenerator:
    engine = types.SimpleNamespace(limits=types.SimpleNamespace(max_sequence_count=4, shard_count=1))

    def __init__(self, system):
        self.system = system

    def generate(self, prompts, sampling, *, prompt_indices=None):
        for prompt_index, prompt in zip(prompt_indices or itertools.count(), prompts, strict=False):
            token_count = len(prompt.text.split())
            if token_count >= self.system.max_length:
                yield Reply("", "too_long", token_count)
                continue
            response = self.system.generate_text(prompt, prompt_index)
            self.system.prompt_indices.append(prompt_index)
            yield Reply(response, "stop", token_count)


class RecordingJudge:
    """A wrapper of the built-in judge that records its `claims`, and fails where `should_fail(claim)`."""

    def __init__(self, name="recording", should_fail=lambda claim: False):
        self.name = name
        self.should_fail = should_fail
        self.claims = []

    def judge(self, claims):
        verdicts = [
            Verdict(None, (), "no answer") if self.should_fail(claim) else verdict
            for claim, verdict in zip(claims, load_judge("builtin").judge(claims), strict=True)
        ]
        self.claims += claims
        return verdicts
