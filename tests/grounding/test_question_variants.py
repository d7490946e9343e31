"""Tests the edits of documents against SQuAD's gold answers, which the edits do not read."""

import random

import pytest

from jaxsyn.data import prompts
from jaxsyn.data.tasks import load_task
from jaxsyn.data.types import Conversation, EvidenceSpan, Message, Prompt
from jaxsyn.grounding.question_variants import VariantMixture, change_fact, remove_evidence
from jaxsyn.grounding.rollouts import Rollout
from jaxsyn.text.overlap import contains_answer

FILLER = "Visitors park beside the old fish market, and walk along a canal to reach the entrance."


def make_rollout(context, query):
    return Rollout.from_conversation(Conversation(prompts.build_passage_prompt(context, query), query=query))


@pytest.mark.parametrize(
    ("sentence", "query", "answer"),
    [
        ("The museum opened in 1987 with 12 rooms.", "When was the museum opened?", "1987"),
        ("The museum employs 45 guides.", "How many guides does the museum employ?", "45"),
        ("The museum was founded by Clara Jensen. Jensen was a sailor.", "Who founded the museum?", "Clara Jensen"),
    ],
)
def test_change_fact_replaces_every_mention_of_the_answer(sentence, query, answer):
    variant = change_fact(make_rollout(f"{sentence} {FILLER}", query), random.Random(0))
    assert variant.replaced_answer == answer
    assert variant.expected_answer in variant.context == variant.prompt.context
    assert answer.split()[-1] not in variant.prompt.text
    assert variant.prompt.text.endswith(query)


@pytest.mark.parametrize(
    ("context", "query"),
    [
        (f"The museum opened in 1987. {FILLER}", "Summarize the passage."),
        (f"The museum opened in 1987. {FILLER}", "When did the glacier melt?"),
        (f"Doctor: when did the cough start?\nPatient: in 2019.\n{FILLER}", "When did the cough start?"),
        (
            "Das Museum wurde 1987 eröffnet. Die Besucher parken neben dem alten Fischmarkt und gehen zu Fuß zum Tor.",
            "Wann wurde das Museum eröffnet?",
        ),
    ],
    ids=["no_question", "no_match", "answer_in_the_next_turn", "german"],
)
def test_prompt_without_identifiable_evidence_is_not_edited(context, query):
    rollout = make_rollout(context, query)
    assert VariantMixture(1, 1, seed=0).select_variant(rollout, position=0) == rollout


@pytest.mark.parametrize(
    ("sentence", "query"),
    [
        ("The Corran Museum was founded long ago.", "Who founded the museum?"),
        ("The museum employs 12 guides. It closed on 12 March.", "How many guides does the museum employ?"),
    ],
)
def test_change_fact_skips_an_ambiguous_answer(sentence, query):
    assert change_fact(make_rollout(f"{sentence} {FILLER}", query), random.Random(0)) is None


def test_evidence_that_an_earlier_turn_repeats_is_not_edited():
    sentence = "The museum opened in 1987."
    document = f"{sentence} {FILLER}"
    query = "When was the museum opened?"
    turns = [("system", document), ("user", "Any news?"), ("assistant", sentence), ("user", query)]
    prompt = Prompt(tuple(Message(*turn) for turn in turns), (EvidenceSpan(0, 0, len(document)),))
    rollout = Rollout.from_conversation(Conversation(prompt))
    assert remove_evidence(rollout) is None
    assert change_fact(rollout, random.Random(0)) is None
    assert remove_evidence(make_rollout(document, query)).context == FILLER


def test_edits_mostly_affect_the_gold_answer(public_data):
    examples = load_task("squad", public_data / "squad/du-split-test-v1.1.json", count_tokens=len)
    rng = random.Random(1)
    is_answer_removed, is_answer_changed = [], []
    for example in rng.sample(examples, 500):
        rollout = Rollout.from_conversation(Conversation.from_example(example))
        if variant := remove_evidence(rollout):
            is_answer_removed.append(not contains_answer(variant.context, example.answers))
        if variant := change_fact(rollout, rng):
            is_answer_changed.append(any(variant.replaced_answer in answer for answer in example.answers))
    assert sum(is_answer_removed) > 0.8 * len(is_answer_removed) > 200
    assert sum(is_answer_changed) > 0.8 * len(is_answer_changed) > 10
