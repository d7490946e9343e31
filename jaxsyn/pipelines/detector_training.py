"""Fits the detector to labeled responses, and estimates its accuracy by cross-validation over documents."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from jaxsyn.errors import UserError
from jaxsyn.evaluation import calibration
from jaxsyn.evaluation.calibration import CalibrationResult
from jaxsyn.evaluation.labeled_datasets import LabeledExample
from jaxsyn.exporting import destination, shards
from jaxsyn.exporting.encoder import write_encoder
from jaxsyn.grounding.judges.detector import features, head, judge, languages
from jaxsyn.grounding.judges.nli_classifier import NliClassifier, is_minicheck_model
from jaxsyn.inference import encoder_lora
from jaxsyn.inference.encoder import Encoder
from jaxsyn.pipelines import detector_examples
from jaxsyn.pipelines.detector_examples import PreparedExample
from jaxsyn.storage.fingerprint import compute_fingerprint, compute_source_fingerprint
from jaxsyn.training import detector_head, encoder_finetuning
from jaxsyn.training.encoder_finetuning import LabeledPair

logger = logging.getLogger(__name__)

Method = Literal["auto", "head", "lora", "full"]

MIN_DOCUMENTS_PER_CLASS = 5
MIN_FINETUNING_DOCUMENTS_PER_CLASS = 100  # for the method "auto"
_DEFAULT_LEARNING_RATES = {"lora": 5e-4, "full": 2e-5}
_CROSS_VALIDATION_FOLD_COUNT = 5
_FINETUNING_FOLD_COUNT = 3  # the head is fitted on the first fold, and the encoder on the others
_MIN_LANGUAGE_FRACTION = 0.1
_CHECKPOINT_SUFFIX = ".jaxsyn-checkpoint"


@dataclasses.dataclass(frozen=True, kw_only=True)
class DetectorSettings:
    """The flags of `jaxsyn.train_detector`.

    Attributes:
        encoder: The NLI model, or None for that of the shipped detector.
        method: What is trained besides the head. "auto" is "full" on a GPU if each class has
            `MIN_FINETUNING_DOCUMENTS_PER_CLASS` documents, and otherwise "head".
        from_scratch: Whether the shipped LoRA is omitted, and the head is regularized toward zero rather than toward
            the shipped weights.
        epoch_count: The number of fine-tuning epochs.
        learning_rate: The peak learning rate of fine-tuning, or None for the default of `method`.
        seed: The seed of the folds and of fine-tuning.
    """

    encoder: str | None
    method: Method
    from_scratch: bool
    epoch_count: int
    learning_rate: float | None
    seed: int


def train_detector(
    examples: Sequence[LabeledExample], output: str | Path, settings: DetectorSettings
) -> CalibrationResult:
    """Writes a detector for `--judge=detector:OUTPUT`, and returns its cross-validated metrics.

    Interrupted fine-tuning resumes from a hidden file beside `output`.

    Raises:
        UserError: If `output` is not empty, or a class has fewer than `MIN_DOCUMENTS_PER_CLASS` documents.
    """
    output_directory = destination.resolve_output_directory(output)
    head_examples = detector_examples.prepare_examples(examples)
    _check_document_counts(head_examples, "--data")
    shipped_head = head.load_head()
    encoder_name = settings.encoder or shipped_head.encoder
    classifier = NliClassifier(encoder_name)
    method = _resolve_method(classifier, head_examples, settings)
    fitted_languages = _find_frequent_languages(examples)
    lora_params = {}
    if not settings.from_scratch and encoder_name == shipped_head.encoder:
        fitted_languages.update(shipped_head.languages)
        lora_params = encoder_lora.read_lora(head.SHIPPED_DETECTOR_DIRECTORY / head.LORA_FILE_NAME)
        classifier.encoder = encoder_lora.merge_lora(classifier.encoder, lora_params)
    if Path(encoder_name).expanduser().is_dir():
        encoder_name = str(Path(encoder_name).expanduser().resolve())

    with destination.create_output_directory(output_directory) as temporary_directory:
        if method != "head":
            head_examples, labeled_pairs = _split_for_finetuning(classifier, head_examples, settings)
            encoder_fingerprint = compute_source_fingerprint(encoder_name)
            job_fingerprint = compute_fingerprint(
                labeled_pairs, settings, method, encoder_fingerprint, bool(lora_params) and shipped_head
            )
            job = encoder_finetuning.FinetuningJob(
                labeled_pairs=labeled_pairs,
                learning_rate=settings.learning_rate or _DEFAULT_LEARNING_RATES[method],
                seed=settings.seed,
                checkpoint_path=output_directory.with_name(
                    f".{output_directory.name}.{job_fingerprint}{_CHECKPOINT_SUFFIX}"
                ),
            )
        if method == "lora":
            new_params = encoder_finetuning.train_lora(classifier, job)
            classifier.encoder = encoder_lora.merge_lora(classifier.encoder, new_params)
            lora_params = encoder_lora.concatenate_loras(lora_params, new_params)
        elif method == "full":
            encoder = encoder_finetuning.finetune_encoder(classifier, job)
            # The path of a MiniCheck model selects its input format.
            encoder_name = "./minicheck-encoder" if is_minicheck_model(encoder_name) else "./encoder"
            write_encoder(encoder, temporary_directory / encoder_name)
            classifier = NliClassifier(str(temporary_directory / encoder_name))
            lora_params = {}
        if lora_params:
            shards.write_safetensors(temporary_directory / head.LORA_FILE_NAME, lora_params.items())

        prior_mean = np.zeros(len(features.FEATURE_NAMES)) if settings.from_scratch else shipped_head.weight_vector
        weights, predictions = _fit_and_cross_validate(classifier, head_examples, prior_mean, settings.seed)
        weight_by_feature = dict(zip(features.FEATURE_NAMES, weights.round(4).tolist(), strict=True))
        fitted_head = head.DetectorHead(
            encoder_name, tuple(sorted(fitted_languages)), weight_by_feature, bool(lora_params)
        )
        head.save_head(fitted_head, temporary_directory)
    if method != "head":
        job.checkpoint_path.unlink()
    return calibration.summarize_predictions(f"detector:{output}, cross-validated", predictions)


def _check_document_counts(prepared_examples: Sequence[PreparedExample], data_description: str) -> None:
    document_count, label = detector_examples.count_minority_documents(prepared_examples)
    if document_count < MIN_DOCUMENTS_PER_CLASS:
        raise UserError(
            f"{data_description} has {'hallucinated' if label else 'faithful'} responses to {document_count} "
            f"documents, not counting refusals and verbatim copies, but {MIN_DOCUMENTS_PER_CLASS} are required: "
            "label more rows"
        )


def _find_frequent_languages(examples: Sequence[LabeledExample]) -> set[str]:
    language_counts = collections.Counter(
        language for example in examples for language in languages.identify_languages(example.claim)
    )
    min_count = _MIN_LANGUAGE_FRACTION * len(examples)
    return {language for language, count in language_counts.items() if count >= min_count} or {languages.ENGLISH}


def _resolve_method(
    classifier: NliClassifier, prepared_examples: Sequence[PreparedExample], settings: DetectorSettings
) -> Method:
    if not isinstance(classifier.encoder, Encoder):
        if settings.method in _DEFAULT_LEARNING_RATES:
            raise UserError(
                f"--method={settings.method} requires a DeBERTa or ModernBERT --encoder, not {settings.encoder}"
            )
        return "head"
    if settings.method != "auto":
        return settings.method
    document_count, _ = detector_examples.count_minority_documents(prepared_examples)
    has_enough_documents = document_count >= MIN_FINETUNING_DOCUMENTS_PER_CLASS
    return "full" if has_enough_documents and classifier.encoder.backend.is_accelerator else "head"


def _split_for_finetuning(
    classifier: NliClassifier, prepared_examples: Sequence[PreparedExample], settings: DetectorSettings
) -> tuple[list[PreparedExample], list[LabeledPair]]:
    """Returns the head's examples, and the encoder's pairs from other documents, on which it becomes overconfident."""
    head_examples, *encoder_folds = detector_examples.split_into_folds(
        prepared_examples, _FINETUNING_FOLD_COUNT, settings.seed
    )
    _check_document_counts(head_examples, "the head's third of --data")
    encoder_examples = [prepared for fold in encoder_folds for prepared in fold]
    pairs_by_dataset = detector_examples.label_pairs(classifier, encoder_examples, head.load_head().weight_vector)
    labeled_pairs = detector_examples.sample_epochs(pairs_by_dataset, settings.epoch_count, settings.seed)
    logger.info("Fine-tuning the encoder on %d assertions of %d responses.", len(labeled_pairs), len(encoder_examples))
    return head_examples, labeled_pairs


def _fit_and_cross_validate(
    classifier: NliClassifier, prepared_examples: Sequence[PreparedExample], prior_mean: np.ndarray, seed: int
) -> tuple[np.ndarray, list[calibration.Prediction]]:
    """Returns the weights fitted on all examples, and each example's verdict from a head fitted without its fold."""
    folds = detector_examples.split_into_folds(prepared_examples, _CROSS_VALIDATION_FOLD_COUNT, seed)
    fold_indices = [fold_index for fold_index, fold in enumerate(folds) for _ in fold]
    ordered_examples = [prepared for fold in folds for prepared in fold]
    feature_matrices = detector_examples.compute_feature_matrices(classifier, ordered_examples)
    rows = list(zip(fold_indices, ordered_examples, feature_matrices, strict=True))

    def fit_without_fold(excluded_index: int | None) -> np.ndarray:
        responses = [
            detector_head.LabeledFeatures(feature_matrix, example.is_hallucinated, example.dataset_name)
            for fold_index, (example, assertions), feature_matrix in rows
            if assertions and fold_index != excluded_index
        ]
        return detector_head.fit_weights(responses, prior_mean)

    weights_by_fold = list(map(fit_without_fold, range(_CROSS_VALIDATION_FOLD_COUNT)))
    predictions = [
        (example, judge.make_verdict(assertions, feature_matrix @ weights_by_fold[fold_index]))
        for fold_index, (example, assertions), feature_matrix in rows
    ]
    return fit_without_fold(None), predictions
