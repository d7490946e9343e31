"""Standard errors, and 95% confidence intervals for proportions and paired differences.

Examples that share a document form a cluster and are not independent. Variances come from a leave-one-cluster-out
jackknife, with the variance of independent examples as a lower bound.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

CONFIDENCE_LEVEL = 0.95


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A sample mean with the parameters of its confidence interval, `center` ± t·√`variance`.

    Attributes:
        value: The sample mean.
        center: The midpoint of the interval. For proportions it is `value` adjusted by pseudo-observations.
        variance: The variance of the estimator.
        degrees_of_freedom: The degrees of freedom of Student's t distribution.
        bounds: The range that the interval is clipped to.
    """

    value: float
    center: float
    variance: float
    degrees_of_freedom: float
    bounds: tuple[float, float] = (-math.inf, math.inf)

    def compute_interval(self) -> tuple[float, float]:
        """Returns the lower and upper confidence limits, which always enclose `value`."""
        if math.isinf(self.variance):
            return self.bounds
        margin = _compute_critical_value(self.degrees_of_freedom) * math.sqrt(self.variance)
        lower_limit = min(self.center - margin, self.value)
        upper_limit = max(self.center + margin, self.value)
        return max(self.bounds[0], lower_limit), min(self.bounds[1], upper_limit)

    def __truediv__(self, divisor: float) -> "Estimate":
        variance = self.variance / divisor**2
        return Estimate(self.value / divisor, self.center / divisor, variance, self.degrees_of_freedom)

    def to_json(self) -> dict[str, float | None]:
        """Returns `value` and its confidence limits, with None for an infinite limit."""
        lower_limit, upper_limit = (
            confidence_limit if math.isfinite(confidence_limit) else None
            for confidence_limit in self.compute_interval()
        )
        return {"value": self.value, "low": lower_limit, "high": upper_limit}


class _EffectiveSample(NamedTuple):
    """A clustered sample's mean, with the size of an independent sample that has the same variance."""

    mean: float
    effective_size: float
    degrees_of_freedom: float


def compute_standard_error(proportion: float, sample_size: int) -> float:
    """Returns the binomial standard error, as in SynTra's Table 1. It ignores clustering."""
    return math.sqrt(proportion * (1 - proportion) / sample_size)


def estimate_proportion(outcomes: Sequence[float], cluster_ids: Sequence[Hashable]) -> Estimate:
    """Returns the fraction of true `outcomes`, with an Agresti-Coull interval at the effective sample size."""
    return _estimate_agresti_coull(_compute_effective_sample(outcomes, cluster_ids))


def estimate_independent_proportion(proportion: float, sample_size: int) -> Estimate:
    """Returns `proportion` with the interval of `estimate_proportion` for a sample without clusters."""
    return _estimate_agresti_coull(_EffectiveSample(proportion, sample_size, max(sample_size - 1, 1)))


def estimate_proportion_difference(
    baseline_values: Sequence[float], candidate_values: Sequence[float], cluster_ids: Sequence[Hashable]
) -> Estimate:
    """Returns the paired difference of two proportions, with a Bonett-Price interval at the effective sample size.

    The method adds one discordant pseudo-observation in each direction, which widens the interval of a small sample.
    """
    differences = _compute_paired_differences(baseline_values, candidate_values)
    sample = _compute_effective_sample(differences, cluster_ids)
    if not any(differences):  # the Clopper-Pearson limit for zero events is wider than the Bonett-Price limit
        upper_limit = 1 - ((1 - CONFIDENCE_LEVEL) / 2) ** (1 / sample.effective_size)
        variance = (upper_limit / _compute_critical_value(sample.degrees_of_freedom)) ** 2
        return Estimate(0.0, 0.0, variance, sample.degrees_of_freedom, bounds=(-1.0, 1.0))
    increase_fraction, decrease_fraction = (
        (differences.count(sign) / len(differences) * sample.effective_size + 1) / (sample.effective_size + 2)
        for sign in (1, -1)
    )
    center = increase_fraction - decrease_fraction
    variance = (increase_fraction + decrease_fraction - center**2) / (sample.effective_size + 2)
    return Estimate(sample.mean, center, variance, sample.degrees_of_freedom, bounds=(-1.0, 1.0))


def estimate_mean_difference(
    baseline_values: Sequence[float], candidate_values: Sequence[float], cluster_ids: Sequence[Hashable]
) -> Estimate:
    """Returns the mean of `candidate_values` minus `baseline_values`, with a paired t interval."""
    differences = _compute_paired_differences(baseline_values, candidate_values)
    sample = _compute_effective_sample(differences, cluster_ids)
    variance = (
        _compute_sample_variance(differences, sample.mean) / sample.effective_size if len(differences) > 1 else math.inf
    )
    return Estimate(sample.mean, sample.mean, variance, sample.degrees_of_freedom)


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Returns the unweighted mean of independent `estimates`, with Welch-Satterthwaite degrees of freedom."""
    estimate_count = len(estimates)
    total_variance = sum(estimate.variance for estimate in estimates)
    welch_denominator = sum(estimate.variance**2 / estimate.degrees_of_freedom for estimate in estimates)
    mean_value = sum(estimate.value for estimate in estimates) / estimate_count
    mean_shrinkage = sum(estimate.center - estimate.value for estimate in estimates) / estimate_count
    return Estimate(
        value=mean_value,
        center=mean_value + mean_shrinkage / estimate_count,  # `estimates` share one set of pseudo-observations
        variance=total_variance / estimate_count**2,
        degrees_of_freedom=total_variance**2 / welch_denominator if 0 < welch_denominator < math.inf else 1.0,
        bounds=estimates[0].bounds,
    )


def compute_cohens_kappa(first_labels: Sequence[bool], second_labels: Sequence[bool]) -> float | None:
    """Returns Cohen's kappa of two raters, or None if `first_labels` and `second_labels` are the same constant."""
    label_count = len(first_labels)
    label_pairs = zip(first_labels, second_labels, strict=True)
    observed_agreement = sum(first_label == second_label for first_label, second_label in label_pairs) / label_count
    first_rate = sum(first_labels) / label_count
    second_rate = sum(second_labels) / label_count
    expected_agreement = first_rate * second_rate + (1 - first_rate) * (1 - second_rate)
    if expected_agreement == 1:
        return None
    return (observed_agreement - expected_agreement) / (1 - expected_agreement)


def _estimate_agresti_coull(sample: _EffectiveSample) -> Estimate:
    center = (sample.mean * sample.effective_size + 2) / (sample.effective_size + 4)
    variance = center * (1 - center) / (sample.effective_size + 4)
    return Estimate(sample.mean, center, variance, sample.degrees_of_freedom, bounds=(0.0, 1.0))


def _compute_paired_differences(baseline_values: Sequence[float], candidate_values: Sequence[float]) -> list[float]:
    value_pairs = zip(baseline_values, candidate_values, strict=True)
    return [candidate_value - baseline_value for baseline_value, candidate_value in value_pairs]


def _compute_effective_sample(values: Sequence[float], cluster_ids: Sequence[Hashable]) -> _EffectiveSample:
    value_count = len(values)
    value_sum = math.fsum(values)
    mean = value_sum / value_count
    values_by_cluster: dict[Hashable, list[float]] = {}
    for cluster_id, value in zip(cluster_ids, values, strict=True):
        values_by_cluster.setdefault(cluster_id, []).append(value)
    clusters = values_by_cluster.values()
    if len(clusters) == 1:  # the estimate then applies only to examples from this cluster's document
        return _EffectiveSample(mean, value_count, max(value_count - 1, 1))

    # Kish's formula: unequal cluster sizes reduce the effective number of clusters.
    effective_cluster_count = value_count**2 / sum(len(cluster) ** 2 for cluster in clusters)
    degrees_of_freedom = max(effective_cluster_count - 1, 1)
    sample_variance = _compute_sample_variance(values, mean)
    if sample_variance == 0:  # the intra-cluster correlation cannot be estimated, so it is assumed to be 1
        return _EffectiveSample(mean, effective_cluster_count, degrees_of_freedom)
    deviations = ((value_sum - sum(cluster)) / (value_count - len(cluster)) - mean for cluster in clusters)
    jackknife_variance = (len(clusters) - 1) / len(clusters) * sum(deviation**2 for deviation in deviations)
    design_effect = max(jackknife_variance * value_count / sample_variance, 1)
    # Few clusters can underestimate `design_effect`, so one perfectly correlated pseudo-cluster is averaged in.
    design_effect = (design_effect * len(clusters) + value_count / effective_cluster_count) / (len(clusters) + 1)
    return _EffectiveSample(mean, value_count / design_effect, degrees_of_freedom)


def _compute_sample_variance(values: Sequence[float], mean: float) -> float:
    return sum((value - mean) ** 2 for value in values) / max(len(values) - 1, 1)


def _compute_critical_value(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, (1 + CONFIDENCE_LEVEL) / 2))
