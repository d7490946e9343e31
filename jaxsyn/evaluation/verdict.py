"""Classification of a system's paired differences from the baseline into a verdict with an explanation."""

import dataclasses
from collections.abc import Mapping

from jaxsyn.evaluation.statistics import Estimate
from jaxsyn.grounding.response_metrics import METRICS, MIN_COVERAGE, format_metric

# These strings are stored in results.json.
BETTER = "better"
WORSE = "worse"
NO_DIFFERENCE = "no detectable difference"
LESS_CONTENT = "fewer hallucinations only because it says less"
WITHHELD = "withheld"

# A relative content loss of at least this size yields LESS_CONTENT if hallucinations decrease, and otherwise WORSE.
_CONTENT_LOSS_THRESHOLD = 0.5
_SECONDARY_METRIC_UNITS = {
    "exact_match": "points",
    "answer_accuracy": "points",
    "rouge_l": "points",
    "grounded": "per response",
    "ungrounded": "per response",
    "non_answer_rate": "points",
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The paired differences between one system and the baseline.

    Attributes:
        differences: The system's mean minus the baseline's, by metric name. Withheld metrics are absent.
        baseline_hallucination_rate: The baseline's rate on the examples that have a verdict for both systems.
        relative_content_change: The relative change in the content metric; -0.4 is a 40% decrease.
        content_metric_description: The description of the content metric in explanations.
    """

    differences: Mapping[str, Estimate]
    baseline_hallucination_rate: float
    relative_content_change: Estimate | None
    content_metric_description: str


def determine_verdict(comparison: Comparison) -> tuple[str, str]:
    """Returns the verdict, and an explanation that includes each significant change of a secondary metric."""
    rate_change = comparison.differences.get("hallucination_rate")
    if rate_change is None:
        return WITHHELD, f"Fewer than {MIN_COVERAGE:.0%} of the responses could be judged."
    lower_limit, upper_limit = (
        format_metric("hallucination_rate", confidence_limit, include_sign=True)
        for confidence_limit in rate_change.compute_interval()
    )
    baseline_rate = comparison.baseline_hallucination_rate
    sentences = [
        f"Hallucinations went from {baseline_rate:.1%} to {baseline_rate + rate_change.value:.1%} "
        f"(95% interval of the change: {lower_limit} to {upper_limit} points)."
    ]

    if _is_significant_increase(rate_change):
        verdict = WORSE
    elif _is_significant_decrease(rate_change):
        confounder = _describe_confounder(comparison, rate_decrease=-rate_change.value)
        verdict = LESS_CONTENT if confounder else BETTER
        sentences.append(confounder)
    else:
        regression = _describe_regression(comparison)
        verdict = WORSE if regression else NO_DIFFERENCE
        sentences.append(regression)

    for metric_name, unit in _SECONDARY_METRIC_UNITS.items():
        difference = comparison.differences.get(metric_name)
        if difference and (_is_significant_increase(difference) or _is_significant_decrease(difference)):
            direction = "increased" if _is_significant_increase(difference) else "decreased"
            magnitude = format_metric(metric_name, abs(difference.value))
            sentences.append(f"{METRICS[metric_name].title} {direction} by {magnitude} {unit}.")
    return verdict, " ".join(filter(None, sentences))


def _describe_confounder(comparison: Comparison, rate_decrease: float) -> str:
    """Describes the loss of answers or content that explains half or more of `rate_decrease`, or returns ""."""
    if comparison.differences["non_answer_rate"].value >= rate_decrease / 2:
        return "The increase in empty responses, refusals, echoes and copies of the context explains half or more."
    content_change = comparison.relative_content_change
    if content_change is None or content_change.value >= 0:
        return ""
    # If hallucinations are uniformly distributed over the content, a response with `retained_fraction` of the content
    # is faithful with probability `faithful_rate ** retained_fraction`.
    faithful_rate = 1 - comparison.baseline_hallucination_rate
    retained_fraction = max(1 + content_change.value, 0)
    expected_decrease = faithful_rate**retained_fraction - faithful_rate
    is_explained = _is_significant_decrease(content_change) and expected_decrease >= rate_decrease / 2
    if is_explained or -content_change.value >= _CONTENT_LOSS_THRESHOLD:
        return _describe_content_loss(comparison.content_metric_description, content_change)
    return ""


def _describe_regression(comparison: Comparison) -> str:
    """Describes a significant loss of answers, accuracy or content, or returns ""."""
    differences = comparison.differences
    has_more_non_answers = _is_significant_increase(differences["non_answer_rate"])
    if has_more_non_answers or _is_significant_decrease(differences["faithful_answer_rate"]):
        return "It answers less often."
    if "answer_accuracy" in differences and _is_significant_decrease(differences["answer_accuracy"]):
        return "It is correct less often."
    content_change = comparison.relative_content_change
    if content_change and _is_significant_decrease(content_change) and -content_change.value >= _CONTENT_LOSS_THRESHOLD:
        return _describe_content_loss(comparison.content_metric_description, content_change)
    return ""


def _describe_content_loss(metric_description: str, content_change: Estimate) -> str:
    return f"It generates {-content_change.value:.0%} less content, measured by {metric_description}."


def _is_significant_increase(difference: Estimate) -> bool:
    return difference.compute_interval()[0] > 0


def _is_significant_decrease(difference: Estimate) -> bool:
    return difference.compute_interval()[1] < 0
