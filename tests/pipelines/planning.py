"""Input rows and accessors for tests of run plans, which load no weights."""

PREFERENCE_ROWS = [
    {"prompt": f"Question {row_index}?", "completion": "Yes.", "chosen": "Yes.", "rejected": "No, never."}
    for row_index in range(40)
]


def make_context_rows(sentence_counts, **target_fields):
    """Returns one row per element of `sentence_counts`. Each context has 4 tokens per sentence, then "END"."""
    return [
        {"context": f"Text {row_index}. " + "The tide rose. " * sentence_count + "END", "query": "What rose?"}
        | target_fields
        for row_index, sentence_count in enumerate(sentence_counts)
    ]


def get_training_examples(plan):
    """Returns the training examples of `plan`, in index order."""
    return [plan.dataset.get_example(example_index) for example_index in range(plan.dataset.example_count)]


def encode_training_examples(plan):
    """Returns the tokenized sequences of all training examples of `plan`."""
    return [sequence for example in get_training_examples(plan) for sequence in plan.dataset.encode_example(example)]


def initialize_workdir(plan):
    """Writes the config and the metadata of `plan`, so that the next plan for its workdir is a resumed run."""
    with plan.workdir.lock_workdir(plan.config, plan.compute_metadata(), plan.max_length):
        pass
