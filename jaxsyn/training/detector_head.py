"""Fits the weights of the detector's head to response-level labels, by multiple-instance logistic regression."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import optimize, special

Weights = Float[np.ndarray, " feature"]

_PRIOR_PRECISION = 1.0  # of the Gaussian prior on each weight


class LabeledFeatures(NamedTuple):
    """The features of a response that has at least one assertion, with its label and its dataset."""

    features: Float[np.ndarray, "assertion feature"]
    is_hallucinated: bool
    dataset_name: str


def compute_loss_and_gradient(weights: Weights, responses: Sequence[LabeledFeatures]) -> tuple[float, Weights]:
    """Returns the sum of the cross-entropies of the responses' pooled logits, and its gradient.

    The responses are weighted so that each class of each dataset has the same total weight, and the mean weight is 1.
    """
    group_keys = [(response.dataset_name, response.is_hallucinated) for response in responses]
    group_sizes = collections.Counter(group_keys)
    sample_weights = len(responses) / len(group_sizes) / np.array([group_sizes[group_key] for group_key in group_keys])
    labels = np.array([response.is_hallucinated for response in responses])
    assertion_counts = np.array([len(response.features) for response in responses])
    all_features = np.concatenate([response.features for response in responses])

    assertion_logits = all_features @ weights
    response_logits = np.logaddexp.reduceat(assertion_logits, np.cumsum(assertion_counts) - assertion_counts)
    loss = sample_weights @ np.logaddexp(0, np.where(labels, -response_logits, response_logits))
    response_gradients = sample_weights * (special.expit(response_logits) - labels)
    pooling_weights = np.exp(assertion_logits - np.repeat(response_logits, assertion_counts))
    return float(loss), (np.repeat(response_gradients, assertion_counts) * pooling_weights) @ all_features


def fit_weights(responses: Sequence[LabeledFeatures], prior_mean: Weights) -> Weights:
    """Returns the maximum a posteriori weights, which stay close to `prior_mean` if there are few responses."""

    def compute_objective(weights: Weights) -> tuple[float, Weights]:
        loss, gradient = compute_loss_and_gradient(weights, responses)
        offsets = weights - prior_mean
        return loss + _PRIOR_PRECISION * (offsets @ offsets) / 2, gradient + _PRIOR_PRECISION * offsets

    return optimize.minimize(compute_objective, prior_mean, jac=True, method="L-BFGS-B").x
