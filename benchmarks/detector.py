"""The detector's measurements in docs/judges.md that `jaxsyn.calibrate` does not report.

python -m benchmarks.detector verdicts verdicts.jsonl    # the --verdicts file of calibrate, against the built-in judge
python -m benchmarks.detector speed                      # against the same encoder in transformers
"""

import argparse
import collections
import itertools
import time

import numpy as np

from benchmarks.public_data import get_public_data_path, read_xsum_rows
from jaxsyn import api
from jaxsyn.grounding.judges.detector import head
from jaxsyn.grounding.judges.detector.evidence_index import EvidenceIndex
from jaxsyn.grounding.verdicts import Claim
from jaxsyn.text.normalization import split_sentences

TARGET_DATASETS = ("RAGTruth QA", "RAGTruth summaries", "XEnt", "QAGS", "SummEdits")
WORD_COUNT_BOUNDS = (0, 75, 150, 1000)
_BOOTSTRAP_SAMPLE_COUNT = 2000
_SPEED_SAMPLE_SIZE = 32  # of each dataset


def resample_accuracy_gain(rows, rng):
    """Returns bootstrap samples, over documents, of the balanced accuracy of `verdict` minus that of `builtin`."""
    counts_by_context = collections.defaultdict(lambda: np.zeros((2, 2)))  # by label: responses, and additional hits
    for row in rows:
        label = row["hallucinated"]
        counts_by_context[row["context"]][int(label)] += 1, (row["verdict"] == label) - (row["builtin"] == label)
    counts = np.array(list(counts_by_context.values()))
    totals = counts[rng.integers(len(counts), size=(_BOOTSTRAP_SAMPLE_COUNT, len(counts)))].sum(axis=1)
    return (totals[..., 1] / totals[..., 0]).mean(axis=1)


def analyze_verdicts(verdicts_path):
    """Prints the paired gain over the built-in judge, false positives by length, and a reliability table."""
    rows = [row for row in api.read_records(verdicts_path) if row["set"] in TARGET_DATASETS]
    claims = [Claim(row["context"], row["response"], row["query"]) for row in rows]
    for row, verdict in zip(rows, api.load_judge("builtin").judge(claims), strict=True):
        row["builtin"] = verdict.hallucinated
    rng = np.random.default_rng(0)
    gains = [resample_accuracy_gain([row for row in rows if row["set"] == name], rng) for name in TARGET_DATASETS]
    print("Mean gain over builtin, 95% interval:", np.percentile(np.mean(gains, axis=0), [2.5, 97.5]).round(3))

    faithful_rows = [row for row in rows if row["set"].startswith("RAGTruth") and not row["hallucinated"]]
    for min_count, max_count in itertools.pairwise(WORD_COUNT_BOUNDS):
        bin_rows = [row for row in faithful_rows if min_count <= len(row["response"].split()) < max_count]
        rates = {key: round(np.mean([bool(row[key]) for row in bin_rows]).item(), 2) for key in ("verdict", "builtin")}
        print(f"{min_count} to {max_count} words: {len(bin_rows)} faithful responses, flagged {rates}")

    scored_rows = [row for row in rows if "probability" in row]
    class_sizes = collections.Counter((row["set"], row["hallucinated"]) for row in scored_rows)
    for bin_index in range(5):
        bin_rows = [row for row in scored_rows if min(int(5 * row["probability"]), 4) == bin_index]
        weights = [1 / class_sizes[row["set"], row["hallucinated"]] for row in bin_rows]
        means = np.average([[row["probability"], row["hallucinated"]] for row in bin_rows], axis=0, weights=weights)
        print(
            f"{len(bin_rows)} responses of mean probability {means[0]:.2f}: {means[1]:.2f} hallucinated, class-balanced"
        )


def create_transformers_judge():
    """Returns a function that runs the encoder once for each sentence of a response, on the detector's evidence."""
    import torch
    import transformers

    encoder_name = head.load_head().encoder
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder_name)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(encoder_name, dtype=torch.float32).to(
        device
    )

    @torch.inference_mode()
    def classify_sentences(claims):
        for claim in claims:
            evidence_index = EvidenceIndex(claim.context)
            for sentence in split_sentences(claim.response):
                premise = evidence_index.select_evidence(sentence.text).premise
                model(**tokenizer(premise, sentence.text, return_tensors="pt").to(device)).logits.tolist()

    return classify_sentences


def time_call(function, claims):
    start_time = time.perf_counter()
    function(claims)
    return time.perf_counter() - start_time


def measure_speed():
    """Prints responses per second after compilation, and the time of one response to a long context."""
    data_paths = [get_public_data_path(f"ragtruth/ragtruth_{name}.jsonl") for name in ("qa", "summary")]
    claims = [example.claim for example in api.load_labelled(data_paths, limit=_SPEED_SAMPLE_SIZE)]
    detector = api.load_judge("detector")
    print(f"First call, with compilation: {len(claims) / time_call(detector.judge, claims):.2f} responses/s")
    detector_seconds = time_call(detector.judge, claims)
    classify_sentences = create_transformers_judge()
    classify_sentences(claims[:1])
    baseline_seconds = time_call(classify_sentences, claims)
    print(
        f"{len(claims) / detector_seconds:.2f} responses/s; transformers {len(claims) / baseline_seconds:.2f}; "
        f"ratio {baseline_seconds / detector_seconds:.2f}"
    )
    long_context = "\n".join(row["document"] for row in read_xsum_rows())
    for character_count in (100_000, 1_000_000):
        long_claims = [Claim(long_context[:character_count], read_xsum_rows()[0]["summary"])]
        seconds = min(time_call(detector.judge, long_claims) for _ in range(2))
        print(f"A context of {character_count:,} characters: {seconds:.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    subparsers = parser.add_subparsers(dest="measurement", required=True)
    subparsers.add_parser("verdicts").add_argument("verdicts_path")
    subparsers.add_parser("speed")
    cli_options = parser.parse_args()
    if cli_options.measurement == "speed":
        measure_speed()
    else:
        analyze_verdicts(cli_options.verdicts_path)


if __name__ == "__main__":
    main()
