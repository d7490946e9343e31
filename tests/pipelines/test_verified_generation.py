"""Tests of the sample schedule of verified generation, and of `generate --verify`."""

import dataclasses
import itertools
import json
import random
import subprocess
import sys
import types
import zlib

import pytest

from jaxsyn import api, generate
from jaxsyn.data.rows.reader import READER_VERSION
from jaxsyn.data.types import Reply
from jaxsyn.grounding.verdicts import Verdict
from jaxsyn.inference import loading
from jaxsyn.pipelines.verified_generation import Verifier, generate_verified_replies
from jaxsyn.records.resumable_writer import ResumableWriter
from tests.helpers.fake_systems import FakeSystem, make_bridge_examples
from tests.helpers.jsonl_files import read_jsonl, write_jsonl
from tests.helpers.mock_llm import serve_mock_llm
from tests.helpers.tiny_encoders import DEBERTA_V3_CONFIG, save_tiny_encoder

pytestmark = pytest.mark.usefixtures("cached_tokenizer")

SAMPLING = api.Sampling(max_new_tokens=3)
ROWS = [{"context": example.prompt.context, "query": example.query} for example in make_bridge_examples(12)]


class HashJudge:
    """A judge whose probability is a hash of the response. It records the responses, and can raise an interrupt."""

    def __init__(self, pass_rate=0.4, name="hash", interrupted_call_index=None):
        self.name = name
        self.responses = []
        self._pass_rate = pass_rate
        self._interrupted_call_index = interrupted_call_index
        self._call_indices = itertools.count()

    def judge(self, claims):
        if next(self._call_indices) == self._interrupted_call_index:
            raise KeyboardInterrupt
        self.responses += [claim.response for claim in claims]
        return [self.compute_verdict(claim.response) for claim in claims]

    def compute_verdict(self, response):
        probability = random.Random(zlib.crc32(response.encode())).random()
        return Verdict(probability >= self._pass_rate, probability=probability)


class SeedEchoGenerator:
    """A generator whose reply is its seed, prompt index and temperature. It records the size of each call."""

    def __init__(self, batch_size=1):
        self.engine = types.SimpleNamespace(limits=types.SimpleNamespace(max_sequence_count=batch_size, shard_count=1))
        self.call_sizes = []

    def generate(self, prompts, sampling, *, prompt_indices):
        replies = [
            Reply(format_sample(sampling.seed, prompt_index, sampling.temperature), "stop", 1)
            for _, prompt_index in zip(prompts, prompt_indices, strict=True)
        ]
        self.call_sizes.append(len(replies))
        return iter(replies)


def format_sample(seed, prompt_index, temperature):
    return f"Sample {seed} {prompt_index} {temperature}"


def sample_row_sequentially(row_index, sampling, judge, max_sample_count):
    """The naive algorithm for one row. Returns the selected text and all samples."""
    samples = []
    for sample_index in range(max_sample_count):
        temperature = 0.7 if sample_index and not sampling.temperature else sampling.temperature
        samples.append(format_sample(sampling.seed, row_index + (sample_index << 32), temperature))
        if not judge.compute_verdict(samples[-1]).hallucinated:
            return samples[-1], samples
    return min(samples, key=lambda sample: judge.compute_verdict(sample).probability), samples


@pytest.fixture
def input_path(tmp_path):
    return write_jsonl(tmp_path / "input.jsonl", ROWS)


@pytest.fixture
def fake_generator(monkeypatch):
    generator = SeedEchoGenerator()
    monkeypatch.setattr(loading, "load_model", lambda system: generator)
    return generator


@pytest.fixture
def run_generate(tiny_model, input_path, tmp_path):
    """A function that runs the command with further flags, and returns its exit status."""
    flags = [f"--model={tiny_model}", f"--input={input_path}", f"--output={tmp_path}/output.jsonl"]
    return lambda *extra_flags: generate.main([*flags, *extra_flags])


@pytest.mark.parametrize("seed", range(20))
def test_rounds_match_sequential_sampling_for_any_batch_size_and_start_index(seed):
    rng = random.Random(seed)
    examples = make_bridge_examples(rng.randrange(30))
    sampling = api.Sampling(temperature=rng.choice([0, 0.3]), seed=seed)
    verifier = Verifier(HashJudge(pass_rate=rng.choice([0, 0.3, 0.8])), max_sample_count=rng.randint(1, 5))
    generator = SeedEchoGenerator(batch_size=rng.randint(1, 4))
    start_index = rng.randrange(100)

    row_indices = range(start_index, start_index + len(examples))
    replies = list(generate_verified_replies(generator, examples, sampling, verifier=verifier, row_indices=row_indices))

    expected_rows = [
        sample_row_sequentially(row_index, sampling, verifier.judge, verifier.max_sample_count)
        for row_index in row_indices
    ]
    assert [(reply.text, reply.sample_count) for reply in replies] == [
        (text, len(samples)) for text, samples in expected_rows
    ]
    assert all(reply.verdict == verifier.judge.compute_verdict(reply.text) for reply in replies)
    expected_samples = sorted(sample for _, samples in expected_rows for sample in samples)
    assert sorted(verifier.judge.responses) == expected_samples
    assert sum(generator.call_sizes) == len(expected_samples)


def test_rounds_are_full_until_input_ends_and_read_ahead_is_bounded():
    generator = SeedEchoGenerator(batch_size=2)
    examples = iter(make_bridge_examples(100))
    replies = generate_verified_replies(generator, examples, SAMPLING, verifier=Verifier(HashJudge(), 3))
    assert len(list(itertools.islice(replies, 40))) == 40
    assert set(generator.call_sizes) == {8}
    assert len(list(examples)) >= 100 - 40 - 3 * 8


def test_real_engine_starts_with_greedy_reply_and_is_independent_of_batch_size(tiny_model):
    model = api.load(tiny_model, dtype="float32")
    rows = [{"context": f"Pier {row_index} is open.", "query": "Which?"} for row_index in range(5)]
    greedy_sampling = dataclasses.replace(SAMPLING, temperature=0)
    judge = HashJudge(pass_rate=0)
    replies = api.generate(model, rows, greedy_sampling, verify=3, judge=judge)
    assert judge.responses[:5] == [reply.text for reply in api.generate(model, rows, greedy_sampling)]
    assert len({*judge.responses[:1], *judge.responses[5:]}) == 1 + 2 * 5
    assert [(reply.verified, reply.sample_count) for reply in replies] == [(False, 3)] * 5

    model.engine.limits = dataclasses.replace(model.engine.limits, max_sequence_count=1)
    assert api.generate(model, rows, greedy_sampling, verify=3, judge=judge) == replies


@pytest.mark.parametrize("extension", ["jsonl", "csv"])
def test_interrupted_run_resumes_with_identical_output_and_summary(input_path, tmp_path, fake_generator, extension):
    def generate_output(output_name, judge):
        output_path = tmp_path / f"{output_name}.{extension}"
        counts = api.generate_file(FakeSystem("fake", None), input_path, output_path, SAMPLING, verify=3, judge=judge)
        return output_path.read_bytes(), counts, counts.verification

    complete_judge = HashJudge()
    expected = generate_output("expected", complete_judge)
    with pytest.raises(KeyboardInterrupt):
        generate_output("actual", HashJudge(interrupted_call_index=4))
    resumed_judge = HashJudge()
    assert generate_output("actual", resumed_judge) == expected
    assert b"hallucination_probability" in expected[0]
    assert 0 < len(resumed_judge.responses) < len(complete_judge.responses) == expected[2].sample_count
    assert generate_output("actual", HashJudge(interrupted_call_index=0)) == expected  # reuses the completed output


@pytest.mark.parametrize(
    "changed_options",
    [{"verify": 3}, {"judge": HashJudge(name="other")}, {"settings": "other"}, {"verify": None, "judge": None}],
)
def test_output_is_not_reused_with_other_verification_options(input_path, tmp_path, fake_generator, changed_options):
    arguments = (FakeSystem("fake", None), input_path, tmp_path / "output.jsonl", SAMPLING)
    options = {"verify": 2, "judge": HashJudge()}
    api.generate_file(*arguments, **options)
    fake_generator.call_sizes.clear()
    api.generate_file(*arguments, **options | changed_options)
    assert sum(fake_generator.call_sizes) >= len(ROWS)


def test_unverified_run_keeps_its_stored_resume_key_and_columns(input_path, tmp_path, fake_generator):
    system = FakeSystem("fake", None)
    output_path = tmp_path / "output.jsonl"
    resume_key = {"system": system.fingerprint_fields, "sampling": SAMPLING, "columns": None, "limit": None}
    writer = ResumableWriter(
        output_path, resume_key=resume_key | {"reader": READER_VERSION}, input_sources=[input_path]
    )
    stored_row = ROWS[0] | {"response": "Stored.", "finish": "length"}
    writer.__enter__().add_row(stored_row)
    writer.__exit__(KeyboardInterrupt)

    assert api.generate_file(system, input_path, output_path, SAMPLING) == {"length": 1, "stop": 11}
    assert read_jsonl(output_path)[:2] == [stored_row, ROWS[1] | {"response": "Sample 0 1 0.7", "finish": "stop"}]


def test_command_marks_rows_and_prints_summary(run_generate, input_path, tmp_path, capsys):
    rows = [{"context": context, "query": "Which?"} for context in ("Accepted.", "Rejected.", "word " * 3000)]
    write_jsonl(input_path, rows)

    def answer_request(request):
        return json.dumps({"ungrounded_spans": [], "score": 10 if "Accepted." in request.prompt else 0})

    with serve_mock_llm(answer_request) as endpoint:
        llm_flags = [f"--llm_url={endpoint.url}", "--llm_model=mock", f"--llm_cache={tmp_path}/cache"]
        assert run_generate("--verify=3", "--judge=llm", *llm_flags, "--max_new_tokens=3", "--dtype=float32") == 0

    output_rows = read_jsonl(tmp_path / "output.jsonl")
    actual = [(row["verified"], row["verification"], row["samples"]) for row in output_rows]
    assert actual == [(True, "passed", 1), (False, "hallucinated", 3), (False, "too_long", 0)]
    assert len(endpoint.requests) == 4
    assert capsys.readouterr().out.splitlines()[-1] == (
        "1 of 3 rows verified (1 on the first sample) with 4 samples; not verified: 1 hallucinated, 1 too_long"
    )
    assert len(list(api.score(output_rows, judge=HashJudge()))) == 3  # no added column is ambiguous to `score`


def test_command_fails_if_no_response_is_judged(run_generate, tmp_path, fake_generator, capsys):
    with serve_mock_llm(lambda _: "Perhaps") as endpoint:
        llm_flags = [f"--llm_url={endpoint.url}", "--llm_model=mock", f"--llm_cache={tmp_path}/cache"]
        assert run_generate("--verify=2", "--judge=llm-yes-no", *llm_flags, "--limit=2") == 1
    assert "no response could be judged; first error: the answer is not an unambiguous" in capsys.readouterr().err
    actual = [(row["verified"], row["verification"]) for row in read_jsonl(tmp_path / "output.jsonl")]
    assert actual == [(False, "unjudged")] * 2


@pytest.mark.parametrize(
    ("flags", "last_row", "expected_message"),
    [
        (["--verify=0"], ROWS[0], "from 1 to 256, not 0"),
        (["--verify=257", "--judge=unknown"], ROWS[0], "from 1 to 256, not 257"),
        (["--verify=2", "--judge=unknown"], ROWS[0], "unknown judge 'unknown'"),
        (["--verify=2", "--judge=llm"], ROWS[0], "requires an LLM endpoint"),
        (["--judge=builtin"], ROWS[0], "add --verify=N, or remove --judge"),
        (["--llm_model=mock"], ROWS[0], "add --verify=N, or remove --llm_model"),
        (["--verify=2", "--judge=builtin"], {"prompt": "Hi"}, "input.jsonl:2: verify requires a 'context'"),
    ],
)
def test_command_reports_invalid_input_before_loading_model(
    run_generate, input_path, model_usage, capsys, flags, last_row, expected_message
):
    write_jsonl(input_path, [ROWS[0], last_row])
    assert run_generate(*flags) == 1
    assert expected_message in capsys.readouterr().err
    assert not model_usage.loaded_systems


def test_tokenizer_loads_with_pytorch_disabled_after_judge_has_imported_transformers(tiny_model, tmp_path):
    save_tiny_encoder(tmp_path, DEBERTA_V3_CONFIG)
    script = """
import pathlib, sys
from jaxsyn.checkpointing.encoder_files import EncoderFiles
from jaxsyn.tokenization import tokenizer
tokenizer.disable_pytorch_import()
EncoderFiles(sys.argv[1], "sequence").load_tokenizer()
assert tokenizer.load_hf_tokenizer(pathlib.Path(sys.argv[2])).encode("word")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path, tiny_model], check=True, timeout=120)


def test_prompt_column_mapped_to_context_is_evidence(run_generate, input_path, tmp_path, fake_generator):
    write_jsonl(input_path, [{"prompt": "Sample 0 0 0.7 is ready. What is ready?"}])
    assert run_generate("--verify=1", "--judge=builtin", "--columns=context=prompt") == 0
    assert read_jsonl(tmp_path / "output.jsonl")[0]["verified"]


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"verify": True}, "not True"),
        ({"verify": 2.5}, "not 2.5"),
        ({"judge": HashJudge()}, "no effect without verify"),
        ({"verify": 2, "judge": "builtin"}, "load_judge"),
        ({"verify": 2, "judge": HashJudge()}, "question 2: verify requires a 'context'"),
    ],
)
def test_api_reports_invalid_arguments_before_generating(options, expected_message):
    generator = SeedEchoGenerator()
    with pytest.raises(api.UserError, match=expected_message):
        api.generate(generator, [ROWS[0], "Hi"], **options)
    assert not generator.call_sizes
