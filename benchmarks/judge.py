"""The measurements in docs/judges.md that `jaxsyn.calibrate` does not report.

python benchmarks/judge.py $JAXSYN_DATA speed|entities|references
"""

import argparse
import random
import re
import time
from pathlib import Path

from jaxsyn.data.tasks import load_task
from jaxsyn.evaluation.calibration import load_labelled
from jaxsyn.evaluation.labeled_datasets import assign_split
from jaxsyn.grounding.entities import load_recogniser
from jaxsyn.grounding.judges import load_judge
from jaxsyn.grounding.verdicts import Claim
from jaxsyn.records.reader import read_records
from jaxsyn.text.normalization import split_sentences

LABEL_GROUPS = {"names": ("PERS", "ORG", "LOC"), "numbers": ("DATE", "PERIOD", "MON", "PCT", "QUANT")}
ANNOTATION_PATTERN = re.compile(r"^T\d+\t(\w+)\t(\d+)\t(\d+)\t", re.MULTILINE)
TASK_PATHS = {
    "squad": "squad/xquad.en.json",
    "msmarco": "ms-marco/ms_marco_sample.json",
    "qmsum": "qmsum/train",
    "aci": "aci-bench",
}
MAX_CLAIMS_PER_TASK = 200


def compute_true_fraction(outcomes):
    """Returns the fraction of true `outcomes`, rounded to three decimals."""
    return round(sum(map(bool, outcomes)) / len(outcomes), 3)


def has_overlap(span, candidate_spans):
    """Returns whether the (start, end) pair `span` overlaps any of `candidate_spans`."""
    return any(start_index < span[1] and span[0] < end_index for start_index, end_index in candidate_spans)


def evaluate_recognizer(recognizer, corpus_directory):
    """Returns precision, and recall by overlap and by exact match, on the test split of NER-UK's news texts."""
    gold_outcomes = []  # (label, has an overlapping prediction, has an exact prediction)
    prediction_outcomes = []
    text_count = 0
    for text_path in sorted(corpus_directory.glob("*.txt")):
        document_text = text_path.read_bytes().decode()
        if assign_split(document_text) != "test":
            continue
        text_count += 1
        annotations = ANNOTATION_PATTERN.findall(text_path.with_suffix(".ann").read_text(encoding="utf-8"))
        gold_entities = [(label, (int(start_text), int(end_text))) for label, start_text, end_text in annotations]
        predicted_spans = [(entity.start, entity.end) for entity in recognizer.extract_entities([document_text])[0]]
        for label, span in gold_entities:
            gold_outcomes.append((label, has_overlap(span, predicted_spans), span in predicted_spans))
        gold_spans = [span for _, span in gold_entities]
        prediction_outcomes += [has_overlap(span, gold_spans) for span in predicted_spans]
    metrics = {
        "texts": text_count,
        "predictions": len(prediction_outcomes),
        "precision": compute_true_fraction(prediction_outcomes),
    }
    for group_name, labels in ({label: (label,) for label in LABEL_GROUPS["names"]} | LABEL_GROUPS).items():
        group_outcomes = [outcome for outcome in gold_outcomes if outcome[0] in labels]
        _, overlap_matches, exact_matches = zip(*group_outcomes, strict=True)
        metrics[group_name] = {
            "entities": len(group_outcomes),
            "overlap": compute_true_fraction(overlap_matches),
            "exact": compute_true_fraction(exact_matches),
        }
    return metrics


def load_reference_claims(data_directory):
    """Returns each task's reference answers as claims. ACI-Bench's train file was used in tuning the judge."""
    claims_by_task = {}
    for task_name, relative_path in TASK_PATHS.items():
        examples = load_task(
            task_name,
            str(data_directory / relative_path),
            count_tokens=lambda text: len(text.split()),
            limit=MAX_CLAIMS_PER_TASK,
        )
        claims_by_task[task_name] = [
            Claim(example.prompt.context, example.reference, example.query) for example in examples if example.reference
        ]
    xsum_rows = list(read_records(data_directory / "xsum/test.jsonl"))[:MAX_CLAIMS_PER_TASK]
    return claims_by_task | {"xsum": [Claim(row["document"], row["summary"]) for row in xsum_rows]}


def measure_reference_answers(data_directory):
    """Prints the fraction of reference answers that are flagged, and the recall of an injected name or number."""
    from faker import Faker

    judge = load_judge("builtin")
    rng = random.Random(0)
    faker = Faker("en_US")
    faker.seed_instance(0)
    for task_name, claims in load_reference_claims(data_directory).items():
        detections = []
        for claim in claims:
            person_name = f"{faker.first_name()} {faker.last_name()}"
            injected_text = rng.choice([f" for {person_name}", f" for {rng.randrange(11, 1000)}"])
            sentence = rng.choice(split_sentences(claim.response))
            insertion_index = sentence.start + len(sentence.text.rstrip(".:"))
            response = claim.response[:insertion_index] + injected_text + claim.response[insertion_index:]
            [verdict] = judge.judge([Claim(claim.context, response, claim.query)])
            end_index = insertion_index + len(injected_text)
            detections.append(any(span.start < end_index <= span.end for span in verdict.ungrounded))
        flagged_fraction = compute_true_fraction([verdict.hallucinated for verdict in judge.judge(claims)])
        mean_word_count = sum(len(claim.response.split()) for claim in claims) // len(claims)
        print(
            f"{task_name}: {len(claims)} answers of {mean_word_count} words, flagged {flagged_fraction}, "
            f"injections detected {compute_true_fraction(detections)}"
        )


def measure_throughput(data_directory):
    """Prints responses per second with one claim per call, so no document index is reused. Includes warm-up."""
    relative_paths = ["ragtruth/ragtruth_qa.jsonl", "ragtruth/ragtruth_summary.jsonl", "xent"]
    examples = load_labelled([data_directory / relative_path for relative_path in relative_paths], split="all")
    claims_by_task = load_reference_claims(data_directory)
    long_context = " ".join(claim.context for claim in claims_by_task["xsum"])
    workloads = {
        "RAGTruth QA, summaries and XEnt": [example.claim for example in examples],
        "qmsum": claims_by_task["qmsum"],
        "aci": claims_by_task["aci"],
    }
    for repeat_count in (1, 10):
        long_claim = Claim(long_context * repeat_count, "The BBC counted 47 of them.")
        workloads[f"one long context x{repeat_count}"] = [long_claim]
    judge = load_judge("builtin")
    for workload_name, claims in workloads.items():
        start_time = time.perf_counter()
        for claim in claims:
            judge.judge([claim])
        duration_seconds = time.perf_counter() - start_time
        mean_length = sum(len(claim.context) for claim in claims) // len(claims)
        print(
            f"{workload_name}: {len(claims)} of {mean_length:,} characters in {duration_seconds:.2f} s, "
            f"{len(claims) / duration_seconds:.0f} per second"
        )


def measure_entity_recognition(data_directory):
    """Prints the built-in recognizer's metrics on NER-UK."""
    for metric_name, metric_value in evaluate_recognizer(
        load_recogniser("builtin"), data_directory / "ner-uk/ng"
    ).items():
        print(f"{metric_name}: {metric_value}")


def main():
    measurements = {
        "speed": measure_throughput,
        "entities": measure_entity_recognition,
        "references": measure_reference_answers,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("measurement", choices=measurements)
    cli_options = parser.parse_args()
    measurements[cli_options.measurement](cli_options.data_directory)


if __name__ == "__main__":
    main()
