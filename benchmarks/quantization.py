"""The mean KL divergence of each quantization mode from the unquantized model, over news articles.

python -m benchmarks.quantization --models 135M 360M
"""

import argparse
import itertools

import jax
import numpy as np

from benchmarks.jobs import resolve_model_name
from benchmarks.public_data import read_xsum_rows
from jaxsyn import api
from jaxsyn.config.constants import QUANTIZATIONS
from jaxsyn.data.packing import TokenizedExample
from jaxsyn.models.llama import modeling
from jaxsyn.runtime import compilation
from jaxsyn.training.objectives import batching, logprobs

ARTICLE_COUNT = 12
TOKENS_PER_ARTICLE = 256


def compute_article_logprobs(model_name, quantization):
    """Yields each article's next-token log-probabilities, of shape (TOKENS_PER_ARTICLE, vocab_size)."""
    generator = api.load(model_name, quantization=quantization)
    model = generator.engine.model

    @compilation.jit
    def compute_logprobs(params, packed_batch):
        hidden_states = logprobs.compute_target_hidden_states(model, params, packed_batch)[0, :TOKENS_PER_ARTICLE]
        return jax.nn.log_softmax(model.kernels.compute_logits(hidden_states, modeling.get_output_embedding(params)))

    tokenized_articles = (
        generator.chat_format.tokenizer.encode_continuation(row["document"]) for row in read_xsum_rows()
    )
    long_articles = (token_ids for token_ids in tokenized_articles if len(token_ids) > TOKENS_PER_ARTICLE)
    for token_ids in itertools.islice(long_articles, ARTICLE_COUNT):
        sequence = TokenizedExample(token_ids[:1], token_ids[1 : TOKENS_PER_ARTICLE + 1])
        [packed_batch] = batching.pack_micro_batches(generator.engine.packer, [sequence])
        yield np.asarray(compute_logprobs(dict(generator.params), packed_batch))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=["135M"], help="SmolLM2 sizes, ids or directories")
    print("| Model | Mode | KL, nats per token | Same top token |\n|---|---|---|---|")
    for model_argument in parser.parse_args().models:
        model_name = resolve_model_name(model_argument)
        unquantized_logprobs = list(compute_article_logprobs(model_name, "none"))
        for quantization in QUANTIZATIONS[1:]:
            divergences, top_token_matches = [], []
            quantized_logprobs = compute_article_logprobs(model_name, quantization)
            for expected_logprobs, actual_logprobs in zip(unquantized_logprobs, quantized_logprobs, strict=True):
                divergences.append((np.exp(expected_logprobs) * (expected_logprobs - actual_logprobs)).sum(axis=1))
                top_token_matches.append(expected_logprobs.argmax(axis=1) == actual_logprobs.argmax(axis=1))
            print(
                f"| {model_argument} | {quantization} | {np.mean(divergences):.4f} | "
                f"{np.mean(top_token_matches):.1%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
