"""The workloads of `benchmarks.compare`, and their input files."""

import dataclasses
import json
import random
from pathlib import Path
from typing import NamedTuple

from benchmarks.public_data import get_public_data_path, read_xsum_rows
from jaxsyn.data import prompts, reference_prompts
from jaxsyn.system import describe

MAX_BATCH_SIZE = 8  # examples per optimizer step
_ARTICLES_PER_EXAMPLE = 15


class Workload(NamedTuple):
    """The default number of examples per timed trial, and the batch sizes to try for each baseline library."""

    example_count: int
    batch_sizes_by_baseline: dict[str, tuple[int, ...]]


class InputLength(NamedTuple):
    """The token count of an article prompt, and the size of a names list of about that length."""

    token_count: int
    names_per_list: int


WORKLOADS = {
    "postfix": Workload(8, {"PEFT": (1, 2, 4)}),
    "syntra": Workload(16, {"PyTorch on PEFT": (1, 2)}),
    "lora": Workload(8, {"PEFT": (1, 2, 4)}),
    "full": Workload(8, {"transformers": (1, 2, 4)}),
    "dpo": Workload(8, {"TRL": (1, 2), "Tunix": (1, 2)}),
    "generate": Workload(32, {"transformers": (8, 16, 32), "llama.cpp": (32,)}),
    "single": Workload(4, {"transformers": (1,), "transformers with prompt lookup": (1,), "llama.cpp": (1,)}),
}
INPUT_LENGTHS = {"short": InputLength(200, 20), "usual": InputLength(460, 100), "long": InputLength(2000, 385)}
_METHODS_BY_WORKLOAD = {"postfix": "postfix", "syntra": "postfix", "full": "full"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """One workload on one model, at one input length."""

    workload_name: str
    model_name: str
    length_name: str
    example_count: int
    output_directory: Path
    dtype: str = "auto"
    max_new_tokens: int = 64

    @property
    def algorithm(self):
        return "dpo" if self.workload_name == "dpo" else "train"

    @property
    def is_generation(self):
        return self.workload_name in ("generate", "single")

    @property
    def batch_size(self):
        return min(MAX_BATCH_SIZE, self.example_count)

    @property
    def input_path(self):
        return self.output_directory / "rows.jsonl"

    @property
    def settings(self):
        method = _METHODS_BY_WORKLOAD.get(self.workload_name, "lora")
        return {
            "model.name": self.model_name,
            "model.dtype": self.dtype,
            "train.method": method,
            "train.alpha": 0.5 if self.workload_name == "syntra" else 1,
            "train.steps": 1000,
            "train.batch_size": self.batch_size,
            "train.learning_rate": 1e-5,
            "train.max_length": 4096,
            "data.train": "names" if method == "postfix" else str(self.input_path),
            "data.names_per_list": INPUT_LENGTHS[self.length_name].names_per_list,
            "data.reference": str(self.input_path),
            "data.reference_tokens": self.max_new_tokens,
            "eval.examples": 0,
        }

    def write_inputs(self):
        """Writes the rows to `input_path`, unless the workload uses only the names task."""
        if self.workload_name != "postfix":
            rows = self._make_question_rows() if self.workload_name == "syntra" else self._make_article_rows()
            self.input_path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def download_model(self):
        """Returns the local directory of `model_name`."""
        from huggingface_hub import snapshot_download

        if Path(self.model_name).is_dir():
            return self.model_name
        return snapshot_download(self.model_name, allow_patterns=["*.json", "*.safetensors", "*.txt"])

    def _make_question_rows(self):
        squad_path = get_public_data_path("squad/du-split-test-v1.1.json")
        question_prompts = reference_prompts.read_reference_prompts(squad_path, seed=0)
        return [{"prompt": prompt.text} for prompt in question_prompts[: self.example_count // 2]]

    def _make_article_rows(self):
        """Returns concatenated XSum articles, truncated to random lengths within 25% of the nominal length."""
        chat_format = describe(self.model_name).chat
        rng = random.Random(0)
        rows = []
        for example_index in range(self.example_count):
            articles = read_xsum_rows()[example_index * _ARTICLES_PER_EXAMPLE :][:_ARTICLES_PER_EXAMPLE]
            prompt = prompts.build_summary_prompt("\n".join(article["document"] for article in articles))
            max_tokens = round(INPUT_LENGTHS[self.length_name].token_count * rng.uniform(0.75, 1.25))
            chosen_text, rejected_text = (article["summary"] for article in articles[:2])
            rows.append(
                {
                    "prompt": chat_format.truncate_prompt(prompt, max_tokens).text,
                    "completion": chosen_text,
                    "chosen": chosen_text,
                    "rejected": rejected_text,
                }
            )
        return rows


def resolve_model_name(model_argument):
    """Returns the Hub id if `model_argument` is a SmolLM2 size such as "135M", and an id or a path unchanged."""
    return model_argument if "/" in model_argument else f"HuggingFaceTB/SmolLM2-{model_argument}-Instruct"
