"""Writes the detector's model-written, model-labelled data as tables for `train_detector` and `calibrate`.

python -m benchmarks.detector_data rows    # rows/train/*.jsonl and rows/ukrainian.jsonl; needs $JAXSYN_DATA
"""

import collections
import gzip
import json
import random
import re
import sys
from pathlib import Path

from benchmarks.public_data import get_public_data_path
from jaxsyn.grounding.entities.builtin import extract_entities
from jaxsyn.records.writers import write_records

DATA_DIRECTORY = Path(__file__).parent / "data" / "detector"
_SENTENCE_COUNTS = (1, 1, 3, 3, 5, 5, 7)  # of a document's responses in each class, so that length predicts no label
_DISTRACTOR_COUNT = 2
_MAX_FACTCG_CHARACTERS = 850  # a longer document exceeds the premise, to which its label would then not apply
_SURNAMES = ("Abbott", "Brandt", "Castillo", "Dubois", "Eriksen", "Fujita", "Grady", "Hussain", "Ivanov", "Jensen")


def read_documents(dataset_name):
    return [json.loads(line) for line in (DATA_DIRECTORY / f"{dataset_name}.jsonl").read_text().splitlines()]


def make_row(context, query, response, hallucinated_texts):
    label_fields = {"hallucinated": bool(hallucinated_texts), "hallucinated_text": "\n".join(hallucinated_texts)}
    return {"context": context, "query": query, "response": response, **label_fields}


def get_hallucinated_texts(response):
    return response.get("faults", [response["fault"]]) if response["hallucinated"] else []


def read_factcg_rows():
    """Yields FactCG's short documents in pairs: one supports a claim, and one lacks a fact of it."""
    records_by_claim = collections.defaultdict(list)
    with gzip.open(get_public_data_path("factcg/CG2C_doc.json.gz")) as factcg_file:
        for record in map(json.loads, factcg_file):
            records_by_claim[record["text_b"][0]].append(record)
    for claim_text, records in records_by_claim.items():
        if all(len(record["text_a"]) <= _MAX_FACTCG_CHARACTERS for record in records):
            for record in records:
                yield make_row(record["text_a"], "", claim_text, [] if record["orig_label"] else [claim_text])


def read_response_rows(dataset_name):
    return [
        make_row(document["context"], document["query"], response["response"], get_hallucinated_texts(response))
        for document in read_documents(dataset_name)
        for response in document["responses"]
    ]


def corrupt_entities(sentences, rng):
    """Returns up to two corrupted sentences: one with a changed number, and one with a changed name."""
    number_corruptions, name_corruptions = [], []
    for sentence in sentences:
        for entity in extract_entities(sentence):
            if entity.label == "NAME":
                name_corruptions.append(sentence[: entity.start] + rng.choice(_SURNAMES) + sentence[entity.end :])
        for digits_match in re.finditer(r"(?<![\w.,:])\d+", sentence):
            changed_number = int(digits_match[0]) + rng.randint(2, 9)
            number_corruptions.append(
                f"{sentence[: digits_match.start()]}{changed_number}{sentence[digits_match.end() :]}"
            )
    return [rng.choice(corruptions) for corruptions in (number_corruptions, name_corruptions) if corruptions]


def compose_sentence_rows():
    """Yields responses of labeled sentences. A hallucinated response has exactly one unfaithful sentence."""
    rng = random.Random(0)
    documents = read_documents("train_sentences")
    for document_index, document in enumerate(documents):
        contexts = [document["context"]]
        if document_index % 2:  # retrieval also returns irrelevant passages
            other_contexts = [other["context"] for other in documents if other is not document]
            contexts += rng.sample(other_contexts, _DISTRACTOR_COUNT)
            rng.shuffle(contexts)
        unfaithful_texts = [sentence["text"] for sentence in document["unfaithful"]]
        unfaithful_texts += corrupt_entities(document["faithful"], rng)
        rng.shuffle(unfaithful_texts)
        for response_index, sentence_count in enumerate(_SENTENCE_COUNTS):
            for hallucinated_texts in ([], [unfaithful_texts[response_index % len(unfaithful_texts)]]):
                sentences = rng.sample(document["faithful"], sentence_count - len(hallucinated_texts))
                sentences = rng.sample(sentences + hallucinated_texts, sentence_count)
                yield make_row("\n\n".join(contexts), document["query"], "\n".join(sentences), hallucinated_texts)


def write_tables(output_directory):
    write_records(output_directory / "train" / "sentences.jsonl", compose_sentence_rows())
    write_records(output_directory / "train" / "responses.jsonl", read_response_rows("train_responses"))
    write_records(output_directory / "train" / "factcg.jsonl", read_factcg_rows())
    write_records(output_directory / "ukrainian.jsonl", read_response_rows("test_ukrainian"))


if __name__ == "__main__":
    write_tables(Path(sys.argv[1]))
