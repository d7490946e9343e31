"""The judge that applies a `DetectorHead` to the features of a response's assertions."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxsyn.grounding.judges.builtin import BuiltinJudge
from jaxsyn.grounding.judges.detector import features, head, languages
from jaxsyn.grounding.judges.detector.features import PreparedAssertion
from jaxsyn.grounding.judges.nli_classifier import NliClassifier
from jaxsyn.grounding.verdicts import RULES_VERSION, Claim, Span, Verdict
from jaxsyn.inference import encoder_lora
from jaxsyn.storage.fingerprint import compute_fingerprint, compute_source_fingerprint


class DetectorJudge:
    """A judge that combines an NLI encoder with exact checks.

    Attributes:
        name: "detector", or "detector:DIRECTORY".
        fingerprint: A hash of the rules, the head and the encoder, for cache keys.
    """

    def __init__(self, detector_directory: str = "") -> None:
        """Loads the output directory of `jaxsyn.train_detector`, or the shipped detector if it is empty."""
        self.name = f"detector:{detector_directory}" if detector_directory else "detector"
        self.fingerprint = compute_detector_fingerprint(detector_directory)
        directory_path = _resolve_directory(detector_directory)
        self._head = head.load_head(directory_path)
        self._classifier = NliClassifier(self._head.encoder)
        if self._head.has_lora:
            lora_params = encoder_lora.read_lora(directory_path / head.LORA_FILE_NAME)
            self._classifier.encoder = encoder_lora.merge_lora(self._classifier.encoder, lora_params)
        self._builtin_judge = BuiltinJudge()

    def judge(self, claims: Sequence[Claim]) -> list[Verdict]:
        """Returns one verdict per claim. The assertions of all claims are batched together."""
        verdicts = {
            claim_index: verdict
            for claim_index, claim in enumerate(claims)
            if (verdict := self._judge_unfitted_language(claim))
        }
        remaining_indices = [claim_index for claim_index in range(len(claims)) if claim_index not in verdicts]
        assertion_lists = features.prepare_assertions([claims[claim_index] for claim_index in remaining_indices])
        feature_matrices = features.compute_features(assertion_lists, self._classifier)
        for claim_index, assertions, matrix in zip(remaining_indices, assertion_lists, feature_matrices, strict=True):
            verdicts[claim_index] = make_verdict(assertions, matrix @ self._head.weight_vector)
        return [verdicts[claim_index] for claim_index in range(len(claims))]

    def _judge_unfitted_language(self, claim: Claim) -> Verdict | None:
        """Returns None if the head was fitted on the languages of `claim`, and otherwise a verdict without the head."""
        claim_languages = languages.identify_languages(claim)
        unfitted_languages = claim_languages.difference(self._head.languages)
        if not unfitted_languages:
            return None
        if claim_languages == {languages.UKRAINIAN}:
            return self._builtin_judge.judge([claim])[0]
        return Verdict(
            None,
            error=f"the row's language is {', '.join(sorted(unfitted_languages))}, but the detector was fitted on "
            f"{', '.join(self._head.languages)}: fit one with jaxsyn.train_detector, or use --judge=llm",
        )


def make_verdict(assertions: Sequence[PreparedAssertion], assertion_logits: Float[np.ndarray, " assertion"]) -> Verdict:
    """Returns the verdict of a response. Its spans are the assertions with a positive logit, or else the top one."""
    response_logit = head.pool_logits(assertion_logits)
    probability = float(np.exp(-np.logaddexp(0, -response_logit)))
    if response_logit <= 0:
        return Verdict(False, probability=probability)
    min_logit = min(assertion_logits.max(), 0)
    evidence_by_span = {
        Span(span.text, span.start, span.end): assertion.evidence.closest_segment
        for assertion, logit in zip(assertions, assertion_logits, strict=True)
        if logit >= min_logit
        for span in assertion.mismatches or [assertion.span]
    }
    return Verdict(True, tuple(evidence_by_span), probability=probability, evidence=tuple(evidence_by_span.values()))


def compute_detector_fingerprint(detector_directory: str) -> str:
    """Returns the fingerprint of `DetectorJudge(detector_directory)`, without loading the encoder."""
    directory_path = _resolve_directory(detector_directory)
    detector_head = head.load_head(directory_path)
    lora_fingerprint = detector_head.has_lora and compute_source_fingerprint(directory_path / head.LORA_FILE_NAME)
    return compute_fingerprint(
        RULES_VERSION, detector_head, compute_source_fingerprint(detector_head.encoder), lora_fingerprint
    )


def _resolve_directory(detector_directory: str) -> Path:
    return Path(detector_directory or head.SHIPPED_DETECTOR_DIRECTORY).expanduser()
