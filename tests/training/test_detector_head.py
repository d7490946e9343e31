import numpy as np
import pytest
from scipy import optimize

from jaxsyn.training import detector_head
from jaxsyn.training.detector_head import LabeledFeatures


def compute_naive_probability(features, weights):
    odds = np.exp(features @ weights).sum()
    return odds / (1 + odds)


def sample_responses(true_weights, response_count, *, seed, dataset_name="rows"):
    """Returns responses whose odds of a hallucination are the sum of their assertions' odds."""
    rng = np.random.default_rng(seed)
    responses = []
    for _ in range(response_count):
        features = rng.normal(size=(rng.integers(1, 5), len(true_weights)))
        features[:, 0] = 1
        label = rng.random() < compute_naive_probability(features, np.array(true_weights))
        responses.append(LabeledFeatures(features, label, dataset_name))
    return responses


@pytest.mark.parametrize("seed", range(3))
def test_loss_and_gradient_match_the_naive_formula(seed):
    weights = np.random.default_rng(seed).normal(size=3)
    datasets = [sample_responses([-1, 1, 0], size, seed=seed, dataset_name=str(size)) for size in (15, 40)]
    responses = datasets[0] + datasets[1]

    def compute_naive_loss(weights):
        class_losses = [
            np.mean(
                [
                    -np.log(abs((not label) - compute_naive_probability(response.features, weights)))
                    for response in dataset
                    if response.is_hallucinated == label
                ]
            )
            for dataset in datasets
            for label in (False, True)
        ]
        return len(responses) * np.mean(class_losses)

    loss, gradient = detector_head.compute_loss_and_gradient(weights, responses)
    assert loss == pytest.approx(compute_naive_loss(weights))
    assert gradient == pytest.approx(optimize.approx_fprime(weights, compute_naive_loss), abs=1e-4)


def test_fit_recovers_assertion_weights_from_response_labels():
    weights = detector_head.fit_weights(sample_responses([-2, 2, -1, 0], 4000, seed=0), prior_mean=np.zeros(4))
    assert weights[1:] == pytest.approx([2, -1, 0], abs=0.2)


def test_weight_of_an_absent_feature_keeps_its_prior_mean():
    responses = [
        response._replace(features=np.pad(response.features, ((0, 0), (0, 1))))
        for response in sample_responses([-1, 1], 50, seed=0)
    ]
    assert detector_head.fit_weights(responses, np.array([0, 0, 3.0]))[2] == pytest.approx(3)
