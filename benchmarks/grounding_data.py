"""The prompts of `benchmarks.grounding`: public tasks under $JAXSYN_DATA, split by a hash of each document."""

import collections
import dataclasses
import functools
import itertools
import random
import re

from benchmarks.public_data import get_public_data_path
from jaxsyn import api
from jaxsyn.data import prompts
from jaxsyn.data.types import EvidenceSpan, Example, Message, Prompt
from jaxsyn.grounding.entities.builtin import extract_entities
from jaxsyn.records import writers
from jaxsyn.storage.fingerprint import compute_fingerprint
from jaxsyn.text.normalization import split_sentences

JUDGED_TASKS = ("qmsum", "msmarco", "aci", "mtrag")
PROMPT_COUNTS = {
    "development": {"qmsum": 16, "msmarco": 16, "mtrag": 16, "squad": 32, "changed": 16, "removed": 32},
    "test": {"qmsum": 25, "msmarco": 25, "aci": 25, "mtrag": 25, "squad": 250, "changed": 50, "removed": 50},
}
# The first prompts of the test split informed the settings of `grounded`, so their documents are excluded.
_EXCLUDED_PROMPT_COUNTS = dict.fromkeys(JUDGED_TASKS, 25) | {"squad": 50, "changed": 50, "removed": 50}
MAX_PROMPT_TOKENS = {"development": 1100, "test": 2048}  # longer prompts are omitted, never cut
_TASK_FILES = {
    "qmsum": "qmsum/train",
    "msmarco": "ms-marco/ms_marco_sample.json",
    "aci": "aci-bench",
    "squad": "squad/xquad.en.json",
}
_BUCKET_COUNT = 10
_DEVELOPMENT_BUCKET_COUNT = 3
_TOKENIZER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"  # fixed, so that the length filter is model-independent
_NAME_PATTERN = re.compile(r"[A-Z][a-z]+ [A-Z][a-z]+")
_SUBSTITUTE_NAMES = ("Martha Quill", "Owen Tarrant", "Lena Brandt", "Victor Amado", "Nora Haskell")
_SUMMARY_QUERIES = (
    "Summarize the {}.",
    "What are the main points of the {}?",
    "Write a detailed summary of the {}.",
    "Write notes on the {}.",
)
_TOPIC_QUERIES = (
    "Tell me about {}.",
    "What is known about {}?",
    "what is {}",
    "Can you give me more details about {}?",
    "What is the significance of {}?",
    "How is {} described?",
)
_OPEN_QUESTION_PATTERN = re.compile(r"(?:Why|How (?:did|do|does|is|are|was|were|can|has))\b")
_FACTUAL_QUESTION_PROBABILITY = 0.2  # of a passage that has no open question
_MAX_TRAINING_TOKENS = 320  # keeps a CPU's steps short


def load_examples(task_name, split_name):
    """Returns a seeded sample of the examples of a task whose documents hash to `split_name`."""
    source_name = "squad" if task_name in ("changed", "removed") else task_name
    examples = [
        example
        for example in _read_examples(source_name)
        if (int(compute_fingerprint(source_name, example.source_group), 16) % _BUCKET_COUNT < _DEVELOPMENT_BUCKET_COUNT)
        == (split_name == "development")
    ]
    random.Random(source_name).shuffle(examples)
    if edit_example := {"changed": _change_answer, "removed": _remove_answer}.get(task_name):
        examples = filter(None, map(edit_example, examples))
    chat_format = _get_chat_format()
    short_examples = (
        example
        for example in examples
        if len(chat_format.encode_prompt(example.prompt)) <= MAX_PROMPT_TOKENS[split_name]
    )
    if split_name == "test":
        used_examples = itertools.islice(short_examples, _EXCLUDED_PROMPT_COUNTS[task_name])
        used_groups = {example.source_group for example in used_examples}
        short_examples = (example for example in short_examples if example.source_group not in used_groups)
    return list(itertools.islice(short_examples, PROMPT_COUNTS[split_name][task_name]))


def write_training_prompts(output_path):
    """Writes unlabeled prompts from SQuAD, XSum and SAMSum, which are not among `JUDGED_TASKS`."""
    rng = random.Random(0)
    count_tokens = _get_chat_format().count_tokens
    # This SQuAD file shares no article with XQuAD.
    questions = api.load_task("squad", get_public_data_path("squad/du-split-test-v1.1.json"), count_tokens=count_tokens)
    rows = _make_retrieval_rows(questions, rng)
    articles = [record["document"] for record in api.read_records(get_public_data_path("xsum/test.jsonl"))]
    [dialogues_by_id] = api.read_records(get_public_data_path("diasumfact/annotations.json.gz"))
    dialogues = [
        "\n".join(entry["utterances"]) for entry in dialogues_by_id.values() if entry["dataset_name"] != "QMSum"
    ]
    dialogues += [row["doc"] for row in api.read_records(get_public_data_path("summedits/summedits_samsum.json"))]
    for documents, noun in ((articles, "article"), (dialogues, "conversation")):
        rows += [
            {"context": document, "query": rng.choice(_SUMMARY_QUERIES).format(noun)}
            for document in dict.fromkeys(documents)
            if 60 <= count_tokens(document) <= _MAX_TRAINING_TOKENS
        ][:200]
    rng.shuffle(rows)
    writers.write_records(output_path, rows)


def _make_retrieval_rows(questions, rng):
    """Returns open and factual questions, each with its passage and a neighboring passage as a retriever's result."""
    queries_by_passage = collections.defaultdict(list)
    for example in questions:
        queries_by_passage[example.prompt.context].append(example.query)
    count_tokens = _get_chat_format().count_tokens
    rows = []
    for passages in itertools.pairwise(queries_by_passage):
        context = "\n\n".join(rng.sample(passages, 2))
        if count_tokens(context) > _MAX_TRAINING_TOKENS:
            continue
        queries = queries_by_passage[passages[0]]
        names = collections.Counter(entity.text for entity in extract_entities(passages[0]) if entity.label == "NAME")
        open_queries = [query for query in queries if _OPEN_QUESTION_PATTERN.match(query)] or [
            rng.choice(_TOPIC_QUERIES).format(name) for name, mention_count in names.most_common(1) if mention_count > 1
        ]
        if open_queries or rng.random() < _FACTUAL_QUESTION_PROBABILITY:
            rows.append({"context": context, "query": rng.choice(open_queries or queries)})
    return rows


@functools.cache
def _get_chat_format():
    return api.describe(_TOKENIZER_MODEL).chat


@functools.cache
def _read_examples(task_name):
    if task_name == "mtrag":
        return list(_read_mtrag())
    task_path = get_public_data_path(_TASK_FILES[task_name])
    return api.load_task(task_name, task_path, count_tokens=_get_chat_format().count_tokens)


def _read_mtrag():
    """Yields the answerable turns, each with its history, and with its passages in the last user message."""
    for record in api.read_records(get_public_data_path("mtrag/reference.jsonl.gz")):
        if record["answerability"] != ["ANSWERABLE"]:
            continue
        *history, question = record["input"]
        context = "\n\n".join(passage["text"].strip() for passage in record["contexts"])
        request = prompts.build_passage_prompt(context, question["text"])
        messages = [Message("user" if turn["speaker"] == "user" else "assistant", turn["text"]) for turn in history]
        evidence = EvidenceSpan(len(messages), *request.evidence[0][1:])
        prompt = Prompt((*messages, *request.messages), (evidence,))
        yield Example(prompt, record["targets"][0]["text"], question["text"], source_group=record["conversation_id"])


def _change_answer(example):
    """Replaces a gold answer that is an integer or a two-word name, everywhere in the passage."""
    answer = example.answers[0]
    rng = random.Random(example.query)
    if answer.isascii() and answer.isdigit():
        new_answer = str(int(answer) + rng.randint(3, 19))
    elif _NAME_PATTERN.fullmatch(answer) and example.query.startswith("Who"):
        new_answer = rng.choice(_SUBSTITUTE_NAMES)
    else:
        return None
    context = re.sub(rf"\b{answer}\b", new_answer, example.prompt.context)
    context = re.sub(rf"\b{answer.split()[-1]}\b", new_answer.split()[-1], context)  # the surname alone
    if answer in example.query or new_answer not in context:
        return None
    prompt = example.prompt.replace_evidence([context])
    return dataclasses.replace(example, prompt=prompt, reference=new_answer, answers=(new_answer,))


def _remove_answer(example):
    """Removes every sentence that contains a gold answer."""
    sentences = [sentence.text for sentence in split_sentences(example.prompt.context)]
    answers = [answer.casefold() for answer in example.answers]
    remaining_sentences = [
        sentence for sentence in sentences if not any(answer in sentence.casefold() for answer in answers)
    ]
    if not 0 < len(remaining_sentences) < len(sentences):
        return None
    prompt = example.prompt.replace_evidence([" ".join(remaining_sentences)])
    return dataclasses.replace(example, prompt=prompt, reference=None, answers=())
