import numpy as np
import pytest
from scipy import stats

from jaxsyn.evaluation import statistics


@pytest.mark.parametrize(
    ("proportion", "sample_size", "expected_percent"),
    [(0.122, 1000, 1.0), (0.181, 852, 1.3), (0.470, 207, 3.5), (0.831, 207, 2.6)],
)
def test_standard_error_matches_syntra_table_1(proportion, sample_size, expected_percent):
    assert round(100 * statistics.compute_standard_error(proportion, sample_size), 1) == expected_percent


def test_mean_difference_matches_paired_t_interval():
    baseline_values, candidate_values = np.random.default_rng(0).normal(size=(2, 15)).tolist()
    expected_interval = stats.ttest_rel(candidate_values, baseline_values).confidence_interval()
    estimate = statistics.estimate_mean_difference(baseline_values, candidate_values, range(15))
    assert estimate.compute_interval() == pytest.approx(tuple(expected_interval))


def test_proportion_interval_approximates_wilson_interval():
    expected_interval = stats.binomtest(30, 200).proportion_ci(method="wilson")
    estimate = statistics.estimate_proportion([True] * 30 + [False] * 170, range(200))
    assert estimate.compute_interval() == pytest.approx(tuple(expected_interval), abs=0.002)


@pytest.mark.parametrize("sample_size", [1, 2, 10, 100])
def test_difference_without_discordant_pairs_matches_clopper_pearson_limit(sample_size):
    outcomes = [True] * sample_size
    estimate = statistics.estimate_proportion_difference(outcomes, outcomes, range(sample_size))
    expected_limit = stats.binomtest(0, sample_size).proportion_ci().high
    assert estimate.compute_interval() == pytest.approx((-expected_limit, expected_limit))


@pytest.mark.parametrize("sample_size", range(1, 5))
def test_proportion_difference_on_small_sample_is_not_significant(sample_size):
    estimate = statistics.estimate_proportion_difference(
        [True] * sample_size, [False] * sample_size, range(sample_size)
    )
    assert estimate.compute_interval()[1] > 0


def test_mean_difference_of_single_pair_has_no_limits():
    assert statistics.estimate_mean_difference([1], [0], [0]).to_json() == {"value": -1, "low": None, "high": None}


def test_duplicates_within_cluster_do_not_narrow_interval():
    baseline_values, candidate_values = (np.random.default_rng(1).random((2, 30)) < 0.4).tolist()
    expected_estimate = statistics.estimate_proportion_difference(baseline_values, candidate_values, range(30))
    actual_estimate = statistics.estimate_proportion_difference(
        baseline_values * 10, candidate_values * 10, list(range(30)) * 10
    )
    assert actual_estimate.compute_interval() == pytest.approx(expected_estimate.compute_interval(), abs=0.01)


@pytest.mark.parametrize(
    ("cluster_count", "cluster_size", "shared_outcome_probability", "increase_probability", "decrease_probability"),
    [
        (10, 1, 0, 0.02, 0.3),
        (30, 1, 0, 0.2, 0.2),
        (100, 1, 0, 0.01, 0.05),
        (10, 10, 0.6, 0.05, 0.3),
        (30, 7, 0.7, 0.1, 0.2),
    ],
)
def test_proportion_difference_interval_has_nominal_coverage(
    cluster_count, cluster_size, shared_outcome_probability, increase_probability, decrease_probability
):
    rng = np.random.default_rng(2)
    trial_count = 500
    cluster_ids = np.repeat(np.arange(cluster_count), cluster_size)
    probabilities = [decrease_probability, 1 - increase_probability - decrease_probability, increase_probability]
    covering_interval_count = 0
    for _ in range(trial_count):
        example_differences, cluster_differences = rng.choice([-1, 0, 1], (2, len(cluster_ids)), p=probabilities)
        is_shared = rng.random(len(cluster_ids)) < shared_outcome_probability
        differences = np.where(is_shared, cluster_differences[cluster_ids], example_differences)
        estimate = statistics.estimate_proportion_difference(
            (differences < 0).tolist(), (differences > 0).tolist(), cluster_ids.tolist()
        )
        lower_limit, upper_limit = estimate.compute_interval()
        covering_interval_count += lower_limit <= increase_probability - decrease_probability <= upper_limit
    assert covering_interval_count / trial_count >= 0.93


def test_average_matches_welch_interval():
    rng = np.random.default_rng(3)
    samples = [rng.normal(size=8), rng.normal(1, 3, size=20)]
    estimates = [
        statistics.estimate_mean_difference([0] * len(sample), sample.tolist(), range(len(sample)))
        for sample in samples
    ]
    sum_interval = stats.ttest_ind(samples[0], -samples[1], equal_var=False).confidence_interval()
    expected_interval = (sum_interval.low / 2, sum_interval.high / 2)
    assert statistics.average_estimates(estimates).compute_interval() == pytest.approx(expected_interval)


def test_average_of_small_samples_approximates_pooled_interval():
    estimate = statistics.average_estimates([statistics.estimate_proportion([True] * 4, range(4))] * 5)
    assert estimate.compute_interval() == pytest.approx(tuple(stats.binomtest(20, 20).proportion_ci()), abs=0.05)


def test_cohens_kappa_matches_formula():
    first_labels = [True] * 25 + [False] * 25
    second_labels = [True] * 20 + [False] * 5 + [True] * 10 + [False] * 15
    assert statistics.compute_cohens_kappa(first_labels, second_labels) == pytest.approx((0.7 - 0.5) / (1 - 0.5))
    assert statistics.compute_cohens_kappa([False] * 5, [False] * 5) is None
