"""Writes release_0_1.tar.xz with the code of release 0.1. The archive has no downloaded model or data.

    git worktree add --detach ../released 3543892
    PYTHONPATH=../released python tests/release/write_fixtures.py

Commands record absolute paths. The only edit to their outputs makes those paths relative to the archive's root.
"""

import contextlib
import csv
import json
import re
import shutil
import signal
import subprocess
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

import commands
import openpyxl
import tensorboardX
import tokenizers
import torch
import tqdm
import transformers
from commands import read_json, read_jsonl, run_command

import jaxsyn

CHECKOUT_DIRECTORY = Path(jaxsyn.__file__).resolve().parent.parent
CITIES = ["Oslo", "Lima", "Riga", "Cairo", "Quito", "Dakar"]
FIRST_NAMES = ["Ada", "Ben", "Cora", "Dan", "Eva", "Finn", "Gus", "Hana", "Ivo", "Jade"]
LAST_NAMES = ["Abel", "Berg", "Cruz", "Dahl", "Eder", "Ford", "Gray", "Holm", "Ito", "Jung"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Each phrase becomes one token, so that prompts are short and their batches have the same compiled shapes.
PROMPT_PHRASES = [
    "You are a helpful, honest, and conservative AI system designed to answer queries using only the provided context.",
    "The following is a passage:",
    "Using the passage, respond to the following query",
    "When does it leave?",
    "The following is a list of names",
    "List the first 5 names where the first name starts with",
    " in the order that they appear. Include both the first and last name in the response. If there are not 5 names "
    "that start with",
    ", return all of the names in the list that start with",
    " in the order that they appear.",
]
# Maps a summary to the mock editor's answer. Each answer after the first two triggers a different drop reason.
EDITOR_ANSWERS = {
    "The ferry left Oslo today.": "The ferry left snowy Oslo today.",
    "The ferry left Bern today.": "The ferry left medieval Bern today.",
    "The ferry left Lima today.": "A train arrived.",
    "The ferry left Riga today.": "The ferry left Riga today.",
    "The ferry left Cairo today.": "The ferry left big old hot dry busy Cairo today.",
    "The ferry left Quito today.": "The ferry left Quito today.\nEntity: Quito",
    "The ferry left Dakar today.": "The crowded ferry left Dakar today.",
}
PUNCTUATION_TASK = '''"""A task whose only correct reply has no word."""

from jaxsyn.api import Problem


def problem(random):
    return Problem(f"The ferry leaves Oslo at {random.randrange(9)}.", "When does it leave?", ".", needs=["."])
'''


def write_jsonl(output_path, rows):
    Path(output_path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_csv(output_path, rows):
    with Path(output_path).open("w", newline="") as csv_file:
        writer = csv.DictWriter(csv_file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_inputs():
    Path("names.txt").write_text(
        "".join(f"{first_name} {last_name}\n" for first_name in FIRST_NAMES for last_name in LAST_NAMES)
    )
    Path("punctuation_task.py").write_text(PUNCTUATION_TASK)
    query = "When does it leave?"
    contexts = [f"The ferry leaves {city} at {hour}." for hour, city in enumerate(CITIES, 1)]
    questions = [{"context": context, "query": query} for context in contexts]
    write_csv("questions.csv", questions[:4])
    answers = [f"It leaves at {hour}." for hour in range(1, len(contexts) + 1)]
    prompts = [f"{context} {query}" for context in contexts]
    examples = list(zip(prompts, answers, strict=True))
    write_jsonl("completions.jsonl", [{"prompt": prompt, "completion": answer} for prompt, answer in examples])
    write_jsonl(
        "preferences.jsonl",
        [{"prompt": prompt, "chosen": answer, "rejected": "It leaves Paris at 9."} for prompt, answer in examples],
    )
    responses = [answers[0], "It leaves Paris at 9.", "I cannot answer that.", contexts[3], "", "It leaves at 12."]
    response_rows = [
        question | {"response": response, "reference": answer}
        for question, response, answer in zip(questions, responses, answers, strict=True)
    ]
    write_jsonl("responses.jsonl", response_rows)
    write_csv(
        "checked.csv",
        [row | {"hallucinated": row_index % 2} for row_index, row in enumerate(response_rows) if row["response"]],
    )
    write_jsonl(
        "squad.jsonl",
        [{"context": context, "question": query, "answers": {"text": ["1"]}} for context in contexts[:2]],
    )
    write_jsonl(
        "msmarco.jsonl",
        [
            {"query": query, "query_id": row_index, "query_type": "description", "answers": [answers[row_index]]}
            | {"passages": [{"is_selected": 1, "passage_text": context}]}
            for row_index, context in enumerate(contexts[:2])
        ],
    )
    articles = [
        ("Ada Berg opened a bakery in Oslo on Monday. It is open all week.", "Ada Berg opened a bakery in Oslo."),
        ("The mayor of Lima, Ben Cruz, said that the bridge is safe.", "Ben Cruz said that the bridge is safe."),
        ("The shop was closed for the whole of the day.", "Closed."),
        ("The shop was closed for the whole of the day.", "the shop was closed all day."),
        ("Gestern eröffnete Ada Berg eine Bäckerei, sagte Ben Cruz.", "Gestern eröffnete Ada Berg eine Bäckerei."),
        ("The shop sold 25 of the cakes that it had.", "The shop sold 25 cakes."),
    ]
    write_jsonl("articles.jsonl", [{"article": article, "summary": summary} for article, summary in articles])
    write_jsonl(
        "generated_summaries.jsonl",
        [
            {"article": article, "summary": article, "response": response}
            for article, summary in articles[:2]
            for response in (summary, "")
        ],
    )
    write_jsonl(
        "editor_articles.jsonl",
        [
            {"article": f"{summary} It was crowded with all of the cars.", "summary": summary}
            for summary in EDITOR_ANSWERS
        ],
    )


def write_snippets():
    """Copies each Python block of the release's README and docs to snippets/PAGE_INDEX.py."""
    Path("snippets").mkdir()
    for page_path in [CHECKOUT_DIRECTORY / "README.md", *CHECKOUT_DIRECTORY.glob("docs/*.md")]:
        for snippet_index, source_code in enumerate(
            re.findall(r"^```python\n(.*?)^```", page_path.read_text(), re.S | re.M)
        ):
            Path("snippets", f"{page_path.stem}_{snippet_index}.py").write_text(source_code)


def write_models():
    """Writes a random two-layer Llama with a byte-level BPE tokenizer, and a copy where half the IDs are stop IDs."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    token_pattern = tokenizers.Regex("|".join([*(re.escape(phrase) for phrase in PROMPT_PHRASES), r" ?\w+|\W"]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
        [
            tokenizers.pre_tokenizers.Split(token_pattern, "isolated"),
            tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    corpus = ["system\nuser\nassistant", *Path("completions.jsonl").read_text().splitlines()]
    corpus += [" ".join(LAST_NAMES), "\n".join(FIRST_NAMES), " A B C D E F G H I J", *PROMPT_PHRASES]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator(corpus, trainer)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained("model")
    model_config = transformers.LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        max_position_embeddings=512,
        tie_word_embeddings=False,
        bos_token_id=1,
        # Replies then end with a stop token. The scoring of a truncated word has changed since the release.
        eos_token_id=list(range(2, tokenizer.get_vocab_size(), 8)),
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(model_config)
    with torch.no_grad():
        for parameter_name, weight in model.named_parameters():
            weight.normal_(1 if "norm" in parameter_name else 0, 0.3)
    model.save_pretrained("model")
    shutil.copytree("model", "early_stop_model")
    stop_ids = list(range(2, model_config.vocab_size, 2))
    Path("early_stop_model/generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))


def get_mock_answer(prompt):
    """Returns the answer of the rubric judge, the yes/no judge or the editor, depending on `prompt`."""
    if "ungrounded_spans" in prompt:
        spans = ["Paris"] if "Paris" in prompt else []
        return json.dumps({"ungrounded_spans": spans, "score": 3 if spans else 10})
    if prompt.startswith("Verify"):
        return "No" if "Paris" in prompt else "Yes"
    return next(answer for summary, answer in EDITOR_ANSWERS.items() if summary in prompt)


def write_training_run(run_name):
    """Writes the interrupted workdir runs/RUN_NAME, and returns the outputs of an uninterrupted run."""

    def send_sigterm(_writer, _summary, step):
        if step == commands.INTERRUPTED_STEP:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(tensorboardX.FileWriter, "add_summary", send_sigterm):
        run_command(*commands.get_training_arguments(run_name), expected_status=143)
    shutil.rmtree(f"runs/{run_name}/tensorboard")  # its file names contain the host name
    workdir = Path("uninterrupted")
    run_command(*commands.get_training_arguments(run_name, workdir))
    metrics = read_jsonl(workdir / "metrics.jsonl")
    expected_run = {
        "metrics": [
            {metric_name: metric_value for metric_name, metric_value in row.items() if metric_name != "seconds"}
            for row in metrics
        ],
        "json_files": {json_path.name: read_json(json_path) for json_path in workdir.glob("*.json")},
        "teacher_cache": {json_path.name: read_json(json_path) for json_path in workdir.glob("reference/*.json")},
        "checkpoint": commands.read_checkpoint_layout(workdir / "checkpoints" / str(commands.TOTAL_STEPS)),
        "replies": commands.generate_greedy_replies(checkpoint=f"runs/{run_name}"),
    }
    shutil.rmtree(workdir)
    return expected_run


def write_evaluation():
    """Writes the evaluation workdir and a labelled sheet, and returns the result of reading the labels."""
    run_command(*commands.EVALUATE_ARGUMENTS)
    run_command("human_check", "--workdir=evaluation", "--output=sheet.xlsx")
    workbook = openpyxl.load_workbook("sheet.xlsx")
    label_column_index = [cell.value for cell in workbook.active[1]].index("hallucinated")
    for row_index, row in enumerate(workbook.active.iter_rows(min_row=2)):
        row[label_column_index].value = row_index % 2
    workbook.save("sheet.xlsx")
    run_command("human_check", "--workdir=evaluation", "--labels=sheet.xlsx")
    (result_path,) = Path("evaluation/human_check").glob("results-*.json")
    expected_results = {result_path.name: read_json(result_path)}
    result_path.unlink()
    return expected_results


def write_outputs():
    """Writes every fixture to the working directory."""
    write_inputs()
    write_snippets()
    write_models()
    expected_outputs = {"runs": {run_name: write_training_run(run_name) for run_name in commands.TRAINING_RUNS}}
    expected_outputs["human_check"] = write_evaluation()
    for export_name in commands.EXPORTS:
        run_command(*commands.get_export_arguments(export_name, f"exports/{export_name}"))
    run_command(*commands.GENERATE_ARGUMENTS, "--output=outputs/completed.jsonl")
    with mock.patch.object(tqdm.tqdm, "update", side_effect=[None, KeyboardInterrupt]):
        run_command(*commands.GENERATE_ARGUMENTS, "--output=outputs/interrupted.jsonl", expected_status=130)
    run_command(*commands.PROMPTS_ONLY_ARGUMENTS, "--workdir=outputs")
    run_command(*commands.SAMPLE_PAIRS_ARGUMENTS, "--output=outputs/sampled_pairs.jsonl")
    with commands.serve_mock_llm(get_mock_answer) as llm_url:
        for output_name, arguments in commands.get_row_commands(llm_url).items():
            run_command(*arguments, f"--output=outputs/{output_name}.jsonl")
    Path("expected.json").write_text(json.dumps(expected_outputs | {"llm_url": llm_url}, indent=1))


def make_paths_relative(root_directory):
    for file_path in filter(Path.is_file, root_directory.rglob("*")):
        if file_path.suffix in (".json", ".html", ".md", ".txt"):
            file_path.write_bytes(file_path.read_bytes().replace(f"{root_directory}/".encode(), b""))
        assert str(root_directory).encode() not in file_path.read_bytes(), (
            f"{file_path} contains the absolute path {root_directory}"
        )


def clear_owner(archive_member):
    return archive_member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def write_archive(archive_path):
    with tempfile.TemporaryDirectory() as temporary_directory, contextlib.chdir(temporary_directory):
        write_outputs()
        make_paths_relative(Path.cwd())
        with tarfile.open(archive_path, "w:xz") as archive:
            archive.add(".", filter=clear_owner)


if __name__ == "__main__":
    commit_hash = subprocess.check_output(["git", "-C", CHECKOUT_DIRECTORY, "rev-parse", "HEAD"], text=True).strip()
    if not commit_hash.startswith(commands.RELEASE_COMMIT):
        raise SystemExit(
            f"{CHECKOUT_DIRECTORY} is at {commit_hash}: set PYTHONPATH to a checkout of {commands.RELEASE_COMMIT}"
        )
    write_archive(commands.ARCHIVE_PATH)
