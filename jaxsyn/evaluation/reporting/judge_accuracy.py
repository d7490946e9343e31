"""The measured accuracy of each judge, as published in docs/judges.md."""

from typing import NamedTuple

from jaxsyn.evaluation.results import EXACT_CHECK_NAME


class MeasuredAccuracy(NamedTuple):
    """A judge's agreement with human labels.

    Attributes:
        balanced_accuracy: The mean over five public test sets.
        precision: The fraction of flagged responses of RAGTruth QA that are hallucinated.
        recall: The fraction of hallucinated responses of RAGTruth QA that are flagged.
    """

    balanced_accuracy: float
    precision: float
    recall: float


ACCURACY_BY_JUDGE = {"detector": MeasuredAccuracy(0.756, 0.68, 0.69), "builtin": MeasuredAccuracy(0.664, 0.72, 0.54)}


def describe_judge_accuracy(judge_name: str) -> str:
    """Returns the measured accuracy of the judge `judge_name` as sentences, or how to measure it."""
    if judge_name == EXACT_CHECK_NAME:
        return "Names are checked exactly against the list."
    if accuracy := ACCURACY_BY_JUDGE.get(judge_name):
        return (
            f"Its balanced accuracy is {accuracy.balanced_accuracy:.0%} on five public English sets with human labels "
            f"(chance is 50%). On question answering (RAGTruth) it flags {accuracy.recall:.0%} of the hallucinated "
            f"responses, and {accuracy.precision:.0%} of its flags are correct."
        )
    return "Its accuracy is not known here; measure it on labeled responses with `jaxsyn calibrate`."
