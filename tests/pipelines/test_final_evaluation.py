"""Tests of the held-out metrics that are computed from generated replies."""

from jaxsyn.pipelines import final_evaluation
from tests.helpers.fake_systems import (
    HALLUCINATED_NAME,
    FakeSystem,
    generate_faithful_response,
    make_bridge_examples,
    make_hallucinating_generator,
)


def test_run_final_evaluation_judges_replies_of_run_without_task(make_plan):
    rows = [{"context": example.prompt.context, "query": example.query} for example in make_bridge_examples(40)]
    plan = make_plan(rows, config_name="distillation")
    baseline_system = FakeSystem("baseline", make_hallucinating_generator(lambda example_index: example_index % 2 == 0))
    trained_system = FakeSystem("trained", generate_faithful_response)
    evaluation_result = final_evaluation.run_final_evaluation(
        plan, baseline_system.create_generator(), trained_system.create_generator()
    )
    assert evaluation_result.examples == 4
    assert (
        list(evaluation_result.before)
        == list(evaluation_result.after)
        == ["hallucination_rate", "non_answer_rate", "grounded", "copied"]
    )
    assert (evaluation_result.before["hallucination_rate"], evaluation_result.after["hallucination_rate"]) == (0.5, 0)
    assert [HALLUCINATED_NAME in sample["before"] for sample in evaluation_result.samples] == [True, False, True]
    assert not any(HALLUCINATED_NAME in sample["after"] for sample in evaluation_result.samples)
