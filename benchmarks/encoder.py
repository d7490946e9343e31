"""The error and the throughput of a Flax encoder, against the same model run one pair at a time in transformers.

python -m benchmarks.encoder cross-encoder/nli-deberta-v3-small --pair_count 64
"""

import argparse
import itertools
import json
import statistics
import time

import numpy as np
import torch
import transformers

from benchmarks.public_data import read_xsum_rows
from jaxsyn.inference.encoder import load_encoder

MIN_PAIR_TOKENS = 60
MAX_PAIR_TOKENS = 300


def encode_pairs(tokenizer, pair_count):
    """Returns the token ids of (article prefix, summary) pairs, whose lengths are uniformly distributed."""
    lengths = np.random.default_rng(0).integers(MIN_PAIR_TOKENS, MAX_PAIR_TOKENS + 1, pair_count).tolist()
    long_rows = (row for row in read_xsum_rows() if len(row["document"].split()) > MAX_PAIR_TOKENS)
    return [
        tokenizer(row["document"], row["summary"], truncation=True, max_length=length).input_ids
        for row, length in zip(itertools.cycle(long_rows), lengths)
    ]


def time_call(function):
    """Returns the result of `function`, its wall seconds and its CPU seconds."""
    start_seconds = time.perf_counter()
    start_cpu_seconds = time.process_time()
    result = function()
    return result, time.perf_counter() - start_seconds, time.process_time() - start_cpu_seconds


def measure_encoder(model_name, head, *, dtype, pair_count, trial_count):
    """Returns the maximum errors, and the median throughputs over trials that alternate between the two libraries."""
    encoder, load_seconds, _ = time_call(lambda: load_encoder(model_name, head, dtype=dtype))
    hf_class = getattr(transformers, f"AutoModelFor{head.title()}Classification")
    hf_model = hf_class.from_pretrained(model_name, dtype=torch.float32).eval()
    token_id_lists = encode_pairs(encoder.tokenizer, pair_count)

    def run_jaxsyn():
        classify = encoder.classify_sequences if head == "sequence" else encoder.classify_tokens
        return torch.tensor(np.vstack(classify(token_id_lists)))

    @torch.inference_mode()
    def run_transformers():
        return torch.vstack([hf_model(torch.tensor([token_ids])).logits[0] for token_ids in token_id_lists])

    actual, first_call_seconds, _ = time_call(run_jaxsyn)
    expected = run_transformers()
    results = {
        "dtype": encoder.model.dtype,
        "max_logit_error": (actual - expected).abs().max().item(),
        "max_probability_error": (actual.softmax(-1) - expected.softmax(-1)).abs().max().item(),
        "load_seconds": load_seconds,
        "first_call_seconds": first_call_seconds,
    }
    trials = [(time_call(run_jaxsyn)[1:], time_call(run_transformers)[1:]) for _ in range(trial_count)]
    if trials:
        results |= {
            "jaxsyn_pairs_per_second": statistics.median(pair_count / seconds for (seconds, _), _ in trials),
            "transformers_pairs_per_second": statistics.median(pair_count / seconds for _, (seconds, _) in trials),
            "speedup": statistics.median(hf_times[0] / jaxsyn_times[0] for jaxsyn_times, hf_times in trials),
            "cpu_time_speedup": statistics.median(hf_times[1] / jaxsyn_times[1] for jaxsyn_times, hf_times in trials),
        }
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_name", help="the Hub id or directory of a DeBERTa or ModernBERT classifier")
    parser.add_argument("--head", choices=("sequence", "token"), default="sequence")
    parser.add_argument("--dtype", choices=("auto", "float32", "bfloat16"), default="auto")
    parser.add_argument("--pair_count", type=int, default=64)
    parser.add_argument("--trial_count", type=int, default=3, help="0 measures only the error")
    print(json.dumps(measure_encoder(**vars(parser.parse_args())), indent=2))


if __name__ == "__main__":
    main()
