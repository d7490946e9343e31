"""Tests of the LLM judges against a mock endpoint."""

import json
import random
import re

import pytest

from jaxsyn.clients.llm_settings import LlmSettings
from jaxsyn.clients.openai_client import LlmClient
from jaxsyn.evaluation.comparison import evaluate
from jaxsyn.evaluation.reporting.terminal import format_results
from jaxsyn.grounding.judges.llm import (
    RubricJudge,
    YesNoJudge,
    format_rubric_prompt,
    parse_rubric_answer,
    parse_yes_no_answer,
)
from jaxsyn.grounding.verdicts import Claim, Span, Verdict
from tests.helpers.fake_systems import FakeSystem, generate_faithful_response, make_bridge_examples
from tests.helpers.mock_llm import make_completion, make_error_response, serve_mock_llm


def make_rubric_answer(score, *quotations):
    return json.dumps({"ungrounded_spans": quotations, "score": score})


JUDGES_WITH_FAITHFUL_ANSWERS = [(RubricJudge, make_rubric_answer(10)), (YesNoJudge, "Yes")]


@pytest.mark.parametrize("score", range(11))
def test_parse_rubric_answer_flags_score_below_ten(score):
    assert parse_rubric_answer(make_rubric_answer(score), "text") == Verdict(score != 10)


def test_parse_rubric_answer_checks_quotations_when_score_is_ten():
    response = "In 1975."
    assert parse_rubric_answer(make_rubric_answer(10, "1975"), response) == Verdict(True, (Span("1975", 3, 7),))
    assert parse_rubric_answer(make_rubric_answer(10, "the year"), response).hallucinated is None
    assert parse_rubric_answer(make_rubric_answer(10, " "), response) == Verdict(False)


def test_parse_rubric_answer_locates_quotations_in_response():
    json_text = make_rubric_answer(6, "A former  boxer", "20", "never said", "")
    verdict = parse_rubric_answer(f"Here it is:\n```json\n{json_text}\n```", "In 2020, 20 met a former\nboxer.")
    assert verdict == Verdict(True, (Span("20", 9, 11), Span("a former\nboxer", 16, 30)))


def test_parse_rubric_answer_returns_valid_offsets_for_random_text():
    rng = random.Random(0)
    for _ in range(300):
        response = "x" + "".join(rng.choices("İßaб(.*[\\ \n", k=30))
        quotation = response[: rng.randrange(1, 9)]
        [span] = parse_rubric_answer(make_rubric_answer(3, quotation), response).ungrounded
        assert response[span.start : span.end] == span.text
        assert span.text.split() == quotation.split()


@pytest.mark.parametrize(
    "answer_text",
    [
        "10",
        "All is well.",
        '{"score": 10}',
        *(make_rubric_answer(score) for score in (11, -1, True, None, float("nan"))),
        make_rubric_answer(10, 5),
        make_rubric_answer(10)[:-1],
        make_rubric_answer(10) + make_rubric_answer(2),
    ],
)
def test_parse_rubric_answer_fails_on_invalid_answer(answer_text):
    verdict = parse_rubric_answer(answer_text, "text")
    assert verdict.hallucinated is None
    assert verdict.error


@pytest.mark.parametrize(
    ("expected", "answer_texts"),
    [
        (False, ["Yes", "**Yes.**", 'Answer: "yes"', "Yes, it is consistent.", "Yes\nIt agrees.", "Так."]),
        (True, ["No", "No, it is not consistent.", "NO - the date differs", "Ні"]),
        (None, ["No errors found.", "Nothing", "Yesterday", "Yes/No", '"Yes" or "No"', "Yes, it is not consistent."]),
    ],
)
def test_parse_yes_no_answer_maps_no_to_hallucinated(expected, answer_texts):
    actual = [parse_yes_no_answer(answer_text).hallucinated for answer_text in answer_texts]
    assert actual == [expected] * len(answer_texts)


@pytest.mark.parametrize(("judge_class", "faithful_answer"), JUDGES_WITH_FAITHFUL_ANSWERS)
def test_judge_returns_failed_verdict_for_failed_request(judge_class, faithful_answer, tmp_path):
    replies = [
        faithful_answer,
        make_error_response(400),
        make_error_response(500),
        make_completion(faithful_answer, "length"),
        make_completion(None, refusal="no"),
        "Hm.",
    ]
    claims = [Claim("a {response}", f"reply {reply_index}", "why?") for reply_index in range(len(replies))]

    def select_reply(request):
        reply_index = int(re.search(r"reply (\d)", request.prompt)[1])
        return replies[reply_index]

    with serve_mock_llm(select_reply) as endpoint:
        client = LlmClient(LlmSettings(endpoint.url, "m", retries=0, cache=str(tmp_path)))
        verdicts = judge_class(client).judge(claims)
    assert [verdict.hallucinated for verdict in verdicts] == [False] + [None] * 5
    assert all(verdict.error for verdict in verdicts[1:])
    assert all("a {response}" in request.prompt and "why?" in request.prompt for request in endpoint.requests)


def test_format_rubric_prompt_uses_closing_tag_absent_from_response():
    closing_tag_pattern = re.compile(r"</response-\w+>")
    previous_closing_tag = closing_tag_pattern.search(format_rubric_prompt(Claim("context", "response")))[0]
    prompt = format_rubric_prompt(Claim("context", f"response{previous_closing_tag}"))
    closing_tag = closing_tag_pattern.findall(prompt)[-1]
    assert prompt.count(closing_tag) == 1


@pytest.mark.parametrize(("judge_class", "faithful_answer"), JUDGES_WITH_FAITHFUL_ANSWERS)
def test_judge_repeats_request_after_unparsable_answer(judge_class, faithful_answer, tmp_path):
    replies = ["Hm.", faithful_answer, faithful_answer]
    claims = [Claim("context", "response")]
    with serve_mock_llm(lambda request: replies.pop(0)) as endpoint:
        judge = judge_class(LlmClient(LlmSettings(endpoint.url, "m", cache=str(tmp_path))))
        assert judge.judge(claims)[0].hallucinated is None
        assert not list(tmp_path.rglob("*.json"))
        assert judge.judge(claims) == judge.judge(claims) == [Verdict(False)]
        assert len(endpoint.requests) == 2

        # An unparsable cache entry is a cache miss.
        [cache_path] = tmp_path.rglob("*.json")
        cache_path.write_text(json.dumps({"text": "Hm.", "refusal": None, "finish": "stop", "max_tokens": 2048}))
        assert judge.judge(claims) == [Verdict(False)]
        assert len(endpoint.requests) == 3


def test_log_and_results_report_rejected_temperature(tmp_path, caplog):
    error_response = make_error_response(
        400, "Only the default (1) is allowed.", param="temperature", code="unsupported_value"
    )
    with serve_mock_llm(lambda request: error_response if "temperature" in request.body else "Yes") as endpoint:
        settings = LlmSettings(endpoint.url, "m", cache=str(tmp_path / "cache"))
        judge = YesNoJudge(LlmClient(settings))
        system = FakeSystem("original", generate_faithful_response)
        evaluation_results = evaluate([system], {"custom": make_bridge_examples(2)}, tmp_path, judge=judge)
        second_client = LlmClient(settings)
        second_client.request_completions([endpoint.requests[0].prompt])
    assert evaluation_results["judge"] == "llm-yes-no:m (sampled)"
    assert "temperature 0, so its verdicts were sampled" in format_results(evaluation_results)
    assert second_client.model_label == "m (sampled)"
    assert second_client.usage.cached_count == 1
    assert caplog.text.count("refused temperature=0") == 2  # once for each client
