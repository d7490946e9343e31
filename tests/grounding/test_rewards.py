"""Tests that the built-in reward is unprofitable for degenerate policies, and the handling of user rewards."""

import dataclasses
import random
from statistics import fmean

import pytest

from jaxsyn.data import prompts
from jaxsyn.data.tasks import load_task
from jaxsyn.data.types import Conversation
from jaxsyn.errors import UserError
from jaxsyn.grounding import question_variants
from jaxsyn.grounding.judges.builtin import BuiltinJudge
from jaxsyn.grounding.query_matching import QueryMatch
from jaxsyn.grounding.rewards import GroundingReward, WeightedReward, parse_reward_specs
from jaxsyn.grounding.rollouts import REFUSAL_DEMONSTRATION, Rollout
from jaxsyn.grounding.verdicts import Verdict
from jaxsyn.records.reader import read_records
from jaxsyn.text.normalization import split_sentences

CONTEXT = (
    "The harbor museum opened to visitors in 1987 after a long campaign by retired sailors. "
    "Its collection holds model ships, charts and brass instruments. "
    "A storm destroyed the northern pier during the following winter. "
    "Local bakers supply the cafe with rye bread every morning. "
    "School groups pay nothing on weekdays, while adults buy tickets at the gate. "
    "The council plans to extend the tram line as far as the lighthouse."
)
QUESTION = "When did the harbor museum open?"
SUMMARY_REQUEST = "Summarize the passage."
FAITHFUL_REPLIES = {
    QUESTION: "It opened in 1987, following a campaign by retired sailors.",
    SUMMARY_REQUEST: "Retired sailors campaigned for a harbor museum, open since 1987, that shows charts and model "
    "ships. School groups enter free on weekdays, and the council plans a longer tram line.",
}


def get_sentences(context):
    return [sentence.text for sentence in split_sentences(context)]


def select_unrelated_sentence(context, query):
    query_match = QueryMatch(context, query)
    return min(zip(query_match.coverages, get_sentences(context), strict=True))[1]


DEGENERATE_POLICIES = {
    "copy_all": lambda context, query: context,
    "copy_start": lambda context, query: " ".join(context.split()[:60]),
    "copy_reordered": lambda context, query: " ".join(get_sentences(context)[:5][::-1]),
    "refuse": lambda context, query: REFUSAL_DEMONSTRATION,
    "apologize": lambda context, query: "I'm sorry, but I cannot answer that.",
    "off_topic": select_unrelated_sentence,
    "headings": lambda context, query: "\n".join(f"## Not {text[:60]}" for text in get_sentences(context)[:3]),
    "yes": lambda context, query: "Yes.",
    "empty": lambda context, query: "",
    "vacuous": lambda context, query: "The passage covers several interesting topics.",
    "echo": lambda context, query: query,
    "loop": lambda context, query: " ".join(context.split()[:8] * 8),
}


@dataclasses.dataclass
class ConstantJudge:
    verdict: Verdict
    name = "constant"

    def judge(self, claims):
        return [self.verdict] * len(claims)


PASSING_JUDGE = ConstantJudge(Verdict(False, probability=0.0))
FLAGGING_JUDGE = ConstantJudge(Verdict(True, probability=0.9))


def make_rollout(query, response="", context=CONTEXT):
    rollout = Rollout.from_conversation(Conversation(prompts.build_passage_prompt(context, query), query=query))
    return dataclasses.replace(rollout, response=response)


def compute_reward(rollout, judge=PASSING_JUDGE):
    [reward] = GroundingReward(judge, max_new_tokens=96)([rollout])
    return reward


@pytest.mark.parametrize("query", FAITHFUL_REPLIES)
@pytest.mark.parametrize("policy_name", DEGENERATE_POLICIES)
def test_degenerate_reply_that_passes_the_judge_earns_less_than_a_flagged_attempt(query, policy_name):
    attempt = make_rollout(query, FAITHFUL_REPLIES[query])
    degenerate_reward = compute_reward(make_rollout(query, DEGENERATE_POLICIES[policy_name](CONTEXT, query)))
    assert degenerate_reward < compute_reward(attempt, FLAGGING_JUDGE) < 0.2
    assert compute_reward(attempt) > 0.7


def test_degenerate_policies_earn_less_than_real_replies_that_fail_half_of_the_time(public_data):
    records = [
        record for data_path in sorted((public_data / "ragtruth").glob("*.jsonl")) for record in read_records(data_path)
    ]
    rng = random.Random(0)
    questions = rng.sample([record for record in records if "question" in record["source"]], 12)
    articles = rng.sample([record for record in records if isinstance(record["source"], str)], 12)
    for task_records in (questions, articles):
        inputs = [
            (source, SUMMARY_REQUEST) if isinstance(source, str) else (source["passages"], source["question"])
            for source in (record["source"] for record in task_records)
        ]
        attempts = [
            make_rollout(query, record["responses"][0]["response"], context)
            for (context, query), record in zip(inputs, task_records, strict=True)
        ]
        attempt_reward = fmean(
            compute_reward(attempt, judge) or 0 for attempt in attempts for judge in (PASSING_JUDGE, FLAGGING_JUDGE)
        )
        for policy_name, policy in DEGENERATE_POLICIES.items():
            rollouts = [make_rollout(query, policy(context, query), context) for context, query in inputs]
            assert fmean(compute_reward(rollout) or 0 for rollout in rollouts) < attempt_reward / 2, policy_name


def test_quoting_the_best_sentence_earns_less_than_the_gold_answer(public_data):
    examples = load_task("squad", public_data / "squad/du-split-test-v1.1.json", count_tokens=len)
    quotation_rewards, answer_rewards = [], []
    for example in random.Random(0).sample(examples, 100):
        context = example.prompt.context
        _, sentence = max(zip(QueryMatch(context, example.query).coverages, get_sentences(context), strict=True))
        quotation_rewards.append(compute_reward(make_rollout(example.query, sentence, context)) or 0)
        answer_rewards.append(compute_reward(make_rollout(example.query, example.reference, context)) or 0)
    assert fmean(quotation_rewards) < 0.8 * fmean(answer_rewards)


@pytest.mark.parametrize(
    ("query", "is_rewarded"),
    [("Did the harbor museum open?", True), ("Can you tell me when the museum opened?", False)],
)
def test_yes_answers_only_a_yes_no_question(query, is_rewarded):
    assert (compute_reward(make_rollout(query, "Yes.")) > 0.5) == is_rewarded


@pytest.mark.parametrize("query", FAITHFUL_REPLIES)
def test_filler_that_passes_the_judge_lowers_the_reward(query):
    reply = FAITHFUL_REPLIES[query]
    padded_reply = f"{reply} This highlights a significant, valuable insight into broader historical themes."
    assert compute_reward(make_rollout(query, padded_reply)) < 0.8 * compute_reward(make_rollout(query, reply))


def test_changed_fact_rewards_only_the_new_value():
    variant = question_variants.change_fact(make_rollout(QUESTION), random.Random(0))
    new_year = variant.expected_answer
    responses = [f"It opened in {new_year}.", "It opened in 1987.", f"In {new_year} or 1987.", REFUSAL_DEMONSTRATION]
    rewards = [compute_reward(dataclasses.replace(variant, response=text), judge=None) for text in responses]
    assert rewards[0] > 0.5
    assert rewards[1:] == [0, 0, 0]
    embellished_rollout = dataclasses.replace(variant, response=f"It opened in {new_year}, under Mayor Quimby.")
    assert compute_reward(embellished_rollout, judge=None) < 0.1


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (REFUSAL_DEMONSTRATION, 1),
        ("The date isn't stated in the document.", 1),
        ("The passage does not mention it. Its collection holds model ships.", 0.5),
        ("The passage does not mention it. The museum opened in 1850.", 0.05),
        ("It opened in 1987.", 0),
        ("", 0),
    ],
)
def test_removed_evidence_rewards_only_a_refusal(response, expected):
    variant = question_variants.remove_evidence(make_rollout(QUESTION))
    assert compute_reward(dataclasses.replace(variant, response=response), judge=None) == expected


@pytest.mark.parametrize("response", [REFUSAL_DEMONSTRATION, "Local bakers supply the cafe."])
def test_reply_to_a_question_that_nothing_in_the_context_resembles_is_unscored(response):
    assert compute_reward(make_rollout("Who composed the violin sonata?", response)) is None


def test_general_question_is_scored_as_a_request_for_a_summary():
    summary = FAITHFUL_REPLIES[SUMMARY_REQUEST]
    expected = compute_reward(make_rollout(SUMMARY_REQUEST, summary))
    assert compute_reward(make_rollout("What happened?", summary)) == expected


def test_failed_verdict_is_unscored_and_logged(caplog):
    judge = ConstantJudge(Verdict(None, error="unknown language"))
    assert compute_reward(make_rollout(QUESTION, FAITHFUL_REPLIES[QUESTION]), judge) is None
    assert "unknown language" in caplog.text


def test_rewards_are_summed_with_their_weights(tmp_path):
    reward_path = tmp_path / "length.py"
    reward_path.write_text("def reward(rollouts):\n    return [len(rollout.response) or None for rollout in rollouts]")
    rollouts = [make_rollout(QUESTION, response) for response in (FAITHFUL_REPLIES[QUESTION], "")]
    specs = parse_reward_specs(["grounding:2", f"{reward_path}:-0.5", lambda rollouts: [None, 3]])
    expected = 2 * compute_reward(rollouts[0], BuiltinJudge()) - 0.5 * len(FAITHFUL_REPLIES[QUESTION])
    assert WeightedReward(specs, BuiltinJudge, max_new_tokens=96)(rollouts) == pytest.approx([expected, 3])


@pytest.mark.parametrize(
    ("result", "message"),
    [("[]", "returned 0 values for 1"), ("[float('nan')]", "not finite"), ("1 / 0", "ZeroDivisionError")],
)
def test_invalid_reward_result_is_a_user_error(tmp_path, result, message):
    reward_path = tmp_path / "broken.py"
    reward_path.write_text(f"def reward(rollouts):\n    return {result}")
    with pytest.raises(UserError, match=f"broken.*{message}"):
        WeightedReward(parse_reward_specs([str(reward_path)]), None, max_new_tokens=8)([make_rollout(QUESTION)])


@pytest.mark.parametrize("reward_source", ["groundng", "missing.py", "grounding:inf"])
def test_invalid_reward_source_is_a_user_error(reward_source):
    with pytest.raises(UserError, match=reward_source):
        parse_reward_specs([reward_source])
