"""Tests for `TextGenerator`."""

import dataclasses
import json
import shutil

import pytest

from jaxsyn import api
from jaxsyn.data.types import Prompt
from jaxsyn.inference.sampling_params import Sampling


def test_generate_seeds_sampling_by_prompt_index(generator):
    prompts = [Prompt.from_text("Hi")] * 4
    sampling = Sampling(temperature=1.0, max_new_tokens=5, seed=3)
    replies = list(generator.generate(prompts, sampling))
    assert len(set(replies)) == 4
    assert list(generator.generate(prompts[2:], sampling, prompt_indices=[2, 3])) == replies[2:]
    assert list(generator.generate(prompts, dataclasses.replace(sampling, seed=4))) != replies


@pytest.mark.parametrize("file_name", ["config.json", "generation_config.json"])
def test_generate_stops_at_any_configured_eos_token(generator, tiny_model, tmp_path, file_name):
    sampling = Sampling(temperature=1.0, max_new_tokens=6)
    [full_reply] = api.generate(generator, "Hi", sampling)
    assert full_reply.finish == "length"
    model_directory = shutil.copytree(tiny_model, tmp_path / "model")
    config_path = model_directory / file_name
    config = json.loads(config_path.read_text()) | {"eos_token_id": [5, full_reply.token_ids[3]]}
    config_path.write_text(json.dumps(config))
    modified_generator = api.load(model_directory, dtype="float32")
    [stopped_reply] = api.generate(modified_generator, "Hi", sampling)
    assert stopped_reply.token_ids == full_reply.token_ids[:4]
    assert stopped_reply.finish == "stop"
    assert 2 in modified_generator.engine.stop_ids  # the end-of-turn token of the chat format
